"""The operations that advance a sequence's recurrent state: a short convolution, and the gated delta rule.

An item takes all of a span's tokens in turn, for some channels or for one head. So a token's result has the
same bits however its sequence is cut into steps.

The delta rule's columns are independent. So a head's matrix lies in tiles of [key size, PANEL], and each tile
stays in a core's first cache for a chunk of tokens. The functions that take a `builder` write LLVM code.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from sagegen.kernels.cpu.intrinsics import (
    F32,
    I32,
    I64,
    Value,
    call,
    define,
    emit_prefetch,
    floats,
    inlined_kernel,
    kernel,
    prefetch,
)
from sagegen.kernels.cpu.machine import CACHE_LINE, PANEL
from sagegen.kernels.cpu.rowwise import copy_scaled, exp, gate_factor
from sagegen.kernels.cpu.tape import IDENTITY, Record

f32 = np.float32
CHANNELS = 512  # in an item of a convolution
_AHEAD = 2  # how many tokens ahead a convolution prefetches
_CHUNK = 32  # the tokens that meet one tile before the next
_LENGTH_EPS = f32(1e-6)  # under the root, as a query or a key is scaled to length 1
_LINE = ir.VectorType(F32, PANEL)  # one line of a tile
_LINE_BYTES = 4 * PANEL


@kernel
def _fill_with_zeros(address: int, count: int) -> None:
    x = floats(address)
    for i in range(count):
        x[i] = 0


@inlined_kernel
def _input_address(op: Record, x: int, state: int, token: int) -> int:
    """Returns where a span's input at that token lies. Those before its first are in the state."""
    if token >= 0:
        address: int = x + token * op.x_stride
    else:
        address = state + 4 * (op.num_taps - 1 + token) * op.x_width
    return address


@kernel
def convolve(op: Record, span: Record, first_token: Record, part: int) -> None:
    """Convolves one `part` of a span's channels, and keeps their last inputs in its state."""
    offset = 4 * CHANNELS * part
    width = min(CHANNELS, op.x_width - CHANNELS * part)
    num_kept = op.num_taps - 1
    activation = op.activation
    x = op.x + span.first_row * op.x_stride + offset
    state = op.states + first_token.state * op.state_stride + offset
    if first_token.position == 0:
        for kept in range(num_kept):
            _fill_with_zeros(state + 4 * kept * op.x_width, width)

    for token in range(span.num_rows):
        target = op.out + (span.first_row + token) * op.out_stride + offset
        out = floats(target)
        if token + _AHEAD < span.num_rows:  # the rows lie too far apart for the processor to foresee them
            for line in range(0, 4 * width, CACHE_LINE):
                prefetch(x + (token + _AHEAD) * op.x_stride + line)
                prefetch(target + _AHEAD * op.out_stride + line)
        if op.bias:
            copy_scaled(op.bias + offset, target, width, f32(1))
        else:
            _fill_with_zeros(target, width)
        for tap in range(op.num_taps):
            inputs = floats(_input_address(op, x, state, token + tap - num_kept))
            weights = floats(op.filters + 4 * tap * op.x_width + offset)
            for i in range(width):
                out[i] += weights[i] * inputs[i]
        if activation != IDENTITY:
            for i in range(width):
                out[i] = gate_factor(activation, out[i])

    for kept in range(num_kept):
        source = _input_address(op, x, state, span.num_rows - num_kept + kept)
        copy_scaled(source, state + 4 * kept * op.x_width, width, f32(1))


def _at(builder: Any, base: Value, index: Value, stride: int) -> Value:
    return builder.add(base, builder.mul(index, I64(stride)))


def _load_line(builder: Any, address: Value) -> Value:
    return builder.load(builder.inttoptr(address, _LINE.as_pointer()), align=1)


def _store_line(builder: Any, line: Value, address: Value) -> None:
    builder.store(line, builder.inttoptr(address, _LINE.as_pointer()), align=1)


def _load_repeated(builder: Any, address: Value, index: Value) -> Value:
    """Returns a line that has the float at that index in every lane."""
    number = builder.load(builder.inttoptr(_at(builder, address, index, 4), F32.as_pointer()))
    line = builder.insert_element(_LINE(None), number, I32(0))
    return builder.shuffle_vector(line, line, ir.VectorType(I32, PANEL)(None))


def _multiply_add(builder: Any, left: Value, right: Value, addend: Value) -> Value:
    return call(builder, f"llvm.fmuladd.v{PANEL}f32", _LINE, left, right, addend)


def _accumulate(builder: Any, sums: Value, left: Value, right: Value) -> None:
    builder.store(_multiply_add(builder, left, right, builder.load(sums)), sums)


def _emit_recall(builder: Any, tile: Value, size: Value, key: Value, recalled: Value) -> None:
    """Writes key @ tile to `recalled`."""
    sums = cgutils.alloca_once_value(builder, _LINE(None))
    with cgutils.for_range(builder, size) as loop:
        line = _load_line(builder, _at(builder, tile, loop.index, _LINE_BYTES))
        _accumulate(builder, sums, _load_repeated(builder, key, loop.index), line)
    _store_line(builder, builder.load(sums), recalled)


def _emit_update(
    builder: Any, tile: Value, size: Value, token: Value, next_key: Value, value: Value, recalled: Value,
    out: Value,
) -> None:  # fmt: skip
    """Applies a prepared token to a tile, and writes its result to `out`. It prefetches the next tile.

    `recalled` comes with what the token's key found in the tile, and is left with what the next key finds.
    """
    query = _at(builder, token, size, 4)
    gates = _at(builder, token, size, 8)
    decay = _load_repeated(builder, gates, I64(0))
    strength = _load_repeated(builder, gates, I64(1))
    known = builder.fmul(decay, _load_line(builder, recalled))
    change = builder.fmul(strength, builder.fsub(_load_line(builder, value), known))

    results = cgutils.alloca_once_value(builder, _LINE(None))
    next_recalled = cgutils.alloca_once_value(builder, _LINE(None))
    with cgutils.for_range(builder, size) as loop:
        address = _at(builder, tile, loop.index, _LINE_BYTES)
        for offset in range(0, _LINE_BYTES, CACHE_LINE):
            emit_prefetch(builder, builder.add(_at(builder, address, size, _LINE_BYTES), I64(offset)), 2)
        decayed = builder.fmul(decay, _load_line(builder, address))
        line = _multiply_add(builder, _load_repeated(builder, token, loop.index), change, decayed)
        _store_line(builder, line, address)
        _accumulate(builder, results, _load_repeated(builder, query, loop.index), line)
        _accumulate(builder, next_recalled, _load_repeated(builder, next_key, loop.index), line)
    _store_line(builder, builder.load(results), out)
    _store_line(builder, builder.load(next_recalled), recalled)


_recall = define(types.void(*[types.int64] * 4), _emit_recall)
_update = define(types.void(*[types.int64] * 7), _emit_update)


@kernel
def _copy_with_length(source: int, target: int, size: int, length: f32) -> None:
    """Copies a vector, scaled to that length."""
    x = floats(source)
    squares = _LENGTH_EPS
    for i in range(size):
        squares += x[i] * x[i]
    copy_scaled(source, target, size, length / np.sqrt(squares))


@kernel
def _prepare_token(op: Record, row: int, head: int, target: int) -> None:
    """Writes what every tile needs of a token: its key, its query, the decay, and the update's strength."""
    size = op.head_size
    query = op.x + row * op.x_stride + 4 * size * (head // (op.value_heads // op.key_heads))
    _copy_with_length(query + 4 * size * op.key_heads, target, size, f32(1))
    _copy_with_length(query, target + 4 * size, size, f32(1) / np.sqrt(f32(size)))

    gates = floats(op.gates + row * op.gates_stride)
    interval = gates[op.value_heads + head] + floats(op.decay_biases)[head]
    if interval < 20:  # beyond that, softplus changes nothing
        interval = f32(np.log(1.0 + np.float64(exp(interval))))
    floats(target)[2 * size] = exp(-floats(op.decay_rates)[head] * interval)
    floats(target)[2 * size + 1] = f32(1) / (f32(1) + exp(-gates[head]))


@kernel
def delta_rule(op: Record, span: Record, first_token: Record, head: int, scratch: int) -> None:
    """Runs the gated delta rule over a span, for one value head."""
    size = op.head_size
    state = op.states + first_token.state * op.state_stride + 4 * head * size * op.value_size
    if first_token.position == 0:
        _fill_with_zeros(state, size * op.value_size)
    values = op.x + 4 * (2 * op.key_heads * size + head * op.value_size)
    results = op.out + 4 * head * op.value_size
    recalled = scratch
    tokens = scratch + _LINE_BYTES
    token_bytes = 8 * size + CACHE_LINE

    end_row = span.first_row + span.num_rows
    for first_row in range(span.first_row, end_row, _CHUNK):
        count = min(_CHUNK, end_row - first_row)
        for number in range(count):
            _prepare_token(op, first_row + number, head, tokens + number * token_bytes)
        for column in range(0, op.value_size, PANEL):
            tile = state + 4 * column * size
            _recall(tile, size, tokens, recalled)
            for number in range(count):
                next_key = tokens + min(number + 1, count - 1) * token_bytes
                value = values + (first_row + number) * op.x_stride + 4 * column
                out = results + (first_row + number) * op.out_stride + 4 * column
                _update(tile, size, tokens + number * token_bytes, next_key, value, recalled, out)
