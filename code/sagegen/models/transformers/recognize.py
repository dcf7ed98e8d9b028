"""Recognizes RMS norms and gated MLPs by what they compute, so that each can run as one block of kernels.

Names only suggest a module. It is then tried on numbers from tiny to huge, which show any clamp or offset.
"""

import copy
import inspect
from typing import Any

import torch
from torch import Tensor, nn

from sagegen.kernels.interface import Activation, Norm
from sagegen.kernels.torch import forms

_SCALES = torch.logspace(-4, 4, 9)[None, :, None]  # one for each row of a trial
_ACTIVATIONS: tuple[Activation, ...] = ("silu", "gelu_tanh", "gelu", "relu")


def rms_norm_of(module: Any, width: int) -> Norm | None:
    """Returns the RMS norm that a module computes on rows of that width, or None if it does anything else."""
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if not isinstance(eps, float):
        return None
    wide = copy.deepcopy(module).float()
    norm = Norm(wide(torch.full((1, 1, width), 2.0**20)).flatten(), eps)
    x = _trial_rows(width)
    return norm if _agree(wide(x), forms.add_norm(x, None, norm, x.dtype)) else None


def gated_mlp_of(module: nn.Module) -> tuple[list[str], Activation] | None:
    """Returns a gated MLP's layers, of which the last leads down, and its activation. None is no such MLP."""
    layers = {name: layer for name, layer in module.named_children() if type(layer) is nn.Linear}
    names = ["gate_up_proj", "down_proj"] if len(layers) == 2 else ["gate_proj", "up_proj", "down_proj"]
    if layers.keys() != set(names) or not takes_one_tensor(module):
        return None
    *ups, down = (layers[name] for name in names)
    x = _trial_rows(ups[0].in_features)
    projected = _trial_rows(sum(layer.out_features for layer in ups))
    result = _trial_rows(down.out_features)
    inputs: dict[nn.Module, Tensor] = {}

    def stand_in(layer: nn.Module, output: Tensor) -> None:
        def forward(given: Tensor) -> Tensor:
            inputs[layer] = given
            return output.clone()

        layer.forward = forward

    parts = projected.split([layer.out_features for layer in ups], -1)
    for layer, output in zip([*ups, down], [*parts, result], strict=True):
        stand_in(layer, output)
    found = module(x.clone())
    for layer in layers.values():
        del layer.forward
    if not (_agree(found, result) and all(_agree(inputs.get(layer), x) for layer in ups)):
        return None
    for activation in _ACTIVATIONS:
        if _agree(inputs.get(down), forms.activate(projected[0], activation, True, torch.float32)[None]):
            return names, activation
    return None


def takes_one_tensor(module: nn.Module) -> bool:
    """Returns whether a module's `forward` has a single argument."""
    return len(inspect.signature(module.forward).parameters) == 1


def _trial_rows(width: int) -> Tensor:
    """Returns [1, rows, width], whose rows grow from tiny to huge."""
    return torch.randn(1, _SCALES.numel(), width, generator=torch.Generator().manual_seed(width)) * _SCALES


def _agree(found: object, expected: Tensor) -> bool:
    """Returns whether two results are equal but for float32's rounding, in the scale of each row."""
    if not isinstance(found, Tensor) or found.shape != expected.shape:
        return False
    return bool(((found - expected).abs() <= 1e-5 * expected.abs().amax(-1, keepdim=True)).all())
