"""What a response is written as."""

import pytest

from sagegen.errors import (
    NotAcceptableError,
)
from sagegen.protocol import Records, encode


@pytest.mark.parametrize(
    "accept", [None, "", "*/*", "application/*", "text/html, application/json;q=0.9", "APPLICATION/JSONLINES"]
)
def test_accept(accept):
    assert encode([{"a": "é"}], accept) == '[{"a": "é"}]\n'
    assert encode(Records([{"a": 1}, {"a": 2}]), accept) == '{"a": 1}\n{"a": 2}\n'


@pytest.mark.parametrize("accept", ["text/html", "application/x-npy", "application/json;q=0"])
def test_not_acceptable(accept):
    with pytest.raises(NotAcceptableError, match="Accept application/json"):
        encode({}, accept)
