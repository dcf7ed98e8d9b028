"""A workbook's sheets, and their rows as a person sees them."""

import datetime
from bisect import bisect_right
from collections.abc import Generator, Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

from sagegen.errors import RequestError, quote, suggest
from sagegen_deploy.tables.cells import EMPTY, Cell, UnpackedSize, reading
from sagegen_deploy.tables.workbook import serial_dates
from sagegen_deploy.tables.workbook.archive import Archive
from sagegen_deploy.tables.workbook.format_codes import BUILT_IN_CODES, FormatError
from sagegen_deploy.tables.workbook.grid import Range, cell_name
from sagegen_deploy.tables.workbook.number_formats import show_number, show_text
from sagegen_deploy.tables.workbook.sheet_xml import (
    StoredCell,
    StoredRow,
    merged_ranges,
    shared_strings,
    stored_rows,
)

_TRUE = ("1", "true")


class Sheet(NamedTuple):
    part: str
    is_visible: bool


class Workbook:
    """An open workbook. Use it in a `with` block."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.sheets: dict[str, Sheet] = {}
        self.epoch = serial_dates.EPOCH_1900
        self._is_uncalculated = False
        self._merged: dict[str, list[Range]] = {}  # by part, since finding them reads all of it
        with reading(path, "xlsx"), ExitStack() as stack:
            self.archive = Archive(path)
            stack.enter_context(self.archive.zip)
            main_parts = self.archive.related_parts("", "officeDocument")
            if not main_parts:
                raise ValueError("it is a zip file with no workbook in it")
            self.part = main_parts[0]
            self._read_settings()
            stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.archive.zip.close()

    def sheets_with_data(self) -> list[str]:
        """Returns the names of the visible sheets that are not empty."""
        with reading(self.path, "xlsx"):
            return [name for name, sheet in self.sheets.items() if sheet.is_visible and self._has_data(sheet)]

    def choose_sheet(self, wanted: str | None) -> str:
        """Returns the wanted sheet's name as the workbook spells it, or that of the only one with data."""
        if wanted is not None:
            for name in self.sheets:
                if name.casefold() == wanted.casefold():
                    return name
            raise RequestError(
                f"{self.path.name} has no sheet {quote(wanted)}. "
                f"Its sheets are {_list_names([*self.sheets])}.{suggest(wanted, self.sheets)}"
            )
        names = self.sheets_with_data()
        if not names:
            raise RequestError(
                f"{self.path.name} holds no records in a visible sheet. Name a hidden one with --sheet NAME."
            )
        if len(names) > 1:
            raise RequestError(
                f"{self.path.name} has {len(names):,} sheets with data: {_list_names(names)}. Say which one "
                "to answer, with --sheet NAME."
            )
        return names[0]

    def rows(
        self, sheet: str, *, header_row: int = 0, headings: Sequence[str] = ()
    ) -> Generator[tuple[int, list[Cell]], None, None]:
        """Yields the number and the cells of each row that holds something of its own, hidden or not.

        Below `header_row`, a merged cell also fills each of its later columns that has one of `headings`.
        """
        part = self.sheets[sheet].part
        with reading(self.path, "xlsx"):
            unpacked = UnpackedSize(self.path)
            if part not in self._merged:
                self._merged[part] = merged_ranges(self.archive, part)
            merges = _Merges(self._merged[part], unpacked, header_row, headings)
            for stored in stored_rows(self.archive, part):
                unmerged_cells = self._row_cells(stored, unpacked)
                cells = merges.apply(stored.number, unmerged_cells)
                if cells:
                    yield stored.number, cells

    def _read_settings(self) -> None:
        """Reads the workbook's own part: its sheets, its epoch, and whether it awaits calculation."""
        relationships = self.archive.relationships(self.part)
        for name, parent, attributes, _ in self.archive.elements(self.part):
            if name == "workbookPr" and attributes.get("date1904") in _TRUE:
                self.epoch = serial_dates.EPOCH_1904
            elif name == "calcPr":
                self._is_uncalculated = attributes.get("fullCalcOnLoad") in _TRUE
            elif name == "sheet" and parent == "sheets":
                [key] = (key for key in attributes if key.endswith(":id"))
                kind, part = relationships[attributes[key]]
                if kind == "worksheet":  # and not a chart
                    self.sheets[attributes["name"]] = Sheet(
                        part, attributes.get("state", "visible") == "visible"
                    )
        if len({sheet.part.lower() for sheet in self.sheets.values()}) < len(self.sheets):
            raise ValueError("two of its sheets are stored in the same part")

    def _has_data(self, sheet: Sheet) -> bool:
        """Returns whether any cell of a sheet is filled."""
        for row in stored_rows(self.archive, sheet.part):
            if any(self._read_cell(row.number, stored) is not EMPTY for stored in row.cells):
                return True
        return False

    @cached_property
    def _shared_strings(self) -> list[str]:
        """Returns the workbook's table of texts, to which cells refer by index."""
        parts = self.archive.related_parts(self.part, "sharedStrings")
        if not parts:
            return []
        return shared_strings(self.archive, parts[0])

    @cached_property
    def _format_codes(self) -> dict[str, str]:
        """Returns each style's number format, by the style's index as a cell spells it."""
        codes = dict(BUILT_IN_CODES)
        style_formats = []
        parts = self.archive.related_parts(self.part, "styles")
        if parts:
            for name, parent, attributes, _ in self.archive.elements(parts[0]):
                if name == "numFmt" and parent == "numFmts":
                    codes[int(attributes["numFmtId"])] = attributes["formatCode"]
                elif name == "xf" and parent == "cellXfs":
                    style_formats.append(int(attributes.get("numFmtId", 0)))
        return {
            str(style): codes.get(number, f"[built-in {number}]")
            for style, number in enumerate(style_formats)
        }

    def _row_cells(self, row: StoredRow, unpacked: UnpackedSize) -> list[Cell]:
        """Returns a row's cells from column A to its last filled one, and counts them in `unpacked`."""
        cells: list[Cell] = []
        for stored in row.cells:
            cell = self._read_cell(row.number, stored)
            if cell is not EMPTY:
                unpacked.add(cells=stored.column - len(cells), text_bytes=len(cell.text))
                cells.extend([EMPTY] * (stored.column - 1 - len(cells)))
                cells.append(cell)
        return cells

    def _read_cell(self, row: int, stored: StoredCell) -> Cell:
        """Returns a stored cell's value and shown text, with its problem if it cannot be in a prompt."""
        kind = stored.attributes.get("t", "n")
        if stored.has_formula and self._lacks_result(kind, stored.text):
            problem = (
                f"Cell {cell_name(row, stored.column)} has a formula with no saved value. Open the workbook "
                "in Excel or LibreOffice, recalculate it, and save it."
            )
            return Cell(None, "", problem)
        text = stored.text
        if text and kind == "s":
            text = self._shared_string(int(text))
        if not text:
            return EMPTY
        if kind == "e":
            return Cell(text, text, f"Cell {cell_name(row, stored.column)} has the error {quote(text)}.")
        if kind == "b":
            return Cell(text in _TRUE, str(text in _TRUE).upper())
        code = self._format_codes.get(stored.attributes.get("s", "0"), "General")
        if kind in ("s", "str", "inlineStr"):
            return Cell(text, show_text(text, code))
        if kind == "d":
            number = serial_dates.to_serial(_parse_iso_date(text), self.epoch)
            if code == "General":
                code = "yyyy-mm-dd hh:mm:ss"
        else:
            number = _parse_number(text)
        try:
            return show_number(number, code, self.epoch)
        except FormatError as error:
            problem = (
                f"Cell {cell_name(row, stored.column)} cannot be shown in its number format, {quote(code)}: "
                f"{error}. Give it another format."
            )
            return Cell(number, str(number), problem)

    def _lacks_result(self, kind: str, text: str | None) -> bool:
        """Returns whether a formula's cell has no saved value.

        Programs that cannot calculate save no result, or save 0 and ask Excel to calculate on opening.
        """
        if self._is_uncalculated and text in ("0", ""):
            return True
        return text is None or (text == "" and kind != "str")

    def _shared_string(self, index: int) -> str:
        """Returns the text at `index` in the workbook's table. Raises ValueError if there is none."""
        if not 0 <= index < len(self._shared_strings):
            raise ValueError(f"a cell refers to the text numbered {index:,}, which is missing")
        return self._shared_strings[index]


class _Merges:
    """Gives each row of a merged range the range's value. Rows must come in order."""

    def __init__(
        self, ranges: list[Range], unpacked: UnpackedSize, header_row: int, headings: Sequence[str]
    ) -> None:
        self._unpacked = unpacked
        self._header_row = header_row
        self._headed = [column for column, heading in enumerate(headings, 1) if heading]
        self._ahead = ranges[::-1]
        self._open: dict[Range, Cell] = {}

    def apply(self, row: int, cells: list[Cell]) -> list[Cell]:
        """Returns the row as it is shown, or no cells if it only continues the row above."""
        while self._ahead and self._ahead[-1].top <= row:
            merged = self._ahead.pop()
            self._open[merged] = EMPTY
            if merged.top == row and merged.left <= len(cells):
                self._open[merged] = cells[merged.left - 1]
        if not self._open:
            return cells
        self._open = {merged: cell for merged, cell in self._open.items() if merged.bottom >= row}
        self._unpacked.add(cells=len(self._open))
        self._clear_covered(row, cells)
        if cells:
            for merged, cell in self._open.items():
                if cell is EMPTY:
                    continue
                for column in self._filled_columns(merged):
                    gap = max(0, column - len(cells))
                    self._unpacked.add(cells=max(gap, 1), text_bytes=len(cell.text))
                    cells.extend([EMPTY] * gap)
                    cells[column - 1] = cell
        return cells

    def _filled_columns(self, merged: Range) -> list[int]:
        """Returns the columns that get a range's value: its first and, below the header, any headed one."""
        if merged.top <= self._header_row:
            return [merged.left]
        start = bisect_right(self._headed, merged.left)
        return [merged.left, *self._headed[start : bisect_right(self._headed, merged.right)]]

    def _clear_covered(self, row: int, cells: list[Cell]) -> None:
        """Empties the cells that a merged range covers. LibreOffice can keep values there, unseen."""
        previous_right = 0
        for merged in sorted(self._open, key=lambda merged: merged.left):
            if merged.left <= previous_right:
                raise ValueError(f"the merged range {merged} overlaps another")
            previous_right = max(merged.left, merged.right)
            start = merged.left - 1
            if merged.top == row:
                start += 1
            cells[start : merged.right] = [EMPTY] * (min(merged.right, len(cells)) - start)
        while cells and cells[-1] is EMPTY:
            cells.pop()


def _parse_number(text: str) -> int | float:
    if text.removeprefix("-").isdecimal() and len(text) < 40:
        return int(text)  # exactly, since programs write long ids that a float would round
    return float(text)


def _parse_iso_date(text: str) -> datetime.datetime | datetime.time:
    if "-" not in text[:5]:
        return datetime.time.fromisoformat(text)
    return datetime.datetime.fromisoformat(text).replace(tzinfo=None)


def _list_names(names: list[str]) -> str:
    """Returns the first 20 names in quotes, for a message."""
    listed = ", ".join(map(quote, names[:20]))
    if len(names) > 20:
        listed += " and more"
    return listed
