"""Where a process's Python threads spend their time, from samples of their stacks.

cProfile would slow the calls that it counts, and cannot tell threads apart.
"""

import functools
import random
import re
import sys
import threading
import time
from collections import Counter, defaultdict
from pathlib import Path

import psutil

from benchmarks.report import markdown

SECONDS_BETWEEN_SAMPLES = 0.003
# A thread must give up the GIL wherever it is, or samples would find it only where it waits.
SWITCH_SECONDS = 0.00005
LEAST_SHARE_OF_A_CORE = 0.02
ROWS = 20


def sample_until(finished):
    """Samples the other threads until `finished()`. Returns a table for each kind that used the CPU."""
    samples = Counter()
    innermost = defaultdict(Counter)
    anywhere = defaultdict(Counter)
    cpu_before = _cpu_seconds()
    started = time.perf_counter()
    usual_switch_seconds = sys.getswitchinterval()
    sys.setswitchinterval(SWITCH_SECONDS)
    try:
        while not finished():
            for kind, stack in _stacks():
                samples[kind] += 1
                innermost[kind][stack[0]] += 1
                anywhere[kind].update(set(stack))
            time.sleep(SECONDS_BETWEEN_SAMPLES)
    finally:
        sys.setswitchinterval(usual_switch_seconds)
    seconds = time.perf_counter() - started

    tables = []
    for kind, cpu_seconds in (_cpu_seconds() - cpu_before).most_common():
        if cpu_seconds < LEAST_SHARE_OF_A_CORE * seconds:
            break
        rows = [
            [_name(code), f"{count / samples[kind]:.1%}", f"{anywhere[kind][code] / samples[kind]:.1%}"]
            for code, count in innermost[kind].most_common(ROWS)
        ]
        title = f"{kind}, {cpu_seconds / seconds:.0%} of a core"
        tables.append(markdown([title, "time in it, waits included", "with what it calls"], rows))
    return "\n\n".join(tables)


def _other_threads():
    return [thread for thread in threading.enumerate() if thread is not threading.current_thread()]


@functools.cache
def _kind(thread):
    """The threads of a pool differ only in their numbers, and count as one kind."""
    return re.sub(r"[-_ ]?\d+", "", thread.name)


def _cpu_seconds():
    by_id = {thread.id: thread.user_time + thread.system_time for thread in psutil.Process().threads()}
    by_kind = Counter()
    for thread in _other_threads():
        by_kind[_kind(thread)] += by_id.get(thread.native_id, 0)
    return by_kind


def _stacks():
    """For one thread of each kind, that kind and the code of its frames from the innermost outwards.

    Walking every stack of a large pool would take more time than the threads that are measured.
    """
    threads = _other_threads()
    random.shuffle(threads)
    chosen = {_kind(thread): thread for thread in threads}
    frames = sys._current_frames()
    stacks = []
    for kind, thread in chosen.items():
        stack = []
        frame = frames.get(thread.ident)
        while frame:
            stack.append(frame.f_code)
            frame = frame.f_back
        if stack:
            stacks.append((kind, stack))
    return stacks


def _name(code):
    return f"`{'/'.join(Path(code.co_filename).parts[-2:])}: {code.co_qualname}`"
