"""Hands a tuned model its weights: checked, fused, with adapters applied, and placed by its kernels."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from sagegen.kernels.interface import Kernels, Matrix, Norm, Quantized
from sagegen.kernels.torch.ops import widened
from sagegen.models.checkpoint import Checkpoint
from sagegen.models.config import Config
from sagegen.models.lora import Adapters
from sagegen.models.lora_slots import LoraSlots
from sagegen.models.lora_targets import HEADS
from sagegen.models.plan import Plan
from sagegen.models.quantization.rounding import quantize
from sagegen.models.quantization.saved import WEIGHT_NAMES, read_saved
from sagegen.models.runner import UnsupportedError
from sagegen.models.unused import check_none_unused


class Weights:
    def __init__(self, checkpoint: Checkpoint, adapters: Adapters, kernels: Kernels, plan: Plan) -> None:
        self.kernels = kernels
        self._checkpoint, self._adapters, self._scheme = checkpoint, adapters, plan.scheme
        rounded_by_kernels = kernels.packs_weights and plan.settings.quantize != "nf4"
        self._quantize = "none" if plan.scheme or rounded_by_kernels else plan.settings.quantize
        self._device, self._dtype = torch.device(plan.device), getattr(torch, plan.dtype)
        self.window = plan.window
        self._tables: dict[str, Tensor] = {}
        self._tied: dict[str, str] = {}  # a saved weight that `first` passed over, and the one that it took
        self.slots = LoraSlots(kernels, self._device)
        for adapter in adapters.all():
            if feature := adapter.beyond_plain_lora():
                raise UnsupportedError(f"an adapter has {feature}")

    def has(self, name: str) -> bool:
        return self._saved(name) in self._checkpoint.shapes

    def first(self, *modules: str) -> str:
        """The first of these that was saved: a checkpoint keeps one of several tied weights."""
        saved = [module for module in modules if any(self.has(f"{module}.{kind}") for kind in WEIGHT_NAMES)]
        if not saved:
            return modules[0]
        for other in saved[1:]:
            self._tied[self._saved(f"{other}.weight")] = self._saved(f"{saved[0]}.weight")
        return saved[0]

    def skip(self, name: str) -> None:
        """Notes a tensor that transformers loads and never uses."""
        self._checkpoint.unread.discard(self._saved(name))

    def read(self, name: str, *shape: int) -> Tensor:
        if not self.has(name):
            raise UnsupportedError(f"the checkpoint has no {name}")
        name = self._saved(name)
        self._checkpoint.check_shape(name, self._checkpoint.shapes[name], shape)
        if (tensor := self._checkpoint.read(name)).itemsize == 1:
            raise UnsupportedError(f"{name} is quantized")
        return tensor

    def norm(
        self,
        module: str,
        width: int,
        eps: float,
        *,
        centered: bool = False,
        scale: float = 1,
        offset: float = 0,
    ) -> Norm:
        gain = self.read(f"{module}.weight", width).float() * scale + offset
        return Norm(self.kernels.constant(gain), eps, centered)

    def layer_norm(self, module: str, width: int, eps: float = 1e-5, *, replaces: bool = False) -> Norm:
        """torch's LayerNorm, with its bias."""
        bias = self.kernels.constant(self.read(f"{module}.bias", width))
        return replace(self.norm(module, width, eps, centered=True), bias=bias, replaces=replaces)

    def table(self, module: str, rows: int, width: int) -> Tensor:
        if module in self._tables:
            return self._tables[module]
        table = self.kernels.table(self.read(f"{module}.weight", rows, width))
        if not self.kernels.packs_weights:  # a tied head shares this copy
            self._tables[module] = table
        return table

    def head(self, module: str, vocabulary: int, inputs: int, bias: bool | Tensor = False) -> Matrix:
        return self.linear({module: vocabulary}, inputs, bias, head=True)

    def linear(
        self, outputs: Mapping[str, int], inputs: int, bias: bool | Tensor = False, *, wide: bool = False,
        head: bool = False, transposed: bool = False, orders: Mapping[str, Tensor] = {},
    ) -> Matrix:  # fmt: skip
        """One matrix for the layers in `outputs` (module -> width), their results side by side.

        As in transformers, quantizing leaves out a `wide` layer and the `head`.
        A `transposed` one was saved as [inputs, outputs]. `orders` rearranges the outputs of some.
        """
        parts, biases = [], [bias] if isinstance(bias, Tensor) else []
        shapes = {module: (width, inputs) for module, width in outputs.items()}
        for module, shape in shapes.items():
            order = orders.get(module, slice(None))
            part = None
            if self._scheme:
                part = read_saved(self._checkpoint, self._scheme, module, shape, self._device)
            if part is None:
                part = self._weight(module, shape, wide, transposed)
            if isinstance(part, Tensor) and not (wide or head or self._quantize == "none"):
                part = quantize(part.to(self._device), self._quantize)
            parts.append(part[order] if module in orders else part)
            if bias is True:
                biases.append(self.read(f"{module}.bias", shape[0])[order])
        matrix = self.kernels.matrix(_fuse(parts), torch.cat(biases) if biases else None, wide, head)
        bundled = {
            slot: {module: one for module, shape in shapes.items() if (one := adapter.update(module, shape))}
            for slot, adapter in enumerate(self._adapters.selectable, 1)
        }
        dtype = torch.float32 if self.kernels.packs_weights else widened(self._dtype, wide)
        self.slots.track(matrix, shapes, orders, dtype.itemsize, bundled)
        return matrix

    def check_all_used(self, config: Config) -> None:
        """Once the model is built: it must have taken all of the checkpoint and of each adapter."""
        checkpoint = self._checkpoint
        for name in checkpoint.unread & self._tied.keys():
            if not torch.equal(checkpoint.read(name), checkpoint.read(self._tied[name])):
                raise UnsupportedError(f"its {name} differs from {self._tied[name]}")
        check_none_unused(checkpoint, config, sorted(checkpoint.unread))

        layers = set(self.slots.shapes)
        if not any(layer.endswith(HEADS) for layer in layers):  # it is tied, and has the embeddings' name
            layers.add(HEADS[0])
        for adapter in self._adapters.all():
            if unused := adapter.modules() - self.slots.shapes.keys():
                raise UnsupportedError(f"an adapter changes {min(unused)}")
            adapter.check_complete(layers)

    def _saved(self, name: str) -> str:
        """Some checkpoints lack the first part of each name, such as one that was saved without its head."""
        return name if name in self._checkpoint.shapes else name.partition(".")[2]

    def _weight(self, module: str, shape: tuple[int, int], wide: bool, transposed: bool) -> Tensor:
        if transposed:
            weight = self.read(f"{module}.weight", *shape[::-1]).T.contiguous()
        else:
            weight = self._tables[module] if module in self._tables else self.read(f"{module}.weight", *shape)
        if self._adapters.merged and (update := self._adapters.merged.update(module, shape)):
            weight = torch.addmm(weight.cpu().float(), update[1].T, update[0])
        return weight if wide or self._dtype == torch.float32 else weight.to(self._dtype)


def _fuse(parts: Sequence[Tensor | Quantized]) -> Tensor | Quantized:
    if len(parts) == 1:
        return parts[0]
    quantized = [part for part in parts if isinstance(part, Quantized)]
    if not quantized:
        return torch.cat([part for part in parts if isinstance(part, Tensor)])
    first = quantized[0]
    kinds = {(part.format, part.group) for part in quantized}
    same_order = all(_order(part) == _order(first) for part in quantized)
    if len(quantized) < len(parts) or len(kinds) > 1 or not same_order:
        raise UnsupportedError("layers that are fused were not quantized alike")
    zeros = None
    if any(part.zeros is not None for part in quantized):
        zeros = torch.cat([0 * part.scales if part.zeros is None else part.zeros for part in quantized])
    levels = torch.cat([part.levels for part in quantized])
    scales = torch.cat([part.scales for part in quantized])
    return replace(first, levels=levels, scales=scales, zeros=zeros)


def _order(weight: Quantized) -> list[int]:
    return [] if weight.order is None else weight.order.tolist()
