"""Attention straight from the cache's blocks.

A block holds PANEL tokens. For each head it has keys as [size, PANEL] and then values as
[size / PANEL, PANEL, PANEL], with the size rounded up. So both products of attention are ordinary tiles.
"""

from typing import Any

import numpy as np

from sagegen.kernels.cpu.intrinsics import floats, kernel, store_half
from sagegen.kernels.cpu.machine import PANEL, TILE_ROWS
from sagegen.kernels.cpu.rowwise import copy, exp, largest, softcap
from sagegen.kernels.cpu.tape import CAUSAL, Record
from sagegen.kernels.cpu.tiles import run_tile

_NEGLIGIBLE = np.float32(-60)  # ALiBi leaves most keys below this, and subnormal products are slow


def scratch_floats(head_size: int, max_keys: int) -> int:
    """What one thread needs: a tile's queries, results and scores."""
    return TILE_ROWS * (2 * (head_size + PANEL) + max_keys + 2 * PANEL)


@kernel
def _padded(size: int) -> int:
    return (size + PANEL - 1) // PANEL * PANEL


@kernel
def _keys_of(op: Record, block: int, head: int) -> int:
    address: int = (
        op.weight + (block * op.key_heads + head) * 2 * PANEL * _padded(op.head_size) * op.cache_width
    )
    return address


@kernel
def store(op: Record, row: int, slot: int) -> None:
    size, padded, token = op.head_size, _padded(op.head_size), slot % PANEL
    for head in range(op.key_heads):
        source, target = op.x + row * op.x_stride + 4 * head * size, _keys_of(op, slot // PANEL, head)
        key, value = floats(source), floats(source + 4 * op.key_heads * size)
        for i in range(size):
            key_at, value_at = i * PANEL + token, PANEL * (padded + i // PANEL * PANEL + token) + i % PANEL
            if op.cache_width == 2:
                store_half(target + 2 * key_at, key[i])
                store_half(target + 2 * value_at, value[i])
            else:
                floats(target)[key_at], floats(target)[value_at] = key[i], value[i]


@kernel
def _softmax(op: Record, address: int, head: int, position: int, first: int, end: int) -> np.float32:
    """Turns the scores of keys first..end into weights, and returns their sum."""
    scores, count = floats(address), end - first
    if op.softcap:
        softcap(address, count, op.softcap)
    if op.extra:
        reach = op.size
        bias = floats(op.extra + 4 * head * (2 * reach + 1))
        for i in range(count):
            scores[i] += bias[min(max(first + i - position + reach, 0), 2 * reach)]
    if op.slopes:
        slope = floats(op.slopes)[head]
        for i in range(count):
            scores[i] += slope * np.float32(np.int32(first + i - position))
    peak, total = largest(address, count), np.float32(0)
    for i in range(count):
        weight = np.float32(0) if scores[i] - peak < _NEGLIGIBLE else exp(scores[i] - peak)
        scores[i] = weight
        total += weight
    return total


@kernel
def attend(op: Record, run: Record, key_head: int, start: int, blocks: Any, scratch: int) -> None:
    """The queries of one run of tokens, at positions from `start`, that share one head of keys."""
    size, padded, group = op.head_size, _padded(op.head_size), op.query_heads // op.key_heads
    table, length = run.table, start + run.count if op.variant == CAUSAL else run.length
    first_block = max(0, start + 1 - op.window) // PANEL if op.window else 0
    last_block = (length - 1) // PANEL

    step, to_values = op.cache_width * PANEL, op.cache_width * PANEL * padded
    first_keys = _keys_of(op, blocks[table + first_block], key_head)
    stride, score_stride = 4 * padded, 4 * (PANEL * (last_block + 1) + 16)
    queries, results, scores = scratch, scratch + TILE_ROWS * stride, scratch + 2 * TILE_ROWS * stride

    for base in range(0, run.count * group, TILE_ROWS):  # over (token, head of the group) pairs
        count = min(TILE_ROWS, run.count * group - base)
        for i in range(count):
            token, head = (base + i) // group, key_head * group + (base + i) % group
            query = op.x + (run.row + token) * op.x_stride + 4 * head * size
            copy(query, queries + i * stride, size, op.scalar)

        # Each product prefetches the next one's half block: keys, then values, then the next head's keys.
        ahead = first_keys
        for block in range(first_block, last_block + 1):
            keys, out = ahead, scores + 4 * PANEL * block
            ahead = (
                _keys_of(op, blocks[table + block + 1], key_head)
                if block < last_block
                else first_keys + to_values
            )
            run_tile(op.tile, count, queries, stride, keys, size, out, score_stride, 0, ahead, step)

        for i in range(count):
            position, head = start + (base + i) // group, key_head * group + (base + i) % group
            first = max(0, position + 1 - op.window) if op.window else 0
            end = position + 1 if op.variant == CAUSAL else length
            own = scores + i * score_stride
            for key in range(first_block * PANEL, first):
                floats(own)[key] = 0
            for key in range(end, length):
                floats(own)[key] = 0
            total = _softmax(op, own + 4 * first, head, position, first, end)
            floats(queries + i * stride)[0] = total  # the query is spent, so its place is free

        for block in range(first_block, last_block + 1):
            values, x, depth = ahead, scores + 4 * PANEL * block, min(PANEL, length - block * PANEL)
            ahead = to_values + (
                _keys_of(op, blocks[table + block + 1], key_head)
                if block < last_block
                else first_keys + to_values
            )
            for column in range(0, padded, PANEL):
                at, out, add = step * column, results + 4 * column, block > first_block
                run_tile(
                    op.tile, count, x, score_stride, values + at, depth, out, stride, add, ahead + at, step
                )

        for i in range(count):
            token, head = (base + i) // group, key_head * group + (base + i) % group
            target = op.out + (run.row + token) * op.out_stride + 4 * head * size
            copy(results + i * stride, target, size, np.float32(1) / floats(queries + i * stride)[0])
