"""The answer to a request that streams."""

import weakref
from collections.abc import Callable, Generator, Iterator
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:  # the hooks import this file, and must not import torch
    from sagegen.service.job import Job

Item = TypeVar("Item")
NewItem = TypeVar("NewItem")
Source = Generator[Item | None, None, None]  # it gives None to say that the next item is not there yet


class Stream(Iterator[Item]):
    """An iterator that waits for each item. An event loop, which must not wait, reads it through `polled`.

    Closing or dropping it cancels the rest of the work.
    """

    def __init__(self, items: Source[Item], job: "Job") -> None:
        self._items = items
        self._job = job
        # A generator that is dropped unread never reaches a `finally`. The job may lead back to the items, so
        # holding it here would keep both for ever; the engine holds it while there is work to cancel.
        weakref.finalize(items, _cancel, weakref.ref(job))

    def __next__(self) -> Item:
        item = next(self._items)
        assert item is not None
        return item

    def close(self) -> None:
        self._items.close()
        self._job.cancel()

    def through(self, stage: Callable[[Source[Item]], Source[NewItem]]) -> "Stream[NewItem]":
        """What the stage makes of the items. It never waits, and passes each None on."""
        return Stream(stage(self._items), self._job)

    def polled(self, wake: Callable[[], None]) -> Source[Item]:
        """The items, with None in place of a wait. `wake` is called, on any thread, when more arrive."""
        self._job.wake = wake
        return self._items


def _cancel(reference: "weakref.ref[Job]") -> None:
    if job := reference():
        job.cancel()
