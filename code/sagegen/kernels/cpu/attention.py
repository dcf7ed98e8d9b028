"""Attention straight from the cache's blocks.

A block holds PANEL tokens. For each head it has keys as [size, PANEL] and then values as
[size / PANEL, PANEL, PANEL], with the size rounded up. So both products of attention are paged tiles, whose
pages are those squares of PANEL by PANEL.

In int16, two lines of a page are interleaved, as the processor multiplies pairs. Each key and value is scaled
to a fixed Euclidean norm, and the head ends with their true norms, as float32 [2, PANEL].
"""

from typing import Any, NamedTuple

import numpy as np

from sagegen.kernels.cpu.activations import INT16_NORM, TINY, round_to_int16
from sagegen.kernels.cpu.intrinsics import (
    addresses,
    copy_panel,
    floats,
    inlined_kernel,
    kernel,
    prefetch,
    shorts,
    store_half,
)
from sagegen.kernels.cpu.machine import CACHE_LINE, GROUP, INPUT_GROUP_BYTES, PAGES_AHEAD, PANEL, TILE_ROWS
from sagegen.kernels.cpu.rowwise import copy_scaled, exp, exp_in_range, largest, softcap
from sagegen.kernels.cpu.tape import CAUSAL, CROSS, Record
from sagegen.kernels.cpu.tiles import run_tile

f32 = np.float32
_NEGLIGIBLE = f32(-30)  # ALiBi leaves most keys below this, and subnormal products are slow
_GROUP_BYTES = INPUT_GROUP_BYTES[16]
_VALUE_NORM = 8191  # values are summed across tokens, and so GROUP of them must fit within 2 * INT16_NORM


class _Workspace(NamedTuple):
    """The sizes of one call of `attend`, and the addresses of its arrays in the thread's scratch memory."""

    num_keys: int
    num_blocks: int
    pages_per_block: int  # of one head's keys. Its values have as many
    head_stride: int  # of `queries` and `results`
    score_stride: int
    queries: int  # float32 [TILE_ROWS, head size]
    results: int  # likewise
    scores: int  # float32 [TILE_ROWS, keys], which softmax turns into weights
    value_norms: int  # float32 [keys]. They are 1 in a cache of floats
    pages: int  # the addresses of the pages, in the order that they are read
    rounded: int  # the queries, and later the weights, as int16 [groups, TILE_ROWS, group]


def head_bytes(size: int, kind: str) -> int:
    """Returns the bytes that one head takes in a block of a cache whose dtype is `kind`."""
    vector_bytes = np.dtype(kind).itemsize * (size + -size % PANEL)
    if kind == "int16":
        vector_bytes += 4  # its norm
    return 2 * PANEL * vector_bytes


def scratch_floats(head_size: int, max_keys: int) -> int:
    """Returns the size of one thread's largest workspace, in float32 numbers."""
    size = head_size + GROUP
    keys = max_keys + 2 * GROUP
    for_heads = 3 * TILE_ROWS * size  # queries, results, and the rounded queries
    for_keys = (2 * TILE_ROWS + 1) * keys  # scores, the rounded weights, and the values' norms
    for_pages = 4 * (size * keys // PANEL**2 + PAGES_AHEAD)
    return for_heads + for_keys + for_pages


@kernel
def store(op: Record, row: int, slot: int, key_head: int) -> None:
    """Writes one head of a row's key and value to that slot of the cache."""
    size = op.head_size
    padded_size = (size + PANEL - 1) // PANEL * PANEL
    is_int16 = op.cache_is_int16
    head = op.cache + slot // PANEL * op.cache_block_bytes + key_head * op.cache_head_bytes
    token = slot % PANEL
    for is_value in range(2):
        x = floats(op.new_keys + row * op.x_stride + 4 * (is_value * op.key_heads + key_head) * size)
        squares = f32(TINY)
        if is_int16:
            for i in range(size):
                squares += x[i] * x[i]
            floats(head + 4 * PANEL * padded_size)[is_value * PANEL + token] = np.sqrt(squares)
        fixed_norm = _VALUE_NORM if is_value else INT16_NORM
        scale = f32(fixed_norm) / np.sqrt(squares)
        for i in range(size):
            if is_value:  # a token's value has a line in each page
                line = padded_size + (i & -PANEL) + token
                column = i & (PANEL - 1)
            else:  # and its key has a column
                line = i
                column = token
            if is_int16:
                shorts(head)[(line & ~1) * PANEL + 2 * column + (line & 1)] = np.rint(x[i] * scale)
            elif op.cache_number_bytes == 2:
                store_half(head + 2 * (line * PANEL + column), x[i])
            else:
                floats(head)[line * PANEL + column] = x[i]


@kernel
def attend(op: Record, run: Record, key_head: int, first_token: Record, blocks: Any, scratch: int) -> None:
    """Computes attention for a run's queries that share one head of keys.

    `first_token` is the ROW that the run starts with. The queries go token by token, TILE_ROWS at a time.
    """
    table = first_token.table
    end_key = first_token.length
    if op.attention_kind == CROSS:
        table = first_token.encoder_table
        end_key = first_token.encoder_length
    elif op.attention_kind == CAUSAL:
        end_key = first_token.position + run.num_rows
    elif op.window:
        end_key = min(end_key, first_token.position + run.num_rows + op.window - 1)
    first_key = 0
    if op.window:  # whole groups of keys are skipped, so that the rest are rounded alike in any run
        first_key = max(0, first_token.position + 1 - op.window) // GROUP * GROUP
    work = _prepare_workspace(op, blocks, table + first_key // PANEL, key_head, end_key - first_key, scratch)

    size = op.head_size
    heads_per_key = op.query_heads // op.key_heads
    first_head = key_head * heads_per_key
    num_queries = run.num_rows * heads_per_key
    for first_query in range(0, num_queries, TILE_ROWS):
        count = min(TILE_ROWS, num_queries - first_query)

        for i in range(count):  # gather the queries, scaled
            row = run.first_row + (first_query + i) // heads_per_key
            head = first_head + (first_query + i) % heads_per_key
            query = work.queries + i * work.head_stride
            divisor = INT16_NORM if op.cache_is_int16 else 1
            copy_scaled(
                op.x + row * op.x_stride + 4 * head * size, query, size, op.score_scale / f32(divisor)
            )
            if op.cache_is_int16:
                round_to_int16(query, work.rounded + i * _GROUP_BYTES, size, _GROUP_BYTES * TILE_ROWS)

        _multiply_by_keys(op, work, count)
        for i in range(count):
            position = first_token.position + (first_query + i) // heads_per_key - first_key
            head = first_head + (first_query + i) % heads_per_key
            # The query is spent, so its place is free for the sum of its weights and for its highest score.
            kept = floats(work.queries + i * work.head_stride)
            kept[0], kept[1] = _softmax(op, work, i, head, position)
        _multiply_by_values(op, work, count)

        for i in range(count):  # scatter the results, each divided by that sum
            row = run.first_row + (first_query + i) // heads_per_key
            head = first_head + (first_query + i) % heads_per_key
            divisor = _VALUE_NORM if op.cache_is_int16 else 1
            kept = floats(work.queries + i * work.head_stride)
            factor = f32(1) / (kept[0] * f32(divisor))
            result = work.results + i * work.head_stride
            out = op.out + row * op.out_stride + 4 * head * size
            if op.log_sums:
                log_sum = op.log_sums + row * op.log_sums_stride + 4 * head
                _merge(op, result, factor, kept[1] + np.log(kept[0]), log_sum, out)
            else:
                copy_scaled(result, out, size, factor)


@kernel
def _merge(op: Record, result: int, factor: f32, log_sum: f32, first_log_sum: int, out: int) -> None:
    """Writes a result of the first of two ATTENDs that share a softmax, or blends the second's into it."""
    if not op.adds_to_out:
        floats(first_log_sum)[0] = log_sum
        copy_scaled(result, out, op.head_size, factor)
        return
    share = f32(1) / (f32(1) + exp(floats(first_log_sum)[0] - log_sum))
    for i in range(op.head_size):
        floats(out)[i] += share * (floats(result)[i] * factor - floats(out)[i])


@inlined_kernel
def _prepare_workspace(
    op: Record, blocks: Any, table: int, key_head: int, num_keys: int, scratch: int
) -> _Workspace:
    """Divides up the scratch memory, and lists in it the pages of a head in the blocks from `table` on."""
    num_blocks = (num_keys + PANEL - 1) // PANEL
    pages_per_block = (op.head_size + PANEL - 1) // PANEL
    num_pages = 2 * pages_per_block * num_blocks
    head_stride = 4 * (op.head_size + -op.head_size % GROUP)
    score_stride = 4 * (num_keys + -num_keys % GROUP + 16)
    queries = scratch
    results = queries + TILE_ROWS * head_stride
    scores = results + TILE_ROWS * head_stride
    value_norms = scores + TILE_ROWS * score_stride
    pages = value_norms + score_stride
    rounded = pages + 8 * (num_pages + PAGES_AHEAD)

    # The keys go by block and the values by column. The next head's pages follow, to be prefetched.
    page_list = addresses(pages)
    page_bytes = op.cache_number_bytes * PANEL * PANEL
    for block in range(num_blocks):
        head = op.cache + blocks[table + block] * op.cache_block_bytes + key_head * op.cache_head_bytes
        for i in range(pages_per_block):
            page_list[block * pages_per_block + i] = head + i * page_bytes
            page_list[(pages_per_block + i) * num_blocks + block] = head + (pages_per_block + i) * page_bytes
        if op.cache_is_int16:  # the norms of its keys and values
            for line in range(0, 8 * PANEL, CACHE_LINE):
                prefetch(head + 2 * pages_per_block * page_bytes + line)
    for i in range(PAGES_AHEAD):
        page_list[num_pages + i] = page_list[0] + op.cache_head_bytes + i * page_bytes

    if not op.cache_is_int16:
        for key in range(num_keys):
            floats(value_norms)[key] = 1
    return _Workspace(
        num_keys, num_blocks, pages_per_block, head_stride, score_stride,
        queries, results, scores, value_norms, pages, rounded,
    )  # fmt: skip


@inlined_kernel
def _multiply_by_keys(op: Record, work: _Workspace, num_queries: int) -> None:
    """Fills the workspace's scores, a block of keys at a time. It also gathers the values' norms."""
    queries = work.rounded if op.cache_is_int16 else work.queries
    norms_offset = 2 * work.pages_per_block * op.cache_number_bytes * PANEL * PANEL  # within a head
    for block in range(work.num_blocks):
        keys = work.pages + 8 * work.pages_per_block * block
        key_norms = addresses(keys)[0] + norms_offset
        scores = work.scores + 4 * PANEL * block
        run_tile(
            op.paged_tile, num_queries, 1, 0, queries, work.head_stride, keys, op.head_size,
            scores, work.score_stride, 0, 0, key_norms, 0,
        )  # fmt: skip
        if op.cache_is_int16:
            copy_panel(key_norms + 4 * PANEL, work.value_norms + 4 * PANEL * block)


@inlined_kernel
def _softmax(op: Record, work: _Workspace, query: int, head: int, position: int) -> tuple[f32, f32]:
    """Turns one query's scores into weights. Returns the sum to divide them by, and the highest score.

    `position` counts from the workspace's first key. Each weight is multiplied by its value's norm, and a key
    that the query may not see gets 0.
    """
    first = max(0, position + 1 - op.window) if op.window else 0
    end = position + 1 if op.attention_kind == CAUSAL else work.num_keys
    if op.window:
        end = min(end, position + op.window)
    count = end - first
    offset = first - position  # of the first visible key from the query
    all_scores = work.scores + query * work.score_stride
    visible = all_scores + 4 * first
    scores = floats(visible)

    if op.score_softcap:
        softcap(visible, count, op.score_softcap)
    if op.position_bias:
        reach = op.position_bias_reach
        bias = floats(op.position_bias + 4 * head * (2 * reach + 1))
        for i in range(count):
            scores[i] += bias[min(max(offset + i + reach, 0), 2 * reach)]
    if op.alibi_slopes:
        slope = floats(op.alibi_slopes)[head]
        for i in range(count):
            scores[i] += slope * f32(np.int32(offset + i))

    value_norms = floats(work.value_norms + 4 * first)
    peak = largest(visible, count)
    total = f32(0)
    if op.sinks:
        sink = floats(op.sinks)[head]
        peak = max(peak, sink)
        total = exp(sink - peak)
    for i in range(count):
        exponent = scores[i] - peak
        exponent = _NEGLIGIBLE if exponent < _NEGLIGIBLE else exponent
        weight = exp_in_range(exponent)
        scores[i] = weight * value_norms[i]
        total += weight

    for key in range(first):
        floats(all_scores)[key] = 0
    for key in range(end, work.num_keys):
        floats(all_scores)[key] = 0
    if op.cache_is_int16:
        rounded = work.rounded + query * _GROUP_BYTES
        round_to_int16(all_scores, rounded, work.num_keys, _GROUP_BYTES * TILE_ROWS)
    return total, peak


@inlined_kernel
def _multiply_by_values(op: Record, work: _Workspace, num_queries: int) -> None:
    """Fills the workspace's results with the weighted sums of the values, PANEL numbers at a time."""
    weights = work.rounded if op.cache_is_int16 else work.scores
    for column in range(work.pages_per_block):
        values = work.pages + 8 * (work.pages_per_block + column) * work.num_blocks
        results = work.results + 4 * PANEL * column
        run_tile(
            op.paged_tile, num_queries, 1, 0, weights, work.score_stride, values, work.num_keys,
            results, work.head_stride, 0, 0, 0, 0,
        )  # fmt: skip
