"""A body or a file to plain data. What the data means is checked later, in `shapes`."""

from collections.abc import Iterator
from itertools import islice
from pathlib import PurePath
from typing import Any, BinaryIO

from sagegen.errors import ContentTypeError, TooLargeError, UnreadableBodyError, quote
from sagegen.protocol import media
from sagegen.protocol.json_text import SeveralValuesError, json_records, loads
from sagegen.protocol.limits import MAX_LINES, MAX_WORK, check_body_size, check_count, in_batch_transform
from sagegen.protocol.records import Records, peek, split_lines, unreadable
from sagegen.protocol.tables import table_records
from sagegen.text.charsets import read_chunks, read_text

_SUFFIXES = {
    ".json": media.JSON_LINES,
    ".jsonl": media.JSON_LINES,
    ".ndjson": media.JSON_LINES,
    ".csv": media.CSV,
    ".tsv": media.TSV,
    ".tab": media.TSV,
}
_HEADER_WORDS = ("inputs", "ask")


def decode(body: bytes | bytearray | str | None, content_type: str | None = None) -> Any:
    """The JSON value of a body, `{"inputs": text}` for plain text, or Records for lines and tables."""
    kind, charset = media.content_type(content_type)
    if body is None:  # a toolkit has taken it for a form, and kept it
        raise ContentTypeError(
            f"No body arrived with Content-Type {quote(content_type)}. Send JSON as {media.JSON}."
        )
    data = body.encode(errors="replace") if isinstance(body, str) else body
    check_body_size(len(data))
    try:
        return _decode(read_text(body, charset), kind)
    except UnreadableBodyError as error:
        # Batch Transform sends a file line by line, and one refusal would lose the whole file's output.
        if kind == media.JSON or not in_batch_transform() or b"\n" in data.strip():
            raise
        return Records([unreadable(error)])


def _decode(text: str, kind: str) -> Any:
    if kind == media.TEXT:
        body = {"inputs": text.rstrip("\n")}
        # In a batch job it is a record, so that an empty or refused line does not stop the job.
        return Records([body] if text.strip() else []) if in_batch_transform() else body
    if kind == media.JSON:
        _check_looks_like_json(text)
        try:
            return loads(text)
        except SeveralValuesError:
            kind = media.JSON_LINES
    records = Records(islice(_records(_in_chunks(text), kind), MAX_WORK + 1))
    check_count(len(records), "records")
    # Batch Transform sends a file's header or an empty row as a part of its own.
    if not records and not in_batch_transform():
        raise UnreadableBodyError("The body holds no records. Send at least one line with a prompt.")
    return records


def read_records(file: BinaryIO, name: str = "", charset: str | None = None) -> Iterator[Any]:
    """A file's records as they are read, in bounded memory. Plain text gives one prompt a line.

    The format comes from the suffix of `name`, or else from the file's start.
    """
    start, chunks = peek(read_chunks(file, charset))
    return _records(chunks, _SUFFIXES.get(PurePath(name).suffix.lower()) or _guess(start))


def _records(chunks: Iterator[str], kind: str) -> Iterator[Any]:
    if kind == media.JSON_LINES:
        return json_records(chunks)
    if kind == media.TEXT:
        return ({"inputs": line} for line in split_lines(chunks) if line.strip())
    return table_records(chunks, "\t" if kind == media.TSV else ",")


def _guess(start: str) -> str:
    first = start.lstrip().partition("\n")[0].lower()
    if first.rstrip() in ("{", "[") or first.replace(" ", "").startswith(('{"', "[{", '["')):
        return media.JSON_LINES
    cells = first.translate(str.maketrans(";\t", ",,")).split(",")
    return media.CSV if any(cell.strip(' "') in _HEADER_WORDS for cell in cells) else media.TEXT


def _in_chunks(text: str, size: int = 1 << 16) -> Iterator[str]:
    """A body of records, without the empty rows that a spreadsheet may leave by the million."""
    end = text.find("\n", len(text.rstrip(",;\t \n"))) + 1 or len(text)
    if (lines := text.count("\n", 0, end)) > MAX_LINES:
        raise TooLargeError(f"The body has {lines:,} lines, over the limit of {MAX_LINES:,}. Split it.")
    return (text[start : min(start + size, end)] for start in range(0, end, size))


def _check_looks_like_json(text: str) -> None:
    start = text.lstrip()[:40]
    if not start:
        raise UnreadableBodyError('The body is empty. Send JSON such as {"inputs": "Hello"}.')
    if start[0].isalpha() and start.rstrip() not in ("null", "true", "false"):
        raise UnreadableBodyError(
            f"The body is not JSON; it begins {quote(start)}. "
            f"For a bare prompt set Content-Type to {media.TEXT}, and for a table to {media.CSV}."
        )
