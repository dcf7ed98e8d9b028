"""Makes rows of an open input file: what each asks of the model, and the columns that go on to its answer."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from sagegen.errors import UnreadableBodyError, quote
from sagegen.protocol.records import is_unreadable, unreadable
from sagegen.protocol.table_header import TableRow
from sagegen.protocol.tables import TEXT_COLUMNS, Table
from sagegen_deploy.tables.cell_values import as_json_data, as_text, shown_value
from sagegen_deploy.tables.cells import EMPTY, Cell
from sagegen_deploy.tables.column_names import ColumnNames
from sagegen_deploy.tables.formula_guard import unguard_row
from sagegen_deploy.tables.prompt_template import PromptTemplate
from sagegen_deploy.tables.sheets import Sheet


@dataclass(frozen=True)
class Row:
    """One row of an input file: its request, and the columns that are copied to the output."""

    record: Any  # a request's body, or what a reader puts in the place of one
    carried: dict[str, Any]  # its columns, as JSON data
    number: int = 0  # its line, its row in a sheet, or its place among records, from 1
    cells: dict[str, Cell] = field(default_factory=dict)  # of a workbook or Parquet, with their types


class RowReader:
    """Reads an open file once. With `carries`, even a text file's fields go on to the output."""

    def __init__(self, sheet: Sheet, template: PromptTemplate, *, carries: bool) -> None:
        self.sheet = sheet
        self.carries_columns = carries or bool(template.columns) or sheet.format in ("xlsx", "parquet")
        self.column_names = ColumnNames([])  # grows when a row is longer than the header
        if isinstance(sheet.content, Table):
            self.column_names = ColumnNames(sheet.content.header.headings)
        self._template = template

    def rows(self) -> Iterator[Row]:
        """Yields the file's rows in order. One that makes no request has an unreadable record."""
        content = self.sheet.content
        if isinstance(content, Table):
            places = self._template.places(content.header.headings)
            for table_row in content:
                yield self._row_from_table(content, table_row, places)
        else:
            for number, record in enumerate(content, 1):
                yield self._row_from_record(record, number)

    def blank_cells(self, columns: Iterable[str]) -> dict[str, Any]:
        """Returns an empty cell for each column, to fill a table's short rows. Records get none."""
        if not isinstance(self.sheet.content, Table):
            return {}
        blank = "" if self.sheet.format in ("csv", "tsv") else None
        return dict.fromkeys(columns, blank)

    def _row_from_table(self, table: Table, row: TableRow, places: Mapping[str, int]) -> Row:
        """Returns the Row for a table's row. `places` says where each of the template's columns is."""
        cells = _cells_by_name(row, self.column_names)
        if self.sheet.format == "xlsx":
            values = {name: shown_value(cell) for name, cell in cells.items()}
        else:
            values = {name: cell.value for name, cell in cells.items()}

        if row.problem:
            record = unreadable(row.problem)
        elif places:
            names = self.column_names.names
            prompt_cells = {name: cells.get(names[place], EMPTY) for name, place in places.items()}
            record = as_json_data(self._template.request(prompt_cells))  # a chat may hold dates or bytes
        else:
            record = _request_of(table, row, list(cells.values()), list(values.values()))

        carried = as_json_data(values) if self.carries_columns else {}
        typed_cells = cells if row.cells else {}
        return Row(record, carried, row.number, typed_cells)

    def _row_from_record(self, record: Any, number: int) -> Row:
        """Returns the Row for a JSON value or a line of text."""
        if is_unreadable(record):
            return Row(record, {}, number)
        if self._template.columns:
            return self._row_from_fields(record, number)
        if not self.carries_columns:
            return Row(record, {}, number)
        if isinstance(record, dict):
            return Row(record, record, number)
        return Row(record, {"inputs": record}, number)

    def _row_from_fields(self, record: Any, number: int) -> Row:
        """Returns the Row for a JSON object whose fields fill the template."""
        if not isinstance(record, dict):
            return Row(unreadable(f"{quote(record)} is not an object."), {}, number)
        carried = as_json_data(record)
        try:
            places = self._template.places(list(carried))
        except UnreadableBodyError as error:
            return Row(unreadable(error), carried, number)
        values = list(carried.values())
        cells = {name: Cell(values[place], as_text(values[place])) for name, place in places.items()}
        return Row(self._template.request(cells), carried, number)


def _cells_by_name(row: TableRow, names: ColumnNames) -> dict[str, Cell]:
    """Returns a row's cells by column name, up to its last filled one. CSV's formula guards are undone."""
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
    values = [as_json_data(cell.value) for cell in cells]
    for place, (key, cell) in enumerate(zip(table.request_keys, cells, strict=False)):
        if isinstance(cell.value, list | dict):
            continue  # a chat, several prompts or a parameter's list, which is checked as in any request
        if cell.problem:
            return unreadable(cell.problem)
        if key == "id":
            values[place] = as_json_data(carried[place])
        elif key in TEXT_COLUMNS:
            values[place] = cell.text
    return table.request(row, values)
