"""What is known about one request, apart from its body.

It lives in a context variable, so it reaches the service through hooks that know nothing of it.
"""

import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Self

from sagegen.errors import GenerationError, OverloadedError
from sagegen.protocol import limits
from sagegen.settings import Settings

CANCELLED = "The request was cancelled before its answer was complete."


@dataclass
class Usage:
    """What a request has cost so far, for the log and the metrics."""

    prompt_tokens: int = 0
    generated_tokens: int = 0
    queue_seconds: float = 0.0
    first_token_seconds: float | None = None
    finish_reasons: dict[str, int] = field(default_factory=dict)
    failed_records: int = 0
    adapters: dict[str, int] = field(default_factory=dict)  # the tokens that each has generated

    def add(self, part: Self) -> None:
        self.prompt_tokens += part.prompt_tokens
        self.generated_tokens += part.generated_tokens
        self.failed_records += part.failed_records
        first = part.first_token_seconds
        if first is not None and (self.first_token_seconds is None or first < self.first_token_seconds):
            self.queue_seconds, self.first_token_seconds = part.queue_seconds, first
        for total, more in ((self.finish_reasons, part.finish_reasons), (self.adapters, part.adapters)):
            for key, count in more.items():
                total[key] = total.get(key, 0) + count


@dataclass
class Call:
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    arrived: float = field(default_factory=time.monotonic)
    hosted: bool = False  # it came through an endpoint, which will not wait for ever
    can_stream: bool = False  # the host sends events as they come
    admitted: bool = False  # the host has counted it, so the service does not
    adapter: str | None = None  # named in SageMaker's header, for all that the request generates
    endpoint: str | None = None  # the name in the path of a request to `sagegen serve`
    usage: Usage = field(default_factory=Usage)
    untold_warnings: list[str] = field(default_factory=list)  # of answers that a hook took as bare text
    untold_truncation: bool = False  # one of those answers was cut short
    _cancellation: Future[None] = field(default_factory=Future)

    @property
    def cancelled(self) -> bool:
        return self._cancellation.cancelled()

    def seconds_left(self, settings: Settings, *, stream: bool = False) -> float | None:
        """What remains of the time-out, which began on arrival. None is no limit."""
        if settings.request_timeout is not None:
            limit = settings.request_timeout
        elif not self.hosted:
            return None
        elif limits.in_batch_transform():
            limit = limits.BATCH_SECONDS
        else:
            limit = limits.STREAM_SECONDS if stream and self.can_stream else limits.REALTIME_SECONDS
        return max(0.0, self.arrived + limit - time.monotonic())

    def check(self, settings: Settings, *, stream: bool = False) -> None:
        """Raises once the caller has gone or its time is up. Long work asks between its parts."""
        if self.cancelled:
            raise GenerationError(CANCELLED)
        if self.seconds_left(settings, stream=stream) == 0:
            waited = time.monotonic() - self.arrived
            raise OverloadedError(f"The request timed out after {waited:.1f} s with no token; retry later.")

    def on_cancel(self, cancel: Callable[[], None]) -> None:
        """Runs `cancel` when the caller goes away, or now if it has gone."""
        self._cancellation.add_done_callback(lambda _: cancel())

    def cancel(self) -> None:
        """From any thread."""
        self._cancellation.cancel()

    @contextmanager
    def current(self) -> Iterator[None]:
        token = _CURRENT.set(self)
        try:
            yield
        finally:
            _CURRENT.reset(token)


_CURRENT: ContextVar[Call] = ContextVar("sagegen_call")


def current_call() -> Call:
    """The host's call, or a new one for a caller that is no host."""
    return _CURRENT.get(None) or Call()
