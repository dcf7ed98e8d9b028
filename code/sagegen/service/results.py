"""From a job's events to results, on the caller's thread."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import count, islice
from typing import Any

from sagegen.errors import GenerationError, OverloadedError, SagegenError
from sagegen.protocol.limits import check_details
from sagegen.protocol.parsed import ParsedBody
from sagegen.service.call import CANCELLED, Call, Usage
from sagegen.service.job import Job
from sagegen.settings import Settings
from sagegen.types import Completion, Event, Failure, Piece

logger = logging.getLogger(__name__)


def accounted(job: Job, call: Call, settings: Settings) -> Iterator[Event | None]:
    """The job's events, each added to the call's usage and the log."""
    details = 0
    for event in job:
        if isinstance(event, Completion):
            details += event.num_logprobs  # only now is it known how long the answers are
            if call.hosted:
                check_details(details)
            prompt_tokens = event.prompt_tokens if event.index == 0 else 0
            seconds = event.queue_seconds, event.first_token_seconds
            tokens, adapter = len(event.tokens), job.adapters[event.task]
            adapters = {adapter: tokens} if adapter else {}
            call.usage.add(
                Usage(prompt_tokens, tokens, *seconds, {event.finish_reason: 1}, adapters=adapters)
            )
            if settings.log_text:
                for warning in event.warnings:  # they may quote the prompt
                    logger.warning("Request %s: %s", call.id, warning)
                logger.info("Request %s is answered %r", call.id, event.text)
        yield event
    if call.cancelled:
        raise GenerationError(CANCELLED)


def all_or_nothing(events: Iterable[Event | None], job: Job) -> Iterator[Piece | Completion | None]:
    """For a single body, which fails as a whole. But a time-out keeps the text that some prompts have."""
    late: list[int] = []
    try:
        for event in events:
            if not isinstance(event, Failure):
                yield event
            elif isinstance(event.error, OverloadedError) and len(late) + 1 < len(job.sequences):
                late.append(event.task)
            else:
                raise event.error
        for task in late:
            for index in range(job.sequences[task]):
                yield Completion(task, index, "", (), "timeout", 0)
    finally:
        job.cancel()


def results_of(bodies: Iterable[ParsedBody | SagegenError], events: Iterable[Event | None]) -> list[Any]:
    """Each body's result, or its first error. Their tasks are numbered in one run."""
    completions: defaultdict[int, list[Completion]] = defaultdict(list)
    errors: dict[int, SagegenError] = {}
    for event in events:
        if isinstance(event, Completion):
            completions[event.task].append(event)
        elif isinstance(event, Failure):
            errors[event.task] = event.error
    numbers = count()

    def result(body: ParsedBody) -> Any:
        tasks = list(islice(numbers, len(body.tasks)))
        error = next((errors[task] for task in tasks if task in errors), None)
        ends = [sorted(completions[task], key=lambda end: end.index) for task in tasks]
        try:
            return error or body.result(ends)
        except OverloadedError as late:
            return late

    return [result(body) if isinstance(body, ParsedBody) else body for body in bodies]
