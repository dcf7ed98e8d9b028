"""A job of `benchmarks.gpu`: what the GPU does in a prefill and in decode steps, and what the host does."""

import logging
import multiprocessing
import os
import socket
import time
import urllib.request
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from itertools import cycle, islice

import torch

from benchmarks import gpu_server, host_time, loads
from benchmarks.clients import run_clients
from benchmarks.compare import beams_of
from benchmarks.gpu_report import Section

PROMPT_TOKENS = 500  # within a Marian model's window
SHORT_PROMPT_TOKENS = 8
STEPS = 32
CALLS_A_CLIENT = 4


def profile(setup):
    """Yields the tables one by one. The server runs in this process, where the profilers can see it."""
    # The clients get a process of their own, which is forked before there is CUDA or a thread.
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        pool.submit(int).result()
        port = _start_server(setup)

        def post(bodies):
            return pool.submit(run_clients, port, bodies, min(len(bodies), setup.crowd))

        for title, body in _cases(setup).items():
            post([body]).result()
            with _profiler() as profiler:
                post([body]).result()
            yield {title: Section(_table(profiler, setup.device))}

        load = gpu_server.loads_of(setup)[0]
        calls = islice(cycle(setup.calls(loads.mixed)), CALLS_A_CLIENT * setup.crowd)
        bodies = [gpu_server.body_for(load, call) for call in calls]
        post(bodies[: setup.crowd]).result()
        responses = post(bodies)
        tables = host_time.sample_until(responses.done)
        responses.result()
        yield {f"the host under {setup.crowd} clients, {load}": Section(tables)}


def _start_server(setup):
    """Serves from a thread until this process is killed. Returns the port, once the model answers."""
    from sagegen.server.running import serve

    log = logging.getLogger("sagegen")
    log.addHandler(logging.FileHandler(os.devnull))  # a line for each request costs time, but says nothing
    warnings = logging.StreamHandler()
    warnings.setLevel(logging.WARNING)
    log.addHandler(warnings)

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    server = ThreadPoolExecutor(1, "server").submit(
        serve, setup.folder, overrides=gpu_server.settings_of(setup), port=port
    )
    while not server.done():
        try:
            urllib.request.urlopen(f"http://127.0.0.1:{port}/ping").close()
            return port
        except OSError:
            time.sleep(0.1)
    raise server.exception()


def _cases(setup):
    """Bodies by their titles. A beam counts as a row."""
    beams = beams_of(setup.folder)
    cases = {}
    for prompts, length in ((1, PROMPT_TOKENS), (setup.crowd // beams, SHORT_PROMPT_TOKENS)):
        cases[f"a prefill of {prompts} x {length} tokens"] = _body(prompts, length, 1)
        cases[f"{STEPS} steps of {prompts * beams} rows, the first a prefill"] = _body(prompts, 2, STEPS)
    return cases


def _body(prompts, prompt_tokens, new_tokens):
    lengths = {"max_new_tokens": new_tokens, "min_new_tokens": new_tokens}
    return {"inputs": [" ".join(["3"] * prompt_tokens)] * prompts, "parameters": lengths}


def _profiler():
    # The engine has its own thread. An older torch shows only the GPU's side of it.
    threads = {"profile_all_threads": True} if torch.__version__ >= "2.10" else {}
    return torch.profiler.profile(experimental_config=torch.profiler._ExperimentalConfig(**threads))


def _table(profiler, device):
    order = "self_cpu_time_total" if device == "cpu" else "self_device_time_total"
    return f"```\n{profiler.key_averages().table(sort_by=order, row_limit=25)}```"
