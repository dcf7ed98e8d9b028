"""Create, invoke, update, roll back and delete, through nothing but the command and boto3.

`make test-aws` runs this on a real account, which is billed. The stand-in runs the two main stories too,
so that they are known to work.
"""

import os
import time
import uuid
from contextlib import contextmanager

import boto3
import pytest
from openai import OpenAI

from sagegen.launcher.start import METRICS
from sagegen.server.cloudwatch import UNITS
from sagegen_deploy import Endpoint
from support import FLAN, adapters, checkpoints
from support.cloud import ROLE
from support.cloud.commands import run, spawn

BROKEN = "def predict_fn(data, model):\n    raise RuntimeError('this version is broken')\n"
PROMPT = "Translate to German: Good morning."
LONGER, SHORTER = (("--set", f"parameters.max_new_tokens={count}") for count in (16, 2))


@contextmanager
def endpoint(model, role):
    """Gives a new name and its deploy command, and checks that nothing is left of it afterwards."""
    name = f"sagegen-test-{uuid.uuid4().hex[:8]}"
    try:
        yield name, ("deploy", model, "--name", name, "--role", role, "--json")
        bucket = run("status", name, "--json").json["bundle"].split("/")[2]
    finally:
        run("delete", name)
    sagemaker = boto3.client("sagemaker")
    assert sagemaker.list_endpoints(NameContains=name)["Endpoints"] == []
    assert sagemaker.list_inference_components(EndpointNameEquals=name)["InferenceComponents"] == []
    assert sagemaker.list_endpoint_configs(NameContains=name)["EndpointConfigs"] == []
    assert sagemaker.list_models(NameContains=name)["Models"] == []
    alarms = [f"sagegen-{kind}-{name}" for kind in ("5xx", "errors", "wake")]
    assert boto3.client("cloudwatch").describe_alarms(AlarmNames=alarms)["MetricAlarms"] == []
    for kind in ("bundles", "adapters"):
        assert (
            boto3.client("s3").list_objects_v2(Bucket=bucket, Prefix=f"sagegen/{kind}/{name}/")["KeyCount"]
            == 0
        )


def releases(model, role, tmp_path, aws):
    with endpoint(model, role) as (name, deploy):
        created = spawn(*deploy, *LONGER, "--min-instances", 2, "--max-instances", 3)
        assert (created.json["outcome"], created.json["autoscaling"]) == ("created", {"min": 2, "max": 3})
        assert "in sagegen's server" in created.err and "Price: " in created.err
        first = run("invoke", name, PROMPT).out
        assert first.strip() and run("invoke", name, PROMPT, "--stream").out == first
        assert "top_p" in run("invoke", name, PROMPT, "-p", "top_p=7", status=1).err
        assert name in run("list").out
        handle = Endpoint(name)
        chat = OpenAI(base_url=handle.openai_url, api_key=handle.token).chat.completions
        assert chat.create(model=name, messages=[{"role": "user", "content": PROMPT}]).usage.completion_tokens

        assert run(*deploy, *SHORTER, "--canary", 50).json["outcome"] == "updated"
        second = run("invoke", name, PROMPT).out
        assert len(second) < len(first)
        assert run(*deploy, *SHORTER).json["outcome"] == "unchanged"

        broken = checkpoints.put(tmp_path / "broken", {"inference.py": BROKEN})
        assert "on its earlier config" in run(*deploy, *SHORTER, "--code", broken, "--rolling", status=1).err
        assert run("invoke", name, PROMPT).out == second
        status = run("rollback", name, "--json").json
        assert run("invoke", name, PROMPT).out == first and status["last_hour"]["calls"]
        assert run("logs", name).out
        aws.check_metrics(name)


def components(model, role, tmp_path, aws):
    with endpoint(model, role) as (name, deploy):
        run(*deploy, *LONGER, "--min-instances", 0)
        first = run("invoke", name, PROMPT).out
        run("adapter", "add", name, "tuned", adapters.save(tmp_path / "tuned", model))
        tuned = run("invoke", name, PROMPT, "-p", "adapter_id=tuned").out
        assert tuned != first
        aws.scale_to_zero(name)
        woken = run("invoke", name, PROMPT, "-p", "adapter_id=tuned")
        assert woken.out == tuned and "has no instance running" in woken.err
        assert "the adapter tuned was answered" in run(*deploy, *SHORTER).err
        run("rollback", name)
        assert run("invoke", name, PROMPT).out == first and run("logs", name).out


class RealAccount:
    pause = 15

    def scale_to_zero(self, name):
        sagemaker, named = boto3.client("sagemaker"), {"InferenceComponentName": name}
        sagemaker.update_inference_component_runtime_config(**named, DesiredRuntimeConfig={"CopyCount": 0})
        while sagemaker.describe_inference_component(**named)["InferenceComponentStatus"] == "Updating":
            time.sleep(self.pause)

    def check_metrics(self, name):
        dimensions = [{"Name": "EndpointName", "Value": name}]
        found = boto3.client("cloudwatch").list_metrics(Namespace="sagegen", Dimensions=dimensions)["Metrics"]
        assert {each["MetricName"] for each in found} == UNITS.keys()


class StandIn(RealAccount):
    pause = 0

    def __init__(self, cloud):
        self.cloud = cloud

    def check_metrics(self, name):
        """CloudWatch would make them from the log."""
        assert self.cloud.endpoint(name).container.variables[METRICS] == name


@pytest.mark.aws
@pytest.mark.timeout(3 * 3600)
@pytest.mark.parametrize("story", [releases, components])
def test_on_a_real_account(story, tmp_path):
    story(FLAN, real_role(), tmp_path, RealAccount())


@pytest.mark.integration
@pytest.mark.parametrize("story", [releases, components])
def test_on_the_stand_in(story, cloud, tiny_t5, tmp_path):
    story(tiny_t5, ROLE, tmp_path, StandIn(cloud))
    assert cloud.everything() == []


@pytest.mark.aws
@pytest.mark.timeout(3600)
def test_a_stack_on_a_real_account(tmp_path):
    name, stacks = f"sagegen-test-{uuid.uuid4().hex[:8]}", boto3.client("cloudformation")
    template = tmp_path / "template.json"
    try:
        run(
            "deploy",
            FLAN,
            "--name",
            name,
            "--role",
            real_role(),
            "--export",
            "cloudformation",
            "-o",
            template,
        )
        stacks.create_stack(StackName=name, TemplateBody=template.read_text())
        stacks.get_waiter("stack_create_complete").wait(StackName=name)
        assert run("invoke", name, PROMPT).out.strip()
    finally:
        stacks.delete_stack(StackName=name)
        stacks.get_waiter("stack_delete_complete").wait(StackName=name)
        run("delete", name)


@pytest.mark.aws
@pytest.mark.timeout(3600)
@pytest.mark.parametrize(("engine", "sign"), [("sagegen", "device cuda"), ("vllm", "was answered")])
def test_a_gpu_on_a_real_account(engine, sign):
    if not (types := os.environ.get("TEST_AWS_GPU")):
        pytest.skip(
            "Set TEST_AWS_GPU to instance types that you have a quota for, such as ml.g6.xlarge,ml.g5.xlarge"
        )
    with endpoint("HuggingFaceTB/SmolLM2-360M-Instruct", real_role()) as (name, deploy):
        assert sign in run(*deploy, "--engine", engine, "--instance-type", types).err
        assert "Paris" in run("invoke", name, "What is the capital of France?", "--chat", "--stream").out


def real_role():
    if not (role := os.environ.get("TEST_AWS_ROLE")):
        pytest.fail("Set TEST_AWS_ROLE to the ARN of a SageMaker execution role. This test is billed.")
    return role
