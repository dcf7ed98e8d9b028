"""Attention straight from the cache's blocks.

A block holds PANEL tokens. For each head it has keys as [size, PANEL] and then values as
[size / PANEL, PANEL, PANEL], with the size rounded up. So both products of attention are paged tiles, whose
pages are those squares of PANEL by PANEL.

In int16, two rows of a page are interleaved, as the processor multiplies pairs. Each key and value is scaled
to a fixed length, and the head ends with their own lengths, as float32 [2, PANEL].
"""

from typing import Any

import numpy as np

from sagegen.kernels.cpu.activations import LENGTH, TINY, to_int16
from sagegen.kernels.cpu.intrinsics import addresses, copy_panel, floats, kernel, prefetch, shorts, store_half
from sagegen.kernels.cpu.machine import CACHE_LINE, GROUP, INPUT_GROUP_BYTES, PAGES_AHEAD, PANEL, TILE_ROWS
from sagegen.kernels.cpu.rowwise import copy, exp_in_range, largest, softcap
from sagegen.kernels.cpu.tape import CAUSAL, CROSS, Record
from sagegen.kernels.cpu.tiles import run_tile

f32 = np.float32
_NEGLIGIBLE = f32(-30)  # ALiBi leaves most keys below this, and subnormal products are slow
_GROUP_BYTES = INPUT_GROUP_BYTES[16]
_VALUE_LENGTH = 8191  # values are summed across tokens, and so GROUP of them must fit within 2 * LENGTH


def head_bytes(size: int, kind: str) -> int:
    """Of one head in a block."""
    return 2 * PANEL * (np.dtype(kind).itemsize * (size + -size % PANEL) + 4 * (kind == "int16"))


def scratch_floats(head_size: int, max_keys: int) -> int:
    """What one thread needs: a tile's queries, results and scores, a rounded copy, lengths and pages."""
    size, keys = head_size + GROUP, max_keys + 2 * GROUP
    return 3 * TILE_ROWS * size + (2 * TILE_ROWS + 1) * keys + 4 * (size * keys // PANEL**2 + PAGES_AHEAD)


@kernel
def _head_at(op: Record, block: int, head: int) -> int:
    address: int = op.weight + (block * op.key_heads + head) * op.head_bytes
    return address


@kernel
def store(op: Record, row: int, slot: int, key_head: int) -> None:
    size, token, odd = op.head_size, slot % PANEL, op.integers
    padded, head = (size + PANEL - 1) // PANEL * PANEL, _head_at(op, slot // PANEL, key_head)
    for is_value in range(2):
        x = floats(op.new_keys + row * op.x_stride + 4 * (is_value * op.key_heads + key_head) * size)
        squares = f32(TINY)
        if odd:
            for i in range(size):
                squares += x[i] * x[i]
            floats(head + 4 * PANEL * padded)[is_value * PANEL + token] = np.sqrt(squares)
        scale = f32(_VALUE_LENGTH if is_value else LENGTH) / np.sqrt(squares)
        for i in range(size):
            line, column = (padded + (i & -PANEL) + token, i & PANEL - 1) if is_value else (i, token)
            at = (line & ~odd) * PANEL + (column << odd) + (line & odd)
            if odd:
                shorts(head)[at] = np.rint(x[i] * scale)
            elif op.cache_width == 2:
                store_half(head + 2 * at, x[i])
            else:
                floats(head)[at] = x[i]


@kernel
def _softmax(op: Record, address: int, head: int, offset: int, count: int, lengths: int) -> f32:
    """Turns scores into weights, and returns their sum. The first key lies `offset` from the query.

    Each weight takes on its value's length, which is 1 in a cache of floats.
    """
    scores = floats(address)
    if op.softcap:
        softcap(address, count, op.softcap)
    if op.extra:
        reach = op.size
        bias = floats(op.extra + 4 * head * (2 * reach + 1))
        for i in range(count):
            scores[i] += bias[min(max(offset + i + reach, 0), 2 * reach)]
    if op.slopes:
        slope = floats(op.slopes)[head]
        for i in range(count):
            scores[i] += slope * f32(np.int32(offset + i))
    peak, total = largest(address, count), f32(0)
    for i in range(count):
        weight = exp_in_range(_NEGLIGIBLE if scores[i] - peak < _NEGLIGIBLE else scores[i] - peak)
        scores[i] = weight * floats(lengths)[i]
        total += weight
    return total


@kernel
def attend(op: Record, run: Record, key_head: int, facts: Record, blocks: Any, scratch: int) -> None:
    """The queries of one run of tokens that share one head of keys. `facts` is the run's first row."""
    start, table, num_keys = facts.position, facts.table, facts.length
    if op.variant == CROSS:
        table, num_keys = facts.encoder_table, facts.encoder_length
    size, group, causal = op.head_size, op.query_heads // op.key_heads, op.variant == CAUSAL
    # Whole groups of keys are skipped, so that the rest are rounded alike in any run.
    skipped = max(0, start + 1 - op.window) // GROUP * GROUP if op.window else 0
    length = (start + run.count if causal else num_keys) - skipped
    used, squares = (length + PANEL - 1) // PANEL, (size + PANEL - 1) // PANEL
    square = op.cache_width * PANEL * PANEL
    stride, score_stride = 4 * (size + -size % GROUP), 4 * (length + -length % GROUP + 16)
    queries, results, scores = scratch, scratch + TILE_ROWS * stride, scratch + 2 * TILE_ROWS * stride
    lengths = scores + TILE_ROWS * score_stride
    pages = lengths + score_stride
    rounded = pages + 8 * (2 * squares * used + PAGES_AHEAD)  # int16 [groups, TILE_ROWS, group]

    # The pages in the order that they are read: keys by block, values by column, then the next head's.
    for block in range(used):
        address = _head_at(op, blocks[table + skipped // PANEL + block], key_head)
        for i in range(squares):
            addresses(pages)[block * squares + i] = address + i * square
            addresses(pages)[(squares + i) * used + block] = address + (squares + i) * square
        for i in range(0, 8 * PANEL * op.integers, CACHE_LINE):
            prefetch(address + 2 * squares * square + i)
    for i in range(0 if op.integers else length):
        floats(lengths)[i] = 1
    for i in range(PAGES_AHEAD):
        addresses(pages)[2 * squares * used + i] = addresses(pages)[0] + op.head_bytes + i * square

    for base in range(0, run.count * group, TILE_ROWS):  # over (token, head of the group) pairs
        count = min(TILE_ROWS, run.count * group - base)
        for i in range(count):
            token, head = (base + i) // group, key_head * group + (base + i) % group
            query, own = op.x + (run.row + token) * op.x_stride + 4 * head * size, queries + i * stride
            copy(query, own, size, op.scalar / f32(LENGTH if op.integers else 1))
            to_int16(own, rounded + i * _GROUP_BYTES, size * op.integers, TILE_ROWS)

        for block in range(used):
            keys, out = pages + 8 * squares * block, scores + 4 * PANEL * block
            x, scales = rounded if op.integers else queries, addresses(keys)[0] + 2 * squares * square
            run_tile(op.tile, count, 1, 0, x, stride, keys, size, out, score_stride, 0, 0, scales, 0)
            if op.integers:
                copy_panel(scales + 4 * PANEL, lengths + 4 * PANEL * block)

        for i in range(count):
            position = start + (base + i) // group - skipped
            first = max(0, position + 1 - op.window) if op.window else 0
            end, own = position + 1 if causal else length, scores + i * score_stride
            head = key_head * group + (base + i) % group
            total = _softmax(op, own + 4 * first, head, first - position, end - first, lengths + 4 * first)
            floats(queries + i * stride)[0] = total  # the query is spent, so its place is free
            for key in range(first):
                floats(own)[key] = 0
            for key in range(end, length):
                floats(own)[key] = 0
            to_int16(own, rounded + i * _GROUP_BYTES, length * op.integers, TILE_ROWS)

        for i in range(squares):
            values, out = pages + 8 * (squares + i) * used, results + 4 * PANEL * i
            x = rounded if op.integers else scores
            run_tile(op.tile, count, 1, 0, x, score_stride, values, length, out, stride, 0, 0, 0, 0)

        for i in range(count):
            token, head = (base + i) // group, key_head * group + (base + i) % group
            target = op.out + (run.row + token) * op.out_stride + 4 * head * size
            total = floats(queries + i * stride)[0] * f32(_VALUE_LENGTH if op.integers else 1)
            copy(results + i * stride, target, size, f32(1) / total)
