"""Finds runs of tokens: earlier in a sequence, or in a list of phrases."""

from array import array
from collections.abc import Iterable, Iterator, Sequence


def positions_after(tokens: "array[int]", run: "array[int]") -> Iterator[int]:
    """Yields each position in `tokens` that comes right after an occurrence of `run`, the last first."""
    text = tokens.tobytes()
    wanted = run.tobytes()
    end = len(text) - tokens.itemsize  # a token must follow the run
    while end >= 0 and (start := text.rfind(wanted, 0, end)) >= 0:
        if start % tokens.itemsize == 0:  # or else it starts inside a token
            yield start // tokens.itemsize + len(run)
        end = start + len(wanted) - 1


class Phrases:
    """Looked up by their starts, so that thousands cost a step no more than a few."""

    def __init__(self, phrases: Iterable[Sequence[int]] = ()) -> None:
        self._lasts: dict[tuple[int, ...], list[int]] = {}
        for *start, last in phrases:
            self._lasts.setdefault(tuple(start), []).append(last)
        self._lengths = set(map(len, self._lasts))

    def __bool__(self) -> bool:
        return bool(self._lasts)

    def completions(self, tokens: Sequence[int]) -> list[int]:
        """The tokens that would complete a phrase after `tokens`."""
        return [last for length in self._lengths for last in self._lasts.get(tuple(tokens[-length:]), ())]
