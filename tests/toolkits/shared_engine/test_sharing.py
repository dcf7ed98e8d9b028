"""When deploy has counted the workers for one shared engine, a model_fn must use it."""

import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

import sagegen
from sagegen.errors import LoadError
from sagegen.hooks import Hooks
from sagegen.service.loading import EXPECT_SHARED_ENGINE


@pytest.fixture(autouse=True)
def expected(monkeypatch):
    monkeypatch.setenv(EXPECT_SHARED_ENGINE, "1")


def in_a_worker(model_fn, folder="."):
    return Hooks(model_fn=model_fn).model_fn(str(folder), SimpleNamespace(system_properties={}))


def test_a_model_of_its_own_is_refused_and_never_held_twice():
    copies, seen = weakref.WeakSet(), []

    def model_fn(folder):
        copies.add(copy := threading.Event())
        copy.wait(0.1)
        seen.append(len(copies))
        return copy

    with ThreadPoolExecutor(4) as pool:
        errors = [future.exception() for future in [pool.submit(in_a_worker, model_fn) for _ in range(4)]]
    assert all(isinstance(error, LoadError) and "shared_engine=false" in str(error) for error in errors)
    assert seen == [1] * 4


def test_a_single_worker_may_hold_a_model_of_its_own(monkeypatch):
    monkeypatch.setenv("SAGEMAKER_MODEL_SERVER_WORKERS", "1")
    assert in_a_worker(lambda folder: "mine") == "mine"


def test_an_engine_in_each_worker_is_refused_too(model):
    with pytest.raises(LoadError, match="did not use sagegen's shared engine"):
        in_a_worker(lambda folder: sagegen.load(folder, shared_engine=False), model)


def test_workers_that_use_the_engine_do_not_wait_for_each_other_whatever_they_return(model, engines):
    both = threading.Barrier(2, timeout=120)

    def model_fn(folder):
        return sagegen.load(folder), both.wait()

    with ThreadPoolExecutor(2) as pool:
        (first, _), (second, _) = pool.map(in_a_worker, [model_fn] * 2, [model] * 2)
    with first, second:
        assert len(engines()) == 1
