"""The answer to a request that streams."""

import weakref
from collections.abc import Callable, Generator, Iterator
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:  # the hooks import this file, and must not import torch
    from sagegen.service.job import Job

Item = TypeVar("Item")
NewItem = TypeVar("NewItem")
PolledItems = Generator[Item | None, None, None]  # None says that the next item is not there yet


class Stream(Iterator[Item]):
    """An iterator that waits for each item. An event loop, which must not wait, reads it through `polled`.

    Closing or dropping it cancels the rest of the work.
    """

    def __init__(self, items: PolledItems[Item], job: "Job") -> None:
        self._items = items
        self._job = job
        # A generator that is dropped unread never reaches a `finally`. The job may lead back to the items, so
        # holding it here would keep both for ever; the engine holds it while there is work to cancel.
        weakref.finalize(items, _cancel_if_alive, weakref.ref(job))

    def __next__(self) -> Item:
        item = next(self._items)
        assert item is not None
        return item

    def close(self) -> None:
        """Ends the stream, and cancels what is still to be generated."""
        self._items.close()
        self._job.close()

    def through(self, stage: Callable[[PolledItems[Item]], PolledItems[NewItem]]) -> "Stream[NewItem]":
        """Returns the stream of what `stage` makes of the items. A stage never waits, and passes None on."""
        return Stream(stage(self._items), self._job)

    def polled(self, wake: Callable[[], None]) -> PolledItems[Item]:
        """Returns the items with None in place of each wait. More items call `wake`, on any thread."""
        self._job.wake = wake
        return self._items


def _cancel_if_alive(job_reference: "weakref.ref[Job]") -> None:
    """Cancels the job of a stream that was dropped, unless the job is gone too."""
    job = job_reference()
    if job is not None:
        job.close()
