"""The engine on its own thread."""

import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest
import torch

from sagegen.errors import GenerationError, NotReadyError, OverloadedError, RequestError
from sagegen.models.tuned_runner import TunedRunner
from sagegen.parameters import Parameters
from sagegen.protocol.bodies.tgi import AskBody
from sagegen.service.call import Call
from sagegen.service.local import LocalService
from sagegen.sources import locate
from sagegen.types import Completion, Failure, Piece


def task(prompt="Hello", tokens=6, stream=False, **parameters):
    return AskBody(ask=prompt, stream=stream, parameters=Parameters(max_new_tokens=tokens, **parameters))


@pytest.fixture
def generator(tiny_llama):
    generator = LocalService(locate(tiny_llama, {"max_batch_size": 2, "max_queue": 2}))
    yield generator
    generator.close()


@pytest.fixture
def gate(monkeypatch):
    """Steps wait while it is cleared."""
    gate, forward = threading.Event(), TunedRunner.forward
    gate.set()
    monkeypatch.setattr(TunedRunner, "forward", lambda *call: gate.wait(30) and forward(*call))
    return gate


def test_concurrent_callers_and_a_job_larger_than_the_batch_get_their_own_answers(generator):
    tasks = [task(f"Number {number}") for number in range(9)]
    with ThreadPoolExecutor(4) as pool:
        apart = [end.text for (end,) in pool.map(lambda one: list(generator.submit([one])), tasks)]
    together = sorted(generator.submit(tasks), key=lambda end: end.task)
    assert [end.text for end in together] == apart
    assert len(set(apart)) == 9


def test_a_stream_s_pieces_are_all_but_its_last_token(generator):
    *pieces, end = generator.submit([task(stream=True)])
    assert all(isinstance(piece, Piece) for piece in pieces)
    assert tuple(piece.token for piece in pieces) == end.tokens[:-1]


def test_a_bad_task_refuses_its_job_or_with_keep_going_only_itself(generator):
    tasks = [task(), task(" a" * 5000)]
    for _ in range(5):  # a refusal gives its place back
        with pytest.raises(RequestError, match="limit is 2,047"):
            generator.submit(tasks)
    assert {type(event): event.task for event in generator.submit(tasks, keep_going=True)} == {
        Completion: 0,
        Failure: 1,
    }


def test_a_full_queue_refuses_and_a_cancelled_job_frees_its_place_and_blocks(generator, gate):
    gate.clear()
    jobs = [generator.submit([task(tokens=2000, min_new_tokens=2000)]) for _ in range(4)]
    with pytest.raises(OverloadedError, match="max_queue is 2"):
        generator.submit([task()])
    for job in jobs:
        job.close()
    gate.set()
    assert [list(job) for job in jobs] == [[]] * 4
    assert [type(event) for event in generator.submit([task()])] == [Completion]
    assert generator.stats().cache_blocks_used == 0
    assert generator.stats().generated_tokens < 20


def test_a_time_out_in_the_queue_is_an_overload(generator):
    (failure,) = generator.submit([task()], Call(hosted=True, arrived=-1e9))
    assert isinstance(failure.error, OverloadedError)


def test_a_fault_outside_a_step_fails_every_request_and_shows_as_a_problem(generator, monkeypatch):
    monkeypatch.setattr("sagegen.engine.choices.sample", lambda *_: 1 / 0)
    events = list(generator.submit([task()] * 1500))
    assert [type(event.error) for event in events] == [GenerationError] * 1500
    assert "ZeroDivisionError" in generator.problem()


@pytest.mark.parametrize(
    "stage", ["choices.sample", "beam_search.process_logits", "beam_search.BeamStep.advance"]
)
def test_running_out_of_memory_while_choosing_tokens_leaves_the_engine_running(generator, monkeypatch, stage):
    asked = task(num_beams=2 if "beam" in stage else 1)
    with monkeypatch.context() as patch:
        patch.setattr(f"sagegen.engine.{stage}", Mock(side_effect=torch.OutOfMemoryError("no room")))
        (failure,) = generator.submit([asked])
    assert "no room" in str(failure.error)
    assert [type(event) for event in generator.submit([asked])] == [Completion]


def test_a_gpu_that_stays_broken_shows_as_a_problem(generator, monkeypatch):
    broken = Mock(side_effect=RuntimeError("CUDA error: an illegal memory access"))
    monkeypatch.setattr(TunedRunner, "forward", broken)
    monkeypatch.setattr(
        "sagegen.engine.core.torch", Mock(**{"cuda.device_count": lambda: 1, "cuda.synchronize": broken})
    )
    (failure,) = generator.submit([task()])
    assert "illegal memory access" in generator.problem() == str(failure.error)


def test_closing_ends_its_threads_and_leaves_the_caller_s_torch_as_it_was(tiny_llama):
    threads, before = torch.get_num_threads(), set(threading.enumerate())
    generator = LocalService(locate(tiny_llama))
    own = [thread for thread in set(threading.enumerate()) - before if thread.name.startswith("sagegen")]
    generator.close()
    for thread in own:
        thread.join(30)
    assert own and not any(thread.is_alive() for thread in own)
    assert torch.get_num_threads() == threads
    with pytest.raises(NotReadyError, match="closed"):
        generator.submit([task()])
