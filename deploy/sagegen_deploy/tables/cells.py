"""What workbooks and Parquet files have in common: cells with types, and packed data that can be huge."""

import datetime
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from sagegen.errors import SagegenError, TooLargeError, UnreadableBodyError
from sagegen.protocol.limits import MEGABYTE

# A file may unpack to BASE_BYTES, and to BYTES_A_BYTE more for each byte of its own.
BASE_BYTES = 256 * MEGABYTE
BYTES_A_BYTE = 500
CELL_BYTES = 32  # what a cell counts for besides its text, even an empty one


class Cell(NamedTuple):
    value: Any  # with its type, for the output
    text: str  # as a person sees it, for the prompt
    problem: str | None = None  # why it cannot be part of a prompt


EMPTY = Cell(None, "")


def hides_digits(cell: Cell) -> bool:
    """Whether a cell's format rounds its number, or leaves out a part of its date or time."""
    numbers = re.findall("[0-9]+", cell.text)
    if isinstance(cell.value, int | float):
        digits = f"{abs(cell.value):.14e}".partition("e")[0].replace(".", "").rstrip("0")
        return digits not in "".join(numbers)
    if isinstance(cell.value, datetime.date | datetime.time):
        shown = {0, *(int(number) % 100 for number in numbers)}
        parts = {getattr(cell.value, name, 0) % 100 for name in ("year", "day", "minute", "second")}
        return not parts <= shown or (getattr(cell.value, "hour", 0) > 0 and ":" not in cell.text)
    return False


class UnpackedSize:
    """Counts what a file unpacks to, and refuses the file once that is far more than real data gives."""

    def __init__(self, path: Path) -> None:
        self._name = path.name
        self._file_bytes = path.stat().st_size
        self._limit = BASE_BYTES + BYTES_A_BYTE * self._file_bytes
        self._total = 0

    def add(self, *, cells: int = 0, text_bytes: int = 0) -> None:
        self._total += CELL_BYTES * cells + text_bytes
        if self._total > self._limit:
            raise TooLargeError(
                f"{self._name} has {self._file_bytes:,} bytes and unpacks to over "
                f"{self._limit // MEGABYTE:,} MB, the limit for a file of its size. Remove the cells that "
                "are not needed, split it, or save it as CSV."
            )


@contextmanager
def reading(path: Path, kind: str) -> Iterator[None]:
    """Turns whatever a damaged file raises in the block into an error that names the file."""
    try:
        yield
    except SagegenError:
        raise
    except Exception as error:  # zipfile, expat and pyarrow each raise many kinds
        raise UnreadableBodyError(f"{path.name} cannot be read as {kind}: {error}") from None


def stored_text(value: Any) -> str:
    """The text that stands for a value in a file which has no type for it."""
    if isinstance(value, dict | list | tuple | bool):
        text = json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=str)
    else:
        text = str(value)
    return text.encode(errors="backslashreplace").decode()  # no file holds half a surrogate pair
