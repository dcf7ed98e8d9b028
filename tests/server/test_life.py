"""Starting and stopping. The script's own model waits on files, so the tests decide when each step ends."""

import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from sagegen_deploy.bundle.code import FOOTER
from support.server import running_server, wait_for

SCRIPT = """
import time
from pathlib import Path

def wait(path):
    path.with_suffix(".waiting").touch()
    while not path.exists():
        time.sleep(0.01)

def model_fn(model_dir):
    wait(Path(model_dir, "loaded"))
    return Path(model_dir)

def predict_fn(data, folder):
    wait(folder / data["gate"])
    return {"passed": data["gate"]}
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/inference.py").write_text(SCRIPT)
    (tmp_path / "loaded").touch()
    return tmp_path


def post(url, gate):
    return httpx.post(url + "/invocations", json={"gate": gate}, timeout=120)


def ping(url):
    try:
        return httpx.get(url + "/ping").status_code
    except httpx.TransportError:
        return None


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def failed_start(*arguments):
    command = [sys.executable, "-m", "sagegen.server", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 1
    assert "Ready" not in result.stderr and "Traceback" not in result.stderr
    return result.stderr


def test_everything_is_503_until_the_model_is_loaded(folder):
    (folder / "loaded").unlink()
    with running_server(folder, port=free_port()) as url:
        assert wait_for(lambda: ping(url)) == 503
        assert post(url, "loaded").json()["error_type"] == "not_ready"
        (folder / "loaded").touch()
        wait_for(lambda: ping(url) == 200)
        assert post(url, "loaded").json() == {"passed": "loaded"}
        assert httpx.get(url + "/execution-parameters").json()["MaxConcurrentTransforms"] == 1


def test_a_request_waits_for_a_scripts_own_model_until_its_time_runs_out(folder):
    with running_server(folder, env={"SAGEGEN_REQUEST_TIMEOUT": "0.3"}) as url, ThreadPoolExecutor() as pool:
        first = pool.submit(post, url, "first")
        wait_for((folder / "first.waiting").exists)
        second = post(url, "second")
        (folder / "first").touch()
        assert (first.result().status_code, second.status_code) == (200, 429)
        assert not (folder / "second.waiting").exists()


def test_sigterm_lets_a_running_request_finish(folder):
    with running_server(folder) as url, ThreadPoolExecutor() as pool:
        running = pool.submit(post, url, "gate")
        wait_for((folder / "gate.waiting").exists)
        url.process.terminate()
        wait_for(lambda: ping(url) is None)
        (folder / "gate").touch()
        assert running.result().json() == {"passed": "gate"}
        assert url.process.wait(60) == 0


def test_sigterm_ends_a_start(folder):
    (folder / "loaded").unlink()
    with running_server(folder, port=free_port()) as url:
        wait_for((folder / "loaded.waiting").exists)
        url.process.terminate()
        assert url.process.wait(60) == 143


@pytest.mark.integration
def test_a_request_that_outlasts_the_drain_gets_a_503(folder):
    with running_server(folder) as url, ThreadPoolExecutor() as pool:
        running = pool.submit(post, url, "gate")
        wait_for((folder / "gate.waiting").exists)
        url.process.terminate()
        assert running.result().status_code == 503
        (folder / "gate").touch()
        assert url.process.wait(60) == 0


def test_a_busy_port_is_named(folder):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Choose another" in failed_start("--model", folder, "--port", taken.getsockname()[1])


def test_weights_cut_short_stop_the_start(tiny_t5, tmp_path):
    weights = shutil.copytree(tiny_t5, tmp_path / "model") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    assert "model.safetensors" in failed_start("--model", weights.parent, "--port", 0)


NESTED = """
import sqlite3

def model_fn(model_dir):
    return sqlite3.connect(":memory:")  # which only this thread may use

def predict_fn(data, model):
    if isinstance(data, list):
        return [predict_fn(each, model) for each in data]
    rows = (model.execute("select 2 * ?", [data["x"]]).fetchone()[0] for _ in range(2))
    return rows if data.get("stream") else next(rows)
"""


def test_hooks_that_call_each_other_or_yield_stay_on_the_thread_of_their_model(folder):
    (folder / "code/inference.py").write_text(NESTED + FOOTER)
    with running_server(folder) as url, httpx.Client(base_url=url, timeout=60) as client:
        assert client.post("/invocations", json=[{"x": 1}, {"x": 2}]).json() == [2, 4]
        assert client.post("/invocations", json={"x": 3, "stream": True}).text.split() == ["data:", "6"] * 2
