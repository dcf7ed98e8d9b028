"""Decides whether a file's prompts go through the model's chat template."""

import re
from collections.abc import Mapping
from enum import Enum
from typing import Any

from sagegen.hooks.user_code import UserCode
from sagegen.parameters import normalize_key
from sagegen.protocol.user_message import as_chat, as_chat_if_plain, asks_for_full_text, prompt_key
from sagegen.sources import Source
from sagegen.sources.chat_template import read_chat_template
from sagegen_deploy.bundle.scripts import Scripts
from sagegen_deploy.terminal import console

_READS_THE_BODY = re.compile(rb"\b(input_fn|predict_fn|transform_fn)\b|\bimport \*")
_ASK_KEYS = {"generated_text": "answer"}


class Sending(Enum):
    """How a record's prompt goes to the model: as it is, or as a user's message."""

    RAW = "raw"
    CHAT = "chat"
    CHAT_IF_PLAIN = "chat if plain"  # the default for a model with a chat template

    def body(self, record: Any) -> Any:
        """Returns the request that is sent for a record."""
        if self is Sending.CHAT:
            return as_chat(record)
        if self is Sending.CHAT_IF_PLAIN:
            return as_chat_if_plain(record)
        return record


def under_own_key(record: Any, answer: dict[str, Any]) -> dict[str, Any]:
    """Returns the answer with its text under the key that the record's shape promises.

    An `ask` goes as `inputs` when it is sent as a chat, so its `generated_text` becomes `answer` again.
    """
    if normalize_key(prompt_key(record)) != "ask":
        return answer
    return {_ASK_KEYS.get(key, key): value for key, value in answer.items()}


def asked_sending(chat: bool | None, overrides: Mapping[str, Any]) -> Sending | None:
    """Returns what `--chat`, `--raw` or `--set` decide. None leaves it to the model."""
    if chat:
        return Sending.CHAT
    if chat is False:
        return Sending.RAW
    if asks_for_full_text(overrides):
        console.print("With return_full_text, prompts are continued. --chat sends chats.", style="dim")
        return Sending.RAW
    return None


def default_sending(takes_chats: bool) -> Sending:
    """Returns how prompts are sent when no flag decides, and tells the user if that is as chats."""
    if not takes_chats:
        return Sending.RAW
    console.print("Using the model's chat template. --raw sends prompts as they are.", style="dim")
    return Sending.CHAT_IF_PLAIN


def takes_chats(source: Source, code: UserCode) -> bool:
    """Returns whether the model has a chat template, and no script of the user's is written for text."""
    if source.settings.prompt_template:  # it takes the template's place, for text too
        return False
    folders = [source.tokenizer, source.adapter, *source.adapters.values()]
    if not any(map(read_chat_template, filter(None, folders))):
        return False
    if code.script is None:
        return True
    if code.handler or Scripts.of(code).own_model or _READS_THE_BODY.search(code.script.read_bytes()):
        console.print(f"{code.script.name} gets each prompt as text. --chat sends it chats.", style="dim")
        return False
    return True
