"""Adds a chosen token to a sequence, and reports what a sequence has come to."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from torch import Tensor

from sagegen.engine.logits_processors import forced_tokens
from sagegen.engine.sequence import Request, Sequence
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


Ranked = tuple[float, list[int], list[float]]  # a token's log-probability, then the best tokens and theirs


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

    def append(
        self, request: Request, sequence: Sequence, token: int, ranked: Ranked | None, now: float
    ) -> None:
        forced = bool(forced_tokens(request.options, sequence))
        reason = _finish_reason(request, sequence, token, forced, now)
        text = "" if _spells_last(request) else sequence.text.add(token, last=reason is not None)
        sequence.finish_reason = "stop_sequence" if sequence.text.stopped else reason
        if sequence.constraint and not forced and not sequence.finish_reason:
            sequence.constraint.advance(token)
        logprob, best, values = ranked or (None, [], [])
        top = self._top_tokens(best[: request.options.top_tokens], values) if best else ()
        sequence.tokens.append(token)
        special = token in self.vocabulary.special and not text
        sequence.generated.append(Token(token, text, special, logprob, top))

    def spelled(self, request: Request, beam: Sequence) -> Sequence:
        """A beam that is to be returned, with its text."""
        if not _spells_last(request):
            return beam
        text, generated = beam.text.fork(), []
        for count, token in enumerate(beam.generated, 1):
            own = text.add(token.id, last=count == len(beam.generated))
            generated.append(replace(token, text=own, special=token.special and not own))
        return replace(beam, generated=generated)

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


def _spells_last(request: Request) -> bool:
    """Most beams are dropped, and only a stop string needs their text before the end."""
    return request.options.beams > 1 and not request.options.stops


def _finish_reason(
    request: Request, sequence: Sequence, token: int, forced: bool, now: float
) -> FinishReason | None:
    options = request.options
    at_limit = len(sequence.generated) + 1 >= options.max_new_tokens
    if token in options.end_tokens and not (forced and at_limit):  # a forced end is still a cut
        return "eos_token"
    if token in options.stop_tokens:
        return "stop_sequence"
    if at_limit:
        return "length"
    return "timeout" if request.is_late(now) else None


def completion(request: Request, sequence: Sequence) -> Completion:
    assert (
        sequence.finish_reason is not None
        and request.first_token is not None
        and request.admitted is not None
    )
    sampling = request.options.sampling
    return Completion(
        request.task,
        sequence.index,
        "".join(token.text for token in sequence.generated),
        tuple(sequence.generated),
        sequence.finish_reason,
        len(request.prompt),
        sampling.seed if sampling else None,
        request.admitted - request.submitted,
        request.first_token - request.submitted,
        request.warnings,
        () if request.unscored else tuple(request.prefill),
        request.format,
    )
