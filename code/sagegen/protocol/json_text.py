"""JSON and JSON Lines to and from text, within the limits."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate, chain, islice
from typing import Any, NoReturn

from sagegen.errors import RequestError, TooLargeError, UnreadableBodyError, quote
from sagegen.protocol.limits import MAX_CONTAINERS, MAX_DEPTH, max_body_bytes
from sagegen.protocol.records import peek, split_lines, unreadable

# Skips strings, and never backtracks. The bracket is empty at the end of the text.
_TO_NEXT_BRACKET = re.compile(r'(?:"(?:[^"\\]++|\\.)*+"?|[^"\[\]{}]++)*+([\[\]{}]?)', re.DOTALL)
_DEPTH_CHANGE = {"[": 1, "{": 1, "]": -1, "}": -1, "": 0}
# A list, or an object whose first line is followed by one of its own keys.
_DOCUMENT = re.compile(r'\s*(\[|\{(.*[,\[{])?[ \t]*\n\s*"[^"\n]*"\s*:|\{[ \t]*\n)')
_VALUE_START = re.compile(r"[^\s,]")
_SCANNER = json.JSONDecoder(strict=False)
_PIECES_A_PART = 64


class SeveralValuesError(UnreadableBodyError):
    """A whole JSON value is followed by more on a later line."""


def loads(text: str, first_line: int = 1) -> Any:
    """Returns the text's JSON value. Raises UnreadableBodyError with the place, counted from `first_line`."""
    _check_structure(text)
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        on_new_line = not text[: error.pos].rpartition("\n")[2].strip()
        message = (
            f"Invalid JSON at line {first_line + error.lineno - 1}, column {error.colno}: "
            f"{error.msg.removesuffix(' at').lower()}, at {quote(text[error.pos : error.pos + 20])}."
        )
        if error.msg == "Extra data" and on_new_line:
            raise SeveralValuesError(message) from None
        raise UnreadableBodyError(message) from None
    except UnreadableBodyError:
        raise
    except ValueError:
        raise UnreadableBodyError("The JSON holds a number with too many digits to read.") from None


def dumps(value: Any) -> str:
    """Returns one line of JSON, with text in other scripts left readable."""
    return "".join(dump_in_parts(value))


def dump_in_parts(value: Any) -> Iterator[str]:
    """Yields `dumps` a little at a time. Work on all of a large result would hold the GIL, and so /ping."""
    pieces = _ENCODER.iterencode(value)
    while True:
        part = "".join(islice(pieces, _PIECES_A_PART))
        if not part:
            return
        yield _escape_unsendable(part)


def dumps_small(value: Any) -> str:
    """Returns `dumps` of a small value of sagegen's own. It is several times as fast, but keeps the GIL."""
    return _escape_unsendable(_EVENT_ENCODER.encode(value))


def _escape_unsendable(text: str) -> str:
    """Returns JSON text with escapes for what clients take as line ends, and for lone surrogates."""
    if text.isascii():
        return text
    for mark in "\x85\u2028\u2029":  # clients that split with str.splitlines() break a line at these
        text = text.replace(mark, f"\\u{ord(mark):04x}")
    return text.encode(errors="backslashreplace").decode()  # surrogates have no UTF-8


def json_records(chunks: Iterator[str]) -> Iterator[Any]:
    """Yields the records in JSON Lines, in a JSON list, or in indented objects one after another."""
    start, chunks = peek(chunks)
    if _DOCUMENT.match(start):
        return _records_across_lines(chunks)
    return _records_by_line(chunks)


def _records_by_line(chunks: Iterator[str]) -> Iterator[Any]:
    """Yields each filled line's value. A broken line gives an unreadable record, and the reading goes on."""
    for number, line in enumerate(split_lines(chunks), start=1):
        text = line.rstrip().removesuffix(",")
        if not text:
            continue
        try:
            yield loads(text, number)
        except RequestError as error:
            message = str(error)
            if not message.startswith("Invalid JSON at line"):
                message = f"Line {number}: {message}"
            yield unreadable(message)


def _records_across_lines(chunks: Iterator[str]) -> Iterator[Any]:
    """Yields values that may span lines, and the items of lists, holding one value's text at a time.

    Nothing after a broken value can be trusted, so it raises UnreadableBodyError.
    """
    text = ""
    position = 0  # in `text`, up to which it has been read
    line = 1  # of that position
    in_list = False
    for chunk in chain(chunks, [None]):
        text = text[position:] + (chunk or "")
        position = 0
        while found := _VALUE_START.search(text, position):
            line += text.count("\n", position, found.start())
            position = found.start()
            list_bracket = "]" if in_list else "["
            if text[position] == list_bracket:
                in_list = not in_list
                position += 1
                continue
            end = _end_of_value(text, position)
            may_go_on = end == len(text) and chunk is not None
            if may_go_on and end - position <= max_body_bytes():
                break
            yield loads(text[position:end], line)
            line += text.count("\n", position, end)
            position = end
    if in_list:
        raise UnreadableBodyError(f"The JSON list is cut short at line {line}: its ']' is missing.")


def _end_of_value(text: str, start: int) -> int:
    """Returns where the value at `start` ends, or the text's length if it is unfinished or broken."""
    try:
        return _SCANNER.raw_decode(text, start)[1]
    except (ValueError, RecursionError):
        return len(text)


def _check_structure(text: str) -> None:
    """Refuses JSON that is too deep or has too many containers, before anything is built.

    `json` has no such limits, and 6 MB of `[],` would take 150 MB.
    """
    if text.count("[") + text.count("{") <= MAX_DEPTH:
        return
    max_brackets = 2 * MAX_CONTAINERS + 2
    steps = [_DEPTH_CHANGE[found[1]] for found in islice(_TO_NEXT_BRACKET.finditer(text), max_brackets + 1)]
    if max(accumulate(steps)) > MAX_DEPTH:
        raise UnreadableBodyError(f"The JSON is nested deeper than the limit of {MAX_DEPTH} levels.")
    if len(steps) > max_brackets:
        raise TooLargeError(
            f"The JSON has more than the limit of {MAX_CONTAINERS:,} objects and lists. Split it."
        )


def _object_with_unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise UnreadableBodyError(f"A JSON object has the key {quote(key)} more than once; keep one.")
    return result


def _refuse_constant(name: str) -> NoReturn:
    """Refuses NaN and Infinity, which `json` would read."""
    raise UnreadableBodyError(f"{name} is not JSON; send a number or null.")


def _array_as_list(value: Any) -> Any:
    """Returns an array or a tensor as a list, so that a script may return one, as under the toolkits."""
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"a {type(value).__name__} cannot be written as JSON")


_DECODER = json.JSONDecoder(
    object_pairs_hook=_object_with_unique_keys, parse_constant=_refuse_constant, strict=False
)
_ENCODER = json.JSONEncoder(ensure_ascii=False, default=_array_as_list)
_EVENT_ENCODER = json.JSONEncoder(ensure_ascii=False, check_circular=False)
