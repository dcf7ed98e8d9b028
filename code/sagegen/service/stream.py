"""The answer to a request that streams."""

import weakref
from collections.abc import Callable, Generator, Iterator
from typing import TypeVar

from sagegen.service.job import Job

Item = TypeVar("Item")
Other = TypeVar("Other")
Items = Generator[Item | None, None, None]  # None says that the next item has not arrived yet


class Stream(Iterator[Item]):
    """An iterator that waits for each item. An event loop, which must not wait, reads it through `polled`.

    Closing or dropping it cancels the rest of the work.
    """

    def __init__(self, items: Items[Item], job: Job) -> None:
        self._items = items
        self._job = job
        weakref.finalize(items, job.cancel)  # a generator that is dropped unread never reaches a `finally`

    def __next__(self) -> Item:
        item = next(self._items)
        assert item is not None
        return item

    def close(self) -> None:
        self._items.close()
        self._job.cancel()

    def through(self, stage: Callable[[Items[Item]], Items[Other]]) -> "Stream[Other]":
        """What the stage makes of the items. It never waits, and passes each None on."""
        return Stream(stage(self._items), self._job)

    def polled(self, wake: Callable[[], None]) -> Items[Item]:
        """The items, with None in place of a wait. `wake` is called, on any thread, when more arrive."""
        self._job.wake = wake
        return self._items
