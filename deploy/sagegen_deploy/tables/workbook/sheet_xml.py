"""The XML of a sheet and of its shared strings, as it is stored: no format is applied here."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from sagegen.protocol.limits import MEGABYTE
from sagegen_deploy.tables.workbook.archive import MAX_TAG_BYTES, Archive, PartHandler
from sagegen_deploy.tables.workbook.grid import MAX_COLUMNS, MAX_ROWS, Range, column_number

MAX_SHARED_STRING_BYTES = 2048 * MEGABYTE  # they are all held in memory
MAX_MERGED_RANGES = 2_000_000
_ESCAPE = re.compile("_x([0-9A-Fa-f]{4})_")
_MERGE_TAG = re.compile(rb"""<(?:\w+:)?mergeCell\s[^<>]*?\bref\s*=\s*["']([^"'<]*)""")
_END_OF_ROWS = re.compile(rb"</(?:\w+:)?sheetData\s*>")


@dataclass(slots=True)
class StoredCell:
    column: int
    attributes: dict[str, str]
    offset: int  # of its start tag, in bytes
    text: str | None = None  # a number's digits, a shared string's index, or the text itself
    has_formula: bool = False


@dataclass(slots=True)
class StoredRow:
    number: int
    offset: int  # of its start tag
    end_offset: int = 0  # of what follows its last cell
    cells: list[StoredCell] = field(default_factory=list)


def stored_rows(archive: Archive, part: str) -> Iterator[StoredRow]:
    """Yields a sheet's rows that have any cell, even an empty one."""
    handler = _Rows()
    for _ in archive.parse(part, handler):
        yield from handler.finished
        handler.finished.clear()


def shared_strings(archive: Archive, part: str) -> list[str]:
    """Returns the texts in a workbook's part of shared strings."""
    if archive.entry(part).file_size > MAX_SHARED_STRING_BYTES:
        raise ValueError(f"it has over {MAX_SHARED_STRING_BYTES // MEGABYTE:,} MB of text. Save it as CSV")
    handler = _SharedStrings()
    archive.parse_whole(part, handler)
    return handler.strings


def merged_ranges(archive: Archive, part: str) -> list[Range]:
    """Returns a sheet's merged ranges, from the top down.

    They stand after the rows, and searching for them takes a small part of the time that parsing would.
    """
    ranges: list[Range] = []
    unfinished_tag = b""
    is_past_rows = False
    for chunk in archive.chunks(part):
        text, bracket, rest = (unfinished_tag + chunk).rpartition(b"<")
        unfinished_tag = bracket + rest[: MAX_TAG_BYTES // 64]
        if b"sheetData" in text and _END_OF_ROWS.search(text):
            text = _END_OF_ROWS.split(text)[-1]
            ranges.clear()  # an earlier end was a cell's text, in CDATA
            is_past_rows = True
        if is_past_rows:
            ranges.extend(Range.parse(name.decode()) for name in _MERGE_TAG.findall(text))
        if len(ranges) > MAX_MERGED_RANGES:
            raise ValueError(f"a sheet has over {MAX_MERGED_RANGES:,} merged ranges")
    return sorted(ranges)


class _Texts(PartHandler):
    """Collects text, which may come in several runs, each with a font of its own."""

    def __init__(self) -> None:
        super().__init__()
        self._pieces: list[str] = []

    def start_text(self) -> None:
        """Begins to collect character data."""
        if self.open_elements[-1] != "rPh":  # how to pronounce Japanese text, which is no part of it
            self.parser.CharacterDataHandler = self._pieces.append

    def end_text(self) -> None:
        """Stops collecting character data."""
        self.parser.CharacterDataHandler = None

    def take_text(self) -> str:
        """Returns the collected text with Excel's escapes such as _x001B_ undone, and starts afresh."""
        text = "".join(self._pieces)
        self._pieces.clear()
        if "_x" not in text:
            return text
        # Each escape is one unit of UTF-16, so two may make one character.
        units = _ESCAPE.sub(lambda escape: chr(int(escape[1], 16)), text)
        return units.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")


class _SharedStrings(_Texts):
    """Collects the workbook's shared strings."""

    def __init__(self) -> None:
        super().__init__()
        self.strings: list[str] = []

    def start(self, name: str, attributes: dict[str, str]) -> None:
        if name == "t":
            self.start_text()

    def end(self, name: str) -> None:
        if name == "t":
            self.end_text()
        elif name == "si":
            self.strings.append(self.take_text())


class _Rows(_Texts):
    """Collects a sheet's rows in `finished`, which the caller empties."""

    def __init__(self) -> None:
        super().__init__()
        self.finished: list[StoredRow] = []
        self._row = StoredRow(0, 0)
        self._cell = StoredCell(0, {}, 0)
        self._has_text = False

    def start(self, name: str, attributes: dict[str, str]) -> None:
        parent = self.open_elements[-1]
        if name == "c" and parent == "row":
            self._start_cell(attributes)
        elif (name == "v" and parent == "c") or (name == "t" and "is" in self.open_elements):
            if name == "v" and self._cell.attributes.get("t") == "inlineStr" and not self._cell.has_formula:
                return  # some programs store the text in both places
            self._has_text = True
            self.start_text()
        elif name == "f" and parent == "c":
            self._cell.has_formula = True
        elif name == "row" and parent == "sheetData":
            self._start_row(attributes)
        elif name == "extLst" and parent == "row":
            self._row.end_offset = self.parser.CurrentByteIndex

    def end(self, name: str) -> None:
        if name in ("v", "t"):
            self.end_text()
        elif name == "c" and self._has_text:
            self._cell.text = self.take_text()
            self._has_text = False
        elif name == "row" and self.open_elements[-1] == "sheetData" and self._row.cells:
            self._row.end_offset = self._row.end_offset or self.parser.CurrentByteIndex
            self.finished.append(self._row)

    def _start_row(self, attributes: dict[str, str]) -> None:
        """Begins a row. Refuses one that is out of order, or past Excel's last."""
        previous = self._row.number
        number = int(attributes.get("r", previous + 1))
        if number > MAX_ROWS:
            raise ValueError(f"it has a row numbered {number:,}, and Excel's last is {MAX_ROWS:,}")
        if number <= previous:
            raise ValueError(f"its row {number:,} comes after row {previous:,}")
        self._row = StoredRow(number, self.parser.CurrentByteIndex)

    def _start_cell(self, attributes: dict[str, str]) -> None:
        """Adds a cell to the row. Refuses one that is out of order, or past Excel's last column."""
        previous = 0
        if self._row.cells:
            previous = self._cell.column
        column = previous + 1
        if "r" in attributes:
            column = column_number(attributes["r"].rstrip("0123456789"))
        if column > MAX_COLUMNS:
            raise ValueError(f"row {self._row.number:,} goes past Excel's {MAX_COLUMNS:,} columns")
        if column <= previous:
            raise ValueError(f"the cells of row {self._row.number:,} are out of order")
        self._cell = StoredCell(column, attributes, self.parser.CurrentByteIndex)
        self._row.cells.append(self._cell)
