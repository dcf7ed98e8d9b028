"""Who starts an engine, what happens when it fails, and when it ends."""

import contextlib
import os
import runpy
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from sagegen import hooks
from sagegen.errors import GenerationError, LoadError, NotReadyError
from sagegen.service.call import Call
from sagegen.service.local import LocalService
from sagegen.toolkit import shared_engine
from sagegen.toolkit.shared_engine.client import RemoteService
from sagegen.toolkit.shared_engine.launch import socket_folder
from support import tiny
from support.checkpoints import put
from support.server import wait_for
from support.toolkit import ENDLESS, engine_prelude, has_torch, running

WORKER = """
import sys, types
from sagegen import hooks
hooks.complete(script := {})
model = script["model_fn"](sys.argv[1], types.SimpleNamespace(system_properties={"gpu_id": None}))
for prompt in sys.stdin:
    print(repr(model.generate(prompt, max_new_tokens=4)), flush=True)
"""
NEVER_LOADS = """
import time
from sagegen.toolkit.shared_engine import launch
launch.read_source = lambda _: time.sleep(600)
"""


def model_fn(model, *, gpu_id=None, toolkit=True):
    """As a toolkit's worker calls it, or else as a user does."""
    hooks.complete(script := {})
    context = SimpleNamespace(system_properties={"gpu_id": gpu_id}) if toolkit else None
    return script["model_fn"](str(model), context)


@contextlib.contextmanager
def worker(model):
    command = [sys.executable, "-c", WORKER, model]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def ask(process):
    process.stdin.write("Hello\n")
    process.stdin.flush()
    return next(line for line in process.stdout if line.startswith("'"))  # the engine logs there too


def children(*workers):
    return [child for process in workers for child in psutil.Process(process.pid).children()]


def test_workers_without_torch_share_one_engine_that_ends_with_the_last(model, temp):
    with worker(model) as one, worker(model) as two, worker(model) as three:
        workers = [one, two, three]
        assert len({ask(process) for process in workers}) == 1
        [engine] = children(*workers)
        assert has_torch(engine)
        assert not any(map(has_torch, workers))

        starter = next(process for process in workers if process.pid == engine.ppid())
        workers.remove(starter)
        for leaving in (starter, workers.pop()):
            leaving.kill()
            leaving.wait()
        assert ask(workers[0])
        assert running([engine]) and not children(*workers)
    wait_for(lambda: not running([engine]))
    assert not list(Path(temp).glob("*/*.sock"))


def test_a_start_removes_the_sockets_of_killed_engines_and_no_other(model, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(engine_prelude(tmp_path / "prelude", NEVER_LOADS)), prepend=":")
    (folder := socket_folder()).mkdir(mode=0o700, exist_ok=True)
    socket.create_server(str(folder / "dead.sock"), family=socket.AF_UNIX).close()
    with socket.create_server(str(folder / "live.sock"), family=socket.AF_UNIX), worker(model) as only:
        [engine] = wait_for(lambda: children(only))
    wait_for(lambda: not running([engine]))
    (folder / "live.sock").unlink()
    assert not (folder / "dead.sock").exists()


def test_an_engine_that_is_still_loading_ends_with_its_worker(model, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(engine_prelude(tmp_path / "prelude", NEVER_LOADS)))
    with worker(model) as only:
        [engine] = wait_for(lambda: children(only))
    wait_for(lambda: not running([engine]))


def test_a_killed_engine_fails_what_is_in_flight_and_is_replaced(model, engines):
    with model_fn(model) as one, model_fn(model) as two, ThreadPoolExecutor() as pool:
        before = one.generate("Hello", max_new_tokens=4)
        stream = two.answer(ENDLESS | {"stream": True})
        answer = pool.submit(one.answer, ENDLESS | {"inputs": ["Go on."] * 200})  # quick to validate
        wait_for(lambda: one.stats().waiting > 1)  # the stream may be waiting too, but not alone
        [killed] = engines()
        killed.kill()
        for in_flight in (answer.result, lambda: list(stream)):
            with pytest.raises(GenerationError, match="process ended during this request"):
                in_flight()

        [replacement] = wait_for(lambda: [engine for engine in engines() if engine != killed])  # unasked
        assert two.generate("Hello", max_new_tokens=4) == before  # waits for it
        wait_for(lambda: one.problem() is None and two.problem() is None)
        assert engines() == [replacement]

        replacement.suspend()
        late = Call(hosted=True)
        late.arrived -= 60
        with late.current(), pytest.raises(NotReadyError, match="retry"):
            one.answer({"inputs": "Hello"})
        replacement.resume()
    with pytest.raises(NotReadyError, match="closed"):
        one.generate("Hello")


def test_a_load_failure_reaches_every_worker_with_its_message(model, engines, monkeypatch):
    monkeypatch.setenv("SAGEGEN_CACHE_MEMORY", "1KB")
    with ThreadPoolExecutor() as pool:
        failures = [load.exception() for load in [pool.submit(model_fn, model) for _ in range(3)]]
    assert [type(failure) for failure in failures] == [LoadError] * 3
    assert all("Raise cache_memory" in str(failure) for failure in failures)


def test_an_engine_that_is_killed_while_loading_is_a_load_failure(model, engines, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(engine_prelude(tmp_path / "prelude", "import os; os.kill(os.getpid(), 9)"))
    with pytest.raises(LoadError, match="ended while it was loading"):
        model_fn(model)


def test_a_folder_that_others_can_enter_is_refused(model, temp):
    folder = Path(temp, f"sagegen-engines-{os.getuid()}")
    folder.mkdir(exist_ok=True)
    folder.chmod(0o755)
    try:
        with pytest.raises(LoadError, match=r"closed to others.*shared_engine = false"):
            model_fn(model)
    finally:
        folder.chmod(0o700)


@pytest.mark.parametrize(
    ("variables", "toolkit"),
    [
        ({"SAGEMAKER_MODEL_SERVER_WORKERS": "1"}, True),
        ({"SAGEGEN_SHARED_ENGINE": "false"}, True),
        ({}, False),
    ],
    ids=["one worker", "switched off", "called directly"],
)
def test_the_engine_stays_in_the_process(model, monkeypatch, variables, toolkit):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with model_fn(model, toolkit=toolkit) as service:
        assert isinstance(service, LocalService)


def test_a_patch_that_the_shared_engine_would_lack_is_refused(model, monkeypatch):
    put(model, {"code/mine.py": "def shout(self, tokens): return 'LOUD'"})
    shout = runpy.run_path(str(model / "code/mine.py"))["shout"]
    monkeypatch.setattr("transformers.PreTrainedTokenizerBase.decode", shout)
    with pytest.raises(LoadError, match=r"mine\.py patches transformers\..*\.decode.*shared_engine = false"):
        model_fn(model)


@pytest.mark.parametrize(
    ("variables", "cpus", "several"),
    [
        ({}, 8, True),
        ({}, 1, False),
        ({"SAGEMAKER_MODEL_SERVER_WORKERS": "2"}, 1, True),
        ({"SAGEMAKER_MODEL_SERVER_WORKERS": "1", "TS_DEFAULT_WORKERS_PER_MODEL": "4"}, 8, True),
        ({"SAGEMAKER_MULTI_MODEL": "true"}, 8, False),
    ],
)
def test_the_worker_count_follows_the_toolkits_rules(monkeypatch, variables, cpus, several):
    monkeypatch.delenv("SAGEMAKER_MODEL_SERVER_WORKERS")
    monkeypatch.setattr(os, "cpu_count", lambda: cpus)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert shared_engine.has_several_workers(None) is several


@pytest.mark.integration
def test_a_failed_restart_is_reported_and_tried_again(model, engines):
    with model_fn(model) as service:
        weights = model / "model.safetensors"
        whole = weights.read_bytes()
        weights.unlink()
        weights.write_bytes(whole[:1000])
        engines()[0].kill()
        wait_for(lambda: "model.safetensors" in (service.problem() or ""))
        with pytest.raises(NotReadyError, match=r"starting it again failed.*model\.safetensors"):
            service.generate("Hello")
        weights.write_bytes(whole)
        wait_for(lambda: service.problem() is None)
        assert service.generate("Hello", max_new_tokens=2)


@pytest.mark.integration
def test_a_process_whose_engine_thread_has_died_is_replaced(model, engines, tmp_path, monkeypatch):
    prelude = """
        import signal
        from sagegen.engine.core import EngineCore
        signal.signal(signal.SIGUSR1, lambda *_: setattr(EngineCore, "step", None))
    """
    monkeypatch.syspath_prepend(engine_prelude(tmp_path / "prelude", prelude))
    with model_fn(model) as service, ThreadPoolExecutor() as pool:
        answer = pool.submit(service.answer, ENDLESS)
        wait_for(lambda: service.stats().running)
        [broken] = engines()
        broken.send_signal(signal.SIGUSR1)
        assert isinstance(answer.exception(), GenerationError)
        wait_for(lambda: not running([broken]))
        assert service.generate("Hello", max_new_tokens=2)


@pytest.mark.integration
@pytest.mark.parametrize(
    ("device", "expected"),
    [("cuda:{gpu}", ["cuda:0", "cuda:1", "cuda:0", "cuda:1"]), ("several GPUs", ["several GPUs"] * 4)],
    ids=["fits one", "spread"],
)
def test_there_is_one_engine_a_gpu_when_the_model_fits_one(
    model, engines, tmp_path, monkeypatch, device, expected
):
    """The engines run on the CPU, and only report the device that a GPU host would give them."""
    prelude = f"""
        import dataclasses
        from sagegen.service import local
        load = local.load_model
        def placed(source, size, gpu):
            model = load(source, size, None)
            info = dataclasses.replace(model.info, device={device!r}.format(gpu=gpu))
            return dataclasses.replace(model, info=info)
        local.load_model = placed
    """
    monkeypatch.syspath_prepend(engine_prelude(tmp_path / "prelude", prelude))
    with ThreadPoolExecutor() as pool, contextlib.ExitStack() as stack:
        services = list(
            map(stack.enter_context, pool.map(lambda gpu: model_fn(model, gpu_id=gpu), [0, 1] * 2))
        )
        assert all(isinstance(service, RemoteService) for service in services)
        assert [service.info.device for service in services] == expected
        assert len(engines()) == len(set(expected))


@pytest.mark.integration
@pytest.mark.parametrize("workers", ["1", "2"])
def test_the_toolkits_single_thread_does_not_hold_the_general_runner_back(tmp_path, monkeypatch, workers):
    spy = """
import torch
from sagegen.models.hf_runner.general import GeneralRunner
forward = GeneralRunner.forward
def spy(self, spans):
    open({seen!r}, "w").write(torch.__config__.parallel_info())
    return forward(self, spans)
GeneralRunner.forward = spy
""".format(seen=str(seen := tmp_path / "seen"))
    variables = {"OMP_NUM_THREADS": "1", "SAGEGEN_THREADS": "2", "SAGEMAKER_MODEL_SERVER_WORKERS": workers}
    variables |= {"PYTHONPATH": str(engine_prelude(tmp_path / "prelude", spy)), "SAGEGEN_RUNNER": "general"}
    model = tiny.save(tmp_path / "gpt2", "gpt2")
    script = (spy if workers == "1" else "") + WORKER
    subprocess.run(
        [sys.executable, "-c", script, model], env=os.environ | variables, input=b"Hi\n", check=True
    )
    assert "omp_get_max_threads() : 2" in seen.read_text()
    assert "mkl_get_max_threads() : 1" not in seen.read_text()
