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
    tensors: list[Tensor]  # each [rows, ..., tokens, size]
    lengths: list[int]


Row = tuple[PaddedBatch, int]


def gather(rows: Sequence[Row], pad_left: bool) -> PaddedBatch:
    """These rows as one batch, padded to the longest. No copy is made while a batch's members stay."""
    first = rows[0][0]
    if list(rows) == [(first, row) for row in range(len(first.lengths))]:
        return first
    lengths = [batch.lengths[row] for batch, row in rows]
    runs = [(batch, [row for _, row in members]) for batch, members in groupby(rows, key=lambda row: row[0])]

    def fitted(tensor: Tensor) -> Tensor:
        extra = max(lengths) - tensor.shape[-2]  # when negative, padding is cut
        return pad(tensor, (0, 0, extra, 0) if pad_left else (0, 0, 0, extra)) if extra else tensor

    parts = (
        [fitted(batch.tensors[number][members]) for batch, members in runs]
        for number in range(len(first.tensors))
    )
    return PaddedBatch([torch.cat(part) if len(part) > 1 else part[0] for part in parts], lengths)


def as_cache(tensors: Sequence[Tensor]) -> Any:
    """A transformers cache over keys and values in turn. Updating it leaves these tensors as they are."""
    cache = DynamicCache()
    for number, (keys, values) in enumerate(zip(tensors[::2], tensors[1::2], strict=True)):
        cache.update(keys[..., :0, :], values[..., :0, :], number)
        cache.layers[number].keys, cache.layers[number].values = keys, values
    return cache


def tensors_of(cache: Any) -> list[Tensor]:
    return [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]
