"""Runs a model's forward pass once, writing down each operation instead of doing it."""

import weakref
from collections import defaultdict
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sagegen.kernels.cpu import tape
from sagegen.kernels.cpu.machine import GROUP, INPUT_GROUP_BYTES, PANEL
from sagegen.kernels.cpu.packing import PackedMatrix
from sagegen.kernels.cpu.replay import REPLAYED
from sagegen.kernels.cpu.tiles import Format
from sagegen.kernels.interface import Activation, Attention, Heads, Norm, Rotary

_BAND_BYTES = 300 << 10  # of `x`: well within a core's second cache
_BAND_ROWS = 64  # at least: every band reads all the weights, and wide tiles have no shape for very few rows


@dataclass(eq=False)
class Buffer:
    """Rows of a pass. Once the model drops this object, a later operation may reuse its memory."""

    memory: Tensor  # [most rows, at least width]
    width: int
    selected: bool


class Recorder:
    """Implements Ops. It must outlive its tape, since it holds the memory that the tape points to."""

    def __init__(
        self,
        cache: Tensor,
        heads: Heads,
        max_rows: int,
        tiles: Mapping[Format, Future[dict[str, int]]],
        cache_tile: Future[int],
    ) -> None:
        self._tiles, self._cache_tile = tiles, cache_tile
        self._cache, self._heads, self._max_rows = cache, heads, max_rows
        self._operations: list[dict[str, Any]] = []
        self._spare: dict[int, list[Tensor]] = defaultdict(list)
        self._held: list[Tensor] = []
        self.adapters = 0  # how many the tape's updates are stacked for, the base included
        self.embedding: tuple[Any, ...] = ()  # the rows to fill before a replay, and `embed`'s arguments

    def operations(self) -> np.ndarray[Any, Any]:
        names = tape.OPERATION.names or ()
        products = [op for op in self._operations if op["kind"] == tape.LINEAR]
        for op, following in pairwise(products):
            op["next_weight"] = following["weight"]
            op["next_bytes"] = following["size"] * -(-following["out_width"] // PANEL)
        return np.array([tuple(op.get(name, 0) for name in names) for op in self._operations], tape.OPERATION)

    def embed(self, table: Tensor, scale: float = 1.0, positions: Tensor | None = None) -> Buffer:
        if self._operations or self.embedding:  # its rows are filled before the tape runs
            raise NotImplementedError("the CPU tape takes one embedding, as its first operation")
        out = self._buffer(table.shape[1], selected=False)
        self.embedding = out.memory[:, : out.width], table, scale, positions
        return out

    def norm(self, x: Buffer, norm: Norm | None, add_to: Buffer | None = None) -> Buffer:
        if norm is None:
            return x
        out = add_to or (x if norm.replaces else self._buffer(x.width, x.selected))
        return self._record(
            tape.NORM, x, out, variant=norm.centered, weight=norm.weight, extra=norm.bias, scalar=norm.eps,
            flag=add_to is not None,
        )  # fmt: skip

    def linear(self, x: Buffer, matrix: PackedMatrix, add_to: Buffer | None = None) -> Buffer:
        source, bits = x, matrix.format.bits
        if matrix.order is not None:
            source = self._record(tape.REORDER, x, self._buffer(x.width, x.selected), weight=matrix.order)
        if rounds := matrix.format.rounds:
            words = -(-x.width // GROUP) * INPUT_GROUP_BYTES[bits] // 4
            source = self._record(
                tape.QUANTIZE, source, self._buffer(words, x.selected), variant=bits, weight=matrix.gains
            )
        out = add_to or self._buffer(matrix.outputs, x.selected)
        step = INPUT_GROUP_BYTES[bits] if rounds else 4 * matrix.format.step_inputs  # bytes of `source`
        for steps, panels in matrix.parts.items():
            self._record(
                tape.LINEAR, source, out, x=source.memory[:, steps.start * step // 4 :], x_width=len(steps),
                weight=panels, size=panels.shape[1], extra=None if steps.start else matrix.bias,
                flag=add_to is not None or steps.start > 0,
                band_rows=max(_BAND_BYTES // (len(steps) * step), _BAND_ROWS),
                **self._tiles[matrix.format].result(),
            )  # fmt: skip
        for update in matrix.updates:
            self.adapters, rank, width = update.up.shape
            part = Buffer(out.memory[:, update.column :], width, out.selected)
            self._record(tape.LOW_RANK, x, part, weight=update.down, extra=update.up, size=rank)
        return out

    def activate(self, x: Buffer, activation: Activation, gated: bool, wide: bool = False) -> Buffer:
        out = self._buffer(x.width // 2 if gated else x.width, x.selected)
        return self._record(tape.ACTIVATE, x, out, variant=getattr(tape, activation.upper()), flag=gated)

    def store(self, x: Buffer, layer: int, rotary: Rotary | None = None, clip: float = 0.0) -> None:
        if clip:
            self._record(tape.CLAMP, x, x, scalar=clip)
        if rotary:
            norm = {"extra": rotary.norm.weight, "scalar": rotary.norm.eps} if rotary.norm else {}
            self._record(tape.ROTATE, x, x, weight=rotary.angles, **norm)
        column = x.width - 2 * self._heads.keys * self._heads.size
        self._record(tape.STORE, x, x, new_keys=x.memory[:, column:], weight=self._cache[layer])

    def attend(self, x: Buffer, layer: int, attention: Attention) -> Buffer:
        if attention.heads != self._heads:
            raise NotImplementedError("the CPU tape takes the same heads in every layer")
        out = self._buffer(attention.heads.queries * attention.heads.size, selected=False)
        reach = 0 if attention.bias is None else attention.bias.shape[1] // 2
        # A token's own block is then read once, and not once to store and again to attend.
        last, own = self._operations[-1], (tape.STORE, x.memory.data_ptr(), self._cache[layer].data_ptr())
        if fuses := attention.kind != "cross" and (last["kind"], last["x"], last.get("weight")) == own:
            last["flag"] = True
        return self._record(
            tape.ATTEND, x, out, variant=getattr(tape, attention.kind.upper()), weight=self._cache[layer],
            extra=attention.bias, size=reach, slopes=attention.slopes, window=attention.window,
            scalar=attention.scale, softcap=attention.softcap, tile=self._cache_tile.result(), flag=fuses,
            new_keys=last.get("new_keys"),
        )  # fmt: skip

    def outputs(self, x: Buffer) -> Buffer:
        return self._record(tape.COPY, x, self._buffer(x.width, selected=True))

    def softcap(self, x: Buffer, limit: float) -> Buffer:
        return self._record(tape.SOFTCAP, x, x, scalar=limit)

    def _buffer(self, width: int, selected: bool) -> Buffer:
        # Whole groups, which kernels may overrun into, plus a cache line so that rows fall in different sets.
        stride = -(-width // GROUP) * GROUP + 16
        spare = self._spare[stride]
        buffer = Buffer(spare.pop() if spare else torch.empty(self._max_rows, stride), width, selected)
        weakref.finalize(buffer, spare.append, buffer.memory)
        return buffer

    def _record(self, kind: int, source: Buffer, out: Buffer, /, **fields: Any) -> Buffer:
        if kind not in REPLAYED:
            raise NotImplementedError(f"the CPU tape cannot replay operation {kind}")
        fields = {
            "kind": kind, "selected": out.selected,
            "x": source.memory, "x_stride": 4 * source.memory.stride(0), "x_width": source.width,
            "out": out.memory, "out_stride": 4 * out.memory.stride(0), "out_width": out.width,
            "cache_width": self._cache.element_size(), "integers": not self._cache.is_floating_point(),
            "head_bytes": self._cache.stride(2) * self._cache.element_size(),
            "query_heads": self._heads.queries, "key_heads": self._heads.keys, "head_size": self._heads.size,
        } | fields  # fmt: skip
        self._held += [value for value in fields.values() if isinstance(value, Tensor)]
        self._operations.append(
            {
                name: value.data_ptr() if isinstance(value, Tensor) else value or 0
                for name, value in fields.items()
            }
        )
        return out
