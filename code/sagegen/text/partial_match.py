"""What a stream must hold back, since more text could make it a stop string or a marker."""

from collections.abc import Sequence


def start_of_possible_match(text: str, patterns: Sequence[str]) -> int:
    """Returns where the longest suffix of `text` that begins a pattern starts, or else `len(text)`."""
    earliest = len(text)
    for pattern in patterns:
        start = text.find(pattern[:1], max(len(text) - len(pattern), 0), earliest)
        while start >= 0 and not pattern.startswith(text[start:]):
            start = text.find(pattern[:1], start + 1, earliest)
        if start >= 0:
            earliest = start
    return earliest
