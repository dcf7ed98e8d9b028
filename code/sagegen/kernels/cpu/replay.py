"""Threads that replay a tape together.

An operation is a number of independent items. Each thread claims items from its own share and then from
the others', and moves on once all are done. So a thread that is late or descheduled delays nobody unless it
holds an item, and one that wakes after the step has ended finds nothing to claim and touches nothing.

An item of a LINEAR is a few panels, one of a STORE or an ATTEND is a run's head of keys, and any other is a
row. An operation has a counter of its finished items, and then one of the claims on each thread's share.
"""

import hashlib
import queue
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

from sagegen.kernels.cpu import activations, attention, linear, rowwise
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
    COPY,
    CROSS,
    LINEAR,
    LOG_SOFTMAX,
    LOW_RANK,
    NORM,
    OPERATION,
    QUANTIZE,
    REORDER,
    ROTATE,
    ROW,
    RUN,
    SOFTCAP,
    STORE,
    TOP,
    Record,
)

Array = NDArray[Any]
_SPINS_BEFORE_YIELD = 1000
_SOURCES = sorted(Path(__file__).parent.rglob("*.py"))
# The kinds of operation that this file runs. A kernel cannot raise, so the recorder refuses any other.
REPLAYED = range(TOP + 1)


@inlined_kernel
def _count_items(op: Record, num_rows: int, num_runs: int, is_fused: bool, num_threads: int) -> int:
    """Returns how many items an operation has in this step."""
    if op.kind == LINEAR and num_rows:
        return linear.count_items(op, num_rows, num_threads)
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


@kernel
def _run_row(op: Record, row: int, token: Record, step_row: int) -> None:
    """Runs an operation on one row of its buffers. That is row `step_row` of the step, and `token` its ROW.

    The two numbers differ once the rows that need logits have been gathered, which a COPY does.
    """
    x = op.x + row * op.x_stride
    out = op.out + row * op.out_stride
    if op.kind == NORM:
        rowwise.norm(op, x, op.norm_weight, out, op.x_width)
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
    elif op.kind == COPY:
        rowwise.copy_bits(op.x + step_row * op.x_stride, out, op.x_width)


@inlined_kernel
def _finish_operation(done_counter: int, num_finished: int, num_items: int) -> None:
    """Reports the items that this thread has finished, and waits until the other threads' are done too."""
    if num_finished:
        fetch_add(done_counter, num_finished)
    spins = 0
    while atomic_load(done_counter) < num_items:
        spins += 1
        pause()
        if spins > _SPINS_BEFORE_YIELD:
            yield_core()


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
        blocks: Array,
        output_rows: Array,
        counters: Array,
        all_scratch: Array,
        thread: int,
    ) -> None:
        """Does one thread's part of every operation on the tape."""
        fill_registers()
        num_threads = all_scratch.shape[0] if version else 0  # never 0: this puts `version` in the closure
        scratch: Any = np.int64(all_scratch.ctypes.data) + thread * all_scratch.strides[0]
        for number in range(len(tape)):
            op = tape[number]
            num_rows = len(output_rows) if op.on_output_rows else len(rows)
            runs = cross_runs if op.attention_kind == CROSS else self_runs
            is_fused = op.can_fuse != 0 and len(runs) == num_rows  # every run is one token
            num_items = _count_items(op, num_rows, len(runs), is_fused, num_threads)
            done_counter: Any = np.int64(counters.ctypes.data) + number * counters.strides[0]

            num_finished: Any = np.int64(0)  # for a plain 0, numba would compile a callee twice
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
                        linear.run_item(op, item, num_items, num_rows, num_threads, scratch)
                    elif op.kind == STORE or op.kind == ATTEND:
                        _run_head(op, item, rows, runs, blocks, is_fused, scratch)
                    else:
                        step_row = output_rows[item] if op.on_output_rows else item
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

    def replay(self, tape: Array, step: tuple[Array, ...], scratch: Array) -> None:
        """Runs the tape, and returns when it is done. `scratch` has a row for each thread.

        `step` is the rows, the runs of self attention and of cross attention, the blocks and the output rows.
        """
        counters = np.zeros((len(tape), self.threads + 1, CACHE_LINE // 8), np.int64)
        work = (tape, *step, counters, scratch)
        for inbox in self._inboxes:
            inbox.put(work)
        _replay(*work, 0)

    def run_rowwise(self, num_rows: int, num_operations: int = 1, **fields: int | Array) -> None:
        """Runs operations with these fields, on rows that belong to no step.

        A field that is an array has a value for each operation.
        """
        tape = np.zeros(num_operations, OPERATION)
        for name, value in fields.items():
            tape[name] = value
        no_runs = np.zeros(0, RUN)
        no_numbers = np.zeros(0, np.int64)
        step = (np.zeros(num_rows, ROW), no_runs, no_runs, no_numbers, no_numbers)
        self.replay(tape, step, np.zeros((self.threads, 2), np.float32))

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
        _replay(*work, thread)
