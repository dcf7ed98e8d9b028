"""One forward pass over tensors. Shapes depend only on the layout's, and nothing is read back to the host."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import functional

from sagegen.kernels.interface import (
    Activation,
    Attention,
    Block,
    Convolution,
    DeltaRule,
    Gate,
    Heads,
    Norm,
    Quantized,
    Rotary,
    SpecialToken,
)
from sagegen.kernels.step import ADAPTER, POSITION, TOKEN, Ints
from sagegen.kernels.torch.forms import ExpertGroups, Experts, Forms, Lora
from sagegen.kernels.torch.layout import Layout
from sagegen.kernels.transfer import upload


def widened(dtype: torch.dtype, wide: bool) -> torch.dtype:
    """Returns the type for a layer: float32 if it is `wide` and would overflow float16, or else `dtype`."""
    if wide and dtype == torch.float16:
        return torch.float32
    return dtype


@dataclass(frozen=True)
class Unfused:
    """The weights of several layers on one input, which stay where they are. Their results are joined."""

    parts: tuple[Tensor | Quantized, ...]

    @property
    def shape(self) -> tuple[int, int]:
        """Returns the numbers of outputs and of inputs."""
        return sum(part.shape[0] for part in self.parts), self.parts[0].shape[1]


@dataclass
class TorchMatrix:
    """A linear layer on the device, with any adapters' updates to it."""

    weight: Tensor | Quantized | Unfused
    bias: Tensor | None
    dtype: torch.dtype  # of its inputs and results
    lora: Lora | None = None
    # [outputs]: rearranges each result, for weights that a script shares and that must keep their own order.
    output_order: Tensor | None = None


@dataclass
class Residual:
    """The residual stream, in float32 whatever the weights' type. The next norm does the last addition."""

    sums: Tensor
    addend: Tensor | None = None

    def settle(self) -> Tensor:
        """Does the addition that is waiting, if any, and returns the stream."""
        if self.addend is not None:
            self.sums.add_(self.addend)
            self.addend = None
        return self.sums

    def add(self, addend: Tensor) -> "Residual":
        """Leaves `addend` waiting for the next norm to add it, and returns this stream."""
        self.settle()
        self.addend = addend
        return self


class TorchOps:
    """Implements Ops and EagerOps for one step, by calling the kernels in `forms`."""

    def __init__(self, layout: Layout, cache: Tensor, states: Tensor, heads: Heads, forms: Forms) -> None:
        self.step = layout.step
        self.states = states
        self._layout = layout
        self._heads = heads
        self._forms = forms
        self._cache = cache  # [layers, keys and values, blocks, BLOCK_SIZE, heads, size]
        self._rows = layout.rows

    def inputs(self) -> tuple[Tensor, Tensor]:
        """Returns each row's token and its position."""
        return self._rows[:, TOKEN], self._rows[:, POSITION]

    def on_rows(self, rows: Ints) -> "TorchOps":
        """Returns operations whose `run` takes just these of the step's rows."""
        ops = copy.copy(self)
        ops._rows = self._rows[upload(rows, self._rows.device)]
        return ops

    def run(self, block: Block, x: Tensor) -> Tensor:
        """Returns the block's result for `x`."""
        result: Tensor = block(self, x)
        return result

    def embed(
        self, table: Tensor, scale: float = 1.0, positions: Tensor | None = None,
        special: SpecialToken | None = None,
    ) -> Residual:  # fmt: skip
        """Starts the residual stream: each token's row of `table` times `scale`, plus its position's row."""
        x = functional.embedding(self._rows[:, TOKEN], table).float()
        position_rows = None
        if positions is not None:
            position_rows = functional.embedding(self._rows[:, POSITION], positions)
        if scale != 1:
            x = x * scale
        if special:
            special.replace_in(x, self._rows[:, TOKEN])
        return Residual(x, position_rows)

    def norm(self, x: Any, norm: Norm | None, add_to: Residual | Tensor | None = None) -> Tensor | Residual:
        """Returns the normalized residual stream or product, or with no `norm` the stream itself.

        With `add_to`, `x` is a product, whose norm is added to that.
        """
        if norm is None:
            return cast(Residual, x).settle().to(self._cache.dtype)
        if add_to is not None:  # Gemma's gains take this past float16's range
            addend = self._forms.add_norm(x.view(-1, len(norm.weight)), None, norm, torch.float32)
            return add_to.add(addend.view(x.shape))
        if isinstance(x, Tensor):
            return self._forms.add_norm(x, None, norm, x.dtype)
        addend = x.addend
        x.addend = None
        return self._forms.add_norm(x.sums, addend, norm, self._cache.dtype)

    def linear(self, x: Tensor, matrix: TorchMatrix, add_to: Residual | None = None) -> Tensor | Residual:
        """Returns `x` times the matrix, with its bias and each row's adapter.

        With `add_to`, adds it to that.
        """
        out = self._multiply(x, matrix.weight, matrix.bias)
        if matrix.lora and len(x):
            self._forms.add_lora(out, x, matrix.lora, self._rows[:, ADAPTER])
        if matrix.output_order is not None:
            out = out.index_select(1, matrix.output_order)
        if add_to:
            return add_to.add(out)
        return out

    def _multiply(self, x: Tensor, weight: Tensor | Quantized | Unfused, bias: Tensor | None) -> Tensor:
        """Returns x @ weight.T + bias."""
        if isinstance(weight, Tensor):
            return functional.linear(x, weight, bias)
        if isinstance(weight, Unfused):
            out = torch.cat([self._multiply(x, part, None) for part in weight.parts], dim=1)
        else:
            if weight.order is not None:
                x = x.index_select(1, weight.order)
            out = self._forms.quantized_linear(x, weight, self._forms.dequantize)
        if bias is not None:
            out += bias
        return out

    def activate(self, x: Tensor, activation: Activation, gated: bool, wide: bool = False) -> Tensor:
        """Returns activation(x), or when gated activation(first half) * second half."""
        return self._forms.activate(x, activation, gated, widened(x.dtype, wide))

    def columns(self, x: Tensor, first: int, width: int) -> Tensor:
        """Returns a view of `width` columns, from `first` on."""
        return x[:, first : first + width]

    def gate(self, x: Tensor, gates: Tensor, activation: Gate, norm: Norm | None = None) -> Tensor:
        """Returns x * activation(gates), after any norm of each head of `x`."""
        return self._forms.apply_gates(x, gates, activation, norm)

    def store(
        self, x: Tensor, layer: int, rotary: Rotary | None = None, clip: float = 0.0,
        heads: Heads | None = None,
    ) -> None:  # fmt: skip
        """Clips and rotates `x` in place, and writes its keys and values to the layer's KV cache."""
        heads = heads or self._heads
        cache = self._layer_cache(layer, heads) if heads.keys else self._cache[layer]
        self._forms.store(x, cache, self._rows, heads, rotary, clip)

    def attend(self, x: Tensor, layer: int, attention: Attention) -> Tensor:
        """Returns the attention of the queries that start each row, over the layer's KV cache."""
        out = x.new_empty(len(x), attention.heads.queries * attention.heads.size)
        cache = self._layer_cache(layer, attention.heads)
        if self._layout.decode:
            self._forms.decode_attention(out, x, cache, self._layout.decode, attention)
        if self._layout.prefill:
            self._forms.prefill_attention(out, x, cache, self._layout.prefill, attention)
        return out

    def _layer_cache(self, layer: int, heads: Heads) -> Tensor:
        """Returns a layer's KV cache, as these heads. Narrower ones than the widest leave a part unused."""
        cache = self._cache[layer]
        if cache.shape[3:] == (heads.keys, heads.size):
            return cache
        narrowed: Tensor = cache.flatten(3)[..., : heads.keys * heads.size].unflatten(3, (heads.keys, -1))
        return narrowed

    def convolve(self, x: Tensor, layer: int, convolution: Convolution) -> Tensor:
        """Returns the convolution over each sequence, and advances that layer of its state."""
        states = self.states[layer, :, : convolution.state_size]
        return self._forms.convolve(x, states, self._rows, convolution)

    def delta_rule(self, x: Tensor, gates: Tensor, layer: int, rule: DeltaRule) -> Tensor:
        """Returns the gated delta rule over each sequence, and advances that layer of its state."""
        return self._forms.delta_rule(x, gates, self.states[layer, :, -rule.state_size :], self._rows, rule)

    def route(
        self, scores: Tensor, num_chosen: int, renormalize: bool, scales: Tensor | None = None
    ) -> Tensor:
        """Returns the weights of each row's best experts, and then their numbers."""
        if renormalize:
            best, experts = scores.topk(num_chosen)
            weights = best.softmax(1, dtype=torch.float32)
        else:
            weights, experts = scores.softmax(1, dtype=torch.float32).topk(num_chosen)
        if scales is not None:
            weights *= scales[experts]
        return torch.cat([weights, experts], dim=1)

    def experts(
        self, x: Tensor, routes: Tensor, up: Experts, activate: Callable[[Tensor], Tensor], down: Experts,
        add_to: Residual | None = None,
    ) -> Tensor | Residual:  # fmt: skip
        """Returns the weighted sum of down(activate(up(x))) over each row's experts, or adds it to that."""
        weights, chosen = routes.chunk(2, dim=1)
        choices = ExpertGroups.of(chosen, up.count)
        hidden = activate(self._forms.expert_linear(x, up, choices))
        products = self._forms.expert_linear(hidden.contiguous(), down, choices)
        by_token = products.view(*weights.shape, down.outputs)
        out = (weights[:, None].to(x.dtype) @ by_token).squeeze(1)
        if add_to:
            return add_to.add(out)
        return out

    def outputs(self, x: Tensor | Residual) -> Tensor | Residual:
        """Returns the rows that need logits. Every later operation works on those."""
        selected = self._layout.selected
        if selected is None:
            return x
        self._rows = self._layout.rows[selected]
        if isinstance(x, Tensor):
            return x[selected]
        selection = Residual(x.sums[selected])
        if x.addend is not None:
            selection.addend = x.addend[selected]
        return selection

    def scale(self, x: Residual, factor: float) -> Residual:
        """Multiplies the residual stream in place, and returns it."""
        x.settle().mul_(factor)
        return x

    def softcap(self, x: Tensor, limit: float) -> Tensor:
        """Returns limit * tanh(x / limit), in float32."""
        return x.float().div_(limit).tanh_().mul_(limit)
