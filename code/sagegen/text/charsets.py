"""Bytes to text: Unicode, or the encoding that the user names."""

import codecs
import io
import json
import re
from collections.abc import Iterator
from typing import BinaryIO

from sagegen.errors import ContentTypeError, UnreadableBodyError, quote

MARKED_ENCODINGS = ("utf-8-sig", "utf-16", "utf-32")  # those that begin with a byte-order mark

_CHUNK_BYTES = 1 << 16
_BINARY_SIGNATURES = {
    b"PK\x03\x04": "a workbook or zip file",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x1f\x8b": "a gzip file",
    b"\x93NUMPY": "a NumPy array",
    b"PAR1\x15": "a Parquet file",
}
# Codecs that Python has but that are no character sets.
_NOT_CHARSETS = ("idna", "punycode", "raw-unicode-escape", "undefined", "unicode-escape")
# No text holds a zero or a surrogate. Bytes that do not decode become a zero, so that their line is known.
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
_REPLACE_WITH_ZERO = "sagegen.replace_with_zero"


def _replace_with_zero(error: UnicodeError) -> tuple[str, int]:
    """Handles a codec's error: one zero stands for the bytes from the fault to the end of the chunk."""
    assert isinstance(error, UnicodeDecodeError)
    return "\0", len(error.object)


codecs.register_error(_REPLACE_WITH_ZERO, _replace_with_zero)


def codec_name(charset: str) -> str:
    """Returns Python's name for a charset. Raises ContentTypeError."""
    try:
        "".encode(charset)  # fails for codecs such as base64 too
        name = codecs.lookup(charset).name
        if name not in _NOT_CHARSETS:
            return name
    except (LookupError, ValueError):
        pass
    raise ContentTypeError(f"The charset {quote(charset)} is not known. Name one such as utf-8 or gbk.")


def encoding_of(start: bytes, charset: str | None) -> str:
    """Returns the codec for text whose first bytes are `start`. `charset` is the user's label, if any."""
    unicode_form = json.detect_encoding(start)
    named = codec_name(charset or "utf-8")
    # A byte-order mark outranks the label, and many clients label whatever they send as UTF-8.
    if unicode_form in MARKED_ENCODINGS or named in ("utf-8", "ascii"):
        return unicode_form
    if unicode_form.startswith(f"{named}-"):  # utf-16 names no byte order
        return unicode_form
    return named


def read_text(data: bytes | bytearray | str, charset: str | None = None) -> str:
    """Returns the whole text of a body or a small file, with plain line ends. Raises UnreadableBodyError."""
    if isinstance(data, str):  # a toolkit has decoded it
        return plain_line_ends(data.removeprefix("\ufeff"))
    return plain_line_ends("".join(read_chunks(io.BytesIO(data), charset)))


def plain_line_ends(text: str) -> str:
    """Returns the text with each CRLF and CR turned into LF."""
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_chunks(file: BinaryIO, charset: str | None = None) -> Iterator[str]:
    """Yields a file's text in bounded pieces that never split a CRLF. Raises UnreadableBodyError."""
    data = file.read(_CHUNK_BYTES)
    _refuse_binary_file(data)
    encoding = encoding_of(data, charset)
    byte_decoder = codecs.getincrementaldecoder(encoding)(errors=_REPLACE_WITH_ZERO)
    decoder = io.IncrementalNewlineDecoder(byte_decoder, translate=False)
    line = 1
    while True:
        try:
            text = decoder.decode(data, final=not data)
        except UnicodeError:  # as for UTF-16 whose byte order nothing shows
            raise _encoding_error(line, encoding) from None
        fault = _NOT_TEXT.search(text)
        if fault:
            raise _encoding_error(line + plain_line_ends(text[: fault.start()]).count("\n"), encoding)
        yield text
        if not data:
            return
        line += plain_line_ends(text).count("\n")
        data = file.read(_CHUNK_BYTES)


def _refuse_binary_file(start: bytes) -> None:
    """Raises UnreadableBodyError if these first bytes are those of a known binary format."""
    for signature, kind in _BINARY_SIGNATURES.items():
        if start.startswith(signature):
            raise UnreadableBodyError(
                f"This is {kind}, not text. Send JSON, JSON Lines, CSV, TSV or plain text."
            )


def _encoding_error(line: int, encoding: str) -> UnreadableBodyError:
    """Returns the error for a line that is not text in `encoding`."""
    return UnreadableBodyError(
        f"Line {line} is not {encoding.removesuffix('-sig')} text. Save it as UTF-8, or name its encoding, "
        "such as cp1252 for Western European Windows: with charset in Content-Type, or with --encoding."
    )
