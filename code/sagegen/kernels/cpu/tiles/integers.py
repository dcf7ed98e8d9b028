"""Tiles that multiply int8 or int4 weights by int8 activations, and int16 weights by int16 ones.

The products that share a scale are summed exactly, in integers, and then scaled into the float32
accumulators. Those inputs are a `part` of a group: all of it, or in int4 a half. `bits` is the weights'.
"""

from llvmlite import ir
from numba.core import cgutils

from sagegen.kernels.cpu.intrinsics import F32, I16, I32, Value, splat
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
from sagegen.kernels.cpu.tiles.vectors import BYTES, FIRST_PANEL, FLOATS, INTS, SHORTS, Group, Tile


def _multiply_byte_pairs(tile: Tile, weights: Value, x: Value) -> Value:
    """Returns x86's products of bytes, added in pairs. The activations' scale keeps them within 16 bits."""
    instruction = "x86.avx512.pmaddubs.w.512" if HAS_AVX512 else "x86.avx2.pmadd.ub.sw"
    weights = tile.builder.bitcast(weights, BYTES)
    x = tile.builder.bitcast(x, BYTES)
    return tile.call_per_register(instruction, I16, weights, x)


def dot2(tile: Tile, sums: Value, weights: Value, x: Value) -> Value:
    """Adds to each lane of `sums` the dot product of its two 16-bit `weights` and its two `x`."""
    builder = tile.builder
    if HAS_VNNI and not tile.plain:  # no sum saturates, but on Intel LLVM splits the wrapping form in two
        return tile.call_per_register("x86.avx512.vpdpwssds.512", I32, sums, weights, x)
    weights = builder.bitcast(weights, SHORTS)
    x = builder.bitcast(x, SHORTS)
    if HAS_AVX2 and not tile.plain:
        instruction = "x86.avx512.pmaddw.d.512" if HAS_AVX512 else "x86.avx2.pmadd.wd"
        return builder.add(sums, tile.call_per_register(instruction, I32, weights, x))
    # This is the pattern that LLVM turns into multiply-add of pairs.
    wide = ir.VectorType(I32, 2 * PANEL)
    products = builder.mul(builder.sext(weights, wide), builder.sext(x, wide))
    even = tile.shuffle(products, products, range(0, 2 * PANEL, 2))
    odd = tile.shuffle(products, products, range(1, 2 * PANEL, 2))
    return builder.add(sums, builder.add(even, odd))


def _add_pairs(tile: Tile, sums: Value, pairs: Value) -> Value:
    """Adds to each 32-bit lane of `sums` its two 16-bit lanes of `pairs`."""
    return dot2(tile, sums, pairs, splat(SHORTS, 1))


def _dot4(tile: Tile, sums: Value, weights: Value, x: Value) -> Value:
    """Adds to each lane of `sums` the dot product of its four unsigned `weights` and its four signed `x`."""
    builder = tile.builder
    if HAS_SDOT and not tile.plain:  # here the weights are signed too
        weights = builder.bitcast(weights, BYTES)
        x = builder.bitcast(x, BYTES)
        return tile.call_per_register("aarch64.neon.sdot.v4i32.v16i8", I32, sums, weights, x)
    if HAS_VNNI and not tile.plain:
        return tile.call_per_register("x86.avx512.vpdpbusd.512", I32, sums, weights, x)
    if HAS_AVX2 and not tile.plain:
        pairs = _multiply_byte_pairs(tile, weights, x)
        if sums.type == SHORTS:
            return builder.add(sums, pairs)
        return _add_pairs(tile, sums, pairs)
    # The even bytes, and then the odd ones, are shifted down from the top of 16-bit lanes.
    eight = splat(SHORTS, 8)
    weights = builder.bitcast(weights, SHORTS)
    x = builder.bitcast(x, SHORTS)
    even_weights = builder.shl(weights, eight)
    even_x = builder.shl(x, eight)
    sums = dot2(tile, sums, builder.lshr(even_weights, eight), builder.ashr(even_x, eight))
    return dot2(tile, sums, builder.lshr(weights, eight), builder.ashr(x, eight))


def _sums_in_16_bits(tile: Tile, bits: int) -> bool:
    """Returns True if a part's products are summed in 16-bit lanes, which int4's are small enough for."""
    return bits == 4 and NARROW_SUMS and not tile.plain


def _removes_offset(tile: Tile, bits: int) -> bool:
    """Returns True if int8 weights are made signed as they are loaded, as ARM's dot product wants them."""
    return bits == 8 and HAS_SDOT and not tile.plain


def offset_correction(tile: Tile, x_group: Value, part: Value, bits: int, in_16_bits: bool = False) -> Value:
    """Returns what a part's sums must gain to undo the offset that made the weights unsigned.

    It is read from the activations' group at `x_group`, after their levels and their scale.
    """
    builder = tile.builder
    if bits == 8:
        return tile.broadcast(tile.load(I32, tile.at(x_group, 1, GROUP + 4)))
    address = tile.at(tile.at(x_group, part, 4), 1, GROUP + 8)  # with NARROW_SUMS, 16 bits and then 16 zeros
    if in_16_bits:
        return builder.bitcast(tile.broadcast(tile.load(I32, address)), SHORTS)
    if NARROW_SUMS:
        return tile.broadcast(builder.sext(tile.load(I16, address), I32))
    return tile.broadcast(tile.load(I32, address))


def load_weight_scales(group: Group, part: Value, bits: int, panel_offset: Value = FIRST_PANEL) -> Value:
    """Loads each output's scale for that part of a group, as float32."""
    tile = group.tile
    scales = group.load_word(GROUP * bits // 32, panel_offset)
    if bits == 4:  # the word holds both parts' scales, in bfloat16
        scales, _ = tile.split_words(tile.shift_right(scales, part, 16))
    return tile.builder.bitcast(scales, FLOATS)


def accumulate_scaled(
    tile: Tile, accumulator: Value, sums: Value, weight_scales: Value, x_group: Value, bits: int
) -> None:
    """Adds integer sums to a float32 accumulator, times the scales of the weights and of the activations."""
    level_bytes = GROUP * max(bits, 8) // 8  # the activations' scale follows their levels
    x_scale = tile.broadcast(tile.load(F32, tile.at(x_group, 1, level_bytes)))
    tile.accumulate(accumulator, tile.builder.sitofp(sums, FLOATS), tile.builder.fmul(weight_scales, x_scale))


def accumulate_integers(tile: Tile, accumulators: list[Value], bits: int) -> None:
    """Runs the loop over the depth for int16, int8 or int4 weights. A step is a group."""
    num_parts = 2 if bits == 4 else 1
    with tile.loop_over_groups(GROUP * bits // 32) as group, tile.loop(num_parts) as part:
        x_groups = [
            tile.at(tile.row_address(row), group.index, INPUT_GROUP_BYTES[bits]) for row, _ in tile.cells
        ]
        int_accumulators = [_start_sums(tile, x_group, part, bits) for x_group in x_groups]
        _sum_part(group, part, bits, x_groups, int_accumulators)
        scales = [load_weight_scales(group, part, bits, offset) for offset in tile.panel_offsets()]
        for cell, (_, panel) in enumerate(tile.cells):
            sums = tile.builder.load(int_accumulators[cell])
            if _sums_in_16_bits(tile, bits):
                sums = _add_pairs(tile, INTS(None), sums)
            accumulate_scaled(tile, accumulators[cell], sums, scales[panel], x_groups[cell], bits)


def _start_sums(tile: Tile, x_group: Value, part: Value, bits: int) -> Value:
    """Returns a new integer accumulator. It starts at 0 for signed weights, and else at their correction."""
    if bits == 16 or _removes_offset(tile, bits):
        start = INTS(None)
    else:
        start = offset_correction(tile, x_group, part, bits, _sums_in_16_bits(tile, bits))
    return cgutils.alloca_once_value(tile.builder, start)


def _sum_part(
    group: Group, part: Value, bits: int, x_groups: list[Value], int_accumulators: list[Value]
) -> None:
    """Adds the products of one part of a group to the integer accumulators, a word of weights at a time."""
    tile = group.tile
    builder = tile.builder
    dot = dot2 if bits == 16 else _dot4
    words_per_part = GROUP * bits // 32
    x_words_per_word = 1
    if bits == 4:  # a word's low nibbles meet one word of activations, and its high nibbles the next
        words_per_part //= 2
        x_words_per_word = 2

    with tile.loop(words_per_part) as step:
        word = tile.at(step, part, words_per_part)
        for nibble in range(x_words_per_word):
            if nibble == 1:  # the word is read again, since no register is left to keep it in
                tile.barrier()
            weights = [_load_weights(group, word, nibble, bits, offset) for offset in tile.panel_offsets()]
            for cell, (_, panel) in enumerate(tile.cells):
                address = tile.at(tile.at(x_groups[cell], word, 4 * x_words_per_word), nibble, 4)
                x = tile.broadcast(tile.load(I32, address))
                sums = dot(tile, builder.load(int_accumulators[cell]), weights[panel], x)
                builder.store(sums, int_accumulators[cell])


def _load_weights(group: Group, word: Value, nibble: int, bits: int, panel_offset: Value) -> Value:
    """Loads one panel's operand of a dot product: two int16 or four bytes for each output."""
    if bits == 4:
        return group.load_nibbles(word, nibble, panel_offset)
    weights = group.load_word(word, panel_offset)
    if _removes_offset(group.tile, bits):
        return group.tile.builder.xor(weights, splat(INTS, 0x80808080))
    return weights
