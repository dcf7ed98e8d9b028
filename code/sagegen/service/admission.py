"""A request takes one place in the queue: at the HTTP server if it came that way, else at the service."""

import threading

from sagegen.errors import OverloadedError


class Admission:
    """Counts the requests that run or wait, and refuses one too many."""

    def __init__(self, concurrency: int, max_queue: int) -> None:
        self.limit = concurrency + max_queue
        self.in_flight = 0
        self._max_queue = max_queue
        self._lock = threading.Lock()

    def check(self) -> None:
        """Raises OverloadedError if no place is free. It takes none."""
        if self.in_flight >= self.limit:
            raise OverloadedError(
                f"The queue is full (max_queue is {self._max_queue}). Retry shortly, or raise max_queue."
            )

    def acquire(self) -> None:
        """Takes a place, or raises OverloadedError."""
        with self._lock:
            self.check()
            self.in_flight += 1

    def release(self) -> None:
        """Gives a place back."""
        with self._lock:
            self.in_flight -= 1
