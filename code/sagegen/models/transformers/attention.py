"""The attention that transformers' layers call: paged, over a step's packed tokens."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig

from sagegen.kernels.interface import Attention, EagerOps, Ops, Rows
from sagegen.models.transformers.layers import as_rows, as_type

PAGED = "sagegen"  # it has no function for masks, so transformers makes none
SURVEYED = "sagegen_survey"
_Function = Callable[..., Tensor]
_functions: ContextVar[tuple[_Function, ...]] = ContextVar("attention, and any maker of masks")


def call_attention(module: Any, *arguments: Any, **options: Any) -> tuple[Tensor, None]:
    """Implements transformers' interface, with the function that `attending_with` was given."""
    return _functions.get()[0](*arguments, **options), None


AttentionInterface.register(PAGED, call_attention)
AttentionInterface.register(SURVEYED, call_attention)
AttentionMaskInterface.register(SURVEYED, lambda **options: _functions.get()[1](**options))


def use_attention(model: torch.nn.Module, name: str) -> None:
    """Has every layer of the model take the attention that transformers knows by that name."""
    for module in model.modules():
        config = getattr(module, "config", None)
        if isinstance(config, PreTrainedConfig):
            config._attn_implementation_internal = name


@contextmanager
def attending_with(*functions: _Function) -> Iterator[None]:
    """Sends the `with` block's calls of attention to the first function, and those for masks to the next."""
    token = _functions.set(functions)
    try:
        yield
    finally:
        _functions.reset(token)


@dataclass(frozen=True)
class AttentionCall:
    """One of the calls of attention in a forward pass."""

    attention: Attention
    layer: int  # of the KV cache
    stores: bool  # or else it reads the keys and values of an earlier call

    def run(self, ops: EagerOps, query: Tensor, key: Tensor, value: Tensor, dtype: torch.dtype) -> Tensor:
        """Takes tensors of [1, heads, tokens, size], and returns [1, tokens, heads, the values' size].

        Latent attention has narrower values than keys, and those are padded.
        """
        heads = self.attention.heads
        value_size = value.shape[3]
        x = query.transpose(1, 2)
        if self.stores:
            if value_size != heads.size:
                value = pad(value, (0, heads.size - value_size))
            x = torch.cat([x, key.transpose(1, 2), value.transpose(1, 2)], dim=2)
        rows = as_rows(x, x.shape[2] * heads.size, dtype)
        out = ops.run(self._attend, rows).view(1, -1, heads.queries, heads.size)
        if value_size != heads.size:
            out = out[..., :value_size].contiguous()
        return as_type(out, query.dtype)

    def _attend(self, ops: Ops[Rows], x: Rows) -> Rows:
        if self.stores:
            ops.store(x, self.layer, heads=self.attention.heads)
        return ops.attend(x, self.layer, self.attention)
