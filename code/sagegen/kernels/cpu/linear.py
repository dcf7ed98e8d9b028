"""A linear layer, one panel of outputs at a time."""

from sagegen.kernels.cpu.intrinsics import floats, kernel
from sagegen.kernels.cpu.machine import PANEL, TILE_ROWS
from sagegen.kernels.cpu.tape import Record
from sagegen.kernels.cpu.tiles import run_tile

_PREFETCH_DISTANCE = 1024  # for each row, as more rows make the pace less even


@kernel
def linear(op: Record, index: int, rows: int) -> None:
    panel = op.weight + index * op.size
    depth, stride = op.x_width, op.size // op.x_width
    tiles = (rows + TILE_ROWS - 1) // TILE_ROWS
    # Reading weights overlaps with arithmetic: a lone tile prefetches just ahead of itself, and several
    # share out the next panel, since all but the first find their own in the cache.
    ahead = panel + (_PREFETCH_DISTANCE * rows if tiles == 1 else op.size)
    pace = (stride + tiles - 1) // tiles
    for tile in range(tiles):
        first = tile * rows // tiles
        count = (tile + 1) * rows // tiles - first
        x, out = op.x + first * op.x_stride, op.out + first * op.out_stride + 4 * PANEL * index
        run_tile(op.tile, count, x, op.x_stride, panel, depth, out, op.out_stride, op.flag, ahead, pace)
        ahead += op.size // tiles
    if op.extra:
        bias = floats(op.extra + 4 * PANEL * index)
        for row in range(rows):
            sums = floats(op.out + row * op.out_stride + 4 * PANEL * index)
            for i in range(PANEL):
                sums[i] += bias[i]
