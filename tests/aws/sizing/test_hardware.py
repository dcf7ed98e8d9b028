"""What a deployment says of its price, asks of its hardware, and keeps of both in an update."""

import socket

import pytest

from sagegen_deploy.aws.client import Account, DeployError
from sagegen_deploy.aws.client.pricing import PriceList
from sagegen_deploy.aws.containers import recognise
from sagegen_deploy.aws.model import images
from sagegen_deploy.aws.sizing.instances import sagemaker_shape
from support.cloud import BUCKET, ROLE
from support.cloud.commands import echo, run

OLD, STOCK, NEW = (
    "al2-ami-sagemaker-inference-gpu-2",
    "al2-ami-sagemaker-inference-gpu-3-1",
    "al2023-ami-sagemaker-inference-gpu-4-1",
)
PLAN = ("--dry-run", "--json")
POOL = [{"InstanceType": "ml.g6.xlarge", "Priority": 1}, {"InstanceType": "ml.g5.xlarge", "Priority": 2}]


def variant(result):
    return result.planned("CreateEndpointConfig")["ProductionVariants"][0]


def variables(result):
    return result.planned("CreateModel")["PrimaryContainer"]["Environment"]


def server_in(variables):
    return recognise("", variables).server


def running(cloud, model, **capacity):
    """An endpoint that is in service by SageMaker's account, with no container started."""
    cloud.client("s3").create_bucket(Bucket=BUCKET)
    cloud.client("s3").put_object(Bucket=BUCKET, Key="old.tar.gz", Body=b"")
    sagemaker, old = cloud.client("sagemaker"), {"ModelName": "old"}
    container = model["PrimaryContainer"] | {"ModelDataUrl": f"s3://{BUCKET}/old.tar.gz"}
    sagemaker.create_model(**model | old | {"PrimaryContainer": container, "ExecutionRoleArn": ROLE})
    variants = [{"VariantName": "main", "InitialInstanceCount": 1, **old, **capacity}]
    sagemaker.create_endpoint_config(EndpointConfigName="old", ProductionVariants=variants)
    sagemaker.create_endpoint(EndpointName="demo", EndpointConfigName="old")
    endpoint = cloud.endpoint("demo")
    endpoint.status, endpoint.polls = "InService", 0


@pytest.mark.parametrize(
    ("flags", "line"),
    [
        ("--instance-type ml.g5.xlarge", "1.500 USD an hour for 1 x ml.g5.xlarge, on demand in us-east-1"),
        (
            "--instance-type ml.g6.xlarge,ml.g5.xlarge --min-instances 2 --max-instances 4",
            "2.250 to 6.000 USD an hour for 2 to 4 x ml.g6.xlarge or ml.g5.xlarge",
        ),
        ("--mode async", "0.000 to 0.250 USD an hour for 0 to 1 x ml.m5.large"),
        ("--mode serverless --memory 4096", "0.0000800 USD for each second of a request with 4096 MB"),
        ("--instance-type ml.c5.large", "the price list has no ml.c5.large in us-east-1"),
    ],
)
def test_the_price_is_shown(deploy, flags, line):
    assert line in deploy("v1", *flags.split(), "--dry-run").err


def test_a_batch_job_has_its_own_price(cloud, tmp_path):
    cloud.client("s3").create_bucket(Bucket="data")
    for name in "ab":
        cloud.client("s3").put_object(Bucket="data", Key=f"in/{name}.txt", Body="Hello")
    flags = ("--input", "s3://data/in/", "--output", "s3://data/out/", "--instances", 2, "--dry-run")
    assert "1.000 USD an hour for 2 x" in run("transform", echo(tmp_path), "--role", ROLE, *flags).err


def test_the_price_comes_before_anything_is_created_and_its_list_says_what_is_offered(cloud, deploy):
    cloud.prices["ml.m7i.large"] = 0.121
    cloud.refuse("CreateBucket", "AccessDenied", 403)
    assert "Price: 0.121 USD an hour for 1 x ml.m7i.large" in deploy(status=1).err
    assert cloud.changes(s3=True) == ["CreateBucket"]


def test_a_denial_of_the_price_list_is_one_line(cloud, deploy):
    cloud.permits = lambda action: action != "pricing:GetProducts"
    done = deploy("v1", *PLAN)
    assert [line for line in done.err.splitlines() if "pric" in line.lower().replace("_price_", "")] == [
        "No price is shown: these credentials lack pricing:GetProducts."
    ]
    assert variant(done)["InstanceType"] == "ml.c7i.large"


def test_a_price_list_that_fails_or_never_answers_is_asked_once(cloud, monkeypatch):
    cloud.refuse("GetProducts", "InternalErrorException", 500)
    assert "did not answer" in PriceList.read(Account(), "realtime").problem and len(cloud.calls) == 1
    assert "no price list for us-gov-west-1" in PriceList.read(Account("us-gov-west-1"), "realtime").problem
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("AWS_ENDPOINT_URL_PRICING", f"http://127.0.0.1:{silent.getsockname()[1]}")
        assert "did not answer" in PriceList.read(Account(), "realtime").problem


@pytest.mark.parametrize(
    ("image", "instance", "asked", "present", "expected"),
    [
        (None, "ml.g5.xlarge", None, None, NEW),
        (None, "ml.p3.2xlarge", None, None, STOCK),
        (None, "ml.g5.xlarge", None, STOCK, STOCK),
        (None, "ml.g5.xlarge", NEW, STOCK, NEW),
        (None, "ml.g5.xlarge", None, NEW, NEW),
        (None, "ml.g5.xlarge", None, OLD, NEW),
        (None, "ml.m5.large", None, NEW, None),
        ("example.com/mine", "ml.g5.xlarge", None, None, NEW),
        ("example.com/mine:1-cu121", "ml.g5.xlarge", None, OLD, OLD),
        ("example.com/mine:1-cu129-ubuntu", "ml.g5.xlarge", None, None, NEW),
        ("example.com/mine:1-cu130-ubuntu", "ml.g5.xlarge", None, STOCK, NEW),
        ("example.com/mine", "ml.inf2.xlarge", None, STOCK, None),
    ],
)
def test_the_ami_follows_the_image_unless_one_that_suits_was_chosen(
    image, instance, asked, present, expected
):
    uri = image or images.stock_image("us-east-1", gpu=True)
    assert images.ami_for(uri, instance, asked, present, ours=not image) == expected


def test_an_ami_that_cannot_work_is_refused():
    image = images.vllm_image("us-east-1")
    with pytest.raises(DeployError, match=f"too old for the image's CUDA 13.0.*give {NEW}"):
        images.ami_for(image, "ml.g5.xlarge", STOCK, None, ours=True)
    with pytest.raises(DeployError, match="another kind of hardware"):
        images.ami_for(image, "ml.m5.large", NEW, None, ours=True)


def test_each_gpu_ami_has_the_cuda_that_botocore_documents():
    variant = sagemaker_shape("ProductionVariant").members["InferenceAmiVersion"]
    for ami, cuda in images._AMIS.items():
        assert (
            f"CUDA version: {cuda / 10}" in variant.documentation.split(f"<dt>{ami}</dt>")[1].split("<dt>")[0]
        )


def test_adoption_keeps_a_pool_and_its_ami_until_a_flag_changes_them(cloud, deploy):
    kept = {"InferenceAmiVersion": NEW, "VariantInstanceProvisionTimeoutInSeconds": 900}
    running(cloud, {"PrimaryContainer": {"Image": "theirs"}}, InstancePools=POOL[::-1], **kept)
    planned = variant(deploy("v1", "--adopt", *PLAN))
    assert planned.items() >= (kept | {"InstancePools": POOL}).items() and "InstanceType" not in planned
    assert variant(deploy("v1", "--adopt", "--ami-version", STOCK, *PLAN))["InferenceAmiVersion"] == STOCK
    moved = variant(deploy("v1", "--adopt", "--instance-type", "ml.m5.large", *PLAN))
    assert moved["InstanceType"] == "ml.m5.large" and not moved.keys() & {
        "InstancePools",
        "InferenceAmiVersion",
    }

    pools = cloud.sagemaker.config_of(cloud.endpoint("demo"))["ProductionVariants"][0]["InstancePools"]
    pools[0]["ModelNameOverride"] = "other"
    assert "a model for each instance type" in deploy("v1", "--adopt", status=1).err


@pytest.mark.parametrize("chosen", [("--server", "toolkit"), ("--workers", 2)])
def test_only_the_server_flag_keeps_an_update_on_the_toolkit(cloud, deploy, docker_calls, chosen):
    """A model of format 1 is as one made with --workers: it has the toolkit's variable, and no tag."""
    running(cloud, deploy("v1", *chosen, *PLAN).planned("CreateModel"), InstanceType="ml.m5.large")
    update = ("v2", "--adopt", "--allow-removal", *PLAN)
    assert server_in(variables(deploy(*update))) == ("toolkit" if "--server" in chosen else "sagegen")
    for flags in (("--server", "sagegen"), ("--streaming",)):
        assert server_in(variables(deploy(*update, *flags))) == "sagegen"


@pytest.mark.parametrize(
    ("instance", "asked"),
    [
        ("ml.g5.xlarge", {"NumberOfAcceleratorDevicesRequired": 1}),
        ("ml.g6.12xlarge,ml.g5.24xlarge", {"NumberOfAcceleratorDevicesRequired": 4}),
        ("ml.m5.2xlarge", {"NumberOfCpuCoresRequired": 4}),
    ],
)
def test_a_component_asks_for_its_instances_gpus(deploy, instance, asked):
    created = deploy("v1", "--component", "--instance-type", instance, *PLAN).planned(
        "CreateInferenceComponent"
    )
    assert created["Specification"]["ComputeResourceRequirements"] == {"MinMemoryRequiredInMb": 1024, **asked}


def test_a_components_pool_needs_one_number_of_gpus(deploy):
    said = deploy("v1", "--component", "--instance-type", "ml.g6e.xlarge,ml.g5.12xlarge", status=1).err
    assert "ml.g6e.xlarge has 1, ml.g5.12xlarge has 4" in said
