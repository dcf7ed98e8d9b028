"""The operations that advance a sequence's recurrent state. The state is float32.

There are programs for every row, so that a launch has the same size for any mix of spans. Those of a span's
first row own its state. Rows are of one span if they have the same block table, and padding has none.
"""

import triton
import triton.language as tl
from torch import Tensor

from sagegen.kernels import step
from sagegen.kernels.interface import DELTA_COLUMNS, Convolution, DeltaRule
from sagegen.kernels.triton.target import Target, dot

_COLUMNS = tl.constexpr(step.COLUMNS)
_POSITION = tl.constexpr(step.POSITION)
_TABLE = tl.constexpr(step.TABLE)
_LENGTH = tl.constexpr(step.LENGTH)
_STATE = tl.constexpr(step.STATE)
_CHANNELS = 512  # to a program of a convolution
_CHUNK_TOKENS = 16  # that the delta rule takes at once
_CHUNK = tl.constexpr(_CHUNK_TOKENS)


@triton.jit
def _table_of(Rows: tl.tensor, row: tl.tensor) -> tl.tensor:
    """Returns where a row's block table starts, or 0 for padding and for a row before the step's first."""
    return tl.load(Rows + row * _COLUMNS + _TABLE, row >= 0, 0)


def convolve(x: Tensor, states: Tensor, rows: Tensor, convolution: Convolution) -> Tensor:
    """Returns the convolution over each span. `states` is [slots, numbers], and is advanced in place."""
    taps, channels = convolution.filters.shape
    out = x.new_empty(len(x), channels)
    _convolve[len(x), triton.cdiv(channels, _CHANNELS)](
        out, x, states, rows, convolution.filters, convolution.bias, STATE_STRIDE=states.stride(0),
        X_STRIDE=x.stride(0), WIDTH=channels, KEPT=taps - 1, ACTIVATES=convolution.activates, N=_CHANNELS,
    )  # fmt: skip
    return out


@triton.jit
def _convolve(
    Out: tl.tensor, X: tl.tensor, States: tl.tensor, Rows: tl.tensor, Filters: tl.tensor, Bias: tl.tensor,
    STATE_STRIDE: tl.constexpr, X_STRIDE: tl.constexpr, WIDTH: tl.constexpr, KEPT: tl.constexpr,
    ACTIVATES: tl.constexpr, N: tl.constexpr,
) -> None:  # fmt: skip
    """Convolves N channels of a row. A span's first row also does the next ones that reach into the state."""
    row = tl.program_id(0).to(tl.int64)
    table = _table_of(Rows, row)
    if table == 0:
        return
    is_first = _table_of(Rows, row - 1) != table
    needs_no_state = _table_of(Rows, row - KEPT) == table
    position = tl.load(Rows + row * _COLUMNS + _POSITION)
    length = (tl.load(Rows + row * _COLUMNS + _LENGTH) - position).to(tl.int32)
    num_rows = tl.where(is_first, tl.minimum(length, KEPT), tl.where(needs_no_state, 1, 0))
    reach = tl.where(is_first, 0, KEPT)  # how many rows before this one are the span's

    channel = tl.program_id(1) * N + tl.arange(0, N)
    exists = channel < WIDTH
    x = X + row * X_STRIDE + channel
    state = States + tl.load(Rows + row * _COLUMNS + _STATE) * STATE_STRIDE + channel
    for token in range(num_rows):
        sums = tl.zeros([N], tl.float32)
        if Bias is not None:
            sums += tl.load(Bias + channel, exists, 0.0)
        for tap in tl.static_range(KEPT + 1):
            inputs = _load_input(
                x, state, token + tap - KEPT, reach, position, channel, X_STRIDE, WIDTH, KEPT
            )
            sums += tl.load(Filters + tap * WIDTH + channel, exists, 0.0) * inputs
        if ACTIVATES:
            sums *= tl.sigmoid(sums)
        tl.store(Out + (row + token) * WIDTH + channel, sums, exists)
    if is_first:
        for kept in tl.static_range(KEPT):
            last = _load_input(
                x, state, length - KEPT + kept, reach, position, channel, X_STRIDE, WIDTH, KEPT
            )
            tl.debug_barrier()  # every thread has read the state before any writes it
            tl.store(state + kept * WIDTH, last, exists)


@triton.jit
def _load_input(
    x: tl.tensor, state: tl.tensor, token: tl.tensor, reach: tl.tensor, position: tl.tensor,
    channel: tl.tensor, X_STRIDE: tl.constexpr, WIDTH: tl.constexpr, KEPT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Returns the input `token` rows on. One from before the span is in the state, or is 0 at the start."""
    step_width = tl.where(token + reach >= 0, WIDTH, 0)
    state_width = tl.where(position > 0, WIDTH - step_width, 0)
    from_step = tl.load(x + token * X_STRIDE, channel < step_width, 0.0).to(tl.float32)
    from_state = tl.load(state + (KEPT + token) * WIDTH, channel < state_width, 0.0)
    return from_step + from_state


def delta_rule(
    target: Target, x: Tensor, gates: Tensor, states: Tensor, rows: Tensor, rule: DeltaRule
) -> Tensor:
    """Returns the gated delta rule over each span. `states` is [slots, numbers], and is advanced in place."""
    out = x.new_empty(len(x), rule.value_heads * rule.value_size)
    padded = max(16, triton.next_power_of_2(rule.key_size))
    # Chunks would spill registers with larger keys, or on a T4.
    has_chunks = (
        target.capability >= 80 and x.dtype.itemsize == 2 and padded <= 128 and len(x) >= _CHUNK_TOKENS
    )
    for part in ("chunks", "rest") if has_chunks else ("all",):
        num_starts = len(x) // _CHUNK_TOKENS if part == "chunks" else len(x)
        _delta_rule[num_starts, rule.value_heads, rule.value_size // DELTA_COLUMNS](
            out, x, gates, states, rows, rule.rates, rule.biases, rule.key_size**-0.5,
            STATE_STRIDE=states.stride(0), KEY_HEADS=rule.key_heads, VALUE_HEADS=rule.value_heads,
            KEY_SIZE=rule.key_size, VALUE_SIZE=rule.value_size, K=padded, N=DELTA_COLUMNS, PART=part,
            num_warps=8 if padded > 128 or part == "chunks" else 4, num_stages=1, maxnreg=255,
        )  # fmt: skip
    return out


@triton.jit
def _delta_rule(
    Out: tl.tensor, X: tl.tensor, Gates: tl.tensor, States: tl.tensor, Rows: tl.tensor, Rates: tl.tensor,
    Biases: tl.tensor, scale: tl.tensor, STATE_STRIDE: tl.constexpr, KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr, K: tl.constexpr,
    N: tl.constexpr, PART: tl.constexpr,
) -> None:  # fmt: skip
    """Takes a PART of a span, with N columns of one head's matrix in registers.

    That is its whole "chunks", or token by token the "rest" after those, or "all".
    """
    first_row = tl.program_id(0).to(tl.int64)
    if PART == "chunks":  # among a chunk's worth of rows, only the last span to start can have a whole chunk
        end = (first_row + 1) * _CHUNK
        tables = _table_of(Rows, end - _CHUNK + tl.arange(0, _CHUNK))
        first_row = end - tl.sum((tables == _table_of(Rows, end - 1)).to(tl.int32), 0)
    table = _table_of(Rows, first_row)
    if table == 0:
        return
    if _table_of(Rows, first_row - 1) == table:
        return
    position = tl.load(Rows + first_row * _COLUMNS + _POSITION)
    length = (tl.load(Rows + first_row * _COLUMNS + _LENGTH) - position).to(tl.int32)
    if PART == "chunks":
        length -= length % _CHUNK
    elif PART == "rest":
        first_row += length - length % _CHUNK
        position += length - length % _CHUNK
        length %= _CHUNK
    if length == 0:
        return
    head = tl.program_id(1)
    k = tl.arange(0, K)
    n = tl.program_id(2) * N + tl.arange(0, N)
    exists = k < KEY_SIZE
    state = States + tl.load(Rows + first_row * _COLUMNS + _STATE) * STATE_STRIDE
    places = ((head * KEY_SIZE + k) * VALUE_SIZE)[:, None] + n[None, :]
    matrix = tl.load(state + places, (k < tl.where(position > 0, KEY_SIZE, 0))[:, None], 0.0)
    rate = tl.load(Rates + head)
    bias = tl.load(Biases + head)

    key_head = head // (VALUE_HEADS // KEY_HEADS)
    X_STRIDE: tl.constexpr = 2 * KEY_HEADS * KEY_SIZE + VALUE_HEADS * VALUE_SIZE
    queries = X + key_head * KEY_SIZE
    keys = queries + KEY_HEADS * KEY_SIZE
    values = X + 2 * KEY_HEADS * KEY_SIZE + head * VALUE_SIZE
    results = Out + head * VALUE_SIZE

    if PART == "chunks":
        columns = tl.trans(matrix)
        for first in range(0, length, _CHUNK):
            rows = first_row + first + tl.arange(0, _CHUNK)
            vectors = (rows * X_STRIDE)[:, None] + k[None, :]
            log_decays, strengths = _load_gates(
                Gates + rows * 2 * VALUE_HEADS + head, rate, bias, VALUE_HEADS
            )
            chunk_results, columns = _take_chunk(
                columns,
                _load_unit_vectors(queries + vectors, exists[None, :]).to(X.dtype.element_ty),
                _load_unit_vectors(keys + vectors, exists[None, :]).to(X.dtype.element_ty),
                tl.load(values + (rows * X_STRIDE)[None, :] + n[:, None]),
                log_decays,
                strengths,
            )
            tl.store(results + (rows * VALUE_HEADS * VALUE_SIZE)[None, :] + n[:, None], chunk_results * scale)
        matrix = tl.trans(columns)
    else:
        for token in range(length):
            row = first_row + token
            query = _load_unit_vectors(queries + row * X_STRIDE + k, exists) * scale
            key = _load_unit_vectors(keys + row * X_STRIDE + k, exists)
            value = tl.load(values + row * X_STRIDE + n).to(tl.float32)
            log_decay, strength = _load_gates(Gates + row * 2 * VALUE_HEADS + head, rate, bias, VALUE_HEADS)
            matrix *= tl.exp(log_decay)
            change = strength * (value - tl.sum(matrix * key[:, None], 0))
            matrix += key[:, None] * change[None, :]
            tl.store(results + row * VALUE_HEADS * VALUE_SIZE + n, tl.sum(matrix * query[:, None], 0))
    tl.store(state + places, matrix, exists[:, None])


@triton.jit
def _take_chunk(
    columns: tl.tensor, queries: tl.tensor, keys: tl.tensor, values: tl.tensor, log_decays: tl.tensor,
    strengths: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Returns the results of a chunk of tokens, and the matrix after them. Products take 16-bit inputs.

    A token's change to the matrix depends on those of the tokens before it, which is a triangular system. The
    matrix, the values and the results are transposed, so that each warp has its own columns throughout.
    """
    earlier = tl.arange(0, _CHUNK)[:, None]
    later = tl.arange(0, _CHUNK)[None, :]
    so_far = tl.cumsum(log_decays, 0)
    in_all = tl.sum(log_decays, 0)
    between = tl.exp(tl.where(earlier <= later, so_far[None, :] - so_far[:, None], float("-inf")))
    overlaps = strengths[None, :] * between * dot(keys, tl.trans(keys), True)

    # By substitution. Triton 3.2 crashes on a chain of products of such small tiles.
    inverse = (earlier == later).to(tl.float32)
    for token in range(1, _CHUNK):
        with_earlier = tl.sum(tl.where((later == token) & (earlier < token), overlaps, 0.0), 1)
        inverse -= tl.where(later == token, tl.sum(inverse * with_earlier[None, :], 1)[:, None], 0.0)

    decays = tl.exp(so_far)[None, :]
    rounded = columns.to(keys.dtype)
    surprises = strengths[None, :] * (values.to(tl.float32) - decays * dot(rounded, tl.trans(keys), True))
    changes = dot(surprises.to(keys.dtype), inverse.to(keys.dtype), True)
    seen = (between * dot(keys, tl.trans(queries), True)).to(keys.dtype)
    results = decays * dot(rounded, tl.trans(queries), True) + dot(changes.to(keys.dtype), seen, True)
    lasting = (changes * tl.exp(in_all - so_far)[None, :]).to(keys.dtype)
    return results, columns * tl.exp(in_all) + dot(lasting, keys, True)


@triton.jit
def _load_gates(
    Gates: tl.tensor, rate: tl.tensor, bias: tl.tensor, HEADS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the logarithm of a token's decay, and the strength of its change."""
    interval = tl.load(Gates + HEADS).to(tl.float32) + bias
    softplus = tl.maximum(interval, 0.0) + tl.log(1.0 + tl.exp(-tl.abs(interval)))
    return -rate * softplus, 1.0 / (1.0 + tl.exp(-tl.load(Gates).to(tl.float32)))


@triton.jit
def _load_unit_vectors(pointers: tl.tensor, exists: tl.tensor) -> tl.tensor:
    """Loads queries or keys, each scaled to length 1."""
    x = tl.load(pointers, exists, 0.0).to(tl.float32)
    return x * tl.rsqrt(tl.sum(x * x, len(x.shape) - 1, keep_dims=True) + 1e-6)
