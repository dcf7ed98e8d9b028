"""A tile's arguments, and the vector instructions that every format uses."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import repeat
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from sagegen.kernels.cpu.intrinsics import I32, I64, call, emit_prefetch
from sagegen.kernels.cpu.machine import CACHE_LINE, PANEL, REGISTER_BYTES, STREAMS, TILE_ROWS, UNROLLED

Value = Any  # an LLVM value
I8, I16, F32 = ir.IntType(8), ir.IntType(16), ir.FloatType()
FLOATS, INTS = ir.VectorType(F32, PANEL), ir.VectorType(I32, PANEL)
SHORTS, BYTES = ir.VectorType(I16, 2 * PANEL), ir.VectorType(I8, 4 * PANEL)
_HERE = I64(0)  # the offset of a tile's first panel


def is_full(rows: int) -> bool:
    """A large batch's tiles are. Only those are unrolled, since that takes longer to compile."""
    return rows >= TILE_ROWS - 1


@dataclass
class Tile:
    builder: Any
    plain: bool  # leaves out the processor's own instructions
    streams: bool  # each row has the same `x` and its own panel, and `x_stride` lies between the panels
    shared: bool  # many tiles use this panel, so each prefetches only a line in UNROLLED steps
    x: Value
    x_stride: Value
    panel: Value
    depth: Value
    out: Value
    out_stride: Value
    add: Value  # add to `out` instead of replacing it
    ahead: Value  # memory to prefetch while computing, `ahead_stride` further at each step of depth
    ahead_stride: Value

    def at(self, base: Value, index: Value | int, stride: Value | int) -> Value:
        index, stride = (I64(term) if isinstance(term, int) else term for term in (index, stride))
        return self.builder.add(base, self.builder.mul(index, stride))

    def row(self, number: int) -> Value:
        return self.x if self.streams else self.at(self.x, number, self.x_stride)

    def weights(self, read: Callable[[Value], Value]) -> Iterator[Value]:
        """What `read` gives for each row in turn. It is told how far that row's panel lies from the first."""
        if not self.streams:
            return repeat(read(_HERE))
        return (read(self.at(I64(0), number, self.x_stride)) for number in range(STREAMS))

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

    def prefetch(self, address: Value, size: int, rows: int) -> None:
        # A few rows soon read what they fetch, so it goes to the first cache; for more, to the second.
        locality = 3 if rows <= TILE_ROWS // 2 else 2
        for line in range(0 if self.shared else max(1, size // CACHE_LINE)):
            emit_prefetch(self.builder, self.at(address, line, CACHE_LINE), locality)

    def prefetch_share(self, address: Value) -> None:
        if self.shared:
            emit_prefetch(self.builder, address, 2)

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
    def groups(self, words: int, rows: int, factors: int = 1) -> Iterator["Group"]:
        """Each has that many `words` of levels, and then its `factors`."""
        stride = self.builder.sdiv(self.ahead_stride, I64(words + factors))
        with cgutils.for_range(self.builder, self.depth) as loop:
            panel, ahead = (
                self.at(self.panel, loop.index, 4 * PANEL * (words + factors)),
                self.at(self.ahead, loop.index, self.ahead_stride),
            )
            yield Group(self, loop.index, panel, ahead, stride, rows)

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

    def finish(self, totals: list[Value]) -> None:
        for row, total in enumerate(totals):
            address = self.at(self.out, row, self.out_stride)
            with self.builder.if_then(self.builder.icmp_signed("!=", self.add, I64(0))):
                self.builder.store(
                    self.builder.fadd(self.builder.load(total), self.load(FLOATS, address)), total
                )
            pointer = self.builder.inttoptr(address, FLOATS.as_pointer())
            self.builder.store(self.builder.load(total), pointer, align=1)


@dataclass
class Group:
    """Quantized weights that are scaled together. A word is 32 bits for each of the panel's outputs."""

    tile: Tile
    index: Value
    panel: Value
    ahead: Value
    ahead_stride: Value
    rows: int

    def steps(self, first: Value, count: int) -> Iterator[Value]:
        """The numbers of that many words."""
        tile, together = self.tile, UNROLLED if self.tile.shared else 1
        with tile.loop(count // together) as turn:
            word = tile.at(first, turn, together)
            tile.prefetch_share(tile.at(self.ahead, word, self.ahead_stride))
            for step in range(together):
                yield tile.at(word, step, 1)
                tile.barrier()

    def word(self, number: Value | int, offset: Value = _HERE) -> Value:
        tile = self.tile
        ahead, panel = tile.builder.add(self.ahead, offset), tile.builder.add(self.panel, offset)
        tile.prefetch(tile.at(ahead, number, self.ahead_stride), 4 * PANEL, self.rows)
        return tile.load(INTS, tile.at(panel, number, 4 * PANEL))

    def levels(self, word: Value, half: Value | int, offset: Value = _HERE) -> Value:
        """Four inputs' 4-bit levels, a byte each."""
        shifted = self.tile.shifted(self.word(word, offset), half, 4)
        return self.tile.builder.and_(shifted, INTS([0x0F0F0F0F] * PANEL))
