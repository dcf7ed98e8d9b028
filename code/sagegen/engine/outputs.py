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
from sagegen.text.vocabulary import Vocabulary
from sagegen.types import Completion, FinishReason, Token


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
            sequence.pieces.append(sequence.text.add(token, last=sequence.finish_reason is not None))
            if sequence.text.stopped:
                sequence.finish_reason = "stop_sequence"
        if sequence.constraint and not sequence.finish_reason and not forced_tokens(options, sequence):
            sequence.constraint.advance(token)
        if ranked and options.logprobs:
            sequence.ranks.append(ranked)
        sequence.tokens.append(token)
        sequence.num_generated += 1

    def token(self, token: int, text: str, ranked: Ranked | None, top: int) -> Token:
        """A new token as a client gets it, with `top` of its alternatives."""
        special = not text and token in self.vocabulary.special
        if ranked is None:
            return Token(token, text, special)
        logprob, best, values = ranked
        return Token(token, text, special, logprob, self._top_tokens(best[:top], values))

    def completion(self, sequence: Sequence, index: int) -> Completion:
        """What a finished sequence has come to, as the request's answer number `index`."""
        request = sequence.request
        assert sequence.finish_reason and request.first_token is not None and request.admitted is not None
        options = request.options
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
        assert request.prompt_text
        token = request.prompt[len(request.prefill)]
        text = request.prompt_text.add(token, last=request.unscored == 1)
        request.prefill.append(Token(token, text, token in self.vocabulary.special, logprob, top))

    def _top_tokens(self, tokens: list[int], values: list[float]) -> tuple[Token, ...]:
        return tuple(
            Token(token, self.vocabulary.spell(token), token in self.vocabulary.special, value)
            for token, value in zip(tokens, values, strict=False)
        )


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
            self._pieces = self._text.pieces_of(self._tokens)
        ranked = self._ranks[index] if self._ranks else None
        return self._make_token(self._tokens[index], self._pieces[index], ranked)


def _finish_reason(sequence: Sequence, token: int, at_limit: bool) -> FinishReason:
    """Why the token is the sequence's last."""
    options = sequence.request.options
    is_cut = at_limit and forced_tokens(options, sequence)  # a forced end is still a cut
    if token in options.end_tokens and not is_cut:
        return "eos_token"
    if token in options.stop_tokens:
        return "stop_sequence"
    return "length" if at_limit else "timeout"
