"""What workbooks and Parquet files have in common: cells with types, and packed data that can be huge."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from sagegen.errors import SagegenError, TooLargeError, UnreadableBodyError
from sagegen.protocol.limits import MEGABYTE

MAX_COLUMNS = 16_384  # of a table in any format, as in Excel
# A file may unpack to BASE_BYTES, and to BYTES_A_BYTE more for each byte of its own.
BASE_BYTES = 256 * MEGABYTE
BYTES_A_BYTE = 500
CELL_BYTES = 32  # what a cell counts for besides its text, even an empty one


class Cell(NamedTuple):
    """A cell of a table, both as a value and as text."""

    value: Any  # with its type, for the output
    text: str  # as a person sees it, for the prompt
    problem: str | None = None  # why it cannot be part of a prompt


EMPTY = Cell(None, "")


class UnpackedSize:
    """Counts what a file unpacks to, and refuses the file once that is far more than real data gives."""

    def __init__(self, path: Path) -> None:
        self._name = path.name
        self._file_bytes = path.stat().st_size
        self._limit = BASE_BYTES + BYTES_A_BYTE * self._file_bytes
        self._total = 0

    def add(self, *, cells: int = 0, text_bytes: int = 0) -> None:
        """Counts more cells and text. Raises TooLargeError past the limit."""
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
