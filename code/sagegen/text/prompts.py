"""From a prompt or a chat to the tokens that the model sees, within a limit."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from sagegen.errors import RequestError
from sagegen.parameters import encodable
from sagegen.settings import Settings
from sagegen.text.templates import Template, escape
from sagegen.text.truncation import Chat, clip, no_room, shorten
from sagegen.text.vocabulary import Vocabulary
from sagegen.types import Ending, TokenIds

Overflow = Literal["refuse", "keep_start", "keep_end"]
_CHARACTERS_A_TOKEN = (8, 32, 128)  # ever more generous guesses at how much text reaches the limit
_CUT_MARGIN = 64  # tokens next to a cut in the text may differ from those of the whole text


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    warnings: tuple[str, ...]
    text: str = ""  # that the tokens stand for
    is_templated_chat: bool = False


@dataclass(frozen=True)
class _Reading:
    tokens: list[int]
    text: str
    share: float  # of the messages' characters; below 1 only when the tokens are past the limit


class Prompts:
    def __init__(self, vocabulary: Vocabulary, settings: Settings, prefix: str = "") -> None:
        """A task's `prefix` goes before each prompt, unless `prompt_template` takes its place."""
        self._vocabulary, self._settings, self._prefix = vocabulary, settings, prefix
        self._prefix_tokens = len(vocabulary.encode([prefix.rstrip()])[0])  # its last blank joins a word
        if prefix and not settings.prompt_template:  # for chats
            settings = settings.model_copy(update={"prompt_template": prefix + "{prompt}"})
        self.template = Template(vocabulary, settings)
        end = vocabulary.tokenizer.eos_token_id
        self.end_of_turn: tuple[int, ...] = () if end is None else (end,)

    def encode(
        self,
        prompt: str | Chat | TokenIds,
        limit: int,
        overflow: Overflow,
        cut_to: int | None = None,
        ending: Ending = "reply",
        check: Callable[[], None] = lambda: None,
        variables: Mapping[str, Any] = {},
        as_text: bool = False,
    ) -> Prompt:
        """Raises RequestError. A prompt past `limit` is cut to it, or further, to `cut_to`.

        A cut takes from the user's text: a template and special tokens survive it. Finding the cut
        may take many readings, and `check` may raise before each.
        With `as_text`, no prompt spells a control token.
        """
        if isinstance(prompt, TokenIds):
            return self._from_ids(prompt, limit, overflow, cut_to or limit)
        chat = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        self.template.check_roles(chat, variables)
        raw, keep_end = isinstance(prompt, str) and not self._settings.prompt_template, overflow == "keep_end"
        in_template = functools.partial(self.template.encode, ending=ending, variables=variables)
        encode = functools.partial(self._encode_raw, as_text=as_text) if raw else in_template
        readings: dict[tuple[tuple[str, ...], ...], _Reading] = {}  # a search comes by some chats twice

        def read(messages: Chat) -> _Reading:
            key = tuple(tuple(map(str, message.values())) for message in messages)
            if key not in readings:
                check()
                readings[key] = _read(messages, encode, limit, keep_end)
            return readings[key]

        def estimate(messages: Chat) -> int:
            reading = read(messages)
            return int(len(reading.tokens) / reading.share)

        reading, warnings = read(chat), []
        tokens = reading.tokens
        if len(tokens) > limit:
            counted = f"{'' if reading.share == 1 else 'more than '}{len(tokens):,}"
            if overflow == "refuse":
                raise _too_long(counted, limit)
            if raw:
                tokens = self._cut_raw(tokens, cut_to or limit, keep_end)
            else:
                reading = read(shorten(chat, ending, keep_end, cut_to or limit, estimate))
                tokens = reading.tokens
            warnings.append(f"The prompt had {counted} tokens and was cut to {len(tokens):,} ({overflow}).")
        if not tokens:
            raise RequestError("The prompt has no tokens; send some text.")
        is_chat = not raw and bool(self._vocabulary.tokenizer.chat_template)
        return Prompt(tokens, (*warnings, *self._unknown_tokens(tokens, reading.text)), reading.text, is_chat)

    def _from_ids(self, ids: TokenIds, limit: int, overflow: Overflow, cut_to: int) -> Prompt:
        if self._settings.prompt_template and not self._settings.allow_control_tokens:
            raise RequestError("prompt: token ids would pass by this server's prompt_template. Send text.")
        if len(ids) <= limit:
            return Prompt(list(ids), ())
        if overflow == "refuse":
            raise _too_long(f"{len(ids):,}", limit)
        kept = ids[-cut_to:] if overflow == "keep_end" else ids[:cut_to]
        return Prompt(
            list(kept), (f"The prompt had {len(ids):,} tokens and was cut to {cut_to:,} ({overflow}).",)
        )

    def _encode_raw(self, chat: Chat, as_text: bool) -> tuple[list[int], str]:
        text, controls = escape(self._prefix + chat[0]["content"], self._settings), self.template.controls
        own = controls.encode(controls.mark(text)) if as_text else self._vocabulary.encode([text])[0]
        before, after = self._vocabulary.surround(own)
        return before + own + after, text

    def _cut_raw(self, tokens: list[int], limit: int, keep_end: bool) -> list[int]:
        before, after = map(len, self._vocabulary.surround([]))
        before += self._prefix_tokens
        if limit <= before + after:
            raise no_room(limit)
        start = before if keep_end else limit - after
        return tokens[:start] + tokens[start + len(tokens) - limit :]

    def _unknown_tokens(self, tokens: list[int], text: str) -> list[str]:
        unknown = self._vocabulary.unknown
        count = (
            0 if unknown is None else tokens.count(unknown) - text.count(self._vocabulary.special[unknown])
        )
        if count <= 0:
            return []
        return [f"{count} of the prompt's tokens are unknown: the vocabulary lacks some of its characters."]


def _too_long(counted: str, limit: int) -> RequestError:
    return RequestError(
        f"The prompt has {counted} tokens, and the limit is {limit:,}. Shorten it, or send "
        "truncation: true to keep its start or truncate: N to keep its last N tokens. "
        "A chat loses its oldest turns first."
    )


def _read(
    chat: Chat, encode: Callable[[Chat], tuple[list[int], str]], limit: int, keep_end: bool
) -> _Reading:
    """Tokenizing megabytes takes seconds, so this reads only as much as it takes to pass the limit."""
    total = sum(len(message["content"]) for message in chat)
    for size in ((limit + _CUT_MARGIN) * characters for characters in _CHARACTERS_A_TOKEN):
        part, left = [], size
        for message in chat:  # none is emptied, which some templates refuse
            content = encodable(clip(message["content"], max(left, 1), keep_end), "prompt")
            part.append({**message, "content": content})
            left -= len(content)
        tokens, text = encode(part)
        if total <= size or len(tokens) > limit + _CUT_MARGIN:
            return _Reading(tokens, text, size / max(total, size))
    raise RequestError(
        f"The prompt has {total:,} characters, mostly blank or unknown to the model, and "
        f"the limit is {size:,}. Shorten it."
    )
