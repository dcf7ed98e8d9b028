"""A chat's messages: typed dicts, which pydantic validates into the plain dicts that chat templates take."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, NotRequired

from pydantic import AfterValidator, AliasChoices, BeforeValidator, Discriminator, Field, Tag, ValidationInfo
from typing_extensions import TypedDict  # pydantic cannot read typing's before Python 3.12

from sagegen.errors import quote
from sagegen.protocol.bodies.fields import (
    FieldError,
    Text,
    check_json_size,
    check_text,
    must_be,
    sent_as,
    wrong_value,
)
from sagegen.protocol.bodies.tools import ToolCalls
from sagegen.protocol.limits import MAX_MESSAGES, MAX_NAME_LENGTH

_COMMON_KEYS = ("role", "content", "name")
_KEYS_BY_ROLE = {"assistant": ("tool_calls", "reasoning_content", "reasoning"), "tool": ("tool_call_id",)}


class TextPart(TypedDict):
    type: Literal["text"]
    text: Text


def _check_part_type(part: object) -> object:
    if not isinstance(part, Mapping) or part.get("type") != "text":
        raise FieldError(f"only parts of type 'text' are supported; got {quote(part)}")
    return part


def _kind_of_content(given: object) -> str:
    """Returns the tag of parts for a list, and that of a text for anything else."""
    return "<parts>" if isinstance(given, list) else "<text>"


def _join_parts(content: str | list[TextPart]) -> str:
    """Returns a message's content as one text, with a line for each part."""
    if isinstance(content, str):
        return content
    return "\n".join(part["text"] for part in content)


_Part = Annotated[TextPart, BeforeValidator(_check_part_type), must_be("an object with type and text")]
_TextOrParts = Annotated[
    Annotated[Text, Tag("<text>")] | Annotated[list[_Part], Field(fail_fast=True), Tag("<parts>")],
    Discriminator(_kind_of_content),
]


def _check_name(given: object) -> str:
    """Returns the name of a message's author, if it is one short line."""
    name = check_text(given)
    if len(name) > MAX_NAME_LENGTH or name.splitlines() != [name]:
        raise wrong_value(f"one line of at most {MAX_NAME_LENGTH} characters", name)
    return name


class ChatMessage(TypedDict):
    role: Annotated[Text, Field(description="system, user, assistant, tool, or one that the template names.")]
    content: Annotated[str, sent_as(_TextOrParts), AfterValidator(_join_parts)]
    tool_calls: NotRequired[Annotated[ToolCalls, Field(description="Only from the assistant.")]]
    tool_call_id: NotRequired[Annotated[Text, Field(description="Only from a tool: the call it answers.")]]
    reasoning_content: NotRequired[
        Annotated[Text, Field(validation_alias=AliasChoices("reasoning_content", "reasoning"))]
    ]
    name: NotRequired[Annotated[str, BeforeValidator(_check_name), Field(description="Its author.")]]


def _has_role_and_content(message: Mapping[str, Any]) -> bool:
    return bool(message.get("role")) and ("content" in message or "tool_calls" in message)


def _tidy_message(given: object) -> dict[str, Any]:
    """Returns a message without its empty keys, and its role in one spelling. Refuses another role's key."""
    if not isinstance(given, Mapping) or not _has_role_and_content(given):
        raise wrong_value("an object with role and content", given)
    if not isinstance(given["role"], str):
        return {"role": given["role"]}  # which its field refuses
    role = given["role"].strip().lower()
    # Clients send a reply back as they got it, with its empty `refusal` and the like.
    message = {key: value for key, value in given.items() if value}
    for key in message:
        if key not in _COMMON_KEYS and key not in _KEYS_BY_ROLE.get(role, ()):
            raise FieldError(f"{quote(key)} is not supported in a message from {quote(role)}")
    message["role"] = "system" if role == "developer" else role
    message["content"] = given.get("content")
    if role == "assistant" and message["content"] is None:
        message["content"] = ""
    return message


def _check_message_count(given: object) -> object:
    """Refuses too long a chat before any of its messages is read."""
    if isinstance(given, list | tuple) and len(given) > MAX_MESSAGES:
        raise FieldError(f"has {len(given):,} messages, over the limit of {MAX_MESSAGES:,}")
    return given


def _check_calls_and_reasoning(chat: list[ChatMessage], info: ValidationInfo) -> list[ChatMessage]:
    """Refuses a chat with too much of what no truncation shortens."""
    uncut = [value for message in chat for key, value in message.items() if key not in _COMMON_KEYS]
    if uncut:
        check_json_size(uncut, f"the calls and reasoning in {info.field_name}")
    return chat


Chat = Annotated[
    list[Annotated[ChatMessage, BeforeValidator(_tidy_message)]],
    Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True),
    BeforeValidator(_check_message_count),
    must_be("a list of objects with role and content"),
    AfterValidator(_check_calls_and_reasoning),
]
