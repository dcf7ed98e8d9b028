"""Rounds activations to the groups that the integer tiles multiply.

Activations have a few huge channels, which in 8 bits would leave the rest of their group almost no levels. So
each group on both sides first goes through a Hadamard transform: it spreads every channel over the whole
group, and since it is orthogonal it leaves the group's dot product as it was.

In 16 bits there are levels enough. A group on either side is scaled to the length LENGTH, so their dot
product, which is at most LENGTH squared, fits 32 bits.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from sagegen.kernels.cpu.intrinsics import I32, I64, call, define, floats, kernel, shorts
from sagegen.kernels.cpu.machine import GROUP, INPUT_GROUP_BYTES, NARROW_SUMS
from sagegen.kernels.cpu.tape import Record

STAGES = GROUP.bit_length() - 1
OFFSET = 128  # the processor's dot product wants one side unsigned: the weights
TINY = 1e-30
LENGTH = 32760
_BYTES_8, _BYTES_16 = INPUT_GROUP_BYTES[8], INPUT_GROUP_BYTES[16]


def _emit_group(builder: Any, source: Any, gains: Any, target: Any) -> None:
    real = ir.FloatType()
    reals, integers = ir.VectorType(real, GROUP), ir.VectorType(I32, GROUP)

    def store(value: Any, offset: int) -> None:
        builder.store(
            value, builder.inttoptr(builder.add(target, I64(offset)), value.type.as_pointer()), align=1
        )

    def partners(x: Any, bit: int) -> Any:
        return builder.shuffle_vector(x, x, integers([lane ^ bit for lane in range(GROUP)]))

    def size(x: Any) -> Any:
        """Sizes keep their order as integers, and a NaN comes out as the largest and so reaches the scale."""
        return builder.and_(builder.bitcast(x, integers), integers([0x7FFFFFFF] * GROUP))

    x = builder.fmul(
        *(builder.load(builder.inttoptr(at, reals.as_pointer()), align=1) for at in (source, gains))
    )
    for bit in (1 << stage for stage in range(STAGES)):
        signs = reals([-1.0 if lane & bit else 1.0 for lane in range(GROUP)])
        x = call(builder, f"llvm.fmuladd.v{GROUP}f32", reals, x, signs, partners(x, bit))

    sizes = size(x)
    if NARROW_SUMS:  # two neighbours' levels, times weights of up to 255, must fit 16 bits
        pairs = size(builder.fadd(x, partners(x, 1)))
        sizes = call(builder, f"llvm.smax.v{GROUP}i32", integers, sizes, pairs)
    peak = builder.bitcast(call(builder, f"llvm.vector.reduce.smax.v{GROUP}i32", I32, sizes), real)
    scale = builder.fdiv(builder.fadd(peak, real(TINY)), real(127))
    inverse = builder.insert_element(reals(None), builder.fdiv(real(1), scale), I32(0))
    x = builder.fmul(x, builder.shuffle_vector(inverse, inverse, integers(None)))
    levels = builder.fptosi(call(builder, f"llvm.rint.v{GROUP}f32", reals, x), integers)
    store(builder.trunc(levels, ir.VectorType(ir.IntType(8), GROUP)), 0)
    store(scale, GROUP)
    halves = ir.VectorType(I32, GROUP // 2)
    parts = (
        builder.shuffle_vector(levels, levels, halves([*range(at, at + halves.count)]))
        for at in (0, halves.count)
    )
    low, high = (call(builder, f"llvm.vector.reduce.add.v{halves.count}i32", I32, part) for part in parts)
    store(builder.mul(builder.add(low, high), I32(-OFFSET)), GROUP + 4)
    for at, total in ((GROUP + 8, low), (GROUP + 12, high)):  # int4's sums start from these
        store(builder.and_(builder.mul(total, I32(-8)), I32(0xFFFF)), at)


_group_to_int8 = define(types.void(*[types.int64] * 3), _emit_group)


@kernel
def _group_to_int16(source: int, target: int) -> None:
    x, levels, squares = floats(source), shorts(target), np.float32(TINY)
    for i in range(GROUP):
        squares += x[i] * x[i]
    floats(target + 2 * GROUP)[0] = np.sqrt(squares) / np.float32(LENGTH)
    inverse = np.float32(LENGTH) / np.sqrt(squares)
    for i in range(GROUP):
        levels[i] = np.int32(np.rint(x[i] * inverse))


@kernel
def quantize(op: Record, row: int) -> None:
    source, target = op.x + row * op.x_stride, op.out + row * op.out_stride
    groups = (op.x_width + GROUP - 1) // GROUP
    for i in range(op.x_width, groups * GROUP):
        floats(source)[i] = 0
    for group in range(groups):
        at = 4 * GROUP * group
        if op.variant == 16:
            _group_to_int16(source + at, target + _BYTES_16 * group)
        else:
            _group_to_int8(source + at, op.weight + at, target + _BYTES_8 * group)
