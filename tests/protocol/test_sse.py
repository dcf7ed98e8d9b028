"""The one writer and reader of server-sent events."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sagegen.errors import GenerationError
from sagegen.protocol.sse import read_event_data, write_event

STREAM = (
    "\ufeff: a comment\n\nretry: 5\nid: 1\nevent: token\ndata: 好\ndata\n: between\ndata:  two\n\n"
    "event: no data\n\ndata:a:b\u2028c\n\n\n\ndata: [DONE]\n\n"
)


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_parts_may_end_anywhere_with_any_line_end(line_end):
    stream = STREAM.replace("\n", line_end).encode()
    splits = [[stream[:cut], stream[cut:]] for cut in range(len(stream))]
    for parts in [*splits, [bytes([byte]) for byte in stream]]:
        assert list(read_event_data(parts, "demo")) == ["好\n\n two", "a:b\u2028c"]


def test_an_event_comes_before_the_next_part_is_read():
    parts = iter([b"data: 1\r\n\r\n", b"data: 2"])
    events = read_event_data(parts, "demo")
    assert next(events) == "1"
    assert list(parts) == [b"data: 2"]


def test_a_failure_is_not_taken_for_the_end():
    assert list(read_event_data([b'data: {"cut'], "demo")) == ['{"cut']
    with pytest.raises(GenerationError, match=r"demo answered a streaming request with .*Out of memory"):
        list(read_event_data([b'data: 1\n\n{"error": "Out of memory"}'], "demo"))


def test_a_lenient_reader_skips_unknown_fields():
    assert list(read_event_data([b"data: 1\nshard: 7\ndata: 2\n\n"], "demo", strict=False)) == ["1\n2"]


@given(st.text("a :\n\r\x0c\u2028好"))
def test_any_text_is_read_back_as_one_event(text):
    lines = (text.rstrip("\n") + "\n").replace("\r\n", "\n").replace("\r", "\n")
    assert list(read_event_data([write_event(text).encode()], "demo")) == [lines.removesuffix("\n")]


def test_text_that_is_an_event_already_is_only_ended():
    assert write_event("event: token\ndata: 1\n") == "event: token\ndata: 1\n\n"
