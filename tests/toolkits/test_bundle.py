"""A packaged bundle under each of the real toolkits. The generic one is part of the quick tests.

None of `sagegen deploy`'s variables is set, as when the sagemaker SDK alone deploys the bundle.
"""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

import sagegen
from support import ROOT, adapters
from support.checkpoints import put
from support.cloud import commands
from support.server import wait_for
from support.toolkit import ENDLESS, has_torch, running, running_toolkit, unpacked_bundle

WORKERS = 2
SETTINGS = {"parameters": {"max_new_tokens": 6}, "kernels": "torch", "threads": 1, "log_text": True}
JSON = {"content-type": "application/json"}
# Follows the shipped inference.py, and so replaces one of its hooks.
ONE_HOOK = """
from wording import PREFIX

def input_fn(body, content_type):
    data = hooks.input_fn(body, content_type)
    if not isinstance(data, dict) or not (english := data.pop("english", None)):
        return data
    if "secret" in english:
        raise sagegen.RequestError("No secrets, please.")
    return data | {"inputs": PREFIX + english}
"""


@pytest.fixture(scope="module")
def settings(tiny_t5, tmp_path_factory):
    adapter = adapters.save(tmp_path_factory.mktemp("sql"), tiny_t5, lora_alpha=200)
    return SETTINGS | {"adapters": {"sql": str(adapter)}}


@pytest.fixture(scope="module")
def model_dir(tiny_t5, settings, tmp_path_factory):
    script = (ROOT / "code/inference.py").read_text() + ONE_HOOK
    files = {"inference.py": script, "wording.py": "PREFIX = 'Translate to German, please: '"}
    code = put(tmp_path_factory.mktemp("code"), files)
    return unpacked_bundle(tiny_t5, tmp_path_factory.mktemp("bundle"), code=code, overrides=settings)


@pytest.fixture(scope="module")
def alone(tiny_t5, settings):
    """The same model with no toolkit around it."""
    with sagegen.load(tiny_t5, **settings) as service:
        yield service


@pytest.fixture(
    scope="module",
    params=[
        "generic",
        *(pytest.param(name, marks=pytest.mark.integration) for name in ("huggingface", "pytorch")),
    ],
)
def toolkit(request, model_dir):
    with running_toolkit(request.param, model_dir, workers=WORKERS) as toolkit:
        yield toolkit


@pytest.mark.parametrize(
    "body", [{"inputs": "Translate: hello"}, {"inputs": ["one", "two"]}, {"ask": "Why? é"}]
)
def test_it_answers(toolkit, alone, body):
    response = toolkit.post(body)
    assert response.status_code == 200
    assert response.json() == alone.answer(body)


@pytest.mark.parametrize(
    ("request_", "status", "words"),
    [
        ({"body": {"inputs": "Hello", "max_new_token": 3}}, 422, "Did you mean 'max_new_tokens'?"),
        ({"body": {"inputs": "Hello", "温度": 3}}, 422, "温度"),
        ({"content": b'{"inputs": ', "headers": JSON}, 400, "Invalid JSON"),
        ({"content": b"", "headers": JSON}, 400, "empty"),
        ({"content": b"\x89PNG", "headers": {"content-type": "image/png"}}, 415, "image/png"),
        ({"body": {"inputs": "Hello"}, "headers": {"accept": "text/csv"}}, 406, "text/csv"),
    ],
    ids=["typo", "not ascii", "cut short", "empty", "content type", "accept"],
)
def test_a_bad_request_gets_a_clean_error_and_harms_no_worker(toolkit, request_, status, words):
    workers = toolkit.workers()
    response = toolkit.post(**request_)
    assert response.status_code == status
    assert response.json().keys() == {"error", "error_type"}
    assert words in response.json()["error"]
    assert [toolkit.post({"inputs": "Hello"}).status_code for _ in workers] == [200] * WORKERS
    assert toolkit.workers() == workers


def test_it_says_what_runs_the_model_only_when_asked(toolkit, alone):
    header, body = "X-Amzn-SageMaker-Custom-Attributes", {"inputs": "Hello"}
    asked = toolkit.post(body, headers={header: "sagegen=info"})
    facts = f"device cpu, precision float32, runner {alone.info.runner}"
    assert asked.headers[header] == f"sagegen: {facts}, in the toolkit"
    for plain in [toolkit.post(body, headers={header: "trace=1"}) for _ in range(WORKERS)]:
        assert header not in plain.headers and plain.content == asked.content


def test_the_adapter_header_chooses_the_adapter(toolkit, alone):
    header = "X-Amzn-SageMaker-Adapter-Identifier"
    body = {"ask": "Hello"}
    expected = alone.answer(body | {"adapter_id": "sql"})
    assert expected != alone.answer(body)
    assert toolkit.post(body, headers={header: "sql"}).json() == expected
    assert toolkit.post(body, headers={header: "sqll"}).status_code == 404
    assert [toolkit.post(body).json() for _ in range(WORKERS)] == [alone.answer(body)] * WORKERS


def test_one_edited_hook_takes_effect_in_front_of_the_shared_engine(toolkit, alone):
    expected = alone.generate("Translate to German, please: Hello")
    assert expected != alone.generate("Hello")
    assert toolkit.post({"english": "Hello"}).json() == [{"generated_text": expected}]
    last_event = toolkit.post({"english": "Hello", "stream": True}).text.split("data: ")[-1]
    assert json.loads(last_event)["generated_text"] == expected
    refused = toolkit.post({"english": "a secret"})
    assert (refused.status_code, refused.json()["error"]) == (422, "No secrets, please.")


def test_records_come_back_as_lines(toolkit, alone):
    content = b'{"id": 1, "inputs": "one"}\n{"id": 2, "inputs": 2}\n'
    response = toolkit.post(content=content, headers={"content-type": "application/jsonlines"})
    good, bad = map(json.loads, response.text.splitlines())
    assert good == {"id": 1, "generated_text": alone.generate("one")}
    assert (bad["id"], bad["error_type"]) == (2, "validation")


def test_a_stream_comes_as_one_body(toolkit, alone):
    response = toolkit.post({"inputs": "Hello", "stream": True})
    events = [json.loads(part.removeprefix("data: ")) for part in response.text.split("\n\n")[:-1]]
    assert int(response.headers["content-length"]) == len(response.content)
    assert "".join(event["token"]["text"] for event in events) == alone.generate("Hello")


def test_all_workers_use_one_engine(toolkit, alone):
    prompts = [f"Prompt number {number}" for number in range(4 * WORKERS)]
    with ThreadPoolExecutor(2 * WORKERS) as pool:
        answers = [
            response.json() for response in pool.map(lambda text: toolkit.post({"ask": text}), prompts)
        ]
    assert [answer["answer"] for answer in answers] == alone.generate(prompts)
    [engine] = toolkit.engines()
    assert len(toolkit.workers()) == WORKERS
    assert engine.environ()["PYTHONPATH"].count("/model/code")  # it runs the bundle's copy of sagegen
    if toolkit.name == "generic":  # the other two import torch themselves
        assert not any(map(has_torch, toolkit.workers()))


def test_a_request_is_logged_with_its_tokens(toolkit):
    assert toolkit.post({"inputs": "Hello", "min_new_tokens": 11, "max_new_tokens": 11}).status_code == 200
    toolkit.wait_for_log(r'"status": 200, .*"generated_tokens": 11,')


@pytest.mark.integration
def test_bench_says_that_a_toolkit_cannot_stream(toolkit, tmp_path):
    flags = ("-c", WORKERS, "--seconds", 0, "--plot", tmp_path / "plot.png", "--json")
    report = commands.run("bench", toolkit.url, *flags).json
    assert report["streams"] is False
    assert report["levels"][0]["generated_tokens"] == 64 * report["levels"][0]["requests"] > 0


@pytest.mark.integration
def test_a_killed_engine_gives_a_500_and_is_replaced(toolkit, alone):
    workers, [killed] = toolkit.workers(), toolkit.engines()
    with ThreadPoolExecutor() as pool:
        in_flight = pool.submit(toolkit.post, ENDLESS | {"inputs": ["Go on."] * 400})
        toolkit.wait_for_log("asks 'Go on.'")
        killed.kill()
        assert in_flight.result().status_code == 500
        assert in_flight.result().json()["error_type"] == "generation"
    assert toolkit.post({"ask": "Hello"}).json() == {"answer": alone.generate("Hello")}
    assert len(toolkit.engines()) == 1
    assert toolkit.workers() == workers


@pytest.mark.integration
def test_the_engine_outlives_one_worker_but_not_the_toolkit(toolkit):
    """Last, since it stops the toolkit."""
    [engine] = toolkit.engines()
    starter = engine.parent()
    assert starter in toolkit.workers()
    starter.kill()
    wait_for(lambda: len(set(toolkit.ready_workers()) - {starter}) == WORKERS)
    wait_for(lambda: toolkit.post({"ask": "Hello"}).status_code == 200)
    assert toolkit.engines() == [engine]

    toolkit.launcher.terminate()
    wait_for(lambda: not running([engine]))
