"""A tile's arguments, and the vector instructions that every format uses."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from sagegen.kernels.cpu.intrinsics import F32, I8, I16, I32, I64, Value, call, emit_prefetch, splat
from sagegen.kernels.cpu.machine import CACHE_LINE, PANEL, REGISTER_BYTES, TILE_ROWS

# These vectors are all of one size: a word of 32 bits for each of a panel's outputs.
FLOATS = ir.VectorType(F32, PANEL)
INTS = ir.VectorType(I32, PANEL)
SHORTS = ir.VectorType(I16, 2 * PANEL)
BYTES = ir.VectorType(I8, 4 * PANEL)
VECTOR_BYTES = 4 * PANEL
FIRST_PANEL = I64(0)  # the offset of a tile's first panel


@dataclass
class Tile:
    """One shape of a tile, while its code is being written."""

    builder: Any  # llvmlite's
    plain: bool  # it leaves out the processor's own instructions
    step_bytes: int  # what one step of depth takes in a panel
    num_rows: int
    num_panels: int

    # The rest are the compiled function's arguments, in their order.
    spacing: Value  # from one of its panels to the next, in panels
    x: Value  # the first row of activations
    x_stride: Value
    panel: Value  # the first panel
    depth: Value  # in steps
    out: Value  # the first row of results
    out_stride: Value
    adds_to_out: Value  # unless 0, results are added to `out` and do not replace it
    bias: Value  # 0 for none
    ahead: Value  # memory to prefetch while computing
    ahead_stride: Value  # how far `ahead` moves at each step of depth

    def at(self, base: Value, index: Value | int, stride: Value | int) -> Value:
        """Returns base + index * stride."""
        if isinstance(index, int):
            index = I64(index)
        if isinstance(stride, int):
            stride = I64(stride)
        return self.builder.add(base, self.builder.mul(index, stride))

    @property
    def cells(self) -> list[tuple[int, int]]:
        """Returns the row and the panel of each accumulator, in the accumulators' order."""
        return list(product(range(self.num_rows), range(self.num_panels)))

    def row_address(self, row: int) -> Value:
        """Returns the address of a row of activations."""
        return self.at(self.x, row, self.x_stride)

    def panel_offsets(self) -> Iterator[Value]:
        """Yields how many bytes each of the tile's panels lies after its first."""
        stride = self.at(I64(0), self.builder.mul(self.spacing, self.depth), self.step_bytes)
        yield FIRST_PANEL
        for panel in range(1, self.num_panels):
            yield self.at(I64(0), panel, stride)

    def load(self, value_type: Any, address: Value) -> Value:
        """Loads a value of that type from an address that need not be aligned."""
        return self.builder.load(self.builder.inttoptr(address, value_type.as_pointer()), align=1)

    def store(self, value: Value, address: Value) -> None:
        """Stores a value at an address that need not be aligned."""
        self.builder.store(value, self.builder.inttoptr(address, value.type.as_pointer()), align=1)

    def shuffle(self, first: Value, second: Value, lanes: Sequence[int]) -> Value:
        """Returns a vector of those lanes, which are numbered through `first` and then `second`."""
        return self.builder.shuffle_vector(first, second, ir.VectorType(I32, len(lanes))(list(lanes)))

    def broadcast(self, scalar: Value) -> Value:
        """Returns a vector with the scalar in each of PANEL lanes."""
        vector = self.builder.insert_element(ir.VectorType(scalar.type, PANEL)(None), scalar, I32(0))
        return self.shuffle(vector, vector, [0] * PANEL)

    def multiply_add(self, left: Value, right: Value, addend: Value) -> Value:
        """Returns left * right + addend, fused where the processor can."""
        return call(self.builder, f"llvm.fmuladd.v{PANEL}f32", FLOATS, left, right, addend)

    def accumulate(self, accumulator: Value, left: Value, right: Value) -> None:
        """Adds left * right to an accumulator. That is a variable, which LLVM keeps in registers."""
        self.builder.store(self.multiply_add(left, right, self.builder.load(accumulator)), accumulator)

    def prefetch(self, address: Value, num_bytes: int, panel_offset: Value) -> None:
        """Prefetches the bytes at address + panel_offset.

        Only a lone row follows a stream in each of its panels. Several rows prefetch for the first alone.
        """
        address = self.builder.add(address, panel_offset)
        if self.num_rows != 1 and panel_offset is not FIRST_PANEL:
            return
        # A few rows soon read what they fetch, so it goes to the first cache; for more, to the second.
        locality = 3 if self.num_rows * self.num_panels <= TILE_ROWS // 2 else 2
        for line in range(max(1, num_bytes // CACHE_LINE)):
            emit_prefetch(self.builder, self.at(address, line, CACHE_LINE), locality)

    def barrier(self) -> None:
        """Keeps LLVM from moving any load across this point."""
        self.builder.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], True)

    @contextmanager
    def if_nonzero(self, value: Value) -> Iterator[None]:
        """Runs its body only if the int64 is not 0."""
        with self.builder.if_then(self.builder.icmp_signed("!=", value, I64(0))):
            yield

    @contextmanager
    def loop(self, count: int) -> Iterator[Value]:
        """Runs its body `count` times in a loop that stays rolled, and gives it the index.

        Left to itself, LLVM would unroll it all, mix the iterations, and run out of registers.
        """
        with cgutils.for_range(self.builder, I64(count)) as loop:
            yield loop.index
            self.barrier()
            last_block = self.builder.block
        module = self.builder.module
        no_unrolling = module.add_metadata([ir.MetaDataString(module, "llvm.loop.unroll.count"), I32(1)])
        loop_id = module.add_metadata([ir.MetaDataString(module, last_block.name), no_unrolling])
        loop_id.operands = (loop_id, no_unrolling)  # a loop's metadata starts with itself
        last_block.terminator.set_metadata("llvm.loop", loop_id)

    @contextmanager
    def loop_over_groups(self, level_words: int, scale_words: int = 1) -> Iterator["Group"]:
        """Runs its body for each group of the depth. A group has words of levels, then of scales."""
        num_words = level_words + scale_words
        word_ahead_stride = self.builder.sdiv(self.ahead_stride, I64(num_words))
        with cgutils.for_range(self.builder, self.depth) as loop:
            address = self.at(self.panel, loop.index, VECTOR_BYTES * num_words)
            ahead = self.at(self.ahead, loop.index, self.ahead_stride)
            yield Group(self, loop.index, address, ahead, word_ahead_stride)

    def shift_right(self, words: Value, num_fields: Value | int, field_bits: int) -> Value:
        """Shifts every word right by num_fields * field_bits."""
        distance = self.builder.trunc(self.at(I64(0), num_fields, field_bits), I32)
        return self.builder.lshr(words, self.broadcast(distance))

    def split_words(self, words: Value) -> tuple[Value, Value]:
        """Returns the low and the high 16 bits of every word, each at the top of a word of its own."""
        low = self.builder.shl(words, splat(INTS, 16))
        high = self.builder.and_(words, splat(INTS, -(1 << 16)))
        return low, high

    def call_per_register(self, instruction: str, lane_type: Any, *vectors: Value) -> Value:
        """Applies one of the processor's own instructions to vectors that span several registers.

        It runs on each register's part, and the results are joined. `lane_type` is that of the result.
        """
        num_registers = VECTOR_BYTES // REGISTER_BYTES
        result_type = ir.VectorType(lane_type, 8 * REGISTER_BYTES // lane_type.width)
        results = []
        for register in range(num_registers):
            operands = []
            for vector in vectors:
                num_lanes = vector.type.count // num_registers
                lanes = range(register * num_lanes, (register + 1) * num_lanes)
                operands.append(self.shuffle(vector, vector, lanes))
            results.append(call(self.builder, f"llvm.{instruction}", result_type, *operands))
        while len(results) > 1:
            pairs = zip(results[::2], results[1::2], strict=True)
            results = [self.shuffle(low, high, range(2 * low.type.count)) for low, high in pairs]
        return results[0]

    def store_results(self, accumulators: list[Value]) -> None:
        """Stores the accumulators in `out`, plus what is there and the bias if the call asks for those."""
        outputs = self._cell_addresses(self.out, self.out_stride)
        biases = self._cell_addresses(self.bias, 0)
        with self.if_nonzero(self.adds_to_out):
            self._add_from_memory(accumulators, outputs)
        with self.if_nonzero(self.bias):
            self._add_from_memory(accumulators, biases)
        for accumulator, address in zip(accumulators, outputs, strict=True):
            self.store(self.builder.load(accumulator), address)

    def _cell_addresses(self, base: Value, row_stride: Value | int) -> list[Value]:
        """Returns where each accumulator's outputs lie in a float32 matrix that starts at `base`."""
        return [
            self.at(self.at(base, row, row_stride), self.spacing, VECTOR_BYTES * panel)
            for row, panel in self.cells
        ]

    def _add_from_memory(self, accumulators: list[Value], addresses: list[Value]) -> None:
        """Adds to each accumulator the vector at its address."""
        for accumulator, address in zip(accumulators, addresses, strict=True):
            total = self.builder.fadd(self.builder.load(accumulator), self.load(FLOATS, address))
            self.builder.store(total, accumulator)


@dataclass
class Group:
    """A panel's quantized weights for the inputs that share a scale. It is read in vectors of words."""

    tile: Tile
    index: Value  # its step of depth
    address: Value  # in the tile's first panel
    ahead: Value  # memory to prefetch
    ahead_stride: Value  # how far `ahead` moves at each word

    def load_word(self, word: Value | int, panel_offset: Value = FIRST_PANEL) -> Value:
        """Loads that word of every output, and prefetches as many bytes."""
        tile = self.tile
        tile.prefetch(tile.at(self.ahead, word, self.ahead_stride), VECTOR_BYTES, panel_offset)
        start = tile.builder.add(self.address, panel_offset)
        return tile.load(INTS, tile.at(start, word, VECTOR_BYTES))

    def load_nibbles(self, word: Value, nibble: Value | int, panel_offset: Value = FIRST_PANEL) -> Value:
        """Loads four inputs' 4-bit levels, a byte each: a word's low nibbles (0) or its high ones (1)."""
        shifted = self.tile.shift_right(self.load_word(word, panel_offset), nibble, 4)
        return self.tile.builder.and_(shifted, splat(INTS, 0x0F0F0F0F))
