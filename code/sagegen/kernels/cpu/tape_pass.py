"""A recorded forward pass, ready to run on any step."""

import torch
from torch import Tensor

from sagegen.kernels.cpu import tape
from sagegen.kernels.cpu.attention import scratch_floats
from sagegen.kernels.cpu.machine import PANEL, PART, TILE_ROWS
from sagegen.kernels.cpu.recorder import Buffer, Recorder
from sagegen.kernels.cpu.replay import ThreadPool
from sagegen.kernels.step import ADAPTER, ENCODER_LENGTH, LENGTH, POSITION, Ints, Step


class TapePass:
    """Implements Pass by replaying a recorder's tape. `result` is the logits' buffer; an encoder has none."""

    def __init__(
        self, recorder: Recorder, result: Buffer | None, pool: ThreadPool, head_size: int, max_keys: int
    ) -> None:
        if recorder.embedding is None:
            raise NotImplementedError("the CPU tape takes one embedding, as its first operation")
        self._recorder = recorder  # it holds the memory that the tape points to
        self._embedding = recorder.embedding
        self._tape = recorder.finish_tape()
        self._pool = pool
        self._max_keys = max_keys
        self._num_blocks = recorder.cache.shape[1]
        self._logits = torch.empty(0, 0) if result is None else result.memory[:, : result.width]
        # A thread's scratch memory holds attention's workspace or two widened panels, in whole cache lines.
        num_floats = max(scratch_floats(head_size, max_keys), 2 * PANEL * PART)
        self._scratch = torch.empty(pool.threads, num_floats + -num_floats % PANEL).numpy()

    def __call__(self, step: Step) -> Tensor:
        """Checks the step, copies its blocks, embeds its tokens and replays the tape. Returns the logits."""
        recorder = self._recorder
        rows = step.rows()

        # The kernels use raw addresses, so a mistake above must stop here.
        highest = rows.max(0).tolist()
        if (
            len(rows) > recorder.max_rows
            or max(highest[LENGTH], highest[ENCODER_LENGTH]) > self._max_keys
            or step.blocks.max() >= self._num_blocks
            or (recorder.num_adapters and highest[ADAPTER] >= recorder.num_adapters)
        ):
            raise IndexError("a step exceeds the sizes that its pass was compiled for")

        if len(step.copies):
            self._copy_blocks(step.copies)

        embedded, table, scale, positions = self._embedding
        x = embedded[: len(rows)].copy_(table.index_select(0, torch.from_numpy(step.tokens)))
        if scale != 1:
            x *= scale
        if positions is not None:
            x += positions.index_select(0, torch.from_numpy(rows[:, POSITION].copy()))

        row_records = rows.view(tape.ROW).ravel()
        self_runs = step.runs(TILE_ROWS).view(tape.RUN).ravel()
        cross_runs = step.encoder_runs(TILE_ROWS).view(tape.RUN).ravel()
        output_rows = step.output_rows()
        self._pool.replay(
            self._tape, (row_records, self_runs, cross_runs, step.blocks, output_rows), self._scratch
        )
        return self._logits[: len(output_rows)]

    def _copy_blocks(self, copies: Ints) -> None:
        """Copies blocks of the cache to their targets. Each copy is an operation, whose rows are layers."""
        if copies.max() >= self._num_blocks:
            raise IndexError("a step copies a block that the cache lacks")
        cache = self._recorder.cache
        block_bytes = cache[0, 0].nbytes
        layer_bytes = cache[0].nbytes
        sources, targets = cache.data_ptr() + block_bytes * copies.T
        self._pool.run_rowwise(
            num_rows=len(cache),
            num_operations=len(copies),
            kind=tape.COPY,
            x=sources,
            x_stride=layer_bytes,
            x_width=block_bytes // 4,
            out=targets,
            out_stride=layer_bytes,
        )
