"""A recorded forward pass, ready to run on any step."""

import torch
from torch import Tensor

from sagegen.kernels.cpu import tape
from sagegen.kernels.cpu.attention import scratch_floats
from sagegen.kernels.cpu.machine import PANEL, PART, TILE_ROWS
from sagegen.kernels.cpu.recorder import Buffer, Recorder
from sagegen.kernels.cpu.replay import Array, Replay, StepArrays, ThreadPool
from sagegen.kernels.step import ADAPTER, ENCODER_LENGTH, LENGTH, STATE, Step


class Replayer:
    """Runs a recorder's tapes on the steps that they were recorded for."""

    def __init__(self, recorder: Recorder, pool: ThreadPool, max_keys: int) -> None:
        self.recorder = recorder  # it holds the memory that the tapes point to
        self._pool = pool
        self._max_keys = max_keys
        self._num_blocks = recorder.cache.blocks.shape[1]
        self._num_states = recorder.cache.states.shape[1]
        # A thread's scratch memory holds attention's workspace or two widened panels, in whole cache lines.
        head_size = max(heads.size for heads in recorder.cache.shape.heads)
        num_floats = max(scratch_floats(head_size, max_keys), 2 * PANEL * PART)
        self._scratch = torch.empty(pool.threads, num_floats + -num_floats % PANEL).numpy()

    def begin(self, step: Step) -> StepArrays:
        """Checks a step, copies its blocks, and returns its arrays."""
        recorder = self.recorder
        rows = step.rows()

        # The kernels use raw addresses, so a mistake above must stop here.
        highest = rows.max(0).tolist()
        if (
            len(rows) > recorder.max_rows
            or max(highest[LENGTH], highest[ENCODER_LENGTH]) > self._max_keys
            or step.blocks.max() >= self._num_blocks
            or (self._num_states and highest[STATE] >= self._num_states)
            or (recorder.num_adapters and highest[ADAPTER] >= recorder.num_adapters)
        ):
            raise IndexError("a step exceeds the sizes that its pass was compiled for")

        if len(step.copies):
            self._pool.copy_in_layers(recorder.cache.blocks, step.copies)
        arrays = StepArrays(
            rows=rows.view(tape.ROW).ravel(),
            self_runs=step.runs(TILE_ROWS).view(tape.RUN).ravel(),
            cross_runs=step.encoder_runs(TILE_ROWS).view(tape.RUN).ravel(),
            blocks=step.blocks,
            output_rows=step.output_rows(),
        )
        if self._num_states:
            return arrays._replace(spans=step.runs(len(rows)).view(tape.RUN).ravel())
        return arrays

    def replay(self, operations: Array, arrays: StepArrays) -> Replay:
        """Starts a tape on a step that has begun."""
        return self._pool.begin(operations, arrays, self._scratch)


class TapePass:
    """Implements Pass by replaying one tape. `result` is the logits' buffer; an encoder has none."""

    def __init__(self, replayer: Replayer, result: Buffer | None) -> None:
        recorder = replayer.recorder
        if not recorder.embeddings:
            raise NotImplementedError("the CPU tape must start with an embedding")
        self._replayer = replayer
        self._embeddings = recorder.embeddings
        self._tape = recorder.finish_tape()
        self._logits = torch.empty(0, 0) if result is None else result.view()

    def __call__(self, step: Step) -> Tensor:
        """Embeds a step's tokens, replays the tape, and returns the logits."""
        arrays = self._replayer.begin(step)
        tokens = torch.from_numpy(step.tokens)
        for embedded, table, scale, positions, special in self._embeddings:
            x = embedded[: len(tokens)].copy_(table.index_select(0, tokens))
            if scale != 1:
                x *= scale
            if special:
                special.replace_in(x, tokens)
            if positions is not None:
                x += positions.index_select(0, torch.from_numpy(arrays.rows["position"].copy()))
        self._replayer.replay(self._tape, arrays).run(len(self._tape))
        return self._logits[: len(arrays.output_rows)]
