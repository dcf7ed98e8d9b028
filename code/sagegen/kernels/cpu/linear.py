"""A linear layer, one panel of outputs at a time."""

from sagegen.kernels.cpu.intrinsics import floats, kernel
from sagegen.kernels.cpu.machine import PANEL, STREAMS, TILE_ROWS
from sagegen.kernels.cpu.tape import Record
from sagegen.kernels.cpu.tiles import STREAMED, run_tile

_STREAM_DISTANCE = 512
_PREFETCH_DISTANCE = 1024  # for each row, as more rows make the pace less even


@kernel
def items_of(op: Record, rows: int, threads: int) -> int:
    """An item is a panel. For one row it is STREAMS panels, where that leaves each thread a few items."""
    panels: int = (op.out_width + PANEL - 1) // PANEL
    streams = STREAMS if op.variant and rows == 1 and panels >= 4 * STREAMS * threads else 1
    return (panels + streams - 1) // streams


@kernel
def linear(op: Record, item: int, items: int, rows: int) -> None:
    """Computes every `items`-th panel from the `item`-th."""
    panels, depth, stride = (op.out_width + PANEL - 1) // PANEL, op.x_width, op.size // op.x_width
    tiles = (rows + TILE_ROWS - 1) // TILE_ROWS
    streamed = item + (STREAMS - 1) * items < panels
    if streamed:
        panel, out = op.weight + item * op.size, op.out + 4 * PANEL * item
        ahead, apart = panel + _STREAM_DISTANCE, items * op.size
        run_tile(op.tile, STREAMED, op.x, apart, panel, depth, out, 4 * PANEL * items, op.flag, ahead, stride)
    for index in range(item, panels, items):
        # Reading weights overlaps with arithmetic: a lone tile prefetches just ahead of itself, and several
        # share out the next panel, since all but the first find their own in the cache.
        panel, pace = op.weight + index * op.size, (stride + tiles - 1) // tiles
        ahead = panel + (_PREFETCH_DISTANCE * rows if tiles == 1 else op.size)
        for tile in range(0 if streamed else tiles):
            first = tile * rows // tiles
            count = (tile + 1) * rows // tiles - first
            x, out = op.x + first * op.x_stride, op.out + first * op.out_stride + 4 * PANEL * index
            run_tile(op.tile, count, x, op.x_stride, panel, depth, out, op.out_stride, op.flag, ahead, pace)
            ahead += op.size // tiles
        bias = floats(op.extra + 4 * PANEL * index)
        for row in range(rows if op.extra else 0):
            sums = floats(op.out + row * op.out_stride + 4 * PANEL * index)
            for i in range(PANEL):
                sums[i] += bias[i]
