"""AWS throttles, lags, loses answers and refuses."""

import itertools

import pytest

from sagegen_deploy.aws.client import waiting
from sagegen_deploy.aws.runtime import invoke
from support.cloud.commands import answer, run
from support.cloud.shapes import Refusal

integration = pytest.mark.integration


def refuse_once(code, status, *, only=lambda call: True):
    refused = set()

    def hook(call):
        if only(call) and call.operation not in refused:
            refused.add(call.operation)
            raise Refusal("Rate exceeded", code, status)

    hook.refused = refused
    return hook


@pytest.fixture
def short_pauses(monkeypatch):
    """boto3 backs off for up to a second before each first retry."""
    monkeypatch.setattr("botocore.retries.standard.ExponentialBackoff.delay_amount", lambda *_: 0.0)


def test_throttling_of_every_operation_is_waited_out(cloud, deploy, short_pauses):
    cloud.before = refuse_once(
        "ThrottlingException", 400, only=lambda call: not call.operation.startswith("Head")
    )
    deploy("v1", "--max-instances", 2)
    deploy("v2")
    assert answer() == "v2 hi"
    run("delete", "demo")
    assert cloud.everything() == []
    assert cloud.before.refused >= {
        "CreateEndpoint",
        "UpdateEndpoint",
        "DescribeEndpoint",
        "PutObject",
        "InvokeEndpoint",
    }


@integration
def test_a_call_whose_answer_is_lost_may_be_sent_again(cloud, deploy, short_pauses):
    cloud.after = refuse_once(
        "InternalFailure", 500, only=lambda call: call.changes and call.service == "sagemaker"
    )
    deploy("v1")
    deploy("v2")
    assert answer() == "v2 hi"
    run("delete", "demo")
    assert cloud.everything() == []
    assert cloud.after.refused >= {"CreateModel", "CreateEndpoint", "UpdateEndpoint", "DeleteEndpoint"}


@integration
def test_throttling_that_never_ends_says_what_is_billed(cloud, deploy, short_pauses):
    def throttle(call):
        if cloud.endpoint("demo"):
            raise Refusal("Rate exceeded", "ThrottlingException")

    cloud.before = throttle
    said = deploy(status=1).err
    assert "kept throttling DescribeEndpoint" in said and "The endpoint demo is billed" in said
    cloud.before = lambda call: None
    cloud.calls.clear()
    deploy()
    assert cloud.changes(s3=True) == ["AddTags"]


@integration
def test_a_config_that_sagemaker_cannot_see_yet_is_waited_for(cloud, deploy):
    def lag(call):
        if cloud.changes().count("CreateEndpoint") == 1 and call.operation == "CreateEndpoint":
            raise Refusal('Could not find endpoint configuration "demo".')

    cloud.before = lag
    deploy()
    assert cloud.changes().count("CreateEndpoint") == 2


def test_an_endpoint_that_is_still_loading_or_busy_is_not_taken_for_broken(cloud, deploy):
    statuses = [0, 503, 429]

    def not_yet(call):
        if call.operation == "InvokeEndpoint" and statuses:
            raise Refusal("Your invocation timed out.", "ModelError", 424, OriginalStatusCode=statuses.pop())

    cloud.before = not_yet
    deploy()
    assert statuses == [] and answer() == "v1 hi"


@pytest.mark.parametrize(
    ("code", "status", "undone"),
    [("InternalFailure", 500, True), ("ModelNotReadyException", 429, True), ("ExpiredToken", 403, False)],
)
def test_a_test_request_that_aws_fails_is_undone_unless_the_caller_is_why(
    cloud, deploy, monkeypatch, short_pauses, code, status, undone
):
    monkeypatch.setattr(waiting, "polling", lambda: itertools.count(0, 400))
    cloud.refuse("InvokeEndpoint", code, status)
    said = deploy(status=1).err
    assert ("The end of /aws/sagemaker" in said) == (cloud.endpoint("demo") is None) == undone


@integration
def test_an_async_test_request_with_no_answer_is_undone_in_minutes(cloud, deploy, monkeypatch):
    minutes = itertools.count(0, 60)
    monkeypatch.setattr(invoke, "polling", lambda longest_pause: minutes)
    cloud.refuse("GetObject", "NoSuchKey", 404)
    assert "got no answer in 10 minutes" in deploy("v1", "--mode", "async", status=1).err
    assert cloud.endpoint("demo") is None and next(minutes) < 15 * 60
