"""Finds out which keys a model's masks let a query see, also far beyond the survey's few tokens."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class _LikeTheLastToken(TorchFunctionMode):
    """Gives later tokens the entry of the survey's last, in what a mask looks up: such as a token's image."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.__getitem__ and args[0].ndim == 2 and isinstance(args[1], tuple):
            table, (row, tokens) = args
            return table[row, tokens.clamp_max(table.shape[1] - 1)]
        return function(*args, **kwargs or {})


def window_of(mask_function: Callable[..., Tensor], local_size: int | None, max_positions: int) -> int | None:
    """Returns the sliding window of one of transformers' mask functions, or 0 if it hides no earlier key.

    Returns None for any other pattern within `max_positions`, such as attention in chunks.
    """
    window = local_size or max_positions
    keys = torch.arange(max_positions)
    zero = keys[:1]
    for position in {0, 1, window - 1, window, window + 1, max_positions - 1}:
        if position >= max_positions:
            continue
        with _LikeTheLastToken():
            is_visible = mask_function(zero, zero, keys[position : position + 1], keys)
        if not torch.equal(is_visible.expand(max_positions), (keys <= position) & (keys > position - window)):
            return None
    return window if window < max_positions else 0
