"""Bodies as clients, editors and spreadsheets really send them."""

import tracemalloc

import pytest

from sagegen.errors import (
    ContentTypeError,
    RequestError,
    TooLargeError,
    UnreadableBodyError,
)
from sagegen.protocol import decode, encode, limits
from sagegen.protocol.decode import line_key
from support.bodies import BODY, TEXT


@pytest.mark.parametrize(
    "content_type",
    [
        "application/json", "Application/JSON; charset=UTF-8", 'application/json;charset="utf-8"', None, "",
        "application/octet-stream", "application/x-www-form-urlencoded", "application/vnd.api+json",
    ],
)  # fmt: skip
def test_json_under_any_usual_content_type(content_type):
    assert decode(TEXT.encode(), content_type) == BODY


def test_plain_text_is_one_prompt_without_its_last_line_end():
    assert decode(b"\xef\xbb\xbfOne\r\n{two} \r\n", "text/plain") == {"inputs": "One\n{two} "}


@pytest.mark.parametrize(
    ("body", "content_type", "error", "words"),
    [
        (b"", None, UnreadableBodyError, "empty"),
        (b"Hello there", None, UnreadableBodyError, "text/plain"),
        (b'{"inputs": "a",\n "x" 1}', None, UnreadableBodyError, "line 2, column 6"),
        (b'{"inputs": "a"} more', None, UnreadableBodyError, "extra data"),
        (b'{"inputs": "a", "inputs": "b"}', None, UnreadableBodyError, "'inputs' more than once"),
        (b'{"temperature": NaN}', None, UnreadableBodyError, "NaN"),
        (b'{"seed": ' + b"9" * 5000 + b"}", None, UnreadableBodyError, "too many digits"),
        (b"\x93NUMPY\x01\x00", None, UnreadableBodyError, "NumPy"),
        (b"PK\x03\x04", "text/csv", UnreadableBodyError, "workbook"),
        (b"\n\n", "application/jsonlines", UnreadableBodyError, "no records"),
        (b"inputs\n", "text/csv", UnreadableBodyError, "no records"),
        (b"id,text\n1,Hello\n", "text/csv", UnreadableBodyError, "none is headed 'inputs' or 'ask'"),
        (b"id;text\n1;Hello\n", "text/csv", UnreadableBodyError, "separated by ';'"),
        (b"inputs,Inputs\na,b\n", "text/csv", UnreadableBodyError, "two 'inputs' columns"),
        (b"cat\ndog\nask\nbird\n", "text/csv", UnreadableBodyError, "Line 3 may be a header"),
        (b'id,inputs\n1,"open\n2,b\n', "text/csv", UnreadableBodyError, "opens in line 2"),
        (b"a", "text/csv; header=no", ContentTypeError, "present or absent; got 'no'"),
        (b"{}", "image/png", ContentTypeError, "'image/png'"),
        (b"{}", "application/json; charset=base64", ContentTypeError, "'base64'"),
        (None, "application/x-www-form-urlencoded", ContentTypeError, "application/json"),
    ],
)
def test_what_cannot_be_read_is_named(body, content_type, error, words):
    with pytest.raises(error, match=words):
        decode(body, content_type)


def test_batch_transform_may_send_any_line_alone_and_has_its_own_size_limit(monkeypatch):
    large = b"x" * (limits.MAX_BODY_BYTES + 1)
    with pytest.raises(TooLargeError, match="6,291,456"):
        decode(large, "text/plain")
    monkeypatch.setenv("SAGEMAKER_BATCH", "true")
    monkeypatch.setenv("SAGEMAKER_MAX_PAYLOAD_IN_MB", "7")
    assert len(decode(large, "text/plain")[0]["inputs"]) == len(large)
    assert encode(decode(b"inputs\n", "text/csv")) == "\n"
    assert "several columns" in decode(b"Hello, world\n", "text/csv")[0]["error"]


@pytest.mark.parametrize(
    ("unit", "content_type", "words"),
    [
        (b"[", None, "64 levels"),
        (b"[],", None, "100,000 objects"),
        (b'{"inputs": "thirty characters"}\n', "application/jsonlines", "4,096 records"),
        (b"A prompt of thirty characters\n", "text/csv; header=absent", "4,096 records"),
        (b"\n" * 9999 + b"a", "text/csv", "250,000"),
    ],
    ids=range(5),
)
def test_a_full_sized_body_past_a_limit_is_refused_in_little_memory(unit, content_type, words):
    body = unit * (6_000_000 // len(unit))
    tracemalloc.start()
    try:
        with pytest.raises(RequestError, match=words):
            decode(body, content_type)
        assert tracemalloc.get_traced_memory()[1] < 5 * len(body)
    finally:
        tracemalloc.stop()


def test_in_a_batch_job_no_part_loses_a_prompt_as_its_header(monkeypatch):
    monkeypatch.setenv("SAGEMAKER_BATCH", "true")
    assert "header=absent" in decode(b"prompt\n", "text/csv")[0]["error"]
    with pytest.raises(UnreadableBodyError, match="in parts"):
        decode(b"One\nTwo\n", "text/csv; header=present")
    parts = ['"My question"\r\n', "prompt\n", "```\n"]
    assert [decode(part, "text/csv; header=absent; skip=my_question") for part in parts] == [
        [], [{"inputs": "prompt"}], [{"inputs": "```"}],
    ]  # fmt: skip


def test_in_a_batch_job_a_line_that_passes_for_a_header_is_never_dropped(monkeypatch):
    monkeypatch.setenv("SAGEMAKER_BATCH", "true")
    assert "header=absent" in decode("If unsure; ask\n", "text/csv")[0]["error"]
    skipping = "text/csv; header=absent; skip=inputs"
    assert decode("inputs\nOne\nTwo\n", skipping) == decode("One\nTwo\n", skipping) == [
        {"inputs": "One"}, {"inputs": "Two"},
    ]  # fmt: skip
    header = "您对我们的产品和服务有什么意见"
    skipping = f"text/csv; header=absent; skip={line_key(header)}"
    assert [decode(line, skipping) for line in (header, f"{header}？没有")] == [
        [],
        [{"inputs": f"{header}？没有"}],
    ]


def test_in_a_batch_job_a_line_of_text_is_a_record_as_it_stands(monkeypatch):
    monkeypatch.setenv("SAGEMAKER_BATCH", "true")
    line = '"a", ask,\tb'
    assert [decode(body, "text/plain") for body in (line + "\r\n", "\n")] == [[{"inputs": line}], []]


@pytest.mark.parametrize(
    "options",
    ['charset="GBK"', "charset='gbk'", 'note="a;charset=utf-16"; charset = gbk', "a*0=b; a*=c; charset=gbk"],
)
def test_the_charset_is_found_among_a_content_types_options(options):
    assert decode("你好".encode("gbk"), f"text/plain; {options}") == {"inputs": "你好"}
