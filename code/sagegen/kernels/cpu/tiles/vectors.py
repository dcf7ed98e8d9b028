"""A tile's arguments, and the vector instructions that every format uses."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from sagegen.kernels.cpu.intrinsics import I32, I64, call, emit_prefetch
from sagegen.kernels.cpu.machine import CACHE_LINE, PANEL, REGISTER_BYTES, TILE_ROWS

Value = Any  # an LLVM value
I8, I16, F32 = ir.IntType(8), ir.IntType(16), ir.FloatType()
FLOATS, INTS = ir.VectorType(F32, PANEL), ir.VectorType(I32, PANEL)
SHORTS, BYTES = ir.VectorType(I16, 2 * PANEL), ir.VectorType(I8, 4 * PANEL)
HERE = I64(0)  # the offset of a tile's first panel


@dataclass
class Tile:
    builder: Any
    plain: bool  # leaves out the processor's own instructions
    step_bytes: int  # of a panel
    rows: int
    panels: int
    spacing: Value  # in panels, from one to the next
    x: Value
    x_stride: Value
    panel: Value
    depth: Value
    out: Value
    out_stride: Value
    add: Value  # add to `out` instead of replacing it
    bias: Value  # 0 for none
    ahead: Value  # memory to prefetch while computing, `ahead_stride` further at each step of depth
    ahead_stride: Value

    def at(self, base: Value, index: Value | int, stride: Value | int) -> Value:
        index, stride = (I64(term) if isinstance(term, int) else term for term in (index, stride))
        return self.builder.add(base, self.builder.mul(index, stride))

    @property
    def cells(self) -> list[tuple[int, int]]:
        """The row and the panel of each vector of sums."""
        return list(product(range(self.rows), range(self.panels)))

    def row(self, number: int) -> Value:
        return self.at(self.x, number, self.x_stride)

    def weights(self, read: Callable[[Value], Value]) -> list[Value]:
        """What `read` gives for each panel. It is told how far that lies from the first."""
        apart = self.at(I64(0), self.builder.mul(self.spacing, self.depth), self.step_bytes)
        return [read(self.at(I64(0), number, apart) if number else HERE) for number in range(self.panels)]

    def load(self, kind: Any, address: Value) -> Value:
        return self.builder.load(self.builder.inttoptr(address, kind.as_pointer()), align=1)

    def pick(self, first: Value, second: Value, lanes: Any) -> Value:
        return self.builder.shuffle_vector(first, second, ir.VectorType(I32, len(lanes))(list(lanes)))

    def spread(self, scalar: Value, lanes: int = PANEL) -> Value:
        vector = self.builder.insert_element(ir.VectorType(scalar.type, lanes)(None), scalar, I32(0))
        return self.pick(vector, vector, [0] * lanes)

    def multiply_add(self, left: Value, right: Value, addend: Value) -> Value:
        return call(self.builder, f"llvm.fmuladd.v{PANEL}f32", FLOATS, left, right, addend)

    def accumulate(self, total: Value, left: Value, right: Value) -> None:
        self.builder.store(self.multiply_add(left, right, self.builder.load(total)), total)

    def prefetch(self, address: Value, size: int, offset: Value) -> None:
        """For the panel at that offset. Only a lone row follows a stream in each of its panels."""
        # A few rows soon read what they fetch, so it goes to the first cache; for more, to the second.
        locality = 3 if self.rows * self.panels <= TILE_ROWS // 2 else 2
        address = self.builder.add(address, offset)
        for line in range(max(1, size // CACHE_LINE) if self.rows == 1 or offset is HERE else 0):
            emit_prefetch(self.builder, self.at(address, line, CACHE_LINE), locality)

    def barrier(self) -> None:
        """No load moves across this."""
        self.builder.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], True)

    @contextmanager
    def loop(self, count: int) -> Iterator[Value]:
        """Left to itself, LLVM would unroll it all, mix the turns, and run out of registers."""
        with cgutils.for_range(self.builder, I64(count)) as loop:
            yield loop.index
            self.barrier()
            last = self.builder.block
        module = self.builder.module
        options = module.add_metadata([ir.MetaDataString(module, "llvm.loop.unroll.count"), I32(1)])
        name = module.add_metadata([ir.MetaDataString(module, last.name), options])
        name.operands = (name, options)  # a loop's metadata starts with itself
        last.terminator.set_metadata("llvm.loop", name)

    @contextmanager
    def groups(self, words: int, factors: int = 1) -> Iterator["Group"]:
        """Each has that many `words` of levels, and then its `factors`."""
        stride = self.builder.sdiv(self.ahead_stride, I64(words + factors))
        with cgutils.for_range(self.builder, self.depth) as loop:
            panel, ahead = (
                self.at(self.panel, loop.index, 4 * PANEL * (words + factors)),
                self.at(self.ahead, loop.index, self.ahead_stride),
            )
            yield Group(self, loop.index, panel, ahead, stride)

    def shifted(self, words: Value, times: Value | int, bits: int) -> Value:
        return self.builder.lshr(words, self.spread(self.builder.trunc(self.at(I64(0), times, bits), I32)))

    def halves(self, words: Value) -> list[Value]:
        """The low and the high 16 bits of every word, each moved to the top."""
        return [
            self.builder.shl(words, INTS([16] * PANEL)),
            self.builder.and_(words, INTS([-(1 << 16)] * PANEL)),
        ]

    def by_register(self, name: str, lane: Any, *vectors: Value) -> Value:
        """One of the processor's own instructions, on each register's part of `vectors`.

        `lane` is the type of its result's elements.
        """
        count, results = 4 * PANEL // REGISTER_BYTES, []
        result = ir.VectorType(lane, 8 * REGISTER_BYTES // lane.width)
        for n in range(count):
            sizes = (vector.type.count // count for vector in vectors)
            parts = [
                self.pick(v, v, range(n * size, (n + 1) * size))
                for v, size in zip(vectors, sizes, strict=True)
            ]
            results.append(call(self.builder, f"llvm.{name}", result, *parts))
        while len(results) > 1:
            pairs = zip(results[::2], results[1::2], strict=True)
            results = [self.pick(low, high, range(2 * low.type.count)) for low, high in pairs]
        return results[0]

    def store(self, value: Value, address: Value) -> None:
        self.builder.store(value, self.builder.inttoptr(address, value.type.as_pointer()), align=1)

    def finish(self, totals: list[Value]) -> None:
        builder = self.builder

        def places(base: Value, stride: Value | int) -> list[Value]:
            return [self.at(self.at(base, row, stride), self.spacing, 4 * PANEL * n) for row, n in self.cells]

        outs = places(self.out, self.out_stride)
        for wanted, addresses in ((self.add, outs), (self.bias, places(self.bias, 0))):
            with builder.if_then(builder.icmp_signed("!=", wanted, I64(0))):
                for total, address in zip(totals, addresses, strict=True):
                    builder.store(builder.fadd(builder.load(total), self.load(FLOATS, address)), total)
        for total, address in zip(totals, outs, strict=True):
            self.store(builder.load(total), address)


@dataclass
class Group:
    """Quantized weights that are scaled together. A word is 32 bits for each of the panel's outputs."""

    tile: Tile
    index: Value
    panel: Value
    ahead: Value
    ahead_stride: Value

    def word(self, number: Value | int, offset: Value = HERE) -> Value:
        tile = self.tile
        tile.prefetch(tile.at(self.ahead, number, self.ahead_stride), 4 * PANEL, offset)
        return tile.load(INTS, tile.at(tile.builder.add(self.panel, offset), number, 4 * PANEL))

    def levels(self, word: Value, half: Value | int, offset: Value = HERE) -> Value:
        """Four inputs' 4-bit levels, a byte each."""
        shifted = self.tile.shifted(self.word(word, offset), half, 4)
        return self.tile.builder.and_(shifted, INTS([0x0F0F0F0F] * PANEL))
