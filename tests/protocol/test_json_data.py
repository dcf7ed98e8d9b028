"""A result that is passed as data is what its JSON text would give."""

import json

import numpy
import pytest

from sagegen.errors import RequestError
from sagegen.protocol import Records, dumps
from sagegen.protocol.json_data import body_text, copy_as_json

RESULTS = {
    "plain": {"text": "好\r\n", "details": {"seed": 1, "score": 0.5, "stop": None, "special": True}},
    "tuples and keys": {"texts": ("a", "b"), "scores": {5: 1, 0.5: 2, None: 3, False: 4}},
    "arrays": {"ids": numpy.arange(4).reshape(2, 2), "score": numpy.float64(0.5)},
    "records": Records([{"answer": "Hi"}]),
}


@pytest.mark.parametrize("name", RESULTS)
def test_the_copy_equals_the_decoded_text(name):
    assert repr(copy_as_json(RESULTS[name])) == repr(json.loads(dumps(RESULTS[name])))


def test_what_json_cannot_hold_is_refused():
    circle = []
    circle.append(circle)
    for body in ({"inputs": {1}}, {(1, 2): 3}, b"bytes", circle):
        with pytest.raises(RequestError, match="must be JSON data"):
            body_text(body)
    with pytest.raises(TypeError, match="a set cannot be written"):
        copy_as_json({"texts": {"a"}})
