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
    """One sequence's place in its grammar.

    llguidance takes a second to index a vocabulary with its end token. So it gets one special token as
    the `end` for all requests, and a request's own end tokens are allowed in that one's place.
    """

    def __init__(self, matcher: Any, width: int, end: int, end_tokens: Sequence[int] = ()) -> None:
        self._matcher, self._width, self._end, self._end_tokens = matcher, width, end, list(end_tokens)

    def fork(self) -> "Constraint":
        return Constraint(self._matcher.deep_copy(), self._width, self._end, self._end_tokens)

    def allowed(self) -> NDArray[np.bool_]:
        """A flag for each logit. Raises RequestError at a dead end."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error() or not bits.any():
            raise RequestError(
                "grammar: the model's vocabulary cannot spell what must come next, or the grammar is too "
                f"complex ({_brief(self._matcher.get_error()) or 'no token fits'})."
            )
        flags = np.unpackbits(bits, bitorder="little").view(np.bool_)
        may_end, flags[self._end] = flags[self._end], False
        flags[self._end_tokens] = may_end
        return flags[: self._width]

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)  # a token that does not fit shows in the next `allowed`


class Grammars:
    def __init__(self, vocabulary: Vocabulary, width: int) -> None:
        self._vocabulary, self._width, self._end = vocabulary, width, min(vocabulary.special, default=0)
        self._tokenizer, self._building = functools.cache(self._build_tokenizer), threading.Lock()
        self._matcher = functools.lru_cache(_CACHED_GRAMMARS)(self._build_matcher)

    def compile(self, grammar: Grammar | str, end_tokens: Sequence[int]) -> Constraint:
        """Only for forking. Text is in Lark. Raises RequestError if invalid, too large or unspellable."""
        if not end_tokens:
            raise RequestError("grammar: the model has no end token to finish with; send eos_token_id.")
        return Constraint(self._matcher(grammar), self._width, self._end, end_tokens)

    def _build_matcher(self, grammar: Grammar | str) -> Any:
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
        with self._building:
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
        Constraint(matcher, self._width, self._end).allowed()
        return matcher

    def _build_tokenizer(self) -> Any:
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
        self.eos_token_id, self.special_token_ids = end, list(special)
        self.tokens = [(special.get(token) or vocabulary.spell(token)).encode() for token in range(size)]
        self._ids = {text: token for token, text in enumerate(self.tokens) if token not in special}
        self._longest = max(map(len, self.tokens))

    def __call__(self, text: bytes) -> list[int]:
        """The longest tokens first, as far as the text can be spelled."""
        tokens = []
        while size := next(
            (size for size in range(self._longest, 0, -1) if text and text[:size] in self._ids), 0
        ):
            tokens.append(self._ids[text[:size]])
            text = text[size:]
        return tokens


def _brief(message: str) -> str:
    return " ".join(message.split())[:200]
