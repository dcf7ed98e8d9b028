"""Tells the blanks that belong to a cell of CSV, such as code's indentation, from those that pad it."""

import re
from collections.abc import Iterator
from itertools import islice

from sagegen.protocol.table_header import PROMPT_COLUMNS, Header, TableOptions
from sagegen.text.charsets import plain_line_ends

_QUOTED = re.compile(r' *+"((?:[^"]++|"")*+)" *')


class Padding:
    """Takes the padding off a table's cells.

    A column is padded if its heading is, as in `id, inputs`. Blanks inside quotes are never padding.
    """

    def __init__(self, header: Header, header_text: str, options: TableOptions) -> None:
        self._header = header
        self._options = options
        separator = re.escape(header.separator)
        self._unquoted = re.compile(f"[^{separator}]*")
        self._blank_edge = re.compile(rf"\r|(?:^|{separator})\s|\s(?:{separator}|$)")
        self._padded: set[int] = set()
        if not header.is_absent:
            headings = self._cells_as_written(header_text, has_quotes=options.quoting != "absent")
            for place, (heading, is_quoted) in enumerate(islice(headings, len(header.keys))):
                if not is_quoted and heading[:1].isspace():
                    self._padded.add(place)

    def read(self, cells: list[str], row: str, *, has_quotes: bool) -> tuple[list[str], list[str]]:
        """Returns a row's texts for a request, and its cells for an output.

        `cells` is what the csv module made of `row`, having dropped the spaces after each separator.
        """
        if not self._blank_edge.search(row):
            return cells, cells
        texts = [cell.strip() for cell in cells]
        originals = list(texts)
        count = min(len(cells), self._options.max_columns)
        for place, (cell, is_quoted) in enumerate(
            islice(self._cells_as_written(row, has_quotes=has_quotes), count)
        ):
            if is_quoted:
                texts[place] = plain_line_ends(cell)
                originals[place] = cell
            elif place < len(self._header.keys) and place not in self._padded:
                originals[place] = cell
                if self._options.columns or self._header.keys[place] in PROMPT_COLUMNS:
                    texts[place] = cell.rstrip()
        return texts, originals

    def _cells_as_written(self, row: str, *, has_quotes: bool) -> Iterator[tuple[str, bool]]:
        """Yields each cell as it is written, and whether quotes held it."""
        position = 0
        while position <= len(row):
            found = _QUOTED.match(row, position)
            if found and has_quotes:
                yield found[1].replace('""', '"'), True
            else:
                found = self._unquoted.match(row, position)
                assert found is not None  # it matches nothing too
                yield found[0], False
            position = found.end() + 1
