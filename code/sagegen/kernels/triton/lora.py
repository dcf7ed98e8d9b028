"""LoRA in two launches, in which a row meets only its own adapter.

Rows go in tiles of 16, and a tile has a program for each adapter among its rows. So a prompt's rows share
one reading of their adapter, and the launch has the same shape for any mix.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sagegen.kernels.torch.forms import Lora
from sagegen.kernels.triton.target import Target, dot

_TILE = tl.constexpr(16)  # rows, and ranks
_SPLITS = tl.constexpr(8)  # the first product has so few results that its inputs are shared out too
_NONE = tl.constexpr(1 << 30)  # in place of an adapter, for a program that has no work


def add_lora(target: Target, out: Tensor, x: Tensor, lora: Lora, adapters: Tensor) -> None:
    """Adds each row's LoRA update to `out`, in place. `adapters` has each row's adapter."""
    num_adapters, ranks, inputs = lora.down.shape
    tensor_cores = target.has_tensor_cores(x.dtype)
    turns = min(num_adapters - 1, len(x), _TILE.value)  # the most adapters that a tile can have
    tiles = triton.cdiv(len(x), _TILE.value) * turns
    width = 128 if tensor_cores else 32
    amounts = x.new_empty(len(x), _SPLITS.value, ranks, dtype=torch.float32)  # the first product, by split
    shared_arguments = adapters, len(x), turns, adapters.stride(0), ranks, tensor_cores
    _shrink[tiles, triton.cdiv(ranks, _TILE.value), _SPLITS.value](
        amounts, x, lora.down, *shared_arguments, inputs, width
    )
    _expand[tiles, triton.cdiv(out.shape[1], width)](
        out, amounts, lora.up, lora.projections, *shared_arguments, lora.up.shape[1], out.shape[1], width
    )


@triton.jit
def _claim(
    Adapters: tl.tensor, rows: tl.tensor, turns: tl.tensor, STRIDE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns this program's adapter or _NONE, its tile's rows, and a mask of those with that adapter.

    A tile has `turns` programs, which take its rows' adapters in rising order.
    """
    m = tl.program_id(0) // turns * _TILE + tl.arange(0, _TILE)
    adapters = tl.load(Adapters + m * STRIDE, m < rows, 0).to(tl.int32)
    adapter = tl.zeros([], tl.int32)
    for _ in range(tl.program_id(0) % turns + 1):
        adapter = tl.min(tl.where(adapters > adapter, adapters, _NONE), 0)
    return adapter.to(tl.int64), m.to(tl.int64)[:, None], (adapters == adapter)[:, None]


@triton.jit(do_not_specialize=["rows", "turns"], do_not_specialize_on_alignment=["Adapters"])
def _shrink(
    Amounts: tl.tensor, X: tl.tensor, Down: tl.tensor, Adapters: tl.tensor, rows: tl.tensor, turns: tl.tensor,
    STRIDE: tl.constexpr, RANKS: tl.constexpr, TENSOR_CORES: tl.constexpr, inputs: tl.tensor, K: tl.constexpr,
) -> None:  # fmt: skip
    """Multiplies a tile's rows by their adapter's `Down`, over one split of the inputs, into `Amounts`."""
    adapter, m, has_adapter = _claim(Adapters, rows, turns, STRIDE)
    if adapter == _NONE:
        return
    r = tl.program_id(1) * _TILE + tl.arange(0, _TILE)
    split = tl.program_id(2)
    sums = tl.zeros([_TILE, _TILE], tl.float32)
    for first in range(split * K, inputs, _SPLITS * K):
        k = (first + tl.arange(0, K))[None, :]
        x = tl.load(X + m * inputs + k, has_adapter & (k < inputs), 0.0)
        down = tl.load(
            Down + (adapter * RANKS + r[:, None]) * inputs + k, (r < RANKS)[:, None] & (k < inputs), 0.0
        )
        sums += dot(x, tl.trans(down), TENSOR_CORES)
    tl.store(Amounts + (m * _SPLITS + split) * RANKS + r[None, :], sums, has_adapter & (r < RANKS)[None, :])


@triton.jit(do_not_specialize=["rows", "turns"], do_not_specialize_on_alignment=["Adapters"])
def _expand(
    Out: tl.tensor, Amounts: tl.tensor, Up: tl.tensor, Projections: tl.tensor, Adapters: tl.tensor,
    rows: tl.tensor, turns: tl.tensor, STRIDE: tl.constexpr, RANKS: tl.constexpr, TENSOR_CORES: tl.constexpr,
    RANK: tl.constexpr, outputs: tl.tensor, N: tl.constexpr,
) -> None:  # fmt: skip
    """Sums a tile's `Amounts` over the splits, and adds their product with the adapter's `Up` to `Out`."""
    adapter, m, has_adapter = _claim(Adapters, rows, turns, STRIDE)
    if adapter == _NONE:
        return
    n = tl.program_id(1) * N + tl.arange(0, N)
    projections = tl.load(Projections + tl.minimum(n, outputs - 1))
    is_column = (n < outputs)[None, :]
    sums = tl.load(Out + m * outputs + n[None, :], has_adapter & is_column, 0.0).to(tl.float32)
    for first in range(tl.min(projections, 0) * RANK, (tl.max(projections, 0) + 1) * RANK, _TILE):
        r = first + tl.arange(0, _TILE)
        amounts = tl.zeros([_TILE, _TILE], tl.float32)
        for split in tl.static_range(_SPLITS):
            amounts += tl.load(
                Amounts + (m * _SPLITS + split) * RANKS + r[None, :], has_adapter & (r < RANKS)[None, :], 0.0
            )
        up = tl.load(Up + (adapter * RANK + r[:, None] % RANK) * outputs + n[None, :], is_column, 0.0)
        up = tl.where(r[:, None] // RANK == projections[None, :], up.to(tl.float32), 0.0).to(up.dtype)
        sums += dot(amounts.to(up.dtype), up, TENSOR_CORES)
    tl.store(Out + m * outputs + n[None, :], sums, has_adapter & is_column)
