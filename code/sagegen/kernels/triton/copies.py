"""Copies blocks of the KV cache, all in one launch."""

import triton
import triton.language as tl
from torch import Tensor

_NUMBERS = 4096  # that a program moves at once


def copy_blocks(cache: Tensor, copies: Tensor) -> None:
    """Copies blocks within the KV cache, in every layer. `copies` is [copies, 2]: source and target."""
    layers, sides, blocks, *_ = cache.shape
    _copy_blocks[len(copies), layers * sides](cache, copies, blocks, SIZE=cache.stride(2), NUMBERS=_NUMBERS)


@triton.jit(do_not_specialize=["blocks"])
def _copy_blocks(
    Cache: tl.tensor, Copies: tl.tensor, blocks: tl.tensor, SIZE: tl.constexpr, NUMBERS: tl.constexpr
) -> None:
    """Copies one layer's keys, or its values, of one block."""
    source = tl.load(Copies + 2 * tl.program_id(0))
    target = tl.load(Copies + 2 * tl.program_id(0) + 1)
    if source == target:
        return
    first_block = tl.program_id(1).to(tl.int64) * blocks
    for first in range(0, SIZE, NUMBERS):
        offsets = first + tl.arange(0, NUMBERS)
        numbers = tl.load(Cache + (first_block + source) * SIZE + offsets, offsets < SIZE)
        tl.store(Cache + (first_block + target) * SIZE + offsets, numbers, offsets < SIZE)
