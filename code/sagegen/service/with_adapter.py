"""The model that a script gets for a request whose header names an adapter."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, TypeVar

from sagegen.service.base import Service
from sagegen.service.call import current_call
from sagegen.types import EngineStats

_Item = TypeVar("_Item")


class ServiceWithAdapter(Service):
    """A service whose every answer comes from one adapter.

    The request's call names that adapter too, but does not reach the threads that a script starts.
    """

    def __init__(self, service: Service, adapter: str) -> None:
        self._service = service
        self._adapter = adapter

    def __getattr__(self, name: str) -> Any:
        """Returns the service's `settings` and `info`, and whatever a script's `model_fn` has put on it."""
        return getattr(object.__getattribute__(self, "_service"), name)

    # Each of these calls the service's own, which a script may have replaced.

    def answer(self, body: Any) -> Any:
        with self._using_adapter():
            return self._service.answer(body)

    def generate(self, prompt: Any, **parameters: Any) -> Any:
        with self._using_adapter():
            return self._service.generate(prompt, **parameters)

    def stream(self, prompt: Any, **parameters: Any) -> Iterator[str]:
        with self._using_adapter():
            pieces = self._service.stream(prompt, **parameters)
        return self._read_using_adapter(pieces)

    def answer_records(self, records: Iterable[Any]) -> Iterator[dict[str, Any]]:
        return self._read_using_adapter(self._service.answer_records(records))

    def problem(self) -> str | None:
        return self._service.problem()

    def stats(self) -> EngineStats:
        return self._service.stats()

    def add_adapter(self, name: str, folder: str | Path) -> None:
        self._service.add_adapter(name, folder)

    def remove_adapter(self, name: str) -> None:
        self._service.remove_adapter(name)

    def close(self) -> None:
        self._service.close()

    def _using_adapter(self) -> AbstractContextManager[None]:
        """Returns a context in which this thread's call names the adapter."""
        call = current_call()
        call.adapter = self._adapter
        return call.current()

    def _read_using_adapter(self, items: Iterator[_Item]) -> Iterator[_Item]:
        """Yields `items`, each read with the adapter named, since a generator runs only as it is read."""
        while True:
            with self._using_adapter():
                try:
                    item = next(items)
                except StopIteration:
                    return
            yield item
