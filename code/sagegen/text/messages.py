"""Rewrites a chat's messages for a template that would refuse a part of them, or leave it out."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import groupby
from typing import Any

from sagegen.text.control_tokens import unmark
from sagegen.text.tool_calls import FORMATS, PLAIN
from sagegen.types import Message

_INSTRUCTIONS = """You can call these tools:
{}

To call one, reply in this form. Its result then comes in a <tool_response>.
{}"""
_to_json = json.JSONEncoder(ensure_ascii=False).encode


def with_names_in_text(messages: Sequence[Message], roles: Collection[str]) -> list[Message]:
    """Starts each named message in one of these roles with its name, as in "Ada: Hello".

    A name that all the assistant's or the system's messages share tells no speakers apart, and a model
    would copy it into its reply. So that one is not written.
    """
    names = defaultdict(set)
    for message in messages:
        names[message["role"]].add(message.get("name"))
    named = []
    for message in messages:
        role = message["role"]
        is_models_name = role in ("assistant", "system") and len(names[role] - {None}) == 1
        if "name" in message and role in roles and message["content"] and not is_models_name:
            message = {**message, "content": f"{message['name']}: {message['content']}"}
        named.append(message)
    return named


def with_results_in_order(messages: Sequence[Message]) -> list[Message]:
    """Sorts tools' results as their calls are sorted. Most templates write no ids, so order pairs them."""
    ordered: list[Message] = []
    for is_result, group in groupby(messages, lambda message: message["role"] == "tool"):
        run = list(group)
        if is_result and ordered:
            places = {call["id"]: place for place, call in enumerate(ordered[-1].get("tool_calls", ()))}
            if all(result.get("tool_call_id") in places for result in run):
                run.sort(key=lambda result: places[result["tool_call_id"]])
        ordered += run
    return ordered


def with_text_before_calls(messages: Sequence[Message]) -> list[Message]:
    """Gives the text beside an assistant's calls a message of its own."""
    split: list[Message] = []
    for message in messages:
        if "tool_calls" in message and message["content"].strip():
            split.append({"role": message["role"], "content": message["content"]})
            message = {**message, "content": ""}
        split.append(message)
    return split


def with_short_ids(message: Message) -> Message:
    """Returns the message with its calls' ids as nine letters and digits, as Mistral's templates want."""
    if "tool_calls" in message:
        calls = [call | {"id": _short_id(call["id"])} for call in message["tool_calls"]]
        return {**message, "tool_calls": calls}
    if message["role"] == "tool":
        return {**message, "tool_call_id": _short_id(message.get("tool_call_id", ""))}
    return message


def _short_id(marked: str) -> str:
    """Returns the id, without marks, if it has nine letters and digits. Any other is hashed to nine."""
    call_id = unmark(marked)
    if len(call_id) == 9 and call_id.isalnum():
        return call_id
    return hashlib.sha256(call_id.encode(errors="ignore")).hexdigest()[:9]


def as_plain_chat(messages: Sequence[Message], tools: Sequence[Mapping[str, Any]]) -> list[Message]:
    """Rewrites tools, calls and results as ordinary text, for a template that knows no tools."""
    chat: list[dict[str, Any]] = []
    for message in messages:
        plain = _as_plain_message(message)
        if chat and plain["role"] == chat[-1]["role"] == "user":  # many templates want roles to alternate
            chat[-1]["content"] += "\n" + plain["content"]
        else:
            chat.append(plain)
    if tools:
        listing = "\n".join(_to_json(tool["function"]) for tool in tools)
        instructions = _INSTRUCTIONS.format(listing, FORMATS[PLAIN].write("NAME", '{"KEY": "VALUE"}'))
        first = chat[0]
        if first["role"] == "system":
            first["content"] = f"{first['content']}\n\n{instructions}"
        else:
            first["content"] = f"{instructions}\n\n{first['content']}"
    return list(chat)


def _as_plain_message(message: Message) -> dict[str, Any]:
    """Returns the message with its calls written into its content. A tool's result becomes a user's."""
    if message["role"] == "tool":
        return {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
    texts = [message["content"]]
    for call in message.get("tool_calls", ()):
        function = call["function"]
        texts.append(FORMATS[PLAIN].write(function["name"], _to_json(function["arguments"])))
    plain = {key: value for key, value in message.items() if key != "tool_calls"}
    return plain | {"content": "\n".join(filter(None, texts))}
