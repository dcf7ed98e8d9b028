"""The service with its engine in this process."""

import logging
import weakref
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any

from sagegen.errors import GenerationError, OverloadedError, RequestError, SagegenError
from sagegen.protocol.limits import check_count
from sagegen.protocol.parsed import ParsedBody, streamed_tokens
from sagegen.protocol.records import STREAMING_RECORD, Records, line_for
from sagegen.protocol.shapes import parse
from sagegen.service.base import Service
from sagegen.service.call import Call, current_call
from sagegen.types import Completion, EngineStats, Event, Failure, Piece, Task

if TYPE_CHECKING:
    from sagegen.service.generator import Generator
    from sagegen.service.job import Job

logger = logging.getLogger(__name__)

Outcome = list[Completion] | SagegenError  # of one task


class LocalService(Service):
    def __init__(self, generator: "Generator") -> None:
        self._generator = generator
        self.settings, self.info = generator.settings, generator.info

    def answer(self, body: Any) -> Any:
        call = current_call()
        if isinstance(body, list):
            lines = self._answer_records(body, call)
            return Records(lines) if isinstance(body, Records) else lines
        request = parse(body, self.settings, self.info)
        job = self._submit(request.tasks, call, stream=request.stream)
        events = self._strict(job, call)
        if not request.stream:
            return _result(request, iter(_by_task(events, len(request.tasks))))
        stream = request.events(streamed_tokens(events, job.sequences), sum(job.sequences))
        weakref.finalize(stream, job.cancel)  # a stream that is dropped unread never reaches a `finally`
        return stream

    def _answer_records(self, records: list[Any], call: Call) -> list[dict[str, Any]]:
        """All records go in as one job, so they take one place in the queue."""
        if not records and not isinstance(records, Records):
            raise RequestError("The list holds no records. Send at least one object with a prompt.")
        check_count(len(records), "records")
        requests: list[ParsedBody | SagegenError] = []
        tasks: list[Task] = []
        for record in records:
            try:
                request = parse(record, self.settings, self.info)
                if request.stream:
                    raise RequestError(STREAMING_RECORD)
            except RequestError as error:
                requests.append(error)
                continue
            requests.append(request)
            tasks += request.tasks
            check_count(len(tasks), "prompts")
        events = self._watched(self._submit(tasks, call, keep_going=True), call) if tasks else ()
        outcomes = iter(_by_task(events, len(tasks)))
        results = [_result(item, outcomes) if isinstance(item, ParsedBody) else item for item in requests]
        failures = [result for result in results if isinstance(result, SagegenError)]
        call.usage.failed_records += len(failures)
        # When the fault is the server's and nothing was answered, the status says so and the client retries.
        if len(failures) == len(results) and (fault := next((e for e in failures if e.status >= 429), None)):
            raise fault
        return list(map(line_for, records, results))

    def _submit(
        self, tasks: Sequence[Task], call: Call, *, stream: bool = False, keep_going: bool = False
    ) -> "Job":
        timeout = call.seconds_left(self.settings, stream=stream)
        job = self._generator.submit(tasks, stream=stream, timeout=timeout, keep_going=keep_going)
        call.on_cancel(job.cancel)
        if self.settings.log_text:
            for task in tasks:
                logger.info("Request %s asks %r", call.id, task.prompt)
        return job

    def _watched(self, job: "Job", call: Call) -> Iterator[Event]:
        """The job's events, accounted to the call."""
        for event in job:
            if isinstance(event, Completion):
                call.usage.add(event)
                for warning in event.warnings if event.index == 0 else ():
                    logger.warning("Request %s: %s", call.id, warning)
                if self.settings.log_text:
                    logger.info("Request %s is answered %r", call.id, event.text)
            yield event
        if call.cancelled:
            raise GenerationError("The request was cancelled before its answer was complete.")

    def _strict(self, job: "Job", call: Call) -> Iterator[Piece | Completion]:
        """For a single body, which fails as a whole. But a time-out keeps the text that some prompts have."""
        late: list[Failure] = []
        try:
            for event in self._watched(job, call):
                if not isinstance(event, Failure):
                    yield event
                elif isinstance(event.error, OverloadedError) and len(late) + 1 < len(job.sequences):
                    late.append(event)
                else:
                    raise event.error
            for task in (failure.task for failure in late):
                yield from (
                    Completion(task, index, "", (), "timeout", 0) for index in range(job.sequences[task])
                )
        finally:
            job.cancel()

    def problem(self) -> str | None:
        return self._generator.problem()

    def stats(self) -> EngineStats:
        return self._generator.stats()

    def close(self) -> None:
        self._generator.close()


def _by_task(events: Iterable[Event], count: int) -> list[Outcome]:
    completions: list[list[Completion]] = [[] for _ in range(count)]
    errors: dict[int, SagegenError] = {}
    for event in events:
        if isinstance(event, Completion):
            completions[event.task].append(event)
        elif isinstance(event, Failure):
            errors[event.task] = event.error
    return [
        errors.get(task) or sorted(group, key=lambda end: end.index) for task, group in enumerate(completions)
    ]


def _result(request: ParsedBody, outcomes: Iterator[Outcome]) -> Any:
    """The result from the request's share of `outcomes`, or the first error among them."""
    groups = []
    for outcome in list(islice(outcomes, len(request.tasks))):
        if isinstance(outcome, SagegenError):
            return outcome
        groups.append(outcome)
    return request.result(groups)
