"""Every route of a real server, and bodies that must never give a 500."""

import json
import math
import re
import socket
from contextlib import suppress
from urllib.parse import urlsplit

import httpx
import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

from sagegen.parameters import PARAMETER_NAMES
from support.server import running_server, wait_for

CHAT = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def url(tiny_llama):
    env = {"SAGEGEN_PARAMETERS_MAX_NEW_TOKENS": "5", "SAGEGEN_UNKNOWN_MODELS": "refuse"}
    with running_server(tiny_llama, env=env) as url:
        yield url


@pytest.fixture(scope="module")
def http(url):
    with httpx.Client(base_url=url, timeout=120) as client:
        yield client


@pytest.fixture(scope="module")
def text(http):
    return http.post("/invocations", json={"ask": "Hi"}).json()["answer"]


def events(response):
    assert response.headers["content-type"] == "text/event-stream"
    *parts, rest = response.text.split("\n\n")
    assert rest == ""
    return [part[6:] if part == "data: [DONE]" else json.loads(part.removeprefix("data: ")) for part in parts]


def test_the_keys_choose_the_shape_on_every_route(http, text):
    full = {"generated_text": "Hi" + text}
    for route in ("/invocations", "/", "/endpoints/any-name/invocations"):
        assert http.post(route, json={"inputs": "Hi"}).json() == [full]
        assert http.post(route, json={"prompt": "Hi"}).json()["choices"][0]["text"] == text
    assert http.post("/generate", json={"inputs": "Hi"}).json() == full
    assert http.post("/v1/completions", json={"prompt": "Hi"}).json()["usage"]["completion_tokens"] == 5
    assert http.post("/", content="Hi", headers={"content-type": "text/plain"}).json() == [full]


@pytest.mark.parametrize("route", ["/generate_stream", "/invocations", "/endpoints/demo/invocations"])
def test_tgi_streams(http, text, route):
    body = {"inputs": "Hi"} | ({} if route == "/generate_stream" else {"stream": True})
    stream = events(http.post(route, json=body))
    assert "".join(event["token"]["text"] for event in stream) == text
    assert [event["generated_text"] for event in stream] == [None] * 4 + ["Hi" + text]


@pytest.mark.parametrize("chunked", [False, True])
def test_a_request_that_offers_an_upgrade_as_java_s_do_keeps_its_body(http, text, chunked):
    offer = {"connection": "Upgrade, HTTP2-Settings", "upgrade": "h2c", "http2-settings": "AAEAAEAA"}
    for _ in range(2):  # on one connection
        content = iter([b'{"ask": ', b'"Hi"}']) if chunked else b'{"ask": "Hi"}'
        assert http.post("/invocations", content=content, headers=offer).json() == {"answer": text}


@pytest.mark.parametrize(
    ("start", "words"),
    [
        (b"POST /invocations HTTP/1.1\r\nX-Long: ", b"over the limit of 65,536 bytes"),
        (b"POST /", b"over the limit"),
        (b"POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n0\r\nX-Long: ", b"over the limit"),
        (b"CONNECT localhost:1 HTTP/1.1\r\n\r\n", b"Invalid HTTP request"),
    ],
    ids=["header", "path", "trailer", "connect"],
)
def test_a_head_with_no_end_is_refused(url, start, words):
    with socket.create_connection(("127.0.0.1", urlsplit(url).port), timeout=120) as connection:
        with suppress(ConnectionError):
            connection.sendall(start)
            for _ in range(200):
                connection.sendall(b"a" * 65536)
        response = connection.recv(1000)
    assert response.startswith(b"HTTP/1.1 400") and words in response


def test_a_client_of_http_1_0_gets_a_stream_with_no_chunks(url, http):
    body = b'{"ask": "Hi", "stream": true}'
    with socket.create_connection(("127.0.0.1", urlsplit(url).port), timeout=120) as connection:
        connection.sendall(b"POST /invocations HTTP/1.0\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))
        response = connection.makefile("rb").read()
    assert response.partition(b"\r\n\r\n")[2] == http.post("/invocations", content=body).content


def test_a_bare_prompt_is_streamed_too(http, text):
    assert events(http.post("/generate_stream", json="Hi"))[-1]["generated_text"] == "Hi" + text


def test_an_openai_stream_has_the_scores_and_usage_of_the_whole(http):
    body = {"messages": CHAT, "n": 2, "seed": 3, "logprobs": True, "top_logprobs": 2}
    whole = http.post("/v1/chat/completions", json=body).json()
    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, usage, done = events(http.post("/v1/chat/completions", json=body | streaming))
    assert (usage["usage"], done) == (whole["usage"], "[DONE]")
    for choice in whole["choices"]:
        own = [chunk["choices"][0] for chunk in chunks if chunk["choices"][0]["index"] == choice["index"]]
        assert "".join(part["delta"]["content"] for part in own) == choice["message"]["content"]
        scores = choice["logprobs"]["content"]
        streamed = [part["logprobs"]["content"][0]["logprob"] for part in own]
        assert streamed == pytest.approx([score["logprob"] for score in scores], abs=1e-3)
        assert all(-math.inf < score["logprob"] < 0 and len(score["top_logprobs"]) == 2 for score in scores)


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/generate", {"inputs": "Hi"}),
        ("/generate_stream", {"inputs": "Hi"}),
        ("/endpoints/demo/invocations", {"ask": "Hi"}),
        ("/v1/completions", {"prompt": "Hi"}),
        ("/v1/chat/completions", {"messages": CHAT, "stream": True}),
    ],
)
def test_every_route_says_that_an_answer_was_cut(http, route, body):
    response = http.post(route, json=body | {"max_time": 0.05, "min_tokens": 2000, "max_tokens": 2000})
    if response.headers["content-type"] == "text/event-stream":
        *_, last = (event for event in events(response) if event != "[DONE]")
    else:
        last = response.json()
    [answer] = last.get("choices", [last])
    assert answer["truncated"] is True
    assert "The time ran out" in answer["warnings"][-1]


def test_a_spreadsheet_gives_one_line_a_row(http, text):
    table = "Café questions;\r\n;\r\nID;Ask \r\n7;Hi\r\n8;\r\n".encode("cp1252")
    response = http.post("/invocations", content=table, headers={"content-type": "text/csv; charset=cp1252"})
    good, bad = map(json.loads, response.text.splitlines())
    assert response.headers["content-type"] == "application/jsonlines"
    assert (good, bad["id"], bad["error_type"]) == ({"id": "7", "answer": text}, "8", "validation")


def chunked():
    yield from [b" " * 100_000] * 70


@pytest.mark.parametrize(
    ("request_", "status", "words"),
    [
        ({"content": "{"}, 400, "Invalid JSON"),
        ({"content": "[" * 6_000_000}, 400, "64 levels"),
        ({"json": {"ask": "Hi"}, "headers": {"accept": "text/html"}}, 406, "text/html"),
        ({"content": b" " * 7_000_000}, 413, "6,291,456"),
        ({"content": chunked()}, 413, "6,291,456"),
        ({"content": "x", "headers": {"content-type": "image/png"}}, 415, "image/png"),
        ({"json": {"ask": "word " * 1_200_000}}, 422, "tokens"),
        ({"json": {"ask": "Hi", "stop": ["x"] * 1_000_000}}, 422, "stop"),
        ({"json": {"ask": "Hi", "num_beams": 1_000_000}}, 422, "num_beams"),
        ({"json": {"inputs": ["Hi"] * 200, "num_beams": 32}}, 422, "4,096"),
        ({"json": [{"ask": "Hi", "num_beams": 32}] * 200}, 422, "4,096"),
        ({"json": {"ask": "Hi", "adapter_id": "/etc", "stream": True}}, 422, "adapter"),
    ],
    ids=range(12),
)
def test_a_refusal_names_its_cause_and_the_next_request_is_served(http, text, request_, status, words):
    response = http.post("/invocations", **request_)
    assert response.status_code == status
    assert response.json().keys() == {"error", "error_type"}
    assert words in response.json()["error"]
    assert len(response.content) < 1000
    assert http.post("/invocations", json={"ask": "Hi"}).json() == {"answer": text}


def test_wrong_routes_answer_in_the_form_of_their_family(http):
    assert http.get("/nothing").json()["error_type"] == "not_found"
    assert (http.get("/invocations").status_code, http.get("/generate").headers["allow"]) == (405, "POST")
    assert http.get("/v1/models/other").json()["error"]["code"] == "not_found"
    assert http.post("/v1/completions", content="{").json()["error"]["type"] == "invalid_request_error"


def test_a_model_that_is_not_listed_is_a_404_on_every_route(http):
    [listed] = http.get("/v1/models").json()["data"]
    assert http.post("/", json={"messages": CHAT, "model": listed["id"]}).json()["model"] == listed["id"]
    body = {"messages": CHAT, "model": "sql-v2"}
    for route in (
        "/invocations",
        "/",
        "/generate",
        "/generate_stream",
        "/v1/chat/completions",
        "/v1/completions",
    ):
        assert http.post(route, json=body).status_code == 404
    for route in ("/endpoints/demo/invocations", "/endpoints/demo/invocations-response-stream"):
        assert http.post(route, json=body).json()["OriginalStatusCode"] == 404
    assert http.post("/", json=[body]).json()[0]["error_type"] == "not_found"


def test_facts(http, tiny_llama):
    assert [http.get(route).status_code for route in ("/ping", "/health", "/docs")] == [200] * 3
    info = http.get("/info").json()
    assert (info["model_id"], info["device"], info["max_total_tokens"]) == (str(tiny_llama), "cpu", 2048)
    batch = http.get("/execution-parameters").json()
    assert batch == {"MaxConcurrentTransforms": 32, "BatchStrategy": "SINGLE_RECORD", "MaxPayloadInMB": 3}


def test_the_openapi_page_has_every_route_and_its_examples_work(http):
    paths = http.get("/openapi.json").json()["paths"]
    posts = {path: methods["post"] for path, methods in paths.items() if "post" in methods}
    assert paths.keys() - posts.keys() == {
        "/ping", "/health", "/info", "/execution-parameters", "/v1/models", "/v1/models/{name}", "/metrics",
        "/adapters/{name}", "/tokenizer_info", "/fingerprint",
    }  # fmt: skip
    assert posts.keys() == {
        "/invocations", "/endpoints/{name}/invocations", "/endpoints/{name}/invocations-response-stream",
        "/invocations-response-stream", "/", "/generate", "/generate_stream", "/v1/chat/completions",
        "/v1/completions", "/adapters", "/tokenize", "/detokenize",
        "/endpoints/{name}/openai/v1/chat/completions",
        "/endpoints/{name}/inference-components/{component}/openai/v1/chat/completions",
    }  # fmt: skip
    del posts["/adapters"]
    for path in ("/tokenize", "/detokenize"):
        example = posts.pop(path)["requestBody"]["content"]["application/json"]["example"]
        assert http.post(path, json=example).status_code == 200
    for path, operation in posts.items():
        for example in operation["requestBody"]["content"]["application/json"]["examples"].values():
            route = path.format(name="demo", component="base")
            assert http.post(route, json=example["value"]).status_code == 200


def test_the_openapi_page_has_the_bodies_own_fields_and_limits(http):
    page = http.get("/openapi.json")
    for name in re.findall(r'"\$ref": "([^"]*)"', page.text):
        assert name.removeprefix("#/components/schemas/") in page.json()["components"]["schemas"]
    content = page.json()["paths"]["/invocations"]["post"]["requestBody"]["content"]["application/json"]
    valid = jsonschema.Draft202012Validator(content["schema"]).is_valid
    assert all(valid(example["value"]) for example in content["examples"].values())
    assert all(map(valid, [{"inputs": [CHAT, "Hi"]}, {"prompt": [[1], "Hi"]}, {"prompt": [1, 2]}]))
    assert valid({"messages": CHAT, "tools": [{"function": {"name": "a"}}], "tool_choice": "required"})
    for wrong in ({"top_logprobs": 21}, {"num_beams": 33}, {"tools": [{"function": {"name": "a b"}}]}):
        assert not valid({"messages": CHAT, **wrong})


def test_a_request_shows_in_the_log_and_the_metrics_without_its_text(http, url):
    def metrics():
        families = text_string_to_metric_families(http.get("/metrics").text)
        return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}

    before = metrics()
    response = http.post("/v1/completions", json={"prompt": "a secret"}, headers={"x-request-id": "mine-1"})
    odd = http.post("/v1/completions", json={"prompt": "Hi", "a secret": 1}, headers={"x-request-id": 'a "b'})
    assert response.headers["x-request-id"] == "mine-1"
    wait_for(lambda: odd.headers["x-request-id"] in url.log())
    [line] = [line for line in url.request_lines() if line["request_id"] == "mine-1"]
    assert (line["status"], line["route"], line["generated_tokens"]) == (200, "/v1/completions", 5)
    assert 0 < line["first_token_seconds"] <= line["seconds"]
    assert "secret" not in url.log() and 'a \\"b' not in url.log()
    assert url.log().count("device cpu, precision") == 1
    grown = {key: value - before.get(key, 0) for key, value in metrics().items()}
    assert grown["sagegen_requests_total", "/v1/completions", "422"] == 1
    assert grown["sagegen_generated_tokens_total",] == 5
    assert grown["sagegen_time_to_first_token_seconds_count",] == 1
    assert {("sagegen_queue_size",), ("sagegen_batch_size",), ("sagegen_cache_blocks_used",)} <= grown.keys()
    assert grown[("sagegen_preemptions_total",)] == 0


NAMES = sorted(
    PARAMETER_NAMES - {"max_length"}
    | {"stream", "stream_options", "id", "model", "logprobs", "top_logprobs", "echo", "tools", "parameters"}
    | {"role", "content", "type", "text", "value", "error", "error_type"}
)
NUMBERS = st.sampled_from([-1, 0, 1, 2, 3, 0.5, 1e-40, 1e308, 49_151, 49_152, 2**31 - 1, 2**64, 10**400])
WORDS = st.sampled_from(
    ["", "2", "true", "user", "json", "regex", "text", "(", "\ud800", "\0", "unreadable_body"]
)
VALUES = st.recursive(
    st.none() | st.booleans() | NUMBERS | WORDS | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(NAMES), inner, max_size=3),
    max_leaves=5,
)
MESSAGES = st.lists(st.fixed_dictionaries({"role": WORDS, "content": WORDS | VALUES}), max_size=3)
PROMPTS = st.sampled_from([{"inputs": "Hi"}, {"ask": "Hi"}, {"prompt": "Hi"}, {"messages": CHAT}])
ODD_PROMPTS = st.dictionaries(
    st.sampled_from(["inputs", "ask", "prompt", "messages"]), VALUES | MESSAGES, max_size=1
)
OPTIONS = st.dictionaries(st.sampled_from(NAMES), NUMBERS | st.booleans() | VALUES, max_size=3)
BODIES = st.builds(dict.__or__, PROMPTS | ODD_PROMPTS, OPTIONS).map(json.dumps) | VALUES.map(json.dumps)
SCRAPS = st.sampled_from([*'",;\t\r\n{}[]\\\0\ufeffé', "inputs", "ask", "id", '{"ask": "Hi"}']).map(
    str.encode
)
CONTENTS = (
    BODIES.map(str.encode)
    | st.lists(BODIES, min_size=2, max_size=3).map(lambda lines: "\n".join(lines).encode())
    | st.lists(SCRAPS | st.binary(max_size=3), max_size=12).map(b"".join)
)
TYPES = st.sampled_from(
    [
        "",
        "",
        "",
        "",
        "application/jsonlines",
        "text/csv",
        "text/tsv",
        "text/plain",
        "text/csv; charset=utf-16",
    ]
)


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(CONTENTS, TYPES, st.sampled_from(["/invocations", "/generate", "/generate_stream", "/v1/completions"]))
def test_no_body_gives_a_server_error(http, content, content_type, route):
    response = http.post(route, content=content, headers={"content-type": content_type})
    assert response.status_code in (200, 400, 404, 422), response.text
    assert response.content.decode().endswith("\n")
    assert '"error_type": "generation"' not in response.text and "server_error" not in response.text
