"""A server with an edited hook, a key and few places: overload, and clients that leave."""

import contextlib
import json
import select
import socket
from urllib.parse import urlsplit

import boto3
import httpx
import pytest
from botocore.exceptions import EventStreamError

from support.server import running_server, wait_for

SCRIPT = """
from sagegen import hooks

def predict_fn(data, model):
    failing, padding = data.pop("failing", None), data.pop("padding", None)
    if "exit" in data:
        raise SystemExit(data["exit"])
    if data.pop("kill", False):
        model.close()
    result = model.answer(data)
    if failing:
        return (event if event["index"] < 3 else 1 / 0 for event in result)
    return (event | {"padding": "x" * padding} for event in result) if padding else result

def output_fn(prediction, accept, context):
    context.set_response_header(0, "X-Edited", context.request_processor[0].get_request_property("X-Note"))
    return hooks.output_fn(prediction | {"edited": True}, accept)
"""
KEY = {"authorization": "Bearer sesame"}
SETTINGS = {
    "SAGEGEN_API_KEY": "sesame",
    "SAGEGEN_MAX_BATCH_SIZE": "2",
    "SAGEGEN_MAX_QUEUE": "1",
    "SAGEGEN_CONFIG_MAX_POSITION_EMBEDDINGS": "65536",
    "SAGEGEN_PARAMETERS_MAX_NEW_TOKENS": "4",
}
ENDLESS = {"ask": "Hi", "min_new_tokens": 30_000, "max_new_tokens": 30_000}


@pytest.fixture(scope="module")
def url(tiny_llama, tmp_path_factory):
    code = tmp_path_factory.mktemp("code")
    (code / "inference.py").write_text(SCRIPT)
    with running_server(tiny_llama, env=SETTINGS, code=code) as url:
        yield url


@pytest.fixture
def http(url):
    with httpx.Client(base_url=url, headers=KEY, timeout=120) as client:
        yield client


def gauge(http, name):
    [line] = [line for line in http.get("/metrics").text.splitlines() if line.startswith(f"sagegen_{name} ")]
    return float(line.split()[1])


@contextlib.contextmanager
def deaf_client(url, body, sent=None):
    """Sends a request, or the first `sent` bytes of its body, and reads nothing."""
    content = json.dumps(body)
    head = f"POST /invocations HTTP/1.1\r\nHost: x\r\nX-API-Key: sesame\r\nContent-Length: {len(content)}"
    with socket.create_connection(("127.0.0.1", urlsplit(url).port)) as connection:
        connection.sendall(f"{head}\r\n\r\n{content[:sent]}".encode())
        yield connection


def test_the_key_guards_all_but_the_health_checks(url, http):
    paths = http.get("/openapi.json").json()["paths"] | {"/docs": ["get"], "/openapi.json": ["get"]}
    with httpx.Client(base_url=url, headers={"authorization": "Bearer wrong"}) as stranger:
        for path, methods in paths.items():
            response = stranger.request(next(iter(methods)), path.format(name="demo", component="demo"))
            status = response.json().get("OriginalStatusCode", response.status_code)
            assert status == (200 if path in ("/ping", "/health") else 401), path
    assert "sesame" not in url.log() + http.get("/info").text


def test_an_edited_hook_runs_on_v1_and_for_each_event(http):
    response = http.post("/v1/completions", json={"prompt": "Hi"}, headers={"x-note": "mine"})
    assert (response.json()["edited"], response.headers["x-edited"]) == (True, "mine")
    stream = http.post(
        "/v1/chat/completions", json={"messages": [{"role": "user", "content": "Hi"}], "stream": True}
    )
    assert stream.text.count('"edited": true}\n\n') == 4
    assert stream.text.endswith("data: [DONE]\n\n")


def test_a_stream_that_fails_says_so_in_each_dialect(url, http):
    body = {"ask": "Hi", "stream": True, "failing": True}
    *tokens, error, _ = http.post("/invocations", json=body).text.split("\n\n")
    assert len(tokens) == 2
    assert "ZeroDivisionError" in json.loads(error.removeprefix("data: "))["error"]

    runtime = boto3.client("sagemaker-runtime", endpoint_url=url)
    call = {"EndpointName": "demo", "Body": json.dumps(body), "CustomAttributes": "api_key=sesame"}
    with pytest.raises(runtime.exceptions.ModelError, match=r"server error \(500\)"):
        runtime.invoke_endpoint(**call)
    response = runtime.invoke_endpoint_with_response_stream(**call)
    parts = iter(response["Body"])
    assert response["ContentType"] == "text/event-stream"
    assert [next(parts)["PayloadPart"]["Bytes"][:6] for _ in range(2)] == [b"data: "] * 2
    with pytest.raises(EventStreamError, match=r"ModelStreamError.*ZeroDivisionError"):
        next(parts)


def test_an_unforeseen_error_leaves_the_request_s_text_out_of_the_log(url, http):
    response = http.post("/invocations", json={"ask": "Hi", "exit": "my diagnosis"})
    assert (response.status_code, "SystemExit" in response.text) == (500, True)
    assert "SystemExit" in url.log() and "my diagnosis" not in url.log()


def test_tokens_arrive_while_the_request_still_runs(http):
    with http.stream("POST", "/generate_stream", json=ENDLESS) as response:
        lines = response.iter_lines()
        assert json.loads(next(lines).removeprefix("data: "))["index"] == 1
        assert gauge(http, "requests_in_flight") == 1
    wait_for(lambda: gauge(http, "requests_in_flight") == 0)


def test_a_full_server_says_429_until_its_clients_leave(url, http):
    generated = gauge(http, "generated_tokens_total")
    with contextlib.ExitStack() as clients:
        for stream, name, count in [
            (True, "batch_size", 1),
            (False, "batch_size", 2),
            (False, "queue_size", 1),
        ]:
            clients.enter_context(deaf_client(url, ENDLESS | {"stream": stream}))
            wait_for(lambda name=name, count=count: gauge(http, name) == count)
        refused = http.post("/invocations", content="not even read")
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        assert refused.json()["error_type"] == "overloaded"
        assert http.get("/ping").status_code == 200
    wait_for(lambda: gauge(http, "requests_in_flight") + gauge(http, "batch_size") == 0)
    assert gauge(http, "generated_tokens_total") - generated < ENDLESS["min_new_tokens"]
    assert [line["status"] for line in url.request_lines()[-3:]] == [499] * 3
    assert http.post("/invocations", json={"ask": "Hi"}).status_code == 200


def test_a_client_that_stops_reading_holds_no_place(url, http):
    generated = gauge(http, "generated_tokens_total")
    body = {"ask": "Hi", "stream": True, "min_new_tokens": 40, "max_new_tokens": 40, "padding": 1_000_000}
    with deaf_client(url, body):  # 40 MB, more than the sockets' buffers take
        wait_for(lambda: gauge(http, "generated_tokens_total") == generated + 40)
        wait_for(lambda: gauge(http, "requests_in_flight") == 0)
        assert http.post("/invocations", json={"ask": "Hi"}).status_code == 200


def test_no_more_large_bodies_arrive_at_once_than_there_are_places(url, http):
    large = {"ask": "word " * 50_000, "truncate": 8}
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(deaf_client(url, large, sent=100_000)) for _ in range(10)]
        wait_for(lambda: len(select.select(clients, [], [], 0)[0]) == 7)
        assert {client.recv(12) for client in select.select(clients, [], [], 0)[0]} == {b"HTTP/1.1 429"}
        assert http.post("/invocations", json={"ask": "Hi"}).status_code == 200  # they hold no place
    wait_for(lambda: http.post("/invocations", json=large).status_code == 200)


def test_ping_fails_once_the_engine_is_dead(http):
    """This ends the module's server, so it comes last."""
    assert http.post("/invocations", json={"ask": "Hi", "kill": True}).status_code == 503
    assert http.get("/ping").json()["error_type"] == "not_ready"
