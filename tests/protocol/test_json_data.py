"""A body that is passed as data has the outcome that its JSON text would have."""

import numpy
import pytest

from sagegen.errors import RequestError
from sagegen.protocol import Records, decode, dumps
from sagegen.protocol.json_data import copy_body
from sagegen.protocol.limits import MAX_BODY_BYTES, MAX_CONTAINERS, MAX_DEPTH


def nested(depth):
    return [nested(depth - 1)] if depth else 0


def outcome(read, body):
    try:
        return repr(read(body))
    except RequestError as error:
        return type(error), str(error)


BODIES = {
    "plain": {"inputs": "好\r\n", "parameters": {"seed": 1, "top_p": 0.5, "stop": None, "details": True}},
    "tuples and keys": {"inputs": ("a", "b"), "logit_bias": {5: 1, 0.5: 2, None: 3, False: 4}},
    "arrays": {"prompt": numpy.arange(4).reshape(2, 2), "top_p": numpy.float64(0.5)},
    "records": Records([{"ask": "Hi"}]),
    "NaN": {"top_p": float("nan")},
    "infinity in an array": {"top_p": numpy.array([-numpy.inf])},
    "a key twice": {"logit_bias": {1: 1, "1": 2}},
    "deepest": nested(MAX_DEPTH),
    "too deep": nested(MAX_DEPTH + 1),
    "most lists": [[]] * (MAX_CONTAINERS - 1),
    "too many lists": [[]] * (MAX_CONTAINERS + 1),
    "too large": "好" * (MAX_BODY_BYTES // 3),
}


@pytest.mark.parametrize("name", BODIES)
def test_the_copy_equals_the_decoded_text(name):
    assert outcome(copy_body, BODIES[name]) == outcome(lambda body: decode(dumps(body)), BODIES[name])


def test_what_json_cannot_hold_is_refused():
    circle = []
    circle.append(circle)
    for body in ({"inputs": {1}}, {(1, 2): 3}, b"bytes", circle):
        with pytest.raises(RequestError, match="must be JSON data"):
            copy_body(body)
