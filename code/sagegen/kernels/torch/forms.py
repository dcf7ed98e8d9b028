"""Each kernel in torch's own operations. These define what a Triton kernel must do, and stand in for it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from sagegen.kernels.interface import Activation, Heads, LowRank, Norm, Quantized, Rotary
from sagegen.kernels.step import POSITION, SLOT
from sagegen.kernels.torch.attention import attend

Dequantize = Callable[[Quantized, torch.dtype], Tensor]
_COPIED_AT_ONCE = 1 << 26  # bytes
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": functional.relu,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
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
        adapters, rank = len(updates[0].up), max(update.up.shape[1] for update in updates)
        zeros = updates[0].down.new_zeros
        down = zeros(adapters, len(updates), rank, updates[0].down.shape[2])
        up, projections = zeros(adapters, rank, outputs), torch.zeros(outputs, dtype=torch.int32)
        columns = tuple(slice(update.column, update.column + update.up.shape[2]) for update in updates)
        for number, (update, own) in enumerate(zip(updates, columns, strict=True)):
            down[:, number, : update.up.shape[1]], up[:, : update.up.shape[1], own] = update.down, update.up
            projections[own.start :] = number
        placed = place(up)
        return cls(place(down.flatten(1, 2)), placed, projections.to(placed.device), columns)

    def split(self) -> list[LowRank]:
        downs = self.down.chunk(len(self.columns), dim=1)
        return [LowRank(own.start, downs[at], self.up[:, :, own]) for at, own in enumerate(self.columns)]


def add_norm(residual: Tensor, addend: Tensor | None, norm: Norm, dtype: torch.dtype) -> Tensor:
    """Adds to `residual` in place, and returns its norm."""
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
    x = x.to(dtype)
    if not gated:
        return _ACTIVATIONS[activation](x)
    gate, value = x.chunk(2, dim=1)
    return _ACTIVATIONS[activation](gate) * value


def store(x: Tensor, cache: Tensor, rows: Tensor, heads: Heads, rotary: Rotary | None, clip: float) -> None:
    """`cache` is one layer's: [keys and values, blocks, BLOCK_SIZE, heads, size]."""
    by_head = (x.clamp_(-clip, clip) if clip else x).unflatten(1, (-1, heads.size))
    if rotary:
        own = turning = by_head[:, : -heads.keys]
        if rotary.norm:
            turning = (
                functional.rms_norm(own.float(), (heads.size,), eps=rotary.norm.eps) * rotary.norm.weight
            )
        cos, sin = rotary.angles[rows[:, POSITION], None].chunk(2, dim=2)
        halves = turning.unflatten(2, (2, -1))
        turned = halves * cos[:, :, None]
        turned[:, :, 0].addcmul_(halves[:, :, 1], sin, value=-1)
        turned[:, :, 1].addcmul_(halves[:, :, 0], sin)
        own.copy_(turned.flatten(2))
    pairs = by_head[:, -2 * heads.keys :].unflatten(1, (2, heads.keys)).transpose(0, 1)
    cache.flatten(1, 2).index_copy_(1, rows[:, SLOT], pairs)


def copy_blocks(cache: Tensor, copies: Tensor) -> None:
    """`cache` is every layer's. `copies` is [copies, 2]: a source, and a target that is no other's source."""
    for some in copies.split(max(1, _COPIED_AT_ONCE // cache[:, :, 0].nbytes)):
        cache.index_copy_(2, some[:, 1], cache.index_select(2, some[:, 0]))


def dequantize(weight: Quantized, dtype: torch.dtype) -> Tensor:
    if weight.bits == 8:
        levels = weight.levels.view(torch.float8_e4m3fn) if weight.format == "fp8" else weight.levels
        groups = levels.to(dtype).view(*weight.scales.shape, -1)  # every level is exact in 16 bits
        if weight.zeros is not None:
            groups -= weight.zeros[:, :, None]
        return groups.mul_(weight.scales[:, :, None]).flatten(1)
    if weight.format == "int4":
        levels = torch.stack([weight.levels >> 4, weight.levels & 15], 2).view(*weight.scales.shape, -1)
        centered = levels.to(dtype).sub_(8 if weight.zeros is None else weight.zeros[:, :, None])
        return centered.mul_(weight.scales[:, :, None]).flatten(1)
    widened: Tensor = torch.ops.bitsandbytes.dequantize_4bit(  # whoever made the weight imported it
        weight.levels, weight.scales.flatten(), weight.group, weight.format, weight.shape, dtype
    )
    return widened


def quantized_linear(x: Tensor, weight: Quantized, dequantize: Dequantize) -> Tensor:
    return functional.linear(x, dequantize(weight, x.dtype))


def add_lora(out: Tensor, x: Tensor, lora: Lora, adapters: Tensor) -> None:
    """Takes every adapter's first product and zeroes all but the row's own, so shapes fit any mix."""
    count, rank, _ = lora.up.shape
    own = adapters[:, None] == torch.arange(count, device=x.device)
    amounts = functional.linear(x, lora.down.flatten(0, 1).to(x.dtype)).view(len(x), count, -1, rank)
    amounts = torch.where(own[:, :, None, None], amounts, 0)
    for number, columns in enumerate(lora.columns):
        out[:, columns] += amounts[:, :, number].flatten(1) @ lora.up[:, :, columns].flatten(0, 1).to(x.dtype)


@dataclass(frozen=True)
class Forms:
    """The function that runs for each kernel. Any can be replaced without the others."""

    add_norm: Callable[..., Tensor] = add_norm
    activate: Callable[..., Tensor] = activate
    store: Callable[..., None] = store
    decode_attention: Callable[..., None] = attend
    prefill_attention: Callable[..., None] = attend
    dequantize: Dequantize = dequantize
    quantized_linear: Callable[..., Tensor] = quantized_linear
    add_lora: Callable[..., None] = add_lora
    copy_blocks: Callable[[Tensor, Tensor], None] = copy_blocks
