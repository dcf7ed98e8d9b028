"""A model's tokenizer, behind the few calls that the rest needs."""

import copy
import re
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import transformers
from transformers import AutoTokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

from sagegen.errors import LoadError
from sagegen.sources.files import TOKENIZER_CONFIG, read_json

# transformers 5.5 may load a generic class in place of these, which knows no languages.
_LOADED_BY_NAME = ("NllbTokenizer", "MBartTokenizer", "MBart50Tokenizer")
_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")  # SentencePiece's
_BYTE_OF = {letter: byte for byte, letter in bytes_to_unicode().items()}  # in a byte-level vocabulary


class Vocabulary:
    """Encodes and decodes with a model's tokenizer, and knows its special tokens.

    Safe to use from many threads.
    """

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder
        special = {token for token, entry in added.items() if entry.special} | set(tokenizer.all_special_ids)
        self.special: dict[int, str] = {token: tokenizer.convert_ids_to_tokens(token) for token in special}
        # Byte-level vocabularies spell everything, and only borrow another token for the name.
        borrowed = tokenizer.unk_token_id in (tokenizer.eos_token_id, tokenizer.bos_token_id)
        self.unknown: int | None = None if borrowed else tokenizer.unk_token_id
        self.multilingual = hasattr(tokenizer, "set_src_lang_special_tokens")
        self._backend = getattr(tokenizer, "backend_tokenizer", None)
        # transformers' wrapper takes longer than encoding a short prompt. A multilingual one also sets its
        # language anew, which fails while another thread encodes.
        self._skips_wrapper = self.multilingual or not _encodes_its_own_way(type(tokenizer))
        self.decode_window = lru_cache(4096)(self.decode)  # the same few tokens recur, most of all in beams
        self.bytes_of = lru_cache(4096)(self._bytes_of)
        # A first call clears any saved truncation and padding: a change that must not race with other calls.
        # `encode` relies on it, so nothing may call this tokenizer with either.
        sample = tokenizer("a", return_special_tokens_mask=True)
        text_places = [place for place, added in enumerate(sample["special_tokens_mask"]) if not added]
        self._before: list[int] = sample["input_ids"][: min(text_places, default=0)]
        self._after: list[int] = sample["input_ids"][max(text_places, default=-1) + 1 :]

    @classmethod
    def load(cls, folder: Path, trust_remote_code: bool) -> "Vocabulary":
        """Loads the tokenizer in `folder`, running its own code only if it must and may. Raises LoadError."""
        file = folder / TOKENIZER_CONFIG
        stored = read_json(file) if file.exists() else {}
        has_own_code = "auto_map" in stored
        name = str(stored.get("tokenizer_class")).removesuffix("Fast")
        tokenizer_class: Any = AutoTokenizer
        if name in _LOADED_BY_NAME:
            tokenizer_class = getattr(transformers, name)
        try:
            try:
                return cls(
                    tokenizer_class.from_pretrained(folder, trust_remote_code=False)
                )  # built in, if it is
            except ValueError:
                if not trust_remote_code:
                    raise
                return cls(AutoTokenizer.from_pretrained(folder, trust_remote_code=True))
        except Exception as error:  # tokenizers raise many kinds
            remedy = "name another with the setting `tokenizer`"
            if has_own_code:
                remedy = "set trust_remote_code = true"
            first_line = str(error).strip().partition("\n")[0]
            raise LoadError(
                f"The tokenizer in {folder} cannot be loaded ({first_line}); {remedy}."
            ) from error

    def with_chat_template(self, template: object) -> "Vocabulary":
        """Returns a Vocabulary with the same tokens and another chat template."""
        if template == self.tokenizer.chat_template:
            return self
        twin = copy.copy(self)
        twin.tokenizer = object.__new__(type(self.tokenizer))  # copy.copy would read some from disk again
        vars(twin.tokenizer).update(vars(self.tokenizer), chat_template=template)
        return twin

    def __len__(self) -> int:
        return len(self.tokenizer)

    def encode(self, texts: list[str]) -> list[list[int]]:
        """Returns each text's tokens, with no special tokens added."""
        if self._backend is not None and self._skips_wrapper:
            encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
            return [encoding.ids for encoding in encodings]
        encoded = self.tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
        return list(encoded["input_ids"])

    def surround(self, tokens: list[int]) -> tuple[list[int], list[int]]:
        """Returns the special tokens that the tokenizer would put before and after these.

        One that the text has spelled out itself is not added a second time.
        """
        before = self._before
        if tokens[:1] == before[-1:]:
            before = before[:-1]
        after = self._after
        if tokens[-1:] == after[:1]:
            after = after[1:]
        return before, after

    def decode(self, tokens: Sequence[int]) -> str:
        """Returns the tokens' text, with that of special tokens.

        Ids past the tokenizer's end, which a padded output layer can produce, have no text.
        """
        if self._backend is not None:
            return str(self._backend.decode(tokens, skip_special_tokens=False))
        known = [token for token in tokens if token < len(self)]
        return str(self.tokenizer.decode(known, clean_up_tokenization_spaces=False))

    def spell(self, token: int) -> str:
        """Returns a token's text as it reads in mid-sentence, where a leading space shows. "" if special."""
        if token in self.special:
            return ""
        alone = self.decode([token])
        twice = self.decode([token, token])
        if twice.startswith(alone):
            return twice[len(alone) :]
        return alone

    def _bytes_of(self, token: int) -> bytes:
        """Returns a token's own bytes, which may be part of a character. A special token has its name."""
        text = self.special.get(token) or self.spell(token)
        if (text and "\ufffd" not in text) or token >= len(self):
            return text.encode()

        name = self.tokenizer.convert_ids_to_tokens(token) or ""
        if isinstance(name, bytes):  # tiktoken's
            return name
        byte = _BYTE_TOKEN.fullmatch(name)
        if byte:
            return bytes.fromhex(byte[1])
        values = [_BYTE_OF.get(letter, ord(letter)) for letter in name]  # ByT5 names a byte by its number
        if max(values, default=0) < 256:
            return bytes(values)
        return text.encode()


def _encodes_its_own_way(tokenizer_class: type) -> bool:
    """Returns whether a tokenizer's class overrides how text reaches its backend, as Code Llama's does."""
    subclasses = [
        base
        for base in tokenizer_class.__mro__
        if not base.__module__.startswith("transformers.tokenization_")
    ]
    return any(vars(base).keys() & {"__call__", "_encode_plus", "_batch_encode_plus"} for base in subclasses)
