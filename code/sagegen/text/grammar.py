"""Which tokens keep the output inside a JSON schema or a regular expression."""

import functools
import json
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sagegen.errors import RequestError, quote
from sagegen.parameters import Grammar
from sagegen.text.schemas import check_schema
from sagegen.text.vocabulary import Vocabulary

_CACHED_GRAMMARS = 16


class Constraint:
    """Tracks one sequence's place in its grammar, and tells which tokens may come next.

    llguidance takes a second to index a vocabulary with its end token. So it gets one special token as the
    `end` for all requests, and a request's own end tokens are allowed in that one's place.
    """

    def __init__(self, matcher: Any, width: int, end: int, end_tokens: Sequence[int] = ()) -> None:
        self._matcher = matcher
        self._width = width
        self._end = end
        self._end_tokens = list(end_tokens)

    def fork(self) -> "Constraint":
        """Returns a copy at the same place in the grammar, which advances on its own."""
        return Constraint(self._matcher.deep_copy(), self._width, self._end, self._end_tokens)

    def allowed(self) -> NDArray[np.bool_]:
        """Returns a mask over the logits: True for each token that may come next.

        Raises RequestError at a dead end.
        """
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error() or not bits.any():
            reason = _brief(self._matcher.get_error()) or "no token fits"
            raise RequestError(
                "grammar: the model's vocabulary cannot spell what must come next, or the grammar is too "
                f"complex ({reason})."
            )
        flags = np.unpackbits(bits, bitorder="little").view(np.bool_)
        may_end = flags[self._end]
        flags[self._end] = False
        flags[self._end_tokens] = may_end
        return flags[: self._width]

    def advance(self, token: int) -> None:
        """Moves on in the grammar by a token that was chosen."""
        self._matcher.consume_token(token)  # a token that does not fit shows in the next `allowed`


class Grammars:
    """Compiles grammars for one vocabulary and `width` logits, and caches the latest."""

    def __init__(self, vocabulary: Vocabulary, width: int) -> None:
        self._vocabulary = vocabulary
        self._width = width
        self._end = min(vocabulary.special, default=0)
        self._tokenizer = functools.cache(self._build_tokenizer)
        self._tokenizer_lock = threading.Lock()  # so that it is built only once
        self._matcher = functools.lru_cache(_CACHED_GRAMMARS)(self._build_matcher)

    def compile(self, grammar: Grammar | str, end_tokens: Sequence[int]) -> Constraint:
        """Returns a Constraint at the grammar's start, which is shared and must be forked before use.

        A grammar given as text is in Lark. Raises RequestError if it is invalid or too large, or if the
        vocabulary cannot spell it.
        """
        if not end_tokens:
            raise RequestError("grammar: the model has no end token to finish with; send eos_token_id.")
        return Constraint(self._matcher(grammar), self._width, self._end, end_tokens)

    def _build_matcher(self, grammar: Grammar | str) -> Any:
        """Compiles a grammar into llguidance's matcher. Raises RequestError as `compile` does."""
        try:
            from llguidance import LLMatcher, LLParserLimits
        except ImportError:
            raise RequestError("grammar: this needs llguidance, which is not installed.") from None
        try:
            if isinstance(grammar, str):
                source = LLMatcher.grammar_from_lark(grammar)
            elif grammar.type == "regex":
                source = LLMatcher.grammar_from_regex(grammar.value)
            else:
                check_schema(json.loads(grammar.value), "grammar")
                # Free whitespace lets a weak model spend its whole length on blanks.
                source = LLMatcher.grammar_from_json_schema(grammar.value, {"whitespace_pattern": " ?"})
        except RequestError:
            raise
        except (ValueError, RecursionError) as error:
            kind = getattr(grammar, "type", "Lark")
            raise RequestError(f"grammar: not a valid {kind} grammar: {_brief(str(error))}") from None
        with self._tokenizer_lock:
            tokenizer = self._tokenizer()
        matcher = LLMatcher(tokenizer, source, log_level=0, limits=LLParserLimits(verbose_errors=False))
        if matcher.is_error():
            raise RequestError(f"grammar: invalid or too large: {_brief(matcher.get_error())}")
        opening = matcher.deep_copy().compute_ff_bytes().partition(b"\xff")[0]  # that byte leads a token's id
        if len(tokenizer.decode_bytes(tokenizer.tokenize_bytes(opening))) < len(opening):
            spelled = quote(opening.decode(errors="replace"))
            raise RequestError(
                f"grammar: the model's vocabulary cannot spell {spelled}, which must come first."
            )
        Constraint(matcher, self._width, self._end).allowed()  # raises if no token can come first
        return matcher

    def _build_tokenizer(self) -> Any:
        """Returns llguidance's index of the vocabulary, which takes about a second to build."""
        from llguidance import LLTokenizer, TokenizerWrapper
        from llguidance.hf import from_tokenizer

        size = max(self._width, len(self._vocabulary))
        try:
            return from_tokenizer(self._vocabulary.tokenizer, size, self._end)
        except ValueError:  # llguidance reads only vocabularies that spell every byte, which T5's does not
            return LLTokenizer(TokenizerWrapper(_Spellings(self._vocabulary, size, self._end)))


class _Spellings:
    """A vocabulary as the list of its tokens' bytes, in the form that llguidance's wrapper takes."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary, size: int, end: int) -> None:
        special = vocabulary.special
        self.eos_token_id = end
        self.special_token_ids = list(special)
        self.tokens = [(special.get(token) or vocabulary.spell(token)).encode() for token in range(size)]
        self._ids = {text: token for token, text in enumerate(self.tokens) if token not in special}
        self._longest = max(map(len, self.tokens))

    def __call__(self, text: bytes) -> list[int]:
        """Tokenizes text by taking the longest token that fits each time, as far as it can be spelled."""
        tokens = []
        while text:
            sizes = range(self._longest, 0, -1)
            size = next((size for size in sizes if text[:size] in self._ids), 0)
            if not size:
                break
            tokens.append(self._ids[text[:size]])
            text = text[size:]
        return tokens


def _brief(message: str) -> str:
    """Returns a library's message on one line, cut to 200 characters."""
    return " ".join(message.split())[:200]
