"""Writes a copy of a workbook with new columns on one sheet.

Cells are spliced into that sheet's XML. The other cells, and the other parts of the file, stay byte for byte.
"""

import itertools
import re
import shutil
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

from sagegen import disk
from sagegen.errors import RequestError, WriteError, quote
from sagegen_deploy.tables.cells import reading
from sagegen_deploy.tables.workbook import ranges
from sagegen_deploy.tables.workbook.cell_xml import cell_xml
from sagegen_deploy.tables.workbook.grid import MAX_COLUMNS, cell_name
from sagegen_deploy.tables.workbook.reader import Workbook
from sagegen_deploy.tables.workbook.sheet_xml import StoredRow, merged_ranges, stored_rows

_SPARE_COLUMNS = 16  # how many must be free before the run, when the answers' columns are not known yet
_PREFIX = re.compile(rb"<([^\s:/>]+:)?")
_SPANS = re.compile(rb"""\sspans\s*=\s*["'][^"']*["']""")  # an optional hint at a row's width

_RowValues = tuple[int, dict[int, Any]]  # a row's number, and its new values by column


class _Plan(NamedTuple):
    first_free_column: int
    header_style: int
    renamed_cells: dict[int, dict[int, str]]  # the new names, by row and column


def check_copy(
    source: Path, output: Path, *, sheet: str, header_row: int, renamed: Mapping[str, str]
) -> None:
    """Raises RequestError for whatever would keep `write_copy` from making a sound workbook."""
    if output.suffix.lower() != source.suffix.lower():
        raise RequestError(
            f"--output {output} is a copy of {source.name}, so its name must end in {source.suffix} too."
        )
    with Workbook(source) as book, reading(source, "xlsx"):
        if _plan_copy(book, sheet, header_row, renamed).first_free_column + _SPARE_COLUMNS > MAX_COLUMNS:
            raise RequestError(
                f"The sheet {quote(sheet)} is filled up to Excel's last columns, so the answers have no "
                "room. Delete some columns, or write .csv or .parquet."
            )
        damaged = book.archive.zip.testzip()
        if damaged:
            raise ValueError(f"its part {quote(damaged)} is damaged")


def write_copy(
    source: Path,
    path: Path,
    *,
    sheet: str,
    header_row: int,
    names: Sequence[str],
    answers: Iterable[tuple[int, Sequence[Any]]],
    renamed: Mapping[str, str],
) -> None:
    """Adds the columns `names` to the right of a sheet's data.

    `answers` yields a row's number and its new values, from the top down. `renamed` maps headers to new ones.
    A sheet with no header has a `header_row` of 0, and gets no names.
    """
    with Workbook(source) as book, disk.scratch(path.parent) as folder:
        plan = _plan_copy(book, sheet, header_row, renamed)
        added = ranges.NewColumns(header_row, plan.first_free_column, names)
        if added.last > MAX_COLUMNS:
            raise WriteError(f"The workbook was not written: Excel holds {MAX_COLUMNS:,} columns.")
        part = book.sheets[sheet].part
        sheet_path = folder / "sheet.xml"
        with book.archive.zip.open(book.archive.entry(part)) as old, sheet_path.open("wb") as new:
            new_values = _new_values(plan, added, answers)
            _splice_sheet(old, new, stored_rows(book.archive, part), new_values, added, plan.header_style)

        changed = ranges.changed_parts(book, sheet, added, renamed)
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as target:
            for entry in book.archive.zip.infolist():
                if entry is book.archive.entry(part):
                    target.write(sheet_path, entry.filename)
                elif entry in changed:
                    target.writestr(entry.filename, changed[entry])
                else:
                    _copy_entry(book.archive.zip, target, entry)


def _plan_copy(book: Workbook, sheet: str, header_row: int, renamed: Mapping[str, str]) -> _Plan:
    """Finds where the new columns start, their header's style, and the header cells to rename.

    Raises RequestError if a formula gives or uses a name that must change.
    """
    ranges.check_renaming(book, sheet, renamed)
    part = book.sheets[sheet].part
    merges = [merged for merged in merged_ranges(book.archive, part) if merged.bottom >= header_row]
    header = []
    if header_row:
        header = next(cells for number, cells in book.rows(sheet) if number == header_row)
    tops = {merged.left: merged.top for merged in merges if merged.top <= header_row}
    renamed_cells: dict[int, dict[int, str]] = {}
    for column, cell in enumerate(header, 1):
        if cell.text.strip() in renamed:
            renamed_cells.setdefault(tops.get(column, header_row), {})[column] = renamed[cell.text.strip()]

    last_column = max((merged.right for merged in merges), default=0)
    header_style = 0
    for row in stored_rows(book.archive, part):
        filled = [cell for cell in row.cells if cell.text is not None or cell.has_formula]
        for stored in filled:
            if stored.has_formula and stored.column in renamed_cells.get(row.number, ()):
                raise RequestError(
                    f"The header in {cell_name(row.number, stored.column)} is a formula, and gives a name "
                    "that the answers need. Type another name there."
                )
        if filled and row.number >= header_row:
            last_column = max(last_column, filled[-1].column)
        if filled and row.number == header_row:
            header_style = int(filled[-1].attributes.get("s", 0))
    return _Plan(last_column + 1, header_style, renamed_cells)


def _new_values(
    plan: _Plan, added: ranges.NewColumns, answers: Iterable[tuple[int, Sequence[Any]]]
) -> Iterator[_RowValues]:
    """Yields each row's number with the values to write in it, by column: headers first, then answers."""
    headers = {number: dict(names) for number, names in plan.renamed_cells.items()}
    if added.header_row:
        headers.setdefault(added.header_row, {}).update(enumerate(added.names, added.first))
    yield from sorted(headers.items())
    for number, values in answers:
        yield number, {column: value for column, value in enumerate(values, added.first) if value is not None}


def _splice_sheet(
    old: IO[bytes],
    new: IO[bytes],
    rows: Iterator[StoredRow],
    new_values: Iterator[_RowValues],
    added: ranges.NewColumns,
    header_style: int,
) -> None:
    """Copies a sheet's XML from `old` to `new`, with the new cells put in and its ranges widened."""
    number, values = next(new_values, (0, {}))
    for place, row in enumerate(rows):
        before = old.read(row.offset - old.tell())
        if place == 0:
            before = ranges.widen_sheet_start(before, added)
        new.write(before)
        xml = old.read(row.end_offset - row.offset)
        if row.number == number:
            default_style = 0
            if number == added.header_row:
                default_style = header_style
            xml = _splice_row(xml, row, values, default_style)
            number, values = next(new_values, (0, {}))
        new.write(xml)
    if number:
        raise WriteError(f"The workbook was not written: it has no row {number:,} for an answer.")
    new.write(ranges.widen_filters(old.read(), added))


def _splice_row(xml: bytes, row: StoredRow, values: dict[int, Any], default_style: int) -> bytes:
    """Returns a row's XML with cells for `values`. A cell that is replaced keeps its style.

    `xml` runs from the row's start tag to the end of its last cell.
    """
    starts = [cell.offset - row.offset for cell in row.cells]
    bounds = itertools.pairwise([*starts, len(xml)])
    cells = {cell.column: xml[start:end] for cell, (start, end) in zip(row.cells, bounds, strict=True)}
    styles = {cell.column: cell.attributes.get("s", 0) for cell in row.cells}
    prefix = _PREFIX.findall(xml[: starts[0]])[0]
    for column, value in values.items():
        style = int(styles.get(column, 0)) or default_style
        cell = cell_xml(cell_name(row.number, column), value, style=style, prefix=prefix.decode())
        cells[column] = cell.encode("ascii", "xmlcharrefreplace")  # right whatever encoding the XML declares
    return _SPANS.sub(b"", xml[: starts[0]]) + b"".join(cells[column] for column in sorted(cells))


def _copy_entry(source: zipfile.ZipFile, target: zipfile.ZipFile, entry: zipfile.ZipInfo) -> None:
    """Copies one part from a zip file to another, unchanged."""
    copy = zipfile.ZipInfo(entry.filename, entry.date_time)
    copy.compress_type = entry.compress_type
    copy.file_size = entry.file_size  # which tells zipfile whether it needs the ZIP64 form
    with source.open(entry) as old, target.open(copy, "w") as new:
        shutil.copyfileobj(old, new)
