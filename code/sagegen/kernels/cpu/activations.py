"""Rounds activations to the groups that the integer tiles and AMX multiply.

Activations have a few huge channels, which in 8 bits would leave the rest of their group almost no levels. So
each group on both sides first goes through a Hadamard transform: it spreads every channel over the whole
group, and since it is orthogonal it leaves the group's dot product as it was.

In 16 bits there are levels enough. A group on either side is scaled to the length LENGTH, so their dot
product, which is at most LENGTH squared, fits 32 bits.
"""

from typing import Any

from llvmlite import ir
from numba import types

from sagegen.kernels.cpu.intrinsics import I32, I64, call, define, floats, kernel
from sagegen.kernels.cpu.machine import GROUP, INPUT_GROUP_BYTES, NARROW_SUMS
from sagegen.kernels.cpu.tape import Record

STAGES = GROUP.bit_length() - 1
OFFSET = 128  # the processor's dot product wants one side unsigned: the weights
SUM_MASK = 0xFFFF if NARROW_SUMS else -1
TINY = 1e-30
LENGTH = 32760
_BYTES_8, _BYTES_16 = INPUT_GROUP_BYTES[8], INPUT_GROUP_BYTES[16]
_F32 = ir.FloatType()
_REALS, _INTEGERS = ir.VectorType(_F32, GROUP), ir.VectorType(I32, GROUP)
_ROUNDER = _REALS([1.5 * 2**23] * GROUP)  # adding it leaves the nearest integer in a float's low bits


def _load(builder: Any, address: Any) -> Any:
    return builder.load(builder.inttoptr(address, _REALS.as_pointer()), align=1)


def _store(builder: Any, target: Any, value: Any, offset: int) -> None:
    builder.store(value, builder.inttoptr(builder.add(target, I64(offset)), value.type.as_pointer()), align=1)


def _round(builder: Any, target: Any, x: Any, scale: Any, bits: int) -> Any:
    """Stores the levels and then the scale, and returns the levels."""
    inverse = builder.insert_element(_REALS(None), builder.fdiv(_F32(1), scale), I32(0))
    inverses = builder.shuffle_vector(inverse, inverse, _INTEGERS(None))
    biased = call(builder, f"llvm.fmuladd.v{GROUP}f32", _REALS, x, inverses, _ROUNDER)
    levels = builder.sub(builder.bitcast(biased, _INTEGERS), builder.bitcast(_ROUNDER, _INTEGERS))
    _store(builder, target, builder.trunc(levels, ir.VectorType(ir.IntType(bits), GROUP)), 0)
    _store(builder, target, scale, GROUP * bits // 8)
    return levels


def _emit_int16(builder: Any, source: Any, target: Any) -> None:
    x = _load(builder, source)
    squares = call(builder, f"llvm.vector.reduce.fadd.v{GROUP}f32", _F32, _F32(TINY), builder.fmul(x, x))
    squares.fastmath.add("reassoc")
    length = call(builder, "llvm.sqrt.f32", _F32, squares)
    _round(builder, target, x, builder.fmul(length, _F32(1 / LENGTH)), 16)


def _emit_bfloat16(builder: Any, source: Any, target: Any) -> None:
    """To the nearest, and a tie to the even one."""
    x = _load(builder, source)
    sixteen, one, half, nan = (_INTEGERS([number] * GROUP) for number in (16, 1, 0x7FFF, -1))
    bits = builder.bitcast(x, _INTEGERS)
    bits = builder.add(builder.add(bits, half), builder.and_(builder.lshr(bits, sixteen), one))
    top = builder.lshr(builder.select(builder.fcmp_unordered("uno", x, x), nan, bits), sixteen)
    _store(builder, target, builder.trunc(top, ir.VectorType(ir.IntType(16), GROUP)), 0)


def _emit_int8(builder: Any, source: Any, gains: Any, target: Any) -> None:
    def partners(x: Any, bit: int) -> Any:
        return builder.shuffle_vector(x, x, _INTEGERS([lane ^ bit for lane in range(GROUP)]))

    def size(x: Any) -> Any:
        """Sizes keep their order as integers, and a NaN comes out as the largest and so reaches the scale."""
        return builder.and_(builder.bitcast(x, _INTEGERS), _INTEGERS([0x7FFFFFFF] * GROUP))

    x = builder.fmul(_load(builder, source), _load(builder, gains))
    for bit in (1 << stage for stage in range(STAGES)):
        signs = _REALS([-1.0 if lane & bit else 1.0 for lane in range(GROUP)])
        x = call(builder, f"llvm.fmuladd.v{GROUP}f32", _REALS, x, signs, partners(x, bit))

    sizes = size(x)
    if NARROW_SUMS:  # two neighbours' levels, times weights of up to 255, must fit 16 bits
        pairs = size(builder.fadd(x, partners(x, 1)))
        sizes = call(builder, f"llvm.smax.v{GROUP}i32", _INTEGERS, sizes, pairs)
    peak = builder.bitcast(call(builder, f"llvm.vector.reduce.smax.v{GROUP}i32", I32, sizes), _F32)
    levels = _round(builder, target, x, builder.fdiv(builder.fadd(peak, _F32(TINY)), _F32(127)), 8)
    halves = ir.VectorType(I32, GROUP // 2)
    parts = (
        builder.shuffle_vector(levels, levels, halves([*range(at, at + halves.count)]))
        for at in (0, halves.count)
    )
    low, high = (call(builder, f"llvm.vector.reduce.add.v{halves.count}i32", I32, part) for part in parts)
    _store(builder, target, builder.mul(builder.add(low, high), I32(-OFFSET)), GROUP + 4)
    for at, total in ((GROUP + 8, low), (GROUP + 12, high)):  # int4's sums start from these
        _store(builder, target, builder.and_(builder.mul(total, I32(-8)), I32(SUM_MASK)), at)


_group_to_int16 = define(types.void(*[types.int64] * 2), _emit_int16)
_group_to_bfloat16 = define(types.void(*[types.int64] * 2), _emit_bfloat16)
_group_to_int8 = define(types.void(*[types.int64] * 3), _emit_int8)


@kernel
def _pad(address: int, width: int) -> int:
    """Fills the last group with zeros, and returns the number of groups."""
    groups = (width + GROUP - 1) // GROUP
    for i in range(width, groups * GROUP):
        floats(address)[i] = 0
    return groups


@kernel
def to_int16(source: int, target: int, width: int, rows: int) -> None:
    """`target` has that many rows' first groups, then their second, and so on."""
    for group in range(_pad(source, width)):
        _group_to_int16(source + 4 * GROUP * group, target + _BYTES_16 * rows * group)


@kernel
def quantize(op: Record, row: int) -> None:
    source, target = op.x + row * op.x_stride, op.out + row * op.out_stride
    if op.variant == 16:
        to_int16(source, target, op.x_width, 1)
    else:
        for group in range(_pad(source, op.x_width)):
            at = 4 * GROUP * group
            if op.variant:
                _group_to_int8(source + at, op.weight + at, target + _BYTES_8 * group)
            else:
                _group_to_bfloat16(source + at, target + at // 2)
