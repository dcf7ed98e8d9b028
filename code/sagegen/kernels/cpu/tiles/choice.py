"""Chooses the tiles that a format runs on this processor."""

import ctypes
import sys
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from sagegen.kernels.cpu.machine import AMX_ROWS, HAS_AMX, HAS_AVX2, PART, TILE_ROWS, WIDE_ROWS
from sagegen.kernels.cpu.tiles import Format, tile_address
from sagegen.kernels.cpu.tiles.check import equals_plain, pairs_are_right

_ROWS_TO_WIDEN = 40  # for fewer, writing a panel as float32 costs more than it saves
_AMX_REQUEST = 158, 0x1023, 18  # Linux's arch_prctl, ARCH_REQ_XCOMP_PERM and XFEATURE_XTILEDATA


def amx_is_granted() -> bool:
    """Linux ends a process that uses AMX without asking first. Before 5.16 it refuses."""
    return sys.platform == "linux" and not ctypes.CDLL(None).syscall(*map(ctypes.c_long, _AMX_REQUEST))


def uses_amx(notes: list[str]) -> bool:
    if HAS_AMX and not amx_is_granted():
        notes.append("AMX is off: the operating system does not allow it")
    elif HAS_AMX and not pairs_are_right():
        notes.append("AMX is off: its tile failed its check")
    else:
        return HAS_AMX
    return False


def rounding_for(dtype: str, amx: Callable[[], bool]) -> str:
    """x86 multiplies 16-bit integers faster than floats, and they round less than either 16-bit type."""
    if dtype == "bfloat16" and amx():
        return "pairs"
    return "int16" if dtype != "float32" and HAS_AVX2 else "none"


def checked_tile(format: Format, panel: NDArray[np.uint8], inputs: int, notes: list[str]) -> int:
    is_plain = not (format.bits or format.codes)
    if is_plain or equals_plain(format, panel, inputs):
        return tile_address(format)
    notes.append(f"the {'paged ' * format.paged}{format.kind} tile failed its check, so a plain one runs")
    return tile_address(replace(format, plain=True))


def linear_tiles(
    format: Format, panel: NDArray[np.uint8], inputs: int, amx: Callable[[], bool], notes: list[str]
) -> dict[str, int]:
    """A LINEAR operation's fields. Whichever tile runs, a row's result has the same bits."""
    tile = checked_tile(format, panel, inputs, notes)
    fields = {"tile": tile, "variant": (1, 2) in format.shapes, "many_rows": TILE_ROWS + 1, "many_tile": tile}
    if format.kind in ("int8", "int4", "pairs") and amx():
        if format.amx or equals_plain(replace(format, amx=True), panel, inputs):
            return fields | {"many_tile": tile_address(replace(format, amx=True)), "tile_rows": AMX_ROWS}
        notes.append(f"AMX is off for {format.kind}: its tile failed its check")
    if format.widens and format.group <= PART:
        wide = tile_address(Format("float32"))
        fields |= {"widens": format.group, "many_rows": _ROWS_TO_WIDEN, "many_tile": wide}
    elif format.widens:  # a step would not fit the scratch memory
        return fields | {"tile_rows": TILE_ROWS}
    return fields | {"tile_rows": max(WIDE_ROWS, default=TILE_ROWS), "paired": bool(WIDE_ROWS)}
