"""The tile for Intel's AMX: up to AMX_ROWS rows by one panel, of int8, int4 or pairs of bfloat16.

AMX multiplies registers of up to 16 rows by 64 bytes, and wants its weights in words, as a panel has them.
Registers 0 to 3 are the sums, 4 and 5 the two halves of the rows, and 6 and 7 the two halves of the panel.
Integer sums are exact and are scaled as in `integer_sums`, so they give the same bits.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import product

from llvmlite import ir
from numba.core import cgutils

from sagegen.kernels.cpu.intrinsics import I64, call, emit_prefetch
from sagegen.kernels.cpu.machine import AMX_ROWS, CACHE_LINE, GROUP, INPUT_GROUP_BYTES, PANEL
from sagegen.kernels.cpu.tiles.integers import add_scaled, first_sums, group_scales
from sagegen.kernels.cpu.tiles.vectors import FLOATS, I8, I16, INTS, Tile, Value

_LINE = 4 * PANEL  # the bytes of a word of weights, and of a row of sums
_HALVES = list(product(range(2), repeat=2))  # of the rows and of the panel, for each register of sums


def instruction(tile: Tile, name: str, *registers: int, at: Value = None, stride: Value = None) -> None:
    address = [] if at is None else [tile.builder.inttoptr(at, I8.as_pointer())]
    arguments = [*map(I8, registers), *address, *([] if stride is None else [stride])]
    call(tile.builder, f"llvm.x86.{name}", ir.VoidType(), *arguments)


def _buffer(tile: Tile, lines: int) -> Value:
    memory = cgutils.alloca_once(tile.builder, FLOATS, lines)
    memory.align = CACHE_LINE
    return tile.builder.ptrtoint(memory, I64)


@contextmanager
def _configured(tile: Tile, height: Value, words: int) -> Iterator[None]:
    """Sets each register's rows and bytes, and zeroes it."""
    config, rows = _buffer(tile, 1), tile.builder.trunc(height, I8)
    tile.store(INTS([1] + [0] * (PANEL - 1)), config)  # the first palette
    sizes = [(rows, 64)] * 4 + [(rows, 4 * words)] * 2 + [(I8(words), 64)] * 2
    for register, (count, size) in enumerate(sizes):
        tile.store(I16(size), tile.at(config, 1, 16 + 2 * register))
        tile.store(count, tile.at(config, 1, 48 + register))
    instruction(tile, "ldtilecfg", at=config)
    yield
    instruction(tile, "tilerelease")


def amx_tile(tile: Tile, rows: Value, bits: int) -> None:
    """`bits` is 0 for bfloat16. `depth` counts groups, and the sums of integers are scaled after each."""
    builder, parts, words = tile.builder, 1 if bits == 8 else 2, 8 if bits == 4 else 16
    height = builder.lshr(builder.add(rows, I64(1)), I64(1))
    firsts = I64(0), builder.sub(rows, height)  # the halves of an odd number share a row
    totals, sums, levels = _buffer(tile, AMX_ROWS), _buffer(tile, AMX_ROWS), _buffer(tile, words)

    def multiply(x: Value, weights: Value) -> None:
        for half in range(2):
            own = tile.at(x, firsts[half], tile.x_stride)
            instruction(tile, "tileloadd64", 4 + half, at=own, stride=tile.x_stride)
            instruction(tile, "tileloadd64", 6 + half, at=tile.at(weights, half, 64), stride=I64(_LINE))
        for register, (row, column) in enumerate(_HALVES):
            instruction(tile, "tdpbsud" if bits else "tdpbf16ps", register, 4 + row, 6 + column)

    def total(row: Value) -> Value:
        return builder.inttoptr(tile.at(totals, row, _LINE), FLOATS.as_pointer())

    def move_sums(target: Value) -> None:
        for register, (row, column) in enumerate(_HALVES):
            place = tile.at(tile.at(target, firsts[row], _LINE), column, 64)
            instruction(tile, "tilestored64", register, at=place, stride=I64(_LINE))
            instruction(tile, "tilezero", register)

    with cgutils.for_range(builder, rows) as row:
        builder.store(FLOATS(None), total(row.index))
    with _configured(tile, height, words):
        with tile.groups(GROUP * (bits or 16) // 32, factors=bool(bits)) as group:
            with cgutils.for_range_slice(builder, I64(0), tile.ahead_stride, I64(CACHE_LINE)) as (line, _):
                emit_prefetch(builder, builder.add(group.ahead, line), 2)
            x = tile.at(tile.x, group.index, INPUT_GROUP_BYTES[bits])
            for part in range(parts):
                weights = levels if bits == 4 else tile.at(group.panel, part, words * _LINE)
                for n in range(words if bits == 4 else 0):
                    tile.store(group.levels(I64((part * words + n) // 2), n % 2), tile.at(levels, n, _LINE))
                multiply(tile.at(x, part, 4 * words), weights)
                if bits:
                    move_sums(sums)
                    scales = group_scales(group, I64(part), bits)
                    with cgutils.for_range(builder, rows) as row:
                        own, exact = tile.at(x, row.index, tile.x_stride), tile.at(sums, row.index, _LINE)
                        whole = builder.add(tile.load(INTS, exact), first_sums(tile, own, I64(part), bits))
                        add_scaled(tile, total(row.index), whole, scales, own, bits)
        if not bits:
            move_sums(totals)
    with cgutils.for_range(builder, rows) as row:
        replace(tile, out=tile.at(tile.out, row.index, tile.out_stride)).finish([total(row.index)])
