"""Holds tokens back while a later token could still change their text, or make it part of a stop string."""

from collections.abc import Sequence
from itertools import pairwise

from sagegen.text.partial_match import start_of_possible_match

Replacement = tuple[str, str]  # a text, and the shorter one that takes its place


class HeldText:
    """Buffers the text of the latest tokens, applies replacements to it, and looks for stop strings.

    It releases whole tokens only, so that each one's text stays with its id and its score.
    """

    def __init__(self, replacements: Sequence[Replacement], stops: Sequence[str]) -> None:
        self.stopped = False
        self._replacements = replacements
        self._stops = stops
        self._text = ""  # of the tokens that are held
        self._ends: list[int] = []  # where each of them ends in it
        # For each replacement, how many of the text's last characters it has yet to pass.
        self._num_unread = [0] * len(replacements)

    def fork(self) -> "HeldText":
        """Returns a copy that holds the same text, and goes on independently."""
        twin = HeldText(self._replacements, self._stops)
        twin._text = self._text
        twin._ends = self._ends[:]
        twin._num_unread = self._num_unread[:]
        return twin

    def add(self, text: str) -> None:
        """Takes the next token's text."""
        self._text += text
        self._ends.append(len(self._text))
        self._num_unread = [count + len(text) for count in self._num_unread]

    def release(self, last: bool) -> list[str]:
        """Removes and returns the text of each token that is now certain.

        After the `last` token or a stop string, all are. The stop string and what follows it are left out.
        """
        num_certain = self._apply_replacements(last)
        text = self._text[:num_certain]
        stop_positions = [text.find(stop) for stop in self._stops if stop in text]
        if stop_positions:
            self.stopped = True
            text = text[: min(stop_positions)]
        if stop_positions or last:
            ends = self._ends
        else:
            num_certain = start_of_possible_match(text, self._stops)
            ends = [end for end in self._ends if end <= num_certain]
        if not ends:
            return []

        self._text = self._text[ends[-1] :]
        self._ends = [end - ends[-1] for end in self._ends[len(ends) :]]
        return [text[start:end] for start, end in pairwise([0, *ends])]

    def _apply_replacements(self, last: bool) -> int:
        """Applies the replacements to the held text, and returns how many of its characters are final.

        Each replacement reads only the text that those before it are done with.
        """
        num_certain = len(self._text)
        for number, (old, new) in enumerate(self._replacements):
            start = len(self._text) - self._num_unread[number]
            found = self._text.find(old, start, num_certain)
            while found >= 0:
                self._replace_at(number, found)
                start = found + len(new)
                num_certain -= len(old) - len(new)
                found = self._text.find(old, start, num_certain)
            if not last:
                num_certain = start + start_of_possible_match(self._text[start:num_certain], [old])
            self._num_unread[number] = len(self._text) - num_certain
        return num_certain

    def _replace_at(self, number: int, start: int) -> None:
        """Applies replacement `number` at `start`, and moves the tokens' ends to match.

        A replacement drops the first character there, and perhaps the last.
        """
        old, new = self._replacements[number]
        num_dropped = len(old) - len(new)
        self._text = self._text[:start] + new + self._text[start + len(old) :]
        for place, end in enumerate(self._ends):
            if end >= start + len(old):
                self._ends[place] -= num_dropped
            elif end > start:
                self._ends[place] -= 1
        for later in range(number + 1, len(self._replacements)):
            self._num_unread[later] -= num_dropped
