"""Records from CSV and TSV, as spreadsheets save them."""

import csv
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from sagegen.errors import UnreadableBodyError, quote
from sagegen.parameters import normalize_key
from sagegen.protocol.limits import MAX_BATCH_BYTES, MAX_KEYS
from sagegen.protocol.records import split_lines, unreadable

_PROMPT_COLUMNS = {"inputs": "inputs", "ask": "ask", "prompt": "inputs"}
_TEXT_COLUMNS = ("inputs", "ask", "id", "stop", "adapter_id", "model")
_SEPARATORS = ",;\t|"
_ONE_COLUMN = "\x1f"  # a separator that text does not hold
_LOOKAHEAD = 30  # lines in which the header is sought
_DECIMAL_COMMA = re.compile(r"-?\d+,\d{1,2}|-?0,\d+")
_WHOLE_THOUSANDS = re.compile(r"[1-9]\d{0,2}\.000")  # would pass for a whole number a thousand times smaller
_FENCE = re.compile(r"```\w*")

csv.field_size_limit(max(csv.field_size_limit(), MAX_BATCH_BYTES))


@dataclass(frozen=True)
class _Header:
    line: int  # 0 when the file has none
    separator: str
    names: list[str]


def table_records(chunks: Iterator[str], separator: str) -> Iterator[dict[str, Any]]:
    """One record a row. `separator` is what the file's type suggests; its header has the last word."""
    lines = split_lines(chunks)
    start = list(islice(lines, _LOOKAHEAD))
    header = _find_header(start) or _single_column(start, separator)
    for line, cells in _rows(chain(start[header.line :], lines), header.separator, header.line + 1):
        if cells is None:
            yield unreadable(f'Line {line} has a stray or unclosed quote. Inside quotes, write one as "".')
        elif any(cells) and not _is_header_row(cells, header) and not _is_code_fence(cells):
            yield _record(line, cells, header)


def _is_header_row(cells: list[str], header: _Header) -> bool:
    """The header row comes again where files were joined."""
    return header.line > 0 and _names(cells) == header.names


def _is_code_fence(cells: list[str]) -> bool:
    """A table pasted from Markdown has one above and below."""
    return len(cells) == 1 and bool(_FENCE.fullmatch(cells[0]))


def _find_header(lines: list[str]) -> _Header | None:
    for place, line in enumerate(lines):
        if not any(name in line.lower() for name in _PROMPT_COLUMNS):
            continue
        for separator in (_ONE_COLUMN, *_SEPARATORS):
            _, cells = next(_rows([line], separator, place + 1))
            names = _names(cells or [])
            if "inputs" in names or "ask" in names:
                _check_header(names, place + 1, lines[:place])
                return _Header(place + 1, separator, names)
    return None


def _names(cells: list[str]) -> list[str]:
    names = [_PROMPT_COLUMNS.get(name, name) for name in map(normalize_key, cells[:MAX_KEYS])]
    while names and not names[-1]:
        names.pop()
    return names


def _check_header(names: list[str], line: int, above: list[str]) -> None:
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise UnreadableBodyError(f"The header in line {line} has two {quote(twice[0])} columns; keep one.")
    filled = [bool(text.strip(_SEPARATORS + ' "')) for text in above]
    # Above a lone word, one line or a block set apart is a title. More could as well be prompts.
    if len(names) == 1 and sum(filled) > 1 and filled[-1]:
        raise UnreadableBodyError(
            f"Line {line} may be a header under a title, or a prompt like the lines above it. "
            "Make 'inputs' the first line."
        )


def _single_column(lines: list[str], separator: str) -> _Header:
    """A file with no header must plainly be one column, or its other columns would become prompts."""
    filled = [line for line in lines if line.strip()]
    for other in dict.fromkeys((separator, "\t", ";")):
        # csv's lenient mode, since the last of these lines may be in the middle of a quoted cell.
        widths = [sum(map(bool, row)) for row in csv.reader(filled, delimiter=other)]
        if widths and (max(widths) > 1 if other == separator else len(widths) > 1 and min(widths) > 1):
            raise UnreadableBodyError(
                f"The table has several columns, separated by {other!r}, and none is headed 'inputs' "
                f"or 'ask'; it begins {quote(filled[0])}. Add that header, or put each prompt in quotes."
            )
    return _Header(0, separator, ["inputs"])


def _rows(lines: Iterable[str], separator: str, first: int) -> Iterator[tuple[int, list[str] | None]]:
    """Each row's line number and cells; None for a line whose quotes are wrong."""
    taken: list[str] = []

    def feed() -> Iterator[str]:
        for line in lines:
            taken.append(line)
            yield line.rstrip(" ") + "\n" if line.rstrip(" ").endswith('"') else line + "\n"

    reader = csv.reader(feed(), delimiter=separator, skipinitialspace=True, strict=True)
    while True:
        number = first + reader.line_num
        taken.clear()
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error:
            if len(taken) > 1:
                raise UnreadableBodyError(
                    f'The quote that opens in line {number} is not closed. Inside quotes, write one as "".'
                ) from None
            if separator not in ("\t", _ONE_COLUMN):
                yield number, None
                continue
            cells = taken[0].split(separator)  # such files are often written with no quoting at all
        # Past the last column that can have a name, one filled cell is enough to report.
        cells[MAX_KEYS:] = islice(filter(None, cells[MAX_KEYS:]), 1)
        row = "\n".join(taken)
        yield number, [_unpadded(cell, row) for cell in cells]


def _unpadded(cell: str, row: str) -> str:
    """Spaces around a cell are padding, unless quotes hold them."""
    bare = cell.strip()
    return cell if bare != cell and '"{}"'.format(cell.replace('"', '""')) in row else bare


def _record(line: int, cells: list[str], header: _Header) -> dict[str, Any]:
    record = {"ask" if "ask" in header.names else "inputs": ""}
    for place, cell in enumerate(cells):
        if not cell:
            continue
        name = header.names[place] if place < len(header.names) else ""
        if not name and place == 0:  # the row numbers that pandas and R write
            record.setdefault("id", cell)
        elif not name:
            return unreadable(
                f"Line {line} has {quote(cell)} in column {place + 1}, which has no header. "
                f"Put text that holds {header.separator!r} in double quotes."
            )
        elif name.endswith(("_tokens", "_length")) and _WHOLE_THOUSANDS.fullmatch(cell):
            return unreadable(
                f"Line {line}: {name} {cell} may be {cell[:-4]} or thousands; write digits alone."
            )
        elif name not in _TEXT_COLUMNS and _DECIMAL_COMMA.fullmatch(cell):
            record[name] = cell.replace(",", ".")
        else:
            record[name] = cell
    return record
