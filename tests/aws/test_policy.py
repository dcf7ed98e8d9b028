"""The IAM policy in the docs against the calls that the commands make."""

import json
import re
import subprocess

import pytest

from support import ROOT
from support.cloud import BUCKET, ROLE
from support.cloud.commands import echo, run

PAGE = (ROOT / "docs/permissions.md").read_text()


def statements_in(page):
    return json.loads(re.search(r"```json\n(.*?)```", page, re.DOTALL)[1])["Statement"]


STATEMENTS = statements_in(PAGE)


def allow(cloud, statements):
    actions = {action for statement in statements for action in statement["Action"]}
    cloud.permits = actions.__contains__
    return actions


def plain_story(cloud, deploy):
    deploy("v1")
    deploy("v2", name="other")
    deploy("v2")
    for command in (
        ("invoke", "demo", "hi"),
        ("rollback", "demo"),
        ("list",),
        ("status", "demo"),
        ("logs", "demo"),
        ("delete", "other"),
    ):
        run(*command)
    cloud.client("s3").create_multipart_upload(
        Bucket=BUCKET, Key="sagegen/bundles/demo/0123456789ab/model.tar.gz"
    )
    assert "Kept" not in run("delete", "demo").err
    assert cloud.everything() == []


@pytest.mark.integration
def test_the_first_three_statements_are_just_enough_for_a_plain_endpoint(cloud, deploy):
    granted = allow(cloud, STATEMENTS[:3])
    plain_story(cloud, deploy)
    assert cloud.actions() == granted


@pytest.mark.integration
def test_the_whole_policy_is_just_enough_for_every_feature(cloud, deploy, docker_calls, tmp_path):
    granted = allow(cloud, STATEMENTS)
    plain_story(cloud, deploy)
    deploy("v1", "--mode", "async", name="queue")
    for name in ("one", "two"):
        deploy("v1", "--streaming", "--max-instances", 2, name=name)
    deploy("v1", "--min-instances", 0, "--tag", "team=search", name="parts")
    run("status", "parts")
    first, second = (each["SubnetId"] for each in cloud.client("ec2").describe_subnets()["Subnets"][:2])
    deploy(
        "v1", "--subnet", first, "--subnet", second, "--security-group", "sg-1", status=None, name="closed"
    )
    deploy("v2", "--min-instances", 2, name="parts")
    cloud.endpoint("two").tags.clear()
    deploy("dead", "--adopt", name="two", status=1)
    for name in ("queue", "one", "parts"):
        run("delete", name)

    cloud.client("s3").put_object(Bucket=BUCKET, Key="in/a.jsonl", Body='{"inputs": "Hello"}\n')
    places = ("--input", f"s3://{BUCKET}/in/", "--output", f"s3://{BUCKET}/out/", "--role", ROLE)
    said = run("transform", echo(tmp_path, "dead"), *places, status=1).err
    (job,) = cloud.sagemaker.resources["TransformJob"].values()
    job.status = "InProgress"
    run(*said.splitlines()[-1].split()[1:])
    assert cloud.actions() == granted


def test_an_async_caller_needs_just_what_the_manual_says(cloud, deploy):
    deploy("v1", "--mode", "async")
    granted = set(re.findall(r"`(\w+:\w+)`", re.search(r"\| an async endpoint, with.*", PAGE)[0]))
    cloud.calls.clear()
    cloud.permits = granted.__contains__
    assert run("invoke", "demo", "hi").out == "v1 hi\n"
    assert cloud.actions() == granted - {"s3:ListBucket"}
    granted.remove("s3:ListBucket")
    assert "s3:ListBucket" in run("invoke", "demo", "--body", "{}", status=1).err  # whose result never comes


@pytest.mark.integration
def test_a_refusal_to_tidy_up_fails_no_deployment_and_is_reported(cloud, deploy):
    denied = {"logs:DeleteLogGroup", "s3:ListBucketMultipartUploads", "ecr:DescribeImages", "s3:DeleteObject"}
    cloud.permits = lambda action: action not in denied
    for version in ("v1", "v2", "v3"):
        deploy(version)
    assert "lack the permission s3:DeleteObject" in deploy("v4").err
    assert "may be left" in run("delete", "demo", "--keep-logs", status=1).err
    assert cloud.endpoint("demo") is None

    denied.remove("s3:DeleteObject")
    said = run("delete", "demo").err
    assert all(action in said for action in denied)
    assert cloud.everything() == ["log /aws/sagemaker/Endpoints/demo"]


@pytest.mark.integration
def test_with_the_last_release_s_policy_the_commands_work_and_say_what_they_could_not_check(cloud, deploy):
    page = subprocess.check_output(["git", "show", "392387d:docs/permissions.md"], cwd=ROOT, text=True)
    allow(cloud, statements_in(page))
    network = ("--subnet", "subnet-1", "--subnet", "subnet-2", "--security-group", "sg-1")
    said = deploy("v1", "--min-instances", 0, "--tag", "team=search", *network).err
    said += deploy("v2").err + run("rollback", "demo").err + run("list").err + run("status", "demo").err
    for action in ("ListServiceQuotas", "DescribeSubnets", "TagResource", "DescribeScalingActivities"):
        assert action in said
    assert "has no alarms" not in said
    run("delete", "demo", "--keep-logs")
    assert [each for each in cloud.everything() if not each.startswith("log")] == []
