"""Autoscaling, serverless and async endpoints, isolation, and the choice of image."""

import json

import pytest

import sagegen
import sagegen_deploy
from sagegen.launcher.start import METRICS, TESTED
from sagegen_deploy.aws.containers.variables import ENDPOINT_NAME, WORKERS
from sagegen_deploy.bundle import requirements
from support.cloud import ACCOUNT, BUCKET, ROLE
from support.cloud.commands import run

integration = pytest.mark.integration


def container(cloud):
    return cloud.params("CreateModel")["PrimaryContainer"]


def test_real_time_scales_on_concurrent_requests(cloud, tiny_t5):
    flags = ("--min-instances", 2, "--max-instances", 6, "--env", "GREETING=hello", "--dry-run", "--json")
    result = run("deploy", tiny_t5, "--name", "demo", "--role", ROLE, *flags)
    variables = result.planned("CreateModel")["PrimaryContainer"]["Environment"]
    assert variables.keys() == {"GREETING", METRICS, TESTED, "PYTHONPATH", ENDPOINT_NAME, WORKERS}
    variant = result.planned("CreateEndpointConfig")["ProductionVariants"][0]
    assert (variant["InitialInstanceCount"], variant["RoutingConfig"]["RoutingStrategy"]) == (
        2,
        "LEAST_OUTSTANDING_REQUESTS",
    )
    target = result.planned("RegisterScalableTarget")
    assert (target["MinCapacity"], target["MaxCapacity"]) == (2, 6)
    tracking = result.planned("PutScalingPolicy")["TargetTrackingScalingPolicyConfiguration"]
    assert "ConcurrentRequests" in tracking["PredefinedMetricSpecification"]["PredefinedMetricType"]
    assert tracking["TargetValue"] == 24  # of a batch of 32


def test_async_scales_to_zero_and_wakes(cloud, deploy):
    created = deploy("v1", "--mode", "async")
    assert "cannot say which server, device" in created.err and "`sagegen logs demo" in created.err
    assert [(each["MinCapacity"], each["MaxCapacity"]) for each in cloud.scalable_targets()] == [(0, 1)]
    alarm = cloud.params("PutMetricAlarm")
    assert alarm["MetricName"] == "HasBacklogWithoutCapacity"
    assert alarm["AlarmActions"] == [cloud.scaling_policies()["sagegen-wake"]["PolicyARN"]]
    variables = container(cloud)["Environment"]
    assert (
        3000
        < int(variables["SAGEGEN_REQUEST_TIMEOUT"])
        < int(variables["SAGEMAKER_MODEL_SERVER_TIMEOUT_SECONDS"])
    )
    exec(created.out, {})
    assert not [each for each in cloud.everything() if "/async/" in each]

    cloud.calls.clear()
    deploy("v1", "--mode", "async")
    assert cloud.changes(s3=True) == []
    assert "cannot make it realtime" in deploy("v1", "--mode", "realtime", status=1).err

    cloud.client("s3").put_object(
        Bucket=BUCKET, Key=(result := "sagegen/async/demo/output/a.out"), Body=b"{}"
    )
    assert "which are your data" in run("delete", "demo").err
    assert cloud.everything() == [f"s3://{BUCKET}/{result}"]


def test_a_time_out_in_the_settings_is_kept_and_checked(deploy):
    flags = ("--set", "request_timeout=120", "--dry-run", "--json")
    result = deploy("v1", "--mode", "async", *flags)
    assert "SAGEGEN_REQUEST_TIMEOUT" not in result.planned("CreateModel")["PrimaryContainer"]["Environment"]
    assert "drops a request" not in result.err
    assert "drops a request that is not streamed after 60 s" in deploy("v1", *flags).err


@integration
@pytest.mark.parametrize("mode", ["serverless", "async"])
def test_the_handle_works_in_every_mode(cloud, tiny_llama, mode):
    with sagegen_deploy.deploy(
        tiny_llama, name="demo", role=ROLE, mode=mode, parameters={"max_new_tokens": 6}
    ) as endpoint:
        assert endpoint.status()["mode"] == mode
        text = endpoint.predict("Once upon a time")
        assert "".join(endpoint.stream("Once upon a time")) == text and not text.startswith("Once")
        assert endpoint.predict(["Once upon a time", "Hello"])[0] == text
        with pytest.raises(sagegen.RequestError, match="top_p"):
            endpoint.predict("Hello", top_p=7)
    assert cloud.everything() == []


@integration
def test_serverless_may_become_real_time_but_not_the_reverse(cloud, deploy):
    deploy("v1", "--mode", "serverless", "--memory", 4096, "--max-concurrency", 2)
    assert deploy("v2", "--json").json["hardware"] == "4096 MB"
    assert (
        cloud.params("CreateEndpointConfig")["ProductionVariants"][0]["ServerlessConfig"]["MaxConcurrency"]
        == 2
    )
    assert deploy("v2", "--mode", "realtime", "--json").json["hardware"] == "ml.m5.large"
    assert "cannot make it serverless" in deploy("v2", "--mode", "serverless", status=1).err


def test_network_isolation_brings_the_wheels_along(cloud, deploy, tmp_path, monkeypatch):
    (wheel := tmp_path / "numba-0.61-py3-none-any.whl").write_bytes(b"a wheel")
    monkeypatch.setattr(requirements, "vendor", lambda text, image: [wheel])
    deploy("v1", "--network-isolation")
    assert cloud.params("CreateModel")["EnableNetworkIsolation"] is True
    files = cloud.endpoint("demo").container.files
    assert b"--no-index" in files["code/requirements.txt"] and any(
        name.endswith(wheel.name) for name in files
    )


@pytest.mark.parametrize(("hardware", "python"), [("ml.m5.large", "3.12"), ("ml.g5.xlarge", "3.11")])
def test_isolation_with_streaming_vendors_for_sagegens_image(deploy, monkeypatch, hardware, python):
    asked = []
    monkeypatch.setattr(requirements, "vendor", lambda text, image: asked.append((image.name, image.python)))
    deploy("v1", "--streaming", "--network-isolation", "--instance-type", hardware, "--dry-run")
    assert asked == [("sagegen's image", python)]


def test_an_update_keeps_vendoring_until_told_not_to(deploy, tmp_path, monkeypatch):
    (wheel := tmp_path / "numba-0.61-py3-none-any.whl").write_bytes(b"a wheel")
    monkeypatch.setattr(requirements, "vendor", lambda text, image: [wheel])
    deploy("v1", "--vendor")
    assert deploy("v1", "--dry-run", "--json").json == []
    assert "sagegen:vendored" not in str(
        deploy("v1", "--no-vendor", "--dry-run", "--json").planned("CreateModel")
    )


def test_any_image_on_any_hardware(deploy):
    result = deploy(
        "v1", "--image-uri", "registry/mine:1", "--instance-type", "ml.c7g.large", "--dry-run", "--json"
    )
    assert result.planned("CreateModel")["PrimaryContainer"]["Image"] == "registry/mine:1"
    assert "the fit is unchecked" in result.err


@integration
def test_the_test_request_can_be_the_users_own(deploy):
    said = deploy("v1", "--test-body", '{"inputs": "there"}')
    assert "v1 there" in said.err and "'there'" in said.out
    assert "'inputs'" in deploy("v2", "--test-body", "{}", status=1).err


@integration
def test_streaming_builds_and_pushes_one_image_for_all_endpoints(cloud, deploy, docker_calls):
    deploy("v1", "--streaming", name="one")
    image = container(cloud)["Image"]
    assert image.startswith(f"{ACCOUNT}.dkr.ecr.us-east-1.amazonaws.com/sagemaker-sagegen:one.cpu-")
    assert container(cloud)["Environment"] == {METRICS: "one", ENDPOINT_NAME: "one"}
    verbs = [json.loads(line)[0] for line in docker_calls.read_text().splitlines()]
    assert [verb for verb in verbs if verb not in ("info", "buildx")] == ["build", "login", "push"]

    docker_calls.write_text("")
    deploy("v1", "--streaming", name="two")
    assert docker_calls.read_text() == ""
    run("delete", "one")
    assert deploy("v1", "--json", name="two").json["outcome"] == "unchanged"
    assert [each[:14] for each in cloud.everything() if each.startswith("image")] == ["image two.cpu-"]
    for version in ("v1", "v2", "v3"):  # until no version that is kept has the image
        deploy(version, "--no-streaming", name="two")
    assert not [each for each in cloud.everything() if each.startswith("image")]


@integration
def test_an_image_that_sagemaker_would_refuse_is_neither_used_nor_kept(
    cloud, deploy, docker_calls, monkeypatch
):
    monkeypatch.setenv("DOCKER_STAND_IN_MANIFEST", "application/vnd.oci.image.manifest.v1+json")
    assert "OCI manifest" in deploy("v1", "--streaming", status=1).err
    assert cloud.everything() == []


def test_streaming_without_docker_fails_before_the_upload(cloud, deploy, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "Docker is not installed" in deploy("v1", "--streaming", status=1).err
    assert cloud.changes(s3=True) == []
