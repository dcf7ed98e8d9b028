"""The inner loop of every matrix product, written as LLVM vector code.

A tile is out[rows, PANEL] = x[rows, depth] @ panel[depth, PANEL], with its sums held in registers. Each
sum runs over `depth` in order whatever the number of rows, so a token's result never depends on its batch.
LLVM splits the vectors to fit the processor. Addresses and strides are in bytes.

Each format's tile is a function of its own, compiled when a model first needs it and called by its address.
"""

import re
from dataclasses import dataclass
from functools import cache
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from sagegen.kernels.cpu.intrinsics import I64, define
from sagegen.kernels.cpu.machine import CACHE_LINE, GROUP, HAS_VNNI, STREAMS, TILE_ROWS
from sagegen.kernels.cpu.tiles.floats import float_sums, level_sums
from sagegen.kernels.cpu.tiles.integers import integer_sums
from sagegen.kernels.cpu.tiles.paged import paged_float_sums, paged_integer_sums
from sagegen.kernels.cpu.tiles.vectors import FLOATS, Tile

CODE_PEAK = 2**15 - 1  # a 4-bit level's code is looked up in 16 bits
SIGNATURE = ir.FunctionType(ir.VoidType(), [I64] * 10)  # the number of rows, and Tile's fields from `x` on
STREAMED = 0  # in place of a number of rows: one row, and STREAMS panels
# Likewise: a full tile that is one of many on its panel, and so is unrolled and prefetches less. Without
# VNNI the unrolled sums would not fit in the registers, so there it is an ordinary full tile.
SHARED = TILE_ROWS + HAS_VNNI


@dataclass(frozen=True)
class Format:
    """Of a panel. "levels" are 4-bit weights that keep their values: code * scale + offset."""

    kind: str  # float32, float16, bfloat16, int16, int8, int4 or levels
    group: int = 1  # the levels that share a scale
    codes: tuple[int, ...] = ()  # with none, a level is its own code
    plain: bool = False  # its tile leaves out the processor's own dot products and look-ups
    paged: bool = False  # it lies in the KV cache, in float32, float16 or int16

    @property
    def bits(self) -> int:
        """Of weights that are multiplied as integers, and 0 for the others."""
        return {"int16": 16, "int8": 8, "int4": 4}.get(self.kind, 0)

    @property
    def counts(self) -> range:
        """The rows that its tile takes. Widening levels leaves no registers for STREAMED or SHARED."""
        if self.kind == "levels" or self.paged:
            return range(1, TILE_ROWS + 1)
        return range(STREAMED, SHARED + 1)

    def depth(self, inputs: int) -> int:
        return -(-inputs // (GROUP if self.bits and not self.paged else self.group))


def rows_of(count: int) -> list[int]:
    """For each row of a tile's result, its row of `x`."""
    return [*range(min(count, TILE_ROWS))] or [0] * STREAMS


def write_tile(function: Any, format: Format, counts: range) -> None:
    """Gives an LLVM function the body of a tile for those numbers of rows."""
    function.attributes.alignstack = CACHE_LINE  # or spilled vectors would straddle cache lines
    builder = ir.IRBuilder(function.append_basic_block())
    for count in counts:  # registers cannot be indexed, so each count has its own loop
        tile = Tile(builder, format.plain, count == STREAMED, count > TILE_ROWS, *function.args[1:])
        with builder.if_then(builder.icmp_signed("==", function.args[0], I64(count))):
            totals = [cgutils.alloca_once_value(builder, FLOATS(None)) for _ in rows_of(count)]
            if format.paged and format.bits:
                paged_integer_sums(tile, totals)
            elif format.paged:
                paged_float_sums(tile, totals, format.kind)
            elif format.bits:
                integer_sums(tile, totals, format.bits)
            elif format.kind == "levels":
                level_sums(tile, totals, format.group, format.codes)
            else:
                float_sums(tile, totals, format.kind)
            tile.finish(totals)
    builder.ret_void()


@cache
def _compile(format: Format, counts: range) -> Any:
    name = "_".join(re.findall(r"\w+", f"tile {format} {counts}"))
    library = cpu_target.target_context.codegen().create_library(name)
    function = ir.Function(library.create_ir_module(library.name), SIGNATURE, library.name)
    write_tile(function, format, counts)
    library.add_ir_module(function.module)
    return library


def tile_address(format: Format, counts: range | None = None) -> int:
    with global_compiler_lock:
        library = _compile(format, counts or format.counts)
        return int(library.get_pointer_to_function(library.name))


# Takes a tile's address, and then its arguments.
run_tile = define(
    types.void(*[types.int64] * 11),
    lambda builder, address, *arguments: builder.call(
        builder.inttoptr(address, SIGNATURE.as_pointer()), arguments
    ),
)
