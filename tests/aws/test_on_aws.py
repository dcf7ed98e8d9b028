"""Create, invoke, update, roll back and delete, through nothing but the command and boto3.

`make test-aws` runs this on a real account, which is billed. The stand-in runs the same story, so that the
test itself is known to work.
"""

import os
import uuid

import boto3
import pytest

from support import FLAN, checkpoints
from support.cloud import ROLE
from support.cloud.commands import spawn

BROKEN = "def predict_fn(data, model):\n    raise RuntimeError('this version is broken')\n"
PROMPT = "Translate to German: Good morning."


def story(model, role, tmp_path):
    name = f"sagegen-test-{uuid.uuid4().hex[:8]}"
    deploy = ("deploy", model, "--name", name, "--role", role, "--json")
    shorter = ("--set", "parameters.max_new_tokens=2")
    try:
        created = spawn(*deploy, "--set", "parameters.max_new_tokens=16", "--max-instances", 2).json
        assert (created["outcome"], created["autoscaling"]) == ("created", {"min": 1, "max": 2})
        first = spawn("invoke", name, PROMPT).out
        assert first.strip() and spawn("invoke", name, PROMPT, "--stream").out == first
        assert "top_p" in spawn("invoke", name, PROMPT, "-p", "top_p=7", status=1).err
        assert name in spawn("list").out

        assert spawn(*deploy, *shorter).json["outcome"] == "updated"
        second = spawn("invoke", name, PROMPT).out
        assert len(second) < len(first)
        assert spawn(*deploy, *shorter).json["outcome"] == "unchanged"

        broken = checkpoints.put(tmp_path / "broken", {"inference.py": BROKEN})
        assert "on its earlier config" in spawn(*deploy, "--code", broken, status=1).err
        assert spawn("invoke", name, PROMPT).out == second
        assert spawn("logs", name).out
    finally:
        spawn("delete", name)

    sagemaker, bucket = boto3.client("sagemaker"), created["bundle"].split("/")[2]
    assert sagemaker.list_endpoints(NameContains=name)["Endpoints"] == []
    assert sagemaker.list_endpoint_configs(NameContains=name)["EndpointConfigs"] == []
    assert sagemaker.list_models(NameContains=name)["Models"] == []
    assert (
        boto3.client("s3").list_objects_v2(Bucket=bucket, Prefix=f"sagegen/bundles/{name}/")["KeyCount"] == 0
    )


@pytest.mark.aws
@pytest.mark.timeout(3 * 3600)
def test_on_a_real_account(tmp_path):
    if not (role := os.environ.get("TEST_AWS_ROLE")):
        pytest.fail("Set TEST_AWS_ROLE to the ARN of a SageMaker execution role. This test is billed.")
    story(FLAN, role, tmp_path)


@pytest.mark.integration
def test_on_the_stand_in(cloud, tiny_t5, tmp_path):
    story(tiny_t5, ROLE, tmp_path)
    assert cloud.everything() == []
