"""Only what sagegen made is deleted or replaced, and the user learns what was kept."""

import json

import pytest

import sagegen_deploy
from support.cloud import BUCKET, ROLE
from support.cloud.commands import answer, echo, run
from support.cloud.containers import fetch

GROUP = "/aws/sagemaker/Endpoints/demo"
TARGET = {
    "ServiceNamespace": "sagemaker",
    "ResourceId": "endpoint/demo/variant/AllTraffic",
    "ScalableDimension": "sagemaker:variant:DesiredInstanceCount",
}


def put_alarm(cloud, name):
    cloud.client("cloudwatch").put_metric_alarm(
        AlarmName=name, Namespace="Mine", MetricName="Mine", Statistic="Sum", Period=60, EvaluationPeriods=1,
        Threshold=1, ComparisonOperator="GreaterThanThreshold",
    )  # fmt: skip


def test_only_the_handle_that_created_an_endpoint_deletes_it(cloud, tmp_path):
    options = {"model": echo(tmp_path), "name": "demo", "role": ROLE}
    with sagegen_deploy.deploy(**options):
        with sagegen_deploy.Endpoint("demo") as endpoint:
            assert endpoint.predict("hi") == "v1 hi"
        with sagegen_deploy.deploy(**options), sagegen_deploy.deploy(name="demo", max_instances=2):
            assert cloud.bounds() == [(1, 2)]
        assert answer() == "v1 hi"
    assert cloud.everything() == []

    with sagegen_deploy.deploy(**options):
        run("delete", "demo")
        sagegen_deploy.deploy(**options)
    cloud.endpoint("demo").status = "Failed"
    with sagegen_deploy.deploy(**options):  # which repairs one that was there
        assert answer() == "v1 hi"
    assert answer() == "v1 hi"


@pytest.mark.parametrize("flags", [(), ("--component",)])
def test_a_log_group_that_was_there_before_stays(cloud, deploy, flags):
    group = GROUP.replace("Endpoints", "InferenceComponents") if flags else GROUP
    cloud.client("logs").create_log_group(logGroupName=group)
    deploy("v1", *flags)
    assert f"Kept the log {group}, which was there before" in run("delete", "demo").err
    assert cloud.everything() == [f"log {group}"]


@pytest.mark.integration
def test_a_users_files_under_sagegens_prefixes_stay(cloud, deploy, no_containers):
    deploy("v1", "--uncompressed", "--component")
    s3 = cloud.client("s3")
    plain = run("status", "demo", "--json").json["bundle"].removeprefix(f"s3://{BUCKET}/")
    mine = [
        "sagegen/adapters/demo/sql/model.tar.gz", "sagegen/async/demo/sagegen-input/mine.json",
        f"{plain}notes.txt", "sagegen/bundles/demo/tables/reviews.csv",
    ]  # fmt: skip
    ours = [
        "sagegen/adapters/demo/poems/0123456789ab.tar.gz",
        "sagegen/bundles/demo/tables/0123456789ab/input/part-0000.jsonl",
    ]
    for key in (*mine, *ours):
        s3.put_object(Bucket=BUCKET, Key=key, Body=b"data")
    s3.create_multipart_upload(Bucket=BUCKET, Key="sagegen/adapters/demo/large.bin")

    assert "has no adapter sql" in run("adapter", "remove", "demo", "sql", status=1).err
    said = run("delete", "demo").err
    assert f"Kept s3://{BUCKET}/{mine[0]}, which sagegen did not write" in said
    assert f"Kept s3://{BUCKET}/{mine[2]} and 1 more" in said
    left = [f"s3://{BUCKET}/{key}" for key in mine]
    assert cloud.everything() == [*left, "parts of sagegen/adapters/demo/large.bin"]


def test_a_users_alarms_and_images_with_names_like_sagegens_stay(cloud, deploy, no_containers):
    ecr = cloud.client("ecr")
    ecr.create_repository(repositoryName="sagemaker-sagegen")
    manifest = {"mediaType": "application/vnd.docker.distribution.manifest.v2+json", "layers": []}
    ecr.put_image(repositoryName="sagemaker-sagegen", imageManifest=json.dumps(manifest), imageTag="demo.v1")
    put_alarm(cloud, "sagegen-5xx-demo")
    put_alarm(cloud, "sagegen-wake-demo")
    before = cloud.everything()
    assert "would replace the alarm sagegen-wake-demo" in deploy("v1", "--mode", "async", status=1).err
    deploy("v1", "--mode", "async", "--min-instances", 1)
    assert "would replace the alarm sagegen-5xx-demo" in deploy("v2", status=1).err
    deploy("v2", "--no-alarms")
    run("delete", "demo")
    assert cloud.everything() == before


def test_a_users_scaling_schedule_stays(cloud, deploy, no_containers):
    deploy("v1")
    scaling = cloud.client("application-autoscaling")
    scaling.register_scalable_target(**TARGET, MinCapacity=1, MaxCapacity=1)
    scaling.put_scheduled_action(
        **TARGET, ScheduledActionName="mornings", Schedule="cron(0 8 * * ? *)",
        ScalableTargetAction={"MinCapacity": 4, "MaxCapacity": 4},
    )  # fmt: skip
    deploy("v2")
    assert "schedules mornings" in deploy("v2", "--instance-type", "ml.m5.xlarge", status=1).err
    assert "Kept the scaling rules mornings" in run("delete", "demo").err
    assert "DeregisterScalableTarget" not in cloud.changes()


def test_a_version_that_another_endpoint_runs_is_neither_pruned_nor_deleted(cloud, deploy, no_containers):
    deploy("v1")
    config = cloud.endpoint("demo").params["EndpointConfigName"]
    cloud.client("sagemaker").create_endpoint(EndpointName="copy", EndpointConfigName=config)
    cloud.sagemaker.finish("copy")
    deploy("v2")
    deploy("v3")
    assert "which the endpoint copy runs" in deploy("v4").err
    assert "which the endpoint copy runs" in run("delete", "demo").err
    (variant,) = cloud.sagemaker.get("EndpointConfig", config).params["ProductionVariants"]
    container = cloud.sagemaker.get("Model", variant["ModelName"]).params["PrimaryContainer"]
    assert b"v1" in fetch(cloud.client("s3"), container)["code/inference.py"]
    assert len(cloud.sagemaker.resources["Model"]) == 1


def test_an_export_replaces_only_its_own_unedited_template(cloud, deploy, tmp_path):
    path = tmp_path / "stack.json"
    export = ("v1", "--export", "cloudformation", "-o", path)
    path.write_text('{"Resources": {}}')
    assert "--force" in deploy(*export, status=1).err
    assert path.read_text() == '{"Resources": {}}' and cloud.changes(s3=True) == []
    deploy(*export, "--force")
    deploy(*export, "--max-instances", 2)
    assert "--force" in deploy(*export, name="other", status=1).err

    template = json.loads(path.read_text())
    path.write_text(json.dumps(template | {"Resources": template["Resources"] | {"Mine": {}}}))
    assert "--force" in deploy(*export, status=1).err
    del template["Metadata"]  # as earlier releases wrote it
    path.write_text(json.dumps(template))
    deploy(*export)
