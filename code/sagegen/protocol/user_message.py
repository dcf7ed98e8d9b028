"""Turns a plain prompt into a chat of one message, so that it goes through the model's chat template."""

import re
from collections.abc import Mapping
from typing import Any

from sagegen.parameters import ALIASES, normalize_key

_TURN_MARKER = re.compile(r"<[|｜][^<>\s]+[|｜]>|\[/?INST\]|<(start|end)_of_turn>")


def as_chat(record: Any) -> Any:
    """Returns the record with its text `inputs` as a user's message. Any other record stays as it is."""
    if isinstance(record, str):
        record = {"inputs": record}
    prompt = _prompt_of(record)
    if prompt is None or not isinstance(record.get("parameters", {}), Mapping):
        return record
    parameters = dict(record.get("parameters", {}))
    parameters.pop("split_special_tokens", None)  # a message is text already
    if "return_full_text" not in _parameters_of(record):
        parameters["return_full_text"] = False
    return {**record, "inputs": [{"role": "user", "content": prompt}], "parameters": parameters}


def as_chat_if_plain(record: Any) -> Any:
    """Like `as_chat`, but spares a prompt that is written in a chat's format or asks to be continued."""
    if isinstance(record, str):
        record = {"inputs": record}
    prompt = _prompt_of(record)
    if prompt is None:
        return record
    parameters = _parameters_of(record)
    if _TURN_MARKER.search(prompt) and not _is_true(parameters.get("split_special_tokens")):
        return record
    if _is_true(parameters.get("return_full_text")):
        return record
    return as_chat(record)


def _prompt_of(record: Any) -> str | None:
    if isinstance(record, Mapping) and isinstance(record.get("inputs"), str):
        return str(record["inputs"])
    return None


def _parameters_of(record: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the record's keys and those under `parameters`, each by its main name."""
    given = dict(record)
    if isinstance(record.get("parameters"), Mapping):
        given.update(record["parameters"])
    return {ALIASES.get(normalize_key(key), normalize_key(key)): value for key, value in given.items()}


def _is_true(value: object) -> bool:
    """A table's cell spells it as text."""
    return str(value).strip().lower() == "true"
