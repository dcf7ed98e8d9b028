"""A short, seeded run of each target. `make fuzz` runs them at length."""

import pytest

from fuzz.search import search
from fuzz.targets import TARGETS, Target


@pytest.mark.parametrize("name", TARGETS)
def test_a_reader_reads_or_refuses(name):
    found = search(TARGETS[name], seed=0, inputs=TARGETS[name].short_run, patience=60)
    assert found.faults == {}
    assert found.steps and found.refused < found.tried


def spin(data, scratch):
    while True:
        pass


@pytest.mark.parametrize(("read", "fault"), [(lambda data, scratch: {}[data], "KeyError"), (spin, "Hang")])
def test_a_crash_and_a_hang_are_found(read, fault):
    (found,) = search(Target(read, [b"a"]), seed=0, inputs=1, patience=0.5).faults
    assert found.startswith(fault)
