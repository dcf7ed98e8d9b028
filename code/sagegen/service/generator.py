"""A loaded model with its engine running: tasks in, events out."""

import logging
import threading
import time
from collections.abc import Sequence

from sagegen.engine.engine import Engine
from sagegen.errors import LoadError, NotReadyError, OverloadedError, RequestError
from sagegen.models.loader import load_model
from sagegen.parameters import Parameters
from sagegen.protocol.limits import MAX_WORK
from sagegen.service.job import Job
from sagegen.service.validation import Validator, width_of
from sagegen.sources import Source
from sagegen.text.vocabulary import Vocabulary
from sagegen.types import EngineStats, Failure, ModelInfo, Task

logger = logging.getLogger(__name__)

_WARM_UP = Task("Hello", Parameters(max_new_tokens=2, truncation=True))


class Generator:
    """Every method may be called from any thread."""

    def __init__(self, source: Source, *, gpu_id: int | None = None) -> None:
        self.settings = settings = source.settings
        vocabulary = Vocabulary.load(source.tokenizer, settings.trust_remote_code)
        model = load_model(source, len(vocabulary), gpu_id)
        self._validator = Validator(model, vocabulary, settings)
        self._engine = Engine(model.runner, vocabulary, settings)
        self._places = threading.BoundedSemaphore(settings.max_batch_size + settings.max_queue)
        self._warm_up(source.name)

        capacity = model.runner.capacity
        self.info = ModelInfo(
            name=source.name,
            architecture=model.architecture,
            seq2seq=model.defaults.decoder_start is not None,
            runner=model.runner.name,
            device=model.device,
            precision=model.precision,
            threads=model.threads,
            max_input_tokens=model.window.prompt,
            max_total_tokens=model.window.decoder,
            max_batch_size=settings.max_batch_size if capacity.batches else 1,
            cache_tokens=capacity.blocks * capacity.block_size,
            adapters=tuple(model.adapter_numbers),
            notes=tuple(model.runner.notes),
        )
        logger.info("%s", self.info)

    def submit(
        self,
        tasks: Sequence[Task],
        *,
        stream: bool = False,
        timeout: float | None = None,
        keep_going: bool = False,
    ) -> Job:
        """Starts the tasks as one job, which takes one place in the queue.

        A bad task raises RequestError before any starts, or with `keep_going` becomes a Failure. `timeout`
        counts from now, so the queue is part of it.
        """
        now = time.monotonic()
        if problem := self.problem():
            raise NotReadyError(problem)
        merged = [self._validator.parameters(task) for task in tasks]
        if (work := sum(map(width_of, merged))) > MAX_WORK:
            raise RequestError(
                f"The request asks for {work:,} sequences (prompts x sequences or beams), and the limit is "
                f"{MAX_WORK:,}. Split it."
            )
        if not self._places.acquire(blocking=False):
            raise OverloadedError(
                f"The queue is full (max_queue is {self.settings.max_queue}); retry shortly."
            )

        job = Job(
            [one.num_return_sequences or 1 for one in merged], self._engine.submit, self._places.release
        )
        requests = []
        try:
            for number, task in enumerate(tasks):
                try:
                    requests.append(self._validator.request(number, task, merged[number], job.receive))
                except RequestError as error:
                    if not keep_going:
                        raise
                    job.receive(Failure(number, error))
        except BaseException:
            job.cancel()
            raise
        for request in requests:
            request.stream, request.submitted = stream, now
            request.deadline = request.deadline if timeout is None else now + timeout
        job.start(requests, self.settings.max_batch_size)
        return job

    def stats(self) -> EngineStats:
        return self._engine.stats()

    def problem(self) -> str | None:
        """Why the engine cannot answer, when it is closed, dead or stuck."""
        return self._engine.problem()

    def close(self) -> None:
        self._engine.close()

    def _warm_up(self, name: str) -> None:
        """A real generation with the settings' parameters: it compiles the kernels and proves the model."""
        try:
            for event in self.submit([_WARM_UP]):
                if isinstance(event, Failure):
                    raise event.error
        except BaseException as error:
            self.close()
            if isinstance(error, Exception):
                raise LoadError(f"{name} loaded, but cannot generate: {error}") from error
            raise
