"""Finds runs of tokens: earlier in a sequence, or in a list of phrases."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import Generic, TypeVar

Value = TypeVar("Value")


def positions_after(tokens: "array[int]", run: "array[int]") -> Iterator[int]:
    """Yields each position in `tokens` that comes right after an occurrence of `run`, the last first."""
    token_bytes = tokens.tobytes()
    run_bytes = run.tobytes()
    end = len(token_bytes) - tokens.itemsize  # a token must follow the run
    while end >= 0:
        start = token_bytes.rfind(run_bytes, 0, end)
        if start < 0:
            return
        if start % tokens.itemsize == 0:  # or else it starts inside a token
            yield start // tokens.itemsize + len(run)
        end = start + len(run_bytes) - 1


class Phrases(Generic[Value]):
    """Looks up phrases by their start: all their tokens but the last.

    It is a hash table, so that thousands of phrases cost a step no more than a few.
    """

    def __init__(self, phrases: Iterable[tuple[Sequence[int], Value]] = ()) -> None:
        """Takes pairs of a start, which has at least one token, and the value that `after` returns for it."""
        self._values: dict[tuple[int, ...], list[Value]] = {}
        for start, value in phrases:
            self._values.setdefault(tuple(start), []).append(value)
        self._lengths = set(map(len, self._values))

    def __bool__(self) -> bool:
        return bool(self._values)

    def after(self, tokens: Sequence[int]) -> list[Value]:
        """Returns the values of the phrases whose start `tokens` end with."""
        values: list[Value] = []
        for length in self._lengths:
            if length <= len(tokens):
                values += self._values.get(tuple(tokens[-length:]), ())
        return values
