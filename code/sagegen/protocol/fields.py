"""The fields of one body: each shape takes its own, and what is left must be parameters."""

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from sagegen.errors import RequestError, quote, suggest
from sagegen.parameters import (
    ALIASES,
    FLAG,
    PARAMETER_NAMES,
    Parameters,
    encodable,
    normalize_key,
    normalize_keys,
)
from sagegen.protocol.limits import MAX_KEYS, MAX_MESSAGES, MAX_NAME_LENGTH
from sagegen.protocol.near_misses import near_miss
from sagegen.protocol.tools import check_size, read_history
from sagegen.types import Message, TokenIds

END_USER_KEYS = ("user", "safety_identifier", "cache_salt")

_TABLES = ("parameters", "generate_parameters")  # huggingface_hub puts the second inside the first
_PARAMETERS = frozenset((*Parameters.model_fields, *ALIASES))
_EFFECTIVE = _PARAMETERS | {"model", "cache_salt", "stream"}
_MESSAGE_KEYS = ("role", "content", "name")
_MORE_KEYS = {"assistant": ("tool_calls", "reasoning_content", "reasoning"), "tool": ("tool_call_id",)}


class Fields:
    """A body's keys and those of its tables of parameters as one set, without the nulls."""

    def __init__(self, body: Mapping[str, Any]) -> None:
        self.left = normalize_keys(check_object(body, "The body"))  # not yet taken
        self._asked = set(_TABLES)
        for table in _TABLES:
            nested = check_object(self.left.pop(table, {}), table)
            self.left = normalize_keys(self.left, nested)

    def take(self, key: str) -> Any:
        """The key's value or None, which from now on is the caller's to honour."""
        self._asked.add(key)
        return self.left.pop(key, None)

    def flag(self, key: str) -> bool | None:
        value = self.take(key)
        try:
            return None if value is None else FLAG.validate_python(value)
        except ValidationError:
            raise RequestError(f"{key}: must be true or false; got {quote(value)}.") from None

    def refuse_rest(self) -> None:
        """For a body with no parameters."""
        for key in self.left.keys() - {"model"}:
            raise RequestError(f"{quote(key)} is not a known key.{suggest(key, self._asked)}")

    def parameters(self, *, ignore_unknown: bool) -> Parameters:
        """Everything that was not taken, validated. Keys that are ignored stay in `left`."""
        known = {key: self.left.pop(key) for key in list(self.left) if key in PARAMETER_NAMES}
        if self.left and not ignore_unknown:
            self._refuse_first()
        if self.left:
            self.refuse_near_misses(_PARAMETERS)
        return Parameters.parse(known)

    def refuse_near_misses(self, others: frozenset[str] = frozenset()) -> None:
        """Refuses a key that is left, if it was meant as one that was asked for or as one of `others`."""
        known = others | self._asked
        for key, value in self.left.items():
            if meant := near_miss(key, known):
                raise RequestError(f"{quote(key)} is not a known key. Did you mean {meant!r}?")
            if isinstance(value, Mapping):
                refuse_parameters_in(key, check_object(value, key))

    def _refuse_first(self) -> None:
        key, value = next(iter(self.left.items()))
        self.left = {key: value}
        self.refuse_near_misses(_PARAMETERS)
        raise RequestError(
            f"{quote(key)} is not a known key.{suggest(key, _PARAMETERS | self._asked)} Leave it out, or "
            'serve with unknown_keys = "warn".'
        )


def refuse_parameters_in(field: str, ignored: Mapping[str, Any]) -> None:
    """Refuses an object that nothing reads, if one of its keys was meant to have an effect."""
    for key in map(normalize_key, ignored):
        if meant := near_miss(key, _EFFECTIVE):
            raise RequestError(
                f"{quote(field)} is not read, so its {meant} has no effect. Put it in parameters."
            )


def check_object(given: object, field: str) -> Mapping[str, Any]:
    if not isinstance(given, Mapping):
        raise RequestError(f"{field}: must be an object; got {quote(given)}.")
    if len(given) > MAX_KEYS:
        raise RequestError(f"{field} has {len(given):,} keys, over the limit of {MAX_KEYS}.")
    return given


def check_text(value: object, field: str, *, may_be_empty: bool = False) -> str:
    if not isinstance(value, str):
        raise RequestError(f"{field}: must be text; got {quote(value)}.")
    if not value and not may_be_empty:
        raise RequestError(f"{field}: must not be empty; send the prompt there.")
    return encodable(value, field)


def check_ids(value: object, field: str) -> TokenIds:
    if not isinstance(value, list | tuple) or not all(type(one) is int and 0 <= one < 2**31 for one in value):
        raise RequestError(f"{field}: must be a list of token ids; got {quote(value)}.")
    return TokenIds(value)


def check_chat(value: object, field: str) -> list[Message]:
    if not isinstance(value, list | tuple) or not value:
        raise RequestError(f"{field}: must be a list of objects with role and content; got {quote(value)}.")
    if len(value) > MAX_MESSAGES:
        raise RequestError(f"{field}: has {len(value):,} messages, over the limit of {MAX_MESSAGES:,}.")
    chat = [_message(message, f"{field}[{place}]") for place, message in enumerate(value)]
    uncut = [one[key] for one in chat for key in one.keys() - _MESSAGE_KEYS]
    check_size(uncut, f"the calls and reasoning in {field}")
    return chat


def _message(given: object, field: str) -> Message:
    if (
        not isinstance(given, Mapping)
        or not given.get("role")
        or not given.keys() & {"content", "tool_calls"}
    ):
        raise RequestError(f"{field}: must be an object with role and content; got {quote(given)}.")
    role = check_text(given["role"], f"{field}.role").strip().lower()
    for key, value in given.items():
        # Clients send a reply back as they got it, with its empty `refusal` and the like.
        if value and key not in (*_MESSAGE_KEYS, *_MORE_KEYS.get(role, ())):
            raise RequestError(f"{field}: {quote(key)} is not supported in a message from {quote(role)}.")
    content = "" if given.get("content") is None and role == "assistant" else given.get("content")
    message: dict[str, Any] = {
        "role": "system" if role == "developer" else role,
        "content": _content(content, f"{field}.content"),
    }
    if calls := given.get("tool_calls"):
        message["tool_calls"] = read_history(calls, f"{field}.tool_calls")
    for key in filter(given.get, ("tool_call_id", "reasoning", "reasoning_content")):
        message["reasoning_content" if key == "reasoning" else key] = check_text(given[key], f"{field}.{key}")
    if not given.get("name"):
        return message
    name = check_text(given["name"], f"{field}.name")
    if len(name) > MAX_NAME_LENGTH or name.splitlines() != [name]:
        raise RequestError(
            f"{field}.name: must be one line of at most {MAX_NAME_LENGTH} characters; got {quote(name)}."
        )
    return message | {"name": name}


def _content(given: Any, field: str) -> str:
    if not isinstance(given, list):
        return check_text(given, field, may_be_empty=True)
    for part in given:
        if not isinstance(part, Mapping) or part.get("type") != "text":
            raise RequestError(f"{field}: only parts of type 'text' are supported; got {quote(part)}.")
    return "\n".join(check_text(part.get("text"), f"{field}.text", may_be_empty=True) for part in given)
