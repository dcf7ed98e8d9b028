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

_BLOCK_SIZE = tl.constexpr(BLOCK_SIZE)
_COLUMNS = tl.constexpr(step.COLUMNS)
_POSITION = tl.constexpr(step.POSITION)
_ENCODER_TABLE = tl.constexpr(step.ENCODER_TABLE)
_FIRST_ROW = tl.constexpr(pieces.FIRST_ROW)
_ROW_COUNT = tl.constexpr(pieces.ROW_COUNT)
_PART = tl.constexpr(pieces.PART)
_PARTS = tl.constexpr(pieces.PARTS)
_PIECE_COLUMNS = tl.constexpr(pieces.PIECE_COLUMNS)
_MAX_PARTS = tl.constexpr(pieces.MAX_PARTS)
# The programs for each processor that keys are split among. Prefill's tiles are slower to merge.
_DECODE_PROGRAMS = 8
_PREFILL_PROGRAMS = 2
_LOG2_E = tl.constexpr(1.4426950408889634)
_NOTHING = tl.constexpr(-1e30)  # a running maximum before any key: finite, so that differences are too


class _Launch(NamedTuple):
    """The sizes with which the kernel is launched, for one card, shape of heads, type and group."""

    cut: Cut
    tiles: int  # for each piece and head of keys: several only when one row's queries overfill a tile
    queries: int
    keys: int
    width: int  # of a head, padded
    warps: int
    stages: int


def cuts_for(target: Target, heads: Heads, dtype: torch.dtype) -> Cuts:
    """Returns how a step's decode and prefill groups must be cut into pieces for this kernel."""
    decode = _plan_launch(target, heads, dtype, decodes=True)
    prefill = _plan_launch(target, heads, dtype, decodes=False)
    return Cuts(decode.cut, prefill.cut)


@cache
def _plan_launch(target: Target, heads: Heads, dtype: torch.dtype, decodes: bool) -> _Launch:
    """Returns the kernel's sizes for a step's decode group, or else for its prefill group."""
    width = max(16, triton.next_power_of_2(heads.size))
    queries, keys, warps, stages = _tile_sizes(target, decodes, width, dtype)
    sharing = heads.queries // heads.keys
    tiles = triton.cdiv(sharing, queries)
    programs_per_processor = _DECODE_PROGRAMS if decodes else _PREFILL_PROGRAMS
    least_keys = 128 if decodes else 512
    cut = Cut(
        rows=max(1, queries // sharing),
        least_keys=least_keys,
        spare=target.processors * programs_per_processor // (tiles * heads.keys),
    )
    return _Launch(cut=cut, tiles=tiles, queries=queries, keys=keys, width=width, warps=warps, stages=stages)


def _tile_sizes(target: Target, decodes: bool, width: int, dtype: torch.dtype) -> tuple[int, int, int, int]:
    """Returns a tile's queries and keys, its warps and its stages. They fit shared memory with no spills."""
    if not target.has_tensor_cores(dtype):
        if decodes or width > 256:
            return 1, 4096 // width, 4, 1
        return 16, 16, 8, 1
    stages = 2 if target.capability >= 80 else 1
    if width > (256 if target.capability >= 80 else 128):
        return 16, 16, 8, 1
    long_side = 64 if width <= 128 else 32
    if decodes:
        return 16, long_side, 4, stages
    return long_side, 32, 4 if width <= 128 else 8, stages


class PagedAttention:
    """Launches the attention kernel, and keeps the counters that its programs share.

    Steps must be laid out with `cuts_for` the same target, heads and type.
    """

    def __init__(self, target: Target, device: torch.device) -> None:
        self._target = target
        # How many of a split tile's programs have finished. The last sets it back to zero.
        most_split = 2 * _DECODE_PROGRAMS * target.processors
        self._arrivals = torch.zeros(most_split, dtype=torch.int32, device=device)

    def __call__(self, out: Tensor, x: Tensor, cache: Tensor, group: Group, attention: Attention) -> None:
        """Fills the group's rows of `out` from the queries that start the rows of `x`, in one launch."""
        heads = attention.heads
        crosses = attention.kind == "cross"
        work = group.encoder_pieces if crosses else group.pieces
        launch = _plan_launch(self._target, heads, x.dtype, group.decodes)
        programs_a_piece = launch.tiles * heads.keys
        most_split = max(1, min(len(work), 2 * launch.cut.spare) * programs_a_piece)
        shares = x.new_empty(most_split * launch.queries, launch.width + 4, dtype=torch.float32)
        table_column = step.ENCODER_TABLE if crosses else step.TABLE
        reach = 0 if attention.bias is None else attention.bias.shape[1] // 2
        _paged_attention[(len(work) * programs_a_piece,)](
            out, x, cache[0], cache[1], work, group.rows, group.blocks, attention.bias, attention.slopes,
            attention.sinks, shares, self._arrivals, attention.scale, TILES=launch.tiles,
            LEAST_KEYS=launch.cut.least_keys, SLOT_STRIDE=cache.stride(2),
            X_STRIDE=x.stride(0), KEY_HEADS=heads.keys, SHARING=heads.queries // heads.keys, SIZE=heads.size,
            TABLE=table_column, CAUSAL=attention.kind in ("causal", "merged"),
            MERGED=attention.kind == "merged", WINDOW=attention.window,
            SOFTCAP=float(attention.softcap), REACH=reach, M=launch.queries,
            N=launch.keys, D=launch.width, TENSOR_CORES=self._target.has_tensor_cores(x.dtype),
            num_warps=launch.warps, num_stages=launch.stages,
            maxnreg=255,  # or ptxas may spill to fit more programs
        )  # fmt: skip


@triton.jit
def _paged_attention(
    Out: tl.tensor, X: tl.tensor, Keys: tl.tensor, Values: tl.tensor, Pieces: tl.tensor, Rows: tl.tensor,
    Blocks: tl.tensor, Bias: tl.tensor, Slopes: tl.tensor, Sinks: tl.tensor, Shares: tl.tensor,
    Arrivals: tl.tensor, scale: tl.tensor, TILES: tl.constexpr, LEAST_KEYS: tl.constexpr,
    SLOT_STRIDE: tl.constexpr, X_STRIDE: tl.constexpr,
    KEY_HEADS: tl.constexpr, SHARING: tl.constexpr, SIZE: tl.constexpr, TABLE: tl.constexpr,
    CAUSAL: tl.constexpr, MERGED: tl.constexpr, WINDOW: tl.constexpr, SOFTCAP: tl.constexpr,
    REACH: tl.constexpr, M: tl.constexpr, N: tl.constexpr, D: tl.constexpr, TENSOR_CORES: tl.constexpr,
) -> None:  # fmt: skip
    """Computes attention for one tile of a piece's queries, over that piece's part of the keys."""
    # Programs are numbered by piece, then tile, then head. So the longest start first, and padding last.
    program = tl.program_id(0)
    piece = Pieces + program // (TILES * KEY_HEADS) * _PIECE_COLUMNS
    key_head = program % KEY_HEADS
    first_query = program // KEY_HEADS % TILES * M  # a piece's queries are numbered by row, then by head
    num_queries = tl.minimum(tl.load(piece + _ROW_COUNT).to(tl.int32) * SHARING - first_query, M)
    if num_queries <= 0:
        return
    row = tl.load(piece + _FIRST_ROW)
    split = tl.load(piece + _PART).to(tl.int32)
    parts = tl.load(piece + _PARTS).to(tl.int32)
    row_info = Rows + row * _COLUMNS
    start = tl.load(row_info + _POSITION).to(tl.int32)
    table = Blocks + tl.load(row_info + TABLE)
    end = tl.load(row_info + TABLE + 1).to(tl.int32)
    if CAUSAL:
        end = start + (first_query + num_queries - 1) // SHARING + 1
    elif WINDOW:
        end = tl.minimum(end, start + (first_query + num_queries - 1) // SHARING + WINDOW)
    begin = 0
    if WINDOW:
        begin = tl.maximum(start + first_query // SHARING + 1 - WINDOW, 0) // N * N
    first_own = begin
    if MERGED:  # the encoder's keys take the numbers before the first of the sequence's own
        to_encoder_table = (tl.load(row_info + _ENCODER_TABLE) - tl.load(row_info + TABLE)).to(tl.int32)
        begin -= tl.load(row_info + _ENCODER_TABLE + 1).to(tl.int32)
    keys_per_split = tl.maximum(tl.cdiv(end - begin, parts * N) * N, LEAST_KEYS)
    splits = tl.cdiv(end - begin, keys_per_split)  # fewer than the parts, where a window or a mask hides keys
    if split >= splits:
        return

    m = tl.arange(0, M)
    d = tl.arange(0, D)
    token = (first_query + m) // SHARING
    head = key_head * SHARING + (first_query + m) % SHARING
    is_query = m < num_queries
    position = start + token
    query_mask = is_query[:, None] & (d < SIZE)[None, :]
    q = tl.load(X + ((row + token) * X_STRIDE + head * SIZE)[:, None] + d[None, :], query_mask, 0.0)

    peak = tl.full([M], _NOTHING, tl.float32)
    total = tl.zeros([M], tl.float32)
    if Sinks is not None:  # the first split starts from that score
        has_sink = m < tl.where(split == 0, num_queries, 0)
        peak = tl.where(has_sink, tl.load(Sinks + head, has_sink, 0.0) * _LOG2_E, peak)
        total = has_sink.to(tl.float32)
    sums = tl.zeros([M, D], tl.float32)
    stop = tl.minimum(begin + (split + 1) * keys_per_split, end)
    for first_key in range(begin + split * keys_per_split, stop, N):
        n = first_key + tl.arange(0, N)
        if MERGED:
            is_encoded = n < first_own
            tables = table + tl.where(is_encoded, to_encoder_table, 0)
            slot = _slots(tables, tl.where(is_encoded, n - begin, n), n < stop)
        else:
            slot = _slots(table, n, n < stop)
        kv_offsets = (slot * SLOT_STRIDE + key_head * SIZE)[:, None] + d[None, :]
        kv_mask = (n < stop)[:, None] & (d < SIZE)[None, :]
        scores = dot(q, tl.trans(tl.load(Keys + kv_offsets, kv_mask, 0.0)), TENSOR_CORES) * scale  # [M, N]
        if SOFTCAP > 0:
            scores = SOFTCAP * (2 * tl.sigmoid(scores * (2 / SOFTCAP)) - 1)

        distance = n[None, :] - position[:, None]
        is_visible = (n < stop)[None, :] & is_query[:, None]
        if CAUSAL:
            is_visible &= distance <= 0
        if WINDOW and MERGED:
            is_visible &= (tl.abs(distance) < WINDOW) | is_encoded[None, :]
        elif WINDOW:
            is_visible &= tl.abs(distance) < WINDOW
        if Bias is not None:
            bucket = tl.minimum(tl.maximum(distance, -REACH), REACH) + REACH
            scores += tl.load(Bias + head[:, None] * (2 * REACH + 1) + bucket, is_visible, 0.0)
        if Slopes is not None:
            scores += tl.load(Slopes + head)[:, None] * distance
        scores = tl.where(is_visible, scores * _LOG2_E, float("-inf"))  # exp2 is one instruction

        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - new_peak[:, None])
        rescale = tl.exp2(peak - new_peak)
        values = tl.load(Values + kv_offsets, kv_mask, 0.0)
        sums = sums * rescale[:, None] + dot(weights.to(values.dtype), values, TENSOR_CORES)
        peak = new_peak
        total = total * rescale + tl.sum(weights, 1)

    out = Out + (row * KEY_HEADS + key_head) * SHARING * SIZE  # of the piece's first query
    if splits == 1:
        places = (token * KEY_HEADS * SHARING + (first_query + m) % SHARING) * SIZE
        tl.store(
            out + places[:, None] + d[None, :], sums / tl.where(is_query, total, 1.0)[:, None], query_mask
        )
    else:
        # Shares is [programs, M, D + 4]: sums, their peak and their total. The 4 keeps rows aligned.
        tile = program - split * (TILES * KEY_HEADS)  # the program that has this tile's first part
        partial_sums = Shares + (program * M + m) * (D + 4)
        tl.store(partial_sums[:, None] + d[None, :], sums, query_mask)
        tl.store(partial_sums + D, peak, is_query)
        tl.store(partial_sums + D + 1, total, is_query)
        tl.debug_barrier()  # every thread's stores come before the one thread's release
        if tl.atomic_add(Arrivals + tile, 1, sem="acq_rel") == splits - 1:
            tl.store(Arrivals + tile, 0)
            for query in range(first_query, first_query + num_queries):
                shares = Shares + (tile * M + query - first_query) * (D + 4)
                merged = _merge_shares(shares, splits, TILES * KEY_HEADS * M * (D + 4), SIZE, D)
                place = (query // SHARING * KEY_HEADS * SHARING + query % SHARING) * SIZE
                tl.store(out + place + d, merged, d < SIZE)


@triton.jit
def _slots(Table: tl.tensor, keys: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Returns the places in the KV cache of these keys of a block table."""
    return tl.load(Table + keys // _BLOCK_SIZE, mask, 0) * _BLOCK_SIZE + keys % _BLOCK_SIZE


@triton.jit
def _merge_shares(
    Shares: tl.tensor, splits: tl.tensor, STRIDE: tl.constexpr, SIZE: tl.constexpr, D: tl.constexpr
) -> tl.tensor:
    """Returns one query's result, from the partial softmax sums that its splits left in `Shares`.

    Other processors wrote those, so the loads pass by this one's own cache.
    """
    split = tl.arange(0, _MAX_PARTS)
    d = tl.arange(0, D)
    shares = Shares + split * STRIDE
    used = split < splits
    peaks = tl.load(shares + D, used, _NOTHING, cache_modifier=".cg")
    totals = tl.load(shares + D + 1, used, 0.0, cache_modifier=".cg")
    sums = tl.load(
        shares[:, None] + d[None, :], used[:, None] & (d < SIZE)[None, :], 0.0, cache_modifier=".cg"
    )
    rescales = tl.exp2(peaks - tl.max(peaks, 0))
    return tl.sum(sums * rescales[:, None], 0) / tl.sum(totals * rescales, 0)
