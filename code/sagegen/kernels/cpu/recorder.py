"""Runs a model's forward pass once, writing down each operation instead of doing it."""

import weakref
from collections import defaultdict
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import asdict, dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sagegen.kernels.cpu import tape
from sagegen.kernels.cpu.machine import GROUP, INPUT_GROUP_BYTES, PANEL
from sagegen.kernels.cpu.packing import PackedMatrix
from sagegen.kernels.cpu.replay import REPLAYED
from sagegen.kernels.cpu.tiles.choice import LinearTiles
from sagegen.kernels.cpu.tiles.formats import Format
from sagegen.kernels.interface import Activation, Attention, Heads, LowRank, Norm, Rotary

_BAND_BYTES = 300 << 10  # of `x`: well within a core's second cache
_MIN_BAND_ROWS = 64  # every band reads all the weights, and wide tiles have no shape for very few rows
_ACTIVATIONS = {"relu": tape.RELU, "silu": tape.SILU, "gelu": tape.GELU, "gelu_tanh": tape.GELU_TANH}
_ATTENTION_KINDS = {"causal": tape.CAUSAL, "full": tape.FULL, "cross": tape.CROSS}


@dataclass(eq=False)
class Buffer:
    """Rows of a pass. Once the model drops this object, a later operation may reuse its memory."""

    memory: Tensor  # float32 [most rows, at least width]
    width: int
    holds_output_rows: bool  # only the rows that need logits, and not all of the step's


class Embedding(NamedTuple):
    """The rows that torch must fill before each replay, and the arguments of `embed` that say how."""

    rows: Tensor
    table: Tensor
    scale: float
    positions: Tensor | None


class Recorder:
    """Implements Ops by writing a tape. It must outlive that tape, since it holds the memory it points to."""

    def __init__(
        self,
        cache: Tensor,
        heads: Heads,
        max_rows: int,
        tiles: Mapping[Format, Future[LinearTiles]],
        paged_tile: Future[int],
    ) -> None:
        self.cache = cache  # [layers, blocks, key heads, numbers]
        self.max_rows = max_rows
        self.embedding: Embedding | None = None
        self.num_adapters = 0  # how many the tape's updates are stacked for, the base included
        self._heads = heads
        self._tiles = tiles
        self._paged_tile = paged_tile
        self._operations: list[dict[str, Any]] = []  # the fields of each
        self._free_memory: dict[int, list[Tensor]] = defaultdict(list)  # of dropped buffers, by their stride
        self._held_tensors: list[Tensor] = []

    def finish_tape(self) -> NDArray[Any]:
        """Returns the tape as an array of OPERATION, with each LINEAR told of the next one's weights."""
        linears = [fields for fields in self._operations if fields["kind"] == tape.LINEAR]
        for current, following in pairwise(linears):
            num_panels = -(-following["out_width"] // PANEL)
            current["next_panels"] = following["panels"]
            current["next_panels_bytes"] = following["panel_bytes"] * num_panels
        operations = np.zeros(len(self._operations), tape.OPERATION)
        for operation, fields in zip(operations, self._operations, strict=True):
            for name, value in fields.items():
                operation[name] = value
        return operations

    def embed(self, table: Tensor, scale: float = 1.0, positions: Tensor | None = None) -> Buffer:
        """Notes the embedding, which is no operation: its rows are filled before the tape runs."""
        if self._operations or self.embedding is not None:
            raise NotImplementedError("the CPU tape takes one embedding, as its first operation")
        out = self._new_buffer(table.shape[1], holds_output_rows=False)
        self.embedding = Embedding(out.memory[:, : out.width], table, scale, positions)
        return out

    def norm(self, x: Buffer, norm: Norm | None, add_to: Buffer | None = None) -> Buffer:
        """Records a NORM, if there is one, and returns the buffer of its result."""
        if norm is None:
            return x
        if add_to is not None:
            out = add_to
        elif norm.replaces:
            out = x
        else:
            out = self._new_buffer(x.width, x.holds_output_rows)
        return self._record(
            tape.NORM,
            x,
            out,
            adds_to_out=add_to is not None,
            norm_weight=norm.weight,
            norm_bias=norm.bias,
            norm_eps=norm.eps,
            norm_centered=norm.centered,
        )

    def linear(self, x: Buffer, matrix: PackedMatrix, add_to: Buffer | None = None) -> Buffer:
        """Records a LINEAR for each part of the matrix's depth, and then its adapters' updates."""
        tile_input = self._prepare_input(x, matrix)
        out = add_to or self._new_buffer(matrix.outputs, x.holds_output_rows)
        tiles = self._tiles[matrix.format].result()
        if matrix.format.rounds_activations:
            x_step_bytes = INPUT_GROUP_BYTES[matrix.format.integer_bits]
        else:
            x_step_bytes = 4 * matrix.format.step_inputs

        for steps, panels in matrix.parts.items():
            is_first_part = steps.start == 0
            bias = matrix.bias if is_first_part else None
            part_bytes = len(steps) * x_step_bytes
            self._record(
                tape.LINEAR,
                _columns(tile_input, steps.start * x_step_bytes // 4, part_bytes // 4),
                out,
                adds_to_out=add_to is not None or not is_first_part,
                panels=panels,
                panel_bytes=panels.shape[1],
                depth=len(steps),
                bias=bias,
                band_rows=max(_BAND_BYTES // part_bytes, _MIN_BAND_ROWS),
                **asdict(tiles),
            )
        for update in matrix.updates:
            self._record_update(x, out, update)
        return out

    def activate(self, x: Buffer, activation: Activation, gated: bool, wide: bool = False) -> Buffer:
        """Records an ACTIVATE. `wide` changes nothing, since every buffer is float32."""
        width = x.width // 2 if gated else x.width
        out = self._new_buffer(width, x.holds_output_rows)
        return self._record(tape.ACTIVATE, x, out, activation=_ACTIVATIONS[activation], gated=gated)

    def store(self, x: Buffer, layer: int, rotary: Rotary | None = None, clip: float = 0.0) -> None:
        """Records a STORE, after a CLAMP and a ROTATE where those are asked for."""
        if clip:
            self._record(tape.CLAMP, x, x, limit=clip)
        if rotary is not None:
            fields: dict[str, Any] = self._head_fields()
            if rotary.norm is not None:
                fields["norm_weight"] = rotary.norm.weight
                fields["norm_eps"] = rotary.norm.eps
            self._record(tape.ROTATE, x, x, angles=rotary.angles, **fields)
        first_key = x.width - 2 * self._heads.keys * self._heads.size
        self._record(tape.STORE, x, x, new_keys=x.memory[:, first_key:], **self._cache_fields(layer))

    def attend(self, x: Buffer, layer: int, attention: Attention) -> Buffer:
        """Records an ATTEND. In a decode step, it also does the work of a STORE that comes just before it."""
        if attention.heads != self._heads:
            raise NotImplementedError("the CPU tape takes the same heads in every layer")
        out = self._new_buffer(attention.heads.queries * attention.heads.size, holds_output_rows=False)
        fields = self._cache_fields(layer)
        if attention.bias is not None:
            fields["position_bias"] = attention.bias
            fields["position_bias_reach"] = attention.bias.shape[1] // 2
        if attention.kind != "cross" and self._has_just_stored(x, layer):
            # A token's own block is then read once, and not once to store and again to attend.
            store = self._operations[-1]
            store["can_fuse"] = True
            fields["can_fuse"] = True
            fields["new_keys"] = store["new_keys"]
        return self._record(
            tape.ATTEND,
            x,
            out,
            attention_kind=_ATTENTION_KINDS[attention.kind],
            paged_tile=self._paged_tile.result(),
            score_scale=attention.scale,
            score_softcap=attention.softcap,
            window=attention.window,
            alibi_slopes=attention.slopes,
            **fields,
        )

    def outputs(self, x: Buffer) -> Buffer:
        """Records the COPY that gathers the rows that need logits."""
        return self._record(tape.COPY, x, self._new_buffer(x.width, holds_output_rows=True))

    def softcap(self, x: Buffer, limit: float) -> Buffer:
        """Records a SOFTCAP, which works in place."""
        return self._record(tape.SOFTCAP, x, x, limit=limit)

    def _prepare_input(self, x: Buffer, matrix: PackedMatrix) -> Buffer:
        """Records any reordering and rounding that the matrix's tiles need. Returns what they then read."""
        if matrix.order is not None:
            reordered = self._new_buffer(x.width, x.holds_output_rows)
            x = self._record(tape.REORDER, x, reordered, order=matrix.order)
        if matrix.format.rounds_activations:
            bits = matrix.format.integer_bits
            num_groups = -(-x.width // GROUP)
            rounded = self._new_buffer(num_groups * INPUT_GROUP_BYTES[bits] // 4, x.holds_output_rows)
            x = self._record(tape.QUANTIZE, x, rounded, weight_bits=bits, gains=matrix.gains)
        return x

    def _record_update(self, x: Buffer, out: Buffer, update: LowRank) -> None:
        """Records a LOW_RANK, which adds the adapters' update to one projection's columns of `out`."""
        self.num_adapters, rank, width = update.up.shape
        projection = _columns(out, update.column, width)
        self._record(tape.LOW_RANK, x, projection, lora_down=update.down, lora_up=update.up, lora_rank=rank)

    def _has_just_stored(self, x: Buffer, layer: int) -> bool:
        """Returns True if the last operation is the STORE of these rows in this layer's cache."""
        last = self._operations[-1]
        if last["kind"] != tape.STORE:
            return False
        return bool(last["x"] == x.memory.data_ptr() and last["cache"] == self.cache[layer].data_ptr())

    def _head_fields(self) -> dict[str, Any]:
        """Returns the tape's fields that say how a row splits into heads."""
        heads = self._heads
        return {"query_heads": heads.queries, "key_heads": heads.keys, "head_size": heads.size}

    def _cache_fields(self, layer: int) -> dict[str, Any]:
        """Returns the tape's fields that describe a layer's KV cache, and its heads."""
        number_bytes = self.cache.element_size()
        return {
            "cache": self.cache[layer],
            "cache_head_bytes": self.cache.stride(2) * number_bytes,
            "cache_number_bytes": number_bytes,
            "cache_is_int16": not self.cache.is_floating_point(),
            **self._head_fields(),
        }

    def _new_buffer(self, width: int, holds_output_rows: bool) -> Buffer:
        """Returns a buffer of that width, in the memory of a dropped one if there is any."""
        # Whole groups, which kernels may overrun into, plus a cache line so that rows fall in different sets.
        stride = -(-width // GROUP) * GROUP + 16
        free = self._free_memory[stride]
        memory = free.pop() if free else torch.empty(self.max_rows, stride)
        buffer = Buffer(memory, width, holds_output_rows)
        weakref.finalize(buffer, free.append, memory)
        return buffer

    def _record(self, kind: int, x: Buffer, out: Buffer, **fields: Any) -> Buffer:
        """Appends an operation from `x` to `out` with these fields of its own, and returns `out`.

        A tensor is written as its address, and is held from now on. A field that is None stays 0.
        """
        if kind not in REPLAYED:
            raise NotImplementedError(f"the CPU tape cannot replay operation {kind}")
        common_fields = {
            "kind": kind,
            "on_output_rows": out.holds_output_rows,
            "x": x.memory,
            "x_stride": 4 * x.memory.stride(0),
            "x_width": x.width,
            "out": out.memory,
            "out_stride": 4 * out.memory.stride(0),
            "out_width": out.width,
        }
        operation: dict[str, Any] = {}
        for name, value in (common_fields | fields).items():
            if isinstance(value, Tensor):
                self._held_tensors.append(value)
                operation[name] = value.data_ptr()
            elif value is not None:
                operation[name] = value
        self._operations.append(operation)
        return out


def _columns(buffer: Buffer, first: int, width: int) -> Buffer:
    """Returns a view of `width` columns of a buffer, from `first` on."""
    return Buffer(buffer.memory[:, first:], width, buffer.holds_output_rows)
