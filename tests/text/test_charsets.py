"""Text in the encodings that editors and spreadsheets save."""

import codecs
import json

import pytest

from sagegen.errors import (
    UnreadableBodyError,
)
from sagegen.protocol import decode, read_text
from support.bodies import BODY, TEXT


@pytest.mark.parametrize(
    "body",
    [
        TEXT, "\ufeff" + TEXT, bytearray(TEXT.encode()), TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"), TEXT.encode("utf-16-le"), TEXT.encode("utf-16-be"), TEXT.encode("utf-32"),
        codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"), json.dumps(BODY, indent=2).replace("\n", "\r\n"),
    ],
)  # fmt: skip
def test_json_in_any_usual_encoding(body):
    assert decode(body, "application/json") == BODY


@pytest.mark.parametrize(
    ("text", "charset"),
    [
        ("Işık", "cp1254"), ("café", "cp1252"), ("Dziękuję", "cp1250"), ("Привет мир", "cp1251"),
        ("写一个文章", "gbk"),
    ],
)  # fmt: skip
@pytest.mark.parametrize(("before", "line_end"), [(0, "\n"), (2, "\r"), (20_000, "\r\n")])
def test_another_encoding_is_read_when_named_and_never_guessed(text, charset, before, line_end):
    data = (f"plain{line_end}" * before + text).encode(charset)
    with pytest.raises(UnreadableBodyError, match=f"Line {before + 1} is not utf-8.*charset.*--encoding"):
        decode(data, "text/plain")
    assert decode(data, f"text/plain; charset={charset}") == {"inputs": "plain\n" * before + text}


@pytest.mark.parametrize(
    ("data", "charset"),
    [
        ("café\n".encode() + "café".encode("cp1252"), None),
        ("a\n好".encode()[:-1], None),
        ("上\nb".encode("utf-16")[:-1], None),
        ("好\nab".encode("utf-16-le"), None),
        (b"a\n\x81", "cp1252"),
        (b"a\n+2AA-", "utf-7"),
    ],
    ids=["a mixture", "cut UTF-8", "cut UTF-16", "UTF-16 that passes for UTF-8", "a gap", "a surrogate"],
)
def test_damaged_text_is_refused_with_its_line(data, charset):
    with pytest.raises(UnreadableBodyError, match="Line 2 is not"):
        read_text(data, charset)


@pytest.mark.parametrize(
    ("saved", "label"),
    [("utf-16-be", "utf-16-be"), ("utf-16", "gbk"), ("utf-8-sig", "cp1252"), ("utf-8", "ascii")],
)
def test_a_mark_beats_the_label_and_the_label_beats_zero_bytes(saved, label):
    assert read_text("一个".encode(saved), label) == "一个"
