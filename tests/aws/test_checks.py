"""What is refused before anything is uploaded or billed, and what a dry run prints."""

import json
import os
import re
import tomllib
from importlib.metadata import distribution

import pytest
from packaging.requirements import Requirement
from sagemaker import image_uris

import sagegen_deploy
from sagegen_deploy import studio
from sagegen_deploy.aws.model import images
from support import ROOT
from support.checkpoints import put
from support.cloud import ACCOUNT, BUCKET, ROLE
from support.cloud.commands import echo, run, spawn
from support.cloud.shapes import Refusal, check_call

TOKEN = "hf_" + "a1B2" * 9
OFFLINE = ("--role", ROLE, "--bucket", "models", "--region", "eu-south-1", "--dry-run", "--json")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--name my_model", "such as 'my-model'"),
        (f"--name {'a' * 64}", "at most 63"),
        ("--region us-east1", "Did you mean 'us-east-1'"),
        ("--region us-east-9", "no Hugging Face image in the region 'us-east-9'"),
        ("--profile nobody", "(nobody) could not be found"),
        ("--role missing", "does not exist"),
        ("--role arn:aws:iam::1:user/me", "neither a role's name"),
        ("--role arn:aws:iam::999999999999:role/other", "is in account 999999999999"),
        ("--bucket missing", "The bucket missing does not exist"),
        ("--bucket s3://models/path", "with no path"),
        ("--instance-type g5.xlarge", "Did you mean 'ml.g5.xlarge'"),
        ("--instance-type ml.c7g.xlarge", "no image for ml.c7g.xlarge"),
        ("--instance-type ml.m5.large,m5.xlarge", "Did you mean 'ml.m5.xlarge'"),
        ("--instance-type ml.m5.large,ml.m5.large", "each once"),
        (f"--instance-type {','.join(f'ml.g5.{n}xlarge' for n in (2, 4, 8, 12, 16, 24))}", "up to 5 types"),
        ("--instance-type ml.g5.xlarge,ml.m5.large", "cannot share a pool"),
        ("--ami-version gpu-3-1", "al2-ami-sagemaker-inference-gpu-3-1"),
        (
            "--mode serverless --ami-version al2-ami-sagemaker-inference-gpu-3-1",
            "does not apply to serverless",
        ),
        ("--engine vllm --mode serverless", "--engine vllm does not apply to serverless"),
        ("--engine vllm --streaming", "--streaming does not apply to vLLM"),
        ("--engine vllm --workers 2", "--workers does not apply to vLLM"),
        ("--engine vllm --code .", "--code does not apply to vLLM"),
        ("--engine vllm --instance-type ml.g7e.12xlarge", "Give --env SM_VLLM_TENSOR_PARALLEL_SIZE=N"),
        ("--engine vllm --env SM_VLLM_TENSOR_PARALLEL_SIZE=all", "must be a number of GPUs"),
        ("--min-instances 0 --no-component", "Only an inference component"),
        ("--min-instances 3 --max-instances 2", "is above --max-instances"),
        ("--mode serverless --instance-type ml.m5.large", "--instance-type does not apply to serverless"),
        ("--mode serverless --network-isolation", "--network-isolation does not apply"),
        ("--mode serverless --memory 3000", "must be one of (1024,"),
        ("--mode async --streaming", "--streaming does not apply to async"),
        ("--memory 2048", "--memory does not apply to realtime"),
        ("--streaming --image-uri x", "give only one"),
        ("--subnet subnet-1", "needs both"),
        ("--subnet subnet-1 --security-group sg-1", "two availability zones"),
        ("--tag sagegen:name=x", "reserved"),
        ("--tag team=a,b", "letters, digits"),
        ("--tag team", "takes KEY=VALUE"),
        ("--env HF_MODEL_ID=gpt2", "skip the bundle"),
        (f"--env LONG={'x' * 1025}", "1,024 bytes"),
        ("--test-body {", "takes JSON"),
    ],
)
def test_a_mistake_is_named_before_the_model_is_even_looked_for(cloud, flags, message):
    said = run("deploy", "no/such/folder", "--name", "demo", "--role", ROLE, *flags.split(), status=1).err
    assert message in said
    assert cloud.changes(s3=True) == []


@pytest.mark.parametrize("variable", [f"HF_TOKEN={TOKEN}", f"NOTE=use {TOKEN}", TOKEN, f"{TOKEN}=1"])
def test_a_hub_token_is_refused_without_being_repeated(deploy, variable):
    assert TOKEN not in deploy("v1", "--env", variable, status=1).err


@pytest.mark.parametrize(
    ("flag", "name", "secret"),
    [
        ("--env", "DB_PASS", "hunter2"),
        ("--env", "SIGNING_KEY", "hunter2"),
        ("--env", "PIP_INDEX_URL", "https://me:hunter2@pypi.example/simple"),
        ("--env", "NOTE", "glpat-" + "k3Xv9QmT2bLw7RzN4pYc"),
        ("--tag", "note", "AKIA" + "A1B2" * 4),
        ("--tag", "note", TOKEN),
    ],
)
def test_other_secrets_are_refused_without_being_repeated(deploy, flag, name, secret):
    said = deploy("v1", flag, f"{name}={secret}", "--dry-run", status=1).err
    assert "looks like a secret" in said and secret not in said


def test_a_variable_that_only_sounds_like_a_secret_is_taken(deploy):
    variables = (
        "MAX_NEW_TOKENS=64", "USE_AUTH_TOKEN=false", "DB_SECRET=arn:aws:secretsmanager:us-east-1:1:secret:db",
        "GOOGLE_APPLICATION_CREDENTIALS=/opt/ml/key.json", "TASK=ask-about-everything-in-the-whole-world",
    )  # fmt: skip
    printed = deploy("v1", *(word for each in variables for word in ("--env", each)), "--dry-run").out
    assert all(each.partition("=")[2] in printed for each in variables)


def test_a_hub_token_in_the_shell_goes_nowhere(cloud, deploy, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    result = deploy()
    assert TOKEN not in result.out + result.err + repr(cloud.calls) + run("logs", "demo").out
    assert not any(TOKEN.encode() in data for data in cloud.endpoint("demo").container.files.values())


def test_a_misspelled_python_option_gets_the_nearest(cloud):
    with pytest.raises(sagegen_deploy.DeployError, match="Did you mean 'instance_type'"):
        sagegen_deploy.deploy("x", name="demo", instancetype="ml.m5.large")


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        (("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), "No AWS credentials"),
        (("AWS_DEFAULT_REGION",), "Give --region"),
    ],
)
def test_missing_credentials_and_region(deploy, monkeypatch, variables, message):
    for variable in variables:
        monkeypatch.delenv(variable)
    assert message in deploy(status=1).err


def test_expired_credentials(cloud, deploy):
    def expire(call):
        raise Refusal("The security token included in the request is expired", "ExpiredTokenException")

    cloud.before = expire
    assert "renew them" in deploy(status=1).err


def test_a_bucket_in_another_region(cloud, deploy):
    cloud.client("s3").create_bucket(
        Bucket="far", CreateBucketConfiguration={"LocationConstraint": "eu-west-1"}
    )
    assert "is in eu-west-1" in deploy("v1", "--bucket", "far", status=1).err


def test_a_role_that_sagemaker_cannot_assume(cloud, deploy):
    trust = {
        "Statement": [
            {"Effect": "Allow", "Action": "sts:AssumeRole", "Principal": {"Service": "ec2.amazonaws.com"}}
        ]
    }
    cloud.client("iam").create_role(RoleName="web", AssumeRolePolicyDocument=json.dumps(trust))
    assert "trust policy" in deploy("v1", "--role", "web", status=1).err


def role_of_dry_run(tmp_path, *flags):
    result = run("deploy", echo(tmp_path), "--name", "demo", "--dry-run", "--json", *flags)
    return result.planned("CreateModel")["ExecutionRoleArn"]


def test_the_role_is_found_by_name_in_studio_and_in_a_notebook(cloud, tmp_path, monkeypatch):
    monkeypatch.setattr(studio, "METADATA", metadata := tmp_path / "resource-metadata.json")
    assert "Give --role" in run("deploy", echo(tmp_path), "--name", "demo", status=1).err
    assert role_of_dry_run(tmp_path, "--role", "sagemaker-execution") == ROLE

    metadata.write_text(json.dumps({"ExecutionRoleArn": ROLE}))
    assert role_of_dry_run(tmp_path) == ROLE

    metadata.unlink()
    keys = cloud.client("sts").assume_role(RoleArn=ROLE, RoleSessionName="SageMaker")["Credentials"]
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", keys["AccessKeyId"])
    assert role_of_dry_run(tmp_path) == ROLE


def test_a_notebook_instances_role_is_found_without_iam(cloud, tmp_path, monkeypatch):
    monkeypatch.setattr(studio, "METADATA", metadata := tmp_path / "resource-metadata.json")
    metadata.write_text(json.dumps({"ResourceName": "mine"}))
    cloud.permits = lambda action: action != "iam:GetRole"
    assert "Give --role" in run("deploy", echo(tmp_path), "--name", "demo", status=1).err
    cloud.sagemaker.notebooks["mine"] = ROLE
    assert role_of_dry_run(tmp_path) == ROLE


def test_a_role_may_be_used_without_the_right_to_read_it(cloud, tmp_path):
    cloud.permits = lambda action: action != "iam:GetRole"
    assert role_of_dry_run(tmp_path, "--role", ROLE) == ROLE


@pytest.mark.parametrize(
    "action", ["sagemaker:DescribeEndpoint", "s3:ListBucket", "s3:PutObject", "iam:PassRole"]
)
def test_a_missing_permission_is_named(cloud, deploy, action):
    cloud.permits = lambda asked: asked != action
    assert f"lack the permission {action}" in deploy(status=1).err
    assert cloud.endpoint("demo") is None


def test_a_dry_run_needs_no_credentials(cloud, tmp_path, monkeypatch):
    for variable in [name for name in os.environ if name.endswith(("_KEY_ID", "_ACCESS_KEY", "_REGION"))]:
        monkeypatch.delenv(variable)
    flags = ("--instance-type", "ml.g5.xlarge", "--mode", "async", "--tag", "team=a")
    calls = spawn("deploy", echo(tmp_path), "--name", "demo", *flags, *OFFLINE).json
    assert cloud.calls == []
    assert [(call["service"], call["operation"]) for call in calls[:3]] == [
        ("sagemaker", "CreateModel"), ("sagemaker", "CreateEndpointConfig"), ("sagemaker", "CreateEndpoint"),
    ]  # fmt: skip
    for call in calls:
        check_call(**call)
    assert calls[0]["params"]["PrimaryContainer"]["Image"] == (
        "692866216735.dkr.ecr.eu-south-1.amazonaws.com/huggingface-pytorch-inference:"
        "2.6.0-transformers5.5.3-gpu-py312-cu124-ubuntu22.04"
    )
    assert (
        calls[1]["params"]["ProductionVariants"][0]["InferenceAmiVersion"]
        == "al2023-ami-sagemaker-inference-gpu-4-1"
    )
    assert all({"Key": "team", "Value": "a"} in call["params"]["Tags"] for call in calls[:3])


@pytest.mark.integration
def test_a_dry_run_prints_the_calls_that_a_real_run_makes(cloud, deploy):
    for version, flags in (("v1", ("--max-instances", 2)), ("v2", ("--instance-type", "ml.m5.xlarge"))):
        cloud.calls.clear()
        planned = deploy(version, *flags, "--dry-run", "--json").json
        assert cloud.changes(s3=True) == []
        deploy(version, *flags)
        made = [vars(call) for call in cloud.calls if call.changes and call.service != "s3"]
        planned = [call for call in planned if call["service"] != "s3"]
        assert [call for call in made if call in planned] == planned
        assert {call["operation"] for call in made if call not in planned} <= {
            "AddTags",
            "DeleteAlarms",
            "DeleteModel",
            "DeleteEndpointConfig",
        }
    assert "No call is needed" in deploy("v2", "--dry-run").err


def test_the_default_bucket_is_created_in_the_region(cloud, deploy):
    first = deploy("v1", "--region", "eu-west-1", "--dry-run", "--json").json[0]
    assert first["params"] == {
        "Bucket": f"sagemaker-eu-west-1-{ACCOUNT}",
        "CreateBucketConfiguration": {"LocationConstraint": "eu-west-1"},
    }
    assert f"s3://{BUCKET}/sagegen/bundles/demo/" in deploy("v1", "--dry-run").err


def test_the_oldest_boto3_allowed_knows_the_batch_ami():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    (boto3,) = (each for each in map(Requirement, project["dependencies"]) if each.name == "boto3")
    assert "1.37.22" not in boto3.specifier  # the last without TransformAmiVersion


def test_the_registries_are_the_sdks():
    table = distribution("sagemaker").locate_file("sagemaker/image_uri_config/pytorch.json")
    known = {}
    for version in json.loads(table.read_text())["inference"]["versions"].values():
        known |= version["registries"]
    assert {region: account for region, account in known.items() if "-iso" not in region} == images.REGISTRIES
    assert images.stock_image("cn-north-1", gpu=False).startswith(
        "727897471807.dkr.ecr.cn-north-1.amazonaws.com.cn/"
    )


@pytest.mark.parametrize(
    "params",
    [
        {"ModelName": "a_b"},
        {"ModelName": "a" * 64},
        {"ModelName": "a", "Colour": "red"},
        {"ModelName": "a", "PrimaryContainer": {"Environment": {"A": 1}}},
        {"ModelName": "a", "PrimaryContainer": {"Mode": "Other"}},
        {},
    ],
)
def test_the_stand_in_refuses_what_the_service_model_does(params):
    with pytest.raises(Refusal):
        check_call("sagemaker", "CreateModel", params)


def test_a_model_that_only_its_handler_can_load_is_deployed_unsized_on_the_image_for_its_pin(tmp_path):
    files = {
        "handler.py": "class EndpointHandler: ...",
        "model.pt": "x",
        "requirements.txt": "transformers<5",
    }
    flags = ("deploy", put(tmp_path, files), "--name", "demo", *OFFLINE)
    assert "Give --instance-type: sagegen cannot read this model" in run(*flags, status=1).err
    assert "Give --memory" in run(*flags, "--mode", "serverless", status=1).err
    done = run(*flags, "--instance-type", "ml.g5.xlarge")
    assert "ml.g5.xlarge: the fit is unchecked" in done.err
    container = done.planned("CreateModel")["PrimaryContainer"]
    assert container["Environment"]["SAGEMAKER_MODEL_SERVER_WORKERS"] == "1"
    known = {"version": "4.49.0", "base_framework_version": "pytorch2.6.0", "image_scope": "inference"}
    assert container["Image"] == image_uris.retrieve(
        "huggingface", "eu-south-1", py_version="py312", instance_type="ml.g5.xlarge", **known
    )


@pytest.mark.parametrize(
    ("pin", "flags", "message"),
    [
        ("==4.40.2", (), "toolkit does not start with transformers==4.40.2.*--streaming"),
        ("<4.34", ("--streaming",), "no wheel for Python 3.12.*python:3.11-slim"),
    ],
)
def test_a_pin_that_the_image_cannot_start_with_is_refused(tmp_path, pin, flags, message):
    folder = put(echo(tmp_path), {"code/requirements.txt": f"transformers{pin}"})
    assert re.search(message, run("deploy", folder, "--name", "demo", *OFFLINE, *flags, status=1).err)
    assert run("deploy", folder, "--name", "demo", *OFFLINE, "--image-uri", "example.com/mine").json
    assert "toolkit does not start" in run("package", folder, "-o", tmp_path / "out").err


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (("model", "--region", "us-est-1"), "Did you mean 'us-west-1'"),
        (("model", "--instance-type", "g5.xlarge"), "Did you mean 'ml.g5.xlarge'"),
        (("model", "--mode", "serverless", "--workers", 2), "--workers does not apply"),
        (("model", "--engine", ""), "--engine must be sagegen or vllm"),
        (("--engine", ""), "--engine must be sagegen or vllm"),
    ],
)
def test_a_mistake_that_no_endpoint_could_make_right_needs_no_call(cloud, flags, reason):
    assert reason in run("deploy", *flags, "--name", "demo", status=1).err
    assert cloud.calls == []
