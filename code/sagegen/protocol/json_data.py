"""Converts between a Python caller's data and what the hooks take and give."""

from typing import Any

from sagegen.errors import RequestError
from sagegen.protocol.json_text import dumps


def body_text(body: Any) -> str:
    """Returns a request's body as the JSON text that `input_fn` takes. Raises RequestError."""
    try:
        return dumps(body)
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"The request must be JSON data: {error}.") from None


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
