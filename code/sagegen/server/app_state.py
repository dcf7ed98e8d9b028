"""What the routes share: the model once it is loaded, and the requests under way."""

import gc
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from sagegen.errors import NotReadyError
from sagegen.hooks.pipeline import HookedModel
from sagegen.launcher import start
from sagegen.server.cloudwatch import EmbeddedMetrics
from sagegen.server.metrics import Metrics
from sagegen.server.wakeups import Wakeups
from sagegen.service.admission import Admission
from sagegen.service.base import Service
from sagegen.service.call import Call
from sagegen.settings import Settings


class AppState:
    def __init__(self, name: str, settings: Settings) -> None:
        self.name, self.settings = name, settings
        self.stopping = False
        self.aborters: set[Callable[[], None]] = set()  # each ends one request with a 503
        self.wakeups = Wakeups()
        self.service: Service | None = None  # None while loading, and for a script with a model of its own
        self.admission = Admission(0, 0)
        self.metrics = Metrics(lambda: self.service, lambda: self.admission.in_flight)
        self._cloudwatch: EmbeddedMetrics | None = None
        self._model: HookedModel | None = None

    def begin(self, model: HookedModel) -> None:
        self.admission = Admission(model.concurrency, model.settings.max_queue)
        # Bodies that are still arriving hold no place, so that slow senders cannot shut others out.
        self.large_uploads = Admission(model.concurrency, model.settings.max_queue)
        # Hooks block, so they run in threads. With one for every place, no request waits for a thread.
        self.thread_pool = ThreadPoolExecutor(self.admission.limit, thread_name_prefix="sagegen-request")
        if model.service and (endpoint := os.environ.get(start.METRICS, "").strip()):
            self._cloudwatch = EmbeddedMetrics(endpoint, model.service.stats)
        gc.freeze()  # or each full collection walks all of torch and transformers, while /ping waits
        self.settings, self.service, self._model = model.settings, model.service, model

    def ready(self) -> HookedModel:
        """Raises NotReadyError with the reason."""
        if self._model is None:
            raise NotReadyError("The model is still loading. Try again shortly.")
        if self.stopping:
            raise NotReadyError("The server is stopping. Try again shortly.")
        if self.service and (problem := self.service.problem()):
            raise NotReadyError(problem)
        return self._model

    def record(self, call: Call, route: str, status: int) -> None:
        """A request has ended."""
        self.metrics.record(route, status, time.monotonic() - call.arrived, call.usage)
        if self._cloudwatch:
            self._cloudwatch.record(call.usage)
            if not self.admission.in_flight:  # a serverless container may be frozen now, and never woken
                self._cloudwatch.flush()

    def close(self) -> None:
        if self._cloudwatch:
            self._cloudwatch.close()
        if self._model:
            self.thread_pool.shutdown(wait=False)
            gc.unfreeze()
            self._model.close()
