"""The logits processors: penalties, bans and grammars, which change scores before a token is sampled.

They apply in transformers' order. The host works out which tokens each one touches, and the device changes
them for the whole batch at once.
"""

from array import array
from collections.abc import Sequence as Many

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from sagegen.engine.ngrams import positions_after
from sagegen.engine.sequence import GenerationOptions, Sequence
from sagegen.errors import RequestError
from sagegen.kernels.step import Ints
from sagegen.kernels.transfer import upload


class _SparseValues:
    """Collects values for some (row, token) places of the scores, to apply them all in one operation."""

    def __init__(self, scores: Tensor) -> None:
        self._scores = scores
        self._rows: list[int] = []
        self._tokens: list[ArrayLike] = []
        self._values: list[ArrayLike] = []
        self._counts: list[int] = []

    def __bool__(self) -> bool:
        return bool(self._rows)

    def add(self, row: int, tokens: Many[int] | Ints, values: ArrayLike) -> None:
        """Adds a value for each of these tokens of a row."""
        if len(tokens):
            self._rows.append(row)
            self._tokens.append(tokens)
            self._values.append(values)
            self._counts.append(len(tokens))

    def tensors(self) -> tuple[tuple[Tensor, Tensor], Tensor]:
        """Uploads what was added. Returns the (rows, tokens) that index the scores, and the values."""
        device = self._scores.device
        rows = upload(np.repeat(self._rows, self._counts), device)
        tokens = upload(np.concatenate(self._tokens), device)
        values = upload(np.concatenate(self._values, dtype=np.float32), device)
        return (rows, tokens), values


def process_logits(scores: Tensor, sequences: Many[Sequence]) -> dict[int, RequestError]:
    """Applies each sequence's penalties, bans and grammar to its row of `scores`, in place.

    `scores` is [sequences, vocabulary]. Returns the error of each row whose grammar is at a dead end.
    """
    penalized: list[int] = []
    restricted: list[int] = []
    banned_rows: list[int] = []
    banned_tokens: list[int] = []
    for row, sequence in enumerate(sequences):
        options = sequence.request.options
        if options.penalizes:
            penalized.append(row)
        if options.restricts:
            restricted.append(row)
        bans = options.banned_tokens
        if sequence.num_generated < options.min_new_tokens:
            bans += options.end_tokens
        if options.bans_by_history:
            bans += _banned_by_history(options, sequence)
        if bans:
            banned_tokens += bans
            banned_rows += [row] * len(bans)

    if penalized:
        _penalize(scores, {row: sequences[row] for row in penalized})
    if banned_rows:
        _ban(scores, banned_rows, banned_tokens)
    return _restrict(scores, {row: sequences[row] for row in restricted})


def forced_tokens(options: GenerationOptions, sequence: Sequence) -> tuple[int, ...]:
    """Returns the tokens of which one must come next, or () if this position forces none."""
    if options.forced_last_tokens and sequence.num_generated == options.max_new_tokens - 1:
        return options.forced_last_tokens
    if options.forced_first_token is not None and len(sequence.tokens) == 1:
        return (options.forced_first_token,)
    return ()


def _penalize(scores: Tensor, sequences: dict[int, Sequence]) -> None:
    """Applies the biases and the repetition, frequency and presence penalties. `sequences` is by row."""
    biased = _SparseValues(scores)
    repeated = _SparseValues(scores)
    counted = _SparseValues(scores)
    for row, sequence in sequences.items():
        options = sequence.request.options
        biased.add(row, options.biased_tokens, options.biases)
        phrase_ends = options.biased_phrases.after(sequence.tokens)
        if phrase_ends:
            last_tokens, phrase_biases = zip(*phrase_ends, strict=True)
            biased.add(row, last_tokens, phrase_biases)
        if options.repetition_penalty != 1:
            tokens = np.array(sequence.tokens)
            repeated.add(row, tokens, np.full(len(tokens), options.repetition_penalty))
        if options.frequency_penalty or options.presence_penalty:
            tokens, counts = np.unique(sequence.new_tokens(), return_counts=True)
            counted.add(row, tokens, counts * options.frequency_penalty + options.presence_penalty)

    if biased:
        places, biases = biased.tensors()
        scores.index_put_(places, biases, accumulate=True)  # several phrases may end in one token
    if repeated:
        places, penalties = repeated.tensors()
        old = scores[places]
        scores[places] = torch.where(old < 0, old * penalties, old / penalties)
    if counted:
        places, penalties = counted.tensors()
        scores[places] -= penalties


def _ban(scores: Tensor, rows: list[int], tokens: list[int]) -> None:
    """Sets the score of each (row, token) pair to -inf."""
    if scores.is_cpu:  # numpy does in one call what takes torch four
        scores.numpy()[rows, tokens] = -np.inf
        return
    places = upload(np.array([rows, tokens]), scores.device)
    scores.index_put_(places.unbind(), scores.new_full((), -torch.inf))


def _banned_by_history(options: GenerationOptions, sequence: Sequence) -> tuple[int, ...]:
    """Returns the tokens that may not come next, because of those that came before."""
    tokens = sequence.tokens
    banned = tuple(options.banned_phrases.after(tokens))
    beginning = 0
    if options.forced_first_token is not None and len(tokens) - sequence.num_generated == 1:
        beginning = 1  # the answer begins after the forced token
    if sequence.num_generated == beginning:
        banned += options.banned_first_tokens
    if options.no_repeat_ngram_size:
        banned += _repeating_tokens(tokens, tokens, options.no_repeat_ngram_size)
    if options.no_prompt_ngram_size:
        banned += _repeating_tokens(tokens, array("q", sequence.request.prompt), options.no_prompt_ngram_size)
    return banned


def _repeating_tokens(tokens: "array[int]", source: "array[int]", size: int) -> tuple[int, ...]:
    """Returns the tokens that, after `tokens`, would complete an n-gram of `size` which `source` has."""
    if len(tokens) < size - 1:
        return ()
    start = tokens[len(tokens) - size + 1 :]
    return tuple({source[position] for position in positions_after(source, start)})


def _restrict(scores: Tensor, sequences: dict[int, Sequence]) -> dict[int, RequestError]:
    """Leaves each row only its forced tokens, or else those that its grammar allows.

    `sequences` is by row. Returns the error of each row whose grammar is at a dead end.
    """
    forced = _SparseValues(scores)
    dead_ends = {}
    for row, sequence in sequences.items():
        tokens = forced_tokens(sequence.request.options, sequence)
        if tokens:
            forced.add(row, tokens, [0] * len(tokens))
        elif sequence.constraint:
            try:
                scores[row].masked_fill_(upload(~sequence.constraint.allowed(), scores.device), -torch.inf)
            except RequestError as error:
                scores[row].fill_(-torch.inf)
                dead_ends[row] = error
    if forced:
        places, zeros = forced.tensors()
        scores.index_fill_(0, places[0], -torch.inf).index_put_(places, zeros)
    return dead_ends
