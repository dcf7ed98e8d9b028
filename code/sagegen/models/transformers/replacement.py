"""Replaces the `forward` of a surveyed model's layers with the kernels' own."""

import re
from collections import Counter
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from sagegen.kernels.interface import Matrix
from sagegen.models.config import as_mapping
from sagegen.models.families.sublayers import Mlp
from sagegen.models.hf_runner.peft_adapters import Model
from sagegen.models.live.checkpoint import LiveCheckpoint
from sagegen.models.runner import UnsupportedError
from sagegen.models.tensor_names import is_leftover
from sagegen.models.transformers.layers import (
    Current,
    Experts,
    FusedLinear,
    RmsNorm,
    embed_positions,
    is_position_table,
    keep_output_rows,
    keep_table_narrow,
    no_weights,
    run_block,
    width_of,
)
from sagegen.models.transformers.recognize import gated_mlp_of, rms_norm_of
from sagegen.models.transformers.recurrent import RecurrentLayer
from sagegen.models.transformers.survey import NUM_TOKENS, LinearCall, Survey
from sagegen.models.weights import Weights

_ROUTER = re.compile(r"router|\.gate$|_expert_gate$")
_MAX_ROUTER_OUTPUTS = 1024


@dataclass(frozen=True)
class Replacement:
    """Hands a model's weights to the kernels, layer by layer, so that it never holds two copies of all."""

    model: Model
    current: Current
    survey: Survey
    tensors: LiveCheckpoint
    weights: Weights

    def run(self, device: torch.device) -> None:
        """Replaces every layer that the kernels have, and moves all other weights to the device."""
        model = self.model
        head = model.get_output_embeddings()
        if head is None:
            raise UnsupportedError("it does not say which layer gives its logits")
        head.register_forward_pre_hook(partial(keep_output_rows, self.current))
        model.get_input_embeddings().to(device)  # a tied head then shares that copy

        groups = _fusable_layers(self.survey.linear_calls, dict(model.named_modules()))
        in_mlps = self._replace_mlps({name for names in groups for name in names})
        for names in groups:
            if in_mlps.isdisjoint(names):
                self._replace_linear_layers(names)
        self.tensors.tensors.clear()
        self._replace_norms()
        for name in sorted(self.survey.experts):
            module = model.get_submodule(name)
            module.forward = Experts.of(self.current, module, self.weights).forward
        for number, (name, cache) in enumerate(self.survey.recurrent.items()):
            module = model.get_submodule(name)
            module.forward = RecurrentLayer(self.current, module, cache, number).forward
        self._move_the_rest(device)

    def _replace_mlps(self, fusable: set[str]) -> set[str]:
        """Has each gated MLP of `fusable` layers run as one block. Returns the names of those layers."""
        replaced: set[str] = set()
        for name, module in self.model.named_modules():
            found = gated_mlp_of(module) if f"{name}.down_proj" in fusable else None
            if found is None:
                continue
            children, activation = found
            names = [f"{name}.{child}" for child in children]
            has_one_kind_of_bias = len({getattr(module, child).bias is None for child in children[:-1]}) == 1
            if fusable.issuperset(names) and has_one_kind_of_bias:
                mlp = Mlp(self._take(names[:-1]), self._take(names[-1:]), activation, gated=True)
                module.forward = partial(run_block, self.current, mlp.run)
                replaced.update(names)
        return replaced

    def _replace_linear_layers(self, names: list[str]) -> None:
        """Has linear layers that get the same input run as one."""
        layers = [self.model.get_submodule(name) for name in names]
        fused = FusedLinear(self.current, self._take(names), [width_of(layer) for layer in layers])
        for number, layer in enumerate(layers):
            layer.forward = partial(fused.forward, number)

    def _take(self, names: list[str]) -> Matrix:
        """Returns linear layers of one kind as one matrix of the kernels, and empties their weights."""
        layers = {name: self.model.get_submodule(name) for name in names}
        first = layers[names[0]]
        transposed = isinstance(first, Conv1D)
        outputs = {name: width_of(layer) for name, layer in layers.items()}
        inputs = first.weight.shape[0 if transposed else 1]
        bias = first.bias is not None
        if _is_router(names[0], first):
            matrix = self.weights.router(outputs, inputs, bias)
        else:
            is_head = first is self.model.get_output_embeddings()
            matrix = self.weights.linear(outputs, inputs, bias=bias, head=is_head, transposed=transposed)
        for name, layer in layers.items():
            layer.weight = no_weights()
            del self.tensors.tensors[f"{name}.weight"]
        return matrix

    def _replace_norms(self) -> None:
        """Has each RMS norm that always gets the same rows for each token run as one kernel."""
        for name, (shape, *other_shapes) in self.survey.norm_shapes.items():
            module = self.model.get_submodule(name)
            if other_shapes or NUM_TOKENS not in shape[:-1]:
                continue
            norm = rms_norm_of(module, shape[-1])
            if norm:
                placed = replace(norm, weight=self.weights.kernels.constant(norm.weight))
                module.forward = RmsNorm(self.current, placed).forward

    def _move_the_rest(self, device: torch.device) -> None:
        """Drops the weights that text never meets, and moves the others to the device."""
        model = self.model
        dtype = self.current.dtype
        config = as_mapping(model.config)
        called = {call.name for call in self.survey.linear_calls}
        for name, module in model.named_modules():
            for key, _ in list(module.named_parameters(recurse=False)):
                if is_leftover(f"{name}.{key}", config) and name not in called:
                    setattr(module, key, no_weights())
            if is_position_table(name, module):
                module.forward = partial(embed_positions, self.current, module)
            elif isinstance(module, nn.Embedding) and _is_narrower(module.weight, dtype, device):
                keep_table_narrow(module)
        for tensor in (*model.parameters(), *model.buffers()):
            is_cast = tensor.is_floating_point() and (dtype == torch.float32 or not tensor.numel())
            tensor.data = tensor.data.to(device, dtype if is_cast else tensor.dtype)


def _is_narrower(table: Tensor, dtype: torch.dtype, device: torch.device) -> bool:
    """Returns whether a CPU would have to widen this table to compute in `dtype`."""
    return device.type == "cpu" and table.itemsize < dtype.itemsize


def _fusable_layers(calls: list[LinearCall], modules: dict[str, Any]) -> list[list[str]]:
    """Returns the linear layers that the kernels take, in groups that get the same input.

    A layer stays in torch unless it always gets one row for each token, since a row decides the adapter.
    """
    odd = {call.name for call in calls if call.x.numel() != NUM_TOKENS * call.x.shape[-1]}
    num_calls = Counter(call.name for call in calls)

    def kind(call: LinearCall) -> object:
        """Returns what the layers of one matrix must have in common."""
        layer = modules[call.name]
        if num_calls[call.name] > 1 or call is calls[-1]:
            return call.name
        parent = call.name.rpartition(".")[0]
        return id(call.x), call.version, parent, layer.bias is None, type(layer), _is_router(call.name, layer)

    groups: dict[object, dict[str, None]] = {}
    for call in calls:
        if call.name not in odd:
            groups.setdefault(kind(call), {})[call.name] = None
    return [list(names) for names in groups.values()]


def _is_router(name: str, layer: Any) -> bool:
    """Returns whether a linear layer chooses or weighs experts, and so should not be rounded."""
    is_small = isinstance(layer, nn.Linear) and layer.out_features <= _MAX_ROUTER_OUTPUTS
    return is_small and _ROUTER.search(name) is not None
