"""Attention's tiles. Their `panel` is a list of the addresses of pages, each PANEL steps of depth."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from numba.core import cgutils

from sagegen.kernels.cpu.intrinsics import F32, I32, I64, Value, call
from sagegen.kernels.cpu.machine import GROUP, INPUT_GROUP_BYTES, PAGES_AHEAD, PANEL, TILE_ROWS
from sagegen.kernels.cpu.tiles.floats import accumulate_floats
from sagegen.kernels.cpu.tiles.integers import dot2
from sagegen.kernels.cpu.tiles.vectors import FLOATS, INTS, VECTOR_BYTES, Group, Tile


@contextmanager
def _loop_over_slices(tile: Tile, slice_depth: int, x_bytes: int) -> Iterator[Tile]:
    """Runs its body for each `slice_depth` steps of the depth, and gives it a paged tile for just those.

    `x` moves on by `x_bytes` for each slice. The last slice may be shorter.
    """
    builder = tile.builder
    with cgutils.for_range_slice(builder, I64(0), tile.depth, I64(slice_depth)) as (start, number):
        depth = call(builder, "llvm.smin.i64", I64, builder.sub(tile.depth, start), I64(slice_depth))
        x = tile.at(tile.x, number, x_bytes)
        pages = tile.at(tile.panel, number, 8 * slice_depth // PANEL)
        yield replace(tile, x=x, panel=pages, depth=depth)


@contextmanager
def _loop_over_pages(tile: Tile, x_number_bytes: int) -> Iterator[Tile]:
    """Runs its body for each page, with an ordinary tile for that page that prefetches a later one."""
    with _loop_over_slices(tile, PANEL, x_number_bytes * PANEL) as page_slice:
        page = tile.load(I64, tile.at(page_slice.panel, 0, 8))
        later_page = tile.load(I64, tile.at(page_slice.panel, PAGES_AHEAD, 8))
        yield replace(page_slice, panel=page, ahead=later_page)


def accumulate_float_pages(tile: Tile, accumulators: list[Value], kind: str) -> None:
    """Writes the loop that adds x @ each page of a float32 or float16 KV cache to `accumulators`."""
    with _loop_over_pages(tile, x_number_bytes=4) as page:
        accumulate_floats(replace(page, ahead_stride=I64(tile.step_bytes)), accumulators, kind)


def accumulate_integer_pages(tile: Tile, accumulators: list[Value]) -> None:
    """Runs the loop over the depth for an int16 cache.

    `x` is [groups, TILE_ROWS, group], and 0 past the depth, since pages are read whole. The argument `ahead`
    is not needed to prefetch, so unless it is 0 it is the address of a scale for each column of the result.
    """
    builder = tile.builder
    group_bytes = INPUT_GROUP_BYTES[16]
    tile = replace(tile, x_stride=I64(group_bytes))
    with _loop_over_slices(tile, GROUP, TILE_ROWS * group_bytes) as group:
        int_accumulators = [cgutils.alloca_once_value(builder, INTS(None)) for _ in accumulators]
        with _loop_over_pages(group, x_number_bytes=2) as page:
            _sum_page(page, int_accumulators)
        for row, accumulator in enumerate(accumulators):
            x_scale = tile.broadcast(tile.load(F32, tile.at(group.row_address(row), GROUP, 2)))
            sums = builder.sitofp(builder.load(int_accumulators[row]), FLOATS)
            tile.accumulate(accumulator, sums, x_scale)

    column_scales = tile.ahead
    with tile.if_nonzero(column_scales):
        for accumulator in accumulators:
            scaled = builder.fmul(builder.load(accumulator), tile.load(FLOATS, column_scales))
            builder.store(scaled, accumulator)


def _sum_page(page: Tile, int_accumulators: list[Value]) -> None:
    """Adds the products of an int16 page to each row's integer accumulator, two steps of depth at a time."""
    builder = page.builder
    words = Group(page, index=I64(0), address=page.panel, ahead=page.ahead, ahead_stride=I64(VECTOR_BYTES))
    with page.loop(PANEL // 2) as word:
        weights = words.load_word(word)
        for row, accumulator in enumerate(int_accumulators):
            x = page.broadcast(page.load(I32, page.at(page.row_address(row), word, 4)))
            builder.store(dot2(page, builder.load(accumulator), weights, x), accumulator)
