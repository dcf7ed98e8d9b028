"""Runs a model's forward pass once, writing down each operation instead of doing it."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import asdict, dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sagegen.kernels.cpu import tape
from sagegen.kernels.cpu.attention import head_bytes
from sagegen.kernels.cpu.cache import Cache
from sagegen.kernels.cpu.machine import GROUP, INPUT_GROUP_BYTES, PANEL
from sagegen.kernels.cpu.packing import PackedMatrix
from sagegen.kernels.cpu.replay import REPLAYED
from sagegen.kernels.cpu.tiles.choice import LinearTiles
from sagegen.kernels.cpu.tiles.formats import Format
from sagegen.kernels.interface import (
    SWIGLU_ALPHA,
    SWIGLU_LIMIT,
    Activation,
    Attention,
    Convolution,
    DeltaRule,
    Gate,
    Heads,
    LowRank,
    Norm,
    Rotary,
    SpecialToken,
)

_BAND_BYTES = 300 << 10  # of `x`: well within a core's second cache
_MIN_BAND_ROWS = 64  # every band reads all the weights, and wide tiles have no shape for very few rows
_ACTIVATIONS = {
    "relu": tape.RELU,
    "silu": tape.SILU,
    "gelu": tape.GELU,
    "gelu_tanh": tape.GELU_TANH,
    "clamped_swiglu": tape.CLAMPED_SWIGLU,
    "identity": tape.IDENTITY,
    "sigmoid": tape.SIGMOID,
}
_ATTENTION_KINDS = {"causal": tape.CAUSAL, "full": tape.FULL, "cross": tape.CROSS}


@dataclass(eq=False)
class Buffer:
    """Rows of a pass. Once the model drops this object, a later operation may reuse its memory."""

    memory: Tensor  # float32 [most rows, at least width]
    width: int
    holds_output_rows: bool  # only the rows that need logits, and not all of the step's
    rows_per_token: int = 1  # or else it has a row for each of a token's experts
    whole: "Buffer | None" = None  # the buffer that this is some columns of, which it keeps alive

    def view(self) -> Tensor:
        """Returns its memory without the padding."""
        return self.memory[:, : self.width]


class SortedChoices(NamedTuple):
    """The experts that a step's tokens chose, and the tape's fields that say in which rows those lie."""

    routes: Buffer
    fields: dict[str, Any]


class Embedding(NamedTuple):
    """The rows that torch must fill before each replay, and the arguments of `embed` that say how."""

    rows: Tensor
    table: Tensor
    scale: float
    positions: Tensor | None
    special: SpecialToken | None


class Recorder:
    """Implements Ops by writing a tape. It must outlive that tape, since it holds the memory it points to."""

    def __init__(
        self,
        cache: Cache,
        max_rows: int,
        tiles: Mapping[Format, Future[LinearTiles]],
        paged_tile: Future[int],
    ) -> None:
        self.cache = cache
        self.max_rows = max_rows
        self.embeddings: list[Embedding] = []
        self.num_adapters = 0  # how many the tape's updates are stacked for, the base included
        self._tiles = tiles
        self._paged_tile = paged_tile
        self._operations: list[dict[str, Any]] = []  # the fields of each
        self._free_memory: dict[tuple[int, int], list[Tensor]] = defaultdict(list)  # by its shape
        self._held_tensors: list[Tensor] = []

    def finish_tape(self) -> NDArray[Any]:
        """Returns the operations so far as an array of OPERATION, and starts a new tape.

        Each LINEAR is told of the next one's weights.
        """
        linears = [fields for fields in self._operations if fields["kind"] == tape.LINEAR]
        for current, following in pairwise(linears):
            num_panels = -(-following["out_width"] // PANEL)
            current["next_panels"] = following["panels"]
            current["next_panels_bytes"] = following["panel_bytes"] * num_panels
        operations = np.zeros(len(self._operations), tape.OPERATION)
        for operation, fields in zip(operations, self._operations, strict=True):
            for name, value in fields.items():
                operation[name] = value
        self._operations = []
        return operations

    def embed(
        self, table: Tensor, scale: float = 1.0, positions: Tensor | None = None,
        special: SpecialToken | None = None,
    ) -> Buffer:  # fmt: skip
        """Notes the embedding, which is no operation: its rows are filled before the tape runs."""
        if self._operations:
            raise NotImplementedError("the CPU tape takes embeddings only before its other operations")
        out = self.new_buffer(table.shape[1], holds_output_rows=False)
        self.embeddings.append(Embedding(out.view(), table, scale, positions, special))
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
            out = self.new_buffer(x.width, x.holds_output_rows, x.rows_per_token)
        return self._record(
            tape.NORM,
            x,
            out,
            adds_to_out=add_to is not None,
            head_size=len(norm.weight),
            norm_weight=norm.weight,
            norm_bias=norm.bias,
            norm_eps=norm.eps,
            norm_centered=norm.centered,
        )

    def linear(self, x: Buffer, matrix: PackedMatrix, add_to: Buffer | None = None) -> Buffer:
        """Records a LINEAR for each part of the matrix's depth, and then its adapters' updates."""
        tile_input = self._prepare_input(x, matrix)
        out = add_to or self.new_buffer(matrix.outputs, x.holds_output_rows)
        self._record_product(tape.LINEAR, tile_input, matrix, out, adds=add_to is not None)
        for update in matrix.updates:
            self._record_update(x, out, update)
        return out

    def activate(self, x: Buffer, activation: Activation, gated: bool, wide: bool = False) -> Buffer:
        """Records an ACTIVATE. `wide` changes nothing, since every buffer is float32."""
        width = x.width // 2 if gated else x.width
        return self._record(
            tape.ACTIVATE,
            x,
            self.new_buffer(width, x.holds_output_rows, x.rows_per_token),
            activation=_ACTIVATIONS[activation],
            gated=gated,
            swiglu_alpha=SWIGLU_ALPHA,
            limit=SWIGLU_LIMIT,
        )

    def columns(self, x: Buffer, first: int, width: int) -> Buffer:
        """Returns a view of `width` columns of a buffer, from `first` on."""
        return Buffer(x.memory[:, first:], width, x.holds_output_rows, x.rows_per_token, whole=x)

    def gate(self, x: Buffer, gates: Buffer, activation: Gate, norm: Norm | None = None) -> Buffer:
        """Records a GATE."""
        fields = _gate_fields(gates)
        if norm is not None:
            fields |= {"norm_weight": norm.weight, "norm_eps": norm.eps, "head_size": len(norm.weight)}
        out = self.new_buffer(x.width, x.holds_output_rows)
        return self._record(tape.GATE, x, out, activation=_ACTIVATIONS[activation], **fields)

    def store(
        self, x: Buffer, layer: int, rotary: Rotary | None = None, clip: float = 0.0,
        heads: Heads | None = None,
    ) -> None:  # fmt: skip
        """Records a STORE, after a CLAMP and a ROTATE where those are asked for."""
        heads = heads or self.cache.shape.heads[0]
        if clip:
            self._record(tape.CLAMP, x, x, limit=clip)
        if rotary is not None:
            fields = _head_fields(heads)
            if rotary.norm is not None:
                fields["norm_weight"] = rotary.norm.weight
                fields["norm_eps"] = rotary.norm.eps
            self._record(
                tape.ROTATE, x, x, angles=rotary.angles, normalizes_values=rotary.normalizes_values, **fields
            )
        if not heads.keys:
            return
        first_key = x.width - 2 * heads.keys * heads.size
        self._record(tape.STORE, x, x, new_keys=x.memory[:, first_key:], **self._cache_fields(layer, heads))

    def attend(self, x: Buffer, layer: int, attention: Attention) -> Buffer:
        """Records an ATTEND. In a decode step, it also does the work of a STORE that comes just before it."""
        out = self.new_buffer(attention.heads.queries * attention.heads.size, holds_output_rows=False)
        if attention.kind != "merged":
            return self._record_attention(x, out, layer, attention)
        log_sums = self.new_buffer(attention.heads.queries, holds_output_rows=False).memory
        fields = {"log_sums": log_sums, "log_sums_stride": 4 * log_sums.stride(0)}
        self._record_attention(x, out, layer, replace(attention, kind="causal"), **fields)
        cross = replace(attention, kind="cross", window=0)
        return self._record_attention(x, out, layer, cross, adds_to_out=True, **fields)

    def _record_attention(
        self, x: Buffer, out: Buffer, layer: int, attention: Attention, **fields: Any
    ) -> Buffer:
        """Records an ATTEND of one of the tape's kinds, with these further fields."""
        fields |= self._cache_fields(layer, attention.heads)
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
            sinks=attention.sinks,
            **fields,
        )

    def convolve(self, x: Buffer, layer: int, convolution: Convolution) -> Buffer:
        """Records a CONVOLVE."""
        states = self.cache.states[layer]
        return self._record(
            tape.CONVOLVE,
            x,
            self.new_buffer(x.width, holds_output_rows=False),
            states=states,
            state_stride=4 * states.stride(0),
            filters=convolution.filters,
            num_taps=len(convolution.filters),
            bias=convolution.bias,
            activation=tape.SILU if convolution.activates else tape.IDENTITY,
        )

    def delta_rule(self, x: Buffer, gates: Buffer, layer: int, rule: DeltaRule) -> Buffer:
        """Records a DELTA_RULE."""
        states = self.cache.states[layer, :, -rule.state_size :]
        return self._record(
            tape.DELTA_RULE,
            x,
            self.new_buffer(rule.value_heads * rule.value_size, holds_output_rows=False),
            states=states,
            state_stride=4 * states.stride(0),
            key_heads=rule.key_heads,
            head_size=rule.key_size,
            value_heads=rule.value_heads,
            value_size=rule.value_size,
            decay_rates=rule.rates,
            decay_biases=rule.biases,
            **_gate_fields(gates),
        )

    def route(
        self, scores: Buffer, num_chosen: int, renormalize: bool, scales: Tensor | None = None
    ) -> Buffer:
        """Records a ROUTE."""
        out = self.new_buffer(2 * num_chosen, scores.holds_output_rows)
        return self._record(
            tape.ROUTE, scores, out, num_chosen=num_chosen, renormalizes=renormalize, expert_scales=scales
        )

    def experts(
        self, x: Buffer, routes: Buffer, up: PackedMatrix, activate: Callable[[Buffer], Buffer],
        down: PackedMatrix, add_to: Buffer | None = None,
    ) -> Buffer:  # fmt: skip
        """Records a mixture of experts, and returns the buffer of its result."""
        choices = self.sort_choices(routes, up.num_experts)
        return self.experts_down(activate(self.experts_up(x, choices, up)), choices, down, add_to)

    def sort_choices(self, routes: Buffer, num_experts: int) -> SortedChoices:
        """Records a SORT_CHOICES."""
        num_chosen = routes.width // 2
        fields = {
            "num_experts": num_experts,
            "num_chosen": num_chosen,
            "routes": routes.memory,
            "routes_stride": 4 * routes.memory.stride(0),
            "expert_starts": torch.empty(num_experts + 1, dtype=torch.int64),
            "used_experts": torch.empty(num_experts, dtype=torch.int64),
            "choice_rows": torch.empty(self.max_rows, num_chosen, dtype=torch.int64),
        }
        self._record(tape.SORT_CHOICES, routes, routes, **fields)
        return SortedChoices(routes, fields)

    def experts_up(self, x: Buffer, choices: SortedChoices, matrix: PackedMatrix) -> Buffer:
        """Records the product of each token's row with its experts. The result has a row for each choice."""
        num_chosen = choices.fields["num_chosen"]
        prepared = self._prepare_input(x, matrix)
        gathered = self.new_buffer(prepared.width, x.holds_output_rows, num_chosen)
        self._record(tape.GATHER, prepared, gathered, on_choices=False, **choices.fields)
        out = self.new_buffer(matrix.outputs, x.holds_output_rows, num_chosen)
        self._record_product(tape.EXPERT_LINEAR, gathered, matrix, out, adds=False, **choices.fields)
        return out

    def experts_down(
        self, x: Buffer, choices: SortedChoices, matrix: PackedMatrix, add_to: Buffer | None = None
    ) -> Buffer:
        """Records the product of each choice's row with its expert, and their weighted sum for each token."""
        prepared = self._prepare_input(x, matrix)
        products = self.new_buffer(matrix.outputs, x.holds_output_rows, x.rows_per_token)
        self._record_product(tape.EXPERT_LINEAR, prepared, matrix, products, adds=False, **choices.fields)
        out = add_to or self.new_buffer(matrix.outputs, x.holds_output_rows)
        return self._record(tape.COMBINE, products, out, adds_to_out=add_to is not None, **choices.fields)

    def outputs(self, x: Buffer) -> Buffer:
        """Records the COPY that gathers the rows that need logits."""
        return self._record(tape.COPY, x, self.new_buffer(x.width, holds_output_rows=True))

    def copy(self, x: Buffer) -> Buffer:
        """Records a COPY of all rows."""
        return self._record(tape.COPY, x, self.new_buffer(x.width, x.holds_output_rows, x.rows_per_token))

    def scale(self, x: Buffer, factor: float) -> Buffer:
        """Records a SCALE."""
        return self._record(tape.SCALE, x, x, factor=factor)

    def softcap(self, x: Buffer, limit: float) -> Buffer:
        """Records a SOFTCAP, which works in place."""
        return self._record(tape.SOFTCAP, x, x, limit=limit)

    def _record_product(
        self, kind: int, x: Buffer, matrix: PackedMatrix, out: Buffer, adds: bool, **fields: Any
    ) -> None:
        """Records a product of that kind for each part of the matrix's depth. `x` has been prepared."""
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
                kind,
                self.columns(x, steps.start * x_step_bytes // 4, part_bytes // 4),
                out,
                adds_to_out=adds or not is_first_part,
                panels=panels,
                panel_bytes=panels.shape[1],
                depth=len(steps),
                bias=bias,
                band_rows=max(_BAND_BYTES // part_bytes, _MIN_BAND_ROWS),
                **asdict(tiles),
                **fields,
            )

    def _prepare_input(self, x: Buffer, matrix: PackedMatrix) -> Buffer:
        """Records any reordering and rounding that the matrix's tiles need. Returns what they then read."""
        if matrix.order is not None:
            reordered = self.new_buffer(x.width, x.holds_output_rows)
            x = self._record(tape.REORDER, x, reordered, order=matrix.order)
        if matrix.format.rounds_activations:
            bits = matrix.format.integer_bits
            num_groups = -(-x.width // GROUP)
            width = num_groups * INPUT_GROUP_BYTES[bits] // 4
            rounded = self.new_buffer(width, x.holds_output_rows, x.rows_per_token)
            x = self._record(tape.QUANTIZE, x, rounded, weight_bits=bits, gains=matrix.gains)
        return x

    def _record_update(self, x: Buffer, out: Buffer, update: LowRank) -> None:
        """Records a LOW_RANK, which adds the adapters' update to one projection's columns of `out`."""
        self.num_adapters, rank, width = update.up.shape
        projection = self.columns(out, update.column, width)
        self._record(tape.LOW_RANK, x, projection, lora_down=update.down, lora_up=update.up, lora_rank=rank)

    def _has_just_stored(self, x: Buffer, layer: int) -> bool:
        """Returns True if the last operation is the STORE of these rows in this layer's cache."""
        if not self._operations or self._operations[-1]["kind"] != tape.STORE:
            return False
        last = self._operations[-1]
        return bool(last["x"] == x.memory.data_ptr() and last["cache"] == self.cache.blocks[layer].data_ptr())

    def _cache_fields(self, layer: int, heads: Heads) -> dict[str, Any]:
        """Returns the tape's fields that describe a layer's KV cache, and its heads."""
        if heads not in self.cache.shape.heads:
            raise NotImplementedError("the KV cache was not made for these heads")
        blocks = self.cache.blocks[layer]
        return {
            "cache": blocks,
            "cache_block_bytes": blocks[0].nbytes,
            "cache_head_bytes": head_bytes(heads.size, self.cache.dtype),
            "cache_number_bytes": blocks.element_size(),
            "cache_is_int16": not blocks.is_floating_point(),
            **_head_fields(heads),
        }

    def new_buffer(self, width: int, holds_output_rows: bool, rows_per_token: int = 1) -> Buffer:
        """Returns a buffer of that width, in the memory of a dropped one if there is any."""
        # Whole groups, which kernels may overrun into, plus a cache line so that rows fall in different sets.
        shape = self.max_rows * rows_per_token, -(-width // GROUP) * GROUP + 16
        free = self._free_memory[shape]
        memory = free.pop() if free else torch.empty(shape)
        buffer = Buffer(memory, width, holds_output_rows, rows_per_token)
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
            "on_choices": out.rows_per_token > 1,
            "num_chosen": out.rows_per_token,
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


def _head_fields(heads: Heads) -> dict[str, Any]:
    """Returns the tape's fields that say how a row splits into heads."""
    return {"query_heads": heads.queries, "key_heads": heads.keys, "head_size": heads.size}


def _gate_fields(gates: Buffer) -> dict[str, Any]:
    """Returns the tape's fields that say where an operation's gates are."""
    return {"gates": gates.memory, "gates_stride": 4 * gates.memory.stride(0), "gates_width": gates.width}
