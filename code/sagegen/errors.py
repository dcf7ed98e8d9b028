"""Every error that sagegen raises on purpose, with the status that a host gives it."""

import difflib
import reprlib
from collections.abc import Iterable
from typing import ClassVar

from pydantic import ValidationError

CANNOT_READ = "The model cannot read"  # starts the refusal of text that its tokenizer loses


class SagegenError(Exception):
    """An error whose message is meant for the user: it names the cause and the remedy."""

    status: ClassVar[int] = 500
    error_type: ClassVar[str] = "generation"


class RequestError(SagegenError, ValueError):
    """The client's request is wrong."""

    status = 422
    error_type = "validation"


class UnreadableBodyError(RequestError):
    status = 400
    error_type = "unreadable_body"


class NotFoundError(RequestError):
    status = 404
    error_type = "not_found"


class NotAcceptableError(RequestError):
    status = 406
    error_type = "not_acceptable"


class ConflictError(RequestError):
    status = 409
    error_type = "conflict"


class TooLargeError(RequestError):
    status = 413
    error_type = "too_large"


class ContentTypeError(RequestError):
    status = 415
    error_type = "content_type"


class AdapterError(RequestError):
    """An adapter cannot be added, and nothing has changed. The statuses are those of AWS's own containers."""

    status = 424
    error_type = "adapter"


class AdapterMemoryError(AdapterError):
    status = 507
    error_type = "adapter_memory"


class OverloadedError(SagegenError):
    """The queue is full, or the request's time ran out in it."""

    status = 429
    error_type = "overloaded"


class GenerationError(SagegenError):
    """The model or the engine failed on a valid request."""


class NotReadyError(SagegenError):
    """The engine is still starting, or has stopped."""

    status = 503
    error_type = "not_ready"


class SettingsError(SagegenError, ValueError):
    """A setting is unknown or has a wrong value."""

    error_type = "settings"


class LoadError(SagegenError):
    """A model cannot be found, read or placed."""

    error_type = "load"


class WriteError(SagegenError):
    """A file cannot be written: the disk is full, or the place is closed to this user."""

    error_type = "write"


class AnswerWarning(UserWarning):
    """A limit that the caller did not set cut an answer, or the model did not see all of a prompt."""


_SHORT_REPR = reprlib.Repr()
_SHORT_REPR.maxstring = 60
_SHORT_REPR.maxother = 60
_SHORT_REPR.maxlevel = 2


def quote(value: object) -> str:
    """Returns a user's value as a message shows it: shortened, and with its control characters escaped."""
    return _SHORT_REPR.repr(value)


def suggest(name: str, known: Iterable[str]) -> str:
    """Returns " Did you mean ...?" with the known name nearest to `name`, or "" when none is near."""
    nearest = difflib.get_close_matches(name[:80].lower(), list(known), n=1)
    if not nearest:
        return ""
    return f" Did you mean {nearest[0]!r}?"


def explain(error: ValidationError) -> str:
    """Returns a message for pydantic's first three errors, each with its field, limit and value."""
    sentences = []
    for details in error.errors(include_url=False)[:3]:
        field = ".".join(str(part)[:60] for part in details["loc"])
        reason = details["msg"].removeprefix("Value error, ").replace("Input should", "must")
        if not field:
            sentences.append(f"{reason}.")
            continue
        sentence = f"{field}: {reason[:1].lower()}{reason[1:]}"
        if details["type"] != "missing":
            sentence += f"; got {quote(details['input'])}"
        sentences.append(f"{sentence}.")
    return " ".join(sentences)
