"""Ctrl-C as each step's call lands: the output says what is left, a rerun carries on, and delete ends it."""

import itertools
import signal
import threading

import pytest

from support.cloud import ROLE
from support.cloud.commands import echo, finish, run, start
from support.server import wait_for

TO_ZERO = ("--mode", "async", "--max-instances", 2)


def interrupt(cloud, arguments, step, sent=signal.SIGINT):
    """Runs a command and signals it at its `step`th step. Returns None if it ended before that.

    A step is a call that changes something, the first look at an endpoint after it, or a test request.
    `step` may also name an operation.
    """
    steps, started = [], threading.Event()

    def hook(call):
        looks = call.operation == "DescribeEndpoint" and steps and steps[-1].endswith("teEndpoint")
        if call.changes or looks or call.operation.startswith("Invoke"):
            steps.append(call.operation)
            if len(steps) == step or (call.operation == step and steps.count(step) == 1):
                started.wait()
                process.send_signal(sent)

    cloud.after = hook
    process = start(*arguments)
    started.set()
    result = finish(process)
    cloud.after = lambda call: None
    if result.status == 0:
        assert len(steps) < step
        return None
    return result.expect(130 if sent != signal.SIGKILL else -sent)


def remove_as_told(cloud, result):
    assert "billed" in result.err
    program, *arguments = result.err.splitlines()[-1].split()
    assert [program, *arguments[:2]] == ["sagegen", "delete", "demo"]
    run(*arguments)


def left(cloud):
    """The answer to a test request that nobody waited for cannot be told from a user's result."""
    return [each for each in cloud.everything() if "/async/demo/output/" not in each]


def deploying(tmp_path, version, *flags):
    return ("deploy", echo(tmp_path, version), "--name", "demo", "--role", ROLE, *flags)


@pytest.mark.parametrize("sent", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.integration)])
def test_a_rerun_waits_for_the_endpoint_that_is_starting(cloud, tmp_path, sent):
    cloud.sagemaker.polls = 10
    arguments = deploying(tmp_path, "v1")
    assert "The endpoint demo is billed" in interrupt(cloud, arguments, "CreateEndpoint", sent).err
    cloud.calls.clear()
    assert run(*arguments, "--json").json["outcome"] == "created"
    assert cloud.changes(s3=True) == ["AddTags"]


@pytest.mark.integration
@pytest.mark.parametrize("then", ["rerun", "delete"])
def test_every_step_of_a_first_deployment(cloud, tmp_path, then):
    arguments = deploying(tmp_path, "v1", *TO_ZERO)
    run(*arguments)
    whole = left(cloud)
    for step in itertools.count(1):
        cloud.reset()
        if not (result := interrupt(cloud, arguments, step)):
            break
        assert not cloud.endpoint("demo") or "The endpoint demo is billed" in result.err, step
        if then == "rerun":
            run(*arguments)
            assert [each for each in left(cloud) if "/sagegen-input/" not in each] == whole, step
            assert [cloud.changes().count(f"Create{kind}") for kind in ("Model", "Endpoint")] == [1, 1]
        remove_as_told(cloud, result)
        assert left(cloud) == [], step
    assert step > 12


@pytest.mark.integration
def test_every_step_of_an_update_that_changes_the_instance(cloud, tmp_path):
    arguments = deploying(tmp_path, "v2", "--instance-type", "ml.m5.xlarge")
    for step in itertools.count(1):
        cloud.reset()
        run(*deploying(tmp_path, "v1", "--max-instances", 3))
        count = len(cloud.everything())
        if not (result := interrupt(cloud, arguments, step)):
            break
        assert "The endpoint demo is billed" in result.err
        assert run("invoke", "demo", "hi").out in ("v1 hi\n", "v2 hi\n")
        status = run(*arguments, "--json").json
        assert (status["hardware"], status["autoscaling"]) == ("ml.m5.xlarge", {"min": 1, "max": 3}), step
        assert run("invoke", "demo", "hi").out == "v2 hi\n"
        assert len(cloud.everything()) == count and cloud.changes().count("UpdateEndpoint") == 1, step
    assert step > 12


@pytest.mark.integration
def test_every_step_of_a_deletion(cloud, tmp_path):
    for step in itertools.count(1):
        cloud.reset()
        cloud.client("s3").create_bucket(Bucket="models")
        run(*deploying(tmp_path, "v1", *TO_ZERO, "--bucket", "models"))
        if not (result := interrupt(cloud, ("delete", "demo"), step)):
            break
        remove_as_told(cloud, result)
        assert cloud.everything() == [], step
    assert step > 8


@pytest.mark.integration
def test_a_bad_version_that_was_never_proven_is_still_rolled_back(cloud, tmp_path):
    run(*deploying(tmp_path, "v1"))
    interrupt(cloud, deploying(tmp_path, "mute"), "UpdateEndpoint")
    cloud.sagemaker.finish("demo")
    assert "on its earlier config" in run(*deploying(tmp_path, "mute"), status=1).err
    assert run("invoke", "demo", "hi").out == "v1 hi\n"


@pytest.mark.integration
def test_an_endpoint_that_was_never_proven_is_not_lost_to_a_bad_update(cloud, tmp_path):
    interrupt(cloud, deploying(tmp_path, "v1"), "CreateEndpoint")
    assert "on its earlier config" in run(*deploying(tmp_path, "mute"), status=1).err
    assert run("invoke", "demo", "hi").out == "v1 hi\n"


@pytest.mark.integration
@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGKILL])
def test_a_multipart_upload_leaves_no_parts(cloud, tmp_path, sent):
    model = echo(tmp_path, weights=10_000_000)
    interrupt(
        cloud, ("deploy", model, "--name", "demo", "--role", ROLE, "--uncompressed"), "UploadPart", sent
    )
    unfinished = [each for each in cloud.everything() if each.startswith("parts of")]
    assert len(unfinished) == (sent == signal.SIGKILL)
    run("delete", "demo")
    wait_for(lambda: cloud.everything() == [], 5)
