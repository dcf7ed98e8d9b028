"""Attention caches of several sequences in one padded batch.

A batch is never changed once made, so a fork shares its parent's row and a failed step can be run again.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import DynamicCache


@dataclass(frozen=True, eq=False)
class PaddedBatch:
    """Cached tensors of several sequences, padded to one length, with each sequence's true length."""

    tensors: list[Tensor]  # each [rows, ..., tokens, size]
    lengths: list[int]


Row = tuple[PaddedBatch, int]  # a batch, and one sequence's index in it


def gather(rows: Sequence[Row], pad_left: bool) -> PaddedBatch:
    """Returns these rows as one batch, padded to the longest. A whole batch in its order is not copied."""
    first = rows[0][0]
    if list(rows) == [(first, row) for row in range(len(first.lengths))]:
        return first
    lengths = [batch.lengths[row] for batch, row in rows]
    runs = [(batch, [row for _, row in members]) for batch, members in groupby(rows, key=lambda row: row[0])]
    longest = max(lengths)

    tensors = []
    for index in range(len(first.tensors)):
        parts = [_pad_to(batch.tensors[index][members], longest, pad_left) for batch, members in runs]
        if len(parts) == 1:
            tensors.append(parts[0])
        else:
            tensors.append(torch.cat(parts))
    return PaddedBatch(tensors, lengths)


def _pad_to(tensor: Tensor, length: int, pad_left: bool) -> Tensor:
    """Adds or cuts padding on one side, so that the tensor holds `length` tokens."""
    extra = length - tensor.shape[-2]
    if not extra:
        return tensor
    if pad_left:
        return pad(tensor, (0, 0, extra, 0))
    return pad(tensor, (0, 0, 0, extra))


def as_cache(tensors: Sequence[Tensor]) -> Any:
    """Wraps each layer's keys and values, in turn, as a transformers cache whose updates leave them alone."""
    cache = DynamicCache()
    for number, (keys, values) in enumerate(zip(tensors[::2], tensors[1::2], strict=True)):
        cache.update(keys[..., :0, :], values[..., :0, :], number)
        cache.layers[number].keys, cache.layers[number].values = keys, values
    return cache


def tensors_of(cache: Any) -> list[Tensor]:
    """Returns each layer's keys and values, in turn, from a transformers cache."""
    return [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]
