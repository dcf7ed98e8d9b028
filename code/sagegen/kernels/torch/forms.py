"""Each kernel in torch's own operations. These define what a Triton kernel must do, and stand in for it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from sagegen.kernels.interface import (
    SWIGLU_ALPHA,
    SWIGLU_LIMIT,
    Activation,
    Gate,
    Heads,
    LowRank,
    Norm,
    Quantized,
    Rotary,
)
from sagegen.kernels.step import POSITION, SLOT
from sagegen.kernels.torch.attention import attend
from sagegen.kernels.torch.recurrent import convolve, delta_rule

Dequantize = Callable[[Quantized, torch.dtype], Tensor]
_COPIED_AT_ONCE = 1 << 26  # bytes
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": functional.relu,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "identity": lambda x: x,
    "sigmoid": torch.sigmoid,
}


@dataclass(frozen=True)
class Lora:
    """Every adapter's updates to the projections of one fused matrix, at one rank."""

    down: Tensor  # [adapters, projections * rank, inputs]
    up: Tensor  # [adapters, rank, outputs]; zero where no projection has an update
    projections: Tensor  # int32 [outputs]: whose part of `down` each column takes
    columns: tuple[slice, ...]  # the same, for each projection

    @classmethod
    def fuse(cls, updates: Sequence[LowRank], outputs: int, place: Callable[[Tensor], Tensor]) -> "Lora":
        """Joins the updates to a matrix with that many outputs. `place` moves a tensor to the device."""
        num_adapters = len(updates[0].up)
        rank = max(update.up.shape[1] for update in updates)
        zeros = updates[0].down.new_zeros
        down = zeros(num_adapters, len(updates), rank, updates[0].down.shape[2])
        up = zeros(num_adapters, rank, outputs)
        projections = torch.zeros(outputs, dtype=torch.int32)
        columns = tuple(slice(update.column, update.column + update.up.shape[2]) for update in updates)
        for number, (update, update_columns) in enumerate(zip(updates, columns, strict=True)):
            update_rank = update.up.shape[1]
            down[:, number, :update_rank] = update.down
            up[:, :update_rank, update_columns] = update.up
            projections[update_columns.start :] = number
        placed_up = place(up)
        return cls(place(down.flatten(1, 2)), placed_up, projections.to(placed_up.device), columns)

    def split(self) -> list[LowRank]:
        """Undoes `fuse`: returns views of each projection's update."""
        downs = self.down.chunk(len(self.columns), dim=1)
        return [
            LowRank(columns.start, down, self.up[:, :, columns])
            for down, columns in zip(downs, self.columns, strict=True)
        ]


@dataclass(frozen=True)
class Experts:
    """The same linear layer of every expert, one after another."""

    weight: Tensor | Quantized  # [experts * outputs, inputs]
    bias: Tensor | None
    count: int

    @property
    def outputs(self) -> int:
        """Returns one expert's number of outputs."""
        return self.weight.shape[0] // self.count


@dataclass(frozen=True)
class ExpertGroups:
    """A step's choices of experts, grouped by expert. They are numbered by token, and then by rank."""

    order: Tensor  # [choices]: their numbers, sorted by expert
    ends: Tensor  # [experts]: where each one's end in `order`
    num_tokens: int

    @classmethod
    def of(cls, chosen: Tensor, num_experts: int) -> "ExpertGroups":
        """Groups [tokens, experts of each], with no wait for the device."""
        experts, order = chosen.flatten().sort(stable=True)
        numbers = torch.arange(num_experts, dtype=chosen.dtype, device=chosen.device)
        return cls(order, torch.searchsorted(experts, numbers, right=True), len(chosen))


def add_norm(residual: Tensor, addend: Tensor | None, norm: Norm, dtype: torch.dtype) -> Tensor:
    """Adds any `addend` to `residual` in place, and returns the normalized sum as `dtype`."""
    if addend is not None:
        residual += addend
    normalize = functional.layer_norm if norm.centered else functional.rms_norm
    out: Tensor = normalize(residual.float(), norm.weight.shape, norm.weight, eps=norm.eps)
    if norm.bias is not None:
        out += norm.bias
    if norm.replaces:
        residual.copy_(out)
    return out.to(dtype)


def activate(x: Tensor, activation: Activation, gated: bool, dtype: torch.dtype) -> Tensor:
    """Returns activation(x) as `dtype`. When gated, that is activation(first half) * second half."""
    x = x.to(dtype)
    if not gated:
        return _ACTIVATIONS[activation](x)
    gate, value = x.chunk(2, dim=1)
    if activation == "clamped_swiglu":
        gate = gate.clamp_max(SWIGLU_LIMIT)
        return gate * (SWIGLU_ALPHA * gate).sigmoid() * (value.clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT) + 1)
    return _ACTIVATIONS[activation](gate) * value


def apply_gates(x: Tensor, gates: Tensor, activation: Gate, norm: Norm | None) -> Tensor:
    """Returns x * activation(gates), after any RMS norm of each head of `x`."""
    values = x.float()
    if norm:
        by_head = values.unflatten(1, (-1, len(norm.weight)))
        values = functional.rms_norm(by_head, norm.weight.shape, norm.weight, norm.eps).flatten(1)
    return (values * _ACTIVATIONS[activation](gates.float())).to(x.dtype)


def store(x: Tensor, cache: Tensor, rows: Tensor, heads: Heads, rotary: Rotary | None, clip: float) -> None:
    """Clips and rotates `x` in place, and writes the keys and values that end its rows to their slots.

    `cache` is one layer's: [keys and values, blocks, BLOCK_SIZE, heads, size].
    """
    if clip:
        x.clamp_(-clip, clip)
    by_head = x.unflatten(1, (-1, heads.size))
    first_value = by_head.shape[1] - heads.keys
    if rotary:
        _rotate(by_head, first_value, rows, rotary)
    if heads.keys:
        pairs = by_head[:, -2 * heads.keys :].unflatten(1, (2, heads.keys)).transpose(0, 1)
        cache.flatten(1, 2).index_copy_(1, rows[:, SLOT], pairs)


def _rotate(x: Tensor, first_value: int, rows: Tensor, rotary: Rotary) -> None:
    """Applies any head norm to [rows, heads, size], and the rotary positions to its queries and keys."""
    normed = x
    if rotary.norm:
        gains = rotary.norm.weight
        normed = functional.rms_norm(x[:, : len(gains)].float(), (x.shape[2],), eps=rotary.norm.eps) * gains
    if rotary.normalizes_values:
        x[:, first_value:] = normed[:, first_value:]
    cos, sin = rotary.angles[rows[:, POSITION], None].chunk(2, dim=2)
    halves = normed[:, :first_value].unflatten(2, (2, -1))
    rotated = halves * cos[:, :, None]
    rotated[:, :, 0].addcmul_(halves[:, :, 1], sin, value=-1)
    rotated[:, :, 1].addcmul_(halves[:, :, 0], sin)
    x[:, :first_value] = rotated.flatten(2)


def copy_blocks(cache: Tensor, copies: Tensor) -> None:
    """Copies blocks within the KV cache, in every layer.

    `copies` is [copies, 2]: a source, and a target that is no other's source.
    """
    copies_at_once = max(1, _COPIED_AT_ONCE // cache[:, :, 0].nbytes)
    for pairs in copies.split(copies_at_once):
        cache.index_copy_(2, pairs[:, 1], cache.index_select(2, pairs[:, 0]))


def dequantize(weight: Quantized, dtype: torch.dtype) -> Tensor:
    """Returns a quantized weight as a plain [outputs, inputs] matrix of `dtype`."""
    if weight.bits == 8:
        levels = weight.levels
        if weight.format == "fp8":
            levels = levels.view(torch.float8_e4m3fn)
        groups = levels.to(dtype).view(*weight.scales.shape, -1)  # every level is exact in 16 bits
        if weight.zeros is not None:
            groups -= weight.zeros[:, :, None]
        return groups.mul_(weight.scales[:, :, None]).flatten(1)
    if weight.format == "int4":
        levels = torch.stack([weight.levels >> 4, weight.levels & 15], 2).view(*weight.scales.shape, -1)
        zeros = 8 if weight.zeros is None else weight.zeros[:, :, None]
        centered = levels.to(dtype).sub_(zeros)
        return centered.mul_(weight.scales[:, :, None]).flatten(1)
    if weight.format == "mxfp4":
        assert weight.codes is not None
        levels = torch.stack([weight.levels >> 4, weight.levels & 15], 2).view(*weight.scales.shape, -1)
        scales = (weight.scales.int() << 23).view(torch.float32)
        return (weight.codes[levels.int()] * scales[:, :, None]).flatten(1).to(dtype)
    widened: Tensor = torch.ops.bitsandbytes.dequantize_4bit(  # whoever made the weight imported it
        weight.levels, weight.scales.flatten(), weight.group, weight.format, weight.shape, dtype
    )
    return widened


def quantized_linear(x: Tensor, weight: Quantized, dequantize: Dequantize) -> Tensor:
    """Multiplies `x` by a quantized matrix, which `dequantize` first widens whole."""
    return functional.linear(x, dequantize(weight, x.dtype))


def expert_linear(x: Tensor, experts: Experts, choices: ExpertGroups) -> Tensor:
    """Returns each choice's input times its expert. `x` has a row for each token, or for each choice.

    It waits for the device, to learn which experts have rows.
    """
    out = x.new_empty(len(choices.order), experts.outputs)
    start = 0
    for expert, end in enumerate(choices.ends.tolist()):
        if end == start:
            continue
        outputs = slice(expert * experts.outputs, (expert + 1) * experts.outputs)
        weight = experts.weight[outputs]
        if isinstance(weight, Quantized):
            weight = dequantize(weight, x.dtype)
        bias = None if experts.bias is None else experts.bias[outputs].to(x.dtype)
        rows = choices.order[start:end]
        out[rows] = functional.linear(x[rows // (len(out) // len(x))], weight.to(x.dtype), bias)
        start = end
    return out


def add_lora(out: Tensor, x: Tensor, lora: Lora, adapters: Tensor) -> None:
    """Adds each row's LoRA update to `out`, in place. `adapters` has each row's adapter.

    It takes every adapter's first product and zeroes all but the row's own, so that the shapes fit any mix.
    """
    num_adapters, rank, _ = lora.up.shape
    uses_adapter = adapters[:, None] == torch.arange(num_adapters, device=x.device)
    low_rank = functional.linear(x, lora.down.flatten(0, 1).to(x.dtype)).view(len(x), num_adapters, -1, rank)
    low_rank = torch.where(uses_adapter[:, :, None, None], low_rank, 0)
    for number, columns in enumerate(lora.columns):
        out[:, columns] += low_rank[:, :, number].flatten(1) @ lora.up[:, :, columns].flatten(0, 1).to(
            x.dtype
        )


@dataclass(frozen=True)
class Forms:
    """The function that runs for each kernel. Any can be replaced without the others."""

    add_norm: Callable[..., Tensor] = add_norm
    activate: Callable[..., Tensor] = activate
    apply_gates: Callable[..., Tensor] = apply_gates
    store: Callable[..., None] = store
    decode_attention: Callable[..., None] = attend
    prefill_attention: Callable[..., None] = attend
    convolve: Callable[..., Tensor] = convolve
    delta_rule: Callable[..., Tensor] = delta_rule
    expert_linear: Callable[..., Tensor] = expert_linear
    dequantize: Dequantize = dequantize
    quantized_linear: Callable[..., Tensor] = quantized_linear
    add_lora: Callable[..., None] = add_lora
    copy_blocks: Callable[[Tensor, Tensor], None] = copy_blocks
