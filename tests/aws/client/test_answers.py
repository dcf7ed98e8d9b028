"""The events and errors that `Endpoint` and `sagegen bench` read from a stream."""

import pytest

from sagegen.errors import GenerationError, OverloadedError
from sagegen_deploy.aws.client.answers import read_events

STREAM = ': ping\n\nevent: token\r\ndata: {"text": "ü"}\r\n\r\ndata:{"text": "b"}\n\ndata: [DONE]'.encode()


def test_a_part_may_end_anywhere():
    for cut in range(len(STREAM)):
        assert list(read_events([STREAM[:cut], STREAM[cut:]], "demo")) == [{"text": "ü"}, {"text": "b"}]


@pytest.mark.parametrize(
    ("line", "error", "words"),
    [
        (b"<html>", GenerationError, "demo answered a streaming request with"),
        (b"data: [1]", GenerationError, "not a JSON object"),
        (b"data: {", GenerationError, "not a JSON object"),
        (b'data: {"error": "Full.", "error_type": "overloaded"}', OverloadedError, "Full"),
    ],
)
def test_what_is_no_event_is_raised(line, error, words):
    with pytest.raises(error, match=words):
        list(read_events([line], "demo"))
