"""JSON and JSON Lines, in and out."""

import json

import pytest

from sagegen.errors import (
    UnreadableBodyError,
)
from sagegen.protocol import Records, decode, dumps
from sagegen.protocol.json_text import dumps_small, json_records
from sagegen.protocol.records import line_for
from support.bodies import LINES, RECORDS


@pytest.mark.parametrize(
    "content_type", ["application/json", "application/jsonlines", "application/x-ndjson"]
)
@pytest.mark.parametrize(
    "text",
    [
        LINES,
        LINES.rstrip(),
        LINES.replace("\n", "\r\n\r\n"),
        LINES.replace("\n", "\r"),
        "\ufeff" + LINES.replace("\n", "\n\ufeff"),
        "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    ],
)
def test_json_lines(text, content_type):
    records = decode(text.encode(), content_type)
    assert isinstance(records, Records)
    assert records == RECORDS


def test_a_broken_line_takes_only_its_own_place():
    first, broken, last = decode(
        b'{"inputs": "a"}\n\n{"inputs": \n{"inputs": "c"}\n', "application/jsonlines"
    )
    assert (first, last) == ({"inputs": "a"}, {"inputs": "c"})
    assert broken["error_type"] == "unreadable_body"
    assert "line 3" in broken["error"]


def test_the_depth_limit_counts_only_brackets_outside_strings():
    assert decode("[" * 64 + "]" * 64)
    assert decode(json.dumps({"inputs": '"[{' * 100})) == {"inputs": '"[{' * 100}
    with pytest.raises(UnreadableBodyError, match="64 levels"):
        decode("[" * 65 + "]" * 65)


@pytest.mark.parametrize(
    ("text", "words"), [('[\n"a",\n', "cut short"), ('[\n"a",\n{oops},\n"b"]', "line 3")]
)
def test_a_broken_list_gives_what_came_before_and_then_the_fault(text, words):
    records = json_records(iter([text]))
    assert next(records) == "a"
    with pytest.raises(UnreadableBodyError, match=words):
        next(records)


def test_written_json_is_one_line_for_every_line_splitter():
    text = "a\nb\x85c\u2028d\u2029e\x0cf\ud800"
    assert len(dumps(text).encode().decode().splitlines()) == 1
    assert json.loads(dumps(text)) == text
    event = {"text": text, "more": [1.5, None, True, "é"]}
    assert dumps_small(event) == dumps(event)


@pytest.mark.parametrize(
    "text",
    [r'{"\ud800": 1, "\ud800": 2}', r'{"id": "\ud800", "inputs": "\udfff"}', '{"a": 1} \ud800', "\ud800"],
    ids=range(4),
)
def test_a_lone_surrogate_is_read_or_named_in_a_way_that_can_be_sent(text):
    (record,) = decode(text, "application/jsonlines")
    line = line_for(record, record)
    assert json.loads(dumps(line).encode()) == record
    assert record.get("error", "").isascii()
