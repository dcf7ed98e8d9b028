"""From a prompt or a chat to the tokens that the model sees."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from sagegen.errors import RequestError
from sagegen.parameters import encodable
from sagegen.settings import Settings
from sagegen.text.vocabulary import Vocabulary
from sagegen.types import Message

Overflow = Literal["refuse", "keep_start", "keep_end"]
ESCAPES = {"\n": "\\n", "\t": "\\t"}
_CHARACTERS_A_TOKEN = (8, 32, 128)  # ever more generous guesses at how much text reaches the limit
_MARKUP_CHARACTERS = 8192  # the most that a chat template is taken to write before or after the messages
_CUT_MARGIN = 64  # tokens next to a cut in the text may differ from those of the whole text


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    warnings: tuple[str, ...]


class Prompts:
    def __init__(self, vocabulary: Vocabulary, settings: Settings) -> None:
        self._vocabulary, self._settings = vocabulary, settings

    def encode(
        self, prompt: str | Sequence[Message], limit: int, overflow: Overflow, cut_to: int | None = None
    ) -> Prompt:
        """Raises RequestError. A prompt past `limit` is cut to it, or further, to `cut_to`.

        A cut takes from the user's text: a template and special tokens survive it.
        """
        head, text, tail, add_special = self._render(prompt)
        if self._settings.escape_whitespace:
            head, text, tail = (part.translate(str.maketrans(ESCAPES)) for part in (head, text, tail))

        # Tokenizing megabytes takes seconds, so read only as much as it takes to pass the limit.
        for size in ((limit + _CUT_MARGIN) * characters for characters in _CHARACTERS_A_TOKEN):
            part = text[-size:] if overflow == "keep_end" else text[:size]
            whole = encodable(head + part + tail, "prompt")
            before, own, after = self._vocabulary.encode(whole, add_special)
            count = len(before) + len(own) + len(after)
            if len(part) == len(text) or count > limit + _CUT_MARGIN:
                break
        else:
            raise RequestError(
                f"The prompt has {len(text):,} characters, mostly blank or unknown to the model, and "
                f"the limit is {size:,}. Shorten it."
            )

        warnings = []
        if count > limit:
            counted = f"{count:,}" if len(part) == len(text) else f"more than {count:,}"
            if overflow == "refuse":
                raise RequestError(
                    f"The prompt has {counted} tokens, and the limit is {limit:,}. Shorten it, or send "
                    "truncation: true to keep its start or truncate: N to keep its last N tokens."
                )
            limit = cut_to or limit
            kept_head, kept_tail = (len(self._vocabulary.encode(part, False)[1]) for part in (head, tail))
            if count - limit >= len(own) - kept_head - kept_tail:
                raise RequestError(f"A limit of {limit} tokens leaves no room for the prompt; raise it.")
            cut = kept_head if overflow == "keep_end" else len(own) - kept_tail - (count - limit)
            del own[cut : cut + count - limit]
            warnings.append(f"The prompt had {counted} tokens and was cut to {limit:,} ({overflow}).")

        tokens = before + own + after
        if not tokens:
            raise RequestError("The prompt has no tokens; send some text.")
        return Prompt(tokens, (*warnings, *self._unknown_tokens(own, part)))

    def _render(self, prompt: str | Sequence[Message]) -> tuple[str, str, str, bool]:
        """The template's start, the user's text, the template's end, and whether to add special tokens."""
        tokenizer, template = self._vocabulary.tokenizer, self._settings.prompt_template
        head, _, tail = (template or "{prompt}").partition("{prompt}")
        if not isinstance(prompt, str):
            if tokenizer.chat_template and not template:
                try:
                    text = tokenizer.apply_chat_template(
                        [dict(message) for message in prompt], tokenize=False, add_generation_prompt=True
                    )
                except Exception as error:  # a template refuses a chat by raising, or by failing on it
                    raise RequestError(f"The model's chat template refuses these messages: {error}") from None
                return *_split_chat(text, prompt), False  # the template has written its own special tokens
            opening, text, closing = _split_chat(plain := _plain_chat(prompt), prompt)
            return head + opening, text, closing + tail.replace("{prompt}", plain), True
        return head, prompt, tail.replace("{prompt}", prompt), True

    def _unknown_tokens(self, tokens: list[int], text: str) -> list[str]:
        tokenizer = self._vocabulary.tokenizer
        unknown = tokenizer.unk_token_id
        if unknown is None or unknown in (tokenizer.eos_token_id, tokenizer.bos_token_id):
            return []  # byte-level vocabularies spell everything, and only borrow the name
        count = tokens.count(unknown) - text.count(tokenizer.unk_token)
        if count <= 0:
            return []
        return [f"{count} of the prompt's tokens are unknown: the vocabulary lacks some of its characters."]


def _split_chat(text: str, messages: Sequence[Message]) -> tuple[str, str, str]:
    """What comes before the first message's words, from there to the end of the last one's, and the rest."""
    first, last = str(messages[0]["content"]).strip()[:64], str(messages[-1]["content"]).strip()[-64:]
    start = max(text.find(first, 0, _MARKUP_CHARACTERS), 0)
    found = text.rfind(last, max(start, len(text) - _MARKUP_CHARACTERS))
    end = len(text) if found < 0 else found + len(last)
    return text[:start], text[start:end], text[end:]


def _plain_chat(messages: Sequence[Message]) -> str:
    """For a model with no chat template. One user message is just its text."""
    if len(messages) == 1 and messages[0]["role"] == "user":
        return str(messages[0]["content"])
    return (
        "".join(f"{message['role'].capitalize()}: {message['content']}\n" for message in messages)
        + "Assistant:"
    )
