"""Adds a chosen token to a sequence, and reports what a sequence has come to."""

from collections import abc
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from sagegen.engine.logits_processors import forced_tokens
from sagegen.engine.sequence import Ranked, Request, Sequence
from sagegen.errors import GenerationError, RequestError, SagegenError
from sagegen.kernels.transfer import Download, upload
from sagegen.text.grammar import Constraint
from sagegen.text.vocabulary import Vocabulary
from sagegen.types import Completion, FinishReason, Piece, Token


def not_finite() -> SagegenError:
    return GenerationError(
        "The model's logits are not finite. Its weights are damaged or it overflows its precision; "
        'try dtype = "bfloat16" or "float32".'
    )


def no_token_left() -> SagegenError:
    return RequestError(
        "The parameters ban every token. Loosen no_repeat_ngram_size, bad_words_ids, "
        "min_new_tokens or grammar."
    )


def download_logprobs(
    download: Download, logprobs: Tensor, rows: Tensor, tokens: Tensor, top: int
) -> Callable[[], list[Ranked]]:
    """`logprobs` is the model's own, before any logits processor. Each token was chosen from its row."""
    values, best = logprobs.topk(min(top, logprobs.shape[1]))
    columns = [download.add(column) for column in (logprobs[rows, tokens], best[rows], values[rows])]
    return lambda: list(zip(*(column() for column in columns), strict=True))


@dataclass(frozen=True)
class OutputProcessor:
    """Knows how a token reads, and when it is a sequence's last."""

    vocabulary: Vocabulary

    def append(self, sequence: Sequence, token: int, ranked: Ranked | None, now: float) -> None:
        """Adds the token, and sets the sequence's finish reason if it is the last."""
        request = sequence.request
        options = request.options
        at_limit = sequence.num_generated + 1 >= options.max_new_tokens
        if at_limit or token in options.last_tokens or now >= request.deadline:
            sequence.finish_reason = _finish_reason(sequence, token, at_limit)
        if sequence.text:
            sequence.pieces += sequence.text.add(token, last=sequence.finish_reason is not None)
            if options.stops and sequence.text.stopped:
                sequence.finish_reason = "stop_sequence"
        if sequence.constraint and token not in options.last_tokens and not forced_tokens(options, sequence):
            sequence.constraint.advance(token)
        if ranked and options.logprobs:
            sequence.ranks.append(ranked)
        sequence.tokens.append(token)
        sequence.num_generated += 1

    def send_pieces(self, sequence: Sequence, first: int) -> None:
        """Streams the sequence's new tokens from number `first` on, as far as their text is certain."""
        request = sequence.request
        for number in range(first, len(sequence.pieces)):
            ranked = sequence.ranks[number] if sequence.ranks else None
            token_id = sequence.tokens[number - sequence.num_generated]
            token = self.token(token_id, sequence.pieces[number], ranked, request.options.top_tokens)
            request.emit(Piece(request.task, sequence.index, token, request.format))

    def token(self, token: int, text: str, ranked: Ranked | None, top: int) -> Token:
        """A new token as a client gets it, with `top` of its alternatives."""
        special = not text and token in self.vocabulary.special
        if ranked is None:
            return Token(token, text, special)
        logprob, best, values = ranked
        top_tokens = self._top_tokens(best[:top], values)
        return Token(token, text, special, logprob, top_tokens, self._spelling(token, text))

    def completion(self, sequence: Sequence, index: int) -> Completion:
        """What a finished sequence has come to, as the request's answer number `index`."""
        request = sequence.request
        assert sequence.finish_reason and request.first_token is not None and request.admitted is not None
        options = request.options
        if sequence.text:
            sequence.pieces += sequence.text.rest()
        prefill = () if request.unscored else tuple(request.prefill)
        scored = len(sequence.ranks) + len(prefill[1:])
        return Completion(
            request.task,
            index,
            "".join(sequence.pieces) if sequence.text else request.text.text_of(sequence.new_tokens()),
            _NewTokens(sequence, self),
            sequence.finish_reason,
            len(request.prompt),
            options.sampling.seed if options.sampling else None,
            request.admitted - request.submitted,
            request.first_token - request.submitted,
            request.warnings,
            prefill,
            request.format,
            scored * (1 + options.top_tokens),
            _truncation(sequence),
        )

    def score(self, request: Request, logprobs: Tensor) -> None:
        """`logprobs` has a row for each of the prompt's next unscored tokens."""
        done, download, top = len(request.prefill), Download(), request.options.top_tokens
        rows, tokens = upload(
            [range(len(logprobs)), request.prompt[done : done + len(logprobs)]], logprobs.device
        )
        ranked = download_logprobs(download, logprobs, rows, tokens, top)
        download.start()
        for logprob, best, values in ranked():
            self.add_to_prefill(request, logprob, self._top_tokens(best, values))

    def add_to_prefill(
        self, request: Request, logprob: float | None = None, top: tuple[Token, ...] = ()
    ) -> None:
        """Gives the prompt's next token its score."""
        assert request.prompt_pieces
        token = request.prompt[len(request.prefill)]
        text = next(request.prompt_pieces)
        special = token in self.vocabulary.special
        request.prefill.append(Token(token, text, special, logprob, top, self._spelling(token, text)))

    def _spelling(self, token: int, text: str) -> bytes:
        """The token's own bytes, without its leading space where the text has dropped that."""
        spelling = self.vocabulary.bytes_of(token)
        if text and spelling == b" " + text.encode():
            return spelling[1:]
        return spelling

    def _top_tokens(self, tokens: list[int], values: list[float]) -> tuple[Token, ...]:
        """The alternatives at one position."""
        alternatives = []
        for token, value in zip(tokens, values, strict=False):
            special = token in self.vocabulary.special
            spelling = self.vocabulary.bytes_of(token)
            text = "" if special else spelling.decode(errors="replace")
            alternatives.append(Token(token, text, special, value, (), spelling))
        return tuple(alternatives)


class _NewTokens(abc.Sequence[Token]):
    """A finished sequence's new tokens. Most callers only count them, so each is made when it is read."""

    def __init__(self, sequence: Sequence, outputs: OutputProcessor) -> None:
        """Keeps neither the sequence nor its request, whose prompt and grammar can be large."""
        self._tokens = sequence.new_tokens()
        self._pieces = sequence.pieces  # none yet, if the text was decoded at once
        self._ranks = sequence.ranks
        self._text = sequence.request.text
        self._make_token = partial(outputs.token, top=sequence.request.options.top_tokens)

    def __len__(self) -> int:
        return len(self._tokens)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return tuple(self[place] for place in range(len(self))[index])
        if not self._pieces:
            self._pieces = list(self._text.pieces_of(self._tokens))
        ranked = self._ranks[index] if self._ranks else None
        return self._make_token(self._tokens[index], self._pieces[index], ranked)


def _truncation(sequence: Sequence) -> str | None:
    """How a length or a stop string cut the answer, unless it ended where its request meant it to."""
    options = sequence.request.options
    if sequence.finish_reason in ("eos_token", "timeout"):
        return None
    if sequence.finish_reason == "stop_sequence":
        return (
            "A stop string cut the text that the grammar wrote. Change stop." if sequence.constraint else None
        )
    if options.unchosen_length:
        return options.unchosen_length
    if sequence.constraint and not _may_end(sequence.constraint, options.end_tokens):
        return "The answer reached its length before its grammar was complete. Raise max_new_tokens."
    return None


def _may_end(constraint: Constraint, end_tokens: tuple[int, ...]) -> bool:
    try:
        return bool(constraint.allowed()[end_tokens[0]])
    except RequestError:  # a dead end
        return False


def _finish_reason(sequence: Sequence, token: int, at_limit: bool) -> FinishReason:
    """Why the token is the sequence's last."""
    options = sequence.request.options
    is_cut = at_limit and forced_tokens(options, sequence)  # a forced end is still a cut
    if token in options.end_tokens and not is_cut:
        return "eos_token"
    if token in options.stop_tokens:
        return "stop_sequence"
    return "length" if at_limit else "timeout"
