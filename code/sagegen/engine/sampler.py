"""Samples a token for each row of a batch, greedily or by that row's own sampling parameters.

A sampled row spends one uniform number from its own generator, which picks a token from the cumulative
distribution. So a seed gives the same text in any batch, and the device needs no generator.

This file gives each row to the cheapest form that suits it. The forms are in `kernels/torch/sampling.py` and
`kernels/triton/sampling.py`.
"""

from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sagegen.engine.sequence import Sampling
from sagegen.kernels.torch import sampling as forms
from sagegen.kernels.torch.sampling import (
    NOT_FINITE,
    SAMPLING,
    Draw,
    Samplings,
    TopScores,
    Uniforms,
    kept_probabilities,
)
from sagegen.kernels.transfer import upload
from sagegen.models.memory import SAMPLER_ROWS

__all__ = [
    "NOT_FINITE",
    "SAMPLING",
    "Draw",
    "TopScores",
    "kept_probabilities",
    "sample",
    "sampling_record",
]

_GREEDY = (0.0, 0, 1.0, 0.0, 1.0)
_MAX_TOP_K = 2**31 - 1  # a request may give any integer, and no vocabulary is wider
_CPU_SCORES = 1 << 17  # a CPU takes at least this many scores at once, so that narrow rows share its calls


def sampling_record(sampling: Sampling | None) -> tuple[float, int, float, float, float]:
    """Returns the parameters as one row of a SAMPLING array. None gives the row for greedy decoding."""
    if sampling is None:
        return _GREEDY
    top_k = min(sampling.top_k, _MAX_TOP_K)
    return sampling.temperature, top_k, sampling.top_p, sampling.min_p, sampling.typical_p


def sample(
    scores: Tensor,
    samplings: Samplings,
    uniforms: Uniforms,
    top: TopScores = torch.topk,
    draw: Draw | None = None,
) -> Tensor:
    """Returns each row's token, or NO_TOKEN or NOT_FINITE.

    `scores` is float32 [rows, vocabulary]. `draw` is the runner's fused sampler, if it has one. Nothing is
    read from a GPU, and no argument is changed.
    """
    if not np.count_nonzero(samplings["temperature"]):
        return forms.draw_greedy(scores)

    waiting = samplings["temperature"] > 0  # the rows that have no token yet
    if draw:
        tokens = draw(scores, samplings, uniforms)
        waiting &= samplings["typical_p"] < 1
    else:
        tokens = forms.draw_greedy(scores)
        unfiltered = waiting & forms.is_unfiltered(samplings)
        _redraw(forms.draw_unfiltered, unfiltered, tokens, scores, samplings, uniforms)
        waiting &= ~unfiltered
        if scores.is_cpu:  # only a CPU can find out at no cost that a shortlist was too short
            shortlisted = waiting & forms.suits_shortlist(samplings)
            _redraw(partial(forms.draw_from_shortlist, top), shortlisted, tokens, scores, samplings, uniforms)
            waiting &= ~shortlisted
    _redraw(forms.draw_sorted, waiting, tokens, scores, samplings, uniforms)
    return tokens


def _redraw(
    form: Draw, chosen: NDArray[np.bool_], tokens: Tensor,
    scores: Tensor, samplings: Samplings, uniforms: Uniforms,
) -> None:  # fmt: skip
    """Samples the `chosen` rows with `form`, a few at a time, and writes the results into `tokens`.

    A row that is marked NO_TOKEN or NOT_FINITE stays so.
    """
    rows_at_once = SAMPLER_ROWS
    if scores.is_cpu:
        rows_at_once = max(rows_at_once, _CPU_SCORES // scores.shape[1])
    chosen_rows = chosen.nonzero()[0]
    for first in range(0, len(chosen_rows), rows_at_once):
        rows = chosen_rows[first : first + rows_at_once]
        places: slice | Tensor = slice(int(rows[0]), int(rows[-1]) + 1)  # which copies no scores
        if rows[-1] - rows[0] >= len(rows):
            places = upload(rows, scores.device)
        drawn = form(scores[places], samplings[rows], uniforms[rows])
        before = tokens[places]
        tokens[places] = torch.where(before < 0, before, drawn)
