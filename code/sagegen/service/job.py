"""The prompts of one call, on their way through the engine. Each is a task, numbered by its place."""

import queue
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack

from sagegen.engine.sequence import Request, new_id
from sagegen.errors import SagegenError
from sagegen.types import Completion, Event, Failure, Piece


class Job:
    """Feeds a call's requests to the engine, and queues their events, so that the engine never waits.

    Iterate once, for the events. When it ends, it closes `resources`.
    """

    def __init__(
        self,
        sequences_per_prompt: list[int],
        adapters: list[str | None],
        submit: Callable[[Request], None],
        resources: ExitStack,
    ) -> None:
        self.sequences_per_prompt = sequences_per_prompt  # by task: how many completions it gives
        self.adapters = adapters  # by task: the name of the adapter that answers
        # When this is set, iterating gives None in place of waiting, and each new event calls it.
        self.wake: Callable[[], None] | None = None
        self._submit = submit
        self._resources = resources
        self._events: queue.SimpleQueue[Event | None] = queue.SimpleQueue()  # None is the end
        self._lock = threading.Lock()
        self._completions_owed = dict(enumerate(sequences_per_prompt))  # by task, until it ends
        self._running: dict[int, Request] = {}  # with the engine, by task
        self._backlog: deque[Request] = deque()  # built, and not yet with the engine
        self._caller = new_id()
        self._ended = False

    @property
    def num_unsent(self) -> int:
        """Returns how many tasks the engine has not seen yet."""
        with self._lock:
            return len(self._completions_owed) - len(self._running)

    def start(self, requests: Iterable[Request | Failure], batch_size: int) -> None:
        """Gives the engine `batch_size` requests now, and the others as these end.

        `requests` is read on the caller's thread and only a batch ahead, which bounds what they hold.
        """
        self._unread = iter(requests)
        self._batch_size = batch_size
        self._read_ahead()
        if not self.sequences_per_prompt:
            self.close()

    def receive(self, event: Event) -> None:
        """Takes an event on the engine's thread. The end of a task lets the next one in."""
        if isinstance(event, Piece):  # it changes no count
            self._queue_event(event)
            return
        self._record_end(event)
        self._feed_engine()

    def close(self) -> None:
        """Ends the job, whether it has finished or not: stops what still runs, and frees its resources."""
        with self._lock:
            if self._ended:
                return
            self._ended = True
            for request in self._running.values():  # first, so that none runs once its adapter is gone
                request.cancelled = True
        self._resources.close()
        self._queue_event(None)

    def __iter__(self) -> Iterator[Event | None]:
        """Yields the events as they come. Leaving early cancels the job."""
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
            self.close()

    def _queue_event(self, event: Event | None) -> None:
        """Hands an event to the reader, and wakes one that polls."""
        self._events.put(event)
        if self.wake:
            self.wake()

    def _read_ahead(self) -> None:
        """Builds requests until a batch of them waits in the backlog, or none is left."""
        while not self._ended and len(self._backlog) < self._batch_size:
            request = next(self._unread, None)
            if request is None:
                return
            if isinstance(request, Failure):
                self._record_end(request)
            else:
                self._backlog.append(request)
                self._feed_engine()

    def _feed_engine(self) -> None:
        """Submits requests from the backlog until a batch of them is with the engine."""
        while True:
            with self._lock:
                if self._ended or not self._backlog or len(self._running) >= self._batch_size:
                    return
                request = self._backlog.popleft()
                request.caller = self._caller
                self._running[request.task] = request
            try:
                self._submit(request)
            except SagegenError as error:  # the engine has stopped
                self._record_end(Failure(request.task, error))

    def _record_end(self, event: Completion | Failure) -> None:
        """Queues the end of a sequence or of a task, and ends the job with the last one."""
        with self._lock:
            if self._ended:
                return
            self._queue_event(event)
            if isinstance(event, Completion):
                self._completions_owed[event.task] -= 1
            if isinstance(event, Failure) or not self._completions_owed[event.task]:
                del self._completions_owed[event.task]
                self._running.pop(event.task, None)
            finished = not self._completions_owed
        if finished:
            self.close()
