"""One forward pass over tensors. Shapes depend only on the layout's, and nothing is read back to the host."""

from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import functional

from sagegen.kernels.interface import Activation, Attention, Heads, Norm, Quantized, Rotary
from sagegen.kernels.step import ADAPTER, POSITION, TOKEN
from sagegen.kernels.torch.forms import Forms, Lora
from sagegen.kernels.torch.layout import Layout


def widened(dtype: torch.dtype, wide: bool) -> torch.dtype:
    return torch.float32 if wide and dtype == torch.float16 else dtype


@dataclass
class TorchMatrix:
    weight: Tensor | Quantized
    bias: Tensor | None
    dtype: torch.dtype  # of its inputs and results
    lora: Lora | None = None


@dataclass
class Residual:
    """The residual stream, in float32 whatever the weights' type. The next norm does the last addition."""

    sums: Tensor
    addend: Tensor | None = None

    def settled(self) -> Tensor:
        if self.addend is not None:
            self.sums, self.addend = self.sums.add_(self.addend), None
        return self.sums

    def add(self, addend: Tensor) -> "Residual":
        self.sums, self.addend = self.settled(), addend
        return self


class TorchOps:
    """Implements Ops."""

    def __init__(self, layout: Layout, cache: Tensor, heads: Heads, forms: Forms) -> None:
        self._layout, self._heads, self._forms = layout, heads, forms
        self._cache = cache  # [layers, keys and values, blocks, BLOCK_SIZE, heads, size]
        self._rows = layout.rows

    def embed(self, table: Tensor, scale: float = 1.0, positions: Tensor | None = None) -> Residual:
        x = functional.embedding(self._rows[:, TOKEN], table).float()
        placed = None if positions is None else functional.embedding(self._rows[:, POSITION], positions)
        return Residual(x if scale == 1 else x * scale, placed)

    def norm(self, x: Any, norm: Norm | None, add_to: Residual | None = None) -> Tensor | Residual:
        if norm is None:
            return cast(Residual, x).settled().to(self._cache.dtype)
        if add_to:  # Gemma's gains take this past float16's range
            return add_to.add(self._forms.add_norm(x, None, norm, torch.float32))
        addend, x.addend = x.addend, None
        return self._forms.add_norm(x.sums, addend, norm, self._cache.dtype)

    def linear(self, x: Tensor, matrix: TorchMatrix, add_to: Residual | None = None) -> Tensor | Residual:
        if isinstance(matrix.weight, Quantized):
            ordered = x if matrix.weight.order is None else x.index_select(1, matrix.weight.order)
            out = self._forms.quantized_linear(ordered, matrix.weight, self._forms.dequantize)
            if matrix.bias is not None:
                out += matrix.bias
        else:
            out = functional.linear(x, matrix.weight, matrix.bias)
        if matrix.lora and len(x):
            self._forms.add_lora(out, x, matrix.lora, self._rows[:, ADAPTER])
        return add_to.add(out) if add_to else out

    def activate(self, x: Tensor, activation: Activation, gated: bool, wide: bool = False) -> Tensor:
        return self._forms.activate(x, activation, gated, widened(x.dtype, wide))

    def store(self, x: Tensor, layer: int, rotary: Rotary | None = None, clip: float = 0.0) -> None:
        self._forms.store(x, self._cache[layer], self._rows, self._heads, rotary, clip)

    def attend(self, x: Tensor, layer: int, attention: Attention) -> Tensor:
        out = x.new_empty(len(x), attention.heads.queries * attention.heads.size)
        if self._layout.decode:
            self._forms.decode_attention(out, x, self._cache[layer], self._layout.decode, attention)
        if self._layout.prefill:
            self._forms.prefill_attention(out, x, self._cache[layer], self._layout.prefill, attention)
        return out

    def outputs(self, x: Tensor | Residual) -> Tensor | Residual:
        selected = self._layout.selected
        if selected is None:
            return x
        self._rows = self._layout.rows[selected]
        if isinstance(x, Tensor):
            return x[selected]
        return Residual(x.sums[selected], None if x.addend is None else x.addend[selected])

    def softcap(self, x: Tensor, limit: float) -> Tensor:
        return x.float().div_(limit).tanh_().mul_(limit)
