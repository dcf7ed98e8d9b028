"""Writes CSV and TSV in the manner of the input: its separator, its byte-order mark and its own cells."""

import codecs
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

from sagegen.protocol.delimited import SEPARATORS
from sagegen_deploy.tables.formula_guard import GUARD_COLUMN
from sagegen_deploy.tables.layout import Layout

_BYTE_ORDER_MARK = "\ufeff"


def write_separated(
    path: Path, layout: Layout, headings: Mapping[str, str], rows: Callable[[], Iterator[dict[str, str]]]
) -> None:
    """Writes a CSV or TSV file, with the column `formula_guard` only if a row needs it.

    `headings` has each column's header cell. `rows` gives guarded rows, as often as it is called.
    """
    # Few tables need that column, so the others are spared a pass that looks for it.
    if not _try_to_write(path, layout, headings, rows()):
        _try_to_write(path, layout, {**headings, GUARD_COLUMN: GUARD_COLUMN}, rows())


def _try_to_write(
    path: Path, layout: Layout, headings: Mapping[str, str], rows: Iterable[dict[str, str]]
) -> bool:
    """Writes the file. Stops and returns False at a row that needs `formula_guard`, if that is no column."""
    separator = _separator(path, layout)
    encoding, start = _encoding(layout)
    with path.open("w", encoding=encoding, errors="backslashreplace", newline="") as file:
        file.write(start + _format_line(headings.values(), separator))
        for row in rows:
            if GUARD_COLUMN in row and GUARD_COLUMN not in headings:
                return False
            file.write(_format_line((row.get(name, "") for name in headings), separator))
    return True


def _separator(path: Path, layout: Layout) -> str:
    """Returns the separator to write: a tab for .tsv, or else the input CSV's own, or a comma."""
    if path.suffix.lower() == ".tsv":
        return "\t"
    if layout.format == "csv" and layout.separator:
        return layout.separator
    return ","


def _encoding(layout: Layout) -> tuple[str, str]:
    """Returns the encoding to write, and the text to start with."""
    name = codecs.lookup(layout.encoding or "utf-8").name
    if not name.startswith("utf"):
        return "utf-8", _BYTE_ORDER_MARK  # answers can be in any script, and Excel knows UTF-8 by its mark
    if not layout.byte_order_mark:
        return "utf-8", ""
    if name in ("utf-16", "utf-32"):
        return f"{name}-le", _BYTE_ORDER_MARK
    return name.removesuffix("-sig"), _BYTE_ORDER_MARK


def _format_line(cells: Iterable[str], separator: str) -> str:
    """Returns the cells as one line of the file, with its CRLF."""
    return separator.join(map(_quoted, cells)) + "\r\n"


def _quoted(cell: str) -> str:
    """Returns the cell, in quotes where a reader could misread it. That is more often than `csv` quotes.

    Readers take white space at a cell's ends for padding. A spreadsheet may split at any separator, and so
    find a formula in `x;=1`.
    """
    if cell != cell.strip() or any(mark in cell for mark in (*SEPARATORS, '"', "\r", "\n")):
        return '"' + cell.replace('"', '""') + '"'
    return cell
