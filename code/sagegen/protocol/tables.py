"""A table of any format: the rows under its header, and the request that each row stands for."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from sagegen.errors import UnreadableBodyError, quote
from sagegen.parameters import normalize_key
from sagegen.protocol.records import unreadable
from sagegen.protocol.table_header import (
    PROMPT_COLUMNS,
    SAY_HEADER,
    Header,
    TableOptions,
    TableRow,
    has_prompt_columns,
    without_last_blanks,
)
from sagegen.settings.parse import unclear_count

TEXT_COLUMNS = ("inputs", "ask", "id", "stop", "adapter_id", "model")
_DECIMAL_COMMA = re.compile(r"-?\d+,\d{1,2}|-?0,\d+")
_RULE = re.compile(r":?-{2,}[-+:]*")  # Markdown and psql draw one under the header


class Table:
    """A header, and the rows of data under it, which can be iterated once."""

    def __init__(self, header: Header, rows: Iterator[TableRow], options: TableOptions) -> None:
        self.header = header
        self.repeat_count = 0  # of the rows so far that were left out as the header again
        self._rows = rows
        self._options = options
        self._heading_keys = [normalize_key(heading) for heading in without_last_blanks(header.headings)]
        self._heading_words = {heading.lower() for heading in header.headings if heading}
        self.request_keys = [PROMPT_COLUMNS.get(key, key) for key in header.keys]
        if not options.columns:
            _check_unique(self.request_keys, header.number)

    def __iter__(self) -> Iterator[TableRow]:
        """Yields the rows of data, without a rule under the header and without repeats of the header."""
        if self.header.is_absent:
            yield from self._without_header()
            return
        one_column = self.header.named_count == 1
        for row in self._rows:
            if not one_column and self._is_rule(row):
                continue
            if not self._repeats_header(row):
                self._check_is_no_other_header(row)
                yield row
            elif one_column and self._options.header:
                yield row
            elif one_column and self._heading_keys[-1] != "inputs":
                problem = f"Line {row.number} may be the header again, or a prompt. {SAY_HEADER}"
                yield row._replace(problem=problem)
            else:  # files that were joined repeat their header
                self.repeat_count += 1

    def request(self, row: TableRow, values: Sequence[Any]) -> dict[str, Any]:
        """Returns the request that a row's values make, or what stands for an unreadable record."""
        if row.problem:
            return unreadable(row.problem)
        record: dict[str, Any] = {"inputs": ""}
        if "ask" in self.request_keys:
            record = {"ask": ""}
        for place, value in enumerate(values):
            if value is None or value == "":
                continue
            key = ""
            if place < len(self.request_keys):
                key = self.request_keys[place]
            if not key and place == 0:  # the row numbers that pandas and R write
                record.setdefault("id", value)
            elif not key:
                return unreadable(
                    f"Line {row.number} has {quote(value)} in column {place + 1}, with no header."
                )
            elif key in TEXT_COLUMNS or not isinstance(value, str):
                record[key] = value
            elif doubt := unclear_count(key, value):
                return unreadable(f"Line {row.number}: {doubt}")
            elif _DECIMAL_COMMA.fullmatch(value):
                record[key] = value.replace(",", ".")
            else:
                record[key] = value
        return record

    def _without_header(self) -> Iterator[TableRow]:
        """Yields all rows of a table with no known header. Refuses several, unless the user said it has none.

        Nothing in a text tells `Customer feedback` from a prompt, so only a row on its own is clear.
        """
        first_rows = list(islice(self._rows, 2))
        if len(first_rows) > 1 and self._options.header != "absent":
            first_text = "".join(first_rows[0].texts)
            raise UnreadableBodyError(f"{quote(first_text)} may be a header or a prompt. {SAY_HEADER}")
        yield from first_rows
        yield from self._rows

    def _repeats_header(self, row: TableRow) -> bool:
        width = len(self._heading_keys)
        if len(row.texts) < width or any(row.texts[width:]):
            return False
        return all(
            normalize_key(text) == key for text, key in zip(row.texts, self._heading_keys, strict=False)
        )

    def _check_is_no_other_header(self, row: TableRow) -> None:
        """Refuses a file that was joined from tables whose columns differ, or are in another order."""
        if self._options.header_row or self.header.number == 0:  # it is named, or it is Parquet's
            return
        if len(self._heading_words.intersection(text.strip().lower() for text in row.texts)) < 2:
            return
        keys = [normalize_key(text) for text in row.texts]
        if has_prompt_columns(keys, set(map(normalize_key, self._options.columns))):
            raise UnreadableBodyError(
                f"Line {row.number} looks like a header whose columns differ from those of line "
                f"{self.header.number}. Split the table there. If it is data, add "
                f"header={self.header.number} to Content-Type, or give --header {self.header.number}."
            )

    def _is_rule(self, row: TableRow) -> bool:
        """Returns whether the row is the line of dashes under a header, as in Markdown."""
        if self.header.separator != "|" or row.number != self.header.number + 1:
            return False
        return all(_RULE.fullmatch(text) for text in row.texts if text)


def _check_unique(keys: Sequence[str], line: int) -> None:
    """Refuses a header, in this line, that has a key twice."""
    for key, count in Counter(keys).items():
        if key and count > 1:
            raise UnreadableBodyError(f"The header in line {line} has two {quote(key)} columns; keep one.")
