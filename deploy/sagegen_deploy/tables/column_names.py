"""Names an input table's columns."""

from collections import Counter
from collections.abc import Sequence

from sagegen.protocol.table_header import without_last_blanks


class ColumnNames:
    """A different name for each column, so that none is lost to a blank or repeated heading."""

    def __init__(self, headings: Sequence[str]) -> None:
        self.headings: list[str] = []
        self.names: list[str] = []
        self._taken = set(headings)
        self._uses: Counter[str] = Counter()
        for heading in without_last_blanks(headings):
            self._add(heading)

    def widen(self, width: int) -> None:
        """Adds columns for a row that is longer than the header."""
        while len(self.names) < width:
            self._add("")

    def _add(self, heading: str) -> None:
        """Adds a column. A blank heading is named `column 3`, and a repeated one `text (2)`."""
        stem = heading or f"column {len(self.names) + 1}"
        name = stem
        if not heading or self._uses[stem]:
            while name in self._taken:
                self._uses[stem] = max(self._uses[stem], 1) + 1
                name = f"{stem} ({self._uses[stem]})"
        else:
            self._uses[stem] = 1
        self._taken.add(name)
        self.headings.append(heading)
        self.names.append(name)
