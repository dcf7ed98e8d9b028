"""Clients that stall, trickle or never read, on a server whose script shortens its limits."""

import json
import select
import socket
from contextlib import ExitStack, suppress

import httpx
import psutil
import pytest

from support.server import running_server, wait_for

SCRIPT = """
import os, time
from sagegen.server import limits

files = []

def model_fn(model_dir):
    return model_dir

def predict_fn(data, folder):
    vars(limits).update(data.get("limits", {}))
    files[:] = [open(os.devnull) for _ in range(data.get("files", 0))]
    while "gate" in data and not os.path.exists(data["gate"]):
        time.sleep(0.01)
    if data.get("stream"):
        return ("x" * data["size"] for _ in range(3))
    return "x" * data.get("size", 0)
"""
NEVER = 10_000
PING = b"GET /ping HTTP/1.1\r\n\r\n"
LARGE = 12_000_000  # more than the sockets' buffers take


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("script")
    (folder / "code").mkdir()
    (folder / "code/inference.py").write_text(SCRIPT)
    return folder


@pytest.fixture(scope="module")
def url(folder):
    with running_server(folder, env={"SAGEGEN_MAX_QUEUE": "500"}, open_files=(128, 256)) as url:
        yield url


@pytest.fixture
def connect(url):
    """Opens a connection with a small window, and sends it some bytes."""
    set_limits(url)
    with ExitStack() as links:

        def connect(data=b""):
            link = links.enter_context(socket.socket())
            link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
            link.settimeout(60)
            link.connect(url.address)
            link.sendall(data)
            return link

        yield connect


def set_limits(url, **limits):
    defaults = {"CLIENT_SECONDS": NEVER, "KEEP_ALIVE_SECONDS": NEVER, "MAX_UNSENT_BYTES": 1 << 40}
    httpx.post(url + "/invocations", json={"limits": defaults | limits}, timeout=60).raise_for_status()


def request(body, version="1.1"):
    content = json.dumps(body)
    return f"POST /invocations HTTP/{version}\r\nContent-Length: {len(content)}\r\n\r\n{content}".encode()


def rest_of(link):
    """All that arrives until the server closes the connection."""
    data = bytearray()
    with suppress(ConnectionResetError):
        while part := link.recv(1 << 20):
            data += part
    return bytes(data)


def is_held(url, link):
    """Whether the server still has a descriptor for this connection."""
    peers = [each.raddr for each in psutil.Process(url.process.pid).net_connections("tcp")]
    return link.getsockname() in peers


def test_a_request_that_does_not_arrive_in_time_loses_its_connection(url, connect):
    set_limits(url, CLIENT_SECONDS=0.5)
    half_a_body = b" HTTP/1.1\r\nContent-Length: 9\r\n\r\n{"
    cases = {
        b"": b"",
        b"GET /ping HTTP/1.1\r\nHo": b"The request's headers did not arrive within 0.5 s.",
        b"GET /ping HTTP/1.0\r\nHo": b"The request's headers did not arrive within 0.5 s.",
        b"POST /invocations" + half_a_body: b"The body did not arrive within 0.5 s.",
        b"POST /invocations" + half_a_body.replace(b"1.1", b"1.0"): b"The body did not arrive",
        b"POST /v1/completions HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n5\r\n{": b"body did not arrive",
        b"POST /nowhere" + half_a_body: b"There is no route",
        b"POST /ping" + half_a_body: b'"ok"',
        b"POST /invocations HTTP/1.1\r\nContent-Length: 99999999\r\n\r\n{": b"too_large",
    }
    links = {sent: connect(sent) for sent in cases}
    for sent, words in cases.items():
        answer = rest_of(links[sent])
        assert words in answer and answer.count(b"HTTP/1.1 ") == (1 if words else 0), sent


def test_a_trickle_gains_no_time(url, connect):
    set_limits(url, CLIENT_SECONDS=0.5)
    body = b" HTTP/1.1\r\nContent-Length: 999999\r\n\r\n"
    trickles = {
        connect(b"GET /ping HTTP/1.1\r\nX-Slow: "): b"a",
        connect(b"POST /invocations" + body): b" ",
        connect(b"POST /nowhere" + body): b" ",
        connect(PING): b"\r\n",  # which a server skips between requests
    }

    def all_are_closed():
        for link, drop in list(trickles.items()):
            try:
                link.sendall(drop)
            except ConnectionError:
                del trickles[link]
        return not trickles

    wait_for(all_are_closed, 20)


def test_a_connection_is_kept_between_requests_and_during_a_slow_answer(url, connect, tmp_path):
    set_limits(url, CLIENT_SECONDS=0.5)
    answered = connect(PING)
    refused_unread = connect(b"POST /nowhere HTTP/1.1\r\nContent-Length: 2\r\n\r\n")
    assert refused_unread.recv(12) == b"HTTP/1.1 404"
    refused_unread.sendall(b"{}")
    slow = connect(request({"gate": str(tmp_path / "gate")}))
    assert rest_of(connect()) == b""  # so the limit has passed for the older three too
    assert all(is_held(url, link) for link in (answered, refused_unread, slow))
    (tmp_path / "gate").touch()
    assert slow.recv(12) == b"HTTP/1.1 200"

    set_limits(url, KEEP_ALIVE_SECONDS=0.1)
    assert rest_of(answered).count(b"200 OK") == 1
    assert b"There is no route" in rest_of(refused_unread)


@pytest.mark.parametrize(
    "limits", [{"CLIENT_SECONDS": 0.5}, {"MAX_UNSENT_BYTES": 1, "HURRIED_SECONDS": 0.5}], ids=["late", "much"]
)
def test_a_client_that_does_not_read_is_dropped(url, connect, limits):
    bodies = [{"size": LARGE}, {"size": LARGE, "stream": True}]
    links = [connect(request(body, version)) for body in bodies for version in ("1.0", "1.1")]
    assert [link.recv(12) for link in links] == [b"HTTP/1.1 200"] * 4
    assert all(is_held(url, link) for link in links)
    set_limits(url, **limits)
    wait_for(lambda: not any(is_held(url, link) for link in links), 20)
    assert all(len(rest_of(link)) < LARGE for link in links)


def test_http_1_0_gets_no_chunks_even_when_its_first_line_comes_in_parts(url, connect):
    whole = request({"size": 1, "stream": True}, "1.0")
    link = connect(whole[:9])
    assert connect(PING).recv(12) == b"HTTP/1.1 200"  # so the first part has been read
    link.sendall(whole[9:])
    assert rest_of(link).endswith(b"\r\n\r\n" + b'data: "x"\n\n' * 3)


def test_pipelined_requests_are_answered_up_to_a_limit(connect):
    last = b"GET /ping HTTP/1.1\r\nConnection: close\r\n\r\n"
    assert rest_of(connect(PING * 63 + last)).count(b"200 OK") == 64
    assert rest_of(connect(PING * 65)).endswith(b"Over 64 requests were sent ahead of their answers.")


def test_a_client_that_leaves_ends_the_first_request_of_its_pipeline(url, connect, tmp_path):
    link = connect(request({"gate": str(tmp_path / "gate")}) + PING)
    wait_for(lambda: "sagegen_requests_in_flight 1.0" in httpx.get(url + "/metrics").text)
    logged = len(url.request_lines())
    link.close()
    try:
        assert wait_for(lambda: url.request_lines()[logged:], 20)[0]["status"] == 499
    finally:
        (tmp_path / "gate").touch()


@pytest.mark.parametrize("end", [b"", b"\r\n"])
def test_a_head_has_a_limit_on_its_lines(connect, end):
    assert b"limit of 256 headers" in rest_of(connect(b"GET /ping HTTP/1.1\r\n" + b"a: b\r\n" * 300 + end))


def test_a_length_with_thousands_of_zeros_before_it_is_read(connect):
    assert connect(request({}).replace(b"Length: ", b"Length: " + b"0" * 5000)).recv(12) == b"HTTP/1.1 200"


def test_the_soft_limit_on_open_files_is_raised(url):
    assert psutil.Process(url.process.pid).rlimit(psutil.RLIMIT_NOFILE) == (256, 256)


@pytest.mark.parametrize(
    "sent",
    [b"", b"GET /ping HTTP/1.1\r\nHo", b"POST /invocations HTTP/1.0\r\nContent-Length: 9\r\n\r\n{", PING],
    ids=["nothing", "half a head", "half a body", "idle"],
)
def test_more_connections_than_descriptors_stop_neither_ping_nor_a_running_request(
    url, connect, tmp_path, sent
):
    running = connect(request({"gate": str(tmp_path / "gate")}))
    wait_for(lambda: "sagegen_requests_in_flight 1.0" in httpx.get(url + "/metrics").text)
    links = [connect(sent) for _ in range(400)]
    assert httpx.get(url + "/ping", timeout=30).status_code == 200
    assert not is_held(url, links[0]) and is_held(url, links[-1])
    (tmp_path / "gate").touch()
    assert running.recv(12) == b"HTTP/1.1 200"
    assert "Traceback" not in url.log()


def test_ping_answers_when_the_script_holds_most_of_the_descriptors(url, connect):
    assert connect(request({"files": 150})).recv(12) == b"HTTP/1.1 200"
    links = [connect() for _ in range(150)]
    assert httpx.get(url + "/ping", timeout=30).status_code == 200
    assert not is_held(url, links[0])


def test_waiting_requests_leave_a_descriptor_for_ping(url, connect, tmp_path):
    assert "so max_queue is 143 and not 500" in url.log()
    links = [connect(request({"gate": str(tmp_path / "gate")})) for _ in range(300)]
    wait_for(lambda: len(select.select(links, [], [], 0)[0]) == 300 - 144)
    assert httpx.get(url + "/ping", timeout=30).status_code == 200
    (tmp_path / "gate").touch()
    statuses = [link.recv(12)[-3:] for link in links]
    assert (statuses.count(b"200"), statuses.count(b"429")) == (144, 156)
