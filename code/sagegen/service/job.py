"""The tasks of one call, on their way through the engine."""

import queue
import threading
from collections import deque
from collections.abc import Callable, Iterator

from sagegen.engine.sequence import Request
from sagegen.errors import SagegenError
from sagegen.service.admission import Admission
from sagegen.types import Completion, Event, Failure


class Job:
    """Holds a place in `admission` until it ends. Iterate once for the events; the engine never waits."""

    def __init__(
        self, sequences: list[int], submit: Callable[[Request], None], admission: Admission | None
    ) -> None:
        if admission:
            admission.acquire()
        self.sequences = sequences  # how many completions each task gives
        self._submit, self._admission = submit, admission
        self._events: queue.SimpleQueue[Event | None] = queue.SimpleQueue()  # None is the end
        self._lock = threading.Lock()
        self._owed = dict(enumerate(sequences))  # by task, until it ends
        self._requests: list[Request] = []
        self._backlog: deque[Request] = deque()
        self._ended = False

    def start(self, requests: list[Request], at_once: int) -> None:
        """The others follow as these end, so a large job shares the queue with later callers."""
        self._requests = requests
        self._backlog.extend(requests[at_once:])
        for request in requests[:at_once]:
            self._feed(request)
        if not self.sequences:
            self._end()

    def receive(self, event: Event) -> None:
        following = None
        with self._lock:
            if self._ended:
                return
            self._events.put(event)
            if isinstance(event, Completion):
                self._owed[event.task] -= 1
            if isinstance(event, Failure) or not self._owed[event.task]:
                del self._owed[event.task]
                following = self._backlog.popleft() if self._backlog else None
            finished = not self._owed
        if following:
            self._feed(following)
        elif finished:
            self._end()

    def cancel(self) -> None:
        for request in self._requests:
            request.cancelled = True
        self._end()

    def __iter__(self) -> Iterator[Event]:
        try:
            yield from iter(self._events.get, None)
        finally:
            self.cancel()

    def _feed(self, request: Request) -> None:
        try:
            self._submit(request)
        except SagegenError as error:  # the engine has stopped, so the backlog has no future either
            with self._lock:
                lost, self._backlog = [request, *self._backlog], deque()
            for one in lost:
                self.receive(Failure(one.task, error))

    def _end(self) -> None:
        with self._lock:
            if self._ended:
                return
            self._ended = True
        if self._admission:
            self._admission.release()
        self._events.put(None)
