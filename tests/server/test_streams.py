"""Streams that pass through no output_fn of a user's, which the event loop reads by itself."""

import json
import re
import socket
from contextlib import ExitStack
from urllib.parse import urlsplit

import httpx
import pytest

from support.server import running_server, wait_for

SCRIPT = """
import gc
import sys

from sagegen.server import exchange, limits

limits.CLIENT_SECONDS = 2


def threads_in_requests():
    def is_in_request(frame):
        request_code = exchange.Exchange._answer_on_thread.__code__
        return frame is not None and (frame.f_code is request_code or is_in_request(frame.f_back))

    return sum(map(is_in_request, sys._current_frames().values()))


def predict_fn(data, model):
    if data == {"count": "threads"}:
        return threads_in_requests() - 1
    if data == {"count": "exchanges"}:
        gc.collect()
        return sum(type(one) is exchange.Exchange for one in gc.get_objects()) - 1
    if data.pop("kill", False):
        model.close()
    wraps = data.pop("wraps", False)
    result = model.answer(data)
    return (event for event in result) if wraps else result
"""
SETTINGS = {"SAGEGEN_CONFIG_MAX_POSITION_EMBEDDINGS": "65536"}
ENDLESS = {"ask": "Hi", "stream": True, "min_new_tokens": 30_000, "max_new_tokens": 30_000}
SHORT = {"max_tokens": 20, "id": "fixed", "stream": True}


@pytest.fixture(scope="module")
def url(tiny_llama, tmp_path_factory):
    code = tmp_path_factory.mktemp("code")
    (code / "inference.py").write_text(SCRIPT)
    with running_server(tiny_llama, env=SETTINGS, code=code) as url:
        yield url


@pytest.fixture
def http(url):
    with httpx.Client(base_url=url, timeout=120) as client:
        yield client
        wait_for(lambda: "sagegen_requests_in_flight 0.0" in client.get("/metrics").text)


def begin(stack, http, body):
    """A stream's lines, once its first has come."""
    lines = stack.enter_context(http.stream("POST", "/invocations", json=body)).iter_lines()
    assert next(lines).startswith("data: ")
    return lines


def test_only_a_stream_through_a_script_s_own_generator_holds_a_thread(http):
    with ExitStack() as stack:
        streams = [begin(stack, http, ENDLESS | {"wraps": wraps}) for wraps in (False, False, False, True)]
        wait_for(lambda: http.post("/invocations", json={"count": "threads"}).json() == 1)
        assert "sagegen_requests_in_flight 4.0" in http.get("/metrics").text
        del streams


@pytest.mark.parametrize(
    "body",
    [
        {"inputs": "你好", "details": True, "top_n_tokens": 2},
        {"inputs": "Hi", "num_beams": 2, "num_return_sequences": 2, "max_tokens": 200, "min_tokens": 200},
        {"prompt": "Hi", "n": 2, "seed": 1, "stream_options": {"include_usage": True}},
        {"messages": [{"role": "user", "content": "Hi"}], "stop": "e"},
    ],
    ids=["details", "beams", "completion", "chat"],
)
def test_the_loop_sends_the_events_that_a_thread_does(http, body):
    def lines(wraps):
        response = http.post("/invocations", json=SHORT | body | {"wraps": wraps})
        assert response.headers["content-type"] == "text/event-stream"
        return re.sub(r'"created": \d+', "", response.text).split("\n\n")

    assert lines(wraps=False) == lines(wraps=True)


def test_a_client_that_stops_reading_loses_its_place_and_then_its_connection(url, http):
    body = json.dumps(ENDLESS | {"id": "x" * 1000, "top_n_tokens": 20})
    head = f"POST /invocations HTTP/1.1\r\nHost: x\r\nX-Request-Id: deaf\r\nContent-Length: {len(body)}"
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.connect(("127.0.0.1", urlsplit(url).port))
        connection.sendall(f"{head}\r\n\r\n{body}".encode())
        [line] = wait_for(lambda: [line for line in url.request_lines() if line["request_id"] == "deaf"])
    assert line["status"] == 499


def test_half_a_body_is_refused_in_time_on_the_other_routes_too(url):
    with ExitStack() as stack:
        links = []
        for route in ("/tokenize", "/detokenize", "/adapters"):
            half = f"POST {route} HTTP/1.1\r\nContent-Length: 9\r\n\r\n{{".encode()
            with socket.create_connection(url.address) as leaving:
                leaving.sendall(half)
            links.append(stack.enter_context(socket.create_connection(url.address, timeout=60)))
            links[-1].sendall(half)
        for link in links:
            assert b"The body did not arrive within 2 s." in link.makefile("rb").read()
    assert "Traceback" not in url.log()


def test_a_stream_that_fails_leaves_nothing_behind(http):
    dead_end = {"grammar": {"type": "regex", "value": "a"}, "min_new_tokens": 5, "max_new_tokens": 5}
    for _ in range(5):
        assert (
            "ban every token"
            in http.post("/invocations", json={"ask": "Hi", "stream": True, **dead_end}).text
        )
    wait_for(lambda: http.post("/invocations", json={"count": "exchanges"}).json() == 0, seconds=20)


def test_a_stream_says_so_when_the_engine_stops(http):
    """This ends the module's engine, so it comes last."""
    with ExitStack() as stack:
        lines = begin(stack, http, ENDLESS)
        assert http.post("/invocations", json={"ask": "Hi", "kill": True}).status_code == 503
        *_, last = filter(None, lines)
    assert json.loads(last.removeprefix("data: "))["error_type"] == "not_ready"
