"""An update replaces a part whole, and loses no choice that only a flag made."""

import pytest

from sagegen_deploy.aws.containers.variables import ENDPOINT_NAME, WORKERS
from sagegen_deploy.aws.endpoint import adapters
from support import checkpoints
from support.checkpoints import put
from support.cloud import ROLE
from support.cloud.commands import run
from support.cloud.containers import fetch

pytestmark = pytest.mark.usefixtures("no_containers")

LLAMA = {"model_type": "llama", "num_hidden_layers": 1, "hidden_size": 64, "num_attention_heads": 4}
SCRIPT = "def predict_fn(data, model):\n    return 'mine'\n"


@pytest.fixture
def model(tmp_path):
    return checkpoints.model(tmp_path / "model", {"config.json": LLAMA})


def deploy(*arguments, status=0):
    return run("deploy", "--name", "demo", "--role", ROLE, *arguments, status=status)


def container(cloud):
    variant = cloud.sagemaker.config_of(cloud.endpoint("demo"))["ProductionVariants"][0]
    name = variant.get("ModelName") or cloud.component("demo").params["Specification"]["ModelName"]
    return cloud.sagemaker.get("Model", name).params["PrimaryContainer"]


def files(cloud, folder=""):
    names = fetch(cloud.client("s3"), container(cloud))
    return {name.removeprefix(folder) for name in names if name.startswith(folder) and "sagegen/" not in name}


def test_new_code_takes_the_place_of_the_deployed_code(cloud, model, tmp_path):
    put(model, {"code/labels.json": "{}"})
    script = f"{SCRIPT}open('labels.json')"
    code = put(tmp_path / "code", {"inference.py": script, "gone.py": "", "private.json": "", "prod.env": ""})
    deploy(model, "--code", put(code, {".sagegenignore": "!prod.env"}))
    assert {"gone.py", "private.json", "prod.env"} < files(cloud, "code/")
    (code / "gone.py").unlink()
    deploy("--code", put(code, {".sagegenignore": "private.json"}))
    ours = {"inference.py", "handler.py", "requirements.txt", ".sagegenignore"}
    assert files(cloud, "code/") - ours == {"labels.json"}


def test_a_tokenizer_is_replaced_whole_and_is_not_dropped_unasked(cloud, model, tmp_path):
    old = put(tmp_path / "old", {"tokenizer.json": {"mine": 1}, "chat_template.jinja": "old"})
    new = put(tmp_path / "new", {"spiece.model": "x", "tokenizer_config.json": {"chat_template": "new"}})
    deploy(model, "--set", f"tokenizer={old}")
    deploy("--set", f"tokenizer={new}")
    assert files(cloud, "tokenizer/") == {"spiece.model", "tokenizer_config.json"}
    deploy("--env", "FIRST_PASS=greedy")
    assert "\n  setting tokenizer\n" in deploy(model, "--env", "FIRST_PASS=greedy", status=1).err
    deploy(model, "--set", "tokenizer=", "--unset-env", "FIRST_PASS")
    assert files(cloud, "tokenizer/") == set()


def test_a_base_is_replaced_with_its_tokenizer_and_is_not_dropped_unasked(cloud, model, tmp_path):
    other = checkpoints.model(tmp_path / "other", {"config.json": LLAMA})
    put(model, {"chat_template.jinja": "old", "generation_config.json": {"top_k": 3}})
    adapter = checkpoints.adapter(tmp_path / "adapter", model)
    deploy(adapter)
    deploy("--set", f"base_model={other}")
    assert not [name for name in files(cloud) if "chat_template" in name or "generation" in name]
    assert "\n  setting base_model\n" in deploy(adapter, status=1).err


def test_a_model_is_replaced_whole(cloud, model, tmp_path):
    deploy(put(model, {"chat_template.jinja": "old"}))
    deploy("--set", f"model={checkpoints.model(tmp_path / 'other', {'config.json': LLAMA})}")
    assert "chat_template.jinja" not in files(cloud)


def test_a_count_of_workers_that_was_given_is_kept(cloud, model):
    deploy(model, "--server", "toolkit", "--workers", 3)
    deploy("--instance-type", "ml.m5.2xlarge")
    deploy("--server", "toolkit")
    assert container(cloud)["Environment"][WORKERS] == "3"
    assert "\n  --workers 3\n" in deploy(model, status=1).err
    assert "--set task=" in deploy("--unset-env", "HF_TASK", status=1).err


def test_a_bundle_is_scanned_only_when_it_is_uploaded(model, tmp_path, monkeypatch):
    code = put(tmp_path / "code", {"inference.py": f"password = '{'abc' + '123def'}'\n{SCRIPT}"})
    monkeypatch.chdir(put(tmp_path / "here", {".sagegenallow": "code/inference.py:1:password"}))
    deploy(model, "--code", code)
    monkeypatch.chdir(tmp_path)
    deploy("--instance-type", "ml.m5.2xlarge")
    assert "line 1: password" in deploy("--set", "max_queue=3", status=1).err


def test_an_earlier_server_gets_no_adapter_whose_defaults_it_would_ignore(
    cloud, model, tmp_path, monkeypatch
):
    monkeypatch.setattr(adapters, "try_adapters", lambda *_: None)
    monkeypatch.setattr(cloud.sagemaker, "_load", lambda *_: None)  # no container is there to load it
    deploy(put(model, {"chat_template.jinja": "same"}), "--component")
    del container(cloud)["Environment"][ENDPOINT_NAME]
    own = {"chat_template.jinja": "own", "generation_config.json": {"num_beams": 2}}
    said = run("adapter", "add", "demo", "a", checkpoints.adapter(tmp_path / "a", None, own), status=1).err
    assert "its own chat template, num_beams" in said
    run(
        "adapter",
        "add",
        "demo",
        "b",
        checkpoints.adapter(tmp_path / "b", None, {"chat_template.jinja": "same"}),
    )
