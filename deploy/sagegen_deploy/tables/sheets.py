"""A table's rows by column name, from CSV, TSV, Excel, Parquet or JSON Lines."""

import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any

from sagegen.errors import SagegenError, UnreadableBodyError, quote
from sagegen.parameters import normalize_key
from sagegen.protocol import media
from sagegen.protocol.decode import guess_type
from sagegen.protocol.json_text import json_records
from sagegen.protocol.limits import MAX_KEYS
from sagegen.protocol.records import is_unreadable, peek, split_lines
from sagegen.protocol.tables import (
    LOOKAHEAD,
    ONE_COLUMN,
    SEPARATORS,
    STRAY_QUOTE,
    Header,
    Rows,
    cells_of,
    keys_of,
    rows_under,
    without_repeats,
)
from sagegen.text.charsets import read_chunks

logger = logging.getLogger(__name__)

BINARY = {".xlsx": "xlsx", ".xlsm": "xlsx", ".parquet": "parquet"}
Cells = tuple[dict[str, Any], str | None]  # a row by its columns' names, and what is wrong with it


class NoHeaderError(UnreadableBodyError):
    def __init__(self, names: Sequence[str]) -> None:
        super().__init__("no header has the columns")
        self.names = names  # of the row that looks most like a header


def read_sheet(
    path: Path, is_header: Callable[[Collection[str]], bool], encoding: str | None, format: str | None,
    quoting: str | None,
) -> Iterator[Cells]:  # fmt: skip
    """`is_header` is given a row's cells, as `normalize_key` spells them."""
    suffix = path.suffix.lower()
    if not format and suffix in BINARY:
        with _as_file_of(BINARY[suffix], path):
            rows = (_parquet if suffix == ".parquet" else _excel)(path)
            yield from _by_name(_header_row(rows, is_header), rows)
        return
    with path.open("rb") as file:
        start, chunks = peek(read_chunks(file, encoding))
        by_start = suffix not in (".csv", ".tsv") and guess_type(start, "absent") == media.JSON_LINES
        if format == "jsonl" or (not format and by_start):
            yield from map(_as_cells, json_records(chunks))
            return
        lines = split_lines(chunks)
        top = list(islice(lines, LOOKAHEAD))
        head, suggested = _header_line(top, is_header), "\t" if (format or suffix[1:]) == "tsv" else ","
        yield from _by_name(head.names, rows_under(head, top, lines, suggested, quoting))


def _header_line(top: list[str], is_header: Callable[[Collection[str]], bool]) -> Header:
    splits = [
        (place, separator, _names(cells_of(line, separator)))
        for place, line in enumerate(top)
        for separator in ONE_COLUMN + SEPARATORS
    ]
    found = [split for split in splits if is_header(keys_of(split[2]))]
    if any(len(names) > MAX_KEYS for *_, names in found[:1] or splits):
        raise UnreadableBodyError(
            f"The table has more than {MAX_KEYS} columns. Remove some, or save it as .xlsx."
        )
    if not found:
        raise NoHeaderError(max((names for *_, names in splits), key=len, default=[]))
    wider = next((split for split in found if len(split[2]) > 1), found[0])
    if wider[0] != found[0][0]:
        raise UnreadableBodyError(
            f"Line {found[0][0] + 1} and line {wider[0] + 1} could each be the header. Remove the title, or "
            "put each cell of a single column in quotes."
        )
    place, separator, names = found[0]
    _warn_of_title([[line] for line in top[:place] if line.strip(f"{separator} ")])
    return Header(place + 1, separator, names)


def _header_row(rows: Rows, is_header: Callable[[Collection[str]], bool]) -> list[str]:
    above: list[list[str]] = []
    for _, cells in islice(rows, LOOKAHEAD):
        if is_header(list(map(normalize_key, header := _names(cells or [])))):
            _warn_of_title(above)
            return header
        above.append(header)
    raise NoHeaderError(max(above, key=len, default=[]))


def _by_name(header: list[str], rows: Rows) -> Iterator[Cells]:
    keys = list(map(normalize_key, header))
    if twice := [key for key in keys if key and keys.count(key) > 1]:
        raise UnreadableBodyError(f"The header has two {quote(twice[0])} columns; rename one.")
    names = [name or f"column {place}" for place, name in enumerate(header, 1)]
    for line, cells in without_repeats(rows, keys_of(header) if keys[1:] else None):
        if cells is None:
            yield dict.fromkeys(names, ""), STRAY_QUOTE.format(line)
        else:
            stray = next((cell for cell in cells[len(names) :] if cell not in (None, "")), None)
            problem = f"Line {line} has {quote(stray)} in a column with no header. Is a quote missing?"
            row = dict(zip(names, chain(cells, [""] * len(names)), strict=False))
            yield row, None if stray is None else problem


def _names(cells: Iterable[Any]) -> list[str]:
    names = ["" if cell is None else str(cell).strip() for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names


def _warn_of_title(rows: Sequence[Sequence[str]]) -> None:
    if rows:
        logger.warning("Left out what stands above the header: %s", quote("\n".join(map(" ".join, rows))))


def _as_cells(record: Any) -> Cells:
    if is_unreadable(record):
        return {}, record["error"]
    return (record, None) if isinstance(record, dict) else ({}, f"{quote(record)} is not an object.")


@contextmanager
def _as_file_of(kind: str, path: Path) -> Iterator[None]:
    try:
        yield
    except SagegenError:
        raise
    except Exception as error:  # each library raises many kinds for a damaged file
        raise UnreadableBodyError(f"{path.name} cannot be read as {kind}: {error}") from None


def _excel(path: Path) -> Rows:
    from openpyxl import load_workbook
    from openpyxl.utils.escape import unescape

    with closing(load_workbook(path, read_only=True, data_only=True)) as book:
        sheet, *others = (one for one in book.worksheets if one.sheet_state == "visible")
        if others:
            logger.warning("Only the first sheet, %s, is read.", quote(sheet.title))
        sheet.reset_dimensions()  # some programs save wrong ones
        for number, cells in enumerate(sheet.values, 1):
            if any(_names(cells)):
                yield number, [unescape(cell) if isinstance(cell, str) else cell for cell in cells]


def _parquet(path: Path) -> Rows:
    from pyarrow.parquet import ParquetFile

    with ParquetFile(path) as file:
        yield 0, file.schema_arrow.names
        rows = (row for batch in file.iter_batches(1024) for row in batch.to_pylist())
        yield from ((number, list(row.values())) for number, row in enumerate(rows, 1))
