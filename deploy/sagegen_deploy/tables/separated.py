"""Writes CSV and TSV in the manner of the input: its separator, its byte-order mark and its own cells."""

import codecs
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

from sagegen.protocol.delimited import SEPARATORS
from sagegen_deploy.tables.formula_guard import GUARD_COLUMN
from sagegen_deploy.tables.rows import Layout

_BYTE_ORDER_MARK = "\ufeff"


def write_separated(
    path: Path, layout: Layout, headings: Mapping[str, str], rows: Callable[[], Iterator[dict[str, str]]]
) -> None:
    """`headings` has each column's header cell. `rows` gives guarded rows, as often as it is called."""
    separator = _separator(path, layout)
    encoding, start = _encoding(layout)
    with path.open("w", encoding=encoding, errors="backslashreplace", newline="") as file:
        file.write(start + _line(headings.values(), separator))
        for row in rows():
            if GUARD_COLUMN in row and GUARD_COLUMN not in headings:
                break
            file.write(_line((row.get(name, "") for name in headings), separator))
        else:
            return
    # Few tables need that column, so the others are spared a pass that looks for it.
    write_separated(path, layout, {**headings, GUARD_COLUMN: GUARD_COLUMN}, rows)


def _separator(path: Path, layout: Layout) -> str:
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


def _line(cells: Iterable[str], separator: str) -> str:
    return separator.join(map(_quoted, cells)) + "\r\n"


def _quoted(cell: str) -> str:
    """Quotes more than the csv module does.

    Readers take white space at a cell's ends for padding. A spreadsheet may split at any separator, and so
    find a formula in `x;=1`.
    """
    if cell != cell.strip() or any(mark in cell for mark in (*SEPARATORS, '"', "\r", "\n")):
        return '"' + cell.replace('"', '""') + '"'
    return cell
