"""Splits CSV and TSV, as spreadsheets save them and people type them, into a table's rows."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from statistics import median_low

from sagegen.errors import UnreadableBodyError, quote
from sagegen.protocol.limits import MAX_BATCH_BYTES
from sagegen.protocol.padding import Padding
from sagegen.protocol.records import lines_with_ends
from sagegen.protocol.table_header import (
    ONE_COLUMN,
    Header,
    TableOptions,
    TableRow,
    find_header,
    without_last_blanks,
)
from sagegen.protocol.tables import Table

SEPARATORS = ",;\t|"

_PREAMBLE = re.compile(r"sep=.[,;\t]*|```[ct]sv")  # Excel's hint, and Markdown's fence
_FENCE = "```"

csv.field_size_limit(max(csv.field_size_limit(), MAX_BATCH_BYTES))


def read_table(chunks: Iterator[str], usual: str, options: TableOptions) -> Table:
    """Returns the table in a text. `usual` is the separator that its type suggests; its header decides."""
    lines = lines_with_ends(chunks)
    top = list(islice(lines, options.lookahead))
    header_lines = [line.rstrip("\r\n") for line in top]
    if top and _PREAMBLE.fullmatch(header_lines[0]) and options.header != "absent":
        header_lines[0] = ""
    readings = {
        separator: first_rows(header_lines, separator, options) for separator in ONE_COLUMN + SEPARATORS
    }
    header = find_header(readings, usual, options)

    lines_above = max(header.number - 1, 0)
    padding = Padding(header, "".join(header_lines[lines_above : lines_above + 1]), options)
    data_lines = chain(top[lines_above:], lines)
    rows = _split_rows(data_lines, header.separator, lines_above + 1, padding, options)
    rows = (row for row in rows if row.number > header.number)
    if any(line.startswith(_FENCE) for line in top[:lines_above]):
        rows = _without_closing_fence(rows)
    tab_separated = header.separator == "\t" or (header.separator == ONE_COLUMN and usual == "\t")
    if tab_separated and not options.quoting:
        rows = _refusing_joined_rows(rows, len(without_last_blanks(header.keys)))
    return Table(header, _marking_long_rows(rows, header, readings[header.separator]), options)


def first_rows(lines: Sequence[str], separator: str, options: TableOptions) -> list[TableRow]:
    """Returns the filled rows in a text's first lines.

    Wrong quotes pass, since the separator may be the wrong one, and the last line may be inside a cell.
    """
    reader = csv.reader(
        (f"{line}\n" for line in lines),
        delimiter=separator,
        quotechar=_quote_mark(options),
        skipinitialspace=True,
    )
    rows = []
    number = 1
    for cells in reader:
        texts = [cell.strip() for cell in _within_limit(cells, options)]
        if any(texts):
            rows.append(TableRow(number, texts))
        number = reader.line_num + 1
    return rows


def _quote_mark(options: TableOptions) -> str | None:
    if options.quoting == "absent":
        return None
    return '"'


def _within_limit(cells: list[str], options: TableOptions) -> list[str]:
    """Returns the cells of the columns that can have a name, and the first filled one beyond, to report."""
    first_beyond = islice(filter(None, islice(cells, options.max_columns, None)), 1)
    return [*cells[: options.max_columns], *first_beyond]


def _split_rows(
    lines: Iterable[str], separator: str, first: int, padding: Padding, options: TableOptions
) -> Iterator[TableRow]:
    """Yields the filled rows. `first` is the number of the first line."""
    row_lines: list[str] = []

    def feed() -> Iterator[str]:
        """Yields the lines for the csv module, and keeps those of the current row in `row_lines`."""
        quote_count = 0
        for line in lines:
            if not row_lines:
                quote_count = 0
            quote_count += line.count('"')
            row_lines.append(line)
            line = line.rstrip("\r\n")
            if quote_count % 2 == 0:
                line = line.rstrip(" ")  # csv allows no space after a last quote
            yield f"{line}\n"

    reader = csv.reader(
        feed(), delimiter=separator, quotechar=_quote_mark(options), skipinitialspace=True, strict=True
    )
    while True:
        number = first + reader.line_num
        row_lines.clear()
        problem = None
        has_quotes = options.quoting != "absent"
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error:
            if len(row_lines) > 1:
                raise UnreadableBodyError(
                    f'The quote that opens in line {number} is not closed. Inside quotes, write one as "". '
                    "If quotes are plain text here, say quoting=absent in Content-Type, or --quoting absent."
                ) from None
            cells = row_lines[0].rstrip("\r\n").split(separator)
            has_quotes = False
            if separator not in ("\t", ONE_COLUMN):  # those are often written with no quoting at all
                problem = f'Line {number} has a stray or unclosed quote. Inside quotes, write one as "".'
        row = "".join(row_lines).rstrip("\r\n")
        texts, originals = padding.read(_within_limit(cells, options), row, has_quotes=has_quotes)
        if any(texts):
            yield TableRow(number, texts, problem, originals=originals)


def _without_closing_fence(rows: Iterator[TableRow]) -> Iterator[TableRow]:
    """Yields the rows, but not a last one that closes Markdown's code fence."""
    previous = None
    for row in rows:
        if previous is not None:
            yield previous
        previous = row
    if previous is not None and previous.texts != [_FENCE]:
        yield previous


def _refusing_joined_rows(rows: Iterator[TableRow], width: int) -> Iterator[TableRow]:
    """Yields the rows, and refuses one that two stray quotes may have joined from several cells.

    Many programs write TSV with no quoting.
    """
    for row in rows:
        if _may_be_joined(row.texts, width):
            raise UnreadableBodyError(
                f"The quote in line {row.number} may open a cell that spans tabs or lines, or be part of "
                "the text. Are cells quoted? Add quoting=present or quoting=absent to Content-Type, or give "
                "--quoting present or --quoting absent."
            )
        yield row


def _may_be_joined(texts: list[str], width: int) -> bool:
    """Returns whether a cell's tabs or line ends may be separators, in a table `width` columns wide."""
    is_short = len(texts) < width
    has_odd_width = width == 1 or is_short or any(texts[width:])
    for text in texts:
        if "\t" in text and is_short:
            return True
        # A quote in a cell was written twice, which only a program that quotes does.
        if "\n" in text and (has_odd_width or ("\t" in text and '"' not in text)):
            return True
    return False


def _marking_long_rows(
    rows: Iterator[TableRow], header: Header, top: Sequence[TableRow]
) -> Iterator[TableRow]:
    """Gives a problem to each row in which a separator without quotes may have cut a cell in two."""
    named_width = len(without_last_blanks(header.keys))
    header_width = max(len(header.headings), named_width)
    # Some programs end each row, though not the header, with a separator.
    usual_width = median_low([len(row.texts) for row in top if row.number > header.number] or [0])
    for row in rows:
        cut_cells: list[str] = []
        if len(row.texts) > header_width:
            cut_cells = row.texts[named_width:]
        if len(row.texts) > max(header_width, usual_width) and named_width > 2 and not any(cut_cells):
            cut_cells = row.texts[named_width - 1 :]  # the last cell was empty, and another took its place
        if any(cut_cells) and not row.problem:
            row = row._replace(
                problem=f"Line {row.number} has more cells than the header, and ends in "
                f"{quote(without_last_blanks(cut_cells)[-1])}. Put text that holds {header.separator!r} in "
                "double quotes."
            )
        yield row
