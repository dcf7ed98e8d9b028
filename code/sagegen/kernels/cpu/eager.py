"""Operations that run at once, for a forward pass that is transformers' own code and so cannot be recorded.

Each block of operations has a short tape, which is recorded when the block first runs. A step appends those
to one long tape as it goes, so the helper threads are woken once and not for every block.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sagegen.kernels.cpu.packing import PackedMatrix
from sagegen.kernels.cpu.recorder import Buffer, Recorder
from sagegen.kernels.cpu.replay import Array, Replay, StepArrays
from sagegen.kernels.cpu.tape import OPERATION
from sagegen.kernels.cpu.tape_pass import Replayer
from sagegen.kernels.interface import Block, Forward
from sagegen.kernels.step import Ints, Step

_LONG_TAPE = 512  # operations
# Operations are copied as int64 words, since numpy copies records field by field.
_WORDS = OPERATION.itemsize // 8
_FIELDS: Any = OPERATION.fields
_X, _OUT = (_FIELDS[name][1] // 8 for name in ("x", "out"))


@dataclass(frozen=True)
class _ShortTape:
    """A block's operations. The first ones copy its inputs from tensors, and the last its result to one."""

    words: Array  # [operations, _WORDS]
    input_sizes: list[tuple[int, int]]  # each one's rows for a token, and its width
    result_size: tuple[int, int]


class EagerPass:
    """Implements Pass by calling `forward` for every step."""

    def __init__(self, forward: Forward, replayer: Replayer) -> None:
        self._forward = forward
        self._replayer = replayer
        self._short_tapes: dict[Hashable, _ShortTape] = {}

    def __call__(self, step: Step) -> Tensor:
        replayer = self._replayer
        long_tape = _LongTape(replayer)
        recorder = replayer.recorder
        ops = CpuEagerOps(
            step, recorder.cache.states, replayer.begin(step), recorder, self._short_tapes, long_tape
        )
        try:
            logits: Tensor = self._forward(ops)
        finally:
            long_tape.close()
        return logits


class _LongTape:
    """Runs short tapes in turn. It starts anew when it is full, or when the rows are others."""

    _words: Array
    _arrays: StepArrays

    def __init__(self, replayer: Replayer) -> None:
        self._replayer = replayer
        self._replay: Replay | None = None

    def run(self, words: Array, arrays: StepArrays) -> None:
        """Appends operations, and returns when they are done."""
        replay = self._replay
        if replay is None or arrays is not self._arrays or replay.num_done + len(words) > len(self._words):
            self.close()
            self._arrays = arrays
            self._words = np.empty((max(_LONG_TAPE, len(words)), _WORDS), np.int64)
            replay = self._replay = self._replayer.replay(self._words.view(OPERATION).ravel(), arrays)
        self._words[replay.num_done : replay.num_done + len(words)] = words
        replay.run(len(words))

    def close(self) -> None:
        """Lets the helper threads sleep."""
        if self._replay:
            self._replay.close()


@dataclass
class CpuEagerOps:
    """Implements EagerOps for one step."""

    step: Step
    states: Tensor
    _arrays: StepArrays
    _recorder: Recorder
    _short_tapes: dict[Hashable, _ShortTape]
    _long_tape: _LongTape

    def inputs(self) -> tuple[Tensor, Tensor]:
        """Returns each row's token and its position."""
        return torch.from_numpy(self.step.tokens), torch.from_numpy(self._arrays.rows["position"].copy())

    def on_rows(self, rows: Ints) -> "CpuEagerOps":
        """Returns operations whose `run` takes just these of the step's rows."""
        return replace(self, _arrays=StepArrays(self._arrays.rows[rows]))

    def run(self, block: Block, x: Tensor) -> Tensor:
        """Returns the block's result for `x`."""
        return self._run(block, block, x)

    def experts(
        self, x: Tensor, routes: Tensor, up: PackedMatrix, activate: Callable[[Tensor], Tensor],
        down: PackedMatrix,
    ) -> Tensor:  # fmt: skip
        """Returns the weighted sum of down(activate(up(x))) over each row's experts."""
        sorted_choices = []  # the first tape's, which the second reads

        def record_up(recorder: Recorder, rows: Buffer, routes_rows: Buffer) -> Buffer:
            sorted_choices.append(recorder.sort_choices(routes_rows, up.num_experts))
            return recorder.experts_up(rows, sorted_choices[0], up)

        def record_down(recorder: Recorder, rows: Buffer) -> Buffer:
            return recorder.experts_down(rows, sorted_choices[0], down)

        hidden = activate(self._run(id(up), record_up, x, routes))
        return self._run(id(down), record_down, hidden.contiguous())

    def outputs(self, x: Tensor) -> Tensor:
        """Returns the rows that need logits. Every later operation works on those."""
        selected = self._arrays.output_rows
        self._arrays = StepArrays(self._arrays.rows[selected])
        return x[torch.from_numpy(selected)]

    def _run(self, key: Hashable, record: Callable[..., Buffer], *inputs: Tensor) -> Tensor:
        """Replays the short tape `key` on these inputs, and returns its result."""
        num_tokens = len(self._arrays.rows)
        key = key, len(inputs[0]) // num_tokens if num_tokens else 1  # the head may get no rows
        short_tape = self._short_tapes.get(key)
        if short_tape is None:
            short_tape = self._short_tapes[key] = self._record(record, inputs)
        words = short_tape.words
        for number, x in enumerate(inputs):
            rows, width = short_tape.input_sizes[number]
            # The kernels use raw addresses, so a mistake above must stop here.
            if x.dtype != torch.float32 or not x.is_contiguous() or x.shape != (num_tokens * rows, width):
                raise ValueError("a block's input is not what its tape was recorded for")
            words[number, _X] = x.data_ptr()
        rows, width = short_tape.result_size
        result = torch.empty(num_tokens * rows, width, dtype=torch.float32)
        words[-1, _OUT] = result.data_ptr()
        self._long_tape.run(words, self._arrays)
        return result

    def _record(self, record: Callable[..., Buffer], inputs: tuple[Tensor, ...]) -> _ShortTape:
        """Has `record` write a short tape, on buffers like these inputs."""
        recorder = self._recorder
        num_tokens = max(len(self._arrays.rows), 1)
        sizes = [(max(len(x) // num_tokens, 1), x.shape[1]) for x in inputs]
        buffers = [recorder.copy(recorder.new_buffer(width, False, rows)) for rows, width in sizes]
        result = recorder.copy(record(recorder, *buffers))
        operations = recorder.finish_tape()
        operations["x_stride"][: len(inputs)] = [4 * width for _, width in sizes]
        operations["out_stride"][-1] = 4 * result.width
        return _ShortTape(
            operations.view(np.int64).reshape(-1, _WORDS), sizes, (result.rows_per_token, result.width)
        )
