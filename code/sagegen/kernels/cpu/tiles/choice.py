"""Chooses the tiles that a format runs on this processor.

A function that takes `notes` adds to them why a fast tile is off.
"""

import ctypes
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from sagegen.kernels.cpu.machine import AMX_ROWS, HAS_AMX, HAS_AVX2, PART, TILE_ROWS, WIDE_ROWS
from sagegen.kernels.cpu.tiles import tile_address
from sagegen.kernels.cpu.tiles.check import equals_plain, pairs_are_right
from sagegen.kernels.cpu.tiles.formats import Format

_ROWS_TO_WIDEN = 40  # for fewer, writing a panel as float32 costs more than it saves
_AMX_REQUEST = (158, 0x1023, 18)  # Linux's arch_prctl, ARCH_REQ_XCOMP_PERM and XFEATURE_XTILEDATA


@dataclass(frozen=True)
class LinearTiles:
    """The tiles that multiply one format: one for a few rows, and one for a batch.

    These are fields of a LINEAR on the tape. Whichever tile runs, a row's result has the same bits.
    """

    tile: int  # the address of the one for a few rows
    has_streams: bool  # it can take several panels for a lone row
    batch_tile: int  # the address of the one for a batch
    batch_min_rows: int = TILE_ROWS + 1  # the fewest rows that count as a batch
    batch_tile_rows: int = TILE_ROWS  # the most rows in one call
    batch_takes_two_panels: bool = False
    # Unless this is 0, `tile` first writes a batch's panels as float32, and each step becomes this many.
    widened_step_inputs: int = 0


def amx_is_granted() -> bool:
    """Asks Linux to let this process use AMX, and returns True if it may.

    Linux ends a process that uses AMX without asking first. Before 5.16 it refuses.
    """
    if sys.platform != "linux":
        return False
    status: int = ctypes.CDLL(None).syscall(*map(ctypes.c_long, _AMX_REQUEST))
    return status == 0


def amx_is_usable(notes: list[str]) -> bool:
    """Returns True if the processor has AMX, the operating system allows it, and it multiplies correctly."""
    if not HAS_AMX:
        return False
    if not amx_is_granted():
        notes.append("AMX is off: the operating system does not allow it")
        return False
    if not pairs_are_right():
        notes.append("AMX is off: its tile failed its check")
        return False
    return True


def rounding_for(dtype: str, can_use_amx: Callable[[], bool]) -> str:
    """Returns what `pack` should round weights to for the setting `dtype`: "pairs", "int16" or "none".

    x86 multiplies 16-bit integers faster than floats, and they round less than either 16-bit type.
    """
    if dtype == "bfloat16" and can_use_amx():
        return "pairs"
    if dtype != "float32" and HAS_AVX2:
        return "int16"
    return "none"


def checked_tile(format: Format, panel: NDArray[np.uint8], inputs: int, notes: list[str]) -> int:
    """Returns the address of the format's tile, or of its plain form if the two differ on this panel."""
    has_plain_form = format.integer_bits > 0 or len(format.codes) > 0
    if not has_plain_form or equals_plain(format, panel, inputs):
        return tile_address(format)
    name = f"paged {format.kind}" if format.paged else format.kind
    notes.append(f"the {name} tile failed its check, so a plain one runs")
    return tile_address(replace(format, plain=True))


def linear_tiles(
    format: Format, panel: NDArray[np.uint8], inputs: int, can_use_amx: Callable[[], bool], notes: list[str]
) -> LinearTiles:
    """Compiles and returns the tiles for a format. It checks them on a real panel of that many inputs."""
    tile = checked_tile(format, panel, inputs, notes)
    tiles = LinearTiles(tile=tile, has_streams=(1, 2) in format.shapes, batch_tile=tile)

    if format.kind in ("int8", "int4", "pairs") and can_use_amx():
        amx_format = replace(format, amx=True)
        if format.amx or equals_plain(amx_format, panel, inputs):
            return replace(tiles, batch_tile=tile_address(amx_format), batch_tile_rows=AMX_ROWS)
        notes.append(f"AMX is off for {format.kind}: its tile failed its check")

    if format.widens_weights:
        if format.group > PART:  # a widened step would not fit the scratch memory
            return tiles
        tiles = replace(
            tiles,
            batch_tile=tile_address(Format("float32")),
            batch_min_rows=_ROWS_TO_WIDEN,
            widened_step_inputs=format.group,
        )
    if WIDE_ROWS:
        tiles = replace(tiles, batch_tile_rows=max(WIDE_ROWS), batch_takes_two_panels=True)
    return tiles
