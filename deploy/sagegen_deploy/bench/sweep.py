"""Keeps a number of clients busy, each sending its next request when the last is answered."""

import math
import statistics
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sagegen.errors import SagegenError
from sagegen_deploy.bench import BenchError
from sagegen_deploy.bench.workload import Body

# Asks for a body as a stream and yields its events as they arrive. Raises SagegenError.
EventSource = Callable[[Mapping[str, Any]], Iterator[dict[str, Any]]]

_WARM_UPS = 3
_TOGETHER = 0.9  # a first token this late in its request has come with all the others
_PAUSE_AFTER_FAILURE = 0.25  # seconds; refusals are instant, and would otherwise be most of the load


@dataclass(frozen=True)
class Sample:
    """One answered request. Times are seconds from sending it."""

    tokens: int
    first_token: float
    last_token: float


@dataclass(frozen=True)
class Percentiles:
    p50: float
    p99: float

    @classmethod
    def of(cls, values: Sequence[float]) -> "Percentiles | None":
        """Returns the percentiles of `values`, or None if there are none.

        They go by nearest rank, so each is a time that some request really took.
        """
        if not values:
            return None
        ordered = sorted(values)

        def percentile(percent: int) -> float:
            return ordered[math.ceil(len(ordered) * percent / 100) - 1]

        return cls(p50=percentile(50), p99=percentile(99))


@dataclass(frozen=True)
class Level:
    """The figures of one concurrency. Failed requests count towards the time, and towards nothing else."""

    concurrency: int
    requests: int
    failures: dict[str, int]  # by message
    seconds: float
    generated_tokens: int
    tokens_per_second: float
    first_token_seconds: Percentiles | None
    latency_seconds: Percentiles | None
    cost_per_million_tokens: float | None

    @property
    def num_failures(self) -> int:
        return sum(self.failures.values())


def warm_up(target: EventSource, bodies: Iterator[Body]) -> bool:
    """Sends a few requests, one at a time. Returns whether their tokens came as they were generated."""
    samples = [_time_request(target, next(bodies)) for _ in range(_WARM_UPS)]
    return statistics.median(sample.first_token / sample.last_token for sample in samples) < _TOGETHER


def measure(
    target: EventSource, bodies: Iterator[Body], concurrency: int, seconds: float, hourly_price: float | None
) -> Level:
    """Keeps `concurrency` clients busy, and returns their figures.

    They start requests for `seconds`, and the level lasts until all of those have ended.
    """
    samples: list[Sample] = []
    failures: Counter[str] = Counter()
    lock = threading.Lock()
    time_is_up = threading.Event()

    def run_client() -> None:
        """Sends one request after another until the time is up, and records each outcome."""
        while True:
            with lock:
                body = next(bodies)
            try:
                samples.append(_time_request(target, body))
            except Exception as error:  # whatever went wrong, this client must go on and be counted
                message = str(error) if isinstance(error, SagegenError) else repr(error)
                with lock:
                    failures[message] += 1
                time_is_up.wait(_PAUSE_AFTER_FAILURE)
            if time_is_up.is_set():
                return

    # Daemons, so that Ctrl-C does not wait for requests in flight.
    clients = [threading.Thread(target=run_client, daemon=True) for _ in range(concurrency)]
    start = time.perf_counter()
    try:
        for thread in clients:
            thread.start()
        time.sleep(seconds)
    finally:
        time_is_up.set()
    for thread in clients:
        thread.join()
    elapsed = time.perf_counter() - start

    tokens = sum(sample.tokens for sample in samples)
    cost_per_million_tokens = None
    if hourly_price is not None and tokens:
        cost_per_million_tokens = hourly_price / 3600 * elapsed / tokens * 1e6
    return Level(
        concurrency=concurrency,
        requests=len(samples),
        failures=dict(failures.most_common()),
        seconds=elapsed,
        generated_tokens=tokens,
        tokens_per_second=tokens / elapsed,
        first_token_seconds=Percentiles.of([sample.first_token for sample in samples]),
        latency_seconds=Percentiles.of([sample.last_token for sample in samples]),
        cost_per_million_tokens=cost_per_million_tokens,
    )


def _time_request(target: EventSource, body: Body) -> Sample:
    """Streams one request, and returns when its tokens came. Raises BenchError if it has no end."""
    start = time.perf_counter()
    token_times = []
    finished = False
    for event in target(body):
        if "token" in event:
            token_times.append(time.perf_counter() - start)
            finished = event.get("generated_text") is not None
    if not token_times:
        raise BenchError(
            'The answer held no token events. The target must answer {"inputs": ..., "stream": true} with '
            "server-sent events, as sagegen and TGI do."
        )
    if not finished:
        raise BenchError("The stream ended before its last token.")
    return Sample(tokens=len(token_times), first_token=token_times[0], last_token=token_times[-1])
