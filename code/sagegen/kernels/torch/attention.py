"""Attention in torch: it copies each sequence's blocks side by side, and adds a dense mask."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from sagegen.kernels.interface import Attention
from sagegen.kernels.step import ENCODER_LENGTH, ENCODER_TABLE, LENGTH, POSITION, TABLE
from sagegen.kernels.torch.layout import BLOCK_SIZE, Gather, Group

_BYTES_AT_ONCE = 1 << 28  # bounds the copied blocks, and the masks
_SCORE_BYTES = 8  # for each head, query and key: the mask, and what it is made from
# Not cuDNN's, which newer torch prefers on an H100. It plans anew for each shape, and ours change every step.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def attend(out: Tensor, x: Tensor, cache: Tensor, group: Group, attention: Attention) -> None:
    """Fills the group's rows of `out` [rows, heads * size] from the queries that start the rows of `x`."""
    with sdpa_kernel(_BACKENDS):
        for gather in group.gathers:
            _attend_gather(out[gather.rows], x[gather.rows], cache, group, gather, attention)


def _attend_gather(
    out: Tensor, x: Tensor, cache: Tensor, group: Group, gather: Gather, attention: Attention
) -> None:
    """Computes attention for the sequences of one Gather, in slices that bound the memory it takes."""
    heads = attention.heads
    parts = _parts(attention, gather)
    width = sum(part_width for _, part_width in parts)
    query_bytes = heads.queries * width * BLOCK_SIZE * _SCORE_BYTES
    keeps_masks = len(group.rows) * query_bytes <= _BYTES_AT_ONCE  # for the later layers

    # [sequences, queries, ...]. Heads that share keys count as more queries, so keys are never repeated.
    rows = group.rows[gather.rows].unflatten(0, (gather.sequences, -1))
    shape = (*rows.shape[:2], heads.keys, -1, heads.size)
    queries = x[:, : out.shape[1]].view(shape)
    results = out.view(shape)
    table_key = (id(gather), attention.kind)
    if table_key not in group.memo:
        tables = [_block_tables(part, rows[:, 0], group.blocks, width) for part, width in parts]
        group.memo[table_key] = _joined(tables)

    for sequence_slice in _slices(gather.sequences, width * cache[:, 0].nbytes + query_bytes):
        keys, values = cache[:, group.memo[table_key][sequence_slice]].flatten(2, 3).transpose(2, 3)
        for query_slice in _slices(rows.shape[1], query_bytes):
            mask_key = (id(gather), attention, x.dtype, sequence_slice.start, query_slice.start)
            mask = group.memo.get(mask_key)
            if mask is None:
                some_rows = rows[sequence_slice, query_slice]
                mask = _joined([_mask(part, some_rows, width * BLOCK_SIZE, x.dtype) for part, width in parts])
                if keeps_masks:
                    group.memo[mask_key] = mask
            # [sequences, heads of keys, sharing heads, queries, size]
            folded = queries[sequence_slice, query_slice].permute(0, 2, 3, 1, 4)
            attended = _dense_attention(folded.flatten(2, 3), keys, values, mask, attention)
            unfolded = attended.unflatten(2, folded.shape[2:4]).permute(0, 3, 1, 2, 4)
            results[sequence_slice, query_slice] = unfolded


def _parts(attention: Attention, gather: Gather) -> list[tuple[Attention, int]]:
    """Returns each kind of attention whose keys lie side by side, with its number of blocks."""
    if attention.kind == "cross":
        return [(attention, gather.encoder_blocks)]
    if attention.kind != "merged":
        return [(attention, gather.blocks)]
    cross = replace(attention, kind="cross", window=0)
    return [(replace(attention, kind="causal"), gather.blocks), (cross, gather.encoder_blocks)]


def _joined(parts: list[Tensor]) -> Tensor:
    """Returns tensors side by side. One alone is not copied."""
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=-1)


def _dense_attention(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, attention: Attention
) -> Tensor:
    """Returns softmax(scaled scores + mask) times the values, with any soft cap and any sinks."""
    cap = attention.softcap
    if not cap and attention.sinks is None:
        return scaled_dot_product_attention(queries, keys, values, mask, scale=attention.scale)
    scores = (queries @ keys.mT).float().mul_(attention.scale)
    if cap:
        scores.div_(cap).tanh_().mul_(cap)
    weights = scores.add_(mask).softmax(-1)
    if attention.sinks is not None:  # the keys keep this share of the weight
        sinks = attention.sinks.view(attention.heads.keys, -1)
        sinks = sinks.repeat_interleave(queries.shape[2] // sinks.shape[1], dim=1)
        weights *= (scores.logsumexp(-1) - sinks).sigmoid()[..., None]
    return weights.to(values.dtype) @ values


def _slices(count: int, bytes_each: int) -> Iterator[slice]:
    """Cuts `count` items into slices that each take at most _BYTES_AT_ONCE, or else one item."""
    size = max(1, _BYTES_AT_ONCE // bytes_each)
    return (slice(first, first + size) for first in range(0, count, size))


def _block_tables(attention: Attention, rows: Tensor, blocks: Tensor, width: int) -> Tensor:
    """Returns each sequence's block table as [sequences, width], padded with the blank block."""
    crosses = attention.kind == "cross"
    table_column = ENCODER_TABLE if crosses else TABLE
    length_column = ENCODER_LENGTH if crosses else LENGTH
    numbers = torch.arange(width, device=rows.device)
    is_used = numbers * BLOCK_SIZE < rows[:, length_column, None]
    return blocks[torch.where(is_used, rows[:, table_column, None] + numbers, 0)]


def _mask(attention: Attention, rows: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    """Returns what to add to the scores: any position bias, and -inf for the keys that a query cannot see.

    The shape is [sequences, 1 or heads of keys, sharing heads * queries, width].
    """
    keys = torch.arange(width, device=rows.device)
    distances = keys - rows[:, :, POSITION, None]  # [sequences, queries, width]
    if attention.kind == "causal":
        is_visible = distances <= 0
    else:
        length_column = ENCODER_LENGTH if attention.kind == "cross" else LENGTH
        is_visible = keys < rows[:, :, length_column, None]
    if attention.window:
        is_visible &= distances.abs() < attention.window
    if attention.slopes is not None:
        bias = (attention.slopes[:, None, None, None] * distances).to(dtype)
    elif attention.bias is not None:
        reach = attention.bias.shape[1] // 2
        bias = attention.bias.to(dtype)[:, distances.clamp(-reach, reach) + reach]
    else:
        sharing = attention.heads.queries // attention.heads.keys
        return torch.where(is_visible, 0.0, -torch.inf).to(dtype).repeat(1, sharing, 1)[:, None]
    bias.masked_fill_(~is_visible, -torch.inf)
    return bias.transpose(0, 1).reshape(len(is_visible), attention.heads.keys, -1, width).contiguous()
