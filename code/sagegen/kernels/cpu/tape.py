"""The records that Python hands to the kernels: a tape of operations, and one step's rows."""

from typing import Any

import numpy as np

NORM, QUANTIZE, REORDER, LINEAR, LOW_RANK, ACTIVATE, CLAMP = range(7)
ROTATE, STORE, ATTEND, COPY, SOFTCAP, LOG_SOFTMAX, TOP = range(7, 14)
RELU, SILU, GELU, GELU_TANH = range(4)  # the interface's names, in upper case
CAUSAL, FULL, CROSS = range(3)  # likewise

Record = Any  # one element of an array of the types below


def _record(*integers: str, **others: type) -> np.dtype[Any]:
    return np.dtype([*((name, np.int64) for name in integers), *others.items()], align=True)


# Addresses and strides are in bytes. An operation uses the fields that it needs.
OPERATION = _record(
    "kind",
    # The activation, kind of attention or weights' bits; a norm is centered; one row takes several panels.
    "variant",
    "selected",  # it runs on the rows that need logits, not on all
    "x",
    "x_stride",
    "x_width",  # for LINEAR, in its tile's steps
    "out",
    "out_stride",
    "out_width",
    "weight",
    "tile",  # the function that multiplies
    # For LINEAR: from `many_rows` on, this function runs instead, on tiles of this shape.
    "many_rows",
    "many_tile",
    "tile_rows",
    "paired",  # they take two panels
    "widens",  # unless 0, `tile` first writes the panels as float32, with this many inputs a step
    "band_rows",
    "next_weight",  # the next LINEAR's, and its bytes
    "next_bytes",
    "extra",  # a bias, a head norm, or an adapter's second matrix; 0 for none
    "slopes",  # ALiBi's; 0 for none
    "flag",  # LINEAR and NORM add to `out`; ACTIVATE is gated; in a decode step, ATTEND does STORE's work
    "new_keys",  # STORE's, in `x`
    "size",  # a panel's bytes, an adapter's rank, a bias table's reach, or from TOP's scores to its tokens
    "query_heads",
    "key_heads",
    "head_size",
    "window",
    "head_bytes",  # in a block of the cache
    "cache_width",  # bytes a number
    "integers",  # the cache holds int16
    scalar=np.float32,  # epsilon, a limit, or attention's scale
    softcap=np.float32,  # attention's
)
# The columns of `Step.rows`, in their order.
ROW = _record("token", "position", "slot", "adapter", "table", "length", "encoder_table", "encoder_length")
RUN = _record("row", "count")  # up to TILE_ROWS consecutive rows that attend to the same keys
