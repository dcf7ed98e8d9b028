"""Kernels that work on one row at a time. LLVM vectorizes their plain loops."""

import numpy as np

from sagegen.kernels.cpu.intrinsics import (
    addresses,
    as_exponent,
    floats,
    kernel,
    larger,
    ordered_kernel,
    prefetch,
)
from sagegen.kernels.cpu.machine import CACHE_LINE
from sagegen.kernels.cpu.tape import GELU, GELU_TANH, RELU, Record

f32 = np.float32
_ZERO, _ONE = f32(0), f32(1)
_CHUNK = 256
_LOG2_E, _ROUNDER = f32(1.4426950408889634), f32(1.5 * 2**23 + 127)


@ordered_kernel
def exp_in_range(x: f32) -> f32:
    """From -87 to 88, within 2e-7 + 5e-8 * |x| of libm's, which cannot be vectorized."""
    biased = x * _LOG2_E + _ROUNDER  # its low bits are now the exponent of the nearest power of two
    rest = x * _LOG2_E - (biased - _ROUNDER)
    # The minimax polynomial for 2 ** rest.
    series = f32(0.0555073375) + rest * (f32(0.00967151286) + rest * f32(0.00132647271))
    series = _ONE + rest * (f32(0.693146978) + rest * (f32(0.240222421) + rest * series))
    return f32(series * as_exponent(biased))


@kernel
def exp(x: f32) -> f32:
    x = f32(-87) if x < f32(-87) else x
    return exp_in_range(f32(88) if x > f32(88) else x)


@kernel
def norm(op: Record, source: int, weight: int, bias: int, target: int, width: int) -> None:
    x, gain, out = floats(source), floats(weight), floats(target)
    mean = squares = _ZERO
    if op.variant:
        for i in range(width):
            mean += x[i]
        mean /= f32(width)
    for i in range(width):
        squares += (x[i] - mean) * (x[i] - mean)
    scale = _ONE / np.sqrt(squares / f32(width) + op.scalar)
    if op.flag:
        for i in range(width):
            out[i] += (x[i] - mean) * scale * gain[i]
    elif source == target:  # LLVM would not vectorize the loop below for these
        for i in range(width):
            x[i] = (x[i] - mean) * scale * gain[i]
    else:
        for i in range(width):
            out[i] = (x[i] - mean) * scale * gain[i]
    for i in range(width if bias else 0):
        out[i] += floats(bias)[i]


@kernel
def softcap(address: int, width: int, limit: f32) -> None:
    x = floats(address)
    for i in range(width):
        x[i] = limit - f32(2) * limit / (_ONE + exp(f32(2) / limit * x[i]))


@kernel
def _normal_tail(x: f32) -> f32:
    """The normal distribution's mass beyond |x|, within 1e-7: Abramowitz and Stegun's formula 26.2.17."""
    t = _ONE / (_ONE + f32(0.2316419) * abs(x))
    series = f32(1.781477937) + t * (f32(-1.821255978) + t * f32(1.330274429))
    series = t * (f32(0.319381530) + t * (f32(-0.356563782) + t * series))
    return f32(series * f32(0.3989422804014327) * exp(f32(-0.5) * min(x * x, f32(120))))  # never subnormal


@kernel
def activate(op: Record, row: int) -> None:
    x, out, width = floats(op.x + row * op.x_stride), floats(op.out + row * op.out_stride), op.out_width
    if op.variant == RELU:
        for i in range(width):
            out[i] = _ZERO if x[i] < _ZERO else x[i]
    elif op.variant == GELU:
        for i in range(width):
            tail = _normal_tail(x[i])
            out[i] = x[i] * (tail if x[i] < _ZERO else _ONE - tail)
    else:
        # Both are x * sigmoid(linear * x + cubic * x^3).
        linear = f32(1.5957691216057308) if op.variant == GELU_TANH else _ONE
        cubic = f32(0.07135481627260025) if op.variant == GELU_TANH else _ZERO
        for i in range(width):
            out[i] = x[i] / (_ONE + exp(-x[i] * (linear + cubic * x[i] * x[i])))
    if op.flag:
        for i in range(width):
            out[i] *= x[width + i]


@kernel
def clamp(address: int, width: int, limit: f32) -> None:
    x = floats(address)
    for i in range(width):
        x[i] = limit if x[i] > limit else -limit if x[i] < -limit else x[i]


@kernel
def rotate(op: Record, row: int, position: int) -> None:
    size, half = op.head_size, op.head_size // 2
    angles = floats(op.weight + 4 * position * size)
    for head in range(op.query_heads + op.key_heads):
        address = op.x + row * op.x_stride + 4 * head * size
        if op.extra:
            norm(op, address, op.extra + 4 * head * size, op.slopes, address, size)  # `slopes` is 0: no bias
        x = floats(address)
        for i in range(half):
            first, second, cos, sin = x[i], x[half + i], angles[i], angles[half + i]
            x[i] = first * cos - second * sin
            x[half + i] = second * cos + first * sin


@kernel
def low_rank(op: Record, row: int, adapter: int) -> None:
    if adapter == 0:
        return
    x, out = floats(op.x + row * op.x_stride), floats(op.out + row * op.out_stride)
    inputs, outputs = op.x_width, op.out_width
    for rank in range(adapter * op.size, (adapter + 1) * op.size):
        down, up = floats(op.weight + 4 * rank * inputs), floats(op.extra + 4 * rank * outputs)
        amount = _ZERO
        for i in range(inputs):
            amount += x[i] * down[i]
        for i in range(outputs):
            out[i] += amount * up[i]


@kernel
def reorder(source: int, target: int, order: int, width: int) -> None:
    x, out, places = floats(source), floats(target), floats(order)
    for i in range(width):
        out[i] = x[np.int32(places[i])]


@kernel
def largest(address: int, count: int) -> f32:
    x = floats(address)
    best: f32 = x[0]
    for i in range(count):
        best = larger(x[i], best)
    return best


@kernel
def _prefetch_chunk(address: int) -> None:
    for line in range(0, 4 * _CHUNK, CACHE_LINE):
        prefetch(address + line)


@kernel
def log_softmax(address: int, width: int, next_row: int) -> None:
    x, peak, total = floats(address), largest(address, width), _ZERO
    for first in range(0, width, _CHUNK):
        _prefetch_chunk(next_row + 4 * first)
        for i in range(min(_CHUNK, width - first)):
            total += exp(floats(address + 4 * first)[i] - peak)
    shift = peak + np.log(total)
    for i in range(width):
        x[i] -= shift


@kernel
def top(address: int, width: int, scores: int, tokens: int, count: int) -> None:
    """An insertion sort, which skips each chunk that has nothing above the last score kept."""
    x, best, places = floats(address), floats(scores), floats(tokens)
    for first in range(0, width, _CHUNK):
        end = min(first + _CHUNK, width)
        _prefetch_chunk(address + 4 * (first + 4 * _CHUNK))
        if first >= count and not largest(address + 4 * first, end - first) > best[count - 1]:
            continue
        for token in range(first, end):
            if token < count or x[token] > best[count - 1]:
                place = min(token, count - 1)
                while place and x[token] > best[place - 1]:
                    best[place], places[place] = best[place - 1], places[place - 1]
                    place -= 1
                best[place], places[place] = x[token], token


@kernel
def copy_bits(source: int, target: int, width: int) -> None:
    """In pairs of floats. Rows have room for one more."""
    for i in range((width + 1) // 2):
        addresses(target)[i] = addresses(source)[i]


@kernel
def copy(source: int, target: int, width: int, scale: f32) -> None:
    x, out = floats(source), floats(target)
    for i in range(width):
        out[i] = x[i] * scale
