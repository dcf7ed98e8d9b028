"""Holds a tile that uses the processor's own instructions against the plain one."""

import ctypes
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from sagegen.kernels.cpu.activations import OFFSET, SUM_MASK
from sagegen.kernels.cpu.machine import AMX_ROWS, GROUP, PAGES_AHEAD, PANEL, STREAMS, TILE_ROWS
from sagegen.kernels.cpu.tiles import SIGNATURE, Format, tile_address

_TileFunction = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(SIGNATURE.args))
_PAGES = np.random.default_rng(0).integers(-4095, 4096, (GROUP // PANEL + PAGES_AHEAD, PANEL**2), np.int16)


def _whole_numbers(*shape: int) -> NDArray[np.float32]:
    """Exact in bfloat16, and so is any order of their products' sum in float32."""
    return np.random.default_rng(shape).integers(-127, 128, shape).astype(np.float32)


def _as_bfloat16(exact: NDArray[np.float32]) -> NDArray[np.uint16]:
    return np.ascontiguousarray(exact.view(np.uint16)[..., 1::2])


def trial_rows(format: Format, inputs: int) -> NDArray[np.uint8]:
    """A full tile's rows of random activations, as the format's tile reads them."""
    chance, rows = np.random.default_rng(0), AMX_ROWS if format.amx else TILE_ROWS
    if format.kind == "pairs":
        return _as_bfloat16(_whole_numbers(rows, inputs)).view(np.uint8)
    if not format.bits:
        return chance.standard_normal((rows, inputs), np.float32).view(np.uint8)
    peak, kind = (4095, np.int16) if format.bits == 16 else (63, np.int8)
    depth = -(-inputs // GROUP)
    levels = chance.integers(-peak, peak + 1, (rows, depth, GROUP)).astype(kind)
    halves = levels.reshape(rows, depth, 2, -1).sum(3)
    scales = chance.random((rows, depth, 1), np.float32).view(np.int32)
    words = [levels.view(np.int32), scales, -OFFSET * halves.sum(2, keepdims=True), -8 * halves & SUM_MASK]
    return np.concatenate(words, 2, dtype=np.int32).reshape(rows, -1).view(np.uint8)


def trial_pages() -> NDArray[np.uint8]:
    """A paged tile's panel, with one group of random int16."""
    return (_PAGES.ctypes.data + _PAGES.strides[0] * np.arange(len(_PAGES))).view(np.uint8)


def multiply(
    address: int, shape: tuple[int, int], x: NDArray[np.uint8], panels: NDArray[np.uint8], depth: int
) -> NDArray[np.float32]:
    out = np.empty((shape[0], shape[1] * PANEL), np.float32)
    _TileFunction(address)(
        *shape, 1, x.ctypes.data, x.strides[0], panels.ctypes.data, depth,
        out.ctypes.data, out.strides[0], 0, 0, 0, 0,
    )  # fmt: skip
    return out


def equals_plain(format: Format, panel: NDArray[np.uint8], inputs: int) -> bool:
    x, depth, panels = trial_rows(format, inputs), format.depth(inputs), np.tile(panel, STREAMS)
    plain = tile_address(replace(format, plain=True, amx=False), ((1, 1),))
    expected = np.tile([multiply(plain, (1, 1), row[None], panel, depth)[0] for row in x], STREAMS)
    return all(
        np.array_equal(
            multiply(tile_address(format), (rows, count), x, panels, depth),
            expected[:rows, : count * PANEL],
            equal_nan=True,
        )
        for rows, count in format.shapes
        if rows
    )


def pairs_are_right() -> bool:
    """Their tile has no plain form, so it is held against numpy's product."""
    format, inputs = Format("pairs", amx=True), 4 * GROUP
    weights, x = _whole_numbers(PANEL, inputs), trial_rows(format, inputs)
    panel = np.ascontiguousarray(_as_bfloat16(weights).view(np.uint32).T).view(np.uint8)
    expected = _whole_numbers(AMX_ROWS, inputs) @ weights.T
    return all(
        np.array_equal(
            multiply(tile_address(format), shape, x, panel, format.depth(inputs)), expected[: shape[0]]
        )
        for shape in format.shapes
    )
