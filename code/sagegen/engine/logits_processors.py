"""The logits processors: penalties, bans and grammars, which change scores before a token is sampled.

They apply in transformers' order. The host works out which tokens each one touches, and the device changes
them for the whole batch at once.
"""

from collections.abc import Sequence as Many

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from sagegen.engine.ngrams import Tokens, positions_after
from sagegen.engine.sequence import GenerationOptions, Sequence
from sagegen.errors import RequestError
from sagegen.kernels.transfer import upload

Row = tuple[GenerationOptions, Sequence]


class _Entries:
    """Places in the scores, with a number for each."""

    def __init__(self, scores: Tensor) -> None:
        self._scores = scores
        self._rows: list[int] = []
        self._tokens: list[Many[int] | Tokens] = []
        self._values: list[ArrayLike] = []

    def __bool__(self) -> bool:
        return bool(self._rows)

    def add(self, row: int, tokens: Many[int] | Tokens, values: ArrayLike) -> None:
        """`values` has a number for each token."""
        if len(tokens):
            self._rows.append(row)
            self._tokens.append(tokens)
            self._values.append(values)

    def tensors(self) -> tuple[tuple[Tensor, Tensor], Tensor]:
        columns = (
            np.repeat(self._rows, list(map(len, self._tokens))),
            np.concatenate(self._tokens),
            np.concatenate(self._values, dtype=np.float32),
        )
        rows, tokens, values = (upload(column, self._scores.device) for column in columns)
        return (rows, tokens), values


def process_logits(scores: Tensor, rows: Many[Row]) -> dict[int, RequestError]:
    """Changes `scores` [rows, vocabulary] in place. Returns the rows whose grammar has hit a dead end."""
    biased, repeated, counted, banned = (_Entries(scores) for _ in range(4))
    for row, (options, sequence) in enumerate(rows):
        biased.add(row, options.biased_tokens, options.biases)
        if options.repetition_penalty != 1:
            repeated.add(
                row, np.array(sequence.tokens), np.full(len(sequence.tokens), options.repetition_penalty)
            )
        if (options.frequency_penalty or options.presence_penalty) and sequence.generated:
            tokens, counts = np.unique(sequence.tokens[-len(sequence.generated) :], return_counts=True)
            counted.add(row, tokens, counts * options.frequency_penalty + options.presence_penalty)
        bans = _banned(options, sequence)
        banned.add(row, bans, [-np.inf] * len(bans))

    if biased:
        places, biases = biased.tensors()
        scores[places] += biases
    if repeated:
        places, penalties = repeated.tensors()
        old = scores[places]
        scores[places] = torch.where(old < 0, old * penalties, old / penalties)
    if counted:
        places, penalties = counted.tensors()
        scores[places] -= penalties
    if banned:
        scores.index_put_(*banned.tensors())

    dead_ends = {}
    for row, (options, sequence) in enumerate(rows):
        if forced := forced_tokens(options, sequence):
            scores[row].fill_(-torch.inf).index_fill_(0, upload(forced, scores.device), 0)
        elif sequence.constraint:
            try:
                scores[row].masked_fill_(upload(~sequence.constraint.allowed(), scores.device), -torch.inf)
            except RequestError as error:
                scores[row].fill_(-torch.inf)
                dead_ends[row] = error
    return dead_ends


def only_bans(options: GenerationOptions, sequence: Sequence) -> bool:
    """Whether each token that the processors allow keeps its score."""
    penalized = options.repetition_penalty != 1 or options.frequency_penalty or options.presence_penalty
    return not (penalized or options.biases or forced_tokens(options, sequence))


def forced_tokens(options: GenerationOptions, sequence: Sequence) -> tuple[int, ...]:
    """The only tokens that may come next, if the position has any."""
    if options.forced_last_tokens and len(sequence.generated) == options.max_new_tokens - 1:
        return options.forced_last_tokens
    if options.forced_first_token is not None and len(sequence.tokens) == 1:
        return (options.forced_first_token,)
    return ()


def _banned(options: GenerationOptions, sequence: Sequence) -> list[int]:
    banned, count = list(options.banned_tokens), len(sequence.generated)
    if count < options.min_new_tokens:
        banned += options.end_tokens
    # A forced first token moves the beginning one on.
    if count == (options.forced_first_token is not None and len(sequence.tokens) - count == 1):
        banned += options.banned_first_tokens
    banned += options.banned_phrases.completions(sequence.tokens)
    if 0 < (size := options.no_repeat_ngram_size) <= len(sequence.tokens):
        tokens = np.array(sequence.tokens)
        banned += tokens[positions_after(tokens, tokens[len(tokens) - size + 1 :])].tolist()
    return banned
