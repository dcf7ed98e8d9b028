"""Compares each Triton kernel with its torch form, and times both, on the calls that a model really makes."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import fields, is_dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from sagegen.kernels.torch.forms import Forms, dequantize
from sagegen.kernels.torch.graphs import Capture

Stopwatch = Callable[[Callable[[], Any]], float]
_TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.01, torch.bfloat16: 0.04}  # of a row's length
_SLOWER = 1.1  # below this, two starts on one card could disagree
_REPEATS = 8


class Check:
    """Run a model on `forms`, then ask for the `problems`. The model itself gets the torch forms' results."""

    def __init__(self, candidates: Forms, dtype: torch.dtype, stopwatch: Stopwatch | None) -> None:
        self._candidates, self._dtype, self._stopwatch = candidates, dtype, stopwatch
        self.called: set[str] = set()
        self._seen: set[Hashable] = set()
        self._failures: dict[str, str] = {}
        self._ratios: dict[str, list[float]] = defaultdict(list)
        self.forms = Forms(**{field.name: partial(self._call, field.name) for field in fields(Forms)})

    def problems(self) -> dict[str, str]:
        """Why each kernel that should not be used should not."""
        means = {name: math.prod(ratios) ** (1 / len(ratios)) for name, ratios in self._ratios.items()}
        slow = {name: f"it takes {mean:.1f} times as long" for name, mean in means.items() if mean > _SLOWER}
        return slow | self._failures

    def _call(self, name: str, *arguments: Any) -> Any:
        ours, theirs = getattr(self._candidates, name), getattr(Forms(), name)
        self.called.add(name)
        key = name, _signature(arguments)
        if ours is not theirs and name not in self._failures and key not in self._seen:
            self._seen.add(key)
            if failure := self._compare(ours, theirs, arguments):
                self._failures[name] = failure
            elif self._stopwatch:
                times = [self._stopwatch(partial(form, *_copies(arguments))) for form in (ours, theirs)]
                self._ratios[name].append(times[0] / times[1])
        return theirs(*arguments)

    def _compare(self, ours: Callable[..., Any], theirs: Callable[..., Any], arguments: Any) -> str | None:
        """Kernels also write to their arguments, so those are compared too. The reference is float32."""
        given, wide = _copies(arguments), _copies(arguments, widen=True)
        expected = theirs(*wide)
        try:
            found = ours(*given)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Triton, its compilers and the driver raise many kinds
            while error.__cause__:
                error = error.__cause__  # type: ignore[assignment]
            last_line = str(error).strip().rpartition("\n")[2]
            return f"it cannot be compiled or launched ({type(error).__name__}: {last_line[:200]})"
        for got, wanted in zip((found, *given), (expected, *wide), strict=True):
            if isinstance(got, Tensor) and not _agree(got, wanted, _TOLERANCES[self._dtype]):
                return "its results differ"
        return None


def cuda_stopwatch(new_capture: Callable[[], Capture], work: Callable[[], Any]) -> float:
    """Milliseconds on the GPU. The work is replayed from a graph, or Python's launches would be timed."""

    def repeat() -> None:
        for _ in range(_REPEATS):
            work()

    try:
        _, replay = new_capture()(repeat)
    except RuntimeError:  # then steps will not be graphs either
        replay = repeat
    events = [torch.cuda.Event(enable_timing=True) for _ in range(6)]
    for event in events:
        replay()
        event.record()
    events[-1].synchronize()
    return min(float(start.elapsed_time(end)) for start, end in pairwise(events))


def _copies(arguments: Any, widen: bool = False) -> list[Any]:
    """Weights come inside records, and are not copied."""
    copies = [dequantize if callable(one) else one for one in arguments]  # it has a check of its own
    for number, one in enumerate(arguments):
        if isinstance(one, Tensor) and one.is_floating_point():
            copies[number] = one.to(torch.float32 if widen else one.dtype, copy=True)
    return copies


def _agree(got: Tensor, wanted: Tensor, tolerance: float) -> bool:
    """A row that the torch form cannot hold in this type either says nothing about the kernel."""
    if not got.is_floating_point():
        return True
    error, length = (torch.linalg.vector_norm(x, dim=-1) for x in (got.float() - wanted, wanted.float()))
    return bool(((error <= tolerance * length + 1e-5) | ~wanted.to(got.dtype).isfinite().all(-1)).all())


def _signature(value: Any) -> Hashable:
    """What sets a call apart from the same call in the next layer."""
    if isinstance(value, Tensor):
        return value.shape, value.dtype
    if is_dataclass(value):
        return tuple(_signature(getattr(value, field.name)) for field in fields(value))
    if isinstance(value, tuple):
        return tuple(map(_signature, value))
    return value if isinstance(value, int | float | str) else None
