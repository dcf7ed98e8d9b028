"""A GPU instance must use its GPU, and `deploy` says what answered."""

from dataclasses import replace

import pytest

import sagegen
from sagegen.protocol import attributes
from support.cloud import ROLE
from support.cloud.commands import answer, run, why_not_cuda

GPU = ("--instance-type", "ml.g5.xlarge")
DEMO = ("--name", "demo", "--role", ROLE)

ON_THE_CPU = """
import sagegen

def model_fn(model_dir):
    return sagegen.load(model_dir, device="cpu", runner="general")
"""
OWN_ATTRIBUTES = """
import json

HEADER = "X-Amzn-SageMaker-Custom-Attributes"

def transform_fn(model, body, content_type, accept, context):
    trace = json.loads(context.get_request_header(0, HEADER) or "null")
    context.set_response_header(0, HEADER, f"trace {trace}")
    return "{}"

def model_fn(model_dir):
    return None
"""


def code(folder, script):
    (folder / "code").mkdir()
    (folder / "code/inference.py").write_text(script)
    return "--code", folder / "code"


@pytest.mark.parametrize(
    ("flags", "device"),
    [
        (GPU, "cuda"),
        ((*GPU, "--streaming"), "cuda"),
        ((*GPU, "--mode", "async"), "cuda"),
        (("--instance-type", "ml.m5.large"), None),
        (("--mode", "serverless"), None),
        (("--instance-type", "ml.g5.12xlarge", "--set", "device=cuda:1"), None),  # a variable would beat it
        ((*GPU, "--env", "SAGEGEN_DEVICE=auto"), "auto"),
    ],
)
def test_only_a_gpu_instance_with_no_device_of_the_users_requires_cuda(deploy, flags, device):
    model = deploy("v1", *flags, "--dry-run", "--json").planned("CreateModel")
    assert model["PrimaryContainer"]["Environment"].get("SAGEGEN_DEVICE") == device


def test_the_container_is_told_to_check_a_model_fn_that_should_share_the_engine(tiny_t5, tmp_path, cloud):
    flags = code(tmp_path, "import sagegen as sg\ndef model_fn(folder): return sg.load(folder)")
    model = run("deploy", tiny_t5, *DEMO, *GPU, *flags, "--dry-run", "--json").planned("CreateModel")
    variables = model["PrimaryContainer"]["Environment"]
    assert variables["SAGEMAKER_MODEL_SERVER_WORKERS"] == "21"
    assert variables["EXPECT_SAGEGEN_SHARED_ENGINE"] == "1"


def test_an_update_to_a_gpu_that_does_not_work_says_why_and_is_rolled_back(deploy, tiny_t5):
    reason = why_not_cuda(tiny_t5)
    assert "Served by: the script's own model" in deploy("v1").err
    said = run("deploy", tiny_t5, *DEMO, *GPU, "--allow-removal", status=1).err
    assert "rolled back" in said and reason in said
    assert answer() == "v1 hi"


def test_a_batch_job_on_a_gpu_that_does_not_work_says_why(cloud, tiny_t5):
    reason = why_not_cuda(tiny_t5)
    cloud.client("s3").create_bucket(Bucket="data")
    cloud.client("s3").put_object(Bucket="data", Key="in/a.txt", Body="Hello\n")
    places = ("--input", "s3://data/in/", "--output", "s3://data/out", "--role", ROLE)
    assert reason in run("transform", tiny_t5, *places, *GPU, status=1).err


def test_the_requirement_follows_the_instance_through_updates(cloud, deploy):
    def device():
        return cloud.endpoint("demo").container.variables.get("SAGEGEN_DEVICE")

    deploy("v1", *GPU, "--env", "SAGEGEN_DEVICE=auto")
    run("deploy", "--name", "demo", "--unset-env", "SAGEGEN_DEVICE")
    assert device() == "cuda"
    deploy("v1", "--instance-type", "ml.m5.large")
    assert device() is None


def test_a_scripts_own_device_wins_and_is_reported_with_the_notes(cloud, tiny_t5, tmp_path):
    said = run("deploy", tiny_t5, *DEMO, *GPU, *code(tmp_path, ON_THE_CPU)).err
    with sagegen.load(tiny_t5, device="cpu", runner="general") as model:
        facts, notes = f"device cpu, precision float32, runner {model.info.runner}", model.info.notes
    facts += ", in sagegen's server"
    assert notes and f"Served by: {'; '.join((facts, *notes))}\n" in said


def test_a_script_keeps_the_custom_attributes_for_itself(deploy, tmp_path):
    said = deploy("v1", *code(tmp_path, OWN_ATTRIBUTES)).err
    assert "cannot say which server, device" in said and "Served by" not in said


def test_any_note_fits_sagemakers_header(tiny_t5):
    with sagegen.load(tiny_t5, kernels="torch") as model:
        text = attributes.answer(replace(model.info, notes=("gcc:\r\n‘x’\x1b failed", "long " * 300)))
    assert "; gcc: ?x?? failed; long" in text and len(text) == 1024 and text.endswith("...")
