"""Opens an input file by its format: as a table, or as the records of JSON or plain text."""

import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

from sagegen.errors import RequestError, UnreadableBodyError, quote
from sagegen.parameters import PARAMETER_NAMES, normalize_key
from sagegen.protocol.delimited import SEPARATORS, first_rows, read_table
from sagegen.protocol.json_text import json_records
from sagegen.protocol.records import peek, split_lines
from sagegen.protocol.table_header import (
    ONE_COLUMN,
    PROMPT_COLUMNS,
    SAY_HEADER,
    TableOptions,
    TableRow,
    find_header,
    without_last_blanks,
)
from sagegen.protocol.tables import Table
from sagegen.text.charsets import MARKED_ENCODINGS, encoding_of, plain_line_ends, read_chunks
from sagegen_deploy.tables import workbook
from sagegen_deploy.tables.cells import Cell

BINARY = {".xlsx": "xlsx", ".xlsm": "xlsx", ".parquet": "parquet"}

_FORMATS = {
    ".json": "jsonl",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
}
_SEPARATORS = {"csv": ",", "tsv": "\t"}
_JSON_START = re.compile(r'[\[{]$|\[ *["{]|\{ *"')
_WORDS_AFTER_JSON = re.compile(r'[\]}][ :.,-]*+\w[^"\]}]*+$')
_REQUEST_KEYS = {"", "id", "model", *PROMPT_COLUMNS, *PARAMETER_NAMES} - {"stop"}  # "Stop, ask" is a sentence


@dataclass(frozen=True)
class Sheet:
    """An open input file."""

    format: str  # "csv", "tsv", "xlsx", "parquet", "jsonl" or "text"
    content: Table | Iterator[Any]  # records, for the last two
    encoding: str | None = None
    name: str | None = None  # of a workbook's sheet

    @property
    def has_byte_order_mark(self) -> bool:
        return self.encoding in MARKED_ENCODINGS


@contextmanager
def open_sheet(
    path: Path, options: TableOptions, *, format: str | None, encoding: str | None, name: str | None
) -> Iterator[Sheet]:
    """Opens a file in the format that `format`, its suffix or its start says. `name` chooses a sheet."""
    suffix = path.suffix.lower()
    format = format or BINARY.get(suffix) or _FORMATS.get(suffix)
    if name is not None and format != "xlsx":
        raise RequestError(f"--sheet chooses a sheet of a workbook, and {path.name} is not read as one.")
    if format == "xlsx":
        with workbook.Workbook(path) as book:
            name = book.choose_sheet(name)
            yield Sheet(format, _workbook_table(book, name, options), name=name)
    elif format == "parquet":
        yield Sheet(format, _parquet_table(path, options))
    else:
        with path.open("rb") as file:
            found_encoding = encoding_of(file.peek(4), encoding)
            start, chunks = peek(read_chunks(file, encoding))
            if format is None:
                format = guess_format(plain_line_ends(start), options)
                if format == "text" and found_encoding == "utf-16":
                    format = "tsv"  # Excel's "Unicode Text", of which one column shows no tab
            yield Sheet(format, _text_content(chunks, format, options), found_encoding)


def guess_format(start: str, options: TableOptions) -> str:
    """Returns the format of a file whose name shows none: text, unless it starts as no prompts do."""
    first_line = start.lstrip().partition("\n")[0].rstrip()
    if _starts_like_json(first_line):
        return "jsonl"
    if options.columns:
        return "csv"
    if options.header == "absent":
        return "text"
    if options.header or _starts_like_table(start, options):
        return "tsv"
    return "text"


def _starts_like_json(line: str) -> bool:
    """Returns whether a line is JSON, and not a prompt that only begins with some."""
    if not _JSON_START.match(line):
        return False
    return len(line) > 4096 or not _WORDS_AFTER_JSON.search(line)


def _starts_like_table(start: str, options: TableOptions) -> bool:
    """Returns whether text has columns, or a header that no ordinary prompt would pass for."""
    lines = [line for line in start.split("\n")[: options.lookahead] if line.strip()]
    if not lines:
        return False
    if normalize_key(lines[0].strip('" ')) in ("ask", "prompt"):
        raise UnreadableBodyError(f"{quote(lines[0])} may be a header or a prompt. {SAY_HEADER}")
    for separator in SEPARATORS:
        rows = first_rows(lines, separator, options)
        # Prose has a space after its marks, and a tab only as an indent.
        is_tight = f"{separator} " not in lines[0] and not lines[0].startswith("\t")
        if is_tight and _have_even_columns(rows):
            return True
        for row, below in pairwise([*rows, TableRow(0, [])]):
            if _looks_like_header(row, below, separator, is_tight=is_tight):
                return True
    return False


def _have_even_columns(rows: list[TableRow]) -> bool:
    """Returns whether there are several rows, and all have the same number of cells, at least two."""
    widths = {len(row.texts) for row in rows}
    return len(rows) > 1 and len(widths) == 1 and len(without_last_blanks(rows[0].texts)) > 1


def _looks_like_header(row: TableRow, below: TableRow, separator: str, *, is_tight: bool) -> bool:
    """Returns whether a row names a request's columns. In a tight file, no space follows the separator."""
    keys = set(map(normalize_key, row.texts))
    is_request = keys <= _REQUEST_KEYS and not keys.isdisjoint(PROMPT_COLUMNS)
    has_columns = len(keys - {""}) > 1 and len(below.texts) > 1
    heads_known_columns = has_columns and not keys.isdisjoint({"id", *PROMPT_COLUMNS})
    if row.number == 1 and (is_request or (heads_known_columns and is_tight)):
        return True
    return heads_known_columns and (is_request or separator == "\t")


def _text_content(chunks: Iterator[str], format: str, options: TableOptions) -> Table | Iterator[Any]:
    """Reads text in its format: as a table for CSV and TSV, and else as records."""
    if format in _SEPARATORS:
        return read_table(chunks, _SEPARATORS[format], options)
    chunks = map(plain_line_ends, chunks)
    if format == "jsonl" and options.columns:
        return json_records(chunks)
    if options.header not in (None, "absent") or options.quoting == "present":
        raise RequestError("--header and --quoting describe a table. Add --format csv or tsv.")
    if format == "jsonl":
        return json_records(chunks)
    return ({"inputs": line} for line in split_lines(chunks) if line.strip())


def _workbook_table(book: workbook.Workbook, sheet: str, options: TableOptions) -> Table:
    """Finds the header among a sheet's first rows, and returns the table below it."""
    with closing(book.rows(sheet)) as start:
        top = list(islice(_table_rows(start), options.lookahead))
    header = find_header({ONE_COLUMN: top}, ONE_COLUMN, options)
    rows = _table_rows(book.rows(sheet, header_row=header.number, headings=header.keys))
    return Table(header, (row for row in rows if row.number > header.number), options)


def _parquet_table(path: Path, options: TableOptions) -> Table:
    """Returns a Parquet file as a table, whose header is its columns' names."""
    from sagegen_deploy.tables import parquet  # pyarrow is slow to import

    if options.header not in (None, "present"):
        raise RequestError("A Parquet file names its own columns, so it goes without --header.")
    options = replace(options, header="present")
    rows = _table_rows(parquet.read_rows(path))
    return Table(find_header({ONE_COLUMN: [next(rows)]}, ONE_COLUMN, options), rows, options)


def _table_rows(rows: Iterator[tuple[int, list[Cell]]]) -> Iterator[TableRow]:
    """Yields numbered rows of typed cells in the form that `Table` reads."""
    for number, cells in rows:
        yield TableRow(number, [cell.text for cell in cells], cells=cells)
