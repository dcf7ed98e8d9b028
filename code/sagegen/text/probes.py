"""Learns how a chat template behaves by having it write made-up chats."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sagegen.errors import RequestError
from sagegen.text.control_tokens import ControlTokens
from sagegen.text.tool_calls import FORMATS
from sagegen.types import Ending, Message

Variables = Mapping[str, Any]  # for the chat template, with `tools` among them
Write = Callable[[Sequence[Message], Variables, Ending], str]  # raises RequestError
Outline = tuple[tuple[str, int, bool], ...]  # each message's role and number of calls, and if it has text

# Texts that no template holds, and that no filter changes.
_QUESTION = "73570001"
_ANSWER = "73570002"
_FOLLOW_UP = "73570003"
_DETAIL = "73570004"
_REMARK = "73570005"
_NUMBERED = re.compile(r"7358(\d{6})")

_ASKED: Message = {"role": "user", "content": _QUESTION}
_ANSWERED: Message = {"role": "assistant", "content": _ANSWER}
_CALL_ID = "a" * 9
_RESULT: Message = {"role": "tool", "content": _FOLLOW_UP, "tool_call_id": _CALL_ID}
_REASONING = dict.fromkeys(("reasoning_content", "reasoning", "thinking"), "Hm.")
_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
_TOOL = {"type": "function", "function": {"name": "probe", "description": _DETAIL, "parameters": _SCHEMA}}
_TOOLS: Variables = {"tools": [_TOOL]}


@dataclass(frozen=True)
class EndOfTurn:
    """What a template writes when an assistant's turn is over."""

    tokens: tuple[int, ...] = ()
    texts: tuple[str, ...] = ()  # where that is no token, as in "\nUser:"


def call_format(write: Write) -> str | None:
    """Returns the name of the format in which the template writes a tool call.

    None if the template drops tools, or has a format that is not in FORMATS.
    """
    text = _try_write(write, [_ASKED, _message_with_calls(1), _RESULT], _TOOLS, "reply")
    if _DETAIL not in text:
        return None
    for name, format in FORMATS.items():
        if re.search(format.sign, text):
            return name
    return None


def drops_text_beside_calls(write: Write) -> bool:
    """Returns whether the template leaves out the text of a message that also has tool calls."""
    text = _try_write(
        write, [_ASKED, {**_message_with_calls(1), "content": _REMARK}, _RESULT], _TOOLS, "reply"
    )
    return bool(text) and _REMARK not in text


def opens_reasoning(write: Write, marker: str) -> bool:
    """Returns whether the template itself begins the reasoning of a reply, with this marker."""
    return bool(marker) and _try_write(write, [_ASKED], {}, "reply").rstrip().endswith(marker)


def writes_name(write: Write, role: str) -> bool:
    """Returns whether the template writes the `name` of a message in this role."""
    named = {"role": role, "content": "Hi", "name": _DETAIL}
    chats: dict[str, list[Message]] = {"system": [named, _ASKED], "user": [named]}
    return _DETAIL in _try_write(write, chats.get(role, [_ASKED, named]), {}, "reply")


def first_left_out(write: Write, outline: Outline, has_tools: bool, ending: Ending) -> int | None:
    """Returns the index of the first message whose text the template drops, in a chat with this outline.

    None if it drops none, or refuses the chat.
    """
    chat = []
    for place, (role, num_calls, has_text) in enumerate(outline):
        content = f"7358{place:06}" if has_text else ""
        message = {"role": role, "content": content}
        if num_calls:
            chat.append({**_message_with_calls(num_calls), **message})
        elif role == "tool":
            chat.append({**_RESULT, **message})
        else:
            chat.append(message)
    variables = _TOOLS if has_tools else {}
    text = _try_write(write, chat, variables, ending)
    if not text:
        return None  # the real chat will show why the template refuses
    written = {int(place) for place in _NUMBERED.findall(text)}
    for place, (_, _, has_text) in enumerate(outline):
        if has_text and place not in written:
            return place
    return None


def end_of_turn(write: Write, controls: ControlTokens) -> EndOfTurn:
    """Finds what follows an answer or a call, both at the end of a chat and before another message."""
    inside = _tokens_inside_replies(write, controls)
    answered = _try_write(write, [_ASKED, _ANSWERED], {}, "closed")
    followed = _try_write(write, [_ASKED, _ANSWERED, {"role": "user", "content": _FOLLOW_UP}], {}, "reply")
    after_question = controls.find(_between(answered, _QUESTION, _ANSWER))
    after_answer = [_between(answered, _ANSWER), _between(followed, _ANSWER, _FOLLOW_UP)]

    ends: list[str] = []
    for text in after_answer:
        found = [token for token in controls.find(text) if token not in inside]
        # Cohere closes the answer, and then the turn. Only the second also follows a user's message.
        if len(found) > 1 and found[1] == next(iter(after_question), None):
            del found[0]
        if found and set(ends).isdisjoint(found):
            ends.append(found[0])

    # With builtin_tools, Llama 3.1 ends a call with another token, which the model also writes without them.
    for variables in (_TOOLS, {**_TOOLS, "builtin_tools": []}):
        closing, opening = _tokens_after_calls(write, controls, variables, inside)
        if set(ends).isdisjoint(closing):
            ends += closing[-1:] or opening[:1]

    tokens = tuple(dict.fromkeys(controls.ids[token] for token in ends))
    return EndOfTurn(tokens, _plain_text_end(after_answer, controls))


def _tokens_after_calls(
    write: Write, controls: ControlTokens, variables: Variables, inside: set[str]
) -> tuple[list[str], list[str]]:
    """Returns the control tokens that follow a tool call: at a chat's end, and before the tool's result.

    Those that also occur `inside` replies are left out.
    """
    for num_calls in (2, 1):  # a second call shows which tokens only close a call
        chat = [_ASKED, _message_with_calls(num_calls)]
        after_call = _between(_try_write(write, chat, variables, "closed"), _ANSWER)
        if not after_call:
            continue
        before_result = _between(_try_write(write, [*chat, _RESULT], variables, "reply"), _ANSWER, _FOLLOW_UP)
        closing = [token for token in controls.find(after_call) if token not in inside]
        opening = [token for token in controls.find(before_result) if token not in inside]
        return closing, opening
    return [], []


def _tokens_inside_replies(write: Write, controls: ControlTokens) -> set[str]:
    """Returns the control tokens that come before the end of a reply with reasoning, or with two calls."""
    inside = set()
    for reply, variables in ((_ANSWERED, {}), (_message_with_calls(2), _TOOLS)):
        opened = _between(_try_write(write, [_ASKED], variables, "reply"), _QUESTION)
        whole = _between(_try_write(write, [_ASKED, {**reply, **_REASONING}], variables, "closed"), _QUESTION)
        shared = os.path.commonprefix([opened, whole])  # noqa: RUF071 (these are no paths)
        generated = whole.removeprefix(shared)
        inside.update(controls.find(generated.rpartition(_ANSWER)[0]))
    return inside


def _plain_text_end(after_answer: list[str], controls: ControlTokens) -> tuple[str, ...]:
    """Returns the first line that follows an answer, as a stop string, unless a control token comes first."""
    for text in after_answer:
        tokens = controls.find(text)
        if tokens:
            text = text.partition(tokens[0])[0]
        line = re.match(r"\s*.*\S", text)
        if line and any(map(str.isalpha, line[0])):  # a reply may well hold a rule, or a quotation mark
            return (line[0],)
        if tokens:
            break
    return ()


def _message_with_calls(num_calls: int) -> Message:
    """Returns a made-up assistant's message with that many tool calls, and no text."""
    function = {"name": "probe", "arguments": {"key": _ANSWER}}
    call = {"id": _CALL_ID, "type": "function", "function": function}
    return {"role": "assistant", "content": "", "tool_calls": [call] * num_calls}


def _between(text: str, start: str, end: str | None = None) -> str:
    """Returns what follows the last `start` in the text, up to any `end`, or "" if either is missing."""
    _, found, after = text.rpartition(start)
    if not found:
        return ""
    if end is None:
        return after
    return after.rpartition(end)[0]


def _try_write(write: Write, chat: Sequence[Message], variables: Variables, ending: Ending) -> str:
    """Returns the text that the template writes for this chat, or "" if it refuses the chat."""
    try:
        return write(chat, variables, ending)
    except RequestError:
        return ""
