"""Tiles that multiply in float32: weights of 32 or 16 bits, and 4-bit ones that keep their values."""

from functools import partial

from llvmlite import ir
from numba.core import cgutils

from sagegen.kernels.cpu.intrinsics import I32, I64
from sagegen.kernels.cpu.machine import CACHE_LINE, LOOK_UP, PANEL, UNROLLED
from sagegen.kernels.cpu.tiles.vectors import (
    BYTES,
    F32,
    FLOATS,
    I8,
    INTS,
    SHORTS,
    Tile,
    Value,
    is_full,
)


def _read_float32(tile: Tile, address: Value) -> Value:
    return tile.load(FLOATS, address)


def _read_float16(tile: Tile, address: Value) -> Value:
    return tile.builder.fpext(tile.load(ir.VectorType(ir.HalfType(), PANEL), address), FLOATS)


def _read_bfloat16(tile: Tile, address: Value) -> Value:
    # A word holds outputs n and n + PANEL / 2, so that one shift or one mask widens each.
    words = ir.VectorType(I32, PANEL // 2)
    pairs = tile.load(words, address)
    low = tile.builder.shl(pairs, words([16] * words.count))
    high = tile.builder.and_(pairs, words([-(1 << 16)] * words.count))
    return tile.builder.bitcast(tile.pick(low, high, range(PANEL)), FLOATS)


_READERS = {"float32": (_read_float32, 4), "float16": (_read_float16, 2), "bfloat16": (_read_bfloat16, 2)}


def float_sums(tile: Tile, totals: list[Value], kind: str) -> None:
    read, width = _READERS[kind]
    builder, size, done = tile.builder, width * PANEL, I64(0)

    def weights_at(index: Value, starts_line: bool, offset: Value) -> Value:
        if starts_line:
            ahead = tile.at(builder.add(tile.ahead, offset), index, tile.ahead_stride)
            tile.prefetch(ahead, size, len(totals))
        return read(tile, tile.at(builder.add(tile.panel, offset), index, size))

    # Fewer instructions matter where arithmetic is the limit, most of all on a core that two threads share.
    for steps in (UNROLLED, 1) if is_full(len(totals)) else (1,):
        end = builder.and_(tile.depth, I64(-steps))
        with cgutils.for_range_slice(builder, done, end, I64(steps)) as (first, _):
            tile.prefetch_share(tile.at(tile.ahead, first, tile.ahead_stride))
            for step in range(steps):
                index = tile.at(first, step, 1)
                own = tile.weights(partial(weights_at, index, step * size % CACHE_LINE == 0))
                for row, (total, weights) in enumerate(zip(totals, own, strict=False)):
                    x = tile.load(F32, tile.at(tile.row(row), index, 4))
                    tile.accumulate(total, tile.spread(x), weights)
        done = end


def _look_up(tile: Tile, table: list[int], levels: Value) -> Value:
    """Replaces each byte with its entry of sixteen."""
    builder, levels = tile.builder, tile.builder.bitcast(levels, BYTES)
    if LOOK_UP and not tile.plain:
        return tile.by_register(LOOK_UP, I8, BYTES(table * (PANEL // 4)), levels)
    found = BYTES(None)
    for lane in map(I32, range(BYTES.count)):
        entry = builder.extract_element(ir.VectorType(I8, 16)(table), builder.extract_element(levels, lane))
        found = builder.insert_element(found, entry, lane)
    return found


def _codes(tile: Tile, codes: tuple[int, ...], levels: Value) -> list[Value]:
    """The codes of each word's four levels, as four vectors. One that is looked up comes times 2^16."""
    builder = tile.builder
    if not codes:
        return [
            builder.and_(builder.lshr(levels, INTS([8 * n] * PANEL)), INTS([15] * PANEL)) for n in range(4)
        ]
    low, high = (
        builder.bitcast(_look_up(tile, [code >> shift & 255 for code in codes], levels), SHORTS)
        for shift in (0, 8)
    )
    eight, mask = SHORTS([8] * SHORTS.count), SHORTS([255] * SHORTS.count)
    even = builder.or_(builder.shl(high, eight), builder.and_(low, mask))
    odd = builder.or_(builder.and_(high, builder.not_(mask)), builder.lshr(low, eight))
    (first, third), (second, fourth) = (tile.halves(builder.bitcast(one, INTS)) for one in (even, odd))
    return [first, second, third, fourth]


def level_sums(tile: Tile, totals: list[Value], size: int, table: tuple[int, ...]) -> None:
    """Here `depth` counts groups of `size` levels: words of eight, a scale and an offset."""
    builder, words = tile.builder, size // 8
    with tile.groups(words, len(totals), factors=2) as group:
        scales, offsets = (builder.bitcast(group.word(words + n), FLOATS) for n in (0, 1))
        scales = builder.fmul(scales, FLOATS([2.0**-16 if table else 1.0] * PANEL))
        with tile.loop(2 * words) as quad:
            first = tile.at(tile.at(tile.x, group.index, 4 * size), quad, 16)
            levels = group.levels(builder.lshr(quad, I64(1)), builder.and_(quad, I64(1)))
            for step, codes in enumerate(_codes(tile, table, levels)):
                weights = tile.multiply_add(builder.sitofp(codes, FLOATS), scales, offsets)
                for row, total in enumerate(totals):
                    x = tile.load(F32, tile.at(tile.at(first, row, tile.x_stride), step, 4))
                    tile.accumulate(total, tile.spread(x), weights)
