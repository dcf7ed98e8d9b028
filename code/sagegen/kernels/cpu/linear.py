"""A linear layer, one panel of outputs at a time."""

from sagegen.kernels.cpu.intrinsics import floats, kernel, prefetch
from sagegen.kernels.cpu.machine import CACHE_LINE, PANEL, STREAMS, TILE_ROWS, UNROLLED
from sagegen.kernels.cpu.tape import Record
from sagegen.kernels.cpu.tiles import SHARED, STREAMED, run_tile

_STREAM_DISTANCE = 512
_PREFETCH_DISTANCE = 1024  # for each row, as more rows make the pace less even
_MANY_TILES = UNROLLED * 4 * PANEL // CACHE_LINE  # so many SHARED tiles prefetch a whole panel between them
_BAND_BYTES = 200 << 10  # well within a core's second cache
_BAND_ROWS = 64  # at least, since every band reads all the weights


@kernel
def _bands(op: Record, rows: int) -> int:
    """Every panel reads all of `x`, so many rows go in bands that stay in a core's own cache."""
    bands: int = min(rows * op.x_stride // _BAND_BYTES + 1, rows // _BAND_ROWS)
    return max(bands, 1)


@kernel
def items_of(op: Record, rows: int, threads: int) -> int:
    """An item is a panel of a band. For one row it is STREAMS panels, if that leaves each thread a few."""
    panels: int = (op.out_width + PANEL - 1) // PANEL
    streams = STREAMS if op.variant and rows == 1 and panels >= 4 * STREAMS * threads else 1
    return (panels + streams - 1) // streams * _bands(op, rows)


@kernel
def linear(op: Record, item: int, items: int, rows: int) -> None:
    """Computes every `items`-th panel from the `item`-th, counting through one band after another."""
    panels, depth, stride = (op.out_width + PANEL - 1) // PANEL, op.x_width, op.size // op.x_width
    bands, all_tiles = _bands(op, rows), (rows + TILE_ROWS - 1) // TILE_ROWS
    items //= bands
    band, item = item // items, item % items
    start, end = band * all_tiles // bands, (band + 1) * all_tiles // bands
    tiles, streamed = end - start, item + (STREAMS - 1) * items < panels
    if streamed:
        panel, out = op.weight + item * op.size, op.out + 4 * PANEL * item
        ahead, apart = panel + _STREAM_DISTANCE, items * op.size
        run_tile(op.tile, STREAMED, op.x, apart, panel, depth, out, 4 * PANEL * items, op.flag, ahead, stride)
    full = SHARED if op.variant and tiles >= _MANY_TILES else TILE_ROWS
    for index in range(item, panels, items):
        # Reading weights overlaps with arithmetic: a lone tile prefetches just ahead of itself, and several
        # share out the next panel, since all but the first find their own in the cache.
        panel, pace = op.weight + index * op.size, (stride + tiles - 1) // tiles
        ahead = panel + (_PREFETCH_DISTANCE * rows if tiles == 1 else op.size)
        bias = floats(op.extra + 4 * PANEL * index)
        for tile in range(start, end):
            first = tile * rows // all_tiles
            count = (tile + 1) * rows // all_tiles - first
            x, out = op.x + first * op.x_stride, op.out + first * op.out_stride + 4 * PANEL * index
            if not streamed:
                for row in range(count):  # or the tile would end by waiting for these lines
                    for line in range(0, 4 * PANEL, CACHE_LINE):
                        prefetch(out + row * op.out_stride + line)
                code = full if count == TILE_ROWS else count
                run_tile(
                    op.tile, code, x, op.x_stride, panel, depth, out, op.out_stride, op.flag, ahead, pace
                )
                ahead += op.size // tiles
            for row in range(count if op.extra else 0):
                sums = floats(out + row * op.out_stride)
                for i in range(PANEL):
                    sums[i] += bias[i]
