"""Samples every row of a batch in four launches and three readings of its scores, with no sort.

top_k and top_p each keep the scores down to an edge: the highest score at which the tokens so far reach a
target, in number or in weight. Each row is cut into parts, so that a single row still has many programs.

1. `_survey` finds each part's peak, and measures what lies at or above each of 32 pivots, which are scores
   from the row itself. That brackets the edge between two of them.
2. `_survey` runs again, with pivots spread evenly over that bracket. Few scores lie in the new one.
3. `_shortlist` copies those out, and sums the weights above them.
4. `_pick` finds the edge in the shortlist, then the part in which the uniform number falls, and the token.

The surveys are in float32, and only narrow the search. All that decides a token is a sum of weights that were
rounded to integers, which is exact in any order. So no token depends on the batch or on the tiles.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from sagegen.kernels.torch.sampling import NO_TOKEN, NOT_FINITE, Samplings, Uniforms
from sagegen.kernels.transfer import upload
from sagegen.kernels.triton.target import INTERPRETED

_TEMPERATURE, _TOP_K, _TOP_P, _MIN_P, _UNIFORM, _SETTINGS = map(tl.constexpr, range(6))  # a row's columns
# A part's sums: the weight of all its scores, of those above the shortlist, and of those among them that
# min_p keeps; and the length of its shortlist.
_TOTAL, _ABOVE, _KEPT_ABOVE, _LISTED, _SUMS = map(tl.constexpr, range(5))
_NO_TOKEN = tl.constexpr(NO_TOKEN)
_NOT_FINITE = tl.constexpr(NOT_FINITE)
_INF = tl.constexpr(math.inf)
_LOG2_E = tl.constexpr(math.log2(math.e))
_PIVOTS = tl.constexpr(32)  # of a survey. The first is -inf, and so measures the whole row
_WAYS = tl.constexpr(8)  # the scores that each round of the search in a shortlist tries
_LANES = tl.constexpr(128)  # a program's threads
_SLACK = tl.constexpr(3e-5)  # more than a survey's relative error, so that its bracket holds the edge
_BITS = tl.constexpr(42)  # of a weight, below the peak's. An int64 holds the sum for 2 million tokens
_PEAK_WEIGHT = tl.constexpr(float(2**_BITS.value))
# These differ from step to step, and Triton would compile again for each alignment.
_UNALIGNED = ["Scores", "stride"]


@dataclass(frozen=True)
class Tiles:
    """How a row of scores is shared among programs."""

    parts: int  # of a row, at most
    scores: int  # that a program reads at once


GPU_TILES = Tiles(16, 1024)
_DEFAULT_TILES = (
    Tiles(1, 16384) if INTERPRETED else GPU_TILES
)  # the interpreter takes milliseconds for a tile


def draw(scores: Tensor, samplings: Samplings, uniforms: Uniforms, tiles: Tiles = _DEFAULT_TILES) -> Tensor:
    """Returns each row's token, or NO_TOKEN or NOT_FINITE, as the torch forms do. It ignores typical_p."""
    rows, vocabulary = scores.shape
    if scores.stride(1) != 1:
        scores = scores.contiguous()
    tile = min(tiles.scores, max(triton.next_power_of_2(vocabulary), _LANES.value))
    parts = min(tiles.parts, triton.next_power_of_2(triton.cdiv(vocabulary, tile)))
    part = triton.cdiv(vocabulary, parts * tile) * tile
    sizes = {"VOCABULARY": vocabulary, "PARTS": parts, "PART": part, "TILE": tile}

    top_k = np.where(samplings["top_k"] < vocabulary, samplings["top_k"], 0)
    columns = samplings["temperature"], top_k, samplings["top_p"], samplings["min_p"], uniforms
    settings = upload(np.column_stack(columns), scores.device)
    peaks = scores.new_empty(rows, parts)
    pivots = scores.new_empty(rows, 2, _PIVOTS.value)  # of each survey
    amounts = scores.new_empty(rows, 2, parts, _PIVOTS.value)
    shortlists = scores.new_empty(rows, parts, part)  # each part fills the start of its own
    sums = scores.new_empty(rows, _SUMS.value, parts, dtype=torch.int64)
    tokens = scores.new_empty(rows, dtype=torch.int64)

    inputs = scores, scores.stride(0), settings, peaks
    for survey in range(2):
        _survey[rows, parts](*inputs, pivots, amounts, SURVEY=survey, **sizes)
    _shortlist[rows, parts](*inputs, pivots, amounts, shortlists, sums, **sizes)
    _pick[(rows,)](*inputs, shortlists, sums, tokens, WIDTH=max(tile // parts, _LANES.value), **sizes)
    return tokens


@triton.jit(do_not_specialize=_UNALIGNED)
def _survey(
    Scores: tl.tensor, stride: tl.tensor, Settings: tl.tensor, Peaks: tl.tensor, Pivots: tl.tensor,
    Amounts: tl.tensor, SURVEY: tl.constexpr, VOCABULARY: tl.constexpr, PARTS: tl.constexpr,
    PART: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Measures a part's amount at or above each pivot: a count for top_k, or else a weight under its peak."""
    row = tl.program_id(0).to(tl.int64)
    part = tl.program_id(1)
    scores = Scores + row * stride
    settings = Settings + row * _SETTINGS
    number = tl.arange(0, _PIVOTS)
    searches = _has_edge(settings)
    if SURVEY == 0:
        pivots = _read_scores(scores, number * VOCABULARY // _PIVOTS, VOCABULARY)
    else:
        if not searches:
            return
        row_peak = tl.max(tl.load(Peaks + row * PARTS + tl.arange(0, PARTS)), 0)
        if tl.abs(row_peak) == _INF:
            return
        low, high = _bracket(settings, Peaks, Pivots, Amounts, row, 0, PARTS)
        low = tl.maximum(low, row_peak - _BITS / _scale(settings))  # lower scores weigh nothing
        high = tl.maximum(tl.minimum(high, row_peak), low)
        pivots = tl.minimum(low + (high - low) / (_PIVOTS - 2) * (number - 1), high)
        pivots = tl.where(number == _PIVOTS - 1, high, pivots)
    pivots = tl.where(number == 0, -_INF, pivots)

    # Each thread has a peak and amounts of its own, so none waits for another before the end.
    scale = _scale(settings)
    counts = tl.load(settings + _TOP_K) > 0
    tokens = part * PART + _by_lane(TILE)
    end = tl.minimum((part + 1) * PART, VOCABULARY)
    peaks = tl.full([_LANES], -_INF, tl.float32)
    amounts = tl.zeros([_PIVOTS, _LANES], tl.float32)
    next_scores = _read_scores(scores, tokens, end)
    for first in range(0, PART, TILE):
        x = next_scores
        next_scores = _read_scores(scores, tokens + first + TILE, end)  # arrives while this tile is measured
        earlier_peaks = peaks
        peaks = tl.maximum(peaks, tl.max(x, 0))
        if searches:
            amounts *= _amount(earlier_peaks, peaks, scale, counts)[None, :]
            reaches = (x[None, :, :] >= pivots[:, None, None]).to(tl.float32)
            amounts += tl.sum(reaches * _amount(x, peaks[None, :], scale, counts)[None, :, :], 1)
    peak = tl.max(peaks, 0)
    if SURVEY == 0:
        tl.store(Peaks + row * PARTS + part, peak)
    if searches:
        totals = tl.sum(amounts * _amount(peaks, peak, scale, counts)[None, :], 1)
        tl.store(Amounts + ((row * 2 + SURVEY) * PARTS + part) * _PIVOTS + number, totals)
        if part == 0:
            tl.store(Pivots + (row * 2 + SURVEY) * _PIVOTS + number, pivots)


@triton.jit
def _bracket(
    settings: tl.tensor, Peaks: tl.tensor, Pivots: tl.tensor, Amounts: tl.tensor, row: tl.tensor,
    SURVEY: tl.constexpr, PARTS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Returns the nearest pivots of a finished survey with low <= edge < high.

    The edge is top_k's if the row has one, or else top_p's.
    """
    part = tl.arange(0, PARTS)
    number = tl.arange(0, _PIVOTS)
    top_k = tl.load(settings + _TOP_K).to(tl.float32)
    peaks = tl.load(Peaks + row * PARTS + part)
    rescales = _amount(peaks, tl.max(peaks, 0), _scale(settings), top_k > 0)
    by_part = tl.load(Amounts + ((row * 2 + SURVEY) * PARTS + part[:, None]) * _PIVOTS + number[None, :])
    amounts = tl.sum(by_part * rescales[:, None], 0)
    target = tl.where(top_k > 0, top_k, tl.load(settings + _TOP_P).to(tl.float32) * tl.max(amounts, 0))
    pivots = tl.load(Pivots + (row * 2 + SURVEY) * _PIVOTS + number)
    low = tl.max(tl.where(amounts > target * (1 + _SLACK), pivots, -_INF), 0)
    high = tl.min(tl.where(amounts < target * (1 - _SLACK), pivots, _INF), 0)
    return low, high


@triton.jit(do_not_specialize=_UNALIGNED)
def _shortlist(
    Scores: tl.tensor, stride: tl.tensor, Settings: tl.tensor, Peaks: tl.tensor, Pivots: tl.tensor,
    Amounts: tl.tensor, Shortlists: tl.tensor, Sums: tl.tensor, VOCABULARY: tl.constexpr,
    PARTS: tl.constexpr, PART: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Copies out a part's scores that lie in the bracket, and writes the part's sums."""
    row = tl.program_id(0).to(tl.int64)
    part = tl.program_id(1)
    scores = Scores + row * stride
    settings = Settings + row * _SETTINGS
    peak = tl.max(tl.load(Peaks + row * PARTS + tl.arange(0, PARTS)), 0)
    if (tl.load(settings + _TEMPERATURE) == 0) | (tl.abs(peak) == _INF):
        return
    searches = _has_edge(settings)
    low = tl.full([], -_INF, tl.float32)
    high = low
    if searches:
        low, high = _bracket(settings, Peaks, Pivots, Amounts, row, 1, PARTS)
        high = tl.where(tl.load(settings + _TOP_K) > 0, _INF, high)  # top_p's edge may be any of the k

    scale = _scale(settings)
    lightest = _min_p_weight(settings)
    shortlist = Shortlists + (row * PARTS + part) * PART
    total = tl.zeros([_LANES], tl.int64)
    above = tl.zeros([_LANES], tl.int64)
    kept_above = tl.zeros([_LANES], tl.int64)
    length = tl.zeros([], tl.int32)
    for first in range(0, PART, TILE):
        x = _read_scores(scores, part * PART + first + _by_lane(TILE), VOCABULARY)
        weights = _weight(x, peak, scale)
        total += tl.sum(weights, 0)
        above += tl.sum(tl.where(x >= high, weights, 0), 0)
        kept_above += tl.sum(tl.where((x >= high) & (weights >= lightest), weights, 0), 0)
        if searches:
            listed = ((x >= low) & (x < high) & (weights > 0)).to(tl.int32)
            counts = tl.sum(listed, 0)  # by lane
            starts = length + tl.cumsum(counts, 0) - counts
            tl.store(shortlist + starts[None, :] + tl.cumsum(listed, 0) - 1, x, listed > 0)
            length += tl.sum(counts, 0)
    sums = Sums + row * _SUMS * PARTS + part
    tl.store(sums + _TOTAL * PARTS, tl.sum(total, 0))
    tl.store(sums + _ABOVE * PARTS, tl.sum(above, 0))
    tl.store(sums + _KEPT_ABOVE * PARTS, tl.sum(kept_above, 0))
    tl.store(sums + _LISTED * PARTS, length.to(tl.int64))


@triton.jit(do_not_specialize=_UNALIGNED)
def _pick(
    Scores: tl.tensor, stride: tl.tensor, Settings: tl.tensor, Peaks: tl.tensor, Shortlists: tl.tensor,
    Sums: tl.tensor, Tokens: tl.tensor, VOCABULARY: tl.constexpr, PARTS: tl.constexpr, PART: tl.constexpr,
    TILE: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Writes a row's token. Of the scores, it reads only the part that holds it."""
    row = tl.program_id(0).to(tl.int64)
    part = tl.arange(0, PARTS)
    scores = Scores + row * stride
    settings = Settings + row * _SETTINGS
    peaks = tl.load(Peaks + row * PARTS + part)
    peak = tl.max(peaks, 0)
    if tl.abs(peak) == _INF:
        token = tl.where(peak < 0, _NO_TOKEN, _NOT_FINITE)
    elif tl.load(settings + _TEMPERATURE) == 0:
        start = tl.min(tl.where(peaks == peak, part, PARTS), 0) * PART
        token = _first_with_score(scores, start, peak, VOCABULARY, PART, TILE)
    else:
        shortlists = Shortlists + (row * PARTS + part) * PART
        sums = Sums + row * _SUMS * PARTS + part
        edge, ties, weights = _apply_filters(settings, shortlists, sums, peak, VOCABULARY, PARTS, WIDTH)
        point = _share(1 - tl.load(settings + _UNIFORM), tl.sum(weights, 0))
        is_earlier = _sums_before(weights) + weights < point
        chosen = tl.sum(is_earlier.to(tl.int32), 0)
        point -= tl.sum(tl.where(is_earlier, weights, 0), 0)
        part_ties = tl.sum(tl.where(part == chosen, ties, 0), 0)
        token = _token_at(scores, settings, chosen * PART, point, peak, edge, part_ties, VOCABULARY, TILE)
    tl.store(Tokens + row, token.to(tl.int64))


@triton.jit
def _first_with_score(
    scores: tl.tensor, start: tl.tensor, score: tl.tensor, VOCABULARY: tl.constexpr, PART: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Returns the lowest token with that score, in the part that begins at `start`."""
    found = tl.full([TILE], VOCABULARY, tl.int32)
    for first in range(0, PART, TILE):
        tokens = start + first + tl.arange(0, TILE)
        found = tl.where(_read_scores(scores, tokens, VOCABULARY) == score, tl.minimum(found, tokens), found)
    return tl.min(found, 0)


@triton.jit
def _apply_filters(
    settings: tl.tensor, shortlists: tl.tensor, sums: tl.tensor, peak: tl.tensor, VOCABULARY: tl.constexpr,
    PARTS: tl.constexpr, WIDTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Applies the filters. Returns the edge, and for each part its kept ties there and its kept weight.

    `shortlists` and `sums` have a pointer for each part. WIDTH scores of each are read at once.
    """
    scale = _scale(settings)
    lightest = _min_p_weight(settings)
    lengths = tl.load(sums + _LISTED * PARTS).to(tl.int32)
    top_k = tl.load(settings + _TOP_K).to(tl.int64)
    top_p = tl.load(settings + _TOP_P)
    total = tl.sum(tl.load(sums + _TOTAL * PARTS), 0)
    edge = tl.full([], -_INF, tl.float32)
    most_ties = tl.full([], VOCABULARY, tl.int64)
    if top_k > 0:
        edge, _ = _find_edge(shortlists, lengths, top_k, peak, scale, True, WIDTH)
        heavier, ties = _sum_to_edge(shortlists, lengths, edge, peak, scale, 0, WIDTH)
        total = tl.sum(heavier + ties * _weight(edge, peak, scale), 0)
    if top_p < 1:
        target = _share(top_p, total) - tl.sum(tl.load(sums + _ABOVE * PARTS), 0)
        edge, heavier_weight = _find_edge(shortlists, lengths, target, peak, scale, False, WIDTH)
        most_ties = tl.cdiv(target - heavier_weight, _weight(edge, peak, scale))

    weights, ties = _sum_to_edge(shortlists, lengths, edge, peak, scale, lightest, WIDTH)
    ties = tl.minimum(tl.maximum(most_ties - _sums_before(ties), 0), ties)
    weights += ties * _weight(edge, peak, scale) + tl.load(sums + _KEPT_ABOVE * PARTS)
    return edge, ties.to(tl.int32), weights


@triton.jit
def _find_edge(
    shortlists: tl.tensor, lengths: tl.tensor, target: tl.tensor, peak: tl.tensor, scale: tl.tensor,
    COUNTS: tl.constexpr, WIDTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Returns the highest listed score at which the amount reaches `target`, and the amount above it.

    If none does, that is the lowest. It searches the floats' bits, and so ends on one score within 11 rounds.
    """
    longest = tl.max(lengths, 0)
    lowest = tl.full([lengths.shape[0], WIDTH], _INF, tl.float32)
    highest = tl.full([lengths.shape[0], WIDTH], -_INF, tl.float32)
    first = tl.zeros([], tl.int32)
    while first < longest:
        x = _read_listed(shortlists, lengths, first, WIDTH)
        lowest = tl.minimum(lowest, tl.where(x > -_INF, x, _INF))
        highest = tl.maximum(highest, x)
        first += WIDTH
    low = _rank_of(tl.min(tl.min(lowest, 1), 0))
    high = _rank_of(tl.max(tl.max(highest, 1), 0))

    amount_above = tl.zeros([], tl.int64)
    while low < high:
        ranks = tl.minimum(low + tl.cdiv(high - low, _WAYS) * tl.arange(1, _WAYS + 1), high)
        pivots = _score_of(ranks)[:, None, None]
        by_column = tl.zeros([_WAYS, WIDTH], tl.int64)
        first = tl.zeros([], tl.int32)
        while first < longest:
            x = _read_listed(shortlists, lengths, first, WIDTH)[None, :, :]
            if COUNTS:
                by_column += tl.sum((x >= pivots).to(tl.int32), 1)
            else:
                by_column += tl.sum(tl.where(x >= pivots, _weight(x, peak, scale), 0), 1)
            first += WIDTH
        amounts = tl.sum(by_column, 1)
        low = tl.max(tl.where(amounts >= target, ranks, low), 0)
        high = tl.min(tl.where(amounts >= target, high, ranks - 1), 0)
        amount_above = tl.max(tl.where(amounts >= target, amount_above, amounts), 0)
    return _score_of(low), amount_above


@triton.jit
def _sum_to_edge(
    shortlists: tl.tensor, lengths: tl.tensor, edge: tl.tensor, peak: tl.tensor, scale: tl.tensor,
    lightest: tl.tensor, WIDTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Returns each shortlist's weight above the edge, and its number of ties at the edge.

    Weights under `lightest` are left out.
    """
    heavier = tl.zeros([lengths.shape[0], WIDTH], tl.int64)
    ties = tl.zeros([lengths.shape[0], WIDTH], tl.int32)
    longest = tl.max(lengths, 0)
    first = tl.zeros([], tl.int32)
    while first < longest:
        x = _read_listed(shortlists, lengths, first, WIDTH)
        weights = _weight(x, peak, scale)
        heavier += tl.where((x > edge) & (weights >= lightest), weights, 0)
        ties += ((x == edge) & (weights >= lightest)).to(tl.int32)
        first += WIDTH
    return tl.sum(heavier, 1), tl.sum(ties, 1).to(tl.int64)


@triton.jit
def _token_at(
    scores: tl.tensor, settings: tl.tensor, start: tl.tensor, point: tl.tensor, peak: tl.tensor,
    edge: tl.tensor, ties: tl.tensor, VOCABULARY: tl.constexpr, TILE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Returns the token at which the kept weight from `start` on reaches `point`.

    Of the scores that equal the edge, the first `ties` are kept.
    """
    scale = _scale(settings)
    lightest = _min_p_weight(settings)
    token = start
    while (point > 0) & (token < VOCABULARY):
        x = _read_scores(scores, token + tl.arange(0, TILE), VOCABULARY)
        is_tie = (x == edge).to(tl.int32)
        weights = _weight(x, peak, scale)
        is_kept = ((x > edge) | ((x == edge) & (tl.cumsum(is_tie, 0) <= ties))) & (weights >= lightest)
        cumulative = tl.cumsum(tl.where(is_kept, weights, 0), 0)
        token += tl.sum((cumulative < point).to(tl.int32), 0)  # the whole tile, unless the point lies in it
        point -= tl.max(cumulative, 0)
        ties -= tl.sum(is_tie, 0)
    return tl.minimum(token, VOCABULARY - 1)


@triton.jit
def _sums_before(x: tl.tensor) -> tl.tensor:
    """Returns for each part the sum over the earlier ones.

    It uses no cumsum, since Triton 3.2's interpreter fails on that of a single number.
    """
    part = tl.arange(0, x.shape[0])
    return tl.sum(tl.where(part[None, :] < part[:, None], x[None, :], 0), 1)


@triton.jit
def _by_lane(TILE: tl.constexpr) -> tl.tensor:
    """Returns a tile's offsets with a column for each thread, so a sum down them needs no other thread."""
    return tl.arange(0, TILE // _LANES)[:, None] * _LANES + tl.arange(0, _LANES)[None, :]


@triton.jit
def _read_scores(scores: tl.tensor, tokens: tl.tensor, end: tl.tensor) -> tl.tensor:
    """Returns those tokens' scores, and -inf from `end` on. NaN becomes +inf, which a maximum keeps."""
    x = tl.load(scores + tokens, tokens < end, -_INF)
    return tl.where(x == x, x, _INF)


@triton.jit
def _read_listed(
    shortlists: tl.tensor, lengths: tl.tensor, first: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """Returns [parts, WIDTH] of the shortlists from `first` on, and -inf past the end of each."""
    places = first + tl.arange(0, WIDTH)[None, :]
    return tl.load(shortlists[:, None] + places, places < lengths[:, None], -_INF)


@triton.jit
def _has_edge(settings: tl.tensor) -> tl.tensor:
    """Returns whether the row is sampled with top_k or top_p, so that an edge must be searched for."""
    filters = (tl.load(settings + _TOP_K) > 0) | (tl.load(settings + _TOP_P) < 1)
    return filters & (tl.load(settings + _TEMPERATURE) > 0)


@triton.jit
def _scale(settings: tl.tensor) -> tl.tensor:
    """Returns log2(e) / temperature, which turns a difference of scores into a power of 2."""
    temperature = tl.load(settings + _TEMPERATURE)
    return (tl.full([], _LOG2_E, tl.float64) / tl.where(temperature > 0, temperature, 1.0)).to(tl.float32)


@triton.jit
def _amount(x: tl.tensor, peak: tl.tensor, scale: tl.tensor, counts: tl.tensor) -> tl.tensor:
    """Returns what a score adds to a survey: 1 if it `counts`, or else its float32 weight. -inf adds 0."""
    weight = tl.exp2((x - tl.where(peak > -_INF, peak, 0.0)) * scale)
    return tl.where(counts, (x > -_INF).to(tl.float32), weight)


@triton.jit
def _weight(x: tl.tensor, peak: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """Returns a score's probability relative to the peak's, as an integer of up to _PEAK_WEIGHT."""
    return (tl.exp2((x - peak) * scale) * _PEAK_WEIGHT).to(tl.int64)


@triton.jit
def _min_p_weight(settings: tl.tensor) -> tl.tensor:
    """Returns the least weight that min_p keeps. A token that weighs nothing is never kept."""
    return _share(tl.load(settings + _MIN_P), tl.full([], _PEAK_WEIGHT, tl.float32).to(tl.int64))


@triton.jit
def _share(fraction: tl.tensor, weight: tl.tensor) -> tl.tensor:
    """Returns that fraction of a weight, rounded up: at least 1, and at most all of it."""
    return tl.minimum(tl.maximum(tl.ceil(fraction * weight.to(tl.float64)).to(tl.int64), 1), weight)


@triton.jit
def _rank_of(score: tl.tensor) -> tl.tensor:
    """Returns a float32's place among all of them, in order. Both zeros have place 0."""
    bits = score.to(tl.int32, bitcast=True).to(tl.int64)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def _score_of(rank: tl.tensor) -> tl.tensor:
    """Returns the float32 that has this place among all of them. It undoes `_rank_of`."""
    size = tl.abs(rank).to(tl.int32).to(tl.float32, bitcast=True)
    return tl.where(rank < 0, -size, size)
