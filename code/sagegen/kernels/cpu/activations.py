"""Rounds activations to the groups that the integer tiles and AMX multiply.

Activations have a few huge channels, which in 8 bits would leave the rest of their group almost no levels. So
each group on both sides first goes through a Hadamard transform: it spreads every channel over the whole
group, and since it is orthogonal it leaves the group's dot product as it was.

In 16 bits there are levels enough. A group on either side is scaled to the Euclidean norm INT16_NORM, so
their dot product, which is at most that squared, fits 32 bits.

The functions that take a `builder` write LLVM code, in which a group is one vector of GROUP lanes.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from sagegen.kernels.cpu.intrinsics import F32, I16, I32, I64, Value, call, define, floats, kernel, splat
from sagegen.kernels.cpu.machine import GROUP, INPUT_GROUP_BYTES, NARROW_SUMS
from sagegen.kernels.cpu.tape import Record

HADAMARD_STAGES = GROUP.bit_length() - 1
INT8_OFFSET = 128  # added to int8 weights, since the processor's dot product wants one side unsigned
INT4_OFFSET = 8  # likewise
SUM_MASK = 0xFFFF if NARROW_SUMS else -1  # the bits of an int4 tile's accumulators
TINY = 1e-30  # keeps a group of zeros from having a scale of zero
INT16_NORM = 32760
_INT8_GROUP_BYTES = INPUT_GROUP_BYTES[8]
# For a plain int as an argument, numba would compile `round_to_int16` a second time.
_INT16_GROUP_BYTES: Any = np.int64(INPUT_GROUP_BYTES[16])
_REALS = ir.VectorType(F32, GROUP)
_INTEGERS = ir.VectorType(I32, GROUP)
_ROUNDER = splat(_REALS, 1.5 * 2**23)  # adding it leaves the nearest integer in a float's low bits


def _load_group(builder: Any, address: Value) -> Value:
    return builder.load(builder.inttoptr(address, _REALS.as_pointer()), align=1)


def _store(builder: Any, target: Value, value: Value, offset: int) -> None:
    """Stores a value `offset` bytes after `target`."""
    address = builder.add(target, I64(offset))
    builder.store(value, builder.inttoptr(address, value.type.as_pointer()), align=1)


def _store_levels(builder: Any, target: Value, x: Value, scale: Value, bits: int) -> Value:
    """Rounds x / scale to integers of that many bits, and stores them and then the scale.

    Returns those levels, as int32.
    """
    inverse = builder.insert_element(_REALS(None), builder.fdiv(F32(1), scale), I32(0))
    inverses = builder.shuffle_vector(inverse, inverse, _INTEGERS(None))
    biased = call(builder, f"llvm.fmuladd.v{GROUP}f32", _REALS, x, inverses, _ROUNDER)
    levels = builder.sub(builder.bitcast(biased, _INTEGERS), builder.bitcast(_ROUNDER, _INTEGERS))
    _store(builder, target, builder.trunc(levels, ir.VectorType(ir.IntType(bits), GROUP)), 0)
    _store(builder, target, scale, GROUP * bits // 8)
    return levels


def _emit_int16(builder: Any, source: Value, target: Value) -> None:
    """Rounds a group to int16, scaled to the norm INT16_NORM."""
    x = _load_group(builder, source)
    squares = call(builder, f"llvm.vector.reduce.fadd.v{GROUP}f32", F32, F32(TINY), builder.fmul(x, x))
    squares.fastmath.add("reassoc")
    norm = call(builder, "llvm.sqrt.f32", F32, squares)
    scale = builder.fmul(norm, F32(1 / INT16_NORM))
    _store_levels(builder, target, x, scale, 16)


def _emit_bfloat16(builder: Any, source: Value, target: Value) -> None:
    """Rounds a group to the nearest bfloat16 numbers, and a tie to the even one."""
    x = _load_group(builder, source)
    sixteen = splat(_INTEGERS, 16)
    bits = builder.bitcast(x, _INTEGERS)
    plus_half = builder.add(bits, splat(_INTEGERS, 0x7FFF))
    last_kept_bit = builder.and_(builder.lshr(bits, sixteen), splat(_INTEGERS, 1))
    rounded = builder.add(plus_half, last_kept_bit)
    is_nan = builder.fcmp_unordered("uno", x, x)
    high_halves = builder.lshr(builder.select(is_nan, splat(_INTEGERS, -1), rounded), sixteen)
    _store(builder, target, builder.trunc(high_halves, ir.VectorType(I16, GROUP)), 0)


def _swap_lanes(builder: Any, x: Value, bit: int) -> Value:
    """Swaps every two lanes whose numbers differ only in that bit."""
    return builder.shuffle_vector(x, x, _INTEGERS([lane ^ bit for lane in range(GROUP)]))


def _hadamard_transform(builder: Any, x: Value) -> Value:
    """Returns a group times the Hadamard matrix, with one butterfly for each bit of a lane's number."""
    for stage in range(HADAMARD_STAGES):
        bit = 1 << stage
        signs = _REALS([-1.0 if lane & bit else 1.0 for lane in range(GROUP)])
        x = call(builder, f"llvm.fmuladd.v{GROUP}f32", _REALS, x, signs, _swap_lanes(builder, x, bit))
    return x


def _magnitude_bits(builder: Any, x: Value) -> Value:
    """Returns the bits of |x|, as integers. They keep their order, and a NaN comes out as the largest."""
    return builder.and_(builder.bitcast(x, _INTEGERS), splat(_INTEGERS, 0x7FFFFFFF))


def _int8_scale(builder: Any, x: Value) -> Value:
    """Returns the scale that takes a group's largest magnitude to 127. A NaN in the group reaches it."""
    magnitudes = _magnitude_bits(builder, x)
    if NARROW_SUMS:  # two neighbours' levels, times weights of up to 255, must fit 16 bits
        pair_sums = builder.fadd(x, _swap_lanes(builder, x, 1))
        pair_magnitudes = _magnitude_bits(builder, pair_sums)
        magnitudes = call(builder, f"llvm.smax.v{GROUP}i32", _INTEGERS, magnitudes, pair_magnitudes)
    peak_bits = call(builder, f"llvm.vector.reduce.smax.v{GROUP}i32", I32, magnitudes)
    peak = builder.bitcast(peak_bits, F32)
    return builder.fdiv(builder.fadd(peak, F32(TINY)), F32(127))


def _sum_half(builder: Any, levels: Value, first_lane: int) -> Value:
    """Returns the sum of the half of a group's levels that starts at that lane."""
    count = GROUP // 2
    lanes = ir.VectorType(I32, count)(list(range(first_lane, first_lane + count)))
    half = builder.shuffle_vector(levels, levels, lanes)
    return call(builder, f"llvm.vector.reduce.add.v{count}i32", I32, half)


def _emit_int8(builder: Any, source: Value, gains: Value, target: Value) -> None:
    """Multiplies a group by its gains, transforms it, and rounds it to int8.

    After the levels and the scale come the sums that undo the weights' offset: int8's, and int4's two.
    """
    x = builder.fmul(_load_group(builder, source), _load_group(builder, gains))
    x = _hadamard_transform(builder, x)
    levels = _store_levels(builder, target, x, _int8_scale(builder, x), 8)

    low_sum = _sum_half(builder, levels, 0)
    high_sum = _sum_half(builder, levels, GROUP // 2)
    _store(builder, target, builder.mul(builder.add(low_sum, high_sum), I32(-INT8_OFFSET)), GROUP + 4)
    for offset, half_sum in ((GROUP + 8, low_sum), (GROUP + 12, high_sum)):
        correction = builder.mul(half_sum, I32(-INT4_OFFSET))
        _store(builder, target, builder.and_(correction, I32(SUM_MASK)), offset)


_group_to_int16 = define(types.void(types.int64, types.int64), _emit_int16)
_group_to_bfloat16 = define(types.void(types.int64, types.int64), _emit_bfloat16)
_group_to_int8 = define(types.void(types.int64, types.int64, types.int64), _emit_int8)


@kernel
def _pad_to_groups(address: int, width: int) -> int:
    """Fills a row's last group with zeros, and returns the number of groups."""
    num_groups = (width + GROUP - 1) // GROUP
    for i in range(width, num_groups * GROUP):
        floats(address)[i] = 0
    return num_groups


@kernel
def round_to_int16(source: int, target: int, width: int, group_stride: int) -> None:
    """Rounds a row to groups of int16, which it writes `group_stride` bytes apart."""
    for group in range(_pad_to_groups(source, width)):
        _group_to_int16(source + 4 * GROUP * group, target + group_stride * group)


@kernel
def quantize(op: Record, source: int, target: int) -> None:
    """Rounds a row to what the weights are multiplied by: int16, int8 for int8 and int4, or bfloat16."""
    if op.weight_bits == 16:
        round_to_int16(source, target, op.x_width, _INT16_GROUP_BYTES)
    else:
        for group in range(_pad_to_groups(source, op.x_width)):
            offset = 4 * GROUP * group
            if op.weight_bits:
                _group_to_int8(source + offset, op.gains + offset, target + _INT8_GROUP_BYTES * group)
            else:
                _group_to_bfloat16(source + offset, target + offset // 2)
