"""Tiles that multiply in float32: weights of 32 or 16 bits, and quantized ones that keep their values."""

from functools import partial

from llvmlite import ir
from numba.core import cgutils

from sagegen.kernels.cpu.intrinsics import I32, I64
from sagegen.kernels.cpu.machine import CACHE_LINE, HAS_AVX512, LOOK_UP, PANEL, TILE_ROWS
from sagegen.kernels.cpu.tiles.vectors import (
    BYTES,
    F32,
    FLOATS,
    I8,
    I16,
    INTS,
    SHORTS,
    Tile,
    Value,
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


_READERS = {"float32": _read_float32, "float16": _read_float16, "bfloat16": _read_bfloat16}
_UNROLLED = 4  # steps of depth in one turn of a loop. Only full tiles have several, which compile slowly


def _step(tile: Tile, totals: list[Value], index: Value, weights: list[Value]) -> None:
    """One step of depth. A tile of no rows writes its weights to `out`, as a panel of float32."""
    if not tile.rows:
        tile.store(weights[0], tile.at(tile.out, index, 4 * PANEL))
    for (row, panel), total in zip(tile.cells, totals, strict=True):
        tile.accumulate(total, tile.spread(tile.load(F32, tile.at(tile.row(row), index, 4))), weights[panel])


def float_sums(tile: Tile, totals: list[Value], kind: str) -> None:
    builder, read, size, done = tile.builder, _READERS[kind], tile.step_bytes, I64(0)

    def weights_at(index: Value, starts_line: bool, offset: Value) -> Value:
        if starts_line:
            tile.prefetch(tile.at(tile.ahead, index, tile.ahead_stride), size, offset)
        return read(tile, tile.at(builder.add(tile.panel, offset), index, size))

    # Fewer instructions matter where arithmetic is the limit, most of all on a core that two threads share.
    # With AVX-512 there are few enough, and LLVM spills the sums of an unrolled loop.
    for steps in (_UNROLLED, 1) if tile.rows >= TILE_ROWS - 1 and not HAS_AVX512 else (1,):
        end = builder.and_(tile.depth, I64(-steps))
        with cgutils.for_range_slice(builder, done, end, I64(steps)) as (first, _):
            for step in range(steps):
                index = tile.at(first, step, 1)
                own = tile.weights(partial(weights_at, index, step * size % CACHE_LINE == 0))
                _step(tile, totals, index, own)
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
    with tile.groups(words, factors=2) as group:
        scales, offsets = (builder.bitcast(group.word(words + n), FLOATS) for n in (0, 1))
        scales = builder.fmul(scales, FLOATS([2.0**-16 if table else 1.0] * PANEL))
        with tile.loop(2 * words) as quad:
            first = tile.at(tile.at(I64(0), group.index, size), quad, 4)
            levels = group.levels(builder.lshr(quad, I64(1)), builder.and_(quad, I64(1)))
            for step, codes in enumerate(_codes(tile, table, levels)):
                weights = tile.multiply_add(builder.sitofp(codes, FLOATS), scales, offsets)
                _step(tile, totals, tile.at(first, step, 1), [weights])


def _read_int8(tile: Tile, address: Value) -> Value:
    return tile.builder.sitofp(tile.load(ir.VectorType(I8, PANEL), address), FLOATS)


def _read_fp8(tile: Tile, address: Value) -> Value:
    """Moves each number's bits into a float16's sign, exponent and fraction, which divides it by 256."""
    builder = tile.builder
    shorts = ir.VectorType(I16, PANEL)
    extended = builder.sext(tile.load(ir.VectorType(I8, PANEL), address), shorts)
    moved = builder.and_(builder.shl(extended, shorts([7] * PANEL)), shorts([~0x4000] * PANEL))
    return builder.fpext(builder.bitcast(moved, ir.VectorType(ir.HalfType(), PANEL)), FLOATS)


def byte_sums(tile: Tile, totals: list[Value], size: int, kind: str) -> None:
    """Here `depth` counts groups: `size` rows of PANEL bytes, then the scales, then the offsets."""
    builder = tile.builder
    read = _read_fp8 if kind == "fp8" else _read_int8
    unit = FLOATS([256.0 if kind == "fp8" else 1.0] * PANEL)
    turns = size // _UNROLLED
    distances = tile.weights(lambda distance: distance)  # of each panel from the first
    ahead_stride = builder.sdiv(tile.ahead_stride, I64(turns))

    with cgutils.for_range(builder, tile.depth) as group:
        first_panel = tile.at(tile.panel, group.index, tile.step_bytes)
        ahead = tile.at(tile.ahead, group.index, tile.ahead_stride)
        starts = [builder.add(first_panel, distance) for distance in distances]
        scales = [builder.fmul(tile.load(FLOATS, tile.at(start, size, PANEL)), unit) for start in starts]
        offsets = [tile.load(FLOATS, tile.at(start, size + 4, PANEL)) for start in starts]
        with tile.loop(turns) as turn:
            for distance in distances:
                tile.prefetch(tile.at(ahead, turn, ahead_stride), _UNROLLED * PANEL, distance)
            for step in range(_UNROLLED):
                within = tile.at(I64(step), turn, _UNROLLED)
                codes = [read(tile, tile.at(start, within, PANEL)) for start in starts]
                weights = list(map(tile.multiply_add, codes, scales, offsets))
                _step(tile, totals, tile.at(within, group.index, size), weights)
