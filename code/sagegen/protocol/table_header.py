"""The rules that find a table's header, for CSV, TSV, workbooks and Parquet alike.

They never guess. Where a row could be either a header or data, they raise an error that names the flag.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, NamedTuple

from sagegen.errors import UnreadableBodyError, quote, suggest
from sagegen.parameters import normalize_key
from sagegen.protocol.limits import MAX_KEYS

PROMPT_COLUMNS = {"inputs": "inputs", "ask": "ask", "prompt": "inputs"}  # and the request's key for each
ONE_COLUMN = "\x1f"  # a separator that text does not hold
SAY_HEADER = (
    "Is the first row a header? Add header=present or header=absent to Content-Type, or give "
    "--header present or --header absent."
)

_LOOKAHEAD = 30  # rows in which the header is sought
_LAST_HEADER_ROW = 1000
_ORDINARY_WORDS = ("prompt", "ask")  # alone in a row, these could be prompts themselves


class TableRow(NamedTuple):
    """One filled row of a table."""

    number: int  # its first line, or its row in a sheet
    texts: list[str]
    problem: str | None = None  # why it cannot be read
    cells: Sequence[Any] = ()  # a workbook's or Parquet's own cells, of which `texts` are what is shown
    originals: Sequence[str] = ()  # CSV's cells as they are written, where `texts` may differ


@dataclass(frozen=True)
class TableOptions:
    """What the user says about a table."""

    header: str | None = None  # "present", "absent", or the number of its row
    quoting: str | None = None  # "present" or "absent"
    columns: Sequence[str] = ()  # those that make the prompt; with none, each row is a request
    max_columns: int = MAX_KEYS

    @property
    def header_row(self) -> int | None:
        """Returns the number of the header's row, if the user gave one."""
        if self.header is None or not self.header.isdecimal():
            return None
        return int(self.header)

    @property
    def lookahead(self) -> int:
        """Returns how many of the first rows `find_header` needs."""
        return _LOOKAHEAD + (self.header_row or 0)


@dataclass(frozen=True)
class Header:
    """A table's header: where it is, and what it calls the columns."""

    number: int  # of its row; 0 when the data starts at the first
    separator: str
    headings: list[str]  # as the table spells them, blank ones included
    keys: list[str]  # as a request spells them
    titles: Sequence[TableRow] = ()  # the rows above it
    is_absent: bool = False  # the table has none, and these headings are made up

    @property
    def named_count(self) -> int:
        """Returns how many columns have a heading."""
        return sum(map(bool, self.keys))


def is_header_option(text: str) -> bool:
    """Returns whether the text is a value that `TableOptions.header` takes."""
    if text.isdecimal():
        return 1 <= float(text) <= _LAST_HEADER_ROW
    return text in ("present", "absent")


def find_header(readings: Mapping[str, Sequence[TableRow]], usual: str, options: TableOptions) -> Header:
    """Returns the first row that has the prompt's columns, or else the header of a single column.

    `readings` has the table's first filled rows for each separator that it could have. `usual` is the one
    that its type suggests. A workbook has only one reading.
    """
    candidates = _candidates(readings, options)
    if candidates and options.header != "absent":
        header = min(candidates, key=lambda found: (found.number, -len(found.headings)))
        if options.header is None:
            _check_no_rival(header, candidates)
        if _is_header(header, readings[header.separator], options):
            _check_width(header.headings, options)
            return header

    rows = [row for reading in readings.values() for row in reading]
    if options.header_row:
        rows = [row for row in rows if row.number == options.header_row]
        if not rows:
            raise UnreadableBodyError(f"Row {options.header_row} is empty, so it cannot be the header.")
    widest = max((row.texts for row in rows), key=lambda texts: sum(map(bool, texts)), default=[])
    if options.columns:
        _check_width(widest, options)
        raise UnreadableBodyError(missing_column(options.columns, widest))
    return _single_column(readings, usual, options)


def missing_column(wanted: Iterable[str], headings: Iterable[str]) -> str:
    """Returns the message for a table whose headings lack one of the wanted columns."""
    names = [heading for heading in headings if heading]
    if not names:
        return "There are no columns: it is empty."
    keys = set(map(normalize_key, names))
    missing = next((name for name in wanted if normalize_key(name) not in keys), "")
    hint = suggest(missing, names[:MAX_KEYS]) or " In a template, write two braces for a brace itself."
    return f"The table has no column {quote(missing)}. Its columns are {quote(', '.join(names))}.{hint}"


def without_last_blanks(texts: Sequence[str]) -> list[str]:
    trimmed = list(texts)
    while trimmed and not trimmed[-1]:
        trimmed.pop()
    return trimmed


def _candidates(readings: Mapping[str, Sequence[TableRow]], options: TableOptions) -> list[Header]:
    """Returns every row that has the prompt's columns."""
    wanted = set(map(normalize_key, options.columns))
    candidates = []
    for separator, rows in readings.items():
        for place, row in enumerate(rows):
            if options.header_row not in (None, row.number):
                continue
            keys = [normalize_key(text) if text else "" for text in row.texts]
            if not has_prompt_columns(keys, wanted):
                continue
            headings = [text.strip() for text in row.texts]
            header = Header(row.number, separator, headings, keys, rows[:place])
            if options.columns or options.header_row or not _is_prose(header, rows[place + 1 :]):
                candidates.append(header)
    return candidates


def has_prompt_columns(keys: Sequence[str], wanted: set[str]) -> bool:
    """Returns whether the keys have all wanted columns, or with none wanted, a request's prompt."""
    if wanted:
        return wanted.issubset(keys)
    return not PROMPT_COLUMNS.keys().isdisjoint(keys)


def _is_prose(header: Header, below: Sequence[TableRow]) -> bool:
    """Returns whether a row such as `If unsure; ask` is one of a single column's prompts."""
    if not header.titles or header.named_count == 1:
        return False
    split_count = sum(len(row.texts) > 1 for row in below)
    return 2 * split_count <= len(below)


def _check_no_rival(header: Header, candidates: Sequence[Header]) -> None:
    """Refuses `Body` above `id,body`, and a header of two rows, as merged cells make."""
    keys = set(header.keys) - {""}
    width = header.named_count
    if width > 1 and not header.keys[0]:
        width += 1  # pandas and R give their row numbers no heading
    for rival in candidates:
        rival_keys = set(rival.keys) - {""}
        if rival_keys == keys or keys.isdisjoint(rival_keys):
            continue
        if rival.named_count > width or _is_second_row(header, rival):
            raise UnreadableBodyError(
                f"Line {header.number} and line {rival.number} could each be the header. Say which: "
                f"header={header.number} or header={rival.number} in Content-Type, or "
                f"--header {header.number} or --header {rival.number}."
            )


def _is_second_row(header: Header, below: Header) -> bool:
    """Returns whether two rows look like one header whose cells are merged, down or across."""
    if below.number != header.number + 1 or below.named_count == 1:
        return False
    if len(set(header.keys) - {""}) < header.named_count:
        return True
    for place, (upper, lower) in enumerate(zip_longest(header.keys, below.keys, fillvalue="")):
        if lower and (upper == lower or (place > 0 and not upper)):
            return True
    return False


def _is_header(header: Header, rows: Sequence[TableRow], options: TableOptions) -> bool:
    """Returns whether a candidate is the header. Raises if that would leave out rows that may be data."""
    if not header.titles or options.header_row:
        return True
    one_column = header.named_count == 1
    if one_column and options.header == "present" and not options.columns:
        return False  # the first row is the header, and this one is a prompt
    if _has_only_titles_above(header, rows):
        return True
    message = (
        f"Line {header.number} may be a header under a title, or the rows above it may be data. To leave "
        f"them out, add header={header.number} to Content-Type, or give --header {header.number}."
    )
    if one_column and not options.columns:
        message += f" Otherwise: {SAY_HEADER}"
    raise UnreadableBodyError(message)


def _has_only_titles_above(header: Header, rows: Sequence[TableRow]) -> bool:
    """Returns whether the rows above the header look like titles and notes, and not like data."""
    set_apart = header.titles[-1].number < header.number - 1
    if header.named_count > 1:
        # A title is one text, which a merged cell repeats. Notes such as `Saved:,1 May` stand apart.
        most_texts = 1
        if set_apart:
            most_texts = header.named_count // 2
        return all(len(set(row.texts) - {""}) <= most_texts for row in header.titles)
    if len(header.titles) > 1:
        return False
    if any(word in header.keys for word in _ORDINARY_WORDS):
        return set_apart and any(row.number == header.number + 1 for row in rows)
    return True


def _check_width(headings: Sequence[str], options: TableOptions) -> None:
    """Refuses a header with more columns than the limit."""
    if any(headings[options.max_columns :]):
        raise UnreadableBodyError(f"The table has more than {options.max_columns:,} columns. Remove some.")


def _single_column(readings: Mapping[str, Sequence[TableRow]], usual: str, options: TableOptions) -> Header:
    """Returns the header of a table that names no prompt column, and so must plainly have just one."""
    first_number = options.header_row or 0
    if options.header not in (None, "absent") and _is_one_cell(readings, first_number):
        usual = ONE_COLUMN  # as under `inputs`, a comma is then part of the prompt
        readings = {usual: readings[usual]}
    titles = [row for row in readings[usual] if row.number < first_number]
    rows = readings[usual][len(titles) :]
    filled_places = {place for row in rows for place, text in enumerate(row.texts) if text}
    if len(filled_places) > 1:
        raise _no_prompt_column_error(usual, rows)
    if options.header != "absent":
        for separator, other_rows in readings.items():
            other_rows = [row for row in other_rows if row.number >= first_number]
            if separator != usual and _are_mostly_split(other_rows):
                raise _no_prompt_column_error(separator, other_rows)

    keys = [""] * max(filled_places, default=0) + ["inputs"]
    if options.header in (None, "absent") or not rows:
        return Header(0, usual, keys, keys, is_absent=True)
    return Header(rows[0].number, usual, [text.strip() for text in rows[0].texts], keys, titles)


def _is_one_cell(readings: Mapping[str, Sequence[TableRow]], first_number: int) -> bool:
    """Returns whether no separator splits the first filled row from that number on."""
    for rows in readings.values():
        first = next((row for row in rows if row.number >= first_number), None)
        if first and len(first.texts) > 1:
            return False
    return True


def _are_mostly_split(rows: Sequence[TableRow]) -> bool:
    """Returns whether there are several rows, and most have more than one cell."""
    split_count = sum(len(row.texts) > 1 for row in rows)
    return len(rows) > 1 and 2 * split_count > len(rows)


def _no_prompt_column_error(separator: str, rows: Sequence[TableRow]) -> UnreadableBodyError:
    """Returns the error for a table of several columns, none of which is headed as the prompt."""
    first_row = quote(", ".join(without_last_blanks(rows[0].texts)))
    found = f"none is headed 'inputs' or 'ask'; it begins {first_row}."
    remedy = 'Add that header, or for a file give --column NAME or --template "Summarize: {NAME}".'
    if separator == ONE_COLUMN:
        return UnreadableBodyError(f"The table has several columns, and {found} {remedy}")
    if len(rows[0].texts) == 1:
        remedy += " If that heads the only column, say header=present in Content-Type, or --header present."
    return UnreadableBodyError(
        f"The table has several columns, separated by {separator!r}, and {found} {remedy} If each line is "
        "one prompt, put it in quotes, or give --format text."
    )
