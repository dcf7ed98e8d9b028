"""The kernels between the products, each of which reads its rows once. All arithmetic is float32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sagegen.kernels import step
from sagegen.kernels.interface import SWIGLU_ALPHA, SWIGLU_LIMIT, Activation, Gate, Heads, Norm, Rotary

_COLUMNS = tl.constexpr(step.COLUMNS)
_POSITION = tl.constexpr(step.POSITION)
_SLOT = tl.constexpr(step.SLOT)
_SWIGLU_ALPHA = tl.constexpr(SWIGLU_ALPHA)
_SWIGLU_LIMIT = tl.constexpr(SWIGLU_LIMIT)
_NUMBERS = 1024  # to a program, where it need not see a whole row


def add_norm(residual: Tensor, addend: Tensor | None, norm: Norm, dtype: torch.dtype) -> Tensor:
    """Adds any `addend` to `residual` in place, and returns the normalized sum as `dtype`."""
    out = residual.new_empty(residual.shape, dtype=dtype)
    width = residual.shape[1]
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
    """Adds one row of `Addend` to `Residual`, and writes its RMS norm or layer norm to `Out`."""
    column = tl.arange(0, PADDED)
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + column
    mask = column < WIDTH
    x = tl.load(Residual + offsets, mask, 0.0).to(tl.float32)
    if Addend is not None:
        x += tl.load(Addend + offsets, mask, 0.0).to(tl.float32)
        if not REPLACES:
            tl.store(Residual + offsets, x, mask)
    if CENTERED:
        x = tl.where(mask, x - tl.sum(x, 0) / WIDTH, 0.0)
    x = x * tl.rsqrt(tl.sum(x * x, 0) / WIDTH + eps) * tl.load(Weight + column, mask, 0.0)
    if Bias is not None:
        x += tl.load(Bias + column, mask, 0.0)
    if REPLACES:
        tl.store(Residual + offsets, x, mask)
    tl.store(Out + offsets, x, mask)


def activate(x: Tensor, activation: Activation, gated: bool, dtype: torch.dtype) -> Tensor:
    """Returns activation(x) as `dtype`. When gated, that is activation(first half) * second half."""
    width = x.shape[1] // 2 if gated else x.shape[1]
    out = x.new_empty(len(x), width, dtype=dtype)
    grid = len(out), triton.cdiv(out.shape[1], _NUMBERS)
    _activate[grid](out, x, WIDTH=out.shape[1], ACTIVATION=activation, GATED=gated, NUMBERS=_NUMBERS)
    return out


@triton.jit
def _activate(
    Out: tl.tensor, X: tl.tensor, WIDTH: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr,
    NUMBERS: tl.constexpr,
) -> None:  # fmt: skip
    """Applies the activation, and any gate, to NUMBERS columns of one row."""
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * NUMBERS + tl.arange(0, NUMBERS)
    source = X + row * (2 * WIDTH if GATED else WIDTH) + column
    mask = column < WIDTH
    x = tl.load(source, mask, 0.0).to(tl.float32)
    if ACTIVATION == "relu":
        x = tl.where(x < 0, 0.0, x)  # a NaN stays one
    elif ACTIVATION == "silu":
        x *= tl.sigmoid(x)
    elif ACTIVATION == "gelu":
        x *= 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    elif ACTIVATION == "clamped_swiglu":
        x = tl.where(x > _SWIGLU_LIMIT, _SWIGLU_LIMIT, x)
        x *= tl.sigmoid(x * _SWIGLU_ALPHA)
    else:
        tl.static_assert(ACTIVATION == "gelu_tanh")
        x *= tl.sigmoid(x * (1.5957691216057308 + 0.07135481627260025 * x * x))
    if GATED:
        value = tl.load(source + WIDTH, mask, 0.0).to(tl.float32)
        if ACTIVATION == "clamped_swiglu":
            value = tl.clamp(value, -_SWIGLU_LIMIT, _SWIGLU_LIMIT, tl.PropagateNan.ALL) + 1
        x *= value
    tl.store(Out + row * WIDTH + column, x, mask)


def apply_gates(x: Tensor, gates: Tensor, activation: Gate, norm: Norm | None) -> Tensor:
    """Returns x * activation(gates), after any RMS norm of each head of `x`."""
    width = x.shape[1]
    out = x.new_empty(len(x), width)
    gains = None
    eps = 0.0
    size = _NUMBERS
    if norm:
        gains = norm.weight
        eps = norm.eps
        size = len(gains)
    _apply_gates[len(x), triton.cdiv(width, size)](
        out, x, gates, gains, eps, X_STRIDE=x.stride(0), GATES_STRIDE=gates.stride(0),
        HAS_ONE_GATE=gates.shape[1] == 1, WIDTH=width, SIZE=size, PADDED=triton.next_power_of_2(size),
        ACTIVATION=activation,
    )  # fmt: skip
    return out


@triton.jit
def _apply_gates(
    Out: tl.tensor, X: tl.tensor, Gates: tl.tensor, Gains: tl.tensor, eps: tl.tensor, X_STRIDE: tl.constexpr,
    GATES_STRIDE: tl.constexpr, HAS_ONE_GATE: tl.constexpr, WIDTH: tl.constexpr, SIZE: tl.constexpr,
    PADDED: tl.constexpr, ACTIVATION: tl.constexpr,
) -> None:  # fmt: skip
    """Gates SIZE columns of one row, which are a head if there is a norm."""
    row = tl.program_id(0).to(tl.int64)
    i = tl.arange(0, PADDED)
    column = tl.program_id(1) * SIZE + i
    mask = (i < SIZE) & (column < WIDTH)
    x = tl.load(X + row * X_STRIDE + column, mask, 0.0).to(tl.float32)
    if Gains is not None:
        x *= tl.rsqrt(tl.sum(x * x, 0) / SIZE + eps) * tl.load(Gains + i, mask, 0.0)
    gate_column = column * 0 if HAS_ONE_GATE else column
    gates = tl.load(Gates + row * GATES_STRIDE + gate_column, mask, 0.0).to(tl.float32)
    if ACTIVATION != "sigmoid":
        x *= gates
    if ACTIVATION != "identity":
        x *= tl.sigmoid(gates)
    tl.store(Out + row * WIDTH + column, x, mask)


def store(x: Tensor, cache: Tensor, rows: Tensor, heads: Heads, rotary: Rotary | None, clip: float) -> None:
    """Clips and rotates `x` in place, and writes the keys and values that end its rows to `cache`."""
    queries = x.shape[1] // heads.size - 2 * heads.keys
    half = triton.next_power_of_2(heads.size // 2)
    first_head = queries  # the queries stay as they are, unless they are rotated or clipped
    if rotary or clip:
        first_head = 0
    angles = None
    gains = None
    eps = 0.0
    if rotary:
        angles = rotary.angles
        if rotary.norm:
            gains = rotary.norm.weight
            eps = rotary.norm.eps
    heads_at_once = max(1, _NUMBERS // half)
    _store[len(x), triton.cdiv(queries + 2 * heads.keys - first_head, heads_at_once)](
        x, cache[0], cache[1], rows, angles, gains, eps, CLIP=float(clip), FIRST=first_head, QUERIES=queries,
        KEYS=heads.keys, SIZE=heads.size, HEADS=heads_at_once, HALF=half, X_STRIDE=x.stride(0),
        SLOT_STRIDE=cache.stride(2), NORMED=0 if gains is None else len(gains),
    )  # fmt: skip


@triton.jit
def _store(
    X: tl.tensor, Keys: tl.tensor, Values: tl.tensor, Rows: tl.tensor, Angles: tl.tensor, Gains: tl.tensor,
    eps: tl.tensor, CLIP: tl.constexpr, FIRST: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
    SIZE: tl.constexpr, HEADS: tl.constexpr, HALF: tl.constexpr, X_STRIDE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr, NORMED: tl.constexpr,
) -> None:  # fmt: skip
    """Clips, normalizes and rotates HEADS of one row's heads, and stores the keys and values among them.

    Each head is handled as two halves, which the rotation mixes.
    """
    tl.static_assert(SIZE % 2 == 0)
    row = tl.program_id(0).to(tl.int64)
    i = tl.arange(0, HALF)[None, :]
    head = (FIRST + tl.program_id(1) * HEADS + tl.arange(0, HEADS))[:, None]
    mask = (head < QUERIES + 2 * KEYS) & (i < SIZE // 2)
    rotates = head < QUERIES + KEYS
    source = X + row * X_STRIDE + head * SIZE + i
    first = tl.load(source, mask, 0.0).to(tl.float32)
    second = tl.load(source + SIZE // 2, mask, 0.0).to(tl.float32)
    if CLIP > 0:
        first = tl.clamp(first, -CLIP, CLIP, tl.PropagateNan.ALL)
        second = tl.clamp(second, -CLIP, CLIP, tl.PropagateNan.ALL)
    if Gains is not None:
        scale = tl.rsqrt(tl.sum(first * first + second * second, 1) / SIZE + eps)[:, None]
        gains = Gains + head * SIZE + i
        is_normed = head < NORMED
        first *= tl.where(is_normed, scale * tl.load(gains, mask & is_normed, 0.0), 1.0)
        second *= tl.where(is_normed, scale * tl.load(gains + SIZE // 2, mask & is_normed, 0.0), 1.0)
    if Angles is not None:
        angles = Angles + tl.load(Rows + row * _COLUMNS + _POSITION) * SIZE + i
        cos = tl.load(angles, i < SIZE // 2, 0.0)
        sin = tl.load(angles + SIZE // 2, i < SIZE // 2, 0.0)
        cos = tl.where(rotates, cos, 1.0)
        sin = tl.where(rotates, sin, 0.0)
        first, second = first * cos - second * sin, second * cos + first * sin

    kv_offsets = tl.load(Rows + row * _COLUMNS + _SLOT) * SLOT_STRIDE + (head - QUERIES) * SIZE + i
    if CLIP > 0 or Angles is not None:
        _store_halves(source, first, second, mask, SIZE)
    _store_halves(Keys + kv_offsets, first, second, mask & (head >= QUERIES) & rotates, SIZE)
    _store_halves(Values + kv_offsets - KEYS * SIZE, first, second, mask & (head >= QUERIES + KEYS), SIZE)


@triton.jit
def _store_halves(
    Out: tl.tensor, first: tl.tensor, second: tl.tensor, mask: tl.tensor, SIZE: tl.constexpr
) -> None:
    """Stores the two halves of heads of SIZE numbers, the second after the first."""
    tl.store(Out, first, mask)
    tl.store(Out + SIZE // 2, second, mask)
