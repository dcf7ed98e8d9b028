"""Weights in bitsandbytes' formats: rounded as they load, or read from a checkpoint that it saved."""

import importlib.util
import logging
import sys
from typing import Any

import torch
from torch import Tensor

from sagegen.errors import LoadError
from sagegen.kernels.interface import Quantized
from sagegen.models.checkpoint import Checkpoint
from sagegen.models.runner import UnsupportedError

_INT8_PEAK = 127


def quantize(weight: Tensor, kind: str) -> Quantized:
    """int8 has a scale for each output. nf4 has one for 64 weights, with the scales quantized in turn."""
    if kind == "nf4":
        functional = import_bitsandbytes(required_by=kind).functional
        packed, state = functional.quantize_4bit(
            weight, blocksize=64, compress_statistics=True, quant_type=kind
        )
        return _four_bits(packed, state)
    weight = weight.half()  # as bitsandbytes does, so that a checkpoint that it saved has the same levels
    peaks = weight.abs().amax(1, keepdim=True).float().clamp_min(1e-30)
    return Quantized("int8", (weight * (_INT8_PEAK / peaks)).round_().to(torch.int8), peaks / _INT8_PEAK)


def read_saved(
    checkpoint: Checkpoint, module: str, shape: tuple[int, int], device: torch.device
) -> Quantized | None:
    """None for a layer that was saved unquantized."""
    name = f"{module}.weight"
    if f"{module}.SCB" in checkpoint.shapes:
        if f"{name}_format" in checkpoint.shapes and checkpoint.read(f"{name}_format"):
            raise UnsupportedError("its int8 weights were saved in one GPU's own order")
        scales = checkpoint.read(f"{module}.SCB").float()[:, None] / _INT8_PEAK
        weight = Quantized("int8", checkpoint.read(name).to(device), scales.to(device))
    elif f"{name}.absmax" in checkpoint.shapes:
        parts = {key: checkpoint.read(key) for key in checkpoint.shapes if key.startswith(f"{name}.")}
        state = import_bitsandbytes(required_by="4-bit").functional.QuantState.from_dict(parts, device)
        weight = _four_bits(checkpoint.read(name).to(device), state)
    else:
        return None
    checkpoint.check_shape(name, weight.shape, shape)
    return weight


def _four_bits(packed: Tensor, state: Any) -> Quantized:
    """`state` is bitsandbytes' QuantState. Its scales are widened once here, and not in every product."""
    outputs, inputs = state.shape
    if inputs % state.blocksize:
        raise UnsupportedError(f"a layer's {inputs} inputs are not whole groups of {state.blocksize}")
    scales = state.absmax
    if state.nested:
        scales = import_bitsandbytes().functional.dequantize_blockwise(scales, state.state2) + state.offset
    levels = packed.flatten().view(torch.uint8).view(outputs, -1)
    return Quantized(state.quant_type, levels, scales.float().view(outputs, -1), state.code.float())


def import_bitsandbytes(required_by: str | None = None) -> Any:
    """None when it is absent and not required.

    On some processors its import runs a kernel from the Hub, unless the package `kernels` is absent.
    """
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)  # it warns of a cast at every int8 product
    if importlib.util.find_spec("bitsandbytes") is None:
        if required_by:
            raise LoadError(
                f"{required_by} weights need bitsandbytes for this model: pip install bitsandbytes"
            )
        return None
    present = sys.modules.pop("kernels", None)
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        return importlib.import_module("bitsandbytes")
    finally:
        del sys.modules["kernels"]
        if present:
            sys.modules["kernels"] = present
