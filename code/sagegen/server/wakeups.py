"""Wakes the event loop for the streams that have new tokens, in batches."""

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import suppress

# The least time between batches, for each stream in the last one. A write costs more than a token does, and
# the engine needs the same interpreter. So 256 streams get their tokens 20 times a second, several at once.
_SECONDS_A_STREAM = 200e-6
_LONGEST_PAUSE = 0.05
_SHORTEST_PAUSE = 0.004  # so few streams cost little, and wait for nothing


class Wakeups:
    """Gathers the streams that have new tokens, so that one wake-up of the loop serves all of them."""

    def __init__(self) -> None:
        self._due: deque[Callable[[], None]] = deque()
        self._is_scheduled = False

    def add(self, loop: asyncio.AbstractEventLoop, callback: Callable[[], None]) -> None:
        """Has the loop call `callback` soon, once for all the times that it is added until then."""
        self._due.append(callback)
        if not self._is_scheduled:
            self._is_scheduled = True
            with suppress(RuntimeError):  # the loop has closed, and its clients are gone with it
                loop.call_soon_threadsafe(self._run_batch, loop)

    def _run_batch(self, loop: asyncio.AbstractEventLoop) -> None:
        """Calls each callback that is due, once. After a large batch, the next one has to wait a little."""
        self._is_scheduled = False  # first, so that what is added from now on is not missed
        callbacks = dict.fromkeys([self._due.popleft() for _ in range(len(self._due))])
        pause = min(len(callbacks) * _SECONDS_A_STREAM, _LONGEST_PAUSE)
        if pause >= _SHORTEST_PAUSE:
            self._is_scheduled = True
            loop.call_later(pause, self._run_batch, loop)
        for callback in callbacks:
            callback()
