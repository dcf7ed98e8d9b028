"""Reads what an answer of any shape says of itself: that it was cut short, and its warnings."""

from collections.abc import Iterator
from typing import Any

TRUNCATED = "truncated"  # the error_type of a record whose answer was cut short

# Servers of the first release mark only a time-out, and give no reason.
_TIMED_OUT = (
    "The time ran out before the answer was complete. Ask for a shorter one, or raise request_timeout."
)


def is_truncated(result: Any) -> bool:
    """Returns whether a limit that the user did not ask for cut any text of a result or an event."""
    for part in _parts(result):
        if part.get("truncated") is True or part.get("finish_reason") == "timeout":
            return True
    return False


def tells_of_timeout(message: str) -> bool:
    """Returns whether a warning or an error is about a time-out. Through an endpoint only words say so."""
    return "time ran out" in message or "timed out" in message


def warnings_of(result: Any) -> list[str]:
    """Returns each warning once. A truncated result has at least one."""
    warnings: list[str] = []
    for part in _parts(result):
        if isinstance(part.get("warnings"), list):
            warnings.extend(map(str, part["warnings"]))
    if not warnings and is_truncated(result):
        return [_TIMED_OUT]
    return list(dict.fromkeys(warnings))


def mark_shortfalls(line: dict[str, Any]) -> dict[str, Any]:
    """Returns a record's line with its warnings at the top. A cut answer is an error, and keeps its text."""
    warnings = warnings_of(line)
    if "error" in line or not warnings:
        return line
    if not is_truncated(line):
        return line | {"warnings": warnings}
    rest = {key: value for key, value in line.items() if key != "warnings"}
    return rest | {"error": " ".join(warnings), "error_type": TRUNCATED}


def _parts(result: Any) -> Iterator[dict[str, Any]]:
    """Yields the result's own objects: its sequences or choices, and their details."""
    if isinstance(result, list):
        for item in result:
            yield from _parts(item)
    elif isinstance(result, dict):
        yield result
        for key in ("results", "answers", "choices", "details"):
            yield from _parts(result.get(key))
