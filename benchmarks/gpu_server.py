"""A job of `benchmarks.gpu`: hundreds of clients on real sockets, and the server in a process of its own."""

import json
import math
import time
import urllib.request
from itertools import cycle, islice

import psutil

from benchmarks import loads
from benchmarks.children import reason
from benchmarks.clients import run_clients, serving
from benchmarks.compare import beams_of
from benchmarks.contenders import PLAIN, body_of, tokens_in
from benchmarks.gpu_busy import BusyMeter, utilization_reader
from benchmarks.gpu_report import SERVER_LOADS, Served
from sagegen.types import ModelInfo

ENOUGH_SECONDS = 4
# Random weights give nearly flat logits. At this temperature top_p keeps few tokens, as of a trained model.
TOP_P = {"top_p": 0.9, "temperature": 0.2}


def settings_of(setup):
    """The server's settings: a row for each client, and no client turned away."""
    capacity = {"max_batch_size": setup.crowd, "max_queue": 2 * setup.crowd, "request_timeout": 3600}
    return {"device": setup.device, "quantize": setup.quantize, **capacity, **PLAIN}


def loads_of(setup):
    """The names of the loads that suit a model. Beams neither stream nor sample."""
    return ("whole",) if beams_of(setup.folder) > 1 else SERVER_LOADS


def body_for(load, call):
    if load == "streamed":
        lengths = {"max_new_tokens": call.new_tokens, "min_new_tokens": call.new_tokens}
        return {"inputs": call.prompt, "parameters": lengths, "stream": True}
    if load == "top_p":
        return body_of(call) | TOP_P
    return body_of(call)


def count_tokens(load, response):
    if load == "streamed":
        return response.count(b'"token":')
    return tokens_in(json.loads(response))


def measure(setup):
    """Yields each load's figures, or the reason why it has none."""
    calls = setup.calls(loads.mixed)
    with serving(setup.folder, settings_of(setup)) as server:
        about = _describe(server)
        read_busy = None
        if setup.device != "cpu":
            try:
                read_busy = utilization_reader(setup.device)
            except OSError as error:
                about += f"; the driver does not say how busy the GPU is: {error}"
        yield {"about": about}

        enough_seconds = 0 if setup.device == "cpu" else ENOUGH_SECONDS
        for load in loads_of(setup):
            try:
                found = _sustain(server, load, calls, setup.crowd, read_busy, enough_seconds)
            except Exception as error:
                found = reason(error)
            yield {load: found}


def _describe(server):
    with urllib.request.urlopen(f"http://127.0.0.1:{server.port}/info") as response:
        info = json.load(response)
    return str(ModelInfo(**{key: info[key] for key in ModelInfo.__dataclass_fields__}))


def _sustain(server, load, calls, clients, read_busy, enough_seconds):
    """Warms up, and then returns the figures of the first unbroken run that lasts long enough."""

    def send(count):
        return _send(server, load, list(islice(cycle(calls), count)), clients, read_busy)

    send(clients)
    count = 2 * clients
    while True:
        served, seconds = send(count)
        if seconds >= enough_seconds:
            return served
        count = math.ceil(count * 1.5 * enough_seconds / seconds)


def _send(server, load, calls, clients, read_busy):
    """Has the clients send the calls. Returns the figures, and the seconds that it took."""
    bodies = [body_for(load, call) for call in calls]
    process = psutil.Process(server.pid)
    server_before = sum(process.cpu_times()[:2])
    clients_before = time.thread_time()
    started = time.perf_counter()
    with BusyMeter(read_busy) as meter:
        responses = run_clients(server.port, bodies, clients)
    seconds = time.perf_counter() - started
    clients_seconds = time.thread_time() - clients_before
    server_seconds = sum(process.cpu_times()[:2]) - server_before

    counts = [count_tokens(load, response) for response in responses]
    loads.check_lengths(calls, counts)
    tokens = sum(counts)
    served = Served(
        clients, tokens / seconds, meter.share(), server_seconds / tokens, clients_seconds / seconds
    )
    return served, seconds
