"""A body's keys before validation: one spelling and one level for each, and what to say of an unknown one."""

from collections.abc import Mapping
from typing import Any, NoReturn

from sagegen.errors import RequestError, quote, suggest
from sagegen.parameters import ALIASES, Parameters, normalize_key, normalize_keys
from sagegen.protocol.limits import MAX_KEYS
from sagegen.protocol.near_misses import near_miss

# The objects that may hold parameters. huggingface_hub puts the second inside the first.
PARAMETER_TABLES = ("parameters", "generate_parameters")
SUPPORTED_PARAMETERS = frozenset((*Parameters.model_fields, *ALIASES))
_KEYS_WITH_EFFECT = SUPPORTED_PARAMETERS | {"model", "cache_salt", "stream"}


def flatten(data: object, field: str = "The body") -> dict[str, Any]:
    """Returns an object's keys beside those of its tables of parameters, in one spelling, without nulls."""
    values = normalize_keys(check_object(data, field))
    for table in PARAMETER_TABLES:
        if table in values:
            nested = check_object(values.pop(table), table)
            values = normalize_keys(values, nested)
    return values


def check_object(given: object, field: str) -> Mapping[str, Any]:
    """Returns the value, if it is an object within the limit on keys."""
    if not isinstance(given, Mapping):
        raise RequestError(f"{field}: must be an object; got {quote(given)}.")
    if len(given) > MAX_KEYS:
        raise RequestError(f"{field} has {len(given):,} keys, over the limit of {MAX_KEYS}.")
    return given


def refuse_unknown_key(key: str, value: object, known_keys: frozenset[str]) -> NoReturn:
    """Raises the error for an unknown key, with the nearest known one."""
    refuse_near_miss(key, value, known_keys)
    raise RequestError(
        f"{quote(key)} is not a known key.{suggest(key, known_keys)} Leave it out, or "
        'serve with unknown_keys = "warn".'
    )


def refuse_near_miss(key: str, value: object, known_keys: frozenset[str]) -> None:
    """Refuses an unknown key that was meant as a known one, or whose value holds a parameter."""
    intended = near_miss(key, known_keys)
    if intended:
        raise RequestError(f"{quote(key)} is not a known key. Did you mean {intended!r}?")
    if isinstance(value, Mapping):
        refuse_parameters_in(key, check_object(value, key))


def refuse_parameters_in(field: str, ignored: Mapping[str, Any]) -> None:
    """Refuses an object that nothing reads, if one of its keys was meant to have an effect."""
    for key in ignored:
        intended = near_miss(normalize_key(key), _KEYS_WITH_EFFECT)
        if intended:
            raise RequestError(
                f"{quote(field)} is not read, so its {intended} has no effect. Put it in parameters."
            )
