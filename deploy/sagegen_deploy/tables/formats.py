"""Writes a table's rows with their answers, in the format that the output's name says."""

from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

from sagegen import disk
from sagegen.errors import RequestError, quote
from sagegen.protocol import dumps
from sagegen.protocol.shortfalls import warnings_of
from sagegen_deploy.tables import workbook
from sagegen_deploy.tables.cell_values import as_text, shown_value
from sagegen_deploy.tables.columns import (
    NOTE_COLUMNS,
    RESERVED_COLUMNS,
    join_row_and_answer,
    renames,
    without_echoed_id,
)
from sagegen_deploy.tables.formula_guard import guard, guard_row, listed_columns
from sagegen_deploy.tables.rows import Input, Row
from sagegen_deploy.tables.separated import write_separated

Answers = Callable[[], Iterator[dict[str, Any]]]  # gives each row's answer in order, as often as it is called

_SEPARATED = (".csv", ".tsv")
_WORKBOOKS = (".xlsx", ".xlsm")
_PART_CHARACTERS = 16_000  # characters that always fit a cell in Excel, where an emoji counts twice


def is_table(output: Path | None) -> bool:
    """Returns whether the output is a file with columns. Any other gets JSON Lines."""
    if output is None or disk.is_stream(output):
        return False
    return output.suffix.lower() in (*_SEPARATED, *_WORKBOOKS, ".parquet")


def check_name(output: Path, input: Path) -> None:
    """Raises RequestError for the name of a format that is not written."""
    suffix = output.suffix.lower()
    if suffix in (".xls", ".ods") or (suffix == ".xlsm" and input.suffix.lower() != ".xlsm"):
        raise RequestError(f"--output {output}: a workbook is written as .xlsx.")


def check_fit(output: Path, table: Input) -> None:
    """Raises RequestError if the output cannot hold the table. Only a workbook has such limits."""
    if not is_table(output) or output.suffix.lower() not in _WORKBOOKS:
        return
    layout = table.layout
    if layout.format == "xlsx":
        assert table.snapshot is not None and layout.sheet is not None
        renamed = _table_renames(layout.columns, RESERVED_COLUMNS)
        workbook.check_copy(
            table.snapshot, output, sheet=layout.sheet, header_row=layout.header_row, renamed=renamed
        )
    else:
        _check_new_workbook(output, table)


def write(path: Path, table: Input, answers: Answers) -> None:
    """Writes the rows with their answers, in the format of the path's suffix. The default is JSON Lines."""
    suffix = path.suffix.lower()
    if suffix in _SEPARATED:
        _write_separated(path, _AnsweredTable(table, answers))
    elif suffix in _WORKBOOKS:
        _write_workbook(path, _AnsweredTable(table, lambda: map(_split_long_texts, answers())))
    elif suffix == ".parquet":
        _write_parquet(path, _AnsweredTable(table, answers))
    else:
        with path.open("w", encoding="utf-8", newline="") as file:
            for row, answer in zip(table.rows(), answers(), strict=True):
                file.write(f"{dumps(join_row_and_answer(row.carried, answer))}\n")


class _AnsweredTable:
    """A table's rows and their answers, with the columns that all of them have together."""

    def __init__(self, table: Input, answers: Answers) -> None:
        self.table = table
        self.layout = table.layout
        self._answers = answers
        answer_keys: dict[str, Any] = {}
        for answer in answers():
            answer_keys.update(answer)
        if "id" in answer_keys and not any("id" in answer for _, answer in self._rows_with_answers()):
            del answer_keys["id"]  # it only repeats the rows' own
        self.answer_columns = [name for name in answer_keys if name not in NOTE_COLUMNS]
        self.answer_columns += [name for name in NOTE_COLUMNS if name in answer_keys]
        self.renamed = _table_renames(self.layout.columns, answer_keys)
        self.carried_columns = [self.renamed.get(name, name) for name in self.layout.columns]

    def rows(self) -> Iterator[tuple[Row, list[Any]]]:
        """Yields each row, with a value for each of the answers' columns."""
        for row, answer in self._rows_with_answers():
            yield row, [answer.get(name) for name in self.answer_columns]

    def numbered_answers(self) -> Iterator[tuple[int, list[Any]]]:
        """Yields each row's number in the input, with the values of its answer."""
        for row, values in self.rows():
            yield row.number, values

    def whole_rows(self) -> Iterator[list[Any]]:
        """Yields all the values of each row: its carried cells, and then its answer's."""
        for row, values in self.rows():
            yield [*(self._carried_value(row, name) for name in self.layout.columns), *values]

    def _carried_value(self, row: Row, name: str) -> Any:
        """Returns the value to write for the row's own column `name`."""
        if self.layout.format == "xlsx" and name in row.cells:
            return shown_value(row.cells[name])
        return _typed_cell(row, name)

    def _rows_with_answers(self) -> Iterator[tuple[Row, dict[str, Any]]]:
        """Yields each row with its answer, which has no repeated id and has its warnings as one text."""
        for row, answer in zip(self.table.rows(), self._answers(), strict=True):
            yield row, _with_joined_warnings(without_echoed_id(answer, row.carried))


def _check_new_workbook(output: Path, table: Input) -> None:
    """Raises RequestError if the table has more rows or columns than Excel, or a cell too long for it."""
    layout = table.layout
    remedy = "Write .csv or .parquet."
    if table.count >= workbook.MAX_ROWS:
        raise RequestError(f"--output {output}: Excel holds {workbook.MAX_ROWS - 1:,} rows. {remedy}")
    max_columns = workbook.MAX_COLUMNS - 1 - len(NOTE_COLUMNS)
    if len(layout.columns) > max_columns:
        raise RequestError(f"--output {output}: Excel has room for {max_columns:,} columns. {remedy}")
    for name in layout.columns:
        misfit = workbook.misfit(name)
        if misfit:
            raise RequestError(f"--output {output}: the column name {quote(name)} has {misfit}. {remedy}")
    for number, row in enumerate(table.rows(), 1):
        for name in row.carried:
            misfit = workbook.misfit(_typed_cell(row, name))
            if misfit:
                raise RequestError(
                    f"--output {output}: the cell {quote(name)} of record {number:,} has {misfit}. {remedy}"
                )


def _write_separated(path: Path, answered: _AnsweredTable) -> None:
    """Writes CSV or TSV. Cells that could run as formulas are guarded, unless they came so from CSV."""
    layout = answered.layout
    from_csv = layout.format in ("csv", "tsv")
    carried_names = answered.carried_columns
    if not from_csv:
        carried_names = list(map(guard, carried_names))
    names = [*carried_names, *map(guard, answered.answer_columns)]
    headings = dict(zip(names, names, strict=True))
    if from_csv:
        for name, heading in zip(layout.columns, layout.headings, strict=True):
            if name not in answered.renamed:
                headings[name] = heading

    def rows() -> Iterator[dict[str, str]]:
        """Yields each row's guarded texts, by column."""
        for row, values in answered.rows():
            texts = [*(_shown_text(row, name) for name in layout.columns), *map(as_text, values)]
            verbatim = set()
            if from_csv:
                guarded = listed_columns(row.carried)
                verbatim = {
                    answered.renamed.get(name, name) for name in layout.columns if name not in guarded
                }
            yield guard_row(dict(zip(names, texts, strict=True)), verbatim)

    write_separated(path, layout, headings, rows)


def _write_workbook(path: Path, answered: _AnsweredTable) -> None:
    """Writes a workbook: a copy with more columns if the input is one, and else a new one."""
    layout = answered.layout
    if layout.format != "xlsx":
        workbook.write_new(path, answered.carried_columns + answered.answer_columns, answered.whole_rows())
        return
    assert answered.table.snapshot is not None and layout.sheet is not None
    workbook.write_copy(
        answered.table.snapshot,
        path,
        sheet=layout.sheet,
        header_row=layout.header_row,
        names=answered.answer_columns,
        answers=answered.numbered_answers(),
        renamed=answered.renamed,
    )


def _write_parquet(path: Path, answered: _AnsweredTable) -> None:
    """Writes Parquet: a copy with more columns if the input is Parquet, and else a new file."""
    from sagegen_deploy.tables import parquet  # pyarrow is slow to import

    if answered.layout.format != "parquet":
        parquet.write_new(path, answered.carried_columns + answered.answer_columns, answered.whole_rows)
        return
    assert answered.table.snapshot is not None
    parquet.write_copy(
        answered.table.snapshot,
        path,
        names=answered.answer_columns,
        answers=answered.numbered_answers,
        renamed=answered.renamed,
    )


def _table_renames(carried: Collection[str], answer_columns: Collection[str]) -> dict[str, str]:
    """Returns what `renames` does, but ignores case: Excel's tables take `Error` for `error`."""
    folded = {name.casefold() for name in answer_columns}
    hidden = [name for name in carried if name.casefold() in folded]
    return renames(carried, [*hidden, *answer_columns])


def _typed_cell(row: Row, name: str) -> Any:
    """Returns a carried cell with its type."""
    if name in row.cells:
        return row.cells[name].value
    return row.carried.get(name)


def _shown_text(row: Row, name: str) -> str:
    """Returns a carried cell as its file shows it."""
    if name in row.cells and row.cells[name].text:
        return row.cells[name].text
    return as_text(row.carried.get(name))


def _with_joined_warnings(answer: dict[str, Any]) -> dict[str, Any]:
    """Returns the answer with its list of warnings as one text, to fit a cell."""
    if isinstance(answer.get("warnings"), list):
        return answer | {"warnings": " ".join(map(as_text, answer["warnings"]))}
    return answer


def _split_long_texts(answer: dict[str, Any]) -> dict[str, Any]:
    """Returns the answer with each text that no cell can hold spread over further columns."""
    cells = {}
    notes = []
    for name, value in answer.items():
        if not workbook.misfit(value):
            cells[name] = value
            continue
        text = as_text(value)
        cells[name] = text[:_PART_CHARACTERS]
        for number, start in enumerate(range(_PART_CHARACTERS, len(text), _PART_CHARACTERS), 2):
            cells[f"{name} (part {number})"] = text[start : start + _PART_CHARACTERS]
        notes.append(f"{name} is too long for one cell, and goes on in '{name} (part 2)'.")
    if notes:
        cells["warnings"] = [*warnings_of(answer), *notes]
    return cells
