"""A request gives through the socket what it gives in the engine's own process."""

import os
import socket
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy
import pytest

import sagegen
from sagegen.errors import GenerationError, OverloadedError
from sagegen.protocol import Records
from sagegen.service.call import Call
from sagegen.sources import locate
from sagegen.toolkit import shared_engine
from support.server import wait_for
from support.toolkit import ENDLESS

SETTINGS = {
    "parameters": {"max_new_tokens": 6},
    "prompt_template": "Say: {prompt}",
    "max_batch_size": 8,
    "unknown_models": "refuse",
}
LONG_STREAM = {"inputs": "Go on.", "min_new_tokens": 4000, "max_new_tokens": 4000, "stream": True}


@pytest.fixture(scope="module")
def local(tiny_t5):
    with sagegen.load(tiny_t5, **SETTINGS) as service:
        yield service


@pytest.fixture(scope="module")
def remote(tiny_t5, local):
    with shared_engine.attach(locate(tiny_t5, SETTINGS), None) as service:
        yield service


def idle(service):
    stats = service.stats()
    return not stats.running and not stats.waiting


@pytest.mark.parametrize(
    "body",
    [
        {"inputs": "Hello", "parameters": {"details": True}},
        {"inputs": ("one", "two\nlonger lines \u2028 好🙂")},
        {"ask": "Why?", "seed": 3, "temperature": 0.9},
        {"inputs": "word " * 200_000, "truncate": 20},
        [{"inputs": "a", "id": 7}, {"inputs": 5}],
        Records([{"ask": "a"}, {"nothing": 1}]),
        Records(),
    ],
    ids=["details", "texts", "seeded", "large", "list", "records", "no records"],
)
def test_results_are_the_same(local, remote, body):
    expected, got = local.answer(body), remote.answer(body)
    assert got == expected
    assert type(got) is type(expected)


def test_a_stream_is_the_same_and_is_accounted_to_its_call(local, remote):
    body = {"inputs": "Hello", "stream": True}
    with (call := Call()).current():
        events = list(remote.answer(body))
        remote.answer({"inputs": "Hello"})
    assert events == list(local.answer(body))
    assert call.usage.generated_tokens == 2 * len(events)
    assert call.usage.finish_reasons == {"length": 2}
    assert call.usage.first_token_seconds > 0


@pytest.mark.parametrize(
    "body",
    [
        {"inputs": 3},
        {"inputs": "a", "max_new_token": 1, "stream": True},
        {"inputs": "\ud800"},
        {"ask": "a", "model": "b"},
        [],
        None,
    ],
)
def test_errors_keep_their_class_and_message(local, remote, body):
    with pytest.raises(sagegen.RequestError) as expected:
        local.answer(body)
    with pytest.raises(sagegen.RequestError) as got:
        remote.answer(body)
    assert (got.type, str(got.value)) == (expected.type, str(expected.value))


def test_a_script_may_pass_arrays_but_not_objects(remote):
    assert remote.generate("Hello", max_new_tokens=numpy.int64(2)) == remote.generate(
        "Hello", max_new_tokens=2
    )
    with pytest.raises(sagegen.RequestError, match="must be JSON data, but a PosixPath"):
        remote.answer({"inputs": Path("prompt.txt")})


def test_settings_and_facts_reach_both_sides(local, remote):
    assert remote.info == local.info
    assert remote.settings == local.settings
    assert remote.problem() is None


def test_the_time_out_counts_from_arrival(remote):
    call = Call(hosted=True)
    call.arrived -= 60
    with call.current(), pytest.raises(OverloadedError, match="timed out"):
        remote.answer({"inputs": "Hello"})


def test_workers_share_a_batch_and_leaving_cancels(tiny_t5, remote):
    with shared_engine.attach(locate(tiny_t5, SETTINGS), None) as other:
        streams = [service.answer(LONG_STREAM) for service in (remote, other, other)]
        assert all(next(stream)["index"] == 1 for stream in streams[:2])
        wait_for(lambda: remote.stats().running == 3)
        before = remote.stats().generated_tokens
        streams.clear()  # the third was never read
        wait_for(lambda: idle(remote))
    assert remote.stats().generated_tokens - before < LONG_STREAM["min_new_tokens"]
    assert remote.generate("The first worker is still served.")


def test_cancelling_a_call_ends_it_on_both_sides(remote):
    def ask():
        with call.current():
            return remote.answer(ENDLESS)

    call = Call()
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(ask)
        wait_for(lambda: remote.stats().running)
        call.cancel()
        with pytest.raises(GenerationError, match="cancelled"):
            answer.result()
    wait_for(lambda: idle(remote))


def test_many_threads_each_get_their_own_answer(local, remote):
    prompts = [f"Prompt number {number}" for number in range(48)]
    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(remote.generate, prompts)) == local.generate(prompts)


def test_the_socket_is_private_and_survives_a_line_that_is_not_json(temp, remote):
    [path] = Path(temp).glob("*/*.sock")
    folder = path.parent.stat()
    assert (stat.S_IMODE(folder.st_mode), folder.st_uid) == (0o700, os.getuid())
    with socket.socket(socket.AF_UNIX) as link:
        link.connect(str(path))
        link.sendall(b"not json\n")
        assert len(link.makefile("rb").readlines()) == 1  # the greeting, and then the end
    assert remote.generate("Hello")
