"""`--resume` goes on with the same model, and with no other unless it says so in each row."""

import contextlib
import csv
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import openpyxl
import pytest

from sagegen.hooks.fingerprint import Fingerprint
from sagegen.hooks.script import find_script
from sagegen_deploy.cli.generate_models import LocalModel
from support.checkpoints import model, put, tensors
from support.server import running_server

SCRIPT = """
import os
from pathlib import Path

def model_fn(folder):
    return Path(__file__).with_name("prefix.txt").read_text()

def predict_fn(data, prefix):
    if data["inputs"] in os.environ.get("FAILING", ""):
        raise RuntimeError("out of memory")
    return [{"generated_text": prefix + os.environ["RUN"]}]
"""
ADAPTER = {"adapter_config.json": {"peft_type": "LORA"}, "adapter_model.safetensors": tensors(4)}
TABLE = "id,body,generated_text\n1,one,a\n2,two,b\n3,three,c\n"
ROWS = ("--input=in.csv", "--column=body", "--set=max_batch_size=1", "-o", "out.csv")
COMMAND = ("generate", "model", "--code=code", *ROWS)
UNCHECKED = "An earlier run gave this answer, and sagegen cannot tell whether its model was the same."


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    model(tmp_path / "model")
    put(tmp_path, {"code/inference.py": SCRIPT, "code/prefix.txt": "", "in.csv": TABLE})
    put(tmp_path / "sql", ADAPTER)
    monkeypatch.setenv("RUN", "second")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def fail_once(sagegen, monkeypatch):
    """Runs a command whose second row fails in the model."""

    def run(*arguments):
        with monkeypatch.context() as patch:
            patch.setenv("RUN", "first")
            patch.setenv("FAILING", "two")
            done = sagegen(*arguments)
        assert done.status == 1 and "--resume" in done.err

    return run


def column(name):
    with Path("out.csv").open(newline="") as file:
        return [row.get(name, "") for row in csv.DictReader(file)]


def partials():
    return list(Path().glob("*.partial-*"))


def test_only_the_failed_rows_are_asked_again(sagegen, fail_once, tmp_path, monkeypatch):
    fail_once(*COMMAND)
    assert column("generated_text") == ["first", "", "first"]
    fail_once(*COMMAND, "--resume")
    # None of these changes an answer.
    put(tmp_path, {"code/run.log": "unrelated", "model/README.md": "new"})
    (tmp_path / "model/model.safetensors").touch()
    monkeypatch.setenv("SAGEGEN_REQUEST_TIMEOUT", "600")
    assert sagegen(*COMMAND, "--resume").status == 0
    assert column("generated_text") == ["first", "second", "first"]
    assert column("warnings") == column("error") == ["", "", ""] and not partials()


@pytest.mark.parametrize(
    ("changed", "variables", "flags", "part"),
    [
        ({"model/model.safetensors": tensors(8)}, {}, [], "weights"),
        ({"model/generation_config.json": {"top_k": 3}}, {}, [], "weights"),
        ({"model/sagegen.toml": "[parameters]\ntop_k = 3\n"}, {}, [], "settings"),
        ({}, {"SAGEGEN_QUANTIZE": "int8"}, [], "settings"),
        ({}, {}, ["--set=parameters.seed=1"], "settings"),
        ({"model/special_tokens_map.json": {"eos_token": "."}}, {}, [], "tokenizer"),
        ({"code/inference.py": SCRIPT + "MORE = 1\n"}, {}, [], "script"),
        ({"code/prefix.txt": "new "}, {}, [], "script"),
        ({"sql/adapter_model.safetensors": tensors(8)}, {}, [], "adapters"),
        ({}, {}, ["--chat"], "choice of --chat or --raw"),
    ],
)
def test_another_model_is_refused_by_what_changed(
    sagegen, fail_once, tmp_path, monkeypatch, changed, variables, flags, part
):
    command = (*COMMAND, "--adapter=sql=sql")
    fail_once(*command)
    before = partials()[0].read_bytes()
    put(tmp_path, changed)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    done = sagegen(*command, *flags, "--resume")
    assert done.status == 1 and f"answers: the {part} changed" in done.err
    assert [path.read_bytes() for path in partials()] == [before]


def test_another_models_answers_are_kept_on_request_and_marked(sagegen, fail_once, tmp_path):
    fail_once(*COMMAND)
    put(tmp_path, {"model/model.safetensors": tensors(8)})
    done = sagegen(*COMMAND, "--resume", "--allow-model-change")
    assert done.status == 0 and "2 of 3 records have a warning" in done.err
    assert column("generated_text") == ["first", "second", "first"]
    assert ["another model" in text for text in column("warnings")] == [True, False, True]
    assert not partials()


def test_weights_that_changed_after_they_were_loaded_equal_no_others(tmp_path):
    loaded = Fingerprint(find_script(tmp_path / "model", {}, None))
    put(tmp_path, {"model/model.safetensors": tensors(8)})
    assert loaded.parts["weights"] != Fingerprint(find_script(tmp_path / "model", {}, None)).parts["weights"]


# As the first release left them when it was killed, with the names that it gave them.
FIRST_FORMAT = {
    "e14c3290": (
        ["--input=in.csv", "--column=body"],
        '{"id": "1", "body": "one", "input_generated_text": "a", "generated_text": "OLD one"}\n'
        '{"id": "2", "body": "two", "input_generated_text": "b", "generated_text": "TW", '
        '"truncated": true}\n',
    ),
    "d7398132": (
        ["--input=records.csv"],
        '{"inputs": "one", "id": "1", "generated_text": "OLD one"}\n'
        '{"inputs": "two", "id": "2", "generated_text": "TW", "truncated": true}\n',
    ),
    "d3610591": (
        ["--input=in.txt"],
        '{"inputs": "one", "generated_text": "OLD one"}\n'
        '{"inputs": "two", "generated_text": "TW", "truncated": true}\n',
    ),
}


@pytest.mark.parametrize("name", FIRST_FORMAT)
def test_a_file_of_the_first_format_goes_on_with_its_rows_marked(sagegen, tmp_path, name):
    flags, lines = FIRST_FORMAT[name]
    put(tmp_path, {"records.csv": "ID,Prompt\n1,one\n2,two\n3,three\n", "in.txt": "one\ntwo\nthree\n"})
    put(tmp_path, {f"out.csv.partial-{name}-1": lines + '{"broken'})
    command = (
        "generate",
        "model",
        "--code=code",
        *flags,
        "--set=max_batch_size=1",
        "-o",
        "out.csv",
        "--resume",
    )
    assert "--allow-model-change" in sagegen(*command, "--set=parameters.seed=1").err
    assert sagegen(*command).status == 0
    assert column("generated_text") == ["OLD one", "second", "second"]
    assert column("warnings") == [UNCHECKED, "", ""] and not partials()


@pytest.mark.parametrize(("body", "status"), [("one", 0), ("other", 1)])
def test_a_workbooks_file_of_the_first_format_must_fit_its_rows(sagegen, tmp_path, body, status):
    book = openpyxl.Workbook()
    for row in (["share", "body"], [0.15, body], [0.5, "two"]):
        book.active.append(row)
    book.active["A2"].number_format = "0%"
    book.save(tmp_path / "in.xlsx")
    saved = '{"share": 0.15, "body": "one", "generated_text": "OLD"}\n'
    put(tmp_path, {"out.csv.partial-00000000-1": saved})
    command = (*COMMAND, "--input=in.xlsx", "--resume")
    assert "may be from other rows, another template" in sagegen(*command).err
    assert sagegen(*command, "--allow-model-change").status == status
    if status:
        assert [path.read_text() for path in partials()] == [saved]
    else:
        assert column("generated_text") == ["OLD", "second"]


def test_raw_answers_of_the_first_format_are_not_mixed_with_chats(sagegen, tmp_path, monkeypatch):
    monkeypatch.setattr(LocalModel, "takes_chats", lambda self: True)
    put(tmp_path, {"out.csv.partial-e14c3290-1": FIRST_FORMAT["e14c3290"][1]})
    assert "Add --raw" in sagegen(*COMMAND, "--resume").err
    assert sagegen(*COMMAND, "--resume", "--raw").status == 0
    assert column("generated_text") == ["OLD one", "second", "second"]


def test_a_row_that_was_refused_is_asked_again(sagegen, fail_once, tmp_path):
    refusing = SCRIPT.replace(
        "    if data",
        '    if data["inputs"] == "three":\n        raise RequestError("Too long.")\n    if data',
    )
    put(tmp_path, {"code/inference.py": "from sagegen.errors import RequestError\n" + refusing})
    fail_once(*COMMAND)
    assert column("error_type")[2] == "validation"
    put(tmp_path, {"code/inference.py": SCRIPT})
    assert sagegen(*COMMAND, "--resume", "--allow-model-change").status == 0
    assert column("generated_text") == ["first", "second", "second"]


def test_a_file_of_a_later_format_is_refused(sagegen, tmp_path):
    put(tmp_path, {"out.csv.partial-00000000-1": '{"sagegen_resume_format": 3}\n'})
    assert "from a newer sagegen" in sagegen(*COMMAND, "--resume").err


@contextlib.contextmanager
def loopback(route):
    """A server that answers with its `version`, and tells it at `route`. `at` says what a prompt sets off."""
    state = SimpleNamespace(version="v1", at={})

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            facts = {"/fingerprint": {"weights": state.version}, "/info": {"model_id": state.version}}
            self.reply(200 if self.path == route else 404, facts[self.path])

        def do_POST(self):
            prompt = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["inputs"]
            event = state.at.pop(prompt, None)
            if event == "update":
                state.version = "v2"
            self.reply(502 if event == "down" else 200, [{"generated_text": state.version}])

        def reply(self, status, body):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        state.url = f"http://127.0.0.1:{server.server_port}"
        try:
            yield state
        finally:
            server.shutdown()


@pytest.mark.parametrize(("route", "warning"), [("/fingerprint", ""), ("/info", UNCHECKED)])
def test_a_url_goes_on_only_with_its_model(sagegen, route, warning):
    with loopback(route) as server:
        server.at["three"] = "down"
        assert "up to record 2" in sagegen("generate", server.url, *ROWS).err
        server.version = "v2"
        assert "another model's answers" in sagegen("generate", server.url, *ROWS, "--resume").err
        server.version = "v1"
        assert sagegen("generate", server.url, *ROWS, "--resume").status == 0
    assert column("warnings") == [warning, warning, ""]


def test_a_model_that_changes_during_the_run_stops_it(sagegen):
    with loopback("/fingerprint") as server:
        server.at["three"] = "update"
        done = sagegen("generate", server.url, *ROWS)
        assert done.status == 1 and "the weights changed during the run" in done.err
        assert not Path("out.csv").exists()
        server.version = "v1"
        assert sagegen("generate", server.url, *ROWS, "--resume").status == 0
        assert column("generated_text") == ["v1", "v1", "v1"]

        server.at["three"] = "update"
        assert sagegen("generate", server.url, *ROWS, "--allow-model-change").status == 0
        assert column("generated_text") == ["v1", "v1", "v2"]


@pytest.mark.integration
def test_a_restarted_server_is_the_same_model_unless_its_weights_changed(sagegen, tmp_path):
    def answer(*flags, **variables):
        with running_server(tmp_path / "model", code=tmp_path / "code", env=variables) as url:
            return sagegen("generate", url, *ROWS, *flags)

    assert answer(RUN="first", FAILING="two").status == 1
    put(tmp_path, {"model/model.safetensors": tensors(8)})
    assert "the weights changed" in answer("--resume").err
    model(tmp_path / "model")
    assert answer("--resume").status == 0
    assert column("generated_text") == ["first", "second", "first"] and column("warnings") == ["", "", ""]
