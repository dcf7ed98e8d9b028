"""Waits that botocore has no means for. Its own retries see to throttling and lost connections.

Its waiters pause for a fixed 30 or 60 seconds, show no progress, and each await one outcome.
"""

import time
from collections.abc import Callable, Iterator
from typing import TypeVar

T = TypeVar("T")


def polling(longest_pause: float = 15) -> Iterator[float]:
    """Yields the seconds waited so far, pausing a tenth of that between turns."""
    start = time.monotonic()
    while True:
        waited = time.monotonic() - start
        yield waited
        time.sleep(min(max(waited / 10, 0.1), longest_pause))


def retry(action: Callable[[], T], *, on: Callable[[Exception], bool], seconds: float) -> T:
    """Calls `action` until it returns. An error that `on` accepts is retried for up to `seconds`."""
    for waited in polling():
        try:
            result = action()
            break
        except Exception as error:
            if not on(error) or waited > seconds:
                raise
    return result
