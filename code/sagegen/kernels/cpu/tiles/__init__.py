"""The inner loop of every matrix product, written as LLVM vector code.

A tile is out[rows, PANEL] = x[rows, depth] @ panel[depth, PANEL] for a few panels, with its sums held in
registers. Each sum runs over `depth` in order whatever the shape, so a token's result never depends on its
batch. LLVM splits the vectors to fit the processor. Addresses and strides are in bytes.

Each format's tile is a function of its own, compiled when a model first needs it and called by its address.
"""

import re
from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from sagegen.kernels.cpu.intrinsics import I64, define
from sagegen.kernels.cpu.machine import AMX_ROWS, CACHE_LINE, GROUP, PANEL, STREAMS, TILE_ROWS, WIDE_ROWS
from sagegen.kernels.cpu.tiles.amx import amx_tile
from sagegen.kernels.cpu.tiles.floats import byte_sums, float_sums, level_sums
from sagegen.kernels.cpu.tiles.integers import integer_sums
from sagegen.kernels.cpu.tiles.paged import paged_float_sums, paged_integer_sums
from sagegen.kernels.cpu.tiles.vectors import FLOATS, Tile

CODE_PEAK = 2**15 - 1  # a 4-bit level's code is looked up in 16 bits
BYTE_KINDS = ("bytes", "fp8")
# The rows and the panels, how many panels lie from one to the next, and then Tile's fields from `x` on.
SIGNATURE = ir.FunctionType(ir.VoidType(), [I64] * 13)
Shapes = tuple[tuple[int, int], ...]  # rows and panels


@dataclass(frozen=True)
class Format:
    """Of a panel. Three kinds are quantized weights that keep their values, as code * scale + offset:
    "levels" have 4 bits, "bytes" are int8, and "fp8" are float8_e4m3fn.

    "pairs" are bfloat16 weights, two inputs to a word, which only AMX multiplies.
    """

    kind: str  # float32, float16, bfloat16, int16, int8, int4, levels, bytes, fp8 or pairs
    group: int = 1  # the levels that share a scale
    codes: tuple[int, ...] = ()  # with none, a level is its own code
    plain: bool = False  # its tile leaves out the processor's own dot products and look-ups
    paged: bool = False  # it lies in the KV cache, in float32, float16 or int16
    amx: bool = False

    @property
    def bits(self) -> int:
        """Of weights that are multiplied as integers, and 0 for the others."""
        return {"int16": 16, "int8": 8, "int4": 4}.get(self.kind, 0)

    @property
    def rounds(self) -> bool:
        """Its activations are rounded too, in groups."""
        return bool(self.bits) or self.amx

    @property
    def widens(self) -> bool:
        """Its weights become float32 in the tile. For many rows, that is done once beforehand."""
        return not (self.rounds or self.paged or self.kind == "float32")

    @property
    def shapes(self) -> Shapes:
        """That its tile takes. One of no rows only widens. Levels leave no registers for several panels."""
        if self.amx:
            return tuple(product(range(1, AMX_ROWS + 1), [1]))
        single = product(range(not self.widens, TILE_ROWS + 1), [1])
        streams = product([1], range(2, STREAMS + 1)) if self.kind != "levels" and not self.paged else ()
        return *single, *streams, *(() if self.widens or self.paged else product(WIDE_ROWS, [2]))

    @property
    def step_inputs(self) -> int:
        return GROUP if self.rounds and not self.paged else self.group

    @property
    def step_bytes(self) -> int:
        """Of a panel of floats or integers, for a step of depth. A group of integers ends with its scales."""
        if self.kind in BYTE_KINDS:
            return PANEL * (self.group + 8)
        return PANEL * (GROUP * self.bits // 8 + 4 if self.bits else 4 if self.kind == "float32" else 2)

    def depth(self, inputs: int) -> int:
        return -(-inputs // self.step_inputs)


def write_tile(function: Any, format: Format, shapes: Shapes) -> None:
    """Gives an LLVM function the body of a tile for those shapes."""
    function.attributes.alignstack = CACHE_LINE  # or spilled vectors would straddle cache lines
    function.attributes.add("nounwind")  # llvmlite leaves out the alignment of a function with no attribute
    builder = ir.IRBuilder(function.append_basic_block())
    rows, panels, *fields = function.args
    if format.amx:
        amx_tile(Tile(builder, False, format.step_bytes, 1, 1, *fields), rows, format.bits)
    for shape in () if format.amx else shapes:  # registers cannot be indexed, so each shape has its own loop
        tile = Tile(builder, format.plain, format.step_bytes, *shape, *fields)
        fits = map(builder.icmp_signed, ("==", "=="), (rows, panels), map(I64, shape))
        with builder.if_then(builder.and_(*fits)):
            totals = [cgutils.alloca_once_value(builder, FLOATS(None)) for _ in tile.cells]
            if format.paged and format.bits:
                paged_integer_sums(tile, totals)
            elif format.paged:
                paged_float_sums(tile, totals, format.kind)
            elif format.bits:
                integer_sums(tile, totals, format.bits)
            elif format.kind == "levels":
                level_sums(tile, totals, format.group, format.codes)
            elif format.kind in BYTE_KINDS:
                byte_sums(tile, totals, format.group, format.kind)
            else:
                float_sums(tile, totals, format.kind)
            tile.finish(totals)
    builder.ret_void()


@cache
def _compile(format: Format, shapes: Shapes) -> Any:
    name = "_".join(re.findall(r"\w+", f"tile {format} {shapes}"))
    library = cpu_target.target_context.codegen().create_library(name)
    function = ir.Function(library.create_ir_module(library.name), SIGNATURE, library.name)
    write_tile(function, format, shapes)
    library.add_ir_module(function.module)
    return library


def tile_address(format: Format, shapes: Shapes = ()) -> int:
    with global_compiler_lock:
        library = _compile(format, shapes or format.shapes)
        return int(library.get_pointer_to_function(library.name))


# Takes a tile's address, and then its arguments.
run_tile = define(
    types.void(*[types.int64] * 14),
    lambda builder, address, *arguments: builder.call(
        builder.inttoptr(address, SIGNATURE.as_pointer()), arguments
    ),
)
