"""Many requests in one body or file, split into lines in bounded memory and each answered by one line."""

import io
import math
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

from sagegen.errors import SagegenError, TooLargeError, UnreadableBodyError
from sagegen.parameters import normalize_key
from sagegen.protocol.limits import in_batch_transform, max_body_bytes
from sagegen.protocol.shortfalls import mark_shortfalls

STREAMING_RECORD = "stream: a record is answered by one line; to stream, send it as a body of its own."
_PEEK = 1 << 16


class Records(list[Any]):
    """A list that came as lines, or that goes out as JSON Lines."""


def peek(chunks: Iterator[str]) -> tuple[str, Iterator[str]]:
    """Returns the start of a text, and all of its chunks again."""
    start = ""
    for chunk in chunks:
        start += chunk
        if len(start) >= _PEEK:
            break
    return start[: 2 * _PEEK], chain([start], chunks)


def split_lines(chunks: Iterator[str]) -> Iterator[str]:
    """Yields the lines without their ends."""
    for line in lines_with_ends(chunks):
        yield line.rstrip("\r\n")


def lines_with_ends(chunks: Iterator[str]) -> Iterator[str]:
    """Yields the lines, without the marks that joined files and old editors leave in them."""
    rest = ""
    number = 1
    limit = max_body_bytes()
    for chunk in chunks:
        rest += chunk
        if "\n" in chunk or "\r" in chunk:
            lines = io.StringIO(rest, newline="").readlines()
            rest = ""
            if not lines[-1].endswith(("\n", "\r")):
                rest = lines.pop()
            yield from (line.removeprefix("\ufeff") for line in lines)
            number += len(lines)
        if len(rest) > limit:
            raise TooLargeError(f"Line {number} is longer than the limit of {limit:,} characters.")
    last = rest.removeprefix("\ufeff").removesuffix("\x1a")
    if last:
        yield last


def error_body(error: SagegenError) -> dict[str, Any]:
    """Returns an error as the JSON object that a client gets."""
    return {"error": str(error), "error_type": error.error_type}


def unreadable(message: object) -> dict[str, Any]:
    """Returns what a reader puts in the place of a record that it cannot read."""
    return error_body(UnreadableBodyError(message))


def is_unreadable(record: Any) -> bool:
    """Returns whether a record is what `unreadable` put in the place of one."""
    return (
        isinstance(record, dict)
        and record.get("error_type") == UnreadableBodyError.error_type
        and record.keys() == {"error", "error_type"}
    )


def is_id(value: object) -> bool:
    """Returns whether a value can be a request's `id`: text, or a number that JSON can spell."""
    return isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value))


def line_for(record: Any, outcome: Any) -> dict[str, Any]:
    """Returns a record's result or error as one object, led by the record's `id`."""
    if isinstance(outcome, SagegenError):
        outcome = error_body(outcome)
    elif isinstance(outcome, list) and len(outcome) == 1:
        outcome = outcome[0]
    if not isinstance(outcome, dict):
        outcome = {"results": outcome}
    if in_batch_transform():
        outcome = mark_shortfalls(outcome)
    if isinstance(record, Mapping):
        for key, value in record.items():
            if normalize_key(key) == "id":
                return with_id(outcome, value)
    return dict(outcome)


def with_id(result: dict[str, Any], identifier: object) -> dict[str, Any]:
    """Returns the result led by `id`, or as it is if the identifier is no valid id."""
    if not is_id(identifier):
        return result
    return {"id": identifier} | {key: value for key, value in result.items() if key != "id"}
