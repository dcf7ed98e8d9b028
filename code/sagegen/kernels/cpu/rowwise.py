"""Kernels that work on one row at a time. LLVM vectorizes their plain loops.

A row is passed as the address of its float32 numbers.
"""

import numpy as np

from sagegen.kernels.cpu.intrinsics import (
    as_exponent,
    floats,
    inlined_kernel,
    kernel,
    larger,
    ordered_kernel,
    prefetch,
    shorts,
)
from sagegen.kernels.cpu.machine import CACHE_LINE
from sagegen.kernels.cpu.tape import CLAMPED_SWIGLU, GELU, GELU_TANH, IDENTITY, RELU, SILU, Record

f32 = np.float32
_ZERO = f32(0)
_ONE = f32(1)
_CHUNK = 256  # the logits that are prefetched, or skipped, together
_LOG2_E = f32(1.4426950408889634)
_ROUNDER = f32(1.5 * 2**23 + 127)  # adding it leaves the nearest integer, plus 127, in a float's low bits


@ordered_kernel
def exp_in_range(x: f32) -> f32:
    """Returns e ** x, for x from -87 to 88.

    It is within 2e-7 + 5e-8 * |x| of libm's, which cannot be vectorized.
    """
    biased = x * _LOG2_E + _ROUNDER  # its low bits are now the exponent of the nearest power of two
    rest = x * _LOG2_E - (biased - _ROUNDER)
    # The minimax polynomial for 2 ** rest.
    series = f32(0.0555073375) + rest * (f32(0.00967151286) + rest * f32(0.00132647271))
    series = _ONE + rest * (f32(0.693146978) + rest * (f32(0.240222421) + rest * series))
    return f32(series * as_exponent(biased))


@kernel
def exp(x: f32) -> f32:
    """Returns e ** x, with x clamped to the range of `exp_in_range`. A NaN stays one."""
    x = f32(-87) if x < f32(-87) else x
    x = f32(88) if x > f32(88) else x
    return exp_in_range(x)


@kernel
def norm(op: Record, source: int, weight: int, target: int, width: int) -> None:
    """Writes or adds the layer norm or RMS norm of `source` to `target`, which may be the same row."""
    x = floats(source)
    gain = floats(weight)
    out = floats(target)
    mean = _ZERO
    if op.norm_centered:
        for i in range(width):
            mean += x[i]
        mean /= f32(width)
    squares = _ZERO
    for i in range(width):
        squares += (x[i] - mean) * (x[i] - mean)
    scale = _ONE / np.sqrt(squares / f32(width) + op.norm_eps)

    if op.adds_to_out:
        for i in range(width):
            out[i] += (x[i] - mean) * scale * gain[i]
    elif source == target:  # LLVM would not vectorize the loop below for these
        for i in range(width):
            x[i] = (x[i] - mean) * scale * gain[i]
    else:
        for i in range(width):
            out[i] = (x[i] - mean) * scale * gain[i]
    if op.norm_bias:
        bias = floats(op.norm_bias)
        for i in range(width):
            out[i] += bias[i]


@kernel
def softcap(address: int, width: int, limit: f32) -> None:
    """Replaces each number x with limit * tanh(x / limit)."""
    x = floats(address)
    for i in range(width):
        x[i] = limit - f32(2) * limit / (_ONE + exp(f32(2) / limit * x[i]))


@kernel
def _normal_tail(x: f32) -> f32:
    """Returns the normal distribution's mass beyond |x|, within 1e-7: Abramowitz and Stegun's 26.2.17."""
    t = _ONE / (_ONE + f32(0.2316419) * abs(x))
    series = f32(1.781477937) + t * (f32(-1.821255978) + t * f32(1.330274429))
    series = t * (f32(0.319381530) + t * (f32(-0.356563782) + t * series))
    return f32(series * f32(0.3989422804014327) * exp(f32(-0.5) * min(x * x, f32(120))))  # never subnormal


@kernel
def activate(op: Record, source: int, target: int) -> None:
    """Writes the activation function of `source` to `target`, times the second half of `source` if gated."""
    x = floats(source)
    out = floats(target)
    width = op.out_width
    if op.activation == CLAMPED_SWIGLU:
        limit = op.limit
        alpha = op.swiglu_alpha
        for i in range(width):
            gate = limit if x[i] > limit else x[i]
            value = limit if x[width + i] > limit else x[width + i]
            value = -limit if value < -limit else value
            out[i] = gate / (_ONE + exp(-alpha * gate)) * (value + _ONE)
        return
    if op.activation == RELU:
        for i in range(width):
            out[i] = _ZERO if x[i] < _ZERO else x[i]
    elif op.activation == GELU:
        for i in range(width):
            tail = _normal_tail(x[i])
            mass_below = tail if x[i] < _ZERO else _ONE - tail
            out[i] = x[i] * mass_below
    else:  # SILU and GELU_TANH are both x * sigmoid(linear * x + cubic * x^3)
        linear = _ONE
        cubic = _ZERO
        if op.activation == GELU_TANH:
            linear = f32(1.5957691216057308)
            cubic = f32(0.07135481627260025)
        for i in range(width):
            out[i] = x[i] / (_ONE + exp(-x[i] * (linear + cubic * x[i] * x[i])))
    if op.gated:
        for i in range(width):
            out[i] *= x[width + i]


@inlined_kernel
def gate_factor(activation: int, gate: f32) -> f32:
    """Returns the gate itself, its sigmoid or its SiLU."""
    if activation == IDENTITY:
        return gate
    numerator = gate if activation == SILU else _ONE
    return numerator / (_ONE + exp(-gate))


@kernel
def apply_gates(op: Record, source: int, gates_address: int, target: int) -> None:
    """Writes `source` times the activation of its gates to `target`, after any norm of each head."""
    width = op.out_width
    if op.norm_weight:
        for first in range(0, width, op.head_size):
            norm(op, source + 4 * first, op.norm_weight, target + 4 * first, op.head_size)
    else:
        copy_scaled(source, target, width, _ONE)
    activation = op.activation
    gates = floats(gates_address)
    out = floats(target)
    if op.gates_width == 1:
        factor = gate_factor(activation, gates[0])
        for i in range(width):
            out[i] *= factor
    else:
        for i in range(width):
            out[i] *= gate_factor(activation, gates[i])


@kernel
def clamp(address: int, width: int, limit: f32) -> None:
    """Clamps each number to ±limit, in place. A NaN stays one."""
    x = floats(address)
    for i in range(width):
        value = x[i]
        if value > limit:
            value = limit
        elif value < -limit:
            value = -limit
        x[i] = value


@kernel
def rotate(op: Record, address: int, position: int) -> None:
    """Rotates each head of a row's queries and keys by its position's angles, after any norm of heads."""
    size = op.head_size
    half = size // 2
    angles = floats(op.angles + 4 * position * size)
    for head in range(op.query_heads + op.key_heads):
        head_address = address + 4 * head * size
        if op.norm_weight:
            norm(op, head_address, op.norm_weight + 4 * head * size, head_address, size)
        x = floats(head_address)
        for i in range(half):
            first = x[i]
            second = x[half + i]
            cos = angles[i]
            sin = angles[half + i]
            x[i] = first * cos - second * sin
            x[half + i] = second * cos + first * sin
    if op.normalizes_values:
        for head in range(op.query_heads + op.key_heads, op.query_heads + 2 * op.key_heads):
            head_address = address + 4 * head * size
            norm(op, head_address, op.norm_weight + 4 * head * size, head_address, size)


@kernel
def scale(address: int, width: int, factor: f32) -> None:
    """Multiplies a row in place."""
    x = floats(address)
    for i in range(width):
        x[i] *= factor


@kernel
def add_low_rank(op: Record, source: int, target: int, adapter: int) -> None:
    """Adds the adapter's update, source @ down.T @ up, to `target`. Adapter 0 is the base model."""
    if adapter == 0:
        return
    x = floats(source)
    out = floats(target)
    num_inputs = op.x_width
    num_outputs = op.out_width
    for component in range(adapter * op.lora_rank, (adapter + 1) * op.lora_rank):
        down = floats(op.lora_down + 4 * component * num_inputs)
        up = floats(op.lora_up + 4 * component * num_outputs)
        amount = _ZERO
        for i in range(num_inputs):
            amount += x[i] * down[i]
        for i in range(num_outputs):
            out[i] += amount * up[i]


@kernel
def reorder(source: int, target: int, order: int, width: int) -> None:
    """Sets target[i] to source[order[i]]. The indices in `order` are float32."""
    x = floats(source)
    out = floats(target)
    indices = floats(order)
    for i in range(width):
        out[i] = x[np.int32(indices[i])]


@kernel
def largest(address: int, count: int) -> f32:
    """Returns the largest of `count` numbers. There must be at least one."""
    x = floats(address)
    best: f32 = x[0]
    for i in range(count):
        best = larger(x[i], best)
    return best


@kernel
def _prefetch_chunk(address: int) -> None:
    """Prefetches the _CHUNK numbers from `address` on."""
    for line in range(0, 4 * _CHUNK, CACHE_LINE):
        prefetch(address + line)


@kernel
def log_softmax(address: int, width: int, next_row: int) -> None:
    """Turns logits into log probabilities, in place. Meanwhile it prefetches `next_row`."""
    x = floats(address)
    peak = largest(address, width)
    total = _ZERO
    for first in range(0, width, _CHUNK):
        _prefetch_chunk(next_row + 4 * first)
        chunk = floats(address + 4 * first)
        for i in range(min(_CHUNK, width - first)):
            total += exp(chunk[i] - peak)
    shift = peak + np.log(total)
    for i in range(width):
        x[i] -= shift


@kernel
def top_scores(address: int, width: int, out_scores: int, out_tokens: int, count: int) -> None:
    """Writes a row's `count` highest scores, the best first, and their tokens as float32.

    It is an insertion sort, which skips each chunk that has nothing above the last score kept.
    """
    x = floats(address)
    scores = floats(out_scores)
    tokens = floats(out_tokens)
    for first in range(0, width, _CHUNK):
        end = min(first + _CHUNK, width)
        _prefetch_chunk(address + 4 * (first + 4 * _CHUNK))
        if first >= count and not largest(address + 4 * first, end - first) > scores[count - 1]:
            continue
        for token in range(first, end):
            if token < count or x[token] > scores[count - 1]:
                place = min(token, count - 1)
                while place and x[token] > scores[place - 1]:
                    scores[place] = scores[place - 1]
                    tokens[place] = tokens[place - 1]
                    place -= 1
                scores[place] = x[token]
                tokens[place] = token


@kernel
def copy_bits(source: int, target: int, width: int) -> None:
    """Copies `width` numbers bit for bit."""
    for i in range(2 * width):
        shorts(target)[i] = shorts(source)[i]


@kernel
def copy_scaled(source: int, target: int, width: int, scale: f32) -> None:
    """Sets target[i] to source[i] * scale."""
    x = floats(source)
    out = floats(target)
    for i in range(width):
        out[i] = x[i] * scale
