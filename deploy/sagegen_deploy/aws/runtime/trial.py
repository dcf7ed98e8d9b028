"""Starts a bundle on this machine and sends it the test request, so that a fault costs no upload."""

import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import psutil
import urllib3

from sagegen import disk
from sagegen.errors import LoadError, SagegenError
from sagegen.hooks.script import find_source
from sagegen.hooks.user_code import find_code
from sagegen.launcher import start
from sagegen_deploy.aws.client import DeployError
from sagegen_deploy.aws.client.answers import answer_error
from sagegen_deploy.aws.client.waiting import polling
from sagegen_deploy.aws.containers.variables import LAUNCHER
from sagegen_deploy.aws.model_spec import ModelSpec
from sagegen_deploy.aws.runtime.invoke import TEST_BODY, Answer, with_adapter
from sagegen_deploy.aws.runtime.smoke_test import send_test
from sagegen_deploy.aws.sizing.fit import RUNTIME
from sagegen_deploy.aws.sizing.footprint import Footprint
from sagegen_deploy.aws.sizing.instances import Instance
from sagegen_deploy.bundle import Bundle
from sagegen_deploy.script_environment import environment_for
from sagegen_deploy.terminal import console, harmless

_SECONDS = 300  # for the start, and again for each request
_LINKED_BYTES = 64 << 20  # a smaller file is copied, so that a script which writes to it spares the user's
_LOG_LINES = 20
# The variables that suit only the endpoint's hardware or its account.
_LEFT_OUT = ("SAGEGEN_DEVICE", "SAGEGEN_ADAPTER_MEMORY", start.METRICS)
# How a program fails for want of the image's packages and folders, a GPU, or the execution role.
_LACK_OF_THIS_MACHINE = re.compile(
    r"No module named|/opt/ml|CUDA|NVIDIA|\bcuda\b|\bGPUs?\b|Triton|Unable to locate credentials"
)


class _InconclusiveError(Exception):
    """The trial failed in a way that says nothing of the endpoint."""


def try_here(model: ModelSpec, test_body: object) -> None:
    """Raises DeployError if the bundle does not start here, or fails a test request.

    `test_body` is None for the default one.
    """
    flags = model.container.trial_flags()
    if flags is None or model.bundle.scripts.need_a_toolkit:
        return
    if _memory_needed(model.bundle) > _free_memory():
        console.print("The bundle is not tried here first, since this machine has too little free memory.")
        return
    with disk.scratch() as scratch:
        log = scratch / "log"
        log.touch()
        try:
            with (
                console.status("Trying it on this machine"),
                _serving(model, flags, scratch / "model", log) as url,
            ):
                _send_requests(url, model.bundle, TEST_BODY if test_body is None else test_body)
        except (_InconclusiveError, urllib3.exceptions.HTTPError) as error:
            console.print(f"The trial shows nothing, so the deployment goes on: {harmless(str(error))}")
        except SagegenError as error:
            _report(error, log, could_take_other_body=test_body is None)


def _report(error: SagegenError, log: Path, *, could_take_other_body: bool) -> None:
    """Raises DeployError for a failed trial, unless what it lacked is on the endpoint."""
    text = log.read_text(encoding="utf-8", errors="replace")
    _, started, after_start = text.partition("Ready at")
    lines = (after_start if started else text).splitlines()[bool(started) :][-_LOG_LINES:]
    lack = next(filter(_LACK_OF_THIS_MACHINE.search, [str(error), *reversed(lines)]), None)
    if lack:
        console.print(f"The trial shows nothing, since this machine is not the endpoint: {harmless(lack)}")
        return
    message = [f"Nothing was uploaded, since the bundle fails on this machine: {error}"]
    message += [f"  {line}" for line in lines]
    if started and could_take_other_body:
        message.append("If your code takes another kind of body, give one with --test-body.")
    message.append("If it can work only on the endpoint, give --no-trial.")
    raise DeployError("\n".join(message)) from error


def _free_memory() -> int:
    """Returns the bytes of this machine's memory that are not in use."""
    return int(psutil.virtual_memory().available)


def _memory_needed(bundle: Bundle) -> int:
    """Returns about how many bytes the bundle takes on a CPU. A model of unknown size may be widened."""
    if bundle.source.problem:
        return 3 * bundle.size + RUNTIME
    here = Instance("this machine", vcpus=1, memory=_free_memory())
    footprint = Footprint.of(bundle.source)
    needs = footprint.on_script_engine(here) if bundle.scripts.own_model else footprint.on(here)
    return needs.weights + needs.packing + needs.cache + RUNTIME


@contextmanager
def _serving(model: ModelSpec, flags: list[str], folder: Path, log: Path) -> Iterator[str]:
    """Lays the bundle out in `folder`, starts sagegen's server on it, and yields its address."""
    _lay_out(model.bundle, folder)
    try:
        python = environment_for(find_code(find_source(folder, {}), None)) or sys.executable
    except LoadError as error:
        raise _InconclusiveError(error) from error
    command = [str(python), "-P", "-m", "sagegen.server", f"--model={folder}", "--port=0", *flags]
    with log.open("wb") as output:
        server = subprocess.Popen(
            command, env=_variables(model), stdin=subprocess.DEVNULL, stdout=output, stderr=subprocess.STDOUT
        )
    try:
        yield _address_when_ready(server, log)
    finally:
        server.kill()
        server.wait()


def _lay_out(bundle: Bundle, folder: Path) -> None:
    """Puts the bundle's files in `folder`, with links in place of the large ones."""
    for entry in bundle.entries:
        path = folder / entry.name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(entry.content, Path) and entry.size > _LINKED_BYTES and os.name == "posix":
            path.symlink_to(entry.content)
        else:
            with entry.open() as source, path.open("wb") as target:
                shutil.copyfileobj(source, target)


def _variables(model: ModelSpec) -> dict[str, str]:
    """Returns the endpoint's variables over this shell's, less its settings and AWS credentials."""
    shell = {
        name: value for name, value in os.environ.items() if not name.upper().startswith(("AWS_", "SAGEGEN_"))
    }
    no_account = {
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "BOTO_CONFIG": os.devnull,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_DEFAULT_REGION": model.upload.account.region,
    }
    endpoints = {name: value for name, value in model.variables.items() if name not in _LEFT_OUT}
    if endpoints.get("PYTHONPATH", "").startswith(LAUNCHER):
        del endpoints["PYTHONPATH"]
    return shell | endpoints | no_account | {"PYTHONUNBUFFERED": "1"}


def _address_when_ready(server: "subprocess.Popen[bytes]", log: Path) -> str:
    """Waits until the server's log gives its address. Raises LoadError if it ends first."""
    for waited in polling(longest_pause=0.5):
        ready = re.search(rb"Ready at (http\S+)\s", log.read_bytes())
        if ready:
            return ready[1].decode()
        status = server.poll()
        if status is not None and status < 0:
            raise _InconclusiveError(f"signal {-status} ended the server, perhaps for lack of memory.")
        if status is not None:
            raise LoadError("it did not start.")
        if waited > _SECONDS:
            break
    raise _InconclusiveError(f"it did not start within {_SECONDS // 60} minutes.")


def _send_requests(url: str, bundle: Bundle, body: object) -> None:
    """Sends `body` to the model and to each of the bundle's adapters, and prints the start of each answer."""
    bodies = {"a test request": body}
    if isinstance(body, dict):
        bodies |= {
            f"a test of the adapter {name}": with_adapter(body, name) for name in bundle.source.adapters
        }
    for what, request in bodies.items():
        text = send_test(partial(_post, url), request).body.decode(errors="replace")
        console.print(harmless(f"On this machine, {what} was answered: {text.strip()[:200]}"))


def _post(url: str, body: object) -> Answer:
    """Sends a JSON body as SageMaker would. Raises the server's error."""
    headers = {"Content-Type": "application/json", "Accept": "application/json"}
    response = urllib3.request(
        "POST", f"{url}/invocations", body=json.dumps(body), headers=headers, timeout=_SECONDS, retries=False
    )
    if response.status != 200:
        raise answer_error(response.status, response.data.decode(errors="replace"))
    return Answer(response.data)
