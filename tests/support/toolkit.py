"""The real SageMaker toolkits and their Java model servers, started as an image does, on a loopback port."""

import contextlib
import itertools
import os
import random
import re
import shutil
import signal
import socket
import subprocess
import tarfile
import tempfile
import textwrap
import time
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil

from sagegen_deploy import bundle
from sagegen_deploy.bundle import archive
from support.environments import environment, need
from support.server import wait_for

TOOLKITS = {"generic": "toolkit-mms", "huggingface": "toolkit-mms", "pytorch": "toolkit-torchserve"}
ENGINE_MODULE = "sagegen.toolkit.shared_engine"
# Far more work than any test waits for: it is still running whenever the test gets round to it.
ENDLESS = {"inputs": ["Go on."] * 4000, "parameters": {"min_new_tokens": 400, "max_new_tokens": 400}}

_WORKER_LOADED = "Backend response time"  # a worker's first response is to the order to load
_WORKER_PROGRAM = "model_service_worker.py"


def unpacked_bundle(model, folder, **options):
    """Packages `model` and unpacks the archive as SageMaker does. `options` are those of `bundle.plan`."""
    packed = folder / "model.tar.gz"
    archive.write(bundle.plan(model, **options), packed)
    with tarfile.open(packed) as files:
        files.extractall(folder / "model", filter="data")
    packed.unlink()
    return folder / "model"


def engine_prelude(folder, source):
    """Makes a shared engine's process run `source` first, when `folder` is on its worker's import path."""
    folder.mkdir(exist_ok=True)
    guard = f"import sys\nif {ENGINE_MODULE!r} in sys.orig_argv:\n"
    (folder / "sitecustomize.py").write_text(guard + textwrap.indent(textwrap.dedent(source), "    "))
    return folder


def running(processes):
    """Those that have not ended. One that nobody has waited for yet has ended too."""
    left = []
    for process in processes:
        with contextlib.suppress(psutil.Error):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                left.append(process)
    return left


def session(leader, word=""):
    """The running processes of the session that `leader` began, with `word` in their command."""
    found = []
    for pid in psutil.pids():
        with contextlib.suppress(OSError, psutil.Error):
            if os.getsid(pid) == leader and word in " ".join(psutil.Process(pid).cmdline()):
                found.append(psutil.Process(pid))
    return running(found)


def has_torch(process):
    return "libtorch" in Path(f"/proc/{process.pid}/maps").read_text()


def _has_log_pipes(process):
    with contextlib.suppress(OSError):
        return "-stderr" in Path(f"/proc/{process.pid}/fd/2").readlink().name
    return False


@dataclass
class Toolkit:
    name: str
    url: str
    launcher: subprocess.Popen
    log_file: Path
    client: httpx.Client

    def log(self):
        return self.log_file.read_text(errors="replace")

    def post(self, body=None, **request):
        return self.client.post(f"{self.url}/invocations", json=body, **request)

    def processes(self):
        return session(self.launcher.pid)

    def engines(self):
        return session(self.launcher.pid, f"-m {ENGINE_MODULE}")

    def workers(self):
        found = session(self.launcher.pid, _WORKER_PROGRAM)
        if self.name == "pytorch":
            return found
        return [worker for worker in found if worker.parent() in found]  # forks of one parent

    def ready_workers(self):
        """multi-model-server's open their log pipes after loading, and hang if it stops meanwhile."""
        return [one for one in self.workers() if self.name == "pytorch" or _has_log_pipes(one)]

    def ping(self):
        """None while the port is closed."""
        with contextlib.suppress(httpx.TransportError):
            return self.client.get(f"{self.url}/ping").status_code
        return None

    def wait_for_ping(self, seconds=600):
        def healthy():
            assert self.launcher.poll() is None, f"the container stopped:\n{self.log()}"
            time.sleep(0.2)
            return self.ping() == 200

        wait_for(healthy, seconds)

    def wait_for_log(self, pattern, count=1):
        def seen():
            log = self.log()
            assert self.launcher.poll() is None and "Invalid configuration" not in log, "the toolkit stopped"
            return len(re.findall(pattern, log)) >= count

        try:
            wait_for(seen, 300)
        except AssertionError as error:
            error.add_note(self.log()[-5000:])
            raise


@contextlib.contextmanager
def running_toolkit(name, model_dir, *, workers, env=None, wait=True):
    """Yields the Toolkit once every worker has loaded `model_dir`, or with `wait=False` at once.

    Unless `env` names the bundle's launcher, this is a bundle that was deployed with the SDK alone.
    """
    with stock_container(
        model_dir, {"SAGEMAKER_MODEL_SERVER_WORKERS": str(workers)} | (env or {}), name
    ) as toolkit:
        if wait:
            toolkit.wait_for_log(_WORKER_LOADED, workers)
        yield toolkit


@contextlib.contextmanager
def stock_container(model_dir, env, name="huggingface"):
    """`python dockerd-entrypoint.py serve`, with a model's `Environment`. Yields at once."""
    need("java")
    python = environment(TOOLKITS[name], layered=True, no_deps=True)
    # Not under pytest's folder: the workers' sockets go here, and such a path must be short.
    with tempfile.TemporaryDirectory(prefix="toolkit") as temp, httpx.Client(timeout=300) as client:
        base = Path(temp)
        (base / "model").symlink_to(model_dir)
        (base / "launcher").mkdir()
        entry_point = base / "launcher/dockerd-entrypoint.py"
        shutil.copy(Path(__file__).with_name("toolkit_entry_point.py"), entry_point)
        shutil.copy(Path(__file__).with_name("toolkit_handler.py"), entry_point.parent)
        port, metrics, grpc_inference, grpc_management = _free_ports(4)
        variables = {
            "PATH": f"{python.parent}{os.pathsep}{os.environ['PATH']}",
            "TOOLKIT": name,
            "BIND_SAGEGEN_TO_HOST": "127.0.0.1",
            "PYTHONUNBUFFERED": "1",
            "TMPDIR": temp,
            "TEMP": temp,
            "PIP_NO_INDEX": "1",  # the launcher installs requirements.txt, all of which is here
            "HF_HUB_OFFLINE": "1",
            "SAGEMAKER_BASE_DIR": temp,
            "SAGEMAKER_BIND_TO_PORT": str(port),
            "TS_METRICS_ADDRESS": f"http://127.0.0.1:{metrics}",
            "TS_GRPC_INFERENCE_PORT": str(grpc_inference),
            "TS_GRPC_MANAGEMENT_PORT": str(grpc_management),
            "TS_DISABLE_SYSTEM_METRICS": "true",
        }
        inherited = {
            key: value for key, value in os.environ.items() if key not in ("OMP_NUM_THREADS", "PYTHONPATH")
        }
        mounted = {key: value.replace("/opt/ml/model", str(base / "model")) for key, value in env.items()}
        with (base / "log").open("wb") as log:
            launcher = subprocess.Popen(
                [python, entry_point, "serve"],
                cwd=base,
                env=inherited | variables | mounted,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        try:
            yield Toolkit(name, f"http://127.0.0.1:{port}", launcher, base / "log", client)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(launcher.pid, signal.SIGKILL)
            launcher.wait()
            wait_for(lambda: not session(launcher.pid))


def _free_ports(count):
    """multi-model-server refuses ports over 32767, which are those that the system hands out."""
    return list(
        itertools.islice(filter(_is_free, random.SystemRandom().sample(range(20000, 32000), 100)), count)
    )


def _is_free(port):
    with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
        return True
    return False
