"""Turns a plain prompt into a chat of one message, so that it goes through the model's chat template."""

import re
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from sagegen.parameters import ALIASES, FLAG, normalize_key

_PROMPT_KEYS = ("inputs", "ask", "prompt")
_ONLY_FOR_COMPLETIONS = ("echo", "logprobs", "suffix")  # as OpenAI's `prompt` takes them
_FORMATTED_START = re.compile(
    r"\s*+(?:<s>|<bos>|\[gMASK\]<sop>)?\s*+"
    r"(?:<[|｜][^<>\s]+[|｜]>|\[(?:INST|SYSTEM_PROMPT)\]|<start_of_turn>)"
)


def as_chat(record: Any) -> Any:
    """Returns the record with its text as a user's message. Any other record stays as it is."""
    if isinstance(record, str):
        record = {"inputs": record}
    key = prompt_key(record)
    if key is None or not isinstance(record.get("parameters", {}), Mapping):
        return record
    prompt = record[key]
    rest = {name: value for name, value in record.items() if name != key}
    if normalize_key(key) == "prompt":  # a request in OpenAI's form keeps that form's defaults
        return {"messages": _one_message_chat(prompt), **rest}

    parameters = dict(record.get("parameters", {}))
    parameters.pop("split_special_tokens", None)  # a message is text already
    if "return_full_text" not in _parameters_of(record):
        parameters["return_full_text"] = False
    if isinstance(prompt, str):
        return {"inputs": _one_message_chat(prompt), **rest, "parameters": parameters}
    return {"inputs": list(map(_one_message_chat, prompt)), **rest, "parameters": parameters}


def as_chat_if_plain(record: Any) -> Any:
    """Returns `as_chat` of a record, unless its prompt has a chat's format or asks to be continued."""
    if isinstance(record, str):
        record = {"inputs": record}
    key = prompt_key(record)
    if key is None or asks_for_full_text(record):
        return record
    parameters = _parameters_of(record)
    if normalize_key(key) == "prompt" and any(map(parameters.get, _ONLY_FOR_COMPLETIONS)):
        return record
    prompts = record[key]
    if isinstance(prompts, str):
        prompts = [prompts]
    if any(map(_FORMATTED_START.match, prompts)) and not _is_true(parameters.get("split_special_tokens")):
        return record
    return as_chat(record)


def asks_for_full_text(given: Mapping[str, Any]) -> bool:
    """Returns whether a record, or settings, turn `return_full_text` on."""
    return _is_true(_parameters_of(given).get("return_full_text"))


def with_full_text(record: Any) -> Any:
    """Returns the record with `return_full_text` on, unless it has a value of its own."""
    if isinstance(record, str):
        record = {"inputs": record}
    if prompt_key(record) is None or "return_full_text" in _parameters_of(record):
        return record
    return {**record, "return_full_text": True}


def prompt_key(record: Any) -> str | None:
    """Returns the key of a record's text, as it is spelled. None for a chat, and for a faulty record."""
    if not isinstance(record, Mapping):
        return None
    filled_keys = [str(key) for key, value in record.items() if value is not None]
    keys = [key for key in filled_keys if normalize_key(key) in (*_PROMPT_KEYS, "messages")]
    if len(keys) != 1 or normalize_key(keys[0]) == "messages":
        return None
    texts = record[keys[0]]
    if normalize_key(keys[0]) != "inputs" or not isinstance(texts, list):
        texts = [texts]
    if texts and all(isinstance(text, str) and text for text in texts):
        return keys[0]
    return None


def _one_message_chat(prompt: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": prompt}]


def _parameters_of(record: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the record's keys and those under `parameters`, each by its main name."""
    given = dict(record)
    if isinstance(record.get("parameters"), Mapping):
        given.update(record["parameters"])
    return {ALIASES.get(normalize_key(key), normalize_key(key)): value for key, value in given.items()}


def _is_true(value: object) -> bool:
    """Reads a flag as a parameter is read, so a cell may spell it `TRUE`, `yes` or `1`."""
    try:
        return FLAG.validate_python(value)
    except ValidationError:
        return False
