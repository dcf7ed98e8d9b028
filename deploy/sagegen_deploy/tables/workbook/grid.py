"""Places on a sheet, such as B7 and A1:C3. Rows and columns count from 1."""

import functools
import re
from typing import NamedTuple, Self

from sagegen.errors import quote

MAX_ROWS = 1_048_576
MAX_COLUMNS = 16_384
_RANGE = re.compile(r"\$?([A-Za-z]+)\$?([0-9]+)(?::\$?([A-Za-z]+)\$?([0-9]+))?")


class Range(NamedTuple):
    """A rectangle of cells, with both ends included."""

    top: int
    left: int
    bottom: int
    right: int

    @classmethod
    def parse(cls, text: str) -> Self:
        """Returns the range for a text such as `B7` or `$A$1:$C$3`. Raises ValueError."""
        found = _RANGE.fullmatch(text)
        if not found:
            raise ValueError(f"{quote(text)} is no range of cells")
        left, top, right, bottom = found.groups()
        return cls(int(top), column_number(left), int(bottom or top), column_number(right or left))

    def __str__(self) -> str:
        return f"{cell_name(self.top, self.left)}:{cell_name(self.bottom, self.right)}"


@functools.lru_cache(MAX_COLUMNS)
def column_number(letters: str) -> int:
    """Returns the number of a column's letters: 1 for A, 27 for AA."""
    if not re.fullmatch("[A-Za-z]{1,3}", letters):
        raise ValueError(f"{quote(letters)} is none of Excel's {MAX_COLUMNS:,} columns")
    number = 0
    for letter in letters.upper():
        number = 26 * number + ord(letter) - ord("A") + 1
    return number


def cell_name(row: int, column: int) -> str:
    """Returns a cell's name, such as B7."""
    letters = ""
    while column:
        column, place = divmod(column - 1, 26)
        letters = chr(ord("A") + place) + letters
    return f"{letters}{row}"
