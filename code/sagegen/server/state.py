"""What the routes share: the model once it is loaded, and the places for requests."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from sagegen.errors import NotReadyError, OverloadedError
from sagegen.hooks.pipeline import HookedModel
from sagegen.server.metrics import Metrics
from sagegen.service.base import Service
from sagegen.settings import Settings


class ServerState:
    def __init__(self, name: str, settings: Settings) -> None:
        self.name, self.settings = name, settings
        self.stopping = False
        self.aborters: set[Callable[[], None]] = set()  # one for each request under way
        self.metrics = Metrics(lambda: self.service, lambda: self._taken)
        self._model: HookedModel | None = None
        self._places = self._taken = 0
        self._lock = threading.Lock()

    def begin(self, model: HookedModel) -> None:
        self.settings = model.settings
        self._places = model.concurrency + model.settings.max_queue
        # Hooks block, so each request has a thread. With one for every place, none waits for a thread.
        self._threads = ThreadPoolExecutor(self._places, thread_name_prefix="sagegen-request")
        self._model = model

    @property
    def service(self) -> Service | None:
        """None while loading, and for a script with a model of its own."""
        return self._model.service if self._model else None

    def ready(self) -> HookedModel:
        """Raises NotReadyError with the reason."""
        if self._model is None:
            raise NotReadyError("The model is still loading. Try again shortly.")
        if self.stopping:
            raise NotReadyError("The server is stopping. Try again shortly.")
        if self._model.service and (problem := self._model.service.problem()):
            raise NotReadyError(problem)
        return self._model

    def check_room(self) -> None:
        if self._taken >= self._places:
            raise OverloadedError(
                f"The server is full, with {self._places} requests running or waiting. "
                "Try again shortly, or raise max_queue."
            )

    def run(self, work: Callable[[], object], done: Callable[[object], None]) -> None:
        """Runs `work`, which must not raise, in a free place. Raises OverloadedError when there is none."""

        def in_place() -> None:
            outcome = work()
            with self._lock:  # before `done`, or a client's next request could find its own place taken
                self._taken -= 1
            done(outcome)

        with self._lock:
            self.check_room()
            self._taken += 1
        self._threads.submit(in_place)

    def abort(self) -> None:
        """Ends the requests that are still under way with a 503."""
        for abort in list(self.aborters):
            abort()

    def close(self) -> None:
        if self._model:
            self._threads.shutdown(wait=False)
            self._model.close()
