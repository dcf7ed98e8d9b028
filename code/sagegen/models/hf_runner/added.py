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
from sagegen.models.hf_runner.peft_adapters import Model, adapter_name, without_peft
from sagegen.models.lora import Shape, Updates

_NOT_UPDATED = re.compile(r"\.(experts\.|base_layer|lora_|modules_to_save|original_module)")


@dataclass(frozen=True)
class _AddedAdapter:
    hooks: list[RemovableHandle]
    nbytes: int


class AdapterHooks:
    """Gives each row of a call its adapter. Numbers up to `num_bundled` are peft's; the rest are hooks."""

    def __init__(self, model: Model, num_bundled: int) -> None:
        self._base = without_peft(model)
        self._num_bundled = num_bundled
        self._added: dict[int, _AddedAdapter] = {}
        self._row_adapters: list[int] = []  # the adapter of each row of the call that is running

    def select(self, spans: Sequence[Span]) -> dict[str, Any]:
        """Notes each row's adapter before a call of the model, and returns that call's arguments for peft."""
        self._row_adapters = [span.adapter for span in spans]
        if not self._num_bundled:
            return {}
        names = []
        for number in self._row_adapters:
            if number in self._added:  # to peft, its rows are the base's
                names.append(adapter_name(0))
            else:
                names.append(adapter_name(number))
        return {"adapter_names": names}

    def linear_shapes(self) -> dict[str, Shape]:
        """Returns the shapes of the linear layers that an added adapter may update.

        It leaves out a mixture's experts, whose rows are not the batch's, and the layers inside peft's.
        """
        shapes = {}
        for name, module in self._base.named_modules():
            layer = getattr(module, "base_layer", module)  # inside peft's
            if isinstance(layer, torch.nn.Linear):
                shapes[name] = layer.out_features, layer.in_features
            elif isinstance(layer, Conv1D):
                shapes[name] = layer.nf, layer.nx
        return {name: shape for name, shape in shapes.items() if not _NOT_UPDATED.search(name)}

    def nbytes(self, added: Updates) -> int:
        """Returns the memory that all added adapters would take, with `added` as one more."""
        return _nbytes(added) + sum(adapter.nbytes for adapter in self._added.values())

    def add(self, updates: Updates) -> int:
        """Hooks an adapter's updates onto their layers, and returns its number."""
        number = next(number for number in count(self._num_bundled + 1) if number not in self._added)
        placed = {}
        for name, (down, up) in updates.items():  # all that can fail comes before the first hook
            layer = self._base.get_submodule(name)
            device = next(layer.parameters()).device
            placed[layer] = partial(self._add_update, number, down.to(device), up.to(device))
        hooks = [layer.register_forward_hook(hook) for layer, hook in placed.items()]
        self._added[number] = _AddedAdapter(hooks, _nbytes(updates))
        return number

    def remove(self, number: int) -> None:
        """Takes an added adapter's hooks off their layers."""
        for hook in self._added.pop(number).hooks:
            hook.remove()

    def _add_update(self, number: int, down: Tensor, up: Tensor, _: Any, inputs: Any, out: Tensor) -> None:
        """The forward hook: adds an adapter's low-rank update, in place, to its rows of a layer's output."""
        rows = [row for row, adapter in enumerate(self._row_adapters) if adapter == number]
        if not rows:
            return
        selected: slice | list[int] = rows
        if len(rows) == len(self._row_adapters):
            selected = slice(None)
        elif len(out) != len(self._row_adapters):  # the engine then halves the step
            raise ValueError("a layer with an adapter does not keep the batch's rows apart")
        out[selected] += (inputs[0][selected].to(down) @ down.T @ up).to(out)


def _nbytes(updates: Updates) -> int:
    """Returns the memory that one adapter's matrices take."""
    return sum(down.nbytes + up.nbytes for down, up in updates.values())
