"""The kernels between the products, each of which reads its rows once. All arithmetic is float32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sagegen.kernels import step
from sagegen.kernels.interface import Activation, Heads, Norm, Rotary

_COLUMNS, _POSITION, _SLOT = map(tl.constexpr, (step.COLUMNS, step.POSITION, step.SLOT))
_NUMBERS = 1024  # to a program, where it need not see a whole row


def add_norm(residual: Tensor, addend: Tensor | None, norm: Norm, dtype: torch.dtype) -> Tensor:
    out, width = residual.new_empty(residual.shape, dtype=dtype), residual.shape[1]
    padded = triton.next_power_of_2(width)
    _add_norm[(len(out),)](
        out, residual, addend, norm.weight, norm.bias, norm.eps, WIDTH=width, PADDED=padded,
        CENTERED=norm.centered, REPLACES=norm.replaces, num_warps=min(max(padded // 512, 1), 16),
    )  # fmt: skip
    return out


@triton.jit
def _add_norm(
    Out: tl.tensor, Residual: tl.tensor, Addend: tl.tensor, Weight: tl.tensor, Bias: tl.tensor,
    eps: tl.tensor, WIDTH: tl.constexpr, PADDED: tl.constexpr, CENTERED: tl.constexpr, REPLACES: tl.constexpr,
) -> None:  # fmt: skip
    column = tl.arange(0, PADDED)
    at, real = tl.program_id(0).to(tl.int64) * WIDTH + column, column < WIDTH
    x = tl.load(Residual + at, real, 0.0).to(tl.float32)
    if Addend is not None:
        x += tl.load(Addend + at, real, 0.0).to(tl.float32)
        if not REPLACES:
            tl.store(Residual + at, x, real)
    if CENTERED:
        x = tl.where(real, x - tl.sum(x, 0) / WIDTH, 0.0)
    x = x * tl.rsqrt(tl.sum(x * x, 0) / WIDTH + eps) * tl.load(Weight + column, real, 0.0)
    if Bias is not None:
        x += tl.load(Bias + column, real, 0.0)
    if REPLACES:
        tl.store(Residual + at, x, real)
    tl.store(Out + at, x, real)


def activate(x: Tensor, activation: Activation, gated: bool, dtype: torch.dtype) -> Tensor:
    out = x.new_empty(len(x), x.shape[1] // (1 + gated), dtype=dtype)
    grid = len(out), triton.cdiv(out.shape[1], _NUMBERS)
    _activate[grid](out, x, WIDTH=out.shape[1], ACTIVATION=activation, GATED=gated, NUMBERS=_NUMBERS)
    return out


@triton.jit
def _activate(
    Out: tl.tensor, X: tl.tensor, WIDTH: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr,
    NUMBERS: tl.constexpr,
) -> None:  # fmt: skip
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * NUMBERS + tl.arange(0, NUMBERS)
    source, real = X + row * (2 * WIDTH if GATED else WIDTH) + column, column < WIDTH
    x = tl.load(source, real, 0.0).to(tl.float32)
    if ACTIVATION == "relu":
        x = tl.where(x < 0, 0.0, x)  # a NaN stays one
    elif ACTIVATION == "silu":
        x *= tl.sigmoid(x)
    elif ACTIVATION == "gelu":
        x *= 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    else:
        tl.static_assert(ACTIVATION == "gelu_tanh")
        x *= tl.sigmoid(x * (1.5957691216057308 + 0.07135481627260025 * x * x))
    if GATED:
        x *= tl.load(source + WIDTH, real, 0.0).to(tl.float32)
    tl.store(Out + row * WIDTH + column, x, real)


def store(x: Tensor, cache: Tensor, rows: Tensor, heads: Heads, rotary: Rotary | None, clip: float) -> None:
    queries, half = x.shape[1] // heads.size - 2 * heads.keys, triton.next_power_of_2(heads.size // 2)
    first = 0 if rotary or clip else queries  # else the queries stay as they are
    at_once, norm = max(1, _NUMBERS // half), rotary and rotary.norm
    _store[len(x), triton.cdiv(queries + 2 * heads.keys - first, at_once)](
        x, cache[0], cache[1], rows, rotary and rotary.angles, norm and norm.weight,
        norm.eps if norm else 0.0, CLIP=float(clip), FIRST=first, QUERIES=queries, KEYS=heads.keys,
        SIZE=heads.size, HEADS=at_once, HALF=half,
    )  # fmt: skip


@triton.jit
def _store(
    X: tl.tensor, Keys: tl.tensor, Values: tl.tensor, Rows: tl.tensor, Angles: tl.tensor, Gains: tl.tensor,
    eps: tl.tensor, CLIP: tl.constexpr, FIRST: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
    SIZE: tl.constexpr, HEADS: tl.constexpr, HALF: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes HEADS of one row's heads, be they queries, keys or values, as two halves each."""
    tl.static_assert(SIZE % 2 == 0)
    row, i = tl.program_id(0).to(tl.int64), tl.arange(0, HALF)[None, :]
    head = (FIRST + tl.program_id(1) * HEADS + tl.arange(0, HEADS))[:, None]
    real, turns = (head < QUERIES + 2 * KEYS) & (i < SIZE // 2), head < QUERIES + KEYS
    source = X + (row * (QUERIES + 2 * KEYS) + head) * SIZE + i
    first = tl.load(source, real, 0.0).to(tl.float32)
    second = tl.load(source + SIZE // 2, real, 0.0).to(tl.float32)
    if CLIP > 0:
        first = tl.clamp(first, -CLIP, CLIP, tl.PropagateNan.ALL)
        second = tl.clamp(second, -CLIP, CLIP, tl.PropagateNan.ALL)
    if Gains is not None:
        scale = tl.rsqrt(tl.sum(first * first + second * second, 1) / SIZE + eps)[:, None]
        gains = Gains + head * SIZE + i
        first *= tl.where(turns, scale * tl.load(gains, real & turns, 0.0), 1.0)
        second *= tl.where(turns, scale * tl.load(gains + SIZE // 2, real & turns, 0.0), 1.0)
    if Angles is not None:
        angles = Angles + tl.load(Rows + row * _COLUMNS + _POSITION) * SIZE + i
        cos, sin = tl.load(angles, i < SIZE // 2, 0.0), tl.load(angles + SIZE // 2, i < SIZE // 2, 0.0)
        cos, sin = tl.where(turns, cos, 1.0), tl.where(turns, sin, 0.0)
        first, second = first * cos - second * sin, second * cos + first * sin

    cell = (tl.load(Rows + row * _COLUMNS + _SLOT) * KEYS + head - QUERIES) * SIZE + i
    if CLIP > 0 or Angles is not None:
        _store_halves(source, first, second, real, SIZE)
    _store_halves(Keys + cell, first, second, real & (head >= QUERIES) & turns, SIZE)
    _store_halves(Values + cell - KEYS * SIZE, first, second, real & (head >= QUERIES + KEYS), SIZE)


@triton.jit
def _store_halves(
    Out: tl.tensor, first: tl.tensor, second: tl.tensor, mask: tl.tensor, SIZE: tl.constexpr
) -> None:
    tl.store(Out, first, mask)
    tl.store(Out + SIZE // 2, second, mask)
