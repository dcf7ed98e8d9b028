"""What becomes of a script's results and events on their way to each kind of caller."""

import json
import sys

import httpx
import pytest

import sagegen
from sagegen.errors import GenerationError
from sagegen.hooks import HookedModel
from sagegen.hooks.context import Context
from sagegen.service.call import Call
from sagegen_deploy import Endpoint
from sagegen_deploy.targets import RemoteModel
from support.checkpoints import put
from support.server import running_server

ECHO = """
import json
import sys
from sagegen import hooks

def model_fn(model_dir):
    return None

def predict_fn(data, model):
    return iter(data["events"]) if data.get("stream") else data["result"]
"""
INDENTED = "output_fn = lambda prediction, accept: json.dumps(prediction, indent=2)"
OUTPUT_FNS = {
    "none": "",
    "calls ours": "output_fn = lambda prediction, accept: hooks.output_fn(prediction, accept)",
    "text": INDENTED,
    "data": "output_fn = lambda prediction, accept: prediction",
    "pair": "output_fn = lambda prediction, accept: (json.dumps(prediction).encode(), accept)",
}
EVENTS = [{"token": {"text": "two\nlines"}}, {"choices": [{"text": "好"}]}]
STREAM = {"events": EVENTS, "stream": True}
ONE = {"generated_text": "], 好", "warnings": ["Cut."]}


@pytest.fixture(autouse=True)
def forget_scripts(monkeypatch):
    """Importing a script puts its folder on the module path."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("inference", None)


def hooked(folder, script):
    return HookedModel(put(folder, {"code/inference.py": script}))


def generate(model, body):
    """Returns what the server's /generate sends."""
    context = Context(model.host, Call(wants_one_object=True))
    return model.respond(json.dumps(body).encode(), "application/json", None, context)


@pytest.mark.parametrize("output_fn", OUTPUT_FNS.values(), ids=OUTPUT_FNS)
def test_every_output_fn_gives_the_same_data(tmp_path, output_fn):
    model = hooked(tmp_path, ECHO + output_fn)
    assert model.answer({"result": (ONE,)}) == model.invoke({"result": [ONE]}) == [ONE]
    assert list(model.answer(STREAM)) == EVENTS
    assert model.invoke(STREAM).endswith("}\n\ndata: [DONE]\n\n")


@pytest.mark.parametrize("output_fn", OUTPUT_FNS.values(), ids=OUTPUT_FNS)
def test_generate_unwraps_a_list_of_one_once_and_nothing_else(tmp_path, output_fn):
    model = hooked(tmp_path, ECHO + output_fn)
    assert json.loads(generate(model, {"result": [ONE]})) == ONE
    assert json.loads(generate(model, {"result": [[ONE]]})) == [ONE]
    for result in (ONE, [ONE, ONE], []):
        assert json.loads(generate(model, {"result": result})) == result
    [event] = generate(model, {"events": [[7]], "stream": True})
    assert json.loads(event.replace(b"data:", b"")) == [7]


@pytest.mark.parametrize("written", [b"[1]\n[2]\n", b"[sic]", b"[\xff]"])
def test_on_generate_an_output_fn_gets_the_list_and_may_write_anything(tmp_path, written):
    model = hooked(tmp_path, f"{ECHO}output_fn = lambda prediction, accept: prediction[0] and {written!r}")
    assert generate(model, {"result": [ONE]}) == written


def test_indented_events_reach_every_reader(tmp_path, monkeypatch):
    with running_server(put(tmp_path, {"code/inference.py": ECHO + INDENTED})) as url:
        monkeypatch.setenv("AWS_ENDPOINT_URL_SAGEMAKER_RUNTIME", str(url))
        assert httpx.post(f"{url}/invocations", json=STREAM).text.startswith('data: {\ndata:   "token"')
        assert list(Endpoint("demo").events(STREAM)) == EVENTS
        assert list(RemoteModel(url, {}, None, None).answer(STREAM)) == EVENTS
    assert list(HookedModel(tmp_path).answer(STREAM)) == EVENTS


@pytest.mark.parametrize("chunks", [["data: 1\n", "\ndata: a\n\n"], [1, "a"]], ids=["events", "plain"])
def test_a_transform_fn_may_stream_events_or_plain_chunks(tmp_path, chunks):
    script = f"model_fn = lambda folder: None\ntransform_fn = lambda *arguments: iter({chunks!r})"
    assert list(hooked(tmp_path, script).answer({})) == [1, "a"]


def test_data_is_checked_and_copied_both_ways(tmp_path):
    script = """
model_fn = lambda folder: None
predict_fn = lambda data, model: {1: (data["inputs"].pop(),)} if data else {"a set"}
"""
    model = hooked(tmp_path, script)
    body = {"inputs": ["a"]}
    assert model.answer(body) == {"1": ["a"]}
    assert body == {"inputs": ["a"]}
    with pytest.raises(sagegen.RequestError, match="must be JSON data: a set cannot"):
        model.answer({"inputs": {"a"}})
    with pytest.raises(GenerationError, match="output_fn raised TypeError: a set cannot"):
        model.answer({})


def test_our_output_fn_gives_a_script_the_same_text_on_generate(tmp_path):
    script = (
        "output_fn = lambda result, accept: json.loads(hooks.output_fn(result, accept))[0]['warnings'][0]"
    )
    assert generate(hooked(tmp_path, ECHO + script), {"result": [ONE]}) == b"Cut."


REUSES_ITS_RESULT = """
import time

class Buffer:
    def tolist(self):
        time.sleep(0.005)  # as a copy from a GPU does, this lets other threads run
        return self.value

def model_fn(model_dir):
    return Buffer()

def predict_fn(data, buffer):
    buffer.value = data["inputs"]
    return {"echo": buffer}
"""


def test_a_result_that_the_script_reuses_is_copied_before_the_next_request(tmp_path):
    prompts = list("012345")
    lines = hooked(tmp_path, REUSES_ITS_RESULT).answer_records({"inputs": prompt} for prompt in prompts)
    assert [line["echo"] for line in lines] == prompts
