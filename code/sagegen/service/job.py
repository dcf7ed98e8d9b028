"""The tasks of one call, on their way through the engine."""

import queue
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack

from sagegen.engine.sequence import Request, new_id
from sagegen.errors import SagegenError
from sagegen.types import Completion, Event, Failure, Piece


class Job:
    """Lets go of what is `held` when it ends. Iterate once, for the events. The engine never waits."""

    def __init__(
        self, sequences: list[int], adapters: list[str | None], submit: Callable[[Request], None],
        held: ExitStack,
    ) -> None:  # fmt: skip
        self.sequences, self.adapters = sequences, adapters  # each task's number of completions, and adapter
        self._submit, self._held = submit, held
        self._events: queue.SimpleQueue[Event | None] = queue.SimpleQueue()  # None is the end
        self._lock = threading.Lock()
        self._owed = dict(enumerate(sequences))  # by task, until it ends
        self._running: dict[int, Request] = {}  # with the engine, by task
        self._backlog: deque[Request] = deque()
        self._caller, self._ended = new_id(), False
        # When this is set, iterating gives None in place of waiting, and each new event calls it.
        self.wake: Callable[[], None] | None = None

    @property
    def unsent(self) -> int:
        """The tasks that the engine has not seen yet."""
        with self._lock:
            return len(self._owed) - len(self._running)

    def start(self, requests: Iterable[Request | Failure], at_once: int) -> None:
        """The engine gets `at_once` requests, and the others as these end.

        `requests` is read on the caller's thread and only a batch ahead, which bounds what they hold.
        """
        self._unread, self._at_once = iter(requests), at_once
        self._read_ahead()
        if not self.sequences:
            self.cancel()

    def receive(self, event: Event) -> None:
        if isinstance(event, Piece):  # it changes no count
            self._put(event)
            return
        self._note(event)
        self._feed()

    def cancel(self) -> None:
        """Also the end of a job that has finished."""
        with self._lock:
            if self._ended:
                return
            self._ended = True
            for request in self._running.values():  # first, so that none runs once its adapter is gone
                request.cancelled = True
        self._held.close()
        self._put(None)

    def __iter__(self) -> Iterator[Event | None]:
        try:
            while True:
                if self.wake and self._events.empty():
                    yield None
                    continue
                event = self._events.get()
                if event is None:
                    return
                if not isinstance(event, Piece):
                    self._read_ahead()
                yield event
        finally:
            self.cancel()

    def _put(self, event: Event | None) -> None:
        self._events.put(event)
        if self.wake:
            self.wake()

    def _read_ahead(self) -> None:
        while not self._ended and len(self._backlog) < self._at_once and (one := next(self._unread, None)):
            if isinstance(one, Failure):
                self._note(one)
            else:
                self._backlog.append(one)
                self._feed()

    def _feed(self) -> None:
        while True:
            with self._lock:
                if self._ended or not self._backlog or len(self._running) >= self._at_once:
                    return
                request = self._backlog.popleft()
                self._running[request.task], request.caller = request, self._caller
            try:
                self._submit(request)
            except SagegenError as error:  # the engine has stopped
                self._note(Failure(request.task, error))

    def _note(self, event: Event) -> None:
        with self._lock:
            if self._ended:
                return
            self._put(event)
            if isinstance(event, Completion):
                self._owed[event.task] -= 1
            if isinstance(event, Failure) or not self._owed[event.task]:
                del self._owed[event.task]
                self._running.pop(event.task, None)
            finished = not self._owed
        if finished:
            self.cancel()
