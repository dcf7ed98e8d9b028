"""Checks `chat_template_kwargs` against the variables that a chat template reads."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any

import jinja2

from sagegen.errors import RequestError, quote, suggest

_REASONING_SWITCHES = {"enable_thinking", "thinking"}  # clients send these to any model, and often both


def refuse_reserved(variables: Mapping[str, Any], tokenizer: Any) -> None:
    """Raises RequestError for a name that transformers would take for an option of its own."""
    options = inspect.signature(tokenizer.apply_chat_template).parameters.keys()
    for name in variables.keys() - {"documents"}:
        if name in options or name in ("messages", "conversations", "self") or name.endswith("_token"):
            raise RequestError(f"chat_template_kwargs: {quote(name)} cannot be set there; leave it out.")


def refuse_unused(variables: Mapping[str, Any], source: str, opens_reasoning: bool) -> None:
    """Raises RequestError for a variable that the template's `source` does not read.

    An empty value passes. So does a switch for reasoning that asks for what the template does anyway.
    """
    names = variable_names(source)
    switches = _REASONING_SWITCHES & names
    is_reasoning: bool | None = opens_reasoning
    if switches:
        is_reasoning = variables.get(min(switches))
    for name, value in variables.items():
        if name in names or value in (None, "", [], {}):
            continue
        if name in _REASONING_SWITCHES and value == is_reasoning:
            continue
        raise RequestError(
            f"chat_template_kwargs: the template does not use {quote(name)}, so it would have no effect. "
            f"Leave it out.{suggest(name, names)}"
        )


@functools.lru_cache
def variable_names(source: str) -> frozenset[str]:
    """Returns the names in a template's code, without the words of its text."""
    try:
        return frozenset(value for _, kind, value in jinja2.Environment().lex(source) if kind == "name")
    except jinja2.TemplateSyntaxError as error:
        raise RequestError(f"The model's chat template cannot be read: {error}") from None
