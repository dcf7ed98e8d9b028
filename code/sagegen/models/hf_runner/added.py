"""Adapters that are added to a running transformers model, as hooks on its linear layers.

peft would rewrite the model's layers in place, with no way back from a failure halfway, and would import a
module that the adapter's config names. A hook is gone without a trace once it is removed.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle
from transformers.pytorch_utils import Conv1D

from sagegen.kernels.step import Span
from sagegen.models.hf_runner.peft_adapters import Model, adapter_name
from sagegen.models.lora import Shape, Updates

_NOT_UPDATED = re.compile(r"\.(experts\.|base_layer|lora_|modules_to_save|original_module)")


@dataclass(frozen=True)
class _Added:
    hooks: list[RemovableHandle]
    nbytes: int


class AdapterHooks:
    """Numbers up to `bundled` are peft's, which loaded them with the model."""

    def __init__(self, model: Model, bundled: int) -> None:
        self._base = model.get_base_model() if hasattr(model, "get_base_model") else model
        self._bundled = bundled
        self._added: dict[int, _Added] = {}
        self._rows: list[int] = []  # the adapter of each row of the call that is running

    def select(self, spans: Sequence[Span]) -> dict[str, Any]:
        """Comes before each call of the model, and gives the arguments that peft needs in it."""
        self._rows = [span.adapter for span in spans]
        if not self._bundled:
            return {}
        return {"adapter_names": [adapter_name(0 if row in self._added else row) for row in self._rows]}

    def linear_shapes(self) -> dict[str, Shape]:
        """Without a mixture's experts, whose rows are not the batch's, or the layers inside peft's."""
        shapes = {}
        for name, module in self._base.named_modules():
            layer = getattr(module, "base_layer", module)  # inside peft's
            if isinstance(layer, torch.nn.Linear):
                shapes[name] = layer.out_features, layer.in_features
            elif isinstance(layer, Conv1D):
                shapes[name] = layer.nf, layer.nx
        return {name: shape for name, shape in shapes.items() if not _NOT_UPDATED.search(name)}

    def nbytes(self, added: Updates) -> int:
        """What all would take, with one more."""
        return _nbytes(added) + sum(one.nbytes for one in self._added.values())

    def add(self, updates: Updates) -> int:
        number = next(number for number in count(self._bundled + 1) if number not in self._added)
        placed = {}
        for name, pair in updates.items():  # all that can fail comes before the first hook
            layer = self._base.get_submodule(name)
            device = next(layer.parameters()).device
            placed[layer] = partial(self._update, number, *(half.to(device) for half in pair))
        hooks = [layer.register_forward_hook(hook) for layer, hook in placed.items()]
        self._added[number] = _Added(hooks, _nbytes(updates))
        return number

    def remove(self, number: int) -> None:
        for hook in self._added.pop(number).hooks:
            hook.remove()

    def _update(self, number: int, down: Tensor, up: Tensor, _: Any, inputs: Any, out: Tensor) -> None:
        rows = [row for row, adapter in enumerate(self._rows) if adapter == number]
        if not rows:
            return
        own = slice(None) if len(rows) == len(self._rows) else rows
        if own is rows and len(out) != len(self._rows):  # the engine then halves the step
            raise ValueError("a layer with an adapter does not keep the batch's rows apart")
        out[own] += (inputs[0][own].to(down) @ down.T @ up).to(out)


def _nbytes(updates: Updates) -> int:
    return sum(down.nbytes + up.nbytes for down, up in updates.values())
