"""Runs `sagegen` commands, and makes the quick models that life-cycle tests deploy."""

import contextlib
import io
import json
import subprocess
import sys
from dataclasses import dataclass

import pytest

import sagegen
from sagegen.errors import SagegenError
from sagegen_deploy.cli import app
from support import checkpoints

# A shell's background job, and so each of its children, starts with Ctrl-C ignored.
_MAIN = """
import signal
from sagegen_deploy.cli import main
signal.signal(signal.SIGINT, signal.default_int_handler)
main()
"""
SAGEGEN = [sys.executable, "-c", _MAIN]

# A model of the script's own starts in a second, since it needs no torch.
_ECHO = """
def model_fn(model_dir):
    {start}

def predict_fn(data, model):
    {answer}
"""
_LOADS = "return 'echo'"
_ANSWERS = "return [{{'generated_text': '{version} ' + data['inputs']}}]"


@dataclass(frozen=True)
class Result:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    def planned(self, operation):
        """The parameters of a call in the output of `--dry-run --json`."""
        return next(call["params"] for call in self.json if call["operation"] == operation)

    def expect(self, status):
        assert self.status == status, f"{self.out}\n{self.err}"
        assert "\nTraceback" not in f"\n{self.err}", self.err  # a quoted log's is indented
        return self


def run(*arguments, status=0):
    """In this process, which is quicker than `spawn` by the imports. A `status` of None allows any."""
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        try:
            app([str(each) for each in arguments], prog_name="sagegen")
        except SystemExit as stopped:
            ended = stopped.code or 0
        except SagegenError as error:
            ended = 1
            print(error, file=err)
    return Result(ended, out.getvalue(), err.getvalue()).expect(ended if status is None else status)


def start(*arguments, command=SAGEGEN):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen([*command, *map(str, arguments)], text=True, **pipes)


def finish(process, stdin=""):
    out, err = process.communicate(stdin)
    return Result(process.returncode, out, err)


def spawn(*arguments, status=0, command=SAGEGEN, stdin=""):
    return finish(start(*arguments, command=command), stdin).expect(status)


def answer(name="demo", prompt="hi"):
    return run("invoke", name, prompt).out.strip()


def why_not_cuda(model):
    """The loader's whole error on this machine, which stands for a GPU instance whose CUDA is broken."""
    try:
        sagegen.load(model, device="cuda").close()
    except SagegenError as error:
        assert "sees 0 GPUs" in str(error)
        return str(error)
    pytest.skip("CUDA works here")


def echo(folder, version="v1", *, weights=4):
    """A model that answers "VERSION PROMPT". The versions "dead" and "mute" fail to load, and to answer."""
    script = _ECHO.format(
        start="raise RuntimeError('the weights are cursed')" if version == "dead" else _LOADS,
        answer="raise RuntimeError('no comment')" if version == "mute" else _ANSWERS.format(version=version),
    )
    config = {"model_type": "llama", "num_hidden_layers": 1, "hidden_size": 8}
    files = {
        "code/inference.py": script,
        "config.json": config,
        "model.safetensors": checkpoints.tensors(weights),
    }
    return checkpoints.model(folder / version, files)
