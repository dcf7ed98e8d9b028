"""An endpoint of sagegen's own is updated, fails, is rolled back, looked at and deleted."""

import re

import pytest

from support.cloud import BUCKET
from support.cloud.commands import answer, echo, run, start

integration = pytest.mark.integration
VPC = ("--subnet", "subnet-1", "--subnet", "subnet-2", "--security-group", "sg-1")


def test_an_update_is_blue_green_and_watched(cloud, deploy):
    deploy("v1")
    first = cloud.everything()
    cloud.calls.clear()
    assert deploy("v2", "--json").json["outcome"] == "updated"
    assert cloud.changes() == [
        "CreateModel", "CreateEndpointConfig", "PutMetricAlarm", "PutMetricAlarm", "UpdateEndpoint",
        "AddTags", "DeleteAlarms",
    ]  # fmt: skip
    assert answer() == "v2 hi" and set(first) < set(cloud.everything())


@pytest.mark.parametrize(
    ("version", "reason", "logged"),
    [
        ("dead", "did not pass the ping health check", "the weights are cursed"),
        ("mute", "test request failed", "Ready at"),
    ],
)
def test_a_failed_start_shows_why_and_leaves_no_instance(cloud, deploy, version, reason, logged):
    said = deploy(version, status=1).err
    assert reason in said and logged in said
    assert "No endpoint is running" in said and cloud.endpoint("demo") is None
    assert logged in run("logs", "demo").out
    run(*said.splitlines()[-1].split()[1:])
    assert cloud.everything() == []


@pytest.mark.parametrize(
    ("version", "reason"), [("dead", "failed and was rolled back"), ("mute", "no comment")]
)
def test_a_rollback_is_a_failure_and_the_old_version_serves(cloud, deploy, version, reason):
    deploy("v1", "--max-instances", 3)
    said = deploy(version, "--instance-type", "ml.m5.large", status=1).err
    assert reason in said and "on its earlier config" in said
    assert answer() == "v1 hi"
    assert cloud.bounds() == [(1, 3)]


@integration
@pytest.mark.parametrize("version", ["dead", "mute"])
def test_a_rollback_restores_the_scaling_that_the_update_dropped(cloud, deploy, version):
    deploy("v1", "--max-instances", 3)
    policies = cloud.scaling_policies().keys()
    deploy(version, "--instance-type", "ml.m5.xlarge", "--max-instances", 9, status=1)
    assert "DeregisterScalableTarget" in cloud.changes()
    assert cloud.bounds() == [(1, 3)] and cloud.scaling_policies().keys() == policies
    assert deploy("v1", "--json").json["outcome"] == "unchanged"
    assert len([each for each in cloud.everything() if each.startswith("Model") or ".tar" in each]) == 2


@integration
def test_an_endpoint_that_failed_unwatched_is_replaced(cloud, deploy):
    deploy("v1")
    cloud.endpoint("demo").status = "Failed"
    assert deploy("v2", "--json").json["outcome"] == "created"
    assert answer() == "v2 hi"


def test_a_failed_endpoints_replacement_keeps_its_mode_and_security(cloud, deploy):
    deploy("v1", "--mode", "async", *VPC, "--kms-key", "alias/k")
    cloud.endpoint("demo").status = "Failed"
    result = deploy("v2", "--dry-run", "--json")
    assert result.planned("CreateModel")["VpcConfig"] == cloud.params("CreateModel")["VpcConfig"]
    config = result.planned("CreateEndpointConfig")
    assert config["KmsKeyId"] == config["AsyncInferenceConfig"]["OutputConfig"]["KmsKeyId"] == "alias/k"
    result = deploy("v2", "--mode", "realtime", "--dry-run", "--json")
    assert "AsyncInferenceConfig" not in result.planned("CreateEndpointConfig")


@pytest.mark.parametrize(("mode", "reached"), [("realtime", 4), pytest.param("async", 0, marks=integration)])
def test_turning_autoscaling_off_sets_the_count(cloud, deploy, mode, reached):
    deploy("v1", "--mode", mode, "--max-instances", 4)
    cloud.endpoint("demo").instances = reached
    assert deploy("v1", "--min-instances", 1, "--max-instances", 1, "--json").json["outcome"] == "updated"
    assert cloud.bounds() == [] and cloud.endpoint("demo").instances == 1
    assert "UpdateEndpoint" not in cloud.changes()


@integration
@pytest.mark.parametrize("during", ["PutObject", "UpdateEndpoint"])
def test_an_update_waits_for_the_autoscaler(cloud, deploy, during):
    deploy("v1", "--max-instances", 3)

    def scale_out(call):
        if call.operation == during:
            cloud.before, cloud.sagemaker.polls = lambda call: None, 5
            capacity = {"VariantName": "AllTraffic", "DesiredInstanceCount": 2}
            cloud.sagemaker.UpdateEndpointWeightsAndCapacities("demo", [capacity])

    cloud.before = scale_out
    deploy("v2")
    assert answer() == "v2 hi"
    assert during == "UpdateEndpoint" or cloud.endpoint("demo").instances == 2


@integration
def test_a_rollback_restores_the_scaling_that_an_interrupted_run_dropped(cloud, deploy):
    deploy("v1", "--max-instances", 3)
    cloud.refuse("DeregisterScalableTarget", "AccessDeniedException", 403)
    deploy("dead", "--instance-type", "ml.m5.xlarge", status=1)
    cloud.before = lambda call: None
    keys = ("ServiceNamespace", "ResourceId", "ScalableDimension")
    (target,) = cloud.scalable_targets()
    cloud.client("application-autoscaling").deregister_scalable_target(**{key: target[key] for key in keys})
    assert "rolled back" in deploy("dead", "--instance-type", "ml.m5.xlarge", status=1).err
    assert cloud.bounds() == [(1, 3)] and list(cloud.scaling_policies()) == ["sagegen-load"]


@integration
def test_an_update_keeps_what_it_does_not_mention(cloud, deploy, tmp_path):
    cloud.client("s3").create_bucket(Bucket="models")
    network = (*VPC, "--kms-key", "alias/k", "--bucket", "models")
    deploy("v1", "--instance-type", "ml.c5.xlarge", "--min-instances", 2, "--max-instances", 5, *network)
    cloud.endpoint("demo").instances = 4
    run("deploy", echo(tmp_path, "v2"), "--name", "demo")
    model, config = cloud.params("CreateModel"), cloud.params("CreateEndpointConfig")
    assert model["VpcConfig"] == {"Subnets": ["subnet-1", "subnet-2"], "SecurityGroupIds": ["sg-1"]}
    assert model["PrimaryContainer"]["ModelDataUrl"].startswith("s3://models/")
    assert (config["KmsKeyId"], config["ProductionVariants"][0]["InstanceType"]) == (
        "alias/k",
        "ml.c5.xlarge",
    )
    assert cloud.bounds() == [(2, 5)] and cloud.endpoint("demo").instances == 4

    deploy("v2", "--min-instances", 1, "--max-instances", 1)
    assert cloud.bounds() == [] and cloud.endpoint("demo").instances == 1
    run("delete", "demo")
    assert cloud.everything() == []


@integration
def test_new_tags_or_bounds_start_no_instance(cloud, deploy):
    deploy("v1", "--tag", "team=a")
    cloud.calls.clear()
    deploy("v1", "--tag", "team=b", "--max-instances", 2)
    assert set(cloud.changes()) == {"AddTags", "TagResource", "RegisterScalableTarget", "PutScalingPolicy"}
    assert cloud.endpoint("demo").tags["team"] == "b"


@integration
def test_a_versioned_bucket_is_said_to_keep_what_was_deleted(cloud, deploy):
    deploy("v1")
    deploy("v2")
    deploy("v3")
    assert "the bucket is versioned" not in deploy("v4").err
    cloud.client("s3").put_bucket_versioning(Bucket=BUCKET, VersioningConfiguration={"Status": "Enabled"})
    assert "the bucket is versioned" in deploy("v1").err
    assert "the bucket is versioned" in run("delete", "demo").err


def test_list_and_status_and_deleting_twice(cloud, deploy):
    deploy("v1", "--instance-type", "ml.m5.large", "--max-instances", 2)
    header, row = run("list").out.splitlines()
    assert dict(zip(header.split(), re.split("  +", row), strict=True)).items() >= {
        "NAME": "demo", "STATUS": "InService", "MODE": "realtime", "HARDWARE": "ml.m5.large",
        "INSTANCES": "1", "HOURLY_PRICE": "USD 0.125", "FAILED_SCALINGS": "0",
    }.items()  # fmt: skip
    assert "min 1, max 2" in run("status", "demo").out
    run("delete", "demo", "--keep-logs")
    assert cloud.everything() == ["log /aws/sagemaker/Endpoints/demo"]
    assert "nothing under the name demo" in run("delete", "demo").err
    assert "no endpoint demo" in run("status", "demo", status=1).err


@integration
def test_following_a_log_prints_each_line_once(cloud, deploy):
    group = "/aws/sagemaker/Endpoints/demo"
    cloud.log(group, "AllTraffic/i-1", "one\ntwo\nthree")
    process = start("logs", "demo", "--follow", "--lines", 2)
    lines = [process.stdout.readline() for _ in range(2)]
    for instance, text in (("i-2", "four \x1b[2J"), ("i-1", "five")):
        cloud.log(group, f"AllTraffic/{instance}", text)
        lines.append(process.stdout.readline())
    process.terminate()
    assert [line.split(maxsplit=1)[1].strip() for line in lines] == ["two", "three", r"four \x1b[2J", "five"]
    assert process.communicate()[0] == "" and process.returncode == 0
