"""Adds sampled tokens to their sequences, and makes the events that a caller gets: pieces and completions."""

from collections import abc
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from sagegen.engine.logits_processors import forced_tokens
from sagegen.engine.sequence import Request, Sequence, TokenLogprobs
from sagegen.errors import GenerationError, RequestError, SagegenError
from sagegen.kernels.transfer import Download, upload
from sagegen.text.grammar import Constraint
from sagegen.text.vocabulary import Vocabulary
from sagegen.types import Completion, FinishReason, Piece, Token


def not_finite_error() -> SagegenError:
    """Returns the error for a request whose logits hold a NaN or an infinity."""
    return GenerationError(
        "The model's logits are not finite. Its weights are damaged or it overflows its precision; "
        'try dtype = "bfloat16" or "float32".'
    )


def no_token_left_error() -> SagegenError:
    """Returns the error for a request whose logits processors ban every token."""
    return RequestError(
        "The parameters ban every token. Loosen no_repeat_ngram_size, bad_words_ids, "
        "min_new_tokens or grammar."
    )


def download_logprobs(
    download: Download, logprobs: Tensor, rows: Tensor, tokens: Tensor, num_top: int
) -> Callable[[], list[TokenLogprobs]]:
    """Adds each token's log-probability, and its row's `num_top` best, to the download.

    Returns a function that waits for them. `tokens[i]` was chosen from row `rows[i]` of `logprobs`, which are
    the model's own, before any logits processor.
    """
    values, best = logprobs.topk(min(num_top, logprobs.shape[1]))
    readers = [download.add(column) for column in (logprobs[rows, tokens], best[rows], values[rows])]
    return lambda: list(zip(*(read() for read in readers), strict=True))


@dataclass(frozen=True)
class OutputProcessor:
    """Appends tokens to sequences, decides when a sequence ends, and builds its events."""

    vocabulary: Vocabulary

    def append(
        self, sequence: Sequence, token: int, token_logprobs: TokenLogprobs | None, now: float
    ) -> None:
        """Adds a token to the sequence, its text and its grammar.

        Sets the finish reason if it is the last.
        """
        request = sequence.request
        options = request.options
        at_limit = sequence.num_generated + 1 >= options.max_new_tokens
        if at_limit or token in options.last_tokens or now >= request.deadline:
            sequence.finish_reason = _finish_reason(sequence, token, at_limit)
        if sequence.detokenizer:
            sequence.pieces += sequence.detokenizer.add(token, last=sequence.finish_reason is not None)
            if options.stops and sequence.detokenizer.stopped:
                sequence.finish_reason = "stop_sequence"
        if sequence.constraint and token not in options.last_tokens and not forced_tokens(options, sequence):
            sequence.constraint.advance(token)
        if token_logprobs and options.logprobs:
            sequence.logprobs.append(token_logprobs)
        sequence.tokens.append(token)
        sequence.num_generated += 1

    def send_pieces(self, sequence: Sequence, num_sent: int) -> None:
        """Emits a Piece for each new token whose text is certain, but for the first `num_sent`."""
        request = sequence.request
        for number in range(num_sent, len(sequence.pieces)):
            token_logprobs = sequence.logprobs[number] if sequence.logprobs else None
            token_id = sequence.tokens[number - sequence.num_generated]
            token = self.make_token(
                token_id, sequence.pieces[number], token_logprobs, request.options.top_tokens
            )
            request.emit(Piece(request.task, sequence.index, token, request.format))

    def make_token(self, token: int, text: str, token_logprobs: TokenLogprobs | None, num_top: int) -> Token:
        """Returns a generated token as a client gets it, with `num_top` of its alternatives."""
        special = not text and token in self.vocabulary.special
        if token_logprobs is None:
            return Token(token, text, special)
        logprob, best, values = token_logprobs
        top_tokens = self._top_tokens(best[:num_top], values)
        return Token(token, text, special, logprob, top_tokens, self._spelling(token, text))

    def completion(self, sequence: Sequence, index: int) -> Completion:
        """Returns the Completion of a finished sequence, as the request's answer number `index`."""
        request = sequence.request
        assert sequence.finish_reason and request.first_token is not None and request.admitted is not None
        options = request.options
        if sequence.detokenizer:
            sequence.pieces += sequence.detokenizer.rest()
        prefill = () if request.num_unscored else tuple(request.prefill)
        num_scored = len(sequence.logprobs) + len(prefill[1:])
        if sequence.detokenizer:
            text = "".join(sequence.pieces)
        else:
            text = request.text.text_of(sequence.new_tokens())
        seed = options.sampling.seed if options.sampling else None
        return Completion(
            task=request.task,
            index=index,
            text=text,
            tokens=_NewTokens(sequence, self),
            finish_reason=sequence.finish_reason,
            prompt_tokens=len(request.prompt),
            seed=seed,
            queue_seconds=request.admitted - request.submitted,
            first_token_seconds=request.first_token - request.submitted,
            warnings=request.warnings,
            prefill=prefill,
            format=request.format,
            num_logprobs=num_scored * (1 + options.top_tokens),
            truncation=_truncation_message(sequence),
        )

    def score(self, request: Request, logprobs: Tensor) -> None:
        """Scores the prompt's next unscored tokens. `logprobs` has a row for each of them."""
        start = len(request.prefill)
        prompt_tokens = request.prompt[start : start + len(logprobs)]
        rows, tokens = upload([range(len(logprobs)), prompt_tokens], logprobs.device)
        download = Download()
        read_logprobs = download_logprobs(download, logprobs, rows, tokens, request.options.top_tokens)
        download.start()
        for logprob, best, values in read_logprobs():
            self.add_to_prefill(request, logprob, self._top_tokens(best, values))

    def add_to_prefill(
        self, request: Request, logprob: float | None = None, top: tuple[Token, ...] = ()
    ) -> None:
        """Appends the prompt's next token to `request.prefill`, with its log-probability and alternatives."""
        assert request.prompt_pieces
        token = request.prompt[len(request.prefill)]
        text = next(request.prompt_pieces)
        special = token in self.vocabulary.special
        request.prefill.append(Token(token, text, special, logprob, top, self._spelling(token, text)))

    def _spelling(self, token: int, text: str) -> bytes:
        """Returns the token's own bytes, without its leading space where `text` has dropped that."""
        spelling = self.vocabulary.bytes_of(token)
        if text and spelling == b" " + text.encode():
            return spelling[1:]
        return spelling

    def _top_tokens(self, tokens: list[int], values: list[float]) -> tuple[Token, ...]:
        """Returns the likeliest tokens of one position as Tokens. `values` has their log-probabilities."""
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
        self._logprobs = sequence.logprobs
        self._detokenizer = sequence.request.text
        self._make_token = partial(outputs.make_token, num_top=sequence.request.options.top_tokens)

    def __len__(self) -> int:
        return len(self._tokens)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return tuple(self[place] for place in range(len(self))[index])
        if not self._pieces:
            self._pieces = list(self._detokenizer.pieces_of(self._tokens))
        token_logprobs = self._logprobs[index] if self._logprobs else None
        return self._make_token(self._tokens[index], self._pieces[index], token_logprobs)


def _truncation_message(sequence: Sequence) -> str | None:
    """Returns the message that says how a length or a stop string cut the answer short.

    None if the answer ended where its request meant it to.
    """
    options = sequence.request.options
    if sequence.finish_reason in ("eos_token", "timeout"):
        return None
    if sequence.finish_reason == "stop_sequence":
        if sequence.constraint:
            return "A stop string cut the text that the grammar wrote. Change stop."
        return None
    if options.unchosen_length:
        return options.unchosen_length
    if sequence.constraint and not _may_end(sequence.constraint, options.end_tokens):
        return "The answer reached its length before its grammar was complete. Raise max_new_tokens."
    return None


def _may_end(constraint: Constraint, end_tokens: tuple[int, ...]) -> bool:
    """Returns whether the grammar is complete, so that an end token may come next."""
    try:
        return bool(constraint.allowed()[end_tokens[0]])
    except RequestError:  # a dead end
        return False


def _finish_reason(sequence: Sequence, token: int, at_limit: bool) -> FinishReason:
    """Returns why this token ends the sequence. `at_limit` says that it reaches max_new_tokens."""
    options = sequence.request.options
    is_cut = at_limit and forced_tokens(options, sequence)  # a forced end is still a cut
    if token in options.end_tokens and not is_cut:
        return "eos_token"
    if token in options.stop_tokens:
        return "stop_sequence"
    return "length" if at_limit else "timeout"
