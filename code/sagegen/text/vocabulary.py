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
    """Safe to use from many threads."""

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
        own = [place for place, added in enumerate(sample["special_tokens_mask"]) if not added]
        self._before: list[int] = sample["input_ids"][: min(own, default=0)]
        self._after: list[int] = sample["input_ids"][max(own, default=-1) + 1 :]

    @classmethod
    def load(cls, folder: Path, trust_remote_code: bool) -> "Vocabulary":
        file = folder / TOKENIZER_CONFIG
        stored = read_json(file) if file.exists() else {}
        remote, name = "auto_map" in stored, str(stored.get("tokenizer_class")).removesuffix("Fast")
        kind = getattr(transformers, name) if name in _LOADED_BY_NAME else AutoTokenizer
        try:
            try:
                return cls(kind.from_pretrained(folder, trust_remote_code=False))  # built in, if it is
            except ValueError:
                if not trust_remote_code:
                    raise
                return cls(AutoTokenizer.from_pretrained(folder, trust_remote_code=True))
        except Exception as error:  # tokenizers raise many kinds
            remedy = "set trust_remote_code = true" if remote else "name another with the setting `tokenizer`"
            first_line = str(error).strip().partition("\n")[0]
            raise LoadError(
                f"The tokenizer in {folder} cannot be loaded ({first_line}); {remedy}."
            ) from error

    def with_chat_template(self, template: object) -> "Vocabulary":
        """The same tokens, with another chat template."""
        if template == self.tokenizer.chat_template:
            return self
        twin = copy.copy(self)
        twin.tokenizer = object.__new__(type(self.tokenizer))  # copy.copy would read some from disk again
        vars(twin.tokenizer).update(vars(self.tokenizer), chat_template=template)
        return twin

    def __len__(self) -> int:
        return len(self.tokenizer)

    def encode(self, texts: list[str]) -> list[list[int]]:
        """Each text's own tokens."""
        if self._backend is not None and self._skips_wrapper:
            return [one.ids for one in self._backend.encode_batch_fast(texts, add_special_tokens=False)]
        encoded = self.tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
        return list(encoded["input_ids"])

    def surround(self, own: list[int]) -> tuple[list[int], list[int]]:
        """The special tokens that go before and after. A text that spells out its own gets no second one."""
        before, after = self._before, self._after
        return before[:-1] if own[:1] == before[-1:] else before, after[1:] if own[-1:] == after[
            :1
        ] else after

    def decode(self, tokens: Sequence[int]) -> str:
        """Ids past the tokenizer's end, which a padded output layer can produce, have no text."""
        if self._backend is not None:
            return str(self._backend.decode(tokens, skip_special_tokens=False))
        known = [token for token in tokens if token < len(self)]
        return str(self.tokenizer.decode(known, clean_up_tokenization_spaces=False))

    def spell(self, token: int) -> str:
        """One token's text as it reads in mid-sentence, where a leading space shows."""
        if token in self.special:
            return ""
        alone = self.decode([token])
        twice = self.decode([token, token])
        return twice[len(alone) :] if twice.startswith(alone) else alone

    def _bytes_of(self, token: int) -> bytes:
        """One token's own bytes, which may be part of a character. A special token has its name."""
        text = self.special.get(token) or self.spell(token)
        if (text and "\ufffd" not in text) or token >= len(self):
            return text.encode()

        name = self.tokenizer.convert_ids_to_tokens(token) or ""
        if isinstance(name, bytes):  # tiktoken's
            return name
        if byte := _BYTE_TOKEN.fullmatch(name):
            return bytes.fromhex(byte[1])
        values = [_BYTE_OF.get(letter, ord(letter)) for letter in name]  # ByT5 names a byte by its number
        return bytes(values) if max(values, default=0) < 256 else text.encode()


def _encodes_its_own_way(kind: type) -> bool:
    """Whether a tokenizer's class changes the common way from text to its backend, as Code Llama's does."""
    subclasses = [one for one in kind.__mro__ if not one.__module__.startswith("transformers.tokenization_")]
    return any(vars(one).keys() & {"__call__", "_encode_plus", "_batch_encode_plus"} for one in subclasses)
