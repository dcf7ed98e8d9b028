"""Threads that replay a tape together.

An operation is a number of independent items. Each thread claims items from its own share and then from
the others', and moves on once all are done. So a thread that is late or descheduled delays nobody unless it
holds an item, and one that wakes after the step has ended finds nothing to claim and touches nothing.
"""

import hashlib
import logging
import queue
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba.core.caching import FunctionCache
from numpy.typing import NDArray

from sagegen.kernels.cpu import activations, attention, rowwise
from sagegen.kernels.cpu.intrinsics import atomic_load, fetch_add, fill_registers, kernel, pause, yield_core
from sagegen.kernels.cpu.linear import items_of, linear
from sagegen.kernels.cpu.machine import CACHE_LINE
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

logger = logging.getLogger(__name__)

Array = NDArray[Any]
_SPINS_BEFORE_YIELD = 1000
_SOURCES = sorted(Path(__file__).parent.rglob("*.py"))
# A kernel cannot raise, so the recorder refuses any other.
REPLAYED = range(TOP + 1)


@kernel
def _run_row(op: Record, row: int, facts: Record, source_row: int) -> None:
    x, out = op.x + row * op.x_stride, op.out + row * op.out_stride
    if op.kind == NORM:
        rowwise.norm(op, x, op.weight, op.extra, out, op.x_width)
    elif op.kind == QUANTIZE:
        activations.quantize(op, row)
    elif op.kind == ACTIVATE:
        rowwise.activate(op, row)
    elif op.kind == CLAMP:
        rowwise.clamp(x, op.x_width, op.scalar)
    elif op.kind == SOFTCAP:
        rowwise.softcap(x, op.x_width, op.scalar)
    elif op.kind == ROTATE:
        rowwise.rotate(op, row, facts.position)
    elif op.kind == LOW_RANK:
        rowwise.low_rank(op, row, facts.adapter)
    elif op.kind == LOG_SOFTMAX:
        rowwise.log_softmax(x, op.x_width, x + op.x_stride)
    elif op.kind == TOP:
        rowwise.top(x, op.x_width, out, out + op.size, op.out_width)
    elif op.kind == REORDER:
        rowwise.reorder(x, out, op.weight, op.x_width)
    elif op.kind == COPY:
        rowwise.copy_bits(op.x + source_row * op.x_stride, out, op.x_width)


class _OptionalCache(FunctionCache):  # type: ignore[misc]
    """numba's own raises from the kernel's first call, in every thread, when the disk fails it."""

    def load_overload(self, *arguments: Any) -> Any:
        with suppress(Exception):  # a damaged pickle raises many kinds
            return self._load_overload(*arguments)  # numba's own first imports all that compiling needs

    def save_overload(self, *arguments: Any) -> None:
        try:
            super().save_overload(*arguments)
        except Exception as error:
            logger.warning("The CPU kernels are not cached in %s: %s.", self.cache_path, error)
            # numba writes the index first, and it may point at an earlier release's kernels.
            for index in Path(self.cache_path).glob("replay.*.nbi"):
                with suppress(OSError):
                    index.unlink()


def _compile_replay() -> Any:
    # numba's cache watches only the file of the function itself, but its key includes closure variables.
    sources = b"".join(path.read_bytes() for path in _SOURCES)
    version = int.from_bytes(hashlib.sha256(sources).digest()[:4]) + 1

    def replay(
        tape: Array, rows: Array, own_runs: Array, cross_runs: Array, blocks: Array, selected: Array,
        counters: Array, scratch: Array, thread: int,
    ) -> None:  # fmt: skip
        fill_registers()
        threads = scratch.shape[0] if version else 0
        own_scratch: Any = np.int64(scratch.ctypes.data) + thread * scratch.strides[0]
        for number in range(len(tape)):
            op = tape[number]
            count = len(selected) if op.selected else len(rows)
            items, runs = count, cross_runs if op.variant == CROSS else own_runs
            by_heads, fused = op.kind == ATTEND or op.kind == STORE, op.flag != 0 and len(runs) == count
            if op.kind == LINEAR and count:
                items = items_of(op, count, threads)
            elif by_heads:
                items = 0 if op.kind == STORE and fused else len(runs) * op.key_heads
            done = np.int64(counters.ctypes.data) + number * counters.strides[0]
            finished = 0
            for turn in range(threads):
                share = (thread + turn) % threads
                first, end = (
                    (share * items + threads - 1) // threads,
                    ((share + 1) * items + threads - 1) // threads,
                )
                claimed = done + CACHE_LINE * (share + 1)  # each counter has a line to itself
                while first < end and first + atomic_load(claimed) < end:
                    item = first + fetch_add(claimed, 1)
                    if item >= end:
                        break
                    if op.kind == LINEAR:
                        linear(op, item, items, count, threads, own_scratch)
                    elif by_heads:
                        own, head = divmod(item, op.key_heads)  # in the order of the cache
                        if count > 4 * len(runs):  # a prompt's runs read the same keys, so they go together
                            head, own = divmod(item, len(runs))
                        run = runs[own]
                        for row in range(run.row, run.row + run.count * (op.kind == STORE or fused)):
                            attention.store(op, row, rows[row].slot, head)
                        if op.kind == ATTEND:
                            attention.attend(op, run, head, rows[run.row], blocks, own_scratch)
                    else:
                        source_row = selected[item] if op.selected else item
                        _run_row(op, item, rows[source_row], source_row)
                    finished += 1
            if finished:
                fetch_add(done, finished)
            spins = 0
            while atomic_load(done) < items:
                spins += 1
                pause()
                if spins > _SPINS_BEFORE_YIELD:
                    yield_core()

    options = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
    compiled = numba.njit(**options)(replay)
    with suppress(RuntimeError):  # nowhere to write a cache
        compiled._cache = _OptionalCache(replay)  # what `cache=True` does
    return compiled


_replay = _compile_replay()


def cache_is_stale() -> bool:
    """By the files' times, which is quick. A wrong answer only costs time."""
    if not (folder := _replay.stats.cache_path):
        return False
    written = max((path.stat().st_mtime for path in Path(folder).glob("replay.*.nbi")), default=0)
    return written <= max(path.stat().st_mtime for path in _SOURCES)


class ThreadPool:
    """The calling thread and `threads - 1` others."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._inboxes = [queue.SimpleQueue[tuple[Array, ...] | None]() for _ in range(1, threads)]
        self._helpers = [
            threading.Thread(target=_help, args=(inbox, thread), name="sagegen-kernels", daemon=True)
            for thread, inbox in enumerate(self._inboxes, 1)
        ]
        for helper in self._helpers:
            helper.start()

    def replay(self, tape: Array, step: tuple[Array, ...], scratch: Array) -> None:
        """Runs the tape on a step's rows, runs, blocks and selected rows. `scratch` has a row a thread."""
        counters = np.zeros((len(tape), self.threads + 1, CACHE_LINE // 8), np.int64)
        work = (tape, *step, counters, scratch)
        for inbox in self._inboxes:
            inbox.put(work)
        _replay(*work, 0)

    def on_rows(self, count: int, **fields: int | Array) -> None:
        """Runs an operation that needs to know nothing of its rows, or one for each element of the arrays."""
        tape = np.zeros(max(map(np.size, fields.values()), default=1), OPERATION)
        runs, nothing = np.zeros(0, RUN), np.zeros(0, np.int64)
        for name, value in fields.items():
            tape[name] = value
        self.replay(
            tape,
            (np.zeros(count, ROW), runs, runs, nothing, nothing),
            np.zeros((self.threads, 2), np.float32),
        )

    def close(self) -> None:
        for inbox in self._inboxes:
            inbox.put(None)
        # A helper may be the last to hold a tensor, and freeing one while the interpreter exits aborts it.
        for helper in self._helpers:
            helper.join()


def _help(inbox: "queue.SimpleQueue[tuple[Array, ...] | None]", thread: int) -> None:
    while (work := inbox.get()) is not None:
        _replay(*work, thread)
