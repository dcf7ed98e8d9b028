"""Compares each Triton kernel with its torch form, on the calls that a model really makes."""

from collections.abc import Callable, Hashable
from dataclasses import fields, is_dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sagegen.kernels.interface import Quantized
from sagegen.kernels.torch.forms import Forms, dequantize

_TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.01, torch.bfloat16: 0.04}  # of a row's length
_ROWS_AT_ONCE = 1024  # bounds the float32 copies of a widened weight


class Check:
    """Run a model on `forms`, then read the `problems`.

    A call's weights and shapes are the model's, but its activations are replaced by noise. Real ones can be
    so large that the order of a sum decides the result.
    """

    def __init__(self, candidates: Forms, dtype: torch.dtype) -> None:
        self.forms = Forms(**{field.name: partial(self._call, field.name) for field in fields(Forms)})
        self.called: set[str] = set()
        self.problems: dict[str, str] = {}  # why each kernel that should not be used should not
        self._candidates = candidates
        self._tolerance = _TOLERANCES[dtype]
        self._seen: set[Hashable] = set()

    def _call(self, name: str, *arguments: Any) -> Any:
        ours, theirs = getattr(self._candidates, name), getattr(Forms(), name)
        self.called.add(name)
        key = name, signature(arguments)
        if ours is not theirs and name not in self.problems and key not in self._seen:
            self._seen.add(key)
            if failure := self._compare(ours, theirs, arguments):
                self.problems[name] = failure
        return theirs(*arguments)

    def _compare(self, ours: Callable[..., Any], theirs: Callable[..., Any], arguments: Any) -> str | None:
        """Kernels also write to their arguments, so those are compared too."""
        # The reference works in float32, unless that would widen a whole weight.
        widens = not any(isinstance(one, Quantized) for one in arguments)
        given = _noise(arguments)
        copies = [one.float() if widens and _is_real(one) else one for one in _noise(arguments)]
        expected = theirs(*copies)
        try:
            found = ours(*given)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Triton, its compilers and the driver raise many kinds
            return launch_failure(error)
        pairs = zip((found, *given), (expected, *copies), strict=True)
        return (
            None if all(self._agree(*pair) for pair in pairs if _is_real(pair[0])) else "its results differ"
        )

    def _agree(self, found: Tensor, expected: Tensor) -> bool:
        for ours, theirs in zip(found.split(_ROWS_AT_ONCE), expected.split(_ROWS_AT_ONCE), strict=True):
            error, length = (ours.float() - theirs).norm(dim=-1), theirs.float().norm(dim=-1)
            if not (error <= self._tolerance * length).all():
                return False
        return True


def launch_failure(error: BaseException) -> str:
    """Says why a kernel that raised this cannot be used, in the words of the first cause."""
    while error.__cause__:
        error = error.__cause__
    last_line = str(error).strip().rpartition("\n")[2]
    return f"it cannot be compiled or launched ({type(error).__name__}: {last_line[:200]})"


def _is_real(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _noise(arguments: Any) -> list[Any]:
    """The same noise every time. Weights come inside records, and stay."""
    made = [dequantize if callable(one) else one for one in arguments]  # Triton's has a check of its own
    for number, one in enumerate(arguments):
        if _is_real(one):
            made[number] = torch.empty_like(one).normal_(
                generator=torch.Generator(one.device).manual_seed(number)
            )
    return made


def signature(value: Any) -> Hashable:
    """What sets a call apart from the same call in the next layer."""
    if isinstance(value, Tensor):
        return value.shape, value.dtype
    if is_dataclass(value):
        return tuple(signature(getattr(value, field.name)) for field in fields(value))
    if isinstance(value, tuple):
        return tuple(map(signature, value))
    return value if isinstance(value, int | float | str) else None
