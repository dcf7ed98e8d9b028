"""The tile for Intel's AMX: up to AMX_ROWS rows by one panel, of int8, int4 or pairs of bfloat16.

AMX multiplies registers of up to 16 rows by 64 bytes, and wants its weights in words, as a panel has them.
Registers 0 to 3 are the sums, 4 and 5 the two halves of the rows, and 6 and 7 the two halves of the panel.
Integer sums are exact and are scaled as in `accumulate_integers`, so they give the same bits.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import product

from llvmlite import ir
from numba.core import cgutils

from sagegen.kernels.cpu.intrinsics import I8, I16, I64, Value, call, emit_prefetch
from sagegen.kernels.cpu.machine import AMX_ROWS, CACHE_LINE, GROUP, INPUT_GROUP_BYTES, PANEL
from sagegen.kernels.cpu.tiles.integers import accumulate_scaled, load_weight_scales, offset_correction
from sagegen.kernels.cpu.tiles.vectors import FLOATS, INTS, VECTOR_BYTES, Group, Tile

_X_REGISTER = 4  # the first of two
_WEIGHT_REGISTER = 6  # likewise
_HALVES = list(product(range(2), repeat=2))  # of the rows and of the panel, for each register of sums
_HALF_BYTES = 64  # a register's row: half a vector


def instruction(tile: Tile, name: str, *registers: int, at: Value = None, stride: Value = None) -> None:
    """Runs an AMX instruction on those registers, and on the memory `at` an address if it takes any."""
    arguments = [I8(register) for register in registers]
    if at is not None:
        arguments.append(tile.builder.inttoptr(at, I8.as_pointer()))
    if stride is not None:
        arguments.append(stride)
    call(tile.builder, f"llvm.x86.{name}", ir.VoidType(), *arguments)


def write_amx_tile(tile: Tile, num_rows: Value, bits: int) -> None:
    """Writes the tile's whole body, for any number of rows. `bits` is the weights', or 0 for bfloat16."""
    _AmxTile(tile, num_rows, bits).write()


class _AmxTile:
    """AMX's tile, while its code is being written.

    A step of depth is a group, multiplied in parts: as much as fills a register or, in int4, shares a scale.
    """

    def __init__(self, tile: Tile, num_rows: Value, bits: int) -> None:
        builder = tile.builder
        self._tile = tile
        self._num_rows = num_rows
        self._bits = bits
        self._num_parts = 1 if bits == 8 else 2
        self._words_per_part = 8 if bits == 4 else 16  # as AMX reads them, with int4 unpacked to bytes
        self._half_rows = builder.lshr(builder.add(num_rows, I64(1)), I64(1))
        # Where each half of the rows starts. The halves of an odd number share a row.
        self._first_rows = (I64(0), builder.sub(num_rows, self._half_rows))
        self._accumulators = self._allocate(AMX_ROWS)  # float32
        self._integer_sums = self._allocate(AMX_ROWS)
        self._unpacked_weights = self._allocate(self._words_per_part)

    def write(self) -> None:
        """Zeroes the accumulators, runs the loop over the depth, and stores the results."""
        tile = self._tile
        builder = tile.builder
        if self._bits:
            groups = tile.loop_over_groups(GROUP * self._bits // 32)
        else:
            groups = tile.loop_over_groups(GROUP // 2, scale_words=0)

        with cgutils.for_range(builder, self._num_rows) as row:
            builder.store(FLOATS(None), self._accumulator(row.index))
        with self._configured_registers():
            with groups as group:
                self._multiply_group(group)
            if not self._bits:  # bfloat16 needs no scaling, so its sums stay in the registers until now
                self._move_sums(self._accumulators)
        with cgutils.for_range(builder, self._num_rows) as row:
            row_tile = replace(tile, out=tile.at(tile.out, row.index, tile.out_stride))
            row_tile.store_results([self._accumulator(row.index)])

    def _allocate(self, num_vectors: int) -> Value:
        """Returns the address of that many vectors on the stack."""
        memory = cgutils.alloca_once(self._tile.builder, FLOATS, num_vectors)
        memory.align = CACHE_LINE
        return self._tile.builder.ptrtoint(memory, I64)

    def _accumulator(self, row: Value) -> Value:
        """Returns a pointer to a row's float32 accumulator."""
        address = self._tile.at(self._accumulators, row, VECTOR_BYTES)
        return self._tile.builder.inttoptr(address, FLOATS.as_pointer())

    @contextmanager
    def _configured_registers(self) -> Iterator[None]:
        """Sets each register's rows and bytes, which zeroes it, and releases the registers after its body."""
        tile = self._tile
        config = self._allocate(1)
        half_rows = tile.builder.trunc(self._half_rows, I8)
        tile.store(INTS([1] + [0] * (PANEL - 1)), config)  # the first palette
        sums_shape = (half_rows, _HALF_BYTES)
        x_shape = (half_rows, 4 * self._words_per_part)
        weights_shape = (I8(self._words_per_part), _HALF_BYTES)
        shapes = [sums_shape] * 4 + [x_shape] * 2 + [weights_shape] * 2
        for register, (num_rows, row_bytes) in enumerate(shapes):
            tile.store(I16(row_bytes), tile.at(config, 1, 16 + 2 * register))
            tile.store(num_rows, tile.at(config, 1, 48 + register))
        instruction(tile, "ldtilecfg", at=config)
        yield
        instruction(tile, "tilerelease")

    def _multiply_group(self, group: Group) -> None:
        """Prefetches a group's share of later weights, and adds the products of each of its parts."""
        tile = self._tile
        builder = tile.builder
        with cgutils.for_range_slice(builder, I64(0), tile.ahead_stride, I64(CACHE_LINE)) as (line, _):
            emit_prefetch(builder, builder.add(group.ahead, line), locality=2)
        x_group = tile.at(tile.x, group.index, INPUT_GROUP_BYTES[self._bits])
        for part in range(self._num_parts):
            weights = self._part_weights(group, part)
            self._multiply(tile.at(x_group, part, 4 * self._words_per_part), weights)
            if self._bits:
                self._accumulate_integer_sums(group, x_group, part)

    def _part_weights(self, group: Group, part: int) -> Value:
        """Returns the address of a part's weights. int4 is first unpacked to bytes, on the stack."""
        tile = self._tile
        if self._bits != 4:
            return tile.at(group.address, part, self._words_per_part * VECTOR_BYTES)
        for word in range(self._words_per_part):
            packed_word = (part * self._words_per_part + word) // 2
            levels = group.load_nibbles(I64(packed_word), word % 2)
            tile.store(levels, tile.at(self._unpacked_weights, word, VECTOR_BYTES))
        return self._unpacked_weights

    def _multiply(self, x: Value, weights: Value) -> None:
        """Loads a part's activations and weights, and adds their products to the four registers of sums."""
        tile = self._tile
        for half in range(2):
            x_half = tile.at(x, self._first_rows[half], tile.x_stride)
            instruction(tile, "tileloadd64", _X_REGISTER + half, at=x_half, stride=tile.x_stride)
            weight_half = tile.at(weights, half, _HALF_BYTES)
            instruction(
                tile, "tileloadd64", _WEIGHT_REGISTER + half, at=weight_half, stride=I64(VECTOR_BYTES)
            )
        dot_product = "tdpbsud" if self._bits else "tdpbf16ps"
        for register, (row_half, panel_half) in enumerate(_HALVES):
            instruction(tile, dot_product, register, _X_REGISTER + row_half, _WEIGHT_REGISTER + panel_half)

    def _move_sums(self, target: Value) -> None:
        """Stores the registers of sums at `target`, as a vector for each row, and zeroes them."""
        tile = self._tile
        for register, (row_half, panel_half) in enumerate(_HALVES):
            first_row = tile.at(target, self._first_rows[row_half], VECTOR_BYTES)
            address = tile.at(first_row, panel_half, _HALF_BYTES)
            instruction(tile, "tilestored64", register, at=address, stride=I64(VECTOR_BYTES))
            instruction(tile, "tilezero", register)

    def _accumulate_integer_sums(self, group: Group, x_group: Value, part: int) -> None:
        """Takes a part's integer sums from the registers, and adds them, scaled, to the accumulators."""
        tile = self._tile
        self._move_sums(self._integer_sums)
        scales = load_weight_scales(group, I64(part), self._bits)
        with cgutils.for_range(tile.builder, self._num_rows) as row:
            x_row = tile.at(x_group, row.index, tile.x_stride)
            sums = tile.load(INTS, tile.at(self._integer_sums, row.index, VECTOR_BYTES))
            sums = tile.builder.add(sums, offset_correction(tile, x_row, I64(part), self._bits))
            accumulate_scaled(tile, self._accumulator(row.index), sums, scales, x_row, self._bits)
