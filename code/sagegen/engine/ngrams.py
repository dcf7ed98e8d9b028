"""Finds runs of tokens: earlier in a sequence, or in a list of phrases."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import Generic, TypeVar

Value = TypeVar("Value")


def positions_after(tokens: "array[int]", run: "array[int]") -> Iterator[int]:
    """Yields each position in `tokens` that comes right after an occurrence of `run`, the last first."""
    text = tokens.tobytes()
    wanted = run.tobytes()
    end = len(text) - tokens.itemsize  # a token must follow the run
    while end >= 0 and (start := text.rfind(wanted, 0, end)) >= 0:
        if start % tokens.itemsize == 0:  # or else it starts inside a token
            yield start // tokens.itemsize + len(run)
        end = start + len(wanted) - 1


class Phrases(Generic[Value]):
    """A value for each phrase's start, so that thousands of phrases cost a step no more than a few."""

    def __init__(self, phrases: Iterable[tuple[Sequence[int], Value]] = ()) -> None:
        """Each start has at least one token."""
        self._values: dict[tuple[int, ...], list[Value]] = {}
        for start, value in phrases:
            self._values.setdefault(tuple(start), []).append(value)
        self._lengths = set(map(len, self._values))

    def __bool__(self) -> bool:
        return bool(self._values)

    def after(self, tokens: Sequence[int]) -> list[Value]:
        """The values of the starts that `tokens` end with."""
        values: list[Value] = []
        for length in self._lengths:
            if length <= len(tokens):
                values += self._values.get(tuple(tokens[-length:]), ())
        return values
