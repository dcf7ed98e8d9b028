"""Hands a tuned model its weights: checked, fused, with adapters applied, and placed by its kernels."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from sagegen.kernels.interface import Convolution, Kernels, Matrix, Norm, Quantized
from sagegen.kernels.torch.ops import widened
from sagegen.models.checkpoint import Checkpoint
from sagegen.models.config import Config
from sagegen.models.lora import Adapters, Shape, Updates
from sagegen.models.lora_slots import LoraSlots
from sagegen.models.lora_targets import HEADS
from sagegen.models.plan import Plan
from sagegen.models.quantization.rounding import quantize
from sagegen.models.quantization.saved import read_mxfp4, read_saved
from sagegen.models.quantization.schemes import WEIGHT_NAMES
from sagegen.models.runner import UnsupportedError
from sagegen.models.tensor_names import is_leftover
from sagegen.models.unused import check_none_unused


def check_plain_lora(adapters: Adapters) -> None:
    """Raises UnsupportedError for an adapter that is more than the kernels' low-rank updates."""
    for adapter in adapters.all():
        feature = adapter.beyond_plain_lora()
        if feature:
            raise UnsupportedError(f"an adapter has {feature}")


class Weights:
    """Reads a checkpoint's layers by name, and returns each in the form that the kernels run."""

    def __init__(self, checkpoint: Checkpoint, adapters: Adapters, kernels: Kernels, plan: Plan) -> None:
        self.kernels = kernels
        self.window = plan.window
        self._checkpoint = checkpoint
        self._adapters = adapters
        self._scheme = plan.scheme
        self._device = torch.device(plan.device)
        self._dtype = getattr(torch, plan.dtype)
        self._quantize: str = plan.settings.quantize  # what is rounded here, before the kernels get it
        is_rounded_by_kernels = kernels.packs_weights and self._quantize != "nf4"
        if plan.scheme or is_rounded_by_kernels:
            self._quantize = "none"
        self._tables: dict[str, Tensor] = {}
        self._tied: dict[str, str] = {}  # a weight that `first_saved` passed over, and the one that it took
        self._renaming = ("", "")  # how the family's names start, and how the checkpoint's do instead
        self.slots = LoraSlots(kernels, self._device)
        check_plain_lora(adapters)

    def has(self, name: str) -> bool:
        """Returns whether the checkpoint holds this tensor."""
        return self._saved_name(name) in self._checkpoint.shapes

    def language_model(self) -> str:
        """Returns the name to read the layers under, where a checkpoint may wrap them with its eyes.

        An adapter names them as the class did that it was trained on: the wrapper, or more often the text's.
        """
        wrapped = "model.language_model"
        if not self._checkpoint.names_under(wrapped):
            return "model"
        if any(name.startswith(wrapped) for adapter in self._adapters.all() for name in adapter.modules()):
            return wrapped
        self.rename("model", wrapped)
        return "model"

    def rename(self, module: str, saved: str) -> None:
        """Finds the tensors of `module` under the name `saved`. Adapters still call it `module`."""
        self._renaming = f"{module}.", f"{saved}."

    def first_saved(self, *modules: str) -> str:
        """Returns the first of these tied modules whose weight was saved, or the very first if none was.

        A checkpoint usually keeps only one. `check_all_used` compares any others with it.
        """
        saved = [module for module in modules if any(self.has(f"{module}.{kind}") for kind in WEIGHT_NAMES)]
        if not saved:
            return modules[0]
        for other in saved[1:]:
            self._tied[self._saved_name(f"{other}.weight")] = self._saved_name(f"{saved[0]}.weight")
        return saved[0]

    def skip(self, name: str) -> None:
        """Marks a tensor as used without reading it. It is one that transformers loads and never uses."""
        self._checkpoint.unread.discard(self._saved_name(name))

    def read(self, name: str, *shape: int) -> Tensor:
        """Returns a tensor of floats as it was saved, after checking that it has this shape."""
        if not self.has(name):
            raise UnsupportedError(f"the checkpoint has no {name}")
        name = self._saved_name(name)
        self._checkpoint.check_shape(name, self._checkpoint.shapes[name], shape)
        tensor = self._checkpoint.read(name)
        if tensor.itemsize == 1:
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
        """Reads an RMS norm, or a `centered` one, with no bias. Its gain is weight * scale + offset."""
        gain = self.read(f"{module}.weight", width).float() * scale + offset
        return Norm(self.kernels.constant(gain), eps, centered)

    def layer_norm(self, module: str, width: int, eps: float = 1e-5, *, replaces: bool = False) -> Norm:
        """Reads torch's LayerNorm, with its bias. If it `replaces`, its result is the new residual stream."""
        bias = self.kernels.constant(self.read(f"{module}.bias", width))
        return replace(self.norm(module, width, eps, centered=True), bias=bias, replaces=replaces)

    def convolution(
        self, module: str, channels: int, taps: int, *, bias: bool = False, activates: bool = False
    ) -> Convolution:
        """Reads a causal convolution of each channel alone."""
        if taps < 2:
            raise UnsupportedError("its convolution has one tap")
        filters = self.kernels.constant(self.read(f"{module}.weight", channels, 1, taps)[:, 0].T)
        biases = self.kernels.constant(self.read(f"{module}.bias", channels)) if bias else None
        return Convolution(filters, biases, activates)

    def embedding(self, module: str, rows: int, width: int) -> Tensor:
        """Reads a table of token embeddings."""
        if module in self._tables:
            return self._tables[module]
        table = self.kernels.table(self.read(f"{module}.weight", rows, width))
        if not self.kernels.packs_weights:  # a tied head shares this copy
            self._tables[module] = table
        return table

    def head(self, module: str, vocabulary: int, inputs: int, bias: bool | Tensor = False) -> Matrix:
        """Reads the linear layer that gives the logits."""
        return self.linear({module: vocabulary}, inputs, bias=bias, head=True)

    def linear(
        self,
        outputs: Mapping[str, int],
        inputs: int,
        *,
        bias: bool | Tensor = False,
        wide: bool = False,
        head: bool = False,
        transposed: bool = False,
        orders: Mapping[str, Tensor] = {},
    ) -> Matrix:
        """Reads the linear layers in `outputs` (module -> width) as one matrix, their results side by side.

        `bias` is True to read each layer's own, or else a tensor for all. As in transformers, quantizing
        leaves out a `wide` layer and the `head`. A `transposed` layer was saved as [inputs, outputs].
        `orders` rearranges the outputs of some layers.
        """
        shapes = {module: (width, inputs) for module, width in outputs.items()}
        rounds = self._quantize != "none" and not (wide or head)
        parts = []
        biases = [bias] if isinstance(bias, Tensor) else []
        for module, shape in shapes.items():
            part = self._read_weight(module, shape, wide, transposed)
            if rounds and isinstance(part, Tensor):
                part = quantize(part.to(self._device), self._quantize)
            if module in orders:
                part = part[orders[module]]
            parts.append(part)
            if bias is True:
                order = orders.get(module, slice(None))
                biases.append(self.read(f"{module}.bias", outputs[module])[order])
        fused_bias = torch.cat(biases) if biases else None
        matrix = self._make_matrix(dict(zip(shapes, parts, strict=True)), fused_bias, wide, head)
        self._stack_adapters(matrix, shapes, orders, wide)
        return matrix

    def router(self, outputs: Mapping[str, int], inputs: int, bias: bool = False) -> Matrix:
        """Reads small linear layers as one matrix that is never rounded, such as a mixture's router."""
        shapes = {module: (width, inputs) for module, width in outputs.items()}
        parts = [self.layer_weight(module, shape) for module, shape in shapes.items()]
        fused_bias = None
        if bias:
            fused_bias = torch.cat([self.read(f"{module}.bias", width) for module, width in outputs.items()])
        matrix = self.kernels.router(_fuse(parts), fused_bias)
        self._stack_adapters(matrix, shapes, {}, wide=False)
        return matrix

    def experts(self, parts: Iterable[Tensor | Quantized], count: int, bias: Tensor | None = None) -> Matrix:
        """Returns the same layer of `count` experts as one matrix. `parts` are its outputs in turn."""
        rounded = []
        for part in parts:
            if self._quantize != "none" and isinstance(part, Tensor):
                part = quantize(part.to(self._device).contiguous(), self._quantize)
            rounded.append(part)
        weight = _fuse(rounded)
        if isinstance(weight, Quantized) and weight.order is not None:
            raise UnsupportedError("its experts were quantized with act-order")
        return self.kernels.experts(weight, bias, count)

    def layer_weight(self, module: str, shape: Shape) -> Tensor | Quantized:
        """Reads a linear layer's weight [outputs, inputs], quantized if it was saved so."""
        return self._read_weight(module, shape, wide=False, transposed=False)

    def mxfp4(self, name: str, count: int, shape: Shape) -> Quantized:
        """Reads the same layer of `count` experts, which was saved in MXFP4 under that name."""
        return read_mxfp4(self._checkpoint, name, count, shape, self._device)

    def rope_frequencies(self, computed: Tensor) -> Tensor:
        """Returns the frequencies that the model turns by, given those that its config makes."""
        return computed

    def check_all_used(self, config: Config) -> None:
        """Raises unless the model, once it is built, has taken all of the checkpoint and of each adapter."""
        self._check_tied()
        check_none_unused(self._checkpoint, config, sorted(self._checkpoint.unread))

        layers = set(self.slots.shapes)
        if not any(layer.endswith(HEADS) for layer in layers):  # it is tied, and has the embeddings' name
            layers.add(HEADS[0])
        for adapter in self._adapters.all():
            # Training often adapts the parts that see images too, which text never meets.
            unused = {
                name for name in adapter.modules() - self.slots.shapes.keys() if not is_leftover(name, {})
            }
            if unused:
                raise UnsupportedError(f"an adapter changes {min(unused)}")
            adapter.check_complete(layers)

    def _check_tied(self) -> None:
        """Raises UnsupportedError if a weight that was passed over differs from the one it is tied to."""
        checkpoint = self._checkpoint
        for name in checkpoint.unread & self._tied.keys():
            if not torch.equal(checkpoint.read(name), checkpoint.read(self._tied[name])):
                raise UnsupportedError(f"its {name} differs from {self._tied[name]}")

    def _make_matrix(
        self, parts: Mapping[str, Tensor | Quantized], bias: Tensor | None, wide: bool, head: bool
    ) -> Matrix:
        """Fuses the weights of these layers, and returns them in the kernels' form."""
        return self.kernels.matrix(_fuse(list(parts.values())), bias, wide, head)

    def _saved_name(self, name: str) -> str:
        """Returns the checkpoint's name for a tensor. A model saved without its head lacks the first part."""
        name = self._renamed(name)
        if name in self._checkpoint.shapes:
            return name
        return name.partition(".")[2]

    def _renamed(self, name: str) -> str:
        """Returns a name as `rename` has changed it."""
        start, saved_start = self._renaming
        if name.startswith(start):
            return saved_start + name.removeprefix(start)
        return name

    def _read_weight(self, module: str, shape: Shape, wide: bool, transposed: bool) -> Tensor | Quantized:
        """Reads a layer's weight [outputs, inputs]: quantized as it was saved, or with any merged adapter."""
        if self._scheme:
            saved = read_saved(self._checkpoint, self._scheme, self._renamed(module), shape, self._device)
            if saved is not None:
                return saved

        outputs, inputs = shape
        if transposed:
            weight = self.read(f"{module}.weight", inputs, outputs).T.contiguous()
        elif module in self._tables:
            weight = self._tables[module]
        else:
            weight = self.read(f"{module}.weight", outputs, inputs)
        if self._adapters.merged:
            update = self._adapters.merged.read_update(module, shape)
            if update:
                down, up = update
                weight = torch.addmm(weight.cpu().float(), up.T, down)
        if wide or self._dtype == torch.float32:
            return weight
        return weight.to(self._dtype)

    def _stack_adapters(
        self, matrix: Matrix, shapes: Mapping[str, Shape], orders: Mapping[str, Tensor], wide: bool
    ) -> None:
        """Gives a new matrix its part of each adapter that requests can choose."""
        dtype = torch.float32 if self.kernels.packs_weights else widened(self._dtype, wide)
        self.slots.track(matrix, shapes, orders, dtype.itemsize, self._read_updates(shapes))

    def _read_updates(self, shapes: Mapping[str, Shape]) -> dict[int, Updates]:
        """Reads each adapter's updates to these layers, by the adapter's number."""
        numbered = enumerate(self._adapters.selectable, 1)
        return {number: adapter.read_updates(shapes) for number, adapter in numbered}


def _fuse(parts: Sequence[Tensor | Quantized]) -> Tensor | Quantized:
    """Joins layers' weights along their outputs. Raises UnsupportedError unless all are quantized alike."""
    if len(parts) == 1:
        return parts[0]
    quantized = [part for part in parts if isinstance(part, Quantized)]
    if not quantized:
        return torch.cat([part for part in parts if isinstance(part, Tensor)])
    first = quantized[0]
    kinds = {(part.format, part.group) for part in quantized}
    same_order = all(_input_order(part) == _input_order(first) for part in quantized)
    if len(quantized) < len(parts) or len(kinds) > 1 or not same_order:
        raise UnsupportedError("layers that are fused were not quantized alike")
    zeros = None
    if any(part.zeros is not None for part in quantized):
        zeros = torch.cat([_zero_points(part) for part in quantized])
    levels = torch.cat([part.levels for part in quantized])
    scales = torch.cat([part.scales for part in quantized])
    return replace(first, levels=levels, scales=scales, zeros=zeros)


def _input_order(weight: Quantized) -> list[int]:
    """Returns the input that each column of the weight takes, or an empty list if they are in turn."""
    if weight.order is None:
        return []
    return weight.order.tolist()


def _zero_points(weight: Quantized) -> Tensor:
    """Returns the weight's zero points, which are all 0 if it was saved with none."""
    if weight.zeros is None:
        return 0 * weight.scales
    return weight.zeros
