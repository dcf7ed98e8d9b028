"""A linear layer, a few panels of outputs at a time."""

from sagegen.kernels.cpu.intrinsics import kernel, prefetch
from sagegen.kernels.cpu.machine import CACHE_LINE, PANEL, STREAMS, TILE_ROWS
from sagegen.kernels.cpu.tape import Record
from sagegen.kernels.cpu.tiles import run_tile

_STREAM_DISTANCE = 512
_PREFETCH_DISTANCE = 1024  # for each row, as more rows make the pace less even


@kernel
def _bands(op: Record, rows: int) -> int:
    """Every panel reads all of `x`, so many rows go in bands that stay in a core's own cache."""
    bands: int = max((rows + op.band_rows // 2) // op.band_rows, 1)
    return bands


@kernel
def items_of(op: Record, rows: int, threads: int) -> int:
    """An item is the panels that a tile takes, in one band. Threads get equal shares, and a few each."""
    panels: int = (op.out_width + PANEL - 1) // PANEL
    if op.variant and rows == 1 and panels >= 4 * STREAMS * threads:
        return (panels + STREAMS - 1) // STREAMS
    pairs = (panels + 2 * threads - 1) // (2 * threads) * threads
    return (min(pairs, panels) if rows >= op.many_rows and op.paired else panels) * _bands(op, rows)


@kernel
def linear(op: Record, item: int, items: int, rows: int, threads: int, scratch: int) -> None:
    all_panels, bands = (op.out_width + PANEL - 1) // PANEL, _bands(op, rows)
    items //= bands
    band, item = item // items, item % items
    if rows == 1:  # its panels lie far apart, so that each stream goes on into the next item
        index, panels, spacing = item, (all_panels - item + items - 1) // items, items
    else:
        index = item * all_panels // items
        panels, spacing = (item + 1) * all_panels // items - index, 1
    many = rows >= op.many_rows
    function, height = (op.many_tile, op.tile_rows) if many else (op.tile, TILE_ROWS)
    start, end = band * rows // bands, (band + 1) * rows // bands
    tiles = (end - start + height - 1) // height

    # Reading weights overlaps with arithmetic: a lone tile prefetches just ahead of itself, and several
    # share out the next panels, since all but the first find their own in the cache.
    panel, share = op.weight + index * op.size, op.size if rows == 1 else panels * op.size // tiles
    lone = _STREAM_DISTANCE if panels > 1 else _PREFETCH_DISTANCE * rows
    ahead = panel + (lone if tiles == 1 else panels * op.size)
    owner = item * threads // items
    if tiles > 1 and bands == 1 and op.next_weight and (item + 1) * threads // items > owner:
        ahead = op.next_weight + owner * op.next_bytes // threads  # where this thread's next share starts
    depth = op.x_width
    if many and op.widens:
        depth *= op.widens
        for number in range(panels):
            source, target = panel + number * op.size, scratch + number * depth * 4 * PANEL
            run_tile(op.tile, 0, 1, 0, 0, 0, source, op.x_width, target, 0, 0, 0, source, 0)
        panel = scratch
    pace, bias = (share + depth - 1) // depth, op.extra + 4 * PANEL * index if op.extra else 0
    least, taller = divmod(end - start, tiles)
    for tile in range(tiles):
        first, count = start + tile * least + min(tile, taller), least + (tile < taller)
        x, out = op.x + first * op.x_stride, op.out + first * op.out_stride + 4 * PANEL * index
        for row in range(count if rows > 1 else 0):  # or the tile would end by waiting for these lines
            for line in range(0, 4 * PANEL * panels, CACHE_LINE):
                prefetch(out + row * op.out_stride + line)
        run_tile(
            function, count, panels, spacing, x, op.x_stride, panel, depth, out, op.out_stride, op.flag, bias,
            ahead + tile * share, pace,
        )  # fmt: skip
