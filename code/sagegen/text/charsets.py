"""Bytes as editors and spreadsheets save them, to text with plain line ends."""

import codecs
import io
import json
import logging
import math
import re
from collections.abc import Iterator
from typing import BinaryIO

from sagegen.errors import ContentTypeError, UnreadableBodyError, quote

logger = logging.getLogger(__name__)

_CHUNK = 1 << 16
_BINARY = {
    b"PK\x03\x04": "a workbook or zip file",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x1f\x8b": "a gzip file",
    b"\x93NUMPY": "a NumPy array",
    b"PAR1\x15": "a Parquet file",
}
# Codecs that Python has but that are no character sets.
_NOT_CHARSETS = ("idna", "punycode", "raw-unicode-escape", "undefined", "unicode-escape")
# Bytes that are not UTF-8 decode to these surrogates.
_STRAY = re.compile("[\udc80-\udcff]")
# What charset-normalizer lets pass in a short text, or in a few lines of a long one.
_NOT_WESTERN = re.compile(
    "[\udc80-\udcff]{4}"  # a run of stray bytes, as in Chinese or Russian
    "|[^\x00-\x7f\udc80-\udcff]"  # UTF-8 beside them
    "|[\udc81\udc8d\udc8f\udc90\udc9d]"  # bytes that Windows-1252 lacks
    "|[a-z\udc80-\udcff]{2}[\udcb3\udcb9][a-z]"  # a superscript inside a word, as Polish reads
)
_WORD = re.compile(rb"[A-Za-z\x80-\xff]{4,}")
_REMEDY = "Save it as UTF-8, or name its encoding: with charset in Content-Type, or with --encoding."


def codec_name(charset: str) -> str:
    """Python's name for a charset. Raises ContentTypeError."""
    try:
        "".encode(charset)  # fails for codecs such as base64 too
        if (name := codecs.lookup(charset).name) not in _NOT_CHARSETS:
            return name
    except (LookupError, ValueError):
        pass
    raise ContentTypeError(f"The charset {quote(charset)} is not known. Name one such as utf-8 or gbk.")


def read_text(data: bytes | bytearray | str, charset: str | None = None) -> str:
    """The whole text of a body or a small file. Raises UnreadableBodyError."""
    if isinstance(data, str):  # a toolkit has decoded it
        return data.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    return "".join(read_chunks(io.BytesIO(data), charset))


def read_chunks(file: BinaryIO, charset: str | None = None) -> Iterator[str]:
    """The text in pieces of bounded size: UTF-8, -16, -32, Windows-1252, or the given charset."""
    data = file.read(_CHUNK)
    if kind := next((kind for magic, kind in _BINARY.items() if data.startswith(magic)), None):
        raise UnreadableBodyError(f"This is {kind}, not text. Send JSON, JSON Lines, CSV, TSV or plain text.")
    # A byte-order mark outranks the label, and many clients label whatever they send as UTF-8.
    found, charset = json.detect_encoding(data), codec_name(charset or "utf-8")
    marked = found in ("utf-8-sig", "utf-16", "utf-32")
    if marked or charset in ("utf-8", "ascii") or found.startswith(f"{charset}-"):
        charset = found
    errors = "surrogateescape" if charset.startswith("utf-8") else "strict"
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(charset)(errors), translate=True)
    line, windows, utf8 = 1, False, False
    while True:
        try:
            text = decoder.decode(data, final=not data)
        except UnicodeError:
            raise UnreadableBodyError(f"The text is not valid {charset}. {_REMEDY}") from None
        first_stray = not windows and bool(_STRAY.search(text))
        if windows := windows or first_stray:
            text = _as_windows(text, line, utf8)
        if first_stray:
            logger.warning("The text is not UTF-8, and was read as Windows-1252. Is that wrong? %s", _REMEDY)
        yield text
        utf8 = utf8 or not (windows or text.isascii())
        if not data:
            return
        line += text.count("\n")
        data = file.read(_CHUNK)


def _as_windows(text: str, first_line: int, after_utf8: bool) -> str:
    """Reads text that is not UTF-8 as Windows-1252, unless it looks like a mixture or another charset."""
    data = text.encode("utf-8", "surrogateescape")
    wrong = (_STRAY if after_utf8 else _NOT_WESTERN).search(text)
    # No fixed limit would do: right Finnish scores as badly as garbled Polish. Two readings are compared.
    words = b" ".join(word for word in _WORD.findall(data) if not word.isascii())
    if not wrong and _chaos(words, "cp1252") > _chaos(words, "cp1250") + 0.5:
        wrong = _STRAY.search(text)
    if wrong:
        line = first_line + text.count("\n", 0, wrong.start())
        raise UnreadableBodyError(f"By line {line} the text is neither UTF-8 nor Windows-1252. {_REMEDY}")
    return data.decode("cp1252")


def _chaos(data: bytes, charset: str) -> float:
    """How unlike any language the bytes look in `charset`."""
    from charset_normalizer import from_bytes  # slow to import, and UTF-8 never gets here

    reading = from_bytes(data, cp_isolation=[charset], threshold=math.inf).best()
    return math.inf if reading is None else reading.chaos
