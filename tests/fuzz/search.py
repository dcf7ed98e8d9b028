"""The search: an input that takes a new step through our code is kept, and changed further."""

import math
import random
import signal
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass, field
from pathlib import Path

from sagegen.errors import SagegenError
from support import ROOT

OURS = (str(ROOT / "code"), str(ROOT / "deploy"))
LONGEST_KEPT = 2000  # a longer input is not traced, which would be slow


class Hang(BaseException):
    """No `except Exception` of a reader can swallow it."""


@dataclass
class Found:
    tried: int = 0
    refused: int = 0
    steps: set = field(default_factory=set)
    faults: dict = field(default_factory=dict)  # the shortest input for each exception and place


def search(target, seed, *, seconds=math.inf, inputs=math.inf, patience=10):
    """An input hangs when it takes `patience`. Both count CPU seconds, so a busy machine changes nothing."""
    chance, found, kept = random.Random(seed), Found(), list(target.seeds)
    target.prepare()
    end = time.process_time() + seconds
    with tempfile.TemporaryDirectory() as scratch:
        while found.tried < inputs and time.process_time() < end:
            data = target.change(chance, chance.choice(chance.choice([target.seeds, kept])), target.words)
            known, steps = len(found.steps), found.steps if len(data) < LONGEST_KEPT else None
            try:
                _watched(lambda data=data: target.read(data, Path(scratch)), steps, patience)
            except SagegenError:
                found.refused += 1
            except (Exception, Hang) as error:
                frames = traceback.extract_tb(error.__traceback__)
                last = next((frame for frame in frames[::-1] if frame.filename.startswith(OURS)), frames[-1])
                fault = f"{type(error).__name__} at {last.filename}:{last.lineno}"
                found.faults[fault] = min(data, found.faults.get(fault, data), key=len)
            found.tried += 1
            if len(found.steps) > known:
                kept.append(data)
    return found


def _watched(read, steps, patience):
    def enter(frame, event, argument):
        code, before = frame.f_code, 0

        def step(frame, event, argument):
            nonlocal before
            steps.add((code.co_filename, before, before := frame.f_lineno))
            return step

        return step if code.co_filename.startswith(OURS) else None

    def ring(number, frame):
        raise Hang

    handler, tracer = signal.signal(signal.SIGPROF, ring), sys.gettrace()
    timer = signal.setitimer(signal.ITIMER_PROF, patience)
    sys.settrace(None if steps is None else enter)
    try:
        read()
    finally:
        sys.settrace(tracer)
        signal.setitimer(signal.ITIMER_PROF, *timer)
        signal.signal(signal.SIGPROF, handler)
