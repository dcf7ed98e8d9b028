"""A step's spans as index tensors, which reach the device in one copy."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sagegen.kernels.step import Span, Step
from sagegen.kernels.transfer import upload

BLOCK_SIZE = 16
SHORT_SPAN = 8  # a span up to this long decodes: it is a new token, and any drafted after it
# The KV cache has two blocks before the scheduler's: one that stays zero, and one that padding rows write to.
BLANK, DUMP, RESERVED_BLOCKS = range(3)

# Columns of a row. The tables are offsets into the step's blocks, and the lengths count tokens.
TOKEN, POSITION, SLOT, ADAPTER, TABLE, LENGTH, ENCODER_TABLE, ENCODER_LENGTH, COLUMNS = range(9)
_PADDING = (0, 0, DUMP * BLOCK_SIZE, 0, 0, 1, 0, 1)


@dataclass(frozen=True)
class Gather:
    """Rows for which torch's attention copies blocks together: `sequences` with as many queries each."""

    rows: slice
    sequences: int
    blocks: int  # the widest block table
    encoder_blocks: int


@dataclass(frozen=True, eq=False)
class Group:
    """The spans that attend in one launch: those that decode, or those that prefill."""

    spans: Tensor  # [spans, 2]: the first row and the number of rows
    longest: int
    rows: Tensor  # the whole step's, [rows, COLUMNS]
    blocks: Tensor  # BLANK, then every span's block tables
    gathers: list[Gather]
    memo: dict[Any, Tensor] = field(default_factory=dict)  # what torch's attention shares between layers


@dataclass(frozen=True)
class Layout:
    rows: Tensor
    decode: Group | None
    prefill: Group | None
    selected: Tensor | None  # the rows that need logits; None is every row that is not padding
    shared: (
        Tensor  # as `decode.spans`, with neighbours joined that have one encoder output: a request's beams
    )

    def by_encoder(self, decode: Group) -> Group:
        """For cross attention, which then reads its keys and values once for all of those."""
        return replace(decode, spans=self.shared, longest=min(SHORT_SPAN, len(self.rows)))

    def afresh(self) -> "Layout":
        """Without what an earlier pass worked out from it, which a graph must work out each time."""
        return replace(self, decode=self.decode and replace(self.decode, memo={}))


@dataclass(frozen=True)
class Padding:
    """The fixed shape and memory that a CUDA graph reads."""

    rows: int
    blocks: int
    memory: Tensor

    @classmethod
    def on(cls, device: torch.device, rows: int, blocks: int) -> "Padding":
        size = (rows + 1) * (COLUMNS + 2 * blocks + 8)
        return cls(rows, blocks, torch.zeros(size, dtype=torch.int64, device=device))


def is_short(span: Span) -> bool:
    return len(span.tokens) <= SHORT_SPAN


def table_widths(spans: Sequence[Span]) -> tuple[int, int]:
    return max(len(span.block_table) for span in spans), max(len(span.encoder_table) for span in spans)


def lay_out(spans: Sequence[Span], device: torch.device, padding: Padding | None = None) -> Layout:
    """A row a token, the short spans' first. With `padding`, every span is short."""
    short, long = [span for span in spans if is_short(span)], [span for span in spans if not is_short(span)]
    ordered = short + long
    firsts = [0, *accumulate(len(span.tokens) for span in ordered)]
    first_of = {id(span): first for span, first in zip(ordered, firsts, strict=False)}
    count = padding.rows if padding else firsts[-1]
    rows, blocks = _describe(ordered, count)

    extents = [(first_of[id(span)], len(span.tokens)) for span in ordered]
    shared = (
        Step.of([replace(span, pending=-1) for span in short], BLOCK_SIZE).encoder_runs(SHORT_SPAN).tolist()
    )
    for listed in (extents, shared) if padding else ():
        listed += [(0, 0)] * (count - len(listed))
    ends = [first_of[id(span)] + len(span.tokens) for span in spans]
    selected = [row for span, end in zip(spans, ends, strict=True) for row in range(end - span.outputs, end)]
    pending = {first_of[id(span)]: span.pending for span in spans if isinstance(span.pending, Tensor)}
    parts = [rows, extents, shared, blocks, selected, list(pending)]
    rows_, extents_, shared_, blocks_, selected_, pending_rows = _upload(parts, device, padding)
    rows_, extents_ = rows_.view(-1, COLUMNS), extents_.view(-1, 2)
    if pending:
        rows_[:, TOKEN].index_copy_(0, pending_rows, torch.cat(list(pending.values())))

    decode = prefill = None
    if padding:
        gather = Gather(slice(0, count), count, padding.blocks, padding.blocks)
        blocks_ = padding.memory[blocks_.storage_offset() :]  # later steps have longer tables
        decode = Group(extents_, min(SHORT_SPAN, count), rows_, blocks_, [gather])
    elif short:
        gather = Gather(slice(0, firsts[len(short)]), firsts[len(short)], *table_widths(short))
        decode = Group(extents_[: len(short)], _longest(short), rows_, blocks_, [gather])
    if long:
        gathers = [
            Gather(slice(first, first + size), 1, *table_widths([span]))
            for span, (first, size) in zip(long, extents[len(short) :], strict=True)
        ]
        prefill = Group(extents_[len(short) :], _longest(long), rows_, blocks_, gathers)
    every_row = selected == list(range(firsts[-1]))
    return Layout(rows_, decode, prefill, None if every_row else selected_, shared_.view(-1, 2))


def _longest(spans: Sequence[Span]) -> int:
    return max(len(span.tokens) for span in spans)


def _describe(spans: Sequence[Span], count: int) -> tuple[list[tuple[int, ...]], np.ndarray]:
    rows: list[tuple[int, ...]] = []
    blocks = [BLANK - RESERVED_BLOCKS]
    for span in spans:
        tables = (
            len(blocks),
            span.start + len(span.tokens),
            len(blocks) + len(span.block_table),
            span.encoder_length,
        )
        for at, token in enumerate(span.tokens, span.start):
            slot = (span.block_table[at // BLOCK_SIZE] + RESERVED_BLOCKS) * BLOCK_SIZE + at % BLOCK_SIZE
            rows.append((token, at, slot, span.adapter, *tables))
        blocks += span.block_table
        blocks += span.encoder_table
    return rows + [_PADDING] * (count - len(rows)), np.array(blocks) + RESERVED_BLOCKS


def _upload(parts: Sequence[Any], device: torch.device, padding: Padding | None) -> list[Tensor]:
    """Each part starts on 16 bytes, since Triton compiles a kernel anew for any other alignment."""
    arrays = [np.asarray(part, np.int64).ravel() for part in parts]
    starts = [0, *accumulate(len(array) + len(array) % 2 for array in arrays)]
    host = np.zeros(starts[-1], np.int64)
    for start, array in zip(starts, arrays, strict=False):
        host[start : start + len(array)] = array
    memory = upload(host, device)
    if padding:
        memory = padding.memory[: len(host)].copy_(memory)
    return [memory[start : start + len(array)] for start, array in zip(starts, arrays, strict=False)]
