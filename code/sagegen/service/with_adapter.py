"""The model that a script gets for a request whose header names an adapter."""

from pathlib import Path
from typing import Any

from sagegen.service.base import Service
from sagegen.service.call import current_call
from sagegen.types import EngineStats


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

    def answer(self, body: Any) -> Any:
        """Answers `body` with the adapter, on any thread. All other ways to generate call this."""
        call = current_call()
        call.adapter = self._adapter
        with call.current():
            return self._service.answer(body)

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
