"""The hooks as a toolkit calls them, and users' scripts in the hosts that have no toolkit."""

import copy
import json
import logging
import runpy
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

import sagegen
from sagegen import hooks
from sagegen.errors import GenerationError, LoadError, OverloadedError, SettingsError
from sagegen.hooks import HookedModel, Hooks
from sagegen.hooks.context import Context
from sagegen.protocol import Records
from sagegen.service.call import Call
from sagegen.service.loading import HostInfo
from sagegen.settings import load_settings
from sagegen_deploy.bundle.code import FOOTER
from support import ROOT

CODE = ROOT / "code"
JSON = "application/json"

EXISTING_SCRIPT = """
import json
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer
from wording import PREFIX

def model_fn(model_dir):
    return AutoModelForSeq2SeqLM.from_pretrained(model_dir), AutoTokenizer.from_pretrained(model_dir)

def input_fn(request_body, request_content_type):
    if request_content_type != "application/json":
        raise ValueError("Unsupported content type")
    return json.loads(request_body)

def predict_fn(data, model_and_tokenizer):
    model, tokenizer = model_and_tokenizer
    ids = model.generate(**tokenizer(PREFIX + data.pop("question"), return_tensors="pt"), max_new_tokens=5)
    return tokenizer.decode(ids[0], skip_special_tokens=True)

def output_fn(prediction, accept):
    return json.dumps({"reply": prediction}), accept
"""


class ToolkitContext:
    """What the hooks use of the model server's context. tests/toolkits runs the real one."""

    def __init__(self, request_headers=()):
        self.request_processor = [SimpleNamespace(get_request_properties=lambda: dict(request_headers))]
        self.system_properties = {"gpu_id": None}
        self.request_ids = {0: "request-1"}
        self.status, self.headers = (200, ""), {}

    def set_response_status(self, code=200, phrase="", idx=0):
        self.status = (code, phrase)

    def get_response_headers(self, idx):
        return self.headers

    def set_response_header(self, idx, key, value):
        self.headers[key] = value


def completed(**own):
    hooks.complete(own)
    return own


def invoke(script, model, body, content_type=JSON, accept=JSON, headers=()):
    context = ToolkitContext(headers)
    data = script["input_fn"](body, content_type, context)
    return script["output_fn"](script["predict_fn"](data, model, context), accept, context), context


def code_folder(path, script):
    path.mkdir(exist_ok=True)
    (path / "inference.py").write_text(script)
    return path


@pytest.fixture(scope="module")
def script():
    return runpy.run_path(str(CODE / "inference.py"))


def test_without_a_context_the_hooks_are_plain_functions(script, llama):
    request = script["input_fn"](bytearray(b'{"ask": "Hi"}'), None)
    request["max_new_tokens"] = 2
    result = script["predict_fn"](request, llama)
    assert result == {"answer": llama.generate("Hi", max_new_tokens=2)}
    assert script["output_fn"](result, JSON) == json.dumps(result, ensure_ascii=False) + "\n"
    with pytest.raises(sagegen.RequestError, match="Invalid JSON"):
        script["input_fn"]("{", JSON)
    with pytest.raises(ValueError, match="must not be empty"):
        script["predict_fn"]({"ask": ""}, llama)


@pytest.mark.parametrize(
    ("body", "content_type", "accept", "status", "error_type"),
    [
        ("{", JSON, JSON, 400, "unreadable_body"),
        ('{"ask": "Hi"}', JSON, "text/html", 406, "not_acceptable"),
        (" " * 7_000_000, JSON, JSON, 413, "too_large"),
        (None, "application/x-www-form-urlencoded", JSON, 415, "content_type"),
        ('{"ask": "Hi", "好": 1, "stream": true}', JSON, "text/html", 422, "validation"),
    ],
    ids=range(5),
)
def test_with_a_context_an_error_becomes_a_status(
    script, llama, body, content_type, accept, status, error_type
):
    output, context = invoke(script, llama, body, content_type, accept)
    assert context.status[0] == status
    assert context.status[1].isascii()
    assert json.loads(output)["error_type"] == error_type
    assert output.endswith("\n")


def test_a_toolkit_gets_a_whole_stream_in_one_body_and_a_log_line(script, llama, caplog):
    caplog.set_level(logging.INFO, "sagegen")
    output, _ = invoke(script, llama, '{"prompt": "Hi", "stream": true}')
    *events, done, rest = output.split("\n\n")
    pieces = [json.loads(event.removeprefix("data: "))["choices"][0]["text"] for event in events]
    assert ("".join(pieces), done, rest) == (llama.generate("Hi"), "data: [DONE]", "")
    line = json.loads(caplog.messages[-1])
    assert (line["request_id"], line["status"], line["generated_tokens"]) == ("request-1", 200, 6)


def test_records_stay_lines_when_a_hook_rebuilds_the_list(llama):
    script = completed(predict_fn=lambda data, model: [line | {"seen": True} for line in model.answer(data)])
    output, _ = invoke(script, llama, "id,ask\n1,Hi\n2,\n", "text/csv")
    assert [
        (line["id"], "answer" in line, line["seen"]) for line in map(json.loads, output.splitlines())
    ] == [
        ("1", True, True),
        ("2", False, True),
    ]


def test_overload_says_when_to_retry_and_later_hooks_never_see_the_error(llama):
    def predict_fn(data, model):
        raise OverloadedError("Full.")

    output, context = invoke(completed(predict_fn=predict_fn, output_fn=lambda *_: 1 / 0), llama, "{}")
    assert (context.status[0], context.headers, json.loads(output)["error"]) == (
        429,
        {"Retry-After": "1"},
        "Full.",
    )


def test_a_failure_in_the_middle_of_a_stream_is_never_a_200(llama):
    def predict_fn(data, model):
        yield next(model.answer(data))
        raise KeyError("lost")

    output, context = invoke(completed(predict_fn=predict_fn), llama, '{"ask": "Hi", "stream": true}')
    assert context.status[0] == 500
    assert "KeyError: 'lost'" in json.loads(output)["error"]


@pytest.mark.parametrize("log_text", [False, True])
def test_an_error_s_message_reaches_the_log_only_with_log_text(tmp_path, caplog, log_text):
    def predict_fn(data, model):
        try:
            return int(data["ask"])
        except ValueError as error:
            raise KeyError(data["ask"]) from error

    (tmp_path / "sagegen.toml").write_text(f"log_text = {json.dumps(log_text)}")
    script = completed(model_fn=lambda folder: "mine", predict_fn=predict_fn)
    model = script["model_fn"](str(tmp_path), ToolkitContext())
    output, _ = invoke(script, model, '{"ask": "my diagnosis"}')
    assert "KeyError: 'my diagnosis'" in output
    assert all(words in caplog.text for words in ("ValueError", "KeyError", 'int(data["ask"])'))
    assert ("my diagnosis" in caplog.text) == log_text


@pytest.mark.parametrize("hook", ["predict_fn", "transform_fn"])
def test_a_toolkit_s_request_needs_the_api_key_and_no_own_model_ignores_an_adapter(
    tmp_path, monkeypatch, hook
):
    monkeypatch.setenv("SAGEGEN_API_KEY", "sesame")
    script = completed(model_fn=lambda folder: "mine", **{hook: lambda *given: "answered"})
    model = script["model_fn"](str(tmp_path), ToolkitContext())

    def status(headers):
        if hook == "predict_fn":
            return invoke(script, model, "{}", headers=headers)[1].status[0]
        context = ToolkitContext(headers)
        script["transform_fn"](model, "{}", JSON, JSON, context)
        return context.status[0]

    key = {"X-Amzn-SageMaker-Custom-Attributes": "api_key=sesame"}
    assert [status(headers) for headers in ({}, {"X-API-Key": "芝麻"}, key)] == [401, 401, 200]
    assert status(key | {"X-Amzn-SageMaker-Adapter-Identifier": "sql"}) == 422


def test_a_handler_that_could_not_check_its_api_key_answers_nobody(tmp_path):
    code = code_folder(tmp_path / "mine", "model_fn = lambda folder: str.upper")
    assert HookedModel(tmp_path, code=code).invoke({"inputs": "a"}) == "A"
    with pytest.raises(SettingsError, match="api_key is set, but this host"):
        HookedModel(tmp_path, code=code, overrides={"api_key": "sesame"}).invoke({"inputs": "a"})


@pytest.mark.filterwarnings("ignore::sagegen.AnswerWarning")
def test_a_header_tells_of_the_warnings_that_a_hook_s_bare_text_lacks(llama):
    script = completed(predict_fn=lambda data, model: model.generate("word " * 9, **data))
    assert invoke(script, llama, "{}")[1].headers == {}
    [told] = invoke(script, llama, '{"truncate": 2}')[1].headers.values()
    assert told == "sagegen-warning=An answer was cut, or a prompt lost text."


def test_a_response_that_would_kill_the_worker_is_an_error(llama, monkeypatch):
    script = completed(output_fn=lambda *_: "é" * 3_300_000)
    output, context = invoke(script, llama, '{"ask": "Hi"}')
    assert context.status[0] == 500
    assert "6,600,000 bytes" in output
    monkeypatch.setenv("MMS_MAX_RESPONSE_SIZE", "6600000")
    assert invoke(script, llama, '{"ask": "Hi"}')[1].status[0] == 200


def test_completing_again_wraps_only_what_is_new():
    namespace = completed(input_fn=lambda body, content_type, context: (body, context))
    first = dict(namespace)
    exec(FOOTER, namespace)
    assert all(namespace[name] == first[name] for name in ("model_fn", "input_fn", "predict_fn", "output_fn"))
    namespace["output_fn"] = lambda prediction, accept: "new"
    hooks.complete(namespace)
    context = ToolkitContext()
    assert namespace["input_fn"]("body", JSON, context) == ("body", context)
    assert namespace["output_fn"]({}, JSON, context) == "new"


@pytest.mark.parametrize(
    ("own", "words"),
    [
        ({"input_fn": lambda body: body}, "input_fn.* must take 2 arguments"),
        ({"model_fn": "text"}, "must be a function"),
        ({"transform_fn": lambda *_: "", "output_fn": lambda *_: ""}, "both transform_fn and output_fn"),
    ],
)
def test_a_wrong_script_fails_at_the_start(own, words):
    with pytest.raises(LoadError, match=words):
        completed(**own)


def test_the_engine_is_called_by_many_threads_and_another_model_by_one(llama):
    def meet(barrier, seconds):
        def predict_fn(data, model):
            try:
                barrier.wait(seconds)
            except threading.BrokenBarrierError:
                return "alone"
            return "together"

        return completed(predict_fn=predict_fn)["predict_fn"]

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(meet(threading.Barrier(2), 60), [{}, {}], [llama] * 2)) == ["together"] * 2
        assert list(pool.map(meet(threading.Barrier(2), 0.3), [{}, {}], [object()] * 2)) == ["alone"] * 2


def test_a_script_that_only_loads_a_pipeline_is_called_as_one_and_once_a_record():
    def pipeline(inputs, times=1):
        return [{"generated_text": inputs * times}]

    script = completed()
    assert (
        invoke(script, pipeline, '{"inputs": "a", "parameters": {"times": 2}}')[0]
        == '[{"generated_text": "aa"}]\n'
    )
    output, _ = invoke(
        script, pipeline, '{"id": 1, "inputs": "a"}\n{"id": 2, "inputs": "b", "parameters": {"x": 1}}'
    )
    good, bad = map(json.loads, output.splitlines())
    assert good == {"id": 1, "generated_text": "a"}
    assert (bad["id"], bad["error_type"]) == (2, "generation")


def test_an_existing_script_with_its_own_model_runs_unchanged(tiny_t5, tmp_path):
    code = code_folder(tmp_path, EXISTING_SCRIPT)
    (code / "wording.py").write_text("PREFIX = 'Q: '")
    with HookedModel(tiny_t5, code=code) as model:
        plain = runpy.run_path(str(code / "inference.py"))
        expected = plain["predict_fn"]({"question": "Why?"}, plain["model_fn"](tiny_t5))
        assert expected
        assert model.own_model
        assert model.answer({"question": "Why?"}) == {"reply": expected}
        with pytest.raises(GenerationError, match="predict_fn raised KeyError: 'question'"):
            model.answer({"inputs": "Why?"})


def test_transform_fn_and_a_folder_that_only_the_script_can_read(tmp_path):
    (tmp_path / "words.txt").write_text("hello")
    script = """
def model_fn(model_dir):
    return open(model_dir + "/words.txt").read()
def transform_fn(model, body, content_type, accept, context):
    return {"words": model, "body": body, "folder": context.system_properties["model_dir"]}
"""
    code_folder(tmp_path / "code", script + FOOTER)
    assert HookedModel(tmp_path).answer([1]) == {"words": "hello", "body": "[1]", "folder": str(tmp_path)}
    assert "input_fn" not in runpy.run_path(str(tmp_path / "code/inference.py"))
    with pytest.raises(LoadError, match=r"no config\.json"):
        HookedModel(tmp_path, code=CODE)
    with pytest.raises(LoadError, match="does not exist"):
        HookedModel(tmp_path, code=tmp_path / "typo")


def test_a_status_that_a_script_sets_is_raised_where_no_response_can_carry_it(tmp_path):
    script = """
def model_fn(model_dir):
    return None
def predict_fn(data, model, context):
    context.set_response_status(code=data)
    return "why"
"""
    model = HookedModel(tmp_path, code=code_folder(tmp_path / "mine", script))
    assert model.answer(200) == "why"
    with pytest.raises(sagegen.RequestError, match="why"):
        model.answer(404)
    with pytest.raises(GenerationError, match="why"):
        model.answer(500)


def test_flags_reach_a_model_fn_and_beat_its_own_settings(tiny_t5, tmp_path):
    script = "import sagegen\nmodel_fn = lambda folder: sagegen.load(folder, max_queue=3, max_batch_size=4)"
    with HookedModel(tiny_t5, overrides={"max_queue": 5}, code=code_folder(tmp_path, script)) as model:
        assert (model.settings.max_queue, model.settings.max_batch_size) == (5, 4)
        assert "".join(model.stream("Hi", max_new_tokens=4)) == model.service.generate("Hi", max_new_tokens=4)


def test_handler_runs_an_edited_hook_and_leaves_the_dict_alone(llama, tiny_llama, tmp_path):
    bundle = shutil.copytree(tiny_llama, tmp_path / "bundle")
    stock = (CODE / "inference.py").read_text()
    edited = stock.replace("hooks.predict_fn(data, model)", 'model.answer(data | {"max_new_tokens": 2})')
    shutil.copy(CODE / "handler.py", code_folder(bundle / "code", edited))
    handler = runpy.run_path(str(bundle / "code/handler.py"))["EndpointHandler"](str(bundle))
    with handler.model:
        data = {"inputs": "Hi", "parameters": {"seed": 0}}
        before = copy.deepcopy(data)
        assert handler(data) == [{"generated_text": "Hi" + llama.generate("Hi", max_new_tokens=2)}]
        assert data == before
        assert handler(data | {"stream": True}).count("data: ") == 2
        with pytest.raises(sagegen.RequestError, match="inputs"):
            handler({"inputs": 5})


def example(language):
    page = (CODE.parent / "docs/migrating.md").read_text().partition("## Presets")[2]
    return page.partition(f"```{language}\n")[2].partition("```")[0]


def test_the_manuals_hook(llama):
    script = {}
    exec(example("python") + FOOTER, script)
    reply = llama.generate("Answer briefly: Why?", max_new_tokens=40)
    assert json.loads(invoke(script, llama, '{"question": "Why?"}')[0]) == {"reply": reply}
    assert json.loads(invoke(script, llama, '{"ask": "Hi"}')[0]) == {"answer": llama.generate("Hi")}
    assert invoke(script, llama, json.dumps({"question": "?" * 501}))[1].status[0] == 422


def test_the_manuals_settings_give_the_old_instruct_prompt(tmp_path):
    (tmp_path / "sagegen.toml").write_text(example("toml"))
    old, trained = load_settings(tmp_path, {}), load_settings(None, {"preset": "instruct"})
    assert old.prompt_template == trained.prompt_template.replace("\n", "\n    ")
    assert (old.parameters.stop, old.parameters.max_new_tokens) == ([], 512)


def test_a_script_s_own_model_stops_answering_records_when_their_caller_leaves():
    call, seen = Call(), []
    own = Hooks(predict_fn=lambda record, model: seen.append(record) or len(seen) < 3 or call.cancel())
    own.predict_fn(Records(range(100)), object(), Context(HostInfo(), call))
    assert seen == [0, 1, 2]
