"""Weights laid out in the order that the tiles read them: [parts, panels, inputs, PANEL]."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from sagegen.kernels.cpu.activations import LENGTH, OFFSET, STAGES, TINY
from sagegen.kernels.cpu.machine import GROUP, HAS_FLOAT16, PANEL, PART
from sagegen.kernels.cpu.memory import Arena
from sagegen.kernels.cpu.tiles import BYTE_KINDS, CODE_PEAK, Format
from sagegen.kernels.int4 import round_to_int4
from sagegen.kernels.interface import LowRank, Quantized
from sagegen.kernels.torch.forms import dequantize

_HADAMARD = reduce(torch.kron, [torch.tensor([[1.0, 1.0], [1.0, -1.0]])] * STAGES)
_SAMPLED_OUTPUTS = 512
_LONGEST_BYTE_GROUP = 128  # 8-bit weights repeat their scale at least this often
_SHORTEST_BYTE_GROUP = 16
_NUMBERS_AT_ONCE = 1 << 18  # bounds the temporary copies, and keeps them in the processor's cache


@dataclass
class PackedMatrix:
    format: Format
    outputs: int
    parts: dict[range, Tensor]  # by their steps of depth: bytes, a row a panel
    bias: Tensor | None
    order: Tensor | None  # a Quantized's, in float32
    gains: Tensor | None  # for int8 and int4: each input is multiplied by one, and its weights divided
    updates: Sequence[LowRank] = ()


def pack(weight: Tensor | Quantized, bias: Tensor | None, rounding: str, arena: Arena) -> PackedMatrix:
    """A Tensor is rounded if `rounding` is int16, int8, int4 or pairs. Quantized weights keep their
    values, unless they have 8 bits and `rounding` is int8."""
    outputs, inputs = weight.shape
    chosen = _format_of(weight, rounding)
    depth = chosen.depth(inputs)
    count = -(-depth // max(PART * (2 if chosen.rounds else 1) // chosen.step_inputs, 1))
    parts = {range(*ends): torch.empty(0) for ends in pairwise(n * depth // count for n in range(count + 1))}
    at_once = max(_NUMBERS_AT_ONCE // inputs // PANEL, 1) * PANEL
    gains = _gains(weight) if chosen.bits in (8, 4) else None
    for first in range(0, outputs, at_once):
        rows = weight[first : first + at_once]
        steps = _steps(rows if gains is None else _values(rows) / gains[:inputs], chosen)
        steps = pad(steps, (0, 0, 0, -len(steps) % PANEL)) if len(steps) % PANEL else steps
        if chosen.kind == "bfloat16":  # outputs n and n + PANEL / 2 share a word
            steps = steps.unflatten(0, (-1, 2, PANEL // 2)).transpose(1, 2).flatten(0, 2)
        ordered = steps.unflatten(0, (-1, PANEL)).transpose(1, 2).unflatten(1, (depth, -1))
        for part in parts:
            own = ordered[:, part.start : part.stop]
            if first == 0:
                parts[part] = arena.take(-(-outputs // PANEL), own[0].nbytes)
            parts[part][first // PANEL :][: len(own)].view(own.dtype).view(own.shape).copy_(own)
    if bias is not None:
        bias = pad(bias.float(), (0, -outputs % PANEL))
    order = None if isinstance(weight, Tensor) or weight.order is None else weight.order.float()
    return PackedMatrix(chosen, outputs, parts, bias, order, gains)


def _gains(weight: Tensor | Quantized) -> Tensor:
    """The size of each input's weights. Training leaves small ones on the inputs that are large, so once the
    sizes are evened out, rounding errs least where it would cost most."""
    outputs, inputs = weight.shape
    sample = normalize(_values(weight[:: max(outputs // _SAMPLED_OUTPUTS, 1)]), dim=1)
    return pad((sample.square().mean(0) * inputs).sqrt().clamp(1 / 8, 8), (0, -inputs % GROUP))


def _values(weight: Tensor | Quantized) -> Tensor:
    return weight.float() if isinstance(weight, Tensor) else dequantize(weight, torch.float32)


def _format_of(weight: Tensor | Quantized, rounding: str) -> Format:
    if isinstance(weight, Quantized) and weight.bits == 8:
        return Format("int8") if rounding == "int8" else _byte_format(weight)
    if isinstance(weight, Quantized):
        assert weight.codes is not None
        codes = () if weight.format == "int4" else (weight.codes * CODE_PEAK).round().int().tolist()
        return Format("levels", weight.group, tuple(codes))
    if rounding in _WORDS:
        return Format(rounding, amx=rounding == "pairs")
    # Decoding is bound by the weights' bytes, and many float32 checkpoints hold 16-bit values.
    for kind in ("bfloat16", "float16")[: 1 + HAS_FLOAT16]:
        dtype = getattr(torch, kind)
        if weight.dtype == dtype or all(torch.equal(one.to(dtype).to(one), one) for one in weight.split(64)):
            return Format(kind)
    return Format("float32")


def _byte_format(weight: Quantized) -> Format:
    """The narrowest format that keeps the values of 8-bit weights."""
    group = math.gcd(weight.group, _LONGEST_BYTE_GROUP)
    if group < _SHORTEST_BYTE_GROUP or (weight.format == "fp8" and not HAS_FLOAT16):
        return Format("float32")
    return Format("fp8" if weight.format == "fp8" else "bytes", group)


def _steps(weight: Tensor | Quantized, chosen: Format) -> Tensor:
    """[outputs, numbers]: what the tile reads of each output, in its order."""
    if isinstance(weight, Quantized) and chosen.kind in BYTE_KINDS:
        return _byte_words(weight, chosen.group).flatten(1)
    if isinstance(weight, Quantized) and chosen.kind == "float32":
        return _values(weight)
    if isinstance(weight, Quantized):
        assert weight.codes is not None
        levels = torch.stack([weight.levels >> 4, weight.levels & 15], 2).view(*weight.scales.shape, -1)
        scales = weight.scales / CODE_PEAK if chosen.codes else weight.scales
        zeros = -weight.codes[0] * (not chosen.codes) if weight.zeros is None else weight.zeros
        factors = torch.stack([scales, -zeros * scales], 2).view(torch.int32)
        return torch.cat([_nibble_words(levels), factors], 2).flatten(1)
    if chosen.rounds:
        return _WORDS[chosen.kind](weight).flatten(1)
    return weight.to(getattr(torch, chosen.kind))


def _byte_words(weight: Quantized, group: int) -> Tensor:
    """int32 [outputs in whole panels, groups, group / 4 + 2]: levels, then the scale and the offset.

    `pack` lays a panel's words side by side. The levels are shuffled so that their bytes end up so.
    """
    padding = (0, 0, 0, -len(weight.levels) % PANEL)
    offsets = torch.zeros_like(weight.scales) if weight.zeros is None else -weight.zeros * weight.scales
    factors = torch.stack([pad(weight.scales, padding), pad(offsets, padding)], 2)
    factors = factors.repeat_interleave(weight.group // group, 1)

    by_input = pad(weight.levels, padding).unflatten(0, (-1, PANEL)).transpose(1, 2).contiguous()
    words = by_input.view(len(by_input), -1, 4 * PANEL).view(torch.int32).transpose(1, 2)
    return torch.cat([words.reshape(len(factors), -1, group // 4), factors.view(torch.int32)], 2)


def _int16_words(weight: Tensor) -> Tensor:
    """[outputs, inputs] to int32 [outputs, groups, GROUP / 2 + 1]: levels, then the scale."""
    groups = _groups(weight)
    scales = (torch.linalg.vecdot(groups, groups)[..., None] + TINY).sqrt() / LENGTH
    levels = groups.div_(scales).round_().to(torch.int16)
    return torch.cat([levels.view(torch.int32), scales.view(torch.int32)], dim=2)


def _int8_words(weight: Tensor) -> Tensor:
    """Likewise [outputs, groups, GROUP / 4 + 1]."""
    groups = _rotated(weight)
    scales = torch.maximum(groups.amax(2, keepdim=True), -groups.amin(2, keepdim=True)).clamp_min(TINY) / 127
    levels = groups.div_(scales).round_().add_(OFFSET).to(torch.uint8)
    return torch.cat([levels.view(torch.int32), scales.view(torch.int32)], dim=2)


def _int4_words(weight: Tensor) -> Tensor:
    """Likewise [outputs, groups, GROUP / 8 + 1]. The last word holds each half's scale, in bfloat16."""
    levels, scales = round_to_int4(_rotated(weight).unflatten(2, (2, -1)))
    return torch.cat(
        [_nibble_words(levels.flatten(2)), scales.flatten(2).bfloat16().view(torch.int32)], dim=2
    )


def _pair_words(weight: Tensor) -> Tensor:
    """Likewise [outputs, groups, GROUP / 2], with no scale."""
    return _groups(weight).bfloat16().view(torch.int32)


_WORDS = {"pairs": _pair_words, "int16": _int16_words, "int8": _int8_words, "int4": _int4_words}


def _nibble_words(levels: Tensor) -> Tensor:
    """Eight levels to a word: the first four in its bytes' low halves, and the rest in the high ones."""
    low, high = torch.unflatten(levels, -1, (-1, 2, 4)).unbind(-2)
    return (low | high << 4).flatten(-2).view(torch.int32)


def _groups(weight: Tensor) -> Tensor:
    return pad(weight.float(), (0, -weight.shape[1] % GROUP)).reshape(len(weight), -1, GROUP)


def _rotated(weight: Tensor) -> Tensor:
    return _groups(weight) @ (_HADAMARD / GROUP)
