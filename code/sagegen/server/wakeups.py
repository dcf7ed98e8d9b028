"""Brings work from other threads to the event loop in batches."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress

Callback = Callable[[], None]


class Wakeups:
    """A step has tokens for hundreds of streams. The first of them wakes the loop, which then serves all."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._due: dict[Callback, None] = {}

    def add(self, loop: asyncio.AbstractEventLoop, callback: Callback) -> None:
        """Has the loop call `callback` soon, and only once however often it is added until then."""
        with self._lock:
            is_first = not self._due
            self._due[callback] = None
        if is_first:
            with suppress(RuntimeError):  # the loop has closed, and its clients are gone with it
                loop.call_soon_threadsafe(self._run)

    def _run(self) -> None:
        with self._lock:
            due = self._due
            self._due = {}
        for callback in due:
            callback()
