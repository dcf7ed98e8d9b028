"""An input file as rows: what each asks of the model, and the columns that go on to its answer."""

import hashlib
import json
import logging
import math
import shutil
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from sagegen import disk
from sagegen.errors import RequestError, UnreadableBodyError, quote
from sagegen.protocol import dumps
from sagegen.protocol.records import is_unreadable, unreadable
from sagegen.protocol.table_header import ONE_COLUMN, TableOptions, TableRow, is_header_option
from sagegen.protocol.tables import TEXT_COLUMNS, Table
from sagegen.protocol.user_message import with_full_text
from sagegen_deploy.tables.cells import EMPTY, Cell, hides_digits
from sagegen_deploy.tables.formula_guard import unguard_row
from sagegen_deploy.tables.prompt_template import PromptTemplate
from sagegen_deploy.tables.sheets import MAX_COLUMNS, ColumnNames, Sheet, open_sheet

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Row:
    record: Any  # a request's body, or what a reader puts in the place of one
    carried: dict[str, Any]  # its columns, as JSON data
    number: int = 0  # its line, its row in a sheet, or its place among records, from 1
    cells: dict[str, Cell] = field(default_factory=dict)  # of a workbook or Parquet, with their types


@dataclass(frozen=True)
class Layout:
    """How the input file is laid out, so that the output can look like it."""

    format: str = ""  # "csv", "tsv", "xlsx", "parquet", "jsonl" or "text"
    separator: str | None = None  # None unless CSV or TSV shows one
    byte_order_mark: bool = False
    encoding: str | None = None
    sheet: str | None = None
    header_row: int = 0  # 0 when no row is the header
    columns: tuple[str, ...] = ()  # the keys of `Row.carried`, in order
    headings: tuple[str, ...] = ()  # the same columns as the file spells them, even if blank or repeated


@dataclass(frozen=True)
class Input:
    path: Path
    template: str | None = None
    column: str | None = None
    encoding: str | None = None
    format: str | None = None
    header: str | None = None
    quoting: str | None = None
    carries: bool = False  # the fields of a text file's records too, as named columns' rows always are
    sheet: str | None = None
    full_text: bool = False  # each answer is to begin with its prompt, unless its row says otherwise
    # What `checked` finds:
    count: int = 0
    digest: str = ""  # of the rows, however the file spells them
    layout: Layout = Layout()
    snapshot: Path | None = None  # the private copy from which the rows are read

    @property
    def named_columns(self) -> list[str]:
        """The columns that make the prompt. With none, each row is a request."""
        return self._template.columns

    @contextmanager
    def checked(self) -> Iterator[Self]:
        """Copies the file and reads all of the copy. Raises RequestError for what would stop a run."""
        self._check_flags()
        with disk.scratch() as folder:
            snapshot = folder / self.path.name
            _copy(self.path, snapshot)
            yield replace(self, snapshot=snapshot)._read_through()

    def rows(self) -> Iterator[Row]:
        """Yields the rows in order. Once a table is checked, each of them has all of its columns."""
        self._check_flags()
        with self._open() as sheet:
            blanks: dict[str, Any] = {}
            if isinstance(sheet.content, Table):
                blanks = dict.fromkeys(self.layout.columns, _blank_of(sheet))
            for row in self._rows(sheet, _names_of(sheet)):
                record = row.record
                if self.full_text:
                    record = with_full_text(record)
                yield replace(row, record=record, carried=blanks | row.carried)

    @cached_property
    def _template(self) -> PromptTemplate:
        return PromptTemplate(self.template, self.column, full_text=self.full_text)

    def _check_flags(self) -> None:
        if self.header is not None and not is_header_option(self.header):
            raise RequestError(f"--header takes present, absent or a row's number; got {quote(self.header)}.")
        if self.named_columns and (self.header == "absent" or self.format == "text"):
            raise RequestError("--column and --template need a table with a header.")

    def _open(self) -> AbstractContextManager[Sheet]:
        options = TableOptions(self.header, self.quoting, self.named_columns, MAX_COLUMNS)
        path = self.snapshot or self.path
        return open_sheet(path, options, format=self.format, encoding=self.encoding, name=self.sheet)

    def _read_through(self) -> Self:
        digest = hashlib.sha256()
        count = 0
        first_error = ""
        any_readable = False
        carried_keys: dict[str, Any] = {}
        with self._open() as sheet:
            names = _names_of(sheet)
            for row in self._rows(sheet, names):
                count += 1
                digest.update(dumps([row.record, row.carried]).encode())
                carried_keys.update(row.carried)
                if not is_unreadable(row.record):
                    any_readable = True
                elif count == 1:
                    first_error = row.record["error"]
        if not count:
            raise RequestError(f"{self.path.name} holds no records.")
        if not any_readable and self.named_columns:
            raise RequestError(f"No row of {self.path.name} makes a prompt. The first: {first_error}")

        columns = tuple(carried_keys)
        layout = Layout(
            sheet.format, None, sheet.has_byte_order_mark, sheet.encoding, sheet.name, 0, columns, columns
        )
        if isinstance(sheet.content, Table):
            _report_left_out(sheet.content)
            header = sheet.content.header
            layout = replace(layout, header_row=header.number)
            if header.separator != ONE_COLUMN and len(header.headings) > 1:
                layout = replace(layout, separator=header.separator)
            if self._carries_columns(sheet):
                layout = replace(layout, columns=tuple(names.names), headings=tuple(names.headings))
        return replace(self, count=count, digest=digest.hexdigest(), layout=layout)

    def _carries_columns(self, sheet: Sheet) -> bool:
        return self.carries or bool(self.named_columns) or sheet.format in ("xlsx", "parquet")

    def _rows(self, sheet: Sheet, names: ColumnNames) -> Iterator[Row]:
        if not isinstance(sheet.content, Table):
            for number, record in enumerate(sheet.content, 1):
                yield self._record_row(record, number)
            return

        table = sheet.content
        places = self._template.places(table.header.headings)
        for row in table:
            cells = _cells_by_name(row, names)
            values = {name: cell.value for name, cell in cells.items()}
            if sheet.format == "xlsx":
                values = {name: shown_value(cell) for name, cell in cells.items()}
            if row.problem:
                record = unreadable(row.problem)
            elif places:
                named = {name: cells.get(names.names[place], EMPTY) for name, place in places.items()}
                record = _plain(self._template.request(named))  # a chat may hold dates or bytes
            else:
                record = _request_of(table, row, list(cells.values()), list(values.values()))
            carried = {}
            if self._carries_columns(sheet):
                carried = _plain(values)
            if row.cells:
                yield Row(record, carried, row.number, cells)
            else:
                yield Row(record, carried, row.number)

    def _record_row(self, record: Any, number: int) -> Row:
        """Returns the row for a JSON value or a line of text."""
        if is_unreadable(record):
            return Row(record, {}, number)
        if not self.named_columns:
            if self.carries and isinstance(record, dict):
                return Row(record, record, number)
            if self.carries:
                return Row(record, {"inputs": record}, number)
            return Row(record, {}, number)
        if not isinstance(record, dict):
            return Row(unreadable(f"{quote(record)} is not an object."), {}, number)

        carried = _plain(record)
        try:
            places = self._template.places(list(carried))
        except UnreadableBodyError as error:
            return Row(unreadable(error), carried, number)
        values = list(carried.values())
        cells = {name: Cell(values[place], as_text(values[place])) for name, place in places.items()}
        return Row(self._template.request(cells), carried, number)


def as_text(value: Any) -> str:
    """Returns JSON data as the text of a cell."""
    if value is None:
        return ""
    if isinstance(value, str):
        return value
    return dumps(value)


def shown_value(cell: Cell) -> Any:
    """Returns a workbook's cell for JSON or Parquet: its text, if that only says more, as `02134` does."""
    if not cell.text or isinstance(cell.value, bool) or cell.text == as_text(_plain(cell.value)):
        return cell.value
    if isinstance(cell.value, float) and cell.text == f"{cell.value:.15g}":  # Excel shows no more digits
        return json.loads(cell.text)
    if hides_digits(cell):
        return cell.value
    return cell.text


def _copy(source: Path, copy: Path) -> None:
    """A run reads its input more than once, while a pipe ends and a file can be saved again."""
    before = source.stat()
    with source.open("rb") as original, disk.writing(copy), copy.open("wb") as file:
        shutil.copyfileobj(original, file)
    after = source.stat()
    if source.is_file() and (before.st_size, before.st_mtime_ns) != (after.st_size, after.st_mtime_ns):
        raise RequestError(f"{source.name} changed while it was read. Run this again when it is complete.")


def _names_of(sheet: Sheet) -> ColumnNames:
    if isinstance(sheet.content, Table):
        return ColumnNames(sheet.content.header.headings)
    return ColumnNames([])


def _blank_of(sheet: Sheet) -> str | None:
    if sheet.format in ("csv", "tsv"):
        return ""
    return None


def _cells_by_name(row: TableRow, names: ColumnNames) -> dict[str, Cell]:
    """Returns a row's cells up to its last filled one."""
    cells = list(row.cells) or list(map(Cell, row.originals, row.texts))
    while cells and cells[-1].value in (None, "") and not cells[-1].problem:
        cells.pop()
    names.widen(len(cells))
    if row.cells:
        return dict(zip(names.names, cells, strict=False))
    texts = unguard_row({name: cell.text for name, cell in zip(names.names, cells, strict=False)})
    originals = unguard_row({name: cell.value for name, cell in zip(names.names, cells, strict=False)})
    return {name: Cell(originals[name], text) for name, text in texts.items()}


def _request_of(table: Table, row: TableRow, cells: Sequence[Cell], carried: Sequence[Any]) -> dict[str, Any]:
    """Returns the request that a row is by itself. The prompt is shown text; parameters are values."""
    if not row.cells:
        return table.request(row, [cell.text for cell in cells])
    values = [_plain(cell.value) for cell in cells]
    for place, (key, cell) in enumerate(zip(table.request_keys, cells, strict=False)):
        if isinstance(cell.value, list | dict):
            continue  # a chat, several prompts or a parameter's list, which is checked as in any request
        if cell.problem:
            return unreadable(cell.problem)
        if key == "id":
            values[place] = _plain(carried[place])
        elif key in TEXT_COLUMNS:
            values[place] = cell.text
    return table.request(row, values)


def _report_left_out(table: Table) -> None:
    if table.header.titles:
        title = "\n".join(" ".join(filter(None, row.texts)) for row in table.header.titles)
        logger.warning("Left out the title above the header in row %d: %s", table.header.number, quote(title))
    if table.repeat_count:
        logger.warning("Left out the rows that repeat the header: %d", table.repeat_count)


def _plain(value: Any) -> Any:
    """Returns a cell's value as JSON data. Dates and decimals become their text."""
    if isinstance(value, dict):
        return {str(key): _plain(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(inner) for inner in value]
    if isinstance(value, float) and math.isnan(value):
        return None
    if isinstance(value, float) and math.isinf(value):
        return str(value)
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, bytes):
        with suppress(UnicodeDecodeError):  # older programs do not mark their text as such
            return value.decode()
    return str(value).removesuffix(" 00:00:00")
