"""What a model's linear layers, norms, experts and embeddings do in place of their own `forward`."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from sagegen.kernels.interface import Block, EagerOps, Matrix, Norm, Ops, Rows
from sagegen.models.weights import Weights


class Current:
    """What a model's layers share: the operations of the step that is running."""

    ops: EagerOps
    is_plain = False  # the step is one whole sequence, and the model's own attention and recurrence run

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype  # that the kernels take


def width_of(layer: Any) -> int:
    """Returns the number of outputs of a linear layer: torch's, or GPT-2's Conv1D."""
    return int(layer.out_features if isinstance(layer, nn.Linear) else layer.nf)


def as_type(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns `x` in that type. With cold caches, even a needless `to` takes microseconds."""
    return x if x.dtype == dtype else x.to(dtype)


def as_rows(x: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    """Returns `x` as the kernels take it: contiguous rows of that width."""
    return as_type(x, dtype).contiguous().view(-1, width)


def run_block(current: Current, block: Block, x: Tensor) -> Tensor:
    """Runs a block of the kernels' operations on a tensor of any shape, along its last dimension."""
    *shape, width = x.shape
    out = current.ops.run(block, as_rows(x, width, current.dtype))
    return as_type(out.view(*shape, out.shape[1]), x.dtype)


class FusedLinear:
    """Linear layers that take the same input, as one matrix. The first one's call computes them all."""

    def __init__(self, current: Current, matrix: Matrix, widths: list[int]) -> None:
        self._current = current
        self._matrix = matrix
        self._widths = widths
        self._results: dict[int, Tensor] = {}  # those that are yet to be asked for

    def forward(self, number: int, x: Tensor) -> Tensor:
        """Returns the result of the layer that has this place among them."""
        if number == 0:
            out = run_block(self._current, self._multiply, x)
            if len(self._widths) == 1:
                return out
            self._results = dict(enumerate(out.split_with_sizes(self._widths, -1)))
        return self._results.pop(number).contiguous()

    def _multiply(self, ops: Ops[Rows], x: Rows) -> Rows:
        return ops.linear(x, self._matrix)


@dataclass(frozen=True)
class RmsNorm:
    """An RMS norm in one kernel."""

    current: Current
    norm: Norm

    def forward(self, *arguments: Tensor, **named: Tensor) -> Tensor:
        """Returns the norm of a tensor, in its own type: a float32 stream may exceed float16's range."""
        (x,) = (*arguments, *named.values())
        return self.current.ops.run(self._normalize, as_rows(x, x.shape[-1], x.dtype)).view(x.shape)

    def _normalize(self, ops: Ops[Rows], x: Rows) -> Rows:
        return ops.norm(x, self.norm)


def keep_output_rows(current: Current, head: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    """Returns the rows of the head's input that need logits. It is a hook, which runs before the head."""
    (x,) = inputs
    return current.ops.outputs(x[0])[None]


def is_position_table(name: str, module: nn.Module) -> bool:
    """Returns whether a module is a table of positions. Many of those ignore or shift `position_ids`."""
    return isinstance(module, nn.Embedding) and name.endswith((".embed_positions", ".position_embeddings"))


def embed_positions(current: Current, table: Any, *arguments: Any, **options: Any) -> Tensor:
    """Returns a table's rows for the step's own positions.

    BART's positions start at an offset. RoBERTa's start after the row that its padding token takes.
    """
    if current.is_plain:
        rows: Tensor = type(table).forward(table, *arguments, **options)
        return rows
    tokens, positions = current.ops.inputs()
    padding = table.padding_idx
    if padding is None:
        positions = positions + getattr(table, "offset", 0)
    else:
        positions = torch.where(tokens == padding, padding, positions + padding + 1)
    return nn.functional.embedding(positions[None], table.weight)


@dataclass(frozen=True)
class Experts:
    """A module that follows transformers' interface for experts."""

    current: Current
    up: Matrix
    activate: Any  # the module's own
    down: Matrix

    @classmethod
    def of(cls, current: Current, module: Any, weights: Weights) -> "Experts":
        """Hands the module's weights to the kernels, and empties them."""

        def take(name: str) -> Matrix:
            saved = getattr(module, name).detach()
            bias = getattr(module, f"{name}_bias").detach().flatten() if module.has_bias else None
            setattr(module, name, no_weights())
            return weights.experts(saved.mT if module.is_transposed else saved, len(saved), bias)

        if module.has_gate:
            return cls(current, take("gate_up_proj"), module._apply_gate, take("down_proj"))
        return cls(current, take("up_proj"), module.act_fn, take("down_proj"))

    def forward(self, *arguments: Tensor, **named: Tensor) -> Tensor:
        """Takes the rows, their experts and those experts' weights. Models name the three differently."""
        x, chosen, weights = (*arguments, *named.values())
        routes = torch.cat([weights.float(), chosen.float()], dim=1)
        rows = x.to(self.current.dtype).contiguous()
        return self.current.ops.experts(rows, routes, self.up, self.activate, self.down).to(x.dtype)


def no_weights() -> nn.Parameter:
    """Returns what a module keeps of a weight that the kernels have. Code may still ask it for its type."""
    return nn.Parameter(torch.empty(0), requires_grad=False)


class _NarrowEmbedding(nn.Embedding):
    """Gives float32 rows from a 16-bit table, which stays mapped from its file."""

    table: Tensor

    def forward(self, input: Tensor) -> Tensor:
        return self.table[input].float()


def keep_table_narrow(module: nn.Embedding) -> None:
    """Spares an embedding's table from becoming float32. A subclass still scales the rows in its own way."""
    table = module.weight.detach()
    module.weight = no_weights()
    own_class = type(module)
    if own_class is nn.Embedding:
        module.__class__ = _NarrowEmbedding
    else:
        module.__class__ = type(own_class.__name__, (own_class, _NarrowEmbedding), {})
    module.table = table
