"""Threads that replay a tape together.

An operation is a number of independent items. Each thread claims items from its own share and then from
the others', and moves on once all are done. So a thread that is late or descheduled delays nobody unless it
holds an item, and one that wakes after the step has ended finds nothing to claim and touches nothing.

An item of a product is a few panels, one of a STORE or an ATTEND is a run's head of keys, one of a recurrent
operation is a part of a span, and most others are a row. An operation has a counter of its finished items,
and then one of the claims on each thread's share.
"""

import hashlib
import queue
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numba
import numpy as np
from numpy.typing import NDArray

from sagegen.kernels.cpu import activations, attention, experts, linear, recurrent, rowwise
from sagegen.kernels.cpu.intrinsics import (
    atomic_load,
    fetch_add,
    fill_registers,
    inlined_kernel,
    kernel,
    pause,
    yield_core,
)
from sagegen.kernels.cpu.machine import CACHE_LINE
from sagegen.kernels.cpu.numba_cache import INDEX_FILES, OptionalCache
from sagegen.kernels.cpu.tape import (
    ACTIVATE,
    ATTEND,
    CLAMP,
    COMBINE,
    CONVOLVE,
    COPY,
    CROSS,
    DELTA_RULE,
    EXPERT_LINEAR,
    GATE,
    GATHER,
    LINEAR,
    LOG_SOFTMAX,
    LOW_RANK,
    NORM,
    OPERATION,
    QUANTIZE,
    REORDER,
    ROTATE,
    ROUTE,
    ROW,
    RUN,
    SCALE,
    SOFTCAP,
    SORT_CHOICES,
    STORE,
    TOP,
    Record,
)

Array = NDArray[Any]
_SPINS_BEFORE_YIELD = 1000
# A tape's progress: how many operations it has, and whether no more will come.
_WRITTEN, _IS_CLOSED = range(2)
_SOURCES = sorted(Path(__file__).parent.rglob("*.py"))
# The kinds of operation that this file runs. A kernel cannot raise, so the recorder refuses any other.
REPLAYED = range(SCALE + 1)
_ZERO: Any = np.int64(0)  # for a plain 0, numba would compile a callee twice


class StepArrays(NamedTuple):
    """A step, as the kernels read it."""

    rows: Array  # of ROW
    self_runs: Array = np.zeros(0, RUN)
    cross_runs: Array = np.zeros(0, RUN)
    spans: Array = np.zeros(0, RUN)
    blocks: Array = np.zeros(0, np.int64)
    output_rows: Array = np.zeros(0, np.int64)


@inlined_kernel
def _count_span_parts(op: Record) -> int:
    """Returns how many items a recurrent operation has for each span."""
    if op.kind == DELTA_RULE:
        num_parts: int = op.value_heads
    else:
        num_parts = (op.x_width + recurrent.CHANNELS - 1) // recurrent.CHANNELS
    return num_parts


@inlined_kernel
def _count_items(op: Record, num_rows: int, num_runs: int, is_fused: bool, num_threads: int) -> int:
    """Returns how many items an operation has in this step. A recurrent one's runs are whole spans."""
    if op.kind == LINEAR and num_rows:
        return linear.count_items(op, num_rows, num_threads)
    if op.kind == EXPERT_LINEAR:
        return experts.count_items(op, num_rows, num_threads)
    if op.kind == SORT_CHOICES:
        return min(num_rows, 1)
    if op.kind == CONVOLVE or op.kind == DELTA_RULE:
        return num_runs * _count_span_parts(op)
    if op.kind == STORE and is_fused:
        return 0
    if op.kind == STORE or op.kind == ATTEND:
        num_items: int = num_runs * op.key_heads
        return num_items
    return num_rows


@inlined_kernel
def _run_head(
    op: Record, item: int, rows: Array, runs: Array, blocks: Array, is_fused: bool, scratch: int
) -> None:
    """Runs one item of a STORE or an ATTEND: one head of keys, for one run of rows."""
    if len(rows) > 4 * len(runs):  # a prompt's runs read the same keys, so they go together
        key_head = item // len(runs)
        run = runs[item % len(runs)]
    else:  # in the order of the cache
        key_head = item % op.key_heads
        run = runs[item // op.key_heads]
    if op.kind == STORE or is_fused:
        for row in range(run.first_row, run.first_row + run.num_rows):
            attention.store(op, row, rows[row].slot, key_head)
    if op.kind == ATTEND:
        attention.attend(op, run, key_head, rows[run.first_row], blocks, scratch)


@inlined_kernel
def _run_span_part(op: Record, item: int, rows: Array, spans: Array, scratch: int) -> None:
    """Runs one item of a CONVOLVE or a DELTA_RULE."""
    num_parts = _count_span_parts(op)
    span = spans[item // num_parts]
    if op.kind == CONVOLVE:
        recurrent.convolve(op, span, rows[span.first_row], item % num_parts)
    else:
        recurrent.delta_rule(op, span, rows[span.first_row], item % num_parts, scratch)


@kernel
def _run_row(op: Record, row: int, token: Record, step_row: int) -> None:
    """Runs an operation on one row of its buffers. That is row `step_row` of the step, and `token` its ROW.

    The two numbers differ once the rows that need logits have been gathered, which a COPY does.
    """
    x = op.x + row * op.x_stride
    out = op.out + row * op.out_stride
    if op.kind == NORM:
        for offset in range(0, 4 * op.x_width, 4 * op.head_size):
            rowwise.norm(op, x + offset, op.norm_weight, out + offset, op.head_size)
    elif op.kind == SCALE:
        rowwise.scale(x, op.x_width, op.factor)
    elif op.kind == QUANTIZE:
        activations.quantize(op, x, out)
    elif op.kind == ACTIVATE:
        rowwise.activate(op, x, out)
    elif op.kind == CLAMP:
        rowwise.clamp(x, op.x_width, op.limit)
    elif op.kind == SOFTCAP:
        rowwise.softcap(x, op.x_width, op.limit)
    elif op.kind == ROTATE:
        rowwise.rotate(op, x, token.position)
    elif op.kind == LOW_RANK:
        rowwise.add_low_rank(op, x, out, token.adapter)
    elif op.kind == LOG_SOFTMAX:
        rowwise.log_softmax(x, op.x_width, x + op.x_stride)
    elif op.kind == TOP:
        rowwise.top_scores(x, op.x_width, out, op.out_tokens + row * op.out_stride, op.out_width)
    elif op.kind == REORDER:
        rowwise.reorder(x, out, op.order, op.x_width)
    elif op.kind == GATE:
        rowwise.apply_gates(op, x, op.gates + row * op.gates_stride, out)
    elif op.kind == ROUTE:
        experts.route(op, x, out)
    elif op.kind == GATHER:
        experts.gather(op, row)
    elif op.kind == COMBINE:
        experts.combine(op, row)
    elif op.kind == COPY:
        rowwise.copy_bits(op.x + step_row * op.x_stride if op.on_output_rows else x, out, op.x_width)


@inlined_kernel
def _spin(spins: int) -> int:
    """Waits for a moment, and returns how often it has. A long wait offers the core to other threads."""
    pause()
    if spins > _SPINS_BEFORE_YIELD:
        yield_core()
    return spins + 1


@inlined_kernel
def _finish_operation(done_counter: int, num_finished: int, num_items: int) -> None:
    """Reports the items that this thread has finished, and waits until the other threads' are done too."""
    if num_finished:
        fetch_add(done_counter, num_finished)
    spins = 0
    while atomic_load(done_counter) < num_items:
        spins = _spin(spins)


@inlined_kernel
def _await_operation(progress: int, number: int) -> bool:
    """Waits until the tape has an operation of that number. Returns False if it is closed before."""
    spins = 0
    while atomic_load(progress + 8 * _WRITTEN) <= number:
        if atomic_load(progress + 8 * _IS_CLOSED):
            return False
        spins = _spin(spins)
    return True


def _make_replay() -> Any:
    """Returns the one kernel that Python calls. Its first call compiles it, or loads it from the cache."""
    # numba's cache watches only the file of the function itself, but its key includes closure variables.
    sources = b"".join(path.read_bytes() for path in _SOURCES)
    version = int.from_bytes(hashlib.sha256(sources).digest()[:4]) + 1

    def replay(
        tape: Array,
        rows: Array,
        self_runs: Array,
        cross_runs: Array,
        spans: Array,
        blocks: Array,
        output_rows: Array,
        counters: Array,
        all_scratch: Array,
        progress: Array,
        thread: int,
        first_number: int,
        end_number: int,
    ) -> None:
        """Does one thread's part of these operations of the tape. Thread 0 has just written them."""
        fill_registers()
        progress_address: Any = np.int64(progress.ctypes.data)
        if thread == 0:
            fetch_add(progress_address + 8 * _WRITTEN, end_number - first_number)
        num_threads = all_scratch.shape[0] if version else 0  # never 0: this puts `version` in the closure
        scratch: Any = np.int64(all_scratch.ctypes.data) + thread * all_scratch.strides[0]
        for number in range(first_number, end_number):
            if not _await_operation(progress_address, number):
                return
            op = tape[number]
            num_rows = len(output_rows) if op.on_output_rows else len(rows)
            rows_per_token = op.num_chosen if op.on_choices else 1
            num_rows *= rows_per_token
            is_recurrent = op.kind == CONVOLVE or op.kind == DELTA_RULE
            runs = cross_runs if op.attention_kind == CROSS else self_runs
            if is_recurrent:
                runs = spans
            is_fused = op.can_fuse != 0 and len(runs) == num_rows  # every run is one token
            num_items = _count_items(op, num_rows, len(runs), is_fused, num_threads)
            done_counter: Any = np.int64(counters.ctypes.data) + number * counters.strides[0]

            num_finished: Any = _ZERO
            for turn in range(num_threads):
                share = (thread + turn) % num_threads
                first = (share * num_items + num_threads - 1) // num_threads
                end = ((share + 1) * num_items + num_threads - 1) // num_threads
                claims = done_counter + CACHE_LINE * (share + 1)  # each counter has a line to itself
                while first < end and first + atomic_load(claims) < end:
                    item = first + fetch_add(claims, 1)
                    if item >= end:  # another thread took the last one meanwhile
                        break
                    if op.kind == LINEAR:
                        linear.run_item(op, item, num_items, _ZERO, _ZERO, num_rows, num_threads, scratch)
                    elif op.kind == EXPERT_LINEAR:
                        experts.multiply(op, item, num_threads, scratch)
                    elif op.kind == SORT_CHOICES:
                        experts.sort_choices(op, num_rows)
                    elif is_recurrent:
                        _run_span_part(op, item, rows, spans, scratch)
                    elif op.kind == STORE or op.kind == ATTEND:
                        _run_head(op, item, rows, runs, blocks, is_fused, scratch)
                    else:
                        token = item // rows_per_token
                        step_row = output_rows[token] if op.on_output_rows else token
                        _run_row(op, item, rows[step_row], step_row)
                    num_finished += 1
            _finish_operation(done_counter, num_finished, num_items)

    options = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
    compiled = numba.njit(**options)(replay)
    with suppress(RuntimeError):  # nowhere to write a cache
        compiled._cache = OptionalCache(replay)  # what `cache=True` does
    return compiled


_replay = _make_replay()


def cache_is_stale() -> bool:
    """Returns True if the kernels have a cache on disk that is empty or older than their source.

    It goes by the files' times, which is quick. A wrong answer only costs time.
    """
    folder = _replay.stats.cache_path
    if not folder:
        return False
    written = max((path.stat().st_mtime for path in Path(folder).glob(INDEX_FILES)), default=0)
    return written <= max(path.stat().st_mtime for path in _SOURCES)


class Replay:
    """A tape that is under way. The helpers spin for each next operation, until its last or until `close`."""

    def __init__(self, work: tuple[Array, ...]) -> None:
        self.num_done = 0
        self._work = work

    def run(self, count: int) -> None:
        """Runs the tape's next `count` operations, and returns when they are done."""
        first = self.num_done
        self.num_done += count
        _replay(*self._work, 0, first, self.num_done)

    def close(self) -> None:
        """Lets the helpers go before the tape's end."""
        self._work[-1][_IS_CLOSED] = 1


class ThreadPool:
    """Replays tapes on the calling thread and `threads - 1` helper threads."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._inboxes = [queue.SimpleQueue[tuple[Array, ...] | None]() for _ in range(1, threads)]
        self._helpers = [
            threading.Thread(target=_run_helper, args=(inbox, thread), name="sagegen-kernels", daemon=True)
            for thread, inbox in enumerate(self._inboxes, 1)
        ]
        for helper in self._helpers:
            helper.start()

    def replay(self, tape: Array, step: StepArrays, scratch: Array) -> None:
        """Runs the tape, and returns when it is done. `scratch` has a row for each thread."""
        self.begin(tape, step, scratch).run(len(tape))

    def begin(self, tape: Array, step: StepArrays, scratch: Array) -> Replay:
        """Wakes the helpers for a tape, whose operations may still be written."""
        counters = np.zeros((len(tape), self.threads + 1, CACHE_LINE // 8), np.int64)
        work = (tape, *step, counters, scratch, np.zeros(2, np.int64))
        for inbox in self._inboxes:
            inbox.put(work)
        return Replay(work)

    def run_rowwise(self, num_rows: int, num_operations: int = 1, **fields: int | Array) -> None:
        """Runs operations with these fields, on rows that belong to no step.

        A field that is an array has a value for each operation.
        """
        tape = np.zeros(num_operations, OPERATION)
        for name, value in fields.items():
            tape[name] = value
        self.replay(tape, StepArrays(np.zeros(num_rows, ROW)), np.zeros((self.threads, 2), np.float32))

    def copy_in_layers(self, memory: Any, copies: Array) -> None:
        """Copies items of a tensor [layers, items, numbers]. `copies` is [copies, 2]: source and target.

        Each copy is an operation, whose rows are layers.
        """
        if copies.max() >= memory.shape[1]:
            raise IndexError("a step copies a block or a state that the cache lacks")
        item_bytes = memory[0, 0].nbytes
        layer_bytes = memory[0].nbytes
        sources, targets = memory.data_ptr() + item_bytes * copies.T
        self.run_rowwise(
            num_rows=len(memory),
            num_operations=len(copies),
            kind=COPY,
            x=sources,
            x_stride=layer_bytes,
            x_width=item_bytes // 4,
            out=targets,
            out_stride=layer_bytes,
        )

    def close(self) -> None:
        """Ends the helper threads, and waits for them."""
        for inbox in self._inboxes:
            inbox.put(None)
        # A helper may be the last to hold a tensor, and freeing one while the interpreter exits aborts it.
        for helper in self._helpers:
            helper.join()


def _run_helper(inbox: "queue.SimpleQueue[tuple[Array, ...] | None]", thread: int) -> None:
    """Joins in each replay that arrives in the inbox, until None does."""
    while (work := inbox.get()) is not None:
        _replay(*work, thread, 0, len(work[0]))
