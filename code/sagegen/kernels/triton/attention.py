"""Paged attention: one kernel for prefill and decode, which reads the block tables itself.

A program takes a tile of M queries of one piece that share a head of keys, and goes through their keys N at a
time with a running softmax. A piece may have only a part of the keys. Then the last of the tile's programs to
finish merges their shares.
"""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from sagegen.kernels import step
from sagegen.kernels.interface import Attention, Heads
from sagegen.kernels.torch import pieces
from sagegen.kernels.torch.layout import BLOCK_SIZE, Group
from sagegen.kernels.torch.pieces import Cut, Cuts
from sagegen.kernels.triton.target import Target, dot

_BLOCK_SIZE, _COLUMNS, _POSITION = map(tl.constexpr, (BLOCK_SIZE, step.COLUMNS, step.POSITION))
_FIRST_ROW, _ROW_COUNT, _PART, _PARTS, _PIECE_COLUMNS = map(
    tl.constexpr, (pieces.FIRST_ROW, pieces.ROW_COUNT, pieces.PART, pieces.PARTS, pieces.PIECE_COLUMNS)
)
_MAX_PARTS = tl.constexpr(pieces.MAX_PARTS)
# The programs for each processor that keys are split among. Prefill's tiles are slower to merge.
_DECODE_PROGRAMS = 8
_PREFILL_PROGRAMS = 2
_LOG2_E = tl.constexpr(1.4426950408889634)
_NOTHING = tl.constexpr(-1e30)  # a running maximum before any key: finite, so that differences are too


class _Launch(NamedTuple):
    cut: Cut
    tiles: int  # for each piece and head of keys: several only when one row's queries overfill a tile
    queries: int
    keys: int
    width: int  # of a head, padded
    warps: int
    stages: int


def cuts_for(target: Target, heads: Heads, dtype: torch.dtype) -> Cuts:
    """How a step's pieces must be cut for this kernel."""
    return Cuts(_launch(target, heads, dtype, True).cut, _launch(target, heads, dtype, False).cut)


@cache
def _launch(target: Target, heads: Heads, dtype: torch.dtype, decodes: bool) -> _Launch:
    width = max(16, triton.next_power_of_2(heads.size))
    queries, keys, warps, stages = _tile(target, decodes, width, dtype)
    sharing = heads.queries // heads.keys
    tiles = triton.cdiv(sharing, queries)
    programs = target.processors * (_DECODE_PROGRAMS if decodes else _PREFILL_PROGRAMS)
    cut = Cut(
        rows=max(1, queries // sharing),
        least_keys=128 if decodes else 512,
        spare=programs // (tiles * heads.keys),
    )
    return _Launch(cut, tiles, queries, keys, width, warps, stages)


def _tile(target: Target, decodes: bool, width: int, dtype: torch.dtype) -> tuple[int, int, int, int]:
    """Queries, keys, warps and stages: sizes that fit each card's shared memory with no spills."""
    if not target.has_tensor_cores(dtype):
        return (1, 4096 // width, 4, 1) if decodes else (16, 16, 8, 1)
    stages = 2 if target.capability >= 80 else 1
    if decodes:
        return 16, 64 if width <= 128 else 32, 4, stages
    return 64 if width <= 128 else 32, 32, 4, stages


class PagedAttention:
    """Takes the groups of a step that was laid out with `cuts_for` the same target, heads and type."""

    def __init__(self, target: Target, device: torch.device) -> None:
        self._target = target
        # How many of a split tile's programs have finished. The last sets it back to zero.
        most_split = 2 * _DECODE_PROGRAMS * target.processors
        self._arrivals = torch.zeros(most_split, dtype=torch.int32, device=device)

    def __call__(self, out: Tensor, x: Tensor, cache: Tensor, group: Group, attention: Attention) -> None:
        heads = attention.heads
        crosses = attention.kind == "cross"
        work = group.encoder_pieces if crosses else group.pieces
        launch = _launch(self._target, heads, x.dtype, group.decodes)
        programs_a_piece = launch.tiles * heads.keys
        most_split = max(1, min(len(work), 2 * launch.cut.spare) * programs_a_piece)
        shares = x.new_empty(most_split * launch.queries, launch.width + 4, dtype=torch.float32)
        _paged_attention[(len(work) * programs_a_piece,)](
            out, x, cache[0], cache[1], work, group.rows, group.blocks, attention.bias, attention.slopes,
            shares, self._arrivals, attention.scale, TILES=launch.tiles, LEAST_KEYS=launch.cut.least_keys,
            X_STRIDE=x.stride(0), KEY_HEADS=heads.keys, SHARING=heads.queries // heads.keys, SIZE=heads.size,
            TABLE=step.ENCODER_TABLE if crosses else step.TABLE,
            CAUSAL=attention.kind == "causal", WINDOW=attention.window, SOFTCAP=float(attention.softcap),
            REACH=0 if attention.bias is None else attention.bias.shape[1] // 2, M=launch.queries,
            N=launch.keys, D=launch.width, TENSOR_CORES=self._target.has_tensor_cores(x.dtype),
            num_warps=launch.warps, num_stages=launch.stages,
            maxnreg=255,  # or ptxas may spill to fit more programs
        )  # fmt: skip


@triton.jit
def _paged_attention(
    Out: tl.tensor, X: tl.tensor, Keys: tl.tensor, Values: tl.tensor, Pieces: tl.tensor, Rows: tl.tensor,
    Blocks: tl.tensor, Bias: tl.tensor, Slopes: tl.tensor, Shares: tl.tensor, Arrivals: tl.tensor,
    scale: tl.tensor, TILES: tl.constexpr, LEAST_KEYS: tl.constexpr, X_STRIDE: tl.constexpr,
    KEY_HEADS: tl.constexpr, SHARING: tl.constexpr, SIZE: tl.constexpr, TABLE: tl.constexpr,
    CAUSAL: tl.constexpr, WINDOW: tl.constexpr, SOFTCAP: tl.constexpr, REACH: tl.constexpr, M: tl.constexpr,
    N: tl.constexpr, D: tl.constexpr, TENSOR_CORES: tl.constexpr,
) -> None:  # fmt: skip
    # Programs are numbered by piece, then tile, then head. So the longest start first, and padding last.
    program = tl.program_id(0)
    piece = Pieces + program // (TILES * KEY_HEADS) * _PIECE_COLUMNS
    key_head = program % KEY_HEADS
    first = program // KEY_HEADS % TILES * M  # a piece's queries are numbered by row, then by head
    queries = tl.minimum(tl.load(piece + _ROW_COUNT).to(tl.int32) * SHARING - first, M)
    if queries <= 0:
        return
    row = tl.load(piece + _FIRST_ROW)
    split = tl.load(piece + _PART).to(tl.int32)
    parts = tl.load(piece + _PARTS).to(tl.int32)
    facts = Rows + row * _COLUMNS
    start, table = tl.load(facts + _POSITION).to(tl.int32), Blocks + tl.load(facts + TABLE)
    end = tl.load(facts + TABLE + 1).to(tl.int32)
    if CAUSAL:
        end = start + (first + queries - 1) // SHARING + 1
    begin = 0
    if WINDOW:
        begin = tl.maximum(start + first // SHARING + 1 - WINDOW, 0) // N * N
    share = tl.maximum(tl.cdiv(end - begin, parts * N) * N, LEAST_KEYS)
    splits = tl.cdiv(end - begin, share)  # fewer than the parts, where a window or a mask hides keys
    if split >= splits:
        return

    m, d = tl.arange(0, M), tl.arange(0, D)
    token, head = (first + m) // SHARING, key_head * SHARING + (first + m) % SHARING
    real, position = m < queries, start + token
    own = real[:, None] & (d < SIZE)[None, :]
    q = tl.load(X + ((row + token) * X_STRIDE + head * SIZE)[:, None] + d[None, :], own, 0.0)

    peak, total = tl.full([M], _NOTHING, tl.float32), tl.zeros([M], tl.float32)
    sums = tl.zeros([M, D], tl.float32)
    stop = tl.minimum(begin + (split + 1) * share, end)
    for at in range(begin + split * share, stop, N):
        n = at + tl.arange(0, N)
        slot = tl.load(table + n // _BLOCK_SIZE, n < stop, 0) * _BLOCK_SIZE + n % _BLOCK_SIZE
        cells = ((slot * KEY_HEADS + key_head) * SIZE)[:, None] + d[None, :]
        filled = (n < stop)[:, None] & (d < SIZE)[None, :]
        scores = dot(q, tl.trans(tl.load(Keys + cells, filled, 0.0)), TENSOR_CORES) * scale  # [M, N]
        if SOFTCAP > 0:
            scores = SOFTCAP * (2 * tl.sigmoid(scores * (2 / SOFTCAP)) - 1)

        distance, seen = n[None, :] - position[:, None], (n < stop)[None, :] & real[:, None]
        if CAUSAL:
            seen &= distance <= 0
        if WINDOW:
            seen &= distance > -WINDOW
        if Bias is not None:
            bucket = tl.minimum(tl.maximum(distance, -REACH), REACH) + REACH
            scores += tl.load(Bias + head[:, None] * (2 * REACH + 1) + bucket, seen, 0.0)
        if Slopes is not None:
            scores += tl.load(Slopes + head)[:, None] * distance
        scores = tl.where(seen, scores * _LOG2_E, float("-inf"))  # exp2 is one instruction

        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        values = tl.load(Values + cells, filled, 0.0)
        sums = sums * fade[:, None] + dot(weights.to(values.dtype), values, TENSOR_CORES)
        peak, total = new_peak, total * fade + tl.sum(weights, 1)

    out = Out + (row * KEY_HEADS + key_head) * SHARING * SIZE  # of the piece's first query
    if splits == 1:
        places = (token * KEY_HEADS * SHARING + (first + m) % SHARING) * SIZE
        tl.store(out + places[:, None] + d[None, :], sums / tl.where(real, total, 1.0)[:, None], own)
    else:
        # Shares is [programs, M, D + 4]: sums, their peak and their total. The 4 keeps rows aligned.
        tile = program - split * (TILES * KEY_HEADS)  # the program that has this tile's first part
        mine = Shares + (program * M + m) * (D + 4)
        tl.store(mine[:, None] + d[None, :], sums, own)
        tl.store(mine + D, peak, real)
        tl.store(mine + D + 1, total, real)
        tl.debug_barrier()  # every thread's stores come before the one thread's release
        if tl.atomic_add(Arrivals + tile, 1, sem="acq_rel") == splits - 1:
            tl.store(Arrivals + tile, 0)
            for query in range(first, first + queries):
                shares = Shares + (tile * M + query - first) * (D + 4)
                merged = _merge(shares, splits, TILES * KEY_HEADS * M * (D + 4), SIZE, D)
                place = (query // SHARING * KEY_HEADS * SHARING + query % SHARING) * SIZE
                tl.store(out + place + d, merged, d < SIZE)


@triton.jit
def _merge(
    Shares: tl.tensor, splits: tl.tensor, STRIDE: tl.constexpr, SIZE: tl.constexpr, D: tl.constexpr
) -> tl.tensor:
    """One query's result. Other processors wrote the shares, so the loads pass by this one's own cache."""
    split, d = tl.arange(0, _MAX_PARTS), tl.arange(0, D)
    shares, used = Shares + split * STRIDE, split < splits
    peaks = tl.load(shares + D, used, _NOTHING, cache_modifier=".cg")
    totals = tl.load(shares + D + 1, used, 0.0, cache_modifier=".cg")
    sums = tl.load(
        shares[:, None] + d[None, :], used[:, None] & (d < SIZE)[None, :], 0.0, cache_modifier=".cg"
    )
    fades = tl.exp2(peaks - tl.max(peaks, 0))
    return tl.sum(sums * fades[:, None], 0) / tl.sum(totals * fades, 0)
