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
_STEP = {"[": 1, "{": 1, "]": -1, "}": -1, "": 0}
# A list, or an object whose first line is followed by one of its own keys.
_DOCUMENT = re.compile(r'\s*(\[|\{(.*[,\[{])?[ \t]*\n\s*"[^"\n]*"\s*:|\{[ \t]*\n)')
_VALUE_START = re.compile(r"[^\s,]")
_SCANNER = json.JSONDecoder(strict=False)
_PIECES_A_PART = 64


class SeveralValuesError(UnreadableBodyError):
    """A whole JSON value is followed by more on a later line."""


def loads(text: str, first_line: int = 1) -> Any:
    """Raises UnreadableBodyError with the place, counting lines from `first_line`."""
    _check_structure(text)
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        on_new_line = not text[: error.pos].rpartition("\n")[2].strip()
        several = error.msg == "Extra data" and on_new_line
        raise (SeveralValuesError if several else UnreadableBodyError)(
            f"Invalid JSON at line {first_line + error.lineno - 1}, column {error.colno}: "
            f"{error.msg.removesuffix(' at').lower()}, at {quote(text[error.pos : error.pos + 20])}."
        ) from None
    except UnreadableBodyError:
        raise
    except ValueError:
        raise UnreadableBodyError("The JSON holds a number with too many digits to read.") from None


def dumps(value: Any) -> str:
    """One line of JSON, with text in other scripts left readable."""
    return "".join(dump_in_parts(value))


def dump_in_parts(value: Any) -> Iterator[str]:
    """`dumps`, a little at a time. Work on all of a large result would hold the GIL, and so /ping."""
    pieces = _ENCODER.iterencode(value)
    while part := "".join(islice(pieces, _PIECES_A_PART)):
        yield _sendable(part)


def dumps_small(value: Any) -> str:
    """`dumps` for a small value of sagegen's own. It is several times as fast, but keeps the GIL."""
    return _sendable(_EVENT_ENCODER.encode(value))


def _sendable(text: str) -> str:
    if text.isascii():
        return text
    for mark in "\x85\u2028\u2029":  # clients that split with str.splitlines() break a line at these
        text = text.replace(mark, f"\\u{ord(mark):04x}")
    return text.encode(errors="backslashreplace").decode()  # surrogates have no UTF-8


def json_records(chunks: Iterator[str]) -> Iterator[Any]:
    """Records from JSON Lines, from a JSON list, or from indented objects one after another."""
    start, chunks = peek(chunks)
    return _values(chunks) if _DOCUMENT.match(start) else _lines(chunks)


def _lines(chunks: Iterator[str]) -> Iterator[Any]:
    for number, line in enumerate(split_lines(chunks), start=1):
        if text := line.rstrip().removesuffix(","):
            try:
                yield loads(text, number)
            except RequestError as error:
                named = str(error).startswith("Invalid JSON at line")
                yield unreadable(error if named else f"Line {number}: {error}")


def _values(chunks: Iterator[str]) -> Iterator[Any]:
    """Values may span lines here, so nothing after a broken one can be trusted: it ends the reading."""
    text, place, line, in_list = "", 0, 1, False
    for chunk in chain(chunks, [None]):
        text, place = text[place:] + (chunk or ""), 0
        while found := _VALUE_START.search(text, place):
            line, place = line + text.count("\n", place, found.start()), found.start()
            if text[place] == ("]" if in_list else "["):
                in_list, place = not in_list, place + 1
                continue
            end = _end_of_value(text, place)
            if end == len(text) and chunk is not None and end - place <= max_body_bytes():
                break
            yield loads(text[place:end], line)
            line, place = line + text.count("\n", place, end), end
    if in_list:
        raise UnreadableBodyError(f"The JSON list is cut short at line {line}: its ']' is missing.")


def _end_of_value(text: str, start: int) -> int:
    """The end of the text when the value is unfinished or broken."""
    try:
        return _SCANNER.raw_decode(text, start)[1]
    except (ValueError, RecursionError):
        return len(text)


def _check_structure(text: str) -> None:
    """Refuses before anything is built: `json` has no such limits, and 6 MB of `[],` would take 150 MB."""
    if text.count("[") + text.count("{") <= MAX_DEPTH:
        return
    most = 2 * MAX_CONTAINERS + 2
    steps = [_STEP[found[1]] for found in islice(_TO_NEXT_BRACKET.finditer(text), most + 1)]
    if max(accumulate(steps)) > MAX_DEPTH:
        raise UnreadableBodyError(f"The JSON is nested deeper than the limit of {MAX_DEPTH} levels.")
    if len(steps) > most:
        raise TooLargeError(
            f"The JSON has more than the limit of {MAX_CONTAINERS:,} objects and lists. Split it."
        )


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise UnreadableBodyError(f"A JSON object has the key {quote(key)} more than once; keep one.")
    return result


def _constant(name: str) -> NoReturn:
    raise UnreadableBodyError(f"{name} is not JSON; send a number or null.")


def _plain(value: Any) -> Any:
    """Lets a script return arrays and tensors, as the toolkits' own encoders do."""
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"a {type(value).__name__} cannot be written as JSON")


_DECODER = json.JSONDecoder(object_pairs_hook=_object, parse_constant=_constant, strict=False)
_ENCODER = json.JSONEncoder(ensure_ascii=False, default=_plain)
_EVENT_ENCODER = json.JSONEncoder(ensure_ascii=False, check_circular=False)
