"""The one description of a step, which the scheduler writes and every back end reads."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

Ints = NDArray[np.int64]
NOT_PENDING = -1
NO_COPIES: Ints = np.zeros((0, 2), np.int64)

# The columns of `Step.rows`. SLOT is the token's place in the KV cache. The tables are offsets into the
# step's blocks, and the lengths count the tokens that they hold.
TOKEN, POSITION, SLOT, ADAPTER, TABLE, LENGTH, ENCODER_TABLE, ENCODER_LENGTH, COLUMNS = range(9)


@dataclass(slots=True)
class Span:
    """The consecutive tokens of one sequence that a step computes."""

    sequence: int
    tokens: list[int]
    start: int  # the position of tokens[0]; everything before it is in the cache
    block_table: list[int]  # the sequence's blocks in the KV cache, these tokens' included
    outputs: int = 1  # how many of the last tokens need logits
    adapter: int = 0  # 0 is the base model
    encoder_table: list[int] = field(default_factory=list)  # the block table for cross attention
    encoder_length: int = 0
    pending: int = NOT_PENDING  # the place of the real tokens[0] among the step's Pending tokens


@dataclass(frozen=True, slots=True)
class Pending:
    """What the last step chose. It is on the device, and the host has not seen it yet.

    The places from `first_beam` on are beams. The beams of one search are neighbouring spans of one token, at
    the same position. A beam whose parent is another one takes over that one's history: in this step it reads
    the parent's full blocks, and the block that it writes to starts as a copy of the parent's. A parent
    always goes on as itself, so no block is both copied and overwritten.
    """

    tokens: Tensor  # int64 [places]
    first_beam: int = 0
    # int64 [beams]: how many spans further on each one's parent is. 0 is the beam itself.
    parents: Tensor | None = None


@dataclass(slots=True)
class Step:
    """A step's spans as arrays. Iterating over it gives each as a Span."""

    block_size: int
    tokens: Ints  # those of all spans in turn: one for each row of the pass
    blocks: Ints  # the block tables of all spans in turn, each after its encoder's

    # These have a value for each span.
    sequences: Ints
    starts: Ints
    counts: Ints  # of its tokens
    outputs: Ints
    adapters: Ints
    tables: Ints  # where its block table starts in `blocks`
    encoder_tables: Ints  # likewise. Tables that start with the same block are the same
    encoder_lengths: Ints
    pending_places: Ints

    pending: Pending | None = None
    # [copies, 2]: a block, and the block that becomes a copy of it before the pass. No target is a source.
    copies: Ints = field(default_factory=lambda: NO_COPIES)

    @classmethod
    def of(
        cls, spans: Sequence[Span], block_size: int, pending: Pending | None = None, copies: Ints = NO_COPIES
    ) -> "Step":
        """Gathers spans that were written by hand. The scheduler takes its steps from arrays instead."""
        offsets = accumulate((len(span.encoder_table) + len(span.block_table) for span in spans), initial=0)
        facts = [
            (
                span.sequence, span.start, len(span.tokens), span.outputs, span.adapter,
                offset + len(span.encoder_table), offset, span.encoder_length, span.pending,
            )
            for span, offset in zip(spans, offsets, strict=False)
        ]  # fmt: skip
        tokens = np.array([token for span in spans for token in span.tokens], np.int64)
        blocks = np.array(
            [block for span in spans for block in span.encoder_table + span.block_table], np.int64
        )
        columns = np.array(facts, np.int64).reshape(-1, 9).T
        return cls(block_size, tokens, blocks, *columns, pending=pending, copies=copies)  # type: ignore[misc]

    def __len__(self) -> int:
        return len(self.counts)

    def __iter__(self) -> Iterator[Span]:
        table_ends = [*self.encoder_tables[1:], len(self.blocks)]
        for number, first_row in enumerate(self.first_rows()):
            table = self.tables[number]
            yield Span(
                int(self.sequences[number]),
                self.tokens[first_row : first_row + self.counts[number]].tolist(),
                int(self.starts[number]),
                self.blocks[table : table_ends[number]].tolist(),
                int(self.outputs[number]),
                int(self.adapters[number]),
                self.blocks[self.encoder_tables[number] : table].tolist(),
                int(self.encoder_lengths[number]),
                int(self.pending_places[number]),
            )

    def first_rows(self) -> Ints:
        """The row of each span's first token."""
        first_rows: Ints = self.counts.cumsum() - self.counts
        return first_rows

    def rows(self) -> Ints:
        """[tokens, COLUMNS]: all that a kernel needs to know about each token."""
        rows = np.empty((len(self), COLUMNS), np.int64)
        rows[:, POSITION] = self.starts
        rows[:, ADAPTER] = self.adapters
        rows[:, TABLE] = self.tables
        rows[:, LENGTH] = self.starts + self.counts
        rows[:, ENCODER_TABLE] = self.encoder_tables
        rows[:, ENCODER_LENGTH] = self.encoder_lengths
        if len(self.tokens) > len(self):
            rows = rows.repeat(self.counts, axis=0)
            rows[:, POSITION] = ranges(self.starts, self.counts)
        rows[:, TOKEN] = self.tokens
        block_numbers, offsets = np.divmod(rows[:, POSITION], self.block_size)
        rows[:, SLOT] = self.blocks[rows[:, TABLE] + block_numbers] * self.block_size + offsets
        return rows

    def output_rows(self) -> Ints:
        """The rows that need logits."""
        return ranges(self.counts.cumsum() - self.outputs, self.outputs)

    def runs(self, longest: int) -> Ints:
        """[runs, 2]: the first row and the length of each run of rows that attend to the same sequence."""
        return cut_runs(self.first_rows(), self.counts, longest)

    def encoder_runs(self, longest: int) -> Ints:
        """As `runs`, for cross attention. Neighbours with one encoder output, such as beams, are joined."""
        if not self.encoder_lengths.any():
            return np.zeros((0, 2), np.int64)
        first_blocks = self.blocks[self.encoder_tables]
        is_new = np.ones(len(self), bool)
        is_new[1:] = first_blocks[1:] != first_blocks[:-1]
        joined = is_new.nonzero()[0]
        return cut_runs(self.first_rows()[joined], np.add.reduceat(self.counts, joined), longest)


def ranges(starts: Ints, counts: Ints) -> Ints:
    """The numbers from each start on, as many as its count, in one array."""
    numbers: Ints = (starts + counts - counts.cumsum()).repeat(counts)
    numbers += np.arange(len(numbers))
    return numbers


def cut_runs(first_rows: Ints, counts: Ints, longest: int) -> Ints:
    """[runs, 2]: these runs of rows, with each that is longer than `longest` cut into several."""
    if counts.max(initial=0) > longest:
        pieces = -(-counts // longest)
        rows_before = ranges(np.zeros_like(pieces), pieces) * longest
        first_rows = first_rows.repeat(pieces) + rows_before
        counts = np.minimum(counts.repeat(pieces) - rows_before, longest)
    runs = np.empty((len(counts), 2), np.int64)
    runs[:, 0] = first_rows
    runs[:, 1] = counts
    return runs
