"""A request's body to plain data. What the data means is checked later, in `shapes`."""

import hashlib
from collections.abc import Iterator
from itertools import islice
from typing import Any
from urllib.parse import quote_plus

from sagegen.errors import ContentTypeError, TooLargeError, UnreadableBodyError, quote
from sagegen.parameters import normalize_key
from sagegen.protocol import media
from sagegen.protocol.delimited import read_table
from sagegen.protocol.json_text import SeveralValuesError, json_records, loads
from sagegen.protocol.limits import MAX_LINES, MAX_WORK, check_body_size, check_count, in_batch_transform
from sagegen.protocol.records import Records, unreadable
from sagegen.protocol.table_header import TableOptions
from sagegen.protocol.user_message import as_chat_if_plain
from sagegen.text.charsets import read_text

_SEPARATORS = {media.CSV: ",", media.TSV: "\t"}
_CHUNK_LENGTH = 1 << 16
_LONGEST_KEY = 64  # SageMaker allows a content type 256 characters


def decode(body: bytes | bytearray | str | None, content_type: str | None = None) -> Any:
    """Returns a body's JSON value, `{"inputs": text}` for plain text, or Records for lines and tables."""
    given = media.content_type(content_type)
    if body is None:  # a toolkit has taken it for a form, and kept it
        raise ContentTypeError(
            f"No body arrived with Content-Type {quote(content_type)}. Send JSON as {media.JSON}."
        )
    data = body
    if isinstance(data, str):
        data = data.encode(errors="replace")
    check_body_size(len(data))
    if not in_batch_transform():
        return _with_chats(_decode_whole_body(read_text(body, given.charset), given), given)
    try:
        decoded = decode_batch_part(read_text(body, given.charset), given)
    except UnreadableBodyError as error:
        # Batch Transform sends a file line by line, and one refusal would lose the whole file's output.
        if given.kind == media.JSON or b"\n" in data.strip():
            raise
        return Records([unreadable(error)])
    return _with_chats(decoded, given)


def _with_chats(decoded: Any, given: media.ContentType) -> Any:
    """Returns the body with its plain prompts as chats, if its content type says `chat=true`."""
    if not given.chat:
        return decoded
    if isinstance(decoded, list):  # a JSON list, or Records
        return type(decoded)(map(as_chat_if_plain, decoded))
    return as_chat_if_plain(decoded)


def decode_batch_part(text: str, given: media.ContentType) -> Any:
    """Returns the records in a part of a file that Batch Transform has split. It may hold none."""
    if given.kind == media.TEXT:
        if not text.strip():
            return Records()
        return Records([{"inputs": text.rstrip("\n")}])
    if given.kind == media.JSON:
        return _decode_whole_body(text, given)
    if given.kind == media.JSON_LINES:
        return _read_records(text, given)

    first_line, _, other_lines = text.partition("\n")
    first_key = line_key(first_line)
    if first_key == given.skip:
        return _read_records(f"\n{other_lines}", given)
    # Nothing shows which part is a file's first, so no part loses a row that could be a prompt.
    if given.header == "absent" or (given.header is None and first_key not in ("ask", "prompt")):
        records = _read_records(text, given)
        if records or given.header or first_key in ("", "inputs"):
            return records
    raise UnreadableBodyError(
        "Batch Transform sends a file in parts, so a header cannot be told from a prompt. Head a single "
        "column 'inputs', add header=absent to Content-Type, or use `sagegen transform`."
    )


def line_key(line: str) -> str:
    """Returns the header of one column, in a form that Content-Type can carry."""
    text = line.strip(' ",\n')
    key = quote_plus(normalize_key(text), errors="replace").lower()
    if len(key) < _LONGEST_KEY:
        return key
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()


def _decode_whole_body(text: str, given: media.ContentType) -> Any:
    """Returns the data in a body that is no part of a file. JSON of several lines is read as records."""
    if given.kind == media.TEXT:
        return {"inputs": text.rstrip("\n")}
    if given.kind == media.JSON:
        _check_looks_like_json(text)
        try:
            return loads(text)
        except SeveralValuesError:
            given = media.ContentType(media.JSON_LINES)
    records = _read_records(text, given)
    if not records:
        raise UnreadableBodyError("The body holds no records. Send at least one line with a prompt.")
    return records


def _read_records(text: str, given: media.ContentType) -> Records:
    """Returns the records in JSON Lines, CSV or TSV. It stops reading when there are too many."""
    chunks = _in_chunks(text)
    if given.kind == media.JSON_LINES:
        found = json_records(chunks)
    else:
        table = read_table(chunks, _SEPARATORS[given.kind], TableOptions(given.header, given.quoting))
        found = (table.request(row, row.texts) for row in table)
    records = Records(islice(found, MAX_WORK + 1))
    check_count(len(records), "records")
    return records


def _in_chunks(text: str) -> Iterator[str]:
    """Cuts up a body of records. The empty rows that a spreadsheet may leave by the million do not count."""
    end = len(text)
    if text.count("\n") > MAX_LINES:
        end = text.find("\n", len(text.rstrip(",;\t \n"))) + 1 or end
    line_count = text.count("\n", 0, end)
    if line_count > MAX_LINES:
        raise TooLargeError(f"The body has {line_count:,} lines, over the limit of {MAX_LINES:,}. Split it.")
    return (text[start : min(start + _CHUNK_LENGTH, end)] for start in range(0, end, _CHUNK_LENGTH))


def _check_looks_like_json(text: str) -> None:
    """Refuses an empty body, and plain text that came as JSON, with the content type to send."""
    start = text.lstrip()[:40]
    if not start:
        raise UnreadableBodyError('The body is empty. Send JSON such as {"inputs": "Hello"}.')
    if start[0].isalpha() and start.rstrip() not in ("null", "true", "false"):
        raise UnreadableBodyError(
            f"The body is not JSON; it begins {quote(start)}. "
            f"For a bare prompt set Content-Type to {media.TEXT}, and for a table to {media.CSV}."
        )
