"""Holds a tile that uses the processor's own instructions against the plain one."""

import ctypes
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from sagegen.kernels.cpu.activations import OFFSET, SUM_MASK
from sagegen.kernels.cpu.machine import GROUP, PAGES_AHEAD, PANEL, TILE_ROWS
from sagegen.kernels.cpu.tiles import SIGNATURE, Format, rows_of, tile_address

_TileFunction = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(SIGNATURE.args))
_PAGES = np.random.default_rng(0).integers(-4095, 4096, (GROUP // PANEL + PAGES_AHEAD, PANEL**2), np.int16)


def trial_rows(format: Format, inputs: int) -> NDArray[np.uint8]:
    """TILE_ROWS rows of random activations, as the format's tile reads them."""
    chance = np.random.default_rng(0)
    if not format.bits:
        return chance.standard_normal((TILE_ROWS, inputs), np.float32).view(np.uint8)
    peak, kind = (4095, np.int16) if format.bits == 16 else (63, np.int8)
    depth = -(-inputs // GROUP)
    levels = chance.integers(-peak, peak + 1, (TILE_ROWS, depth, GROUP)).astype(kind)
    halves = levels.reshape(TILE_ROWS, depth, 2, -1).sum(3)
    scales = chance.random((TILE_ROWS, depth, 1), np.float32).view(np.int32)
    words = [levels.view(np.int32), scales, -OFFSET * halves.sum(2, keepdims=True), -8 * halves & SUM_MASK]
    return np.concatenate(words, 2, dtype=np.int32).reshape(TILE_ROWS, -1).view(np.uint8)


def trial_pages() -> NDArray[np.uint8]:
    """A paged tile's panel, with one group of random int16."""
    return (_PAGES.ctypes.data + _PAGES.strides[0] * np.arange(len(_PAGES))).view(np.uint8)


def multiply(
    address: int, rows: int, x: NDArray[np.uint8], panel: NDArray[np.uint8], depth: int
) -> NDArray[np.float32]:
    """Streams all read the one panel."""
    out = np.empty((len(rows_of(rows)), PANEL), np.float32)
    _TileFunction(address)(
        rows, x.ctypes.data, rows and x.strides[0], panel.ctypes.data, depth,
        out.ctypes.data, out.strides[0], 0, 0, 0,
    )  # fmt: skip
    return out


def equals_plain(format: Format, panel: NDArray[np.uint8], inputs: int) -> bool:
    x, depth = trial_rows(format, inputs), format.depth(inputs)
    plain = tile_address(replace(format, plain=True), range(1, 2))
    expected = np.concatenate([multiply(plain, 1, row[None], panel, depth) for row in x])
    return all(
        np.array_equal(
            multiply(tile_address(format), rows, x, panel, depth),
            expected[rows_of(rows)],
            equal_nan=True,
        )
        for rows in format.counts
    )
