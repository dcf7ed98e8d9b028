"""Reads what a container answered, through SageMaker or from a URL: a stream's events, and errors."""

import json
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from sagegen.errors import GenerationError, NotReadyError, OverloadedError, RequestError, SagegenError, quote
from sagegen.protocol.sse import read_event_data
from sagegen_deploy.aws.client import Json

_TIMED_OUT = 0  # the status that SageMaker reports for a container that gave no answer in time


class _Failure(NamedTuple):
    """What a container's error body says."""

    message: str
    error_type: object = None
    status: int | None = None


def read_events(parts: Iterable[bytes], sender: str) -> Iterator[Json]:
    """Yields a stream's events as JSON objects, and raises one that reports an error.

    A part may end anywhere. `sender` is named in the error for a response that is no stream.
    """
    for data in read_event_data(parts, sender):
        yield decode_event(data)


def decode_event(data: str) -> Json:
    """Returns one event's data as a JSON object. Raises the error that it reports, if it is one."""
    try:
        event = json.loads(data)
    except (ValueError, RecursionError):
        event = None
    if not isinstance(event, dict):
        raise GenerationError(f"The stream has an event that is not a JSON object: {quote(data)}.")
    if "error" in event:
        raise answer_error(None, data)
    return event


def answer_error(status: int | None, text: str) -> SagegenError:
    """Returns the error that a container raised. `text` may have SageMaker's words around its JSON."""
    failure = _read_failure(text)
    if not status and failure.status is not None:
        status = failure.status
    if status == OverloadedError.status or failure.error_type == OverloadedError.error_type:
        return OverloadedError(failure.message)
    if status in (_TIMED_OUT, NotReadyError.status) or failure.error_type == NotReadyError.error_type:
        return NotReadyError(failure.message)
    if failure.error_type == RequestError.error_type:
        return RequestError(failure.message)
    # A 4xx with no type is a toolkit's own, and says nothing of the request.
    if failure.error_type is not None and status is not None and 400 <= status < 500:
        return RequestError(failure.message)
    return GenerationError(failure.message)


def _read_failure(text: str) -> _Failure:
    """Returns what the first JSON object in `text` says of an error. Without one, `text` is the message."""
    try:
        body, _ = json.JSONDecoder().raw_decode(text, text.index("{"))
        # A toolkit's model server has "message", as for a model that did not load.
        error = body["error"] if "error" in body else body["message"]
        if not isinstance(error, dict):
            return _Failure(str(error), body.get("error_type"))
        code = error.get("code")  # OpenAI's error object, in which vLLM gives the status as the code
        status = code if isinstance(code, int) else None
        return _Failure(str(error["message"]), error.get("type"), status)
    except (ValueError, KeyError):
        return _Failure(text.strip())
