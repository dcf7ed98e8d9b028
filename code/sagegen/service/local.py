"""The service with its engine in this process: validate a body, submit its tasks, shape the result."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from sagegen.engine.engine import Engine
from sagegen.engine.sequence import Request
from sagegen.errors import LoadError, NotFoundError, NotReadyError, RequestError, SagegenError
from sagegen.models.loader import load_model
from sagegen.parameters import Parameters
from sagegen.protocol.fields import Fields, check_ids, check_text
from sagegen.protocol.limits import MAX_BODY_BYTES, MAX_WORK, check_count
from sagegen.protocol.parsed import ADAPTER_HEADER, ParsedBody, review, streamed_tokens
from sagegen.protocol.records import STREAMING_RECORD, Records, line_for
from sagegen.protocol.shapes import parse
from sagegen.service.adapters import ServedAdapters, no_such_adapter
from sagegen.service.admission import Admission
from sagegen.service.base import Service
from sagegen.service.call import Call, Usage, current_call
from sagegen.service.job import Job
from sagegen.service.profiles import Profiles
from sagegen.service.results import accounted, all_or_nothing, results_of
from sagegen.service.stream import Stream
from sagegen.service.validation import Validator, encode_task, width_of
from sagegen.settings.task import pipeline_of
from sagegen.sources import Source
from sagegen.text.vocabulary import Vocabulary
from sagegen.types import EngineStats, Failure, Task

logger = logging.getLogger(__name__)


class LocalService(Service):
    def __init__(self, source: Source, gpu_id: int | None = None) -> None:
        self.settings = settings = source.settings
        self._vocabulary = vocabulary = Vocabulary.load(source.tokenizer, settings.trust_remote_code)
        model = load_model(source, len(vocabulary), gpu_id)
        self._validator = Validator(model, vocabulary, source)
        self._engine = Engine(model.runner, vocabulary, model.settings)
        self._batch_size = model.settings.max_batch_size
        self._admission = Admission(self._batch_size, settings.max_queue)
        self._jobs: set[Job] = set()
        try:
            profiles = Profiles(source, vocabulary, model.defaults)
            publish = partial(setattr, self, "info")
            self._adapters = ServedAdapters(model, profiles, self._engine.between_steps, publish)
            self._warm_up(source.name)
        except BaseException:
            self.close()
            raise
        self.info = model.info
        logger.info("%s", self.info)

    def answer(self, body: Any) -> Any:
        call = current_call()
        if call.adapter is not None:
            if call.adapter not in self.info.adapters:
                raise NotFoundError(f"{ADAPTER_HEADER}: {no_such_adapter(call.adapter, self.info.adapters)}")
            call.usage.adapters.setdefault(call.adapter, 0)
        if isinstance(body, list):
            lines = self._answer_records(body, call)
            return Records(lines) if isinstance(body, Records) else lines
        parsed = parse(body, self.settings, self.info, call.adapter, call.endpoint)
        review([parsed])
        job = self.submit(parsed.tasks, call, stream=parsed.stream)
        events = all_or_nothing(accounted(job, call, self.settings), job)
        if not parsed.stream:
            if isinstance(result := results_of([parsed], events)[0], SagegenError):
                raise result
            return result
        return Stream(parsed.events(streamed_tokens(events, job.sequences), sum(job.sequences)), job)

    def _answer_records(self, records: list[Any], call: Call) -> list[dict[str, Any]]:
        """All records go in as one job, so they take one place in the queue."""
        if not records and not isinstance(records, Records):
            raise RequestError("The list holds no records. Send at least one object with a prompt.")
        check_count(len(records), "records")
        bodies: list[ParsedBody | SagegenError] = []
        tasks: list[Task] = []
        for record in records:
            call.check(self.settings)
            try:
                parsed = parse(record, self.settings, self.info, call.adapter, call.endpoint)
                if parsed.stream:
                    raise RequestError(STREAMING_RECORD)
            except RequestError as error:
                error.__context__ = None  # thousands of errors would each keep their frames alive
                bodies.append(error.with_traceback(None))
                continue
            bodies.append(parsed)
            tasks += parsed.tasks
            check_count(len(tasks), "prompts")
        review([body for body in bodies if isinstance(body, ParsedBody)])
        events = accounted(self.submit(tasks, call, keep_going=True), call, self.settings) if tasks else ()
        results = results_of(bodies, events)
        failures = [result for result in results if isinstance(result, SagegenError)]
        call.usage.failed_records += len(failures)
        # When the fault is the server's and nothing was answered, the status says so and the client retries.
        if len(failures) == len(results) and (fault := next((e for e in failures if e.status >= 429), None)):
            raise fault
        return list(map(line_for, records, results))

    def submit(
        self,
        tasks: Sequence[Task],
        call: Call | None = None,
        *,
        stream: bool = False,
        keep_going: bool = False,
    ) -> Job:
        """Starts the tasks as one job, which ends with `call`: when that is cancelled, or its time is up.

        A bad task raises RequestError before any starts, or with `keep_going` becomes a Failure.
        """
        now, timeout = time.monotonic(), call.seconds_left(self.settings, stream=stream) if call else None
        if problem := self.problem():
            raise NotReadyError(problem)
        names = list(map(self._validator.adapter_of, tasks))
        with ExitStack() as stack:
            adapters, release = self._adapters.hold(names)
            stack.callback(release)
            merged = self._validator.parameters(tasks, adapters)
            if (work := sum(map(width_of, merged))) > MAX_WORK:
                raise RequestError(
                    f"The request asks for {work:,} sequences (prompts x sequences or beams), and the limit "
                    f"is {MAX_WORK:,}. Split it."
                )
            if not (call and call.admitted):
                self._admission.acquire()
                stack.callback(self._admission.release)
            held = stack.pop_all()
        if call:  # only names that are served, since they go into the log and the metrics
            call.usage.add(Usage(adapters={name: 0 for name in names if name and name in adapters}))
        job = Job([one.num_return_sequences or 1 for one in merged], names, self._engine.submit, held)
        self._jobs.add(job)
        held.callback(self._jobs.remove, job)
        check = partial(call.check, self.settings, stream=stream) if call else lambda: None

        def requests() -> Iterator[Request | Failure]:
            for one in self._validator.requests(tasks, merged, adapters, job.receive, check):
                if isinstance(one, Request):
                    one.stream, one.submitted = stream, now
                    one.deadline = one.deadline if timeout is None else now + timeout
                elif isinstance(one.error, RequestError) and not keep_going:
                    raise one.error
                yield one

        try:
            job.start(requests() if keep_going else list(requests()), self._batch_size)
        except BaseException:
            job.cancel()
            raise
        if call:
            call.on_cancel(job.cancel)
            for task in tasks if self.settings.log_text else ():
                logger.info("Request %s asks %r", call.id, task.prompt)
        return job

    def tokenize(self, body: Any) -> dict[str, Any]:
        """This and the next two answer the server's routes of the same names."""
        fields = Fields(body)
        if "messages" in fields.left:
            [task] = parse(body, self.settings, self.info).tasks
            profile = self._adapters.profile(self._validator.adapter_of(task))
            tokens = encode_task(task, profile.prompts, MAX_BODY_BYTES, "refuse", 0).tokens
        else:
            [tokens] = self._vocabulary.encode(
                [check_text(fields.take("prompt"), "prompt", may_be_empty=True)]
            )
            if fields.flag("add_special_tokens") is not False:
                before, after = self._vocabulary.surround(tokens)
                tokens = before + tokens + after
            fields.refuse_rest()
        return {"tokens": tokens, "count": len(tokens), "max_model_len": self.info.max_total_tokens}

    def detokenize(self, body: Any) -> dict[str, Any]:
        fields, size = Fields(body), len(self._vocabulary)
        tokens = check_ids(fields.take("tokens"), "tokens")
        fields.refuse_rest()
        if (highest := max(tokens, default=0)) >= size:
            raise RequestError(f"tokens: {highest} is outside the vocabulary of {size:,} tokens.")
        return {"prompt": self._vocabulary.decode(tokens)}

    def tokenizer_info(self) -> dict[str, Any]:
        tokenizer = self._adapters.profile(None).vocabulary.tokenizer
        names = ("bos_token", "eos_token", "pad_token", "unk_token", "chat_template")
        return {name: getattr(tokenizer, name) for name in names}

    def add_adapter(self, name: str, folder: str | Path) -> None:
        self._adapters.add(name, Path(folder))

    def remove_adapter(self, name: str) -> None:
        self._adapters.remove(name)

    def problem(self) -> str | None:
        return self._engine.problem()

    def stats(self) -> EngineStats:
        stats = self._engine.stats()
        return replace(stats, waiting=stats.waiting + sum(job.unsent for job in self._jobs.copy()))

    def close(self) -> None:
        self._engine.close()

    def _warm_up(self, name: str) -> None:
        """A real generation with the settings' parameters: it compiles the kernels and proves the model."""
        first = 0 if pipeline_of(self.settings.task) == "translation" else None  # in place of a tgt_lang
        parameters = Parameters(max_new_tokens=2, truncation=True, forced_bos_token_id=first)
        # Any word will do, but one that the tokenizer loses would be refused.
        spellings = map(self._vocabulary.spell, range(len(self._vocabulary)))
        word = next((text.strip() for text in spellings if text.strip().isalnum()), "Hello")
        try:
            for event in self.submit([Task(word, parameters)]):
                if isinstance(event, Failure):
                    raise event.error
        except Exception as error:
            raise LoadError(f"{name} loaded, but cannot generate: {error}") from error
