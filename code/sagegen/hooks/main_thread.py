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
from typing import Any


class MainThread:
    def __init__(self) -> None:
        self._owner = threading.current_thread()
        # A SimpleQueue's `get` waits for ever if a signal's handler returns after the timeout.
        self._waiting: queue.Queue[tuple[Callable[[], Any], Future[Any]]] = queue.Queue()
        self._lock, self._closed = threading.Lock(), False

    def call(self, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        context, done = copy_context(), Future[Any]()
        with self._lock:
            if handed := not self._closed and threading.current_thread() is not self._owner:
                self._waiting.put((lambda: context.run(function, *arguments, **keywords), done))
        return done.result() if handed else function(*arguments, **keywords)

    def work_while(self, condition: Callable[[], bool]) -> None:
        """The owner's part. Afterwards each caller runs its own function."""
        try:
            while condition():
                with suppress(queue.Empty):
                    _run(*self._waiting.get(timeout=0.1))
        finally:
            with self._lock:
                self._closed = True
            while not self._waiting.empty():
                self._waiting.get()[1].cancel()


def _run(function: Callable[[], Any], done: Future[Any]) -> None:
    try:
        done.set_result(function())
    except BaseException as error:  # a script's sys.exit() fails its request alone
        done.set_exception(error)
        if isinstance(error, KeyboardInterrupt):
            raise
