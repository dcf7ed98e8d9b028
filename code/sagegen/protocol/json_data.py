"""Passes a body or a result between Python programs as data, with the outcome that JSON text would have."""

import math
from typing import Any

from sagegen.errors import RequestError, TooLargeError, UnreadableBodyError, quote
from sagegen.protocol.json_text import dumps
from sagegen.protocol.limits import MAX_CONTAINERS, MAX_DEPTH, check_body_size


def body_text(body: Any) -> str:
    """Returns a request's body as JSON. Raises RequestError if it holds anything else."""
    try:
        return dumps(body)
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"The request must be JSON data: {error}.") from None


def copy_body(body: Any) -> Any:
    """Returns a copy of a body for the hooks, after the checks that `decode` makes on one that is text."""
    check_body_size(len(body_text(body).encode()))  # the limit counts the bytes of its JSON
    _check_values(body)
    return copy_as_json(body)


def copy_as_json(value: Any) -> Any:
    """Returns a copy of `value` in JSON's own types: tuples and arrays become lists, and keys text.

    Raises TypeError if JSON cannot hold it.
    """
    if hasattr(value, "tolist"):
        value = value.tolist()
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, dict):
        return {_key_text(key): copy_as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [copy_as_json(item) for item in value]
    raise TypeError(f"a {type(value).__name__} cannot be written as JSON")


def _key_text(key: object) -> str:
    """Returns a dict's key as JSON spells it."""
    if isinstance(key, str):
        return key
    if key is None or isinstance(key, int | float):
        return dumps(key)
    raise TypeError(f"keys must be str, int, float, bool or None, not {type(key).__name__}")


def _check_values(body: Any) -> None:
    """Refuses a body that is too deep, has too many objects and lists, or holds NaN or a key twice."""
    unchecked = [(body, 1)]  # each value with its depth
    num_containers = 0
    while unchecked:
        value, depth = unchecked.pop()
        if hasattr(value, "tolist"):
            value = value.tolist()
        if isinstance(value, float) and not math.isfinite(value):
            raise UnreadableBodyError(f"{dumps(value)} is not JSON; send a number or null.")
        if isinstance(value, dict):
            _check_keys(value)
            value = list(value.values())
        if isinstance(value, list | tuple):
            num_containers += 1
            _check_nesting(depth, num_containers)
            unchecked += [(item, depth + 1) for item in value]


def _check_keys(fields: dict[Any, Any]) -> None:
    """Refuses two keys that JSON spells alike, such as 1 and "1"."""
    for key in fields:
        if not isinstance(key, str) and _key_text(key) in fields:
            raise UnreadableBodyError(
                f"A JSON object has the key {quote(_key_text(key))} more than once; keep one."
            )


def _check_nesting(depth: int, num_containers: int) -> None:
    """Refuses a body whose objects and lists are past either of their limits."""
    if depth > MAX_DEPTH:
        raise UnreadableBodyError(f"The JSON is nested deeper than the limit of {MAX_DEPTH} levels.")
    if num_containers > MAX_CONTAINERS:
        raise TooLargeError(
            f"The JSON has more than the limit of {MAX_CONTAINERS:,} objects and lists. Split it."
        )
