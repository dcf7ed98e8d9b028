"""Lets request threads run a script's hooks on the thread that loaded its model, as a toolkit's worker does.

Much that a model_fn sets up belongs to its thread: torch's gradient mode and current GPU, a database
connection, the right to handle signals.
"""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from typing import Any


class MainThread:
    """A queue of functions for the thread that made it."""

    def __init__(self) -> None:
        self._owner = threading.current_thread()
        # A SimpleQueue's `get` waits for ever if a signal's handler returns after the timeout.
        self._waiting: queue.Queue[tuple[Callable[[], Any], Future[Any]]] = queue.Queue()
        self._lock = threading.Lock()
        self._closed = False

    def call(self, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """Runs `function` on the main thread, with the caller's context variables, and returns its result."""
        work = partial(copy_context().run, function, *arguments, **keywords)
        result: Future[Any] = Future()
        with self._lock:
            is_queued = not self._closed and threading.current_thread() is not self._owner
            if is_queued:
                self._waiting.put((work, result))
        if is_queued:
            return result.result()
        return function(*arguments, **keywords)

    def work_while(self, condition: Callable[[], bool]) -> None:
        """Runs other threads' functions for as long as `condition` holds. Afterwards each runs its own."""
        try:
            while condition():
                with suppress(queue.Empty):
                    _run_into(*self._waiting.get(timeout=0.1))
        finally:
            with self._lock:
                self._closed = True
            while not self._waiting.empty():
                _, result = self._waiting.get()
                result.cancel()


def _run_into(work: Callable[[], Any], result: Future[Any]) -> None:
    """Runs `work`, and puts what it returns or raises into `result`."""
    try:
        result.set_result(work())
    except BaseException as error:  # a script's sys.exit() fails its request alone
        result.set_exception(error)
        if isinstance(error, KeyboardInterrupt):
            raise
