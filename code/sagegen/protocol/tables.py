"""Records from CSV and TSV, as spreadsheets save them."""

import csv
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, pairwise
from typing import Any, NamedTuple

from sagegen.errors import UnreadableBodyError, quote
from sagegen.parameters import PARAMETER_NAMES, normalize_key
from sagegen.protocol.limits import MAX_BATCH_BYTES, MAX_KEYS
from sagegen.protocol.records import split_lines, unreadable
from sagegen.settings.parse import unclear_count

logger = logging.getLogger(__name__)

PROMPT_COLUMNS = {"inputs": "inputs", "ask": "ask", "prompt": "inputs"}
_TEXT_COLUMNS = ("inputs", "ask", "id", "stop", "adapter_id", "model")
_OUR_COLUMNS = {"", "prompt", *_TEXT_COLUMNS, *PARAMETER_NAMES} - {"stop"}  # "Stop, ask" is a sentence
_USUAL_NAME = re.compile(
    r"([^\W_]+[\W_]+)?(id|ask|prompt|input|text[eo]?|question|query|instruction|sentence|message|content|review"
    r"|frage|pregunta|pergunta|domanda|вопрос|текст|问题|文本)s?"
)
_CODE_NAME = re.compile(r'"?[a-z][a-z0-9_]*"?')
SEPARATORS = ",;\t|"
ONE_COLUMN = "\x1f"  # a separator that text does not hold
LOOKAHEAD = 30  # lines in which the header is sought
_DECIMAL_COMMA = re.compile(r"-?\d+,\d{1,2}|-?0,\d+")
_PREAMBLE = re.compile(r"sep=.|```[ct]sv")  # Excel's hint, and Markdown's fence
STRAY_QUOTE = 'Line {} has a stray or unclosed quote. Inside quotes, write one as "".'
_SAY = "{1} Add {0}=present or {0}=absent to Content-Type, or give --{0} present or --{0} absent."
_SAY_HEADER = _SAY.format("header", "Is the first row a header?")

# Each filled row's line number and cells; None for a line whose quotes are wrong.
Rows = Iterator[tuple[int, list[Any] | None]]

csv.field_size_limit(max(csv.field_size_limit(), MAX_BATCH_BYTES))


class NoPromptColumnError(UnreadableBodyError):
    pass


class Header(NamedTuple):
    line: int  # the rows start after it
    separator: str
    names: list[str]
    again: list[str] | None = None  # the cells that would repeat it


def table_records(
    chunks: Iterator[str], separator: str, header: str | None = None, quoting: str | None = None
) -> Iterator[dict[str, Any]]:
    """One record a row. `separator` is what the file's type suggests; its header has the last word."""
    lines = split_lines(chunks)
    start = list(islice(lines, LOOKAHEAD))
    head = _find_header(start, header) or _single_column(start, separator, header)
    rows = rows_under(head, start, lines, separator, quoting)
    doubtful = len(head.names) == 1 and head.again != ["inputs"]
    for line, cells in rows if doubtful else without_repeats(rows, head.again):
        if cells is None:
            yield unreadable(STRAY_QUOTE.format(line))
        elif doubtful and keys_of(cells) == head.again:
            yield unreadable(f"Line {line} may be the header again, or a prompt. {_SAY_HEADER}")
        else:
            yield _record(line, cells, head)


def rows_under(
    head: Header, start: list[str], rest: Iterator[str], suggested: str, quoting: str | None
) -> Rows:
    """The header is among the lines of `start`. One column shows no separator, so the `suggested` counts."""
    width, fenced = len(head.names), any(line.startswith("```") for line in start[: head.line])
    may_be_unquoted = not quoting and (suggested if width == 1 else head.separator) == "\t"
    rows = _csv_rows(chain(start[head.line :], rest), head.separator, head.line + 1, quoting)
    for (line, cells), (more, _) in pairwise(chain(rows, [(0, None)])):
        if cells and may_be_unquoted and _may_be_joined(cells, width):
            raise UnreadableBodyError(
                f"The quote in line {line} may open a cell that spans tabs or lines, or be part of the text. "
                + _SAY.format("quoting", "Are cells quoted?")
            )
        if not (fenced and not more and cells == ["```"]):
            yield line, cells


def without_repeats(rows: Rows, header: list[str] | None) -> Rows:
    """Files that were joined repeat their header."""
    repeats = []
    for line, cells in rows:
        if cells and keys_of(cells) == header:
            repeats.append(line)
        else:
            yield line, cells
    if repeats:
        logger.warning("Left out the lines that repeat the header: %s", quote(repeats))


def _may_be_joined(cells: list[str], width: int) -> bool:
    """Many programs write TSV with no quoting, and there two stray quotes would join all between them."""
    odd = width == 1 or len(cells) < width or any(cells[width:])
    # A quote in a cell was written twice, which only a program that quotes does.
    spans_lines = any("\n" in cell and (odd or ("\t" in cell and '"' not in cell)) for cell in cells)
    return spans_lines or (len(cells) < width and any("\t" in cell for cell in cells))


def is_table(text: str) -> bool:
    """Whether plain text has a header that no ordinary prompt would pass for."""
    lines = [line for line in text.split("\n", LOOKAHEAD)[:LOOKAHEAD] if line.strip()]
    for place, (line, below) in enumerate(pairwise([*lines, ""])):
        for separator in SEPARATORS:
            keys = _line_keys(line, separator)
            if not place and keys in (["ask"], ["prompt"]):
                raise UnreadableBodyError(f"{quote(line)} may be a header or a prompt. {_SAY_HEADER}")
            ours = {*keys} <= _OUR_COLUMNS and PROMPT_COLUMNS.keys() & keys
            columns = keys[1:] and separator in below and {"id", *PROMPT_COLUMNS} & {*keys}
            tight = f"{separator} " not in line and not place
            if (ours and not place) or (columns and (ours or tight or separator == "\t")):
                return True
    return False


def _find_header(lines: list[str], header: str | None) -> Header | None:
    for place, line in enumerate(lines if header != "absent" else ()):
        in_quotes = sum(above.count('"') for above in lines[:place]) % 2
        if in_quotes or not any(name in line.lower() for name in PROMPT_COLUMNS):
            continue
        splits = ((separator, _line_keys(line, separator)) for separator in ONE_COLUMN + SEPARATORS)
        separator, keys = next((split for split in splits if PROMPT_COLUMNS.keys() & split[1]), ("", []))
        if keys and _only_titles_above(lines, place, separator, header):
            names = [PROMPT_COLUMNS.get(key, key) for key in keys]
            if twice := [name for name in names if name and names.count(name) > 1]:
                raise UnreadableBodyError(
                    f"The header in line {place + 1} has two {quote(twice[0])} columns; keep one."
                )
            return Header(place + 1, separator, names, None if header and not keys[1:] else keys)
    return None


def _only_titles_above(lines: list[str], place: int, separator: str, header: str | None) -> bool:
    """Whether the line at `place`, which names a prompt column, can be the header."""
    rows = ([] if _PREAMBLE.fullmatch(line) else line.split(separator) for line in lines)
    filled = [any(cell.strip() not in ("", '""') for cell in row) for row in rows]
    if not any(filled[:place]):
        return True
    keys = _line_keys(lines[place], separator)
    if keys[1:] and not any(separator in line for line in lines[place + 1 :]):
        return False
    if header and not keys[1:]:
        return False
    one_line = sum(filled[:place]) == 1
    set_apart = not filled[place - 1] and any(filled[place + 1 : place + 2])
    narrower = len(_line_keys(lines[place - 1], separator)) < len(keys) > 1
    # A lone `prompt` or `ask` could well be a prompt itself, so it needs both signs of a title.
    if narrower or (all if keys in (["prompt"], ["ask"]) else any)((set_apart, one_line and not keys[1:])):
        logger.warning("Left out the title above line %d: %s", place + 1, quote("\n".join(lines[:place])))
        return True
    if header:
        return False
    raise UnreadableBodyError(
        f"Line {place + 1} may be a header under a title, or a row like those above it. "
        f"If it is the header, remove the lines above it. {_SAY_HEADER}"
    )


def cells_of(line: str, separator: str) -> list[str]:
    return next(_csv_rows([line], separator, 1), (0, None))[1] or []


def _line_keys(line: str, separator: str) -> list[str]:
    return keys_of(cells_of(line, separator))


def keys_of(cells: Sequence[Any]) -> list[str]:
    keys = ["" if cell is None else normalize_key(str(cell)) for cell in cells[:MAX_KEYS]]
    while keys and not keys[-1]:
        keys.pop()
    return keys


def _single_column(lines: list[str], separator: str, header: str | None) -> Header:
    """A file with no known header must plainly be one column, or its other columns would become prompts."""
    filled = [line for line in lines if line.strip(f'{separator} "')]
    for other in dict.fromkeys(separator + ("" if header == "absent" else SEPARATORS)):
        # csv's lenient mode, since the last of these lines may be in the middle of a quoted cell.
        rest = [row[1:] for row in csv.reader(lines, delimiter=other) if "".join(row).strip()]
        tight = sum(any(cell[:1] != " " for cell in row) for row in rest)  # prose has a space there
        regular = len(rest) > 1 and (2 * tight > len(rest) or (other in ";\t" and all(rest)))
        if filled and (any(map(any, rest)) if other == separator else regular):
            raise NoPromptColumnError(
                f"The table has several columns, separated by {other!r}, and none is headed 'inputs' or "
                f"'ask'; it begins {quote(filled[0])}. Add that header, or put each prompt in quotes. "
                "If each line of a file is one prompt, give --format text."
            )
    if header == "present" and filled:
        return Header(lines.index(filled[0]) + 1, separator, ["inputs"])
    first, *others = [line.strip(f'{separator} "').lower() for line in filled] or [""]
    usual = _USUAL_NAME.fullmatch(first) and not all(map(_USUAL_NAME.fullmatch, others))
    only_word = others[1:] and _CODE_NAME.fullmatch(filled[0]) and not any(map(str.isidentifier, others))
    if not header and (usual or only_word or _PREAMBLE.fullmatch(first)):
        raise UnreadableBodyError(f"{quote(filled[0])} may be a header or a prompt. {_SAY_HEADER}")
    return Header(0, separator, ["inputs"])


def _csv_rows(lines: Iterable[str], separator: str, first: int, quoting: str | None = None) -> Rows:
    taken: list[str] = []

    def feed() -> Iterator[str]:
        quotes = 0
        for line in lines:
            quotes = line.count('"') + (quotes if taken else 0)
            taken.append(line)
            yield (line if quotes % 2 else line.rstrip(" ")) + "\n"  # csv allows no space after a last quote

    mark = None if quoting == "absent" else '"'
    reader = csv.reader(feed(), delimiter=separator, quotechar=mark, skipinitialspace=True, strict=True)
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
                    f'The quote that opens in line {number} is not closed. Inside quotes, write one as "". '
                    "If quotes are plain text here, say quoting=absent in Content-Type, or --quoting absent."
                ) from None
            if separator not in ("\t", ONE_COLUMN):
                yield number, None
                continue
            cells = taken[0].split(separator)  # such files are often written with no quoting at all
        # Past the last column that can have a name, one filled cell is enough to report.
        cells[MAX_KEYS:] = islice(filter(None, cells[MAX_KEYS:]), 1)
        row = "\n".join(taken)
        if any(cells := [_unpadded(cell, row) for cell in cells]):
            yield number, cells


def _unpadded(cell: str, row: str) -> str:
    """Spaces around a cell are padding, unless quotes hold them."""
    bare = cell.strip()
    return cell if bare != cell and '"{}"'.format(cell.replace('"', '""')) in row else bare


def _record(line: int, cells: list[str], header: Header) -> dict[str, Any]:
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
        elif doubt := unclear_count(name, cell):
            return unreadable(f"Line {line}: {doubt}")
        elif name not in _TEXT_COLUMNS and _DECIMAL_COMMA.fullmatch(cell):
            record[name] = cell.replace(",", ".")
        else:
            record[name] = cell
    return record
