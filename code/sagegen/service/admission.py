"""A request takes one place in the queue: at the HTTP server if it came that way, else at the service."""

import threading

from sagegen.errors import OverloadedError


class Admission:
    def __init__(self, concurrency: int, max_queue: int) -> None:
        self.limit, self.in_flight = concurrency + max_queue, 0
        self._max_queue, self._lock = max_queue, threading.Lock()

    def check(self) -> None:
        if self.in_flight >= self.limit:
            raise OverloadedError(
                f"The queue is full (max_queue is {self._max_queue}). Retry shortly, or raise max_queue."
            )

    def acquire(self) -> None:
        with self._lock:
            self.check()
            self.in_flight += 1

    def release(self) -> None:
        with self._lock:
            self.in_flight -= 1
