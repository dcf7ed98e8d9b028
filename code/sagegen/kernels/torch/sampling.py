"""The torch forms of sampling: what each filter keeps, and the token that a uniform number picks from that.

The uniform number u picks the token at 1 - u of the kept tokens' cumulative distribution, in the order of
their ids. top_k keeps every token that ties with its last. Of those that tie at top_p's edge, the lowest ids
are kept, as many as it needs.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sagegen.kernels.transfer import upload

# These stand in place of a token.
NO_TOKEN = -1  # every score is -inf
NOT_FINITE = -2  # a score is NaN or +inf
# A row's parameters. A temperature of 0 is greedy, and a top_k of 0 is off.
SAMPLING = np.dtype(
    [("temperature", "f8"), ("top_k", "i8"), ("top_p", "f8"), ("min_p", "f8"), ("typical_p", "f8")]
)
_CANDIDATES = 256  # without top_k, the best tokens that a shortlist holds
_TIES = 8  # its further places, for tokens that tie with the last

Samplings = NDArray[Any]  # of SAMPLING, one for each row
Uniforms = NDArray[np.float64]
Draw = Callable[[Tensor, Samplings, Uniforms], Tensor]  # from scores [rows, vocabulary] to tokens [rows]
TopScores = Callable[[Tensor, int], tuple[Tensor, Tensor]]  # as torch.topk


def draw_greedy(scores: Tensor) -> Tensor:
    """Returns each row's best token, or NO_TOKEN or NOT_FINITE. The other forms mark no such rows."""
    if scores.is_cpu:  # after a step has emptied the processor's caches, each call of torch's is slow
        values = scores.numpy()
        best = values.argmax(1)
        highest = values[np.arange(len(best)), best]
        if np.isfinite(highest).all():
            return torch.from_numpy(best)
    peaks, tokens = scores.max(1)
    return torch.where(peaks.isfinite(), tokens, torch.where(peaks < 0, NO_TOKEN, NOT_FINITE))


def is_unfiltered(samplings: Samplings) -> NDArray[np.bool_]:
    """Returns a mask of the rows that have no filter, and so suit `draw_unfiltered`."""
    keeps_all: NDArray[np.bool_] = (samplings["top_k"] == 0) & (samplings["top_p"] == 1)
    keeps_all &= (samplings["min_p"] == 0) & (samplings["typical_p"] == 1)
    return keeps_all


def draw_unfiltered(scores: Tensor, samplings: Samplings, uniforms: Uniforms) -> Tensor:
    """Samples a token for each row with its temperature alone, which needs no sort."""
    temperatures = upload(samplings["temperature"][:, None].astype(np.float32), scores.device)
    weights = (scores - scores.amax(1, keepdim=True)).div_(temperatures).exp_()
    return _pick(weights, uniforms)


def suits_shortlist(samplings: Samplings) -> NDArray[np.bool_]:
    """Returns a mask of the rows that `draw_from_shortlist` may try.

    Without top_k, typical_p needs every token's probability.
    """
    top_k = samplings["top_k"]
    return np.where(top_k > 0, top_k <= _CANDIDATES, samplings["typical_p"] == 1)


def draw_from_shortlist(top: TopScores, scores: Tensor, samplings: Samplings, uniforms: Uniforms) -> Tensor:
    """Samples a token for each row on a CPU, sorting only its best tokens.

    A row whose filters may keep other tokens too is then sorted whole.
    """
    top_k = samplings["top_k"]
    width = int(np.where(top_k > 0, top_k, _CANDIDATES).max()) + _TIES
    if width >= scores.shape[1]:
        return draw_sorted(scores, samplings, uniforms)
    tokens = torch.from_numpy(np.sort(top(scores, width)[1].numpy()))  # `top` gives ties in any order
    best, order = _sort_descending(scores.gather(1, tokens))
    probabilities = kept_probabilities(best, samplings, whole=scores)
    drawn = tokens.gather(1, _pick_unsorted(probabilities, order, uniforms)[:, None])[:, 0]

    # Tokens outside the list may tie with its lowest score, so no filter's edge may lie there.
    shortlist = best.numpy()
    is_lowest = (shortlist == shortlist[:, -1:]) & (shortlist > -np.inf)
    overflows = (is_lowest & (probabilities.numpy() > 0)).any(1)
    overflows |= (top_k > 0) & is_lowest[np.arange(len(shortlist)), top_k - 1]
    if overflows.any():
        rows = torch.from_numpy(overflows)
        drawn[rows] = draw_sorted(scores[rows], samplings[overflows], uniforms[overflows])
    return drawn


def draw_sorted(scores: Tensor, samplings: Samplings, uniforms: Uniforms) -> Tensor:
    """Samples a token for each row by sorting the whole vocabulary, which suits any filter."""
    best, order = _sort_descending(scores)
    return _pick_unsorted(kept_probabilities(best, samplings), order, uniforms)


def kept_probabilities(
    best: Tensor, samplings: Samplings, min_kept: int = 1, whole: Tensor | None = None
) -> Tensor:
    """Returns the probabilities that temperature, top_k, top_p, min_p and typical_p leave, unnormalized.

    `best` is each row's highest scores in descending order. When it is not the whole vocabulary and a row has
    no top_k, `whole` must give all of the scores.
    """
    width = best.shape[1]
    has_top_k = samplings["top_k"] > 0
    counts = np.where(has_top_k, np.minimum(np.maximum(samplings["top_k"], min_kept), width), width)
    table = [samplings[name] for name in ("temperature", "top_p", "min_p", "typical_p")]
    columns = upload(np.array([*table, counts - 1, has_top_k])[:, :, None], best.device)
    temperature, top_p, min_p, typical_p, last, is_bounded = columns

    weights = (best.double() - best[:, :1]).div_(temperature).exp_()
    weights *= best >= best.gather(1, last.long())
    total = weights.sum(1, keepdim=True)
    if whole is not None and not has_top_k.all():
        whole_total = (whole - best[:, :1]).div_(temperature.float()).exp_().sum(1, keepdim=True)
        total = torch.where(is_bounded > 0, total, whole_total)

    kept = (weights.cumsum(1).sub_(weights) < top_p * total) | (top_p == 1)
    kept &= weights >= min_p
    kept[:, :min_kept] = True
    probabilities = weights.div_(total).mul_(kept)
    if (samplings["typical_p"] < 1).any():
        probabilities *= _typical_mask(probabilities, typical_p, min_kept) | (typical_p == 1)
    return probabilities


def _sort_descending(scores: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each row's scores in descending order, and their columns. Ties keep their order."""
    if not scores.is_cpu:
        return scores.sort(dim=1, descending=True, stable=True)
    # numpy sorts integers faster than torch sorts floats. Each holds a score's rank above its column.
    bits = (0 - scores.numpy()).view(np.int32)  # the subtraction also makes both zeros alike
    keys = (bits ^ ((bits >> 31) & 0x7FFFFFFF)).astype(np.int64)
    keys <<= 32
    keys |= np.arange(scores.shape[1])
    keys.sort(1)
    keys &= 0xFFFFFFFF
    order = torch.from_numpy(keys)
    return scores.gather(1, order), order


def _typical_mask(probabilities: Tensor, mass: Tensor, min_kept: int) -> Tensor:
    """Returns typical_p's mask: the tokens with a surprise nearest the entropy, until they make up `mass`."""
    probabilities = probabilities / probabilities.sum(1, keepdim=True)
    entropy = torch.special.entr(probabilities).sum(1, keepdim=True)
    distances: Tensor = (probabilities.log() + entropy).abs()
    nearest, order = distances.sort(1)
    last = (probabilities.gather(1, order).cumsum(1) < mass).sum(1, keepdim=True)
    return distances <= nearest.gather(1, last.clamp(min_kept - 1, distances.shape[1] - 1))


def _pick_unsorted(probabilities: Tensor, order: Tensor, uniforms: Uniforms) -> Tensor:
    """Undoes the sort that gave `order`, and picks a column."""
    return _pick(torch.empty_like(probabilities).scatter_(1, order, probabilities), uniforms)


def _pick(weights: Tensor, uniforms: Uniforms) -> Tensor:
    """Returns each row's column at 1 - u of its cumulative weight. `weights` may be overwritten."""
    sums = weights.double().cumsum_(1)
    points = upload(1 - uniforms[:, None], weights.device) * sums[:, -1:]
    places = torch.searchsorted(sums, points)[:, 0]
    return places.clamp_max(sums.shape[1] - 1)  # a row that is not finite points past the end
