"""Builds deploy/Dockerfile and starts it with no network: with Docker, or else buildah and bubblewrap."""

import ast
import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pytest

from sagegen_deploy import container
from support import ROOT

TAG = "sagegen-container-test"
DEBIAN = ROOT / "build/debian"  # kept between runs
TOOLS = ("buildah", "debootstrap", "bwrap", "nsenter")
# What matters here of the CUDA base, which only a registry has: its torch's Triton, and no compiler.
WITH_TRITON = """
FROM localhost/debian
RUN pip install --break-system-packages --no-cache-dir triton==3.2.0 setuptools
"""


@dataclass
class Running:
    process: subprocess.Popen  # ends when the container does, with its status
    python: list[str]  # starts a Python in the container's network
    terminate: Callable[[], object]  # sends SIGTERM to the container's first process


def run(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


@pytest.fixture(scope="session")
def start_container():
    """`with start_container(model, env) as running` runs the image's `serve` on a read-only model.

    A third argument is a command to run in place of the entry point.
    """
    yield from built(TAG, gpu=False)


@pytest.fixture
def start_cuda_container():
    yield from built(f"{TAG}-cuda", gpu=True)


def built(tag, *, gpu):
    problem = container.docker_problem()
    if problem is None:
        container.build(tag, gpu=gpu)
        yield partial(in_docker, tag)
        return
    if not all(map(shutil.which, TOOLS)) or os.geteuid() != 0:
        pytest.fail(f"This needs Docker, and {problem}. Without it, it needs root and {', '.join(TOOLS)}.")
    with tempfile.TemporaryDirectory(prefix="sagegen-image-") as scratch:
        root, config = build_with_buildah(Path(scratch), gpu)
        yield partial(in_bubblewrap, root, config)


@contextlib.contextmanager
def in_docker(tag, model, env, instead=()):
    name = f"{TAG}-{uuid.uuid4().hex[:8]}"
    command = ["docker", "run", "--rm", f"--name={name}", "--network=none", f"-v={model}:/opt/ml/model:ro"]
    command += [f"--env={key}={value}" for key, value in env.items()]
    command += ["--entrypoint=", tag, *instead] if instead else [tag, "serve"]
    with subprocess.Popen(command) as process:
        try:
            python = ["docker", "exec", name, "python3"]
            yield Running(process, python, lambda: run("docker", "kill", "--signal=TERM", name))
        finally:
            subprocess.run(["docker", "rm", "--force", name], capture_output=True)


def build_with_buildah(scratch, gpu):
    """The image's root folder and its configuration. No registry is needed: the base is made here."""
    if not DEBIAN.is_dir():
        draft = DEBIAN.with_suffix(".partial")
        shutil.rmtree(draft, ignore_errors=True)
        draft.parent.mkdir(exist_ok=True)
        run("debootstrap", "--variant=minbase", "--include=python3-pip,ca-certificates", "bookworm", draft)
        draft.rename(DEBIAN)
    buildah = ("buildah", "--storage-driver=vfs", f"--root={scratch}/root", f"--runroot={scratch}/run")
    base = run(*buildah, "from", "scratch")
    run(*buildah, "add", "--quiet", base, DEBIAN, "/")
    run(*buildah, "commit", "--quiet", "--rm", base, "localhost/debian")
    container.write_context(scratch / "context")
    options = ["--isolation=chroot", "--build-arg=BASE_IMAGE=localhost/debian", *pip_options(scratch)]
    if gpu:
        (scratch / "base").mkdir()
        (scratch / "base/Dockerfile").write_text(WITH_TRITON)
        subprocess.run([*buildah, "bud", *options, "--tag=localhost/debian", scratch / "base"], check=True)
    subprocess.run([*buildah, "bud", *options, f"--tag={TAG}", scratch / "context"], check=True)
    config = json.loads(run(*buildah, "inspect", "--type=image", TAG))["OCIv1"]["config"]
    return run(*buildah, "mount", run(*buildah, "from", TAG)), config


def pip_options(scratch):
    """Lets the build's pip use the indexes, wheel folders and certificate that this machine's pip does."""
    settings = {}
    for line in reversed(run(sys.executable, "-m", "pip", "config", "list").splitlines()):
        name, _, value = line.partition("=")
        key = name.rpartition(".")[2]
        if key in ("index-url", "extra-index-url", "find-links", "cert", "trusted-host", "proxy"):
            settings[key] = ast.literal_eval(value)
    (scratch / "pip.conf").write_text("[global]\n" + "".join(f"{k} = {v}\n" for k, v in settings.items()))
    paths = {Path(word.removeprefix("file://")) for value in settings.values() for word in value.split()}
    # A local index links to files beside it.
    paths = {path.parent if path.name == "simple" else path for path in paths}
    options = [f"--volume={path}:{path}:ro" for path in paths if path.is_absolute() and path.exists()]
    if settings.keys() & {"index-url", "find-links"}:
        options.append("--build-arg=TORCH_INDEX_URL=")
    return [f"--volume={scratch}/pip.conf:/etc/pip.conf:ro", *options]


@contextlib.contextmanager
def in_bubblewrap(root, config, model, env, instead=()):
    variables = {"PATH": "/usr/local/bin:/usr/bin:/bin", **dict(pair.split("=", 1) for pair in config["Env"])}
    reader, writer = os.pipe()
    command = ["bwrap", "--unshare-net", "--unshare-pid", "--as-pid-1", "--die-with-parent", "--clearenv"]
    command += ["--bind", root, "/", "--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp", "--chdir", "/"]
    command += ["--ro-bind", model, "/opt/ml/model", "--info-fd", str(writer)]
    command += [word for pair in (variables | env).items() for word in ("--setenv", *pair)]
    command += instead or [*config["Entrypoint"], "serve"]
    with subprocess.Popen(command, pass_fds=[writer]) as process:
        try:
            os.close(writer)
            with os.fdopen(reader) as info:
                first = json.load(info)["child-pid"]
            python = ["nsenter", f"--target={first}", "--net", sys.executable]
            yield Running(process, python, lambda: os.kill(first, signal.SIGTERM))
        finally:
            process.kill()
