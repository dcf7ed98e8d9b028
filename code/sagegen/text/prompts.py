"""From a prompt or a chat to the tokens that the model sees, within a limit."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from sagegen.errors import RequestError
from sagegen.parameters import encodable
from sagegen.settings import Settings
from sagegen.text.control_tokens import mark
from sagegen.text.losses import Losses
from sagegen.text.templates import Template, escape
from sagegen.text.truncation import Chat, clip, counted, describe_cut, no_room_error, shorten
from sagegen.text.vocabulary import Vocabulary
from sagegen.types import Ending, TokenIds

Overflow = Literal["refuse", "keep_start", "keep_end"]
_Encode = Callable[[Chat], tuple[list[int], str]]  # gives a chat's tokens, and the text that they stand for
_CHARACTERS_A_TOKEN = (8, 32, 128)  # ever more generous guesses at how much text reaches the limit
_CUT_MARGIN = 64  # tokens next to a cut in the text may differ from those of the whole text


@dataclass(frozen=True)
class Prompt:
    """A prompt as the model gets it."""

    tokens: list[int]
    warnings: tuple[str, ...]  # what was lost; they may quote the user's text
    text: str = ""  # that the tokens stand for
    is_templated_chat: bool = False  # in the model's own chat format, so `Prompts.end_of_turn` ends the reply
    stops: tuple[str, ...] = ()  # the end of the turn, where that is plain text


@dataclass(frozen=True)
class _Reading:
    """The result of tokenizing a chat, or as much of it as was needed to pass the limit."""

    messages: Chat  # as far as they were read
    tokens: list[int]
    text: str
    share: float  # of the messages' characters; below 1 only when the tokens are past the limit

    @property
    def qualifier(self) -> str:
        """Returns the words to put before a count of its tokens: "more than " if only a part was read."""
        return "more than " if self.share < 1 else ""


class _Reader:
    """Tokenizes the versions of one chat that the search for a cut tries, each only once."""

    def __init__(self, encode: _Encode, limit: int, keep_end: bool, check: Callable[[], None]) -> None:
        self.keep_end = keep_end
        self._encode = encode
        self._limit = limit
        self._check = check
        self._readings: dict[tuple[tuple[str, ...], ...], _Reading] = {}

    def read(self, chat: Chat) -> _Reading:
        """Returns the chat's reading. Before it makes a new one, it calls `check`, which may raise."""
        key = tuple(tuple(map(str, message.values())) for message in chat)
        if key not in self._readings:
            self._check()
            self._readings[key] = _read(chat, self._encode, self._limit, self.keep_end)
        return self._readings[key]

    def estimate_tokens(self, chat: Chat) -> int:
        """Returns the chat's number of tokens, extrapolated if only a part of it was read."""
        reading = self.read(chat)
        return int(len(reading.tokens) / reading.share)


class Prompts:
    """Turns prompts and chats into tokens, for one vocabulary, chat template and task prefix."""

    def __init__(self, vocabulary: Vocabulary, settings: Settings, prefix: str = "") -> None:
        """Prepares the template.

        A task's `prefix` goes before each prompt, unless `prompt_template` takes its place.
        """
        self._vocabulary = vocabulary
        self._settings = settings
        self._prefix = prefix
        self._num_prefix_tokens = len(vocabulary.encode([prefix.rstrip()])[0])  # its last blank joins a word
        self._losses = Losses(vocabulary)
        self._by_prefix = functools.cache(functools.partial(Prompts, vocabulary, settings))
        if prefix and not settings.prompt_template:  # for chats
            settings = settings.model_copy(update={"prompt_template": prefix + "{prompt}"})
        self.template = Template(vocabulary, settings)
        # The tokens with which the model's chat template ends an assistant's turn.
        self.end_of_turn: tuple[int, ...] = self.template.end_of_turn.tokens

    def with_prefix(self, prefix: str) -> "Prompts":
        """Returns the Prompts for another of the model's prefixes, such as that of another language."""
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
        """Returns the tokens of a text, a chat or token ids, with warnings of whatever was lost.

        A prompt past `limit` is refused or cut, as `overflow` says: to the limit, or further, to `cut_to`. A
        cut takes from the user's text, so a template and special tokens survive it. Finding the cut may take
        many readings, and `check` may raise before each.

        `ending` and `variables` are for the chat template. With `as_text`, no prompt spells a control token.
        Raises RequestError for a prompt that cannot be used.
        """
        cut_to = cut_to or limit
        if isinstance(prompt, TokenIds):
            return self._from_token_ids(prompt, limit, overflow, cut_to)
        chat = _as_chat(prompt)
        is_raw = isinstance(prompt, str) and not self._settings.prompt_template
        if is_raw:
            encode = functools.partial(self._encode_raw, as_text=as_text)
            spells_controls = not as_text
        else:
            self.template.check_messages(chat, variables, ending)
            encode = functools.partial(self.template.encode, ending=ending, variables=variables)
            spells_controls = self._settings.allow_control_tokens
        reader = _Reader(encode, limit, overflow == "keep_end", check)

        reading = reader.read(chat)
        warnings = []
        if len(reading.tokens) > limit:
            length = f"{reading.qualifier}{len(reading.tokens):,}"
            if overflow == "refuse":
                raise _too_long_error(length, limit)
            if is_raw:
                reading, loss = self._cut_raw(reading, cut_to, reader.keep_end)
            else:
                reading, loss = _cut_chat(chat, ending, cut_to, reader)
            warnings.append(_cut_warning(length, len(reading.tokens), loss))

        tokens = reading.tokens
        if self._losses.are_possible(reading.text, tokens):
            warnings += self._losses.check(self._named_texts(reading.messages, variables, spells_controls))
        if not tokens:
            raise RequestError("The prompt has no tokens; send some text.")
        if is_raw:
            return Prompt(tokens, tuple(warnings), reading.text, is_templated_chat=self._has_turns(tokens))
        return Prompt(
            tokens,
            tuple(warnings),
            reading.text,
            is_templated_chat=self.template.is_models_format,
            stops=self.template.stops(chat),
        )

    def _from_token_ids(self, ids: TokenIds, limit: int, overflow: Overflow, cut_to: int) -> Prompt:
        """Returns the Prompt for token ids, which get no template. Past `limit` they are refused or cut."""
        if self._settings.prompt_template and not self._settings.allow_control_tokens:
            raise RequestError("prompt: token ids would pass by this server's prompt_template. Send text.")
        if len(ids) <= limit:
            return Prompt(list(ids), (), is_templated_chat=self._has_turns(ids))
        if overflow == "refuse":
            raise _too_long_error(f"{len(ids):,}", limit)
        keep_end = overflow == "keep_end"
        kept = ids[-cut_to:] if keep_end else ids[:cut_to]
        loss = _describe_lost_tokens(len(ids) - cut_to, keep_end)
        warning = _cut_warning(f"{len(ids):,}", cut_to, loss)
        return Prompt(list(kept), (warning,), is_templated_chat=self._has_turns(kept))

    def _has_turns(self, tokens: Sequence[int]) -> bool:
        """Returns whether a raw prompt is a chat that its sender put through the model's template."""
        return any(token in tokens[1:-1] for token in self.end_of_turn)  # the tokenizer may add one at an end

    def _encode_raw(self, chat: Chat, as_text: bool) -> tuple[list[int], str]:
        """Returns the tokens and the text of a prompt that has no template, with the task's prefix."""
        text = escape(self._prefix + chat[0]["content"], self._settings)
        if as_text:
            tokens = self.template.controls.encode(mark(text))
        else:
            [tokens] = self._vocabulary.encode([text])
        before, after = self._vocabulary.surround(tokens)
        return before + tokens + after, text

    def _cut_raw(self, reading: _Reading, limit: int, keep_end: bool) -> tuple[_Reading, str]:
        """Cuts a raw prompt to `limit` tokens. Returns what is left, and words for what was lost.

        The task's prefix and the tokenizer's special tokens stay. Raises RequestError if they leave no room.
        """
        before, after = self._vocabulary.surround([])
        num_before = len(before) + self._num_prefix_tokens
        if limit <= num_before + len(after):
            raise no_room_error(limit)
        num_lost = len(reading.tokens) - limit
        start = num_before if keep_end else limit - len(after)
        kept = reading.tokens[:start] + reading.tokens[start + num_lost :]
        return replace(reading, tokens=kept), reading.qualifier + _describe_lost_tokens(num_lost, keep_end)

    def _named_texts(self, chat: Chat, variables: Mapping[str, Any], spells_controls: bool) -> dict[str, str]:
        """Returns the parts of a prompt to check for lost characters, by the name that a message gives them.

        Each is judged alone, so that a long one hides no other's loss.
        """
        texts = {}
        for place, message in enumerate(chat):
            name = "the prompt"
            if len(chat) > 1:
                name = f"message {place + 1} ({message['role']})"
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


def _as_chat(prompt: str | Chat) -> Chat:
    """Returns a chat as it is, and a text as a chat of one user's message."""
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}]
    return prompt


def _cut_chat(chat: Chat, ending: Ending, limit: int, reader: _Reader) -> tuple[_Reading, str]:
    """Cuts a chat's messages to `limit` tokens. Returns what is left, and words for what was lost."""
    kept = shorten(chat, ending, reader.keep_end, limit, reader.estimate_tokens)
    return reader.read(kept), describe_cut(chat, kept, ending, reader.keep_end)


def _strings(data: Any) -> Iterator[str]:
    """Yields the keys and texts of JSON data."""
    if isinstance(data, str):
        yield data
    elif isinstance(data, Mapping):
        yield from _strings(list(data.items()))
    elif isinstance(data, list | tuple):
        for part in data:
            yield from _strings(part)


def _describe_lost_tokens(number: int, keep_end: bool) -> str:
    """Returns words such as "12 tokens at its end", for what a cut took."""
    end = "start" if keep_end else "end"
    return f"{counted(number, 'token')} at its {end}"


def _cut_warning(length: str, kept: int, loss: str) -> str:
    """Returns the warning that a prompt of `length` tokens was cut to `kept`, and lost `loss`."""
    return f"The prompt had {length} tokens and was cut to {kept:,}: the model did not see {loss}."


def _too_long_error(length: str, limit: int) -> RequestError:
    """Returns the error for a prompt of `length` tokens that may not be cut."""
    return RequestError(
        f"The prompt has {length} tokens, and the limit is {limit:,}. Shorten it, or send "
        "truncation: true to keep its start or truncate: N to keep its last N tokens. "
        "A chat loses its oldest turns first."
    )


def _read(chat: Chat, encode: _Encode, limit: int, keep_end: bool) -> _Reading:
    """Tokenizes as much of a chat as it takes to pass the limit, since megabytes would take seconds.

    Raises RequestError if even a generous number of characters gives too few tokens.
    """
    num_characters = sum(len(message["content"]) for message in chat)
    for characters_a_token in _CHARACTERS_A_TOKEN:
        max_characters = (limit + _CUT_MARGIN) * characters_a_token
        part = []
        room = max_characters
        for message in chat:  # none is emptied, which some templates refuse
            content = encodable(clip(message["content"], max(room, 1), keep_end), "prompt")
            part.append({**message, "content": content})
            room -= len(content)
        tokens, text = encode(part)
        if num_characters <= max_characters or len(tokens) > limit + _CUT_MARGIN:
            return _Reading(part, tokens, text, max_characters / max(num_characters, max_characters))
    raise RequestError(
        f"The prompt has {num_characters:,} characters, mostly blank or unknown to the model, and "
        f"the limit is {max_characters:,}. Shorten it."
    )
