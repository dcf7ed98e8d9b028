"""Tiles that multiply int8 or int4 weights by int8 activations, and int16 weights by int16 ones."""

from functools import partial
from itertools import cycle

from llvmlite import ir
from numba.core import cgutils

from sagegen.kernels.cpu.intrinsics import I32
from sagegen.kernels.cpu.machine import (
    GROUP,
    HAS_AVX2,
    HAS_AVX512,
    HAS_SDOT,
    HAS_VNNI,
    INPUT_GROUP_BYTES,
    NARROW_SUMS,
    PANEL,
)
from sagegen.kernels.cpu.tiles.vectors import BYTES, F32, FLOATS, HERE, I16, INTS, SHORTS, Group, Tile, Value


def _pair_sums(tile: Tile, weights: Value, x: Value) -> Value:
    """x86's products of bytes, added in pairs. The rounding of activations keeps them within 16 bits."""
    name = "x86.avx512.pmaddubs.w.512" if HAS_AVX512 else "x86.avx2.pmadd.ub.sw"
    return tile.by_register(name, I16, *(tile.builder.bitcast(one, BYTES) for one in (weights, x)))


def dot2(tile: Tile, sums: Value, weights: Value, x: Value) -> Value:
    """Adds to each lane of `sums` the dot product of its two 16-bit `weights` and its two `x`."""
    builder = tile.builder
    if HAS_VNNI and not tile.plain:  # no sum saturates, but on Intel LLVM splits the wrapping form in two
        return tile.by_register("x86.avx512.vpdpwssds.512", I32, sums, weights, x)
    weights, x = builder.bitcast(weights, SHORTS), builder.bitcast(x, SHORTS)
    if HAS_AVX2 and not tile.plain:
        name = "x86.avx512.pmaddw.d.512" if HAS_AVX512 else "x86.avx2.pmadd.wd"
        return builder.add(sums, tile.by_register(name, I32, weights, x))
    # This is the pattern that LLVM turns into multiply-add of pairs.
    products = builder.mul(*(builder.sext(one, ir.VectorType(I32, 2 * PANEL)) for one in (weights, x)))
    even, odd = (tile.pick(products, products, range(first, 2 * PANEL, 2)) for first in (0, 1))
    return builder.add(sums, builder.add(even, odd))


def _add_widened(tile: Tile, sums: Value, pairs: Value) -> Value:
    return dot2(tile, sums, pairs, SHORTS([1] * SHORTS.count))


def _dot4(tile: Tile, sums: Value, weights: Value, x: Value) -> Value:
    """Adds to each lane of `sums` the dot product of its four unsigned `weights` and its four signed `x`."""
    builder = tile.builder
    if HAS_SDOT and not tile.plain:  # here the weights are signed too
        bytes_ = (builder.bitcast(one, BYTES) for one in (weights, x))
        return tile.by_register("aarch64.neon.sdot.v4i32.v16i8", I32, sums, *bytes_)
    if HAS_VNNI and not tile.plain:
        return tile.by_register("x86.avx512.vpdpbusd.512", I32, sums, weights, x)
    if HAS_AVX2 and not tile.plain:
        pairs = _pair_sums(tile, weights, x)
        return builder.add(sums, pairs) if sums.type == SHORTS else _add_widened(tile, sums, pairs)
    eight = SHORTS([8] * SHORTS.count)  # even and odd bytes become 16-bit numbers
    weights, x = builder.bitcast(weights, SHORTS), builder.bitcast(x, SHORTS)
    for left, right in ((builder.shl(weights, eight), builder.shl(x, eight)), (weights, x)):
        sums = dot2(tile, sums, builder.lshr(left, eight), builder.ashr(right, eight))
    return sums


def first_sums(tile: Tile, x: Value, part: Value, bits: int, narrow: bool = False) -> Value:
    """What undoes the weights' offset, which the activations' group holds."""
    builder = tile.builder
    if bits == 8:
        return tile.spread(tile.load(I32, tile.at(x, 1, GROUP + 4)))
    address = tile.at(tile.at(x, part, 4), 1, GROUP + 8)  # with NARROW_SUMS, 16 bits and then 16 zeros
    if NARROW_SUMS and not narrow:
        return tile.spread(builder.sext(tile.load(I16, address), I32))
    return builder.bitcast(tile.spread(tile.load(I32, address)), SHORTS if narrow else INTS)


def group_scales(group: Group, part: Value, bits: int, offset: Value = HERE) -> Value:
    tile, word = group.tile, group.word(GROUP * bits // 32, offset)
    return tile.builder.bitcast(tile.halves(tile.shifted(word, part, 16))[0] if bits == 4 else word, FLOATS)


def add_scaled(tile: Tile, total: Value, sums: Value, scales: Value, x: Value, bits: int) -> None:
    """The activations' scale follows their levels, in the group at `x`."""
    own = tile.spread(tile.load(F32, tile.at(x, 1, GROUP * max(bits, 8) // 8)))
    tile.accumulate(total, tile.builder.sitofp(sums, FLOATS), tile.builder.fmul(scales, own))


def integer_sums(tile: Tile, totals: list[Value], bits: int) -> None:
    """Here `depth` counts groups. The weights that share a scale are summed exactly, and then scaled."""
    builder, parts, dot = tile.builder, 2 if bits == 4 else 1, dot2 if bits == 16 else _dot4
    narrow, words = bits == 4 and NARROW_SUMS and not tile.plain, GROUP * bits // 32
    drops_offset = bits == 8 and HAS_SDOT and not tile.plain
    signed = drops_offset or bits == 16

    def levels(word: Value, half: int, offset: Value) -> Value:
        weights = group.levels(word, half, offset) if bits == 4 else group.word(word, offset)
        return builder.xor(weights, INTS([0x80808080] * PANEL)) if drops_offset else weights

    with tile.groups(words) as group, tile.loop(parts) as part:
        inputs = [tile.at(tile.row(row), group.index, INPUT_GROUP_BYTES[bits]) for row, _ in tile.cells]
        firsts = (INTS(None) if signed else first_sums(tile, x, part, bits, narrow) for x in inputs)
        sums = [cgutils.alloca_once_value(builder, first) for first in firsts]
        with tile.loop(words // parts) as step:
            word = tile.at(step, part, words // parts)
            for half in range(parts):
                if half:  # the word is read again, since no register is left to keep it in
                    tile.barrier()
                for x, exact, weights in zip(inputs, sums, cycle(tile.weights(partial(levels, word, half)))):
                    own = tile.spread(tile.load(I32, tile.at(tile.at(x, word, 4 * parts), half, 4)))
                    builder.store(dot(tile, builder.load(exact), weights, own), exact)
        scales = cycle(tile.weights(partial(group_scales, group, part, bits)))
        for x, exact, total, scale in zip(inputs, sums, totals, scales, strict=False):
            whole = _add_widened(tile, INTS(None), builder.load(exact)) if narrow else builder.load(exact)
            add_scaled(tile, total, whole, scale, x, bits)
