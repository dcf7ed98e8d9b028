"""`deploy` starts the bundle on this machine, and sends its test request, before it uploads anything."""

import pytest

from support import adapters, checkpoints
from support.cloud import ROLE
from support.cloud.commands import echo, run

pytestmark = pytest.mark.usefixtures("trials")
ASKS = "def model_fn(model_dir): ...\ndef predict_fn(data, model): return data['ask']"


@pytest.fixture
def deploy_script(cloud, tmp_path, no_containers):
    def deploy(text, *flags, status=0):
        model = checkpoints.put(echo(tmp_path), {"code/inference.py": text})
        return run("deploy", model, "--name", "demo", "--role", ROLE, *flags, status=status).err

    return deploy


def test_a_script_that_takes_another_body_is_not_uploaded(cloud, deploy_script):
    said = deploy_script(ASKS, status=1)
    assert "KeyError" in said and "--test-body" in said and "--no-trial" in said
    assert cloud.changes(s3=True) == []
    assert "On this machine, a test request was answered" in deploy_script(
        ASKS, "--test-body", '{"ask": "?"}'
    )
    assert "this machine" not in deploy_script(ASKS, "--test-body", '{"ask": "?"}')  # nothing is to start


def test_a_model_that_does_not_start_is_not_uploaded_unless_the_trial_is_skipped(
    cloud, deploy, no_containers
):
    assert "the weights are cursed" in deploy("dead", status=1).err
    assert cloud.changes(s3=True) == []
    deploy("dead", "--no-trial")


@pytest.mark.parametrize(
    "line",
    [
        "import only_in_the_image",
        "open('/opt/ml/model/labels.json')",
        "raise AssertionError('Torch not compiled with CUDA enabled')",
        "import boto3; boto3.client('sts').get_caller_identity()",
    ],
)
def test_what_only_the_endpoint_has_is_no_fault(cloud, deploy_script, line):
    assert "The trial shows nothing" in deploy_script(f"def model_fn(model_dir):\n    {line}")
    assert cloud.endpoint("demo")


def test_the_script_gets_the_endpoint_s_variables_and_a_copy_of_its_files(
    deploy_script, tmp_path, monkeypatch
):
    monkeypatch.setenv("SAGEGEN_API_KEY", "for a server of my own")
    text = """
import os
def model_fn(model_dir): open(f"{model_dir}/config.json", "a").write(" ")
def predict_fn(data, model): return os.environ["LEVEL"]
"""
    assert "was answered: debug" in deploy_script(text, "--env", "LEVEL=debug").replace('"', "")
    assert (tmp_path / "v1/config.json").read_text().endswith("}")


def test_a_model_too_large_for_this_machine_is_not_tried(deploy_script, monkeypatch):
    monkeypatch.setattr("sagegen_deploy.aws.runtime.trial._free_memory", lambda: 2**20)
    assert "too little free memory" in deploy_script(ASKS)


@pytest.mark.integration
def test_the_engine_is_tried_with_its_adapters_even_for_a_gpu(cloud, tiny_llama, tmp_path, no_containers):
    flags = (
        "--instance-type",
        "ml.g5.xlarge",
        "--adapter",
        f"sql={adapters.save(tmp_path / 'a', tiny_llama)}",
    )
    said = run("deploy", tiny_llama, "--name", "demo", "--role", ROLE, *flags).err
    assert "On this machine, a test of the adapter sql was answered" in said
