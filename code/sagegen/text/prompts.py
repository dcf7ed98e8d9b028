"""From a prompt or a chat to the tokens that the model sees, within a limit."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from sagegen.errors import RequestError
from sagegen.parameters import encodable
from sagegen.settings import Settings
from sagegen.text.control_tokens import mark
from sagegen.text.losses import Losses
from sagegen.text.templates import Template, escape
from sagegen.text.truncation import Chat, clip, counted, describe_cut, no_room, shorten
from sagegen.text.vocabulary import Vocabulary
from sagegen.types import Ending, TokenIds

Overflow = Literal["refuse", "keep_start", "keep_end"]
_CHARACTERS_A_TOKEN = (8, 32, 128)  # ever more generous guesses at how much text reaches the limit
_CUT_MARGIN = 64  # tokens next to a cut in the text may differ from those of the whole text


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    warnings: tuple[str, ...]  # what was lost; they may quote the user's text
    text: str = ""  # that the tokens stand for
    is_templated_chat: bool = False  # in the model's own chat format, so `Prompts.end_of_turn` ends the reply
    stops: tuple[str, ...] = ()  # the end of the turn, where that is plain text


@dataclass(frozen=True)
class _Reading:
    messages: Chat  # as far as they were read
    tokens: list[int]
    text: str
    share: float  # of the messages' characters; below 1 only when the tokens are past the limit


class Prompts:
    def __init__(self, vocabulary: Vocabulary, settings: Settings, prefix: str = "") -> None:
        """A task's `prefix` goes before each prompt, unless `prompt_template` takes its place."""
        self._vocabulary = vocabulary
        self._settings = settings
        self._prefix = prefix
        self._prefix_tokens = len(vocabulary.encode([prefix.rstrip()])[0])  # its last blank joins a word
        self._losses = Losses(vocabulary)
        self._by_prefix = functools.cache(functools.partial(Prompts, vocabulary, settings))
        if prefix and not settings.prompt_template:  # for chats
            settings = settings.model_copy(update={"prompt_template": prefix + "{prompt}"})
        self.template = Template(vocabulary, settings)
        # The tokens with which the model's chat template ends an assistant's turn.
        self.end_of_turn: tuple[int, ...] = self.template.end_of_turn.tokens

    def with_prefix(self, prefix: str) -> "Prompts":
        """The same with another of the model's prefixes, such as that of another language."""
        if prefix == self._prefix:
            return self
        return self._by_prefix(prefix)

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
        cut_to = cut_to or limit
        if isinstance(prompt, TokenIds):
            return self._from_ids(prompt, limit, overflow, cut_to)
        chat = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        keep_end = overflow == "keep_end"
        is_raw = isinstance(prompt, str) and not self._settings.prompt_template
        if is_raw:
            encode = functools.partial(self._encode_raw, as_text=as_text)
        else:
            self.template.check_messages(chat, variables, ending)
            encode = functools.partial(self.template.encode, ending=ending, variables=variables)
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

        reading = read(chat)
        tokens = reading.tokens
        warnings = []
        if len(tokens) > limit:
            more_than = "more than " if reading.share < 1 else ""
            length = f"{more_than}{len(tokens):,}"
            if overflow == "refuse":
                raise _too_long(length, limit)
            if is_raw:
                loss = _lost_tokens(len(tokens) - cut_to, keep_end, more_than)
                tokens = self._cut_raw(tokens, cut_to, keep_end)
            else:
                kept = shorten(chat, ending, keep_end, cut_to, estimate)
                loss = describe_cut(chat, kept, ending, keep_end)
                reading = read(kept)
                tokens = reading.tokens
            warnings.append(_cut_warning(length, len(tokens), loss))
        if self._losses.are_possible(reading.text, tokens):
            spells_controls = not as_text if is_raw else self._settings.allow_control_tokens
            warnings += self._losses.check(self._texts(reading.messages, variables, spells_controls))
        if not tokens:
            raise RequestError("The prompt has no tokens; send some text.")
        if is_raw:
            return Prompt(tokens, tuple(warnings), reading.text, self._has_turns(tokens))
        stops = self.template.stops(chat)
        return Prompt(tokens, tuple(warnings), reading.text, self.template.is_models_format, stops)

    def _from_ids(self, ids: TokenIds, limit: int, overflow: Overflow, cut_to: int) -> Prompt:
        if self._settings.prompt_template and not self._settings.allow_control_tokens:
            raise RequestError("prompt: token ids would pass by this server's prompt_template. Send text.")
        if len(ids) <= limit:
            return Prompt(list(ids), (), is_templated_chat=self._has_turns(ids))
        if overflow == "refuse":
            raise _too_long(f"{len(ids):,}", limit)
        keep_end = overflow == "keep_end"
        kept = ids[-cut_to:] if keep_end else ids[:cut_to]
        loss = _lost_tokens(len(ids) - cut_to, keep_end)
        warning = _cut_warning(f"{len(ids):,}", cut_to, loss)
        return Prompt(list(kept), (warning,), is_templated_chat=self._has_turns(kept))

    def _has_turns(self, tokens: Sequence[int]) -> bool:
        """Whether a raw prompt is a chat that its sender put through the model's template."""
        return any(token in tokens[1:-1] for token in self.end_of_turn)  # the tokenizer may add one at an end

    def _encode_raw(self, chat: Chat, as_text: bool) -> tuple[list[int], str]:
        text = escape(self._prefix + chat[0]["content"], self._settings)
        if as_text:
            tokens = self.template.controls.encode(mark(text))
        else:
            [tokens] = self._vocabulary.encode([text])
        before, after = self._vocabulary.surround(tokens)
        return before + tokens + after, text

    def _cut_raw(self, tokens: list[int], limit: int, keep_end: bool) -> list[int]:
        before, after = map(len, self._vocabulary.surround([]))
        before += self._prefix_tokens
        if limit <= before + after:
            raise no_room(limit)
        start = before if keep_end else limit - after
        return tokens[:start] + tokens[start + len(tokens) - limit :]

    def _texts(self, chat: Chat, variables: Mapping[str, Any], spells_controls: bool) -> dict[str, str]:
        """The parts of a prompt, by name. Each is judged alone, so a long one hides no other's loss."""
        texts = {}
        for place, message in enumerate(chat):
            name = "the prompt" if len(chat) == 1 else f"message {place + 1} ({message['role']})"
            parts = [message.get(key) for key in ("name", "content", "tool_calls")]
            texts[name] = " ".join(_strings(parts))
        for name, value in variables.items():
            texts[f"the request's {name}"] = " ".join(_strings(value))
        if not spells_controls:
            texts = {name: self.template.controls.break_up(text, " ") for name, text in texts.items()}
        frame = self._settings.prompt_template or self._prefix
        texts["the prompt's template"] = frame.replace("{prompt}", " ")
        # Where a text may spell the unknown token, it means it.
        unknown = self._vocabulary.tokenizer.unk_token or " "
        return {name: escape(text.replace(unknown, " "), self._settings) for name, text in texts.items()}


def _strings(data: Any) -> Iterator[str]:
    """The keys and texts of JSON data."""
    if isinstance(data, str):
        yield data
    elif isinstance(data, Mapping):
        yield from _strings(list(data.items()))
    elif isinstance(data, list | tuple):
        for part in data:
            yield from _strings(part)


def _lost_tokens(number: int, keep_end: bool, more_than: str = "") -> str:
    end = "start" if keep_end else "end"
    return f"{more_than}{counted(number, 'token')} at its {end}"


def _cut_warning(length: str, kept: int, loss: str) -> str:
    return f"The prompt had {length} tokens and was cut to {kept:,}: the model did not see {loss}."


def _too_long(length: str, limit: int) -> RequestError:
    return RequestError(
        f"The prompt has {length} tokens, and the limit is {limit:,}. Shorten it, or send "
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
            return _Reading(part, tokens, text, size / max(total, size))
    raise RequestError(
        f"The prompt has {total:,} characters, mostly blank or unknown to the model, and "
        f"the limit is {size:,}. Shorten it."
    )
