"""Reads a layer that was saved quantized: by bitsandbytes, AWQ, GPTQ or compressed-tensors, or in FP8.

Every weight keeps its value. A layout that the kernels lack is widened to floats.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from sagegen.errors import LoadError
from sagegen.kernels.interface import QUANTIZED_RUN, Quantized
from sagegen.models.checkpoint import Checkpoint
from sagegen.models.quantization.rounding import INT8_PEAK, four_bits, import_bitsandbytes, int4
from sagegen.models.quantization.schemes import Scheme
from sagegen.models.runner import UnsupportedError

WEIGHT_NAMES = ("weight", "qweight", "weight_packed")
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # where in its word each of eight outputs lies

Read = Callable[[str], Tensor]


def read_saved(
    checkpoint: Checkpoint, scheme: Scheme, module: str, shape: tuple[int, int], device: torch.device
) -> Quantized | Tensor | None:
    """None for a layer that was saved unquantized."""
    parts = {key.removeprefix(f"{module}.") for key in checkpoint.shapes if key.startswith(f"{module}.")}

    def read(part: str) -> Tensor:
        if part not in parts:
            raise UnsupportedError(f"the checkpoint has no {module}.{part}")
        return checkpoint.read(f"{module}.{part}").to(device)

    if "SCB" in parts:
        if "weight_format" in parts and read("weight_format"):
            raise UnsupportedError("its int8 weights were saved in one GPU's own order")
        weight: Quantized | Tensor = Quantized(
            "int8", read("weight"), read("SCB").float()[:, None] / INT8_PEAK
        )
    elif "weight.absmax" in parts:
        state = {part: read(part) for part in parts if part.startswith("weight.")}
        functional = import_bitsandbytes(required_by="4-bit").functional
        weight = four_bits(read("weight"), functional.QuantState.from_dict(state, device))
    elif parts & {"qweight", "weight_scale", "weight_scale_inv"}:
        levels, scales, zeros = _levels(scheme, read, parts, shape)
        checkpoint.check_shape(f"{module}.weight", tuple(levels.shape), shape)
        if levels.dtype == torch.float8_e4m3fn and (levels.view(torch.int8) & 0x7F).eq(0x7F).any():
            raise LoadError(f"{module}.weight in {checkpoint.folder} holds NaN. Quantize the model again.")
        groups = next((read(part) for part in ("g_idx", "weight_g_idx") if part in parts), None)
        weight = _convert(scheme, levels, scales, zeros, groups)
    else:
        return None
    checkpoint.check_shape(f"{module}.weight", tuple(weight.shape), shape)
    return weight


def _levels(scheme: Scheme, read: Read, parts: set[str], shape: tuple[int, int]) -> tuple[Tensor, ...]:
    """Levels [outputs, inputs], and scales and zero points [outputs, groups]."""
    bits, (outputs, inputs) = scheme.bits, shape
    if scheme.name == "awq":
        levels, zeros = (
            _unpack(read(part), 4).unflatten(1, (-1, 8))[:, :, _AWQ_ORDER].flatten(1).T
            for part in ("qweight", "qzeros")
        )
        return levels, read("scales").T.float(), zeros.float()
    if scheme.name == "gptq":
        zeros = (_unpack(read("qzeros"), bits).T[:outputs].int() + scheme.zero_offset) % 2**bits
        return _unpack(read("qweight").T, bits)[:, :inputs], read("scales").T.float(), zeros.float()

    scales = read("weight_scale" if "weight_scale" in parts else "weight_scale_inv").float()
    scales = scales if scales.ndim == 2 else scales.reshape(-1, 1)
    scales = scales.repeat_interleave(scheme.outputs or outputs // len(scales), 0)[:outputs]
    packed = "weight_packed" in parts  # then levels and zero points are stored unsigned
    zeros = torch.full_like(scales, 2 ** (bits - 1) if packed else 0)
    if "weight_zero_point" in parts:
        stored = read("weight_zero_point")
        if packed and stored.dtype == torch.int32:
            zeros = _unpack(stored.T, bits).T[:outputs].float()
        else:
            zeros += stored.float().reshape(-1, scales.shape[1])
    return _unpack(read("weight_packed"), bits)[:, :inputs] if packed else read("weight"), scales, zeros


def _unpack(words: Tensor, bits: int) -> Tensor:
    """int32 [rows, words] to uint8 [rows, levels], from each word's low bits up."""
    octets = words.flatten().contiguous().view(torch.uint8).view(len(words), -1)
    return octets if bits == 8 else torch.stack([octets & 15, octets >> 4], 2).flatten(1)


def _convert(
    scheme: Scheme, levels: Tensor, scales: Tensor, zeros: Tensor, groups: Tensor | None
) -> Quantized | Tensor:
    """`groups` is each input's, where act-order has shuffled them."""
    inputs = levels.shape[1]
    size = scheme.group if scales.shape[1] > 1 else inputs
    in_turn = torch.arange(inputs, device=levels.device) // size
    if groups is None or groups.min() < 0:  # -1 means that none was set
        groups = in_turn
    groups = groups.long()
    order = groups.argsort(stable=True)
    run = math.gcd(size, inputs)  # the last group may be short

    scaled_by_output = scheme.bits == 8 and run == inputs and not zeros.any()
    has_whole_runs = run % QUANTIZED_RUN == 0 and torch.equal(groups[order], in_turn)
    is_fp8 = levels.dtype == torch.float8_e4m3fn and not zeros.any()
    has_known_levels = is_fp8 or not levels.is_floating_point()
    if not (has_known_levels and (scaled_by_output or has_whole_runs)):
        return (levels.float() - zeros[:, groups]) * scales[:, groups]

    shuffled = None
    if not torch.equal(groups, in_turn):
        shuffled = order
        levels = levels[:, order]
    kept = in_turn[::run]
    if scheme.bits == 4:
        return int4(levels, scales[:, kept], zeros[:, kept], shuffled)
    return _eight_bits(levels, scales[:, kept], zeros[:, kept], shuffled)


def _eight_bits(levels: Tensor, scales: Tensor, zeros: Tensor, order: Tensor | None) -> Quantized:
    if levels.dtype == torch.uint8:  # flipping the top bit makes a signed level that is less by 128
        levels = levels ^ 0x80
        zeros = zeros - 128
    return Quantized(
        "fp8" if levels.is_floating_point() else "int8",
        levels.view(torch.int8).contiguous(),
        scales.contiguous(),
        zeros=zeros.contiguous() if zeros.any() else None,
        order=order,
    )
