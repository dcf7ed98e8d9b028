"""Metrics as lines on stdout, in CloudWatch's embedded metric format.

SageMaker sends a container's output to CloudWatch Logs, which makes metrics of such lines. That needs no
client, no network and no permission beyond the log's.
"""

import json
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable

from sagegen.service.call import Usage
from sagegen.types import EngineStats

NAMESPACE = "sagegen"
UNITS = {
    "TokensPerSecond": "Count/Second",
    "QueueLength": "Count",
    "KVCacheUtilization": "Percent",
    "TimeToFirstToken": "Milliseconds",
    "GeneratedTokens": "Count",
}
_SAMPLE_SECONDS = 1
_LINE_SECONDS = 60
_MOST_VALUES = 100  # of one metric in one line


class EmbeddedMetrics:
    """Gathers an endpoint's values, and writes them when a minute is over, a line is full or on `flush`."""

    def __init__(self, endpoint: str, read_stats: Callable[[], EngineStats]) -> None:
        self._endpoint = endpoint
        self._read_stats = read_stats
        self._lock = threading.RLock()
        self._closed = threading.Event()
        # By adapter, then by metric. None is the whole endpoint.
        self._values: dict[str | None, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        self._oldest_time = 0.0  # when the oldest of them was taken
        self._sampled_at = time.monotonic()
        self._tokens_at_sample = read_stats().generated_tokens
        threading.Thread(target=self._sample_until_closed, name="sagegen-metrics", daemon=True).start()

    def record(self, usage: Usage) -> None:
        """Adds the time to the first token and the tokens of a request that has ended."""
        if usage.first_token_seconds is None:
            return
        for adapter, tokens in [(None, usage.generated_tokens), *usage.adapters.items()]:
            self._add(adapter, TimeToFirstToken=1000 * usage.first_token_seconds, GeneratedTokens=tokens)

    def sample(self) -> None:
        """Adds the engine's speed since the last sample, its queue's length and its use of the KV cache."""
        stats = self._read_stats()
        now = time.monotonic()
        rate = (stats.generated_tokens - self._tokens_at_sample) / (now - self._sampled_at)
        self._sampled_at = now
        self._tokens_at_sample = stats.generated_tokens
        used = 100 * stats.cache_blocks_used / stats.cache_blocks
        self._add(None, TokensPerSecond=rate, QueueLength=stats.waiting, KVCacheUtilization=used)

    def flush(self) -> None:
        """Writes the gathered values to stdout: a line for the endpoint, and one for each adapter."""
        with self._lock:
            lines = "".join(
                f"{self._format_line(adapter, values)}\n" for adapter, values in self._values.items()
            )
            self._values.clear()
            sys.stdout.write(lines)
            sys.stdout.flush()

    def close(self) -> None:
        """Stops the sampling, and writes what is left."""
        self._closed.set()
        self.flush()

    def _sample_until_closed(self) -> None:
        while not self._closed.wait(_SAMPLE_SECONDS):
            self.sample()

    def _add(self, adapter: str | None, **values: float) -> None:
        """Adds a value to each named metric, of an adapter or, for None, of the whole endpoint."""
        with self._lock:
            now = time.time()
            if (
                now // _LINE_SECONDS != self._oldest_time // _LINE_SECONDS
            ):  # a line has one time for all its values
                self.flush()
            if not self._values:
                self._oldest_time = now
            gathered = self._values[adapter]
            for name, value in values.items():
                gathered[name].append(round(value, 2))
            if max(map(len, gathered.values())) >= _MOST_VALUES:
                self.flush()

    def _format_line(self, adapter: str | None, values: dict[str, list[float]]) -> str:
        """Returns the values of an adapter, or of the endpoint, as one line of the embedded metric format."""
        dimensions = {"EndpointName": self._endpoint}
        if adapter is not None:  # a dimension is printable ASCII
            dimensions["Adapter"] = adapter.encode("unicode_escape").decode()
        directive = {
            "Namespace": NAMESPACE,
            "Dimensions": [list(dimensions)],
            "Metrics": [{"Name": name, "Unit": UNITS[name]} for name in values],
        }
        metadata = {"Timestamp": int(1000 * self._oldest_time), "CloudWatchMetrics": [directive]}
        return json.dumps({"_aws": metadata, **dimensions, **values}, separators=(",", ":"))
