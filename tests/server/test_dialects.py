"""What a route does to the hooks' answer."""

import pytest

from sagegen.server.dialects import Generate, Reply

ONE = '{"generated_text": "], \\ud800 好", "truncated": true, "warnings": ["Cut."]}'.encode()


@pytest.mark.parametrize("body", [b"[%s]\n" % ONE, b" [\n %s\n ]" % ONE])
def test_generate_gives_the_one_sequence_of_a_list_as_it_is(body):
    assert Generate().whole(Reply(200, {}, body)).body == ONE + b"\n"


@pytest.mark.parametrize("body", [b"[%s, %s]" % (ONE, ONE), b"[1]\n[2]\n", ONE, b"[]", b"[sic]", b"[\xff]"])
def test_generate_leaves_any_other_body_alone(body):
    assert Generate().whole(Reply(200, {}, body)).body == body
