"""Attention's tiles. Their `panel` is a list of the addresses of pages, each PANEL steps of depth."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from numba.core import cgutils

from sagegen.kernels.cpu.intrinsics import I32, I64, call
from sagegen.kernels.cpu.machine import GROUP, INPUT_GROUP_BYTES, PAGES_AHEAD, PANEL, TILE_ROWS
from sagegen.kernels.cpu.tiles.floats import float_sums
from sagegen.kernels.cpu.tiles.integers import dot2
from sagegen.kernels.cpu.tiles.vectors import F32, FLOATS, INTS, Group, Tile, Value


@contextmanager
def _parts(tile: Tile, depth: int, x_bytes: int) -> Iterator[Tile]:
    """A tile for each `depth` steps, which take `x_bytes` of a row."""
    builder = tile.builder
    with cgutils.for_range_slice(builder, I64(0), tile.depth, I64(depth)) as (done, number):
        left = call(builder, "llvm.smin.i64", I64, builder.sub(tile.depth, done), I64(depth))
        x, pages = tile.at(tile.x, number, x_bytes), tile.at(tile.panel, number, 8 * depth // PANEL)
        yield replace(tile, x=x, panel=pages, depth=left)


@contextmanager
def _pages(tile: Tile, width: int) -> Iterator[Tile]:
    """An ordinary tile for each page of numbers of that width. It prefetches a later page."""
    with _parts(tile, PANEL, width * PANEL) as part:
        panel, ahead = (tile.load(I64, tile.at(part.panel, later, 8)) for later in (0, PAGES_AHEAD))
        yield replace(part, panel=panel, ahead=ahead)


def paged_float_sums(tile: Tile, totals: list[Value], kind: str) -> None:
    with _pages(tile, 4) as page:
        float_sums(replace(page, ahead_stride=I64(tile.step_bytes)), totals, kind)


def paged_integer_sums(tile: Tile, totals: list[Value]) -> None:
    """`x` is [groups, TILE_ROWS, group], and 0 past the depth, since pages are read whole.

    Unless it is 0, `ahead` is the address of the columns' scales.
    """
    builder, size = tile.builder, INPUT_GROUP_BYTES[16]
    with _parts(replace(tile, x_stride=I64(size)), GROUP, TILE_ROWS * size) as group:
        sums = [cgutils.alloca_once_value(builder, INTS(None)) for _ in totals]
        with _pages(group, 2) as page, tile.loop(PANEL // 2) as word:
            weights = Group(tile, I64(0), page.panel, page.ahead, I64(4 * PANEL)).word(word)
            for row, exact in enumerate(sums):
                own = tile.spread(tile.load(I32, tile.at(page.row(row), word, 4)))
                builder.store(dot2(tile, builder.load(exact), weights, own), exact)
        for row, (exact, total) in enumerate(zip(sums, totals, strict=True)):
            scale = tile.spread(tile.load(F32, tile.at(group.row(row), GROUP, 2)))
            tile.accumulate(total, builder.sitofp(builder.load(exact), FLOATS), scale)
    with builder.if_then(builder.icmp_signed("!=", tile.ahead, I64(0))):
        for total in totals:
            builder.store(builder.fmul(builder.load(total), tile.load(FLOATS, tile.ahead)), total)
