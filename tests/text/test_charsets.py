"""Text in the encodings that editors and spreadsheets save."""

import codecs
import io
import json

import pytest

from sagegen.errors import (
    UnreadableBodyError,
)
from sagegen.protocol import decode, read_records, read_text
from support.bodies import BODY, TEXT


@pytest.mark.parametrize(
    "body",
    [
        TEXT, "\ufeff" + TEXT, bytearray(TEXT.encode()), TEXT.encode("utf-8-sig"), TEXT.encode("cp1252"),
        TEXT.encode("utf-16"), TEXT.encode("utf-16-le"), TEXT.encode("utf-16-be"), TEXT.encode("utf-32"),
        codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"), json.dumps(BODY, indent=2).replace("\n", "\r\n"),
    ],
)  # fmt: skip
def test_json_in_any_usual_encoding(body):
    assert decode(body, "application/json") == BODY


@pytest.mark.parametrize(("text", "charset"), [("写一个文章", "gbk"), ("Привет мир", "cp1251")])
def test_another_charset_is_read_when_named_and_never_guessed(text, charset):
    assert decode(text.encode(charset), f"text/plain; charset={charset}") == {"inputs": text}
    with pytest.raises(UnreadableBodyError, match="line 2 the text is neither UTF-8 nor Windows-1252"):
        decode(f"fine\n{text}".encode(charset), "text/plain")


@pytest.mark.parametrize("gap", [1, 100_000])
@pytest.mark.parametrize("charsets", [("utf-8", "cp1252"), ("cp1252", "utf-8")])
def test_a_mixture_of_charsets_is_refused_wherever_it_changes(charsets, gap):
    with pytest.raises(UnreadableBodyError, match="neither UTF-8 nor"):
        decode((b"\n" * gap).join("café".encode(charset) for charset in charsets), "text/plain")


POLISH = "Napisz krótką historię o żółwiu, który mieszkał w Łodzi. Był już późny wieczór nad łąką."


@pytest.mark.parametrize(("text", "charset"), [(POLISH, "cp1250"), ("请写一篇关于春天的文章。", "gbk")])
@pytest.mark.parametrize("before", [0, 20_000])
def test_polish_and_chinese_are_refused_until_their_encoding_is_named(text, charset, before):
    data = ("plain\n" * before + text).encode(charset)
    with pytest.raises(UnreadableBodyError, match=f"line {before + 1} .*charset.*--encoding"):
        list(read_records(io.BytesIO(data), "a.txt"))
    assert list(read_records(io.BytesIO(data), "a.txt", charset))[-1] == {"inputs": text}


@pytest.mark.parametrize(
    "text",
    [
        "café", "It’s", "£5 ±2 °C", "Hyvää päivää, älä määrää", "ação, não, coração", "¿Qué tal, señor?",
        "«\xa0Où êtes-vous\xa0?\xa0»", "10 m³/h", pytest.param("a\n" * 50_000 + "été\n" * 40_000, id="long"),
    ],
)  # fmt: skip
def test_western_text_is_read_as_windows_1252_with_one_warning(text, caplog):
    assert read_text(text.encode("cp1252"), "cp1252") == text
    assert not caplog.messages
    assert read_text(text.encode("cp1252")) == text
    (warning,) = caplog.messages
    assert "Windows-1252" in warning and "--encoding" in warning


def test_polish_that_passes_for_western_is_not_misread_silently(caplog):
    read_text("Dziękuję bardzo".encode("cp1250"))
    assert "read as Windows-1252" in caplog.text


@pytest.mark.parametrize(
    ("saved", "label"),
    [("utf-16-be", "utf-16-be"), ("utf-16", "gbk"), ("utf-8-sig", "cp1252"), ("utf-8", "ascii")],
)
def test_a_mark_beats_the_label_and_the_label_beats_zero_bytes(saved, label):
    assert read_text("一个".encode(saved), label) == "一个"
