"""Endpoints that earlier releases made, under those releases' IAM policies; and those of a later one."""

import json

import pytest
from botocore import xform_name

from support import releases
from support.cloud import BUCKET
from support.cloud.commands import answer, echo, run
from support.cloud.containers import split


def deploy_as(cloud, release, *, scaled=True):
    """Makes the endpoint "demo" as that release did, and returns its bundle's URI."""
    recorded = releases.record(release)
    uri = recorded["calls"][0]["params"]["PrimaryContainer"]["ModelDataUrl"]
    s3 = cloud.client("s3")
    s3.create_bucket(Bucket=BUCKET)
    s3.upload_file(releases.bundle(release), *split(uri))
    for key, text in recorded.get("objects", {}).items():
        s3.put_object(Bucket=BUCKET, Key=key, Body=text.encode())
    for call in recorded["calls"]:
        if scaled or call["service"] == "sagemaker":
            getattr(cloud.client(call["service"]), xform_name(call["operation"]))(**call["params"])
        if call["operation"] in ("CreateEndpoint", "UpdateEndpoint"):
            cloud.sagemaker.finish("demo")
    return uri


@pytest.mark.integration
@pytest.mark.parametrize("scaled", [False, True], ids=["the first three statements", "the whole policy"])
def test_the_first_release_s_is_updated_rolled_back_and_deleted(cloud, tmp_path, scaled):
    recorded = releases.record(releases.FIRST)
    bundle = deploy_as(cloud, releases.FIRST, scaled=scaled)
    if not scaled:
        cloud.endpoint("demo").tags["sagegen:instances"] = "1-1"
    statements = list(recorded["policy"].values())[: None if scaled else 3]
    cloud.permits = " ".join(statements).split().__contains__
    before = answer(prompt="one")

    status = run("status", "demo", "--json")
    assert "last_hour is left out" in status.err and "cloudwatch:GetMetricData" in status.err
    (version,) = status.json["versions"]
    assert version["adapters"] == ["tuned"] and version["settings"]["parameters.max_new_tokens"] == 6

    for flags in (("--env", "A=b"), ("--instance-type", "ml.m5.xlarge")):
        run("deploy", "--name", "demo", *flags)
        container = cloud.params("CreateModel")["PrimaryContainer"]
        assert container["ModelDataUrl"] == bundle and container["Environment"]["A"] == "b"
        assert "SAGEGEN_ENDPOINT_NAME" not in container["Environment"] and answer(prompt="one") == before
    run("rollback", "demo", "--to", version["id"])
    repackaged = run("deploy", "--name", "demo", "--set", "max_queue=9", "--dry-run").err
    assert "setting max_queue: 9" in repackaged and "REMOVED" not in repackaged.partition("version ")[0]

    update = ("deploy", echo(tmp_path, "v2"), "--name", "demo")
    assert "adapter tuned\n" in run(*update, status=1).err
    said = run(*update, "--allow-removal").err
    assert "adapter tuned: REMOVED" in said and "pricing:GetProducts" in said and answer() == "v2 hi"
    assert ("This update has no alarms" in said and "cloudwatch:" in said) != scaled

    said = run("rollback", "demo").err
    assert (
        "adapter tuned: added" in said and "weights: REMOVED" not in said and answer(prompt="one") == before
    )
    assert cloud.bounds() == [(1, 3)] * scaled
    assert not scaled or cloud.params("PutScalingPolicy") == recorded["calls"][-1]["params"]
    run("logs", "demo")
    run("list")
    # That policy may not ask how old a log group is, so it cannot tell sagegen's from a user's.
    assert "logs:DescribeLogGroups" in run("delete", "demo").err
    assert cloud.everything() == ["log /aws/sagemaker/Endpoints/demo"]


@pytest.mark.integration
def test_the_second_release_s_is_repackaged_rolled_back_and_deleted(cloud):
    deploy_as(cloud, releases.SECOND)
    cloud.permits = " ".join(releases.record(releases.SECOND)["policy"].values()).split().__contains__
    before = answer(prompt="one")

    serving, earlier = run("status", "demo", "--json").json["versions"]
    assert (serving["serving"], serving["model"], serving["adapters"]) == (True, "counting", ["tuned"])
    assert serving["settings"] == earlier["settings"] and serving["settings"]["unknown_models"] == "refuse"

    changes = run("deploy", "--name", "demo", "--set", "max_queue=9").err
    assert "setting max_queue: 9" in changes and "REMOVED" not in changes
    repackaged = run("status", "demo", "--json").json["versions"][0]
    assert repackaged["settings"] == serving["settings"] | {"max_queue": 9}
    assert repackaged["bundle"] != serving["bundle"] and repackaged["adapters"] == ["tuned"]
    assert cloud.params("CreateModel")["PrimaryContainer"]["Environment"]["LEVEL"] == "2"
    assert answer(prompt="one") == before and cloud.bounds() == [(1, 3)]
    assert cloud.endpoint("demo").tags["team"] == "a"

    assert "variable LEVEL: REMOVED" in run("rollback", "demo", "--to", earlier["id"]).err
    assert answer(prompt="one") == before
    run("delete", "demo")
    assert [each for each in cloud.everything() if not each.startswith("log ")] == []


def edit_contents(cloud, **keys):
    """Changes the contents.json of the endpoint's bundle, and returns what it held."""
    s3 = cloud.client("s3")
    [uri] = [each for each in cloud.everything() if each.endswith("contents.json")]
    bucket, key = split(uri)
    stored = json.load(s3.get_object(Bucket=bucket, Key=key)["Body"])
    s3.put_object(Bucket=bucket, Key=key, Body=json.dumps(stored | keys).encode())
    return stored


def test_what_a_later_release_adds_to_a_format_is_ignored(cloud, deploy, no_containers):
    deploy("v1", "--set", "max_queue=9")
    assert edit_contents(cloud, licence="MIT")["format"] == 1
    assert cloud.endpoint("demo").tags["sagegen:format"] == "1"
    cloud.endpoint("demo").tags["sagegen:colour"] = "blue"

    [version] = run("status", "demo", "--json").json["versions"]
    assert version["settings"] == {"max_queue": 9}
    assert "setting max_queue: 9 -> 8" in deploy("v1", "--set", "max_queue=8").err


@pytest.mark.parametrize("place", ["contents.json", "tags"])
def test_a_later_format_is_shown_and_never_changed(cloud, deploy, no_containers, place):
    deploy("v1")
    if place == "tags":
        cloud.endpoint("demo").tags |= {"sagegen:format": "2", "sagegen:instances": "auto"}
    else:
        edit_contents(cloud, format=2, settings=[])
    cloud.calls.clear()

    status = run("status", "demo", "--json")
    assert (status.json["status"], status.json["versions"]) == ("InService", None)
    assert "format 2" in status.err and "demo" in run("list").out
    assert "Upgrade sagegen" in deploy("v2", status=1).err
    assert "Upgrade sagegen" in run("deploy", "--name", "demo", "--max-instances", 2, status=1).err
    if place == "tags":  # which say what is sagegen's to delete
        assert "Upgrade sagegen" in run("delete", "demo", status=1).err
    assert cloud.changes(s3=True) == []


def test_a_damaged_contents_json_is_named(cloud, deploy, no_containers):
    deploy("v1")
    edit_contents(cloud, adapters=7)
    assert "contents.json cannot be read" in run("status", "demo").err
    assert "contents.json cannot be read" in deploy("v2", status=1).err
    run("delete", "demo")
    assert cloud.everything() == []
