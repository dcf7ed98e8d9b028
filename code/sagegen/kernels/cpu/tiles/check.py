"""Checks a tile that uses the processor's own instructions against the plain one, on trial data."""

import ctypes
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from sagegen.kernels.cpu.activations import INT4_OFFSET, INT8_OFFSET, SUM_MASK
from sagegen.kernels.cpu.machine import AMX_ROWS, GROUP, PAGES_AHEAD, PANEL, STREAMS, TILE_ROWS
from sagegen.kernels.cpu.tiles import SIGNATURE, tile_address
from sagegen.kernels.cpu.tiles.formats import Format

_TileFunction = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(SIGNATURE.args))
_PAGES = np.random.default_rng(0).integers(-4095, 4096, (GROUP // PANEL + PAGES_AHEAD, PANEL**2), np.int16)


def _whole_numbers(*shape: int) -> NDArray[np.float32]:
    """Returns small random integers, always the same for one shape.

    They are exact in bfloat16, and so is their products' sum in float32, in any order.
    """
    return np.random.default_rng(shape).integers(-127, 128, shape).astype(np.float32)


def _as_bfloat16(exact: NDArray[np.float32]) -> NDArray[np.uint16]:
    """Returns the bfloat16 bits of numbers that need no rounding."""
    return np.ascontiguousarray(exact.view(np.uint16)[..., 1::2])


def trial_rows(format: Format, inputs: int) -> NDArray[np.uint8]:
    """Returns a full tile's rows of random activations, as the format's tile reads them."""
    generator = np.random.default_rng(0)
    num_rows = AMX_ROWS if format.amx else TILE_ROWS
    if format.kind == "pairs":
        return _as_bfloat16(_whole_numbers(num_rows, inputs)).view(np.uint8)
    if not format.integer_bits:
        return generator.standard_normal((num_rows, inputs), np.float32).view(np.uint8)

    peak = 4095 if format.integer_bits == 16 else 63
    dtype = np.int16 if format.integer_bits == 16 else np.int8
    num_groups = -(-inputs // GROUP)
    levels = generator.integers(-peak, peak + 1, (num_rows, num_groups, GROUP)).astype(dtype)
    scales = generator.random((num_rows, num_groups, 1), np.float32)
    half_sums = levels.reshape(num_rows, num_groups, 2, -1).sum(3)
    int8_correction = -INT8_OFFSET * half_sums.sum(2, keepdims=True)
    int4_corrections = (-INT4_OFFSET * half_sums) & SUM_MASK
    words = [levels.view(np.int32), scales.view(np.int32), int8_correction, int4_corrections]
    return np.concatenate(words, 2, dtype=np.int32).reshape(num_rows, -1).view(np.uint8)


def trial_pages() -> NDArray[np.uint8]:
    """Returns a paged tile's panel: the addresses of pages that hold one group of random int16."""
    return (_PAGES.ctypes.data + _PAGES.strides[0] * np.arange(len(_PAGES))).view(np.uint8)


def _multiply(
    tile: int, shape: tuple[int, int], x: NDArray[np.uint8], panels: NDArray[np.uint8], depth: int
) -> NDArray[np.float32]:
    """Calls the tile at that address from Python, with that many rows and panels, and returns its result."""
    num_rows, num_panels = shape
    out = np.empty((num_rows, num_panels * PANEL), np.float32)
    _TileFunction(tile)(
        num_rows, num_panels, 1, x.ctypes.data, x.strides[0], panels.ctypes.data, depth,
        out.ctypes.data, out.strides[0], 0, 0, 0, 0,
    )  # fmt: skip
    return out


def equals_plain(format: Format, panel: NDArray[np.uint8], inputs: int) -> bool:
    """Returns True if every shape of the format's tile gives the plain tile's bits for this panel."""
    x = trial_rows(format, inputs)
    depth = format.depth(inputs)
    plain_tile = tile_address(replace(format, plain=True, amx=False), ((1, 1),))
    plain_rows = [_multiply(plain_tile, (1, 1), row[None], panel, depth)[0] for row in x]
    expected = np.tile(plain_rows, STREAMS)
    panels = np.tile(panel, STREAMS)
    tile = tile_address(format)
    for num_rows, num_panels in format.shapes:
        if num_rows == 0:
            continue
        result = _multiply(tile, (num_rows, num_panels), x, panels, depth)
        if not np.array_equal(result, expected[:num_rows, : num_panels * PANEL], equal_nan=True):
            return False
    return True


def pairs_are_right() -> bool:
    """Returns True if AMX's bfloat16 tile gives numpy's product. It has no plain form to compare with."""
    format = Format("pairs", amx=True)
    inputs = 4 * GROUP
    x = trial_rows(format, inputs)
    weights = _whole_numbers(PANEL, inputs)
    panel = np.ascontiguousarray(_as_bfloat16(weights).view(np.uint32).T).view(np.uint8)
    expected = _whole_numbers(AMX_ROWS, inputs) @ weights.T
    tile = tile_address(format)
    for num_rows, num_panels in format.shapes:
        result = _multiply(tile, (num_rows, num_panels), x, panel, format.depth(inputs))
        if not np.array_equal(result, expected[:num_rows]):
            return False
    return True
