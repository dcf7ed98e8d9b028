"""Samples a token for each row of a batch, greedily or by that row's own sampling parameters.

A sampled row spends one uniform number from its own generator, which picks a token from the cumulative
distribution. So a seed gives the same text in any batch, and the device needs no generator.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from sagegen.engine.sequence import Sampling
from sagegen.kernels.transfer import upload
from sagegen.models.plan import SAMPLER_ROWS

NO_TOKEN, NOT_FINITE = -1, -2  # in place of a token
_CANDIDATES = 256  # without top_k, the best tokens that are tried before the whole vocabulary is sorted
_TIES = 8  # top_k keeps the tokens that tie with its last

TopScores = Callable[[Tensor, int], tuple[Tensor, Tensor]]  # as torch.topk


def sample(
    scores: Tensor,
    samplings: Sequence[Sampling | None],
    uniforms: Sequence[float],
    top: TopScores = torch.topk,
) -> Tensor:
    """`scores` is [rows, vocabulary]. A row whose sampling is None is greedy. Nothing is read from a GPU."""
    if scores.is_cpu:  # numpy's argmax is several times faster than torch's
        tokens = torch.from_numpy(best := scores.numpy().argmax(1))
        if not any(samplings) and np.isfinite(scores.numpy()[range(len(best)), best]).all():
            return tokens  # after a step has emptied the processor's caches, each call of torch's is slow
        peaks = scores.gather(1, tokens[:, None])[:, 0]
    else:
        peaks, tokens = scores.max(1)

    sampled = {row: one for row, one in enumerate(samplings) if one is not None}
    # The short list of candidates may not be enough, which only a CPU can find out at no cost.
    from_best: Callable[..., Tensor] = partial(_draw_from_best, top)
    for draw in (_draw_unfiltered, *([from_best] if scores.is_cpu else []), _draw_from_all):
        suited = [row for row, sampling in sampled.items() if _suits(draw, sampling)]
        for first in range(0, len(suited), SAMPLER_ROWS):
            rows = suited[first : first + SAMPLER_ROWS]
            places = upload(rows, scores.device)
            targets = upload([uniforms[row] for row in rows], scores.device, torch.float64)
            drawn = draw(
                scores if len(rows) == len(scores) else scores[places],
                [sampled[row] for row in rows],
                targets,
            )
            tokens[places] = drawn
            for number, row in enumerate(rows):
                if draw is not from_best or drawn[number] != NO_TOKEN:
                    del sampled[row]
    return torch.where(peaks.isfinite(), tokens, torch.where(peaks < 0, NO_TOKEN, NOT_FINITE))


def kept_probabilities(
    best: Tensor, samplings: Sequence[Sampling], min_kept: int = 1, whole: Tensor | None = None
) -> Tensor:
    """The probabilities, not summing to 1, that temperature, top_k, top_p, min_p and typical_p leave.

    `best` is each row's highest scores in descending order. When it is not the whole vocabulary and a row has
    no top_k, `whole` must give all of the scores.
    """
    width = best.shape[1]
    table = [
        (
            one.temperature,
            min(max(one.top_k or width, min_kept), width) - 1,
            one.top_p,
            one.min_p,
            one.typical_p,
            not one.top_k,
        )
        for one in samplings
    ]
    columns = upload(table, best.device, torch.float64).T[:, :, None]
    temperature, last, top_p, min_p, typical_p, unbounded = columns

    weights = ((best.double() - best[:, :1]) / temperature).exp_()
    weights *= best >= best.gather(1, last.long())
    total = weights.sum(1, keepdim=True)
    if whole is not None and not all(one.top_k for one in samplings):
        everything = ((whole - best[:, :1]) / temperature.float()).exp_().sum(1, keepdim=True)
        total = torch.where(unbounded > 0, everything, total)
    probabilities: Tensor = weights / total

    kept = ((probabilities.cumsum(1) - probabilities < top_p) | (top_p == 1)) & (weights >= min_p)
    kept[:, :min_kept] = True
    probabilities *= kept
    if any(one.typical_p < 1 for one in samplings):
        probabilities *= _typical(probabilities, typical_p, min_kept) | (typical_p == 1)
    return probabilities


def _typical(probabilities: Tensor, mass: Tensor, min_kept: int) -> Tensor:
    """The tokens whose surprise is nearest to the entropy, until they make up `mass`."""
    probabilities = probabilities / probabilities.sum(1, keepdim=True)
    entropy = torch.special.entr(probabilities).sum(1, keepdim=True)
    distances: Tensor = (probabilities.log() + entropy).abs()
    nearest, order = distances.sort(1)
    last = (probabilities.gather(1, order).cumsum(1) < mass).sum(1, keepdim=True)
    return distances <= nearest.gather(1, last.clamp(min_kept - 1, distances.shape[1] - 1))


def _suits(draw: object, one: Sampling) -> bool:
    if draw is _draw_unfiltered:
        return (one.top_k, one.top_p, one.min_p, one.typical_p) == (0, 1, 0, 1)
    return draw is _draw_from_all or (one.top_k <= _CANDIDATES and (one.top_k > 0 or one.typical_p == 1))


def _draw_unfiltered(scores: Tensor, samplings: Sequence[Sampling], uniforms: Tensor) -> Tensor:
    temperatures = upload([[one.temperature] for one in samplings], scores.device, scores.dtype)
    return _pick(((scores - scores.amax(1, keepdim=True)) / temperatures).exp_(), uniforms)


def _draw_from_best(
    top: TopScores, scores: Tensor, samplings: Sequence[Sampling], uniforms: Tensor
) -> Tensor:
    """NO_TOKEN for a row whose filters keep more than the candidates."""
    best, tokens = top(
        scores, min(max(one.top_k or _CANDIDATES for one in samplings) + _TIES, scores.shape[1])
    )
    probabilities = kept_probabilities(best, samplings, whole=scores)
    return torch.where(probabilities[:, -1] > 0, NO_TOKEN, _pick_token(probabilities, tokens, uniforms))


def _draw_from_all(scores: Tensor, samplings: Sequence[Sampling], uniforms: Tensor) -> Tensor:
    best, tokens = scores.sort(dim=1, descending=True)
    probabilities = kept_probabilities(best, samplings)
    return _pick(torch.empty_like(probabilities).scatter_(1, tokens, probabilities), uniforms)


def _pick_token(probabilities: Tensor, tokens: Tensor, uniforms: Tensor) -> Tensor:
    """Picks in the order of token ids: the order of tied scores depends on how many were sorted."""
    tokens, order = tokens.sort(1)
    return tokens.gather(1, _pick(probabilities.gather(1, order), uniforms)[:, None])[:, 0]


def _pick(weights: Tensor, uniforms: Tensor) -> Tensor:
    sums = weights.cumsum(1, dtype=torch.float64)
    places = torch.searchsorted(sums, (1 - uniforms[:, None]) * sums[:, -1:])[:, 0]
    return places.clamp_max(sums.shape[1] - 1)  # a row that is not finite points past the end
