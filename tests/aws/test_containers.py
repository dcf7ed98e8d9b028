"""A further kind of container is one class, and one line in the registry."""

import pytest

from sagegen_deploy.aws import containers
from sagegen_deploy.aws.containers import Container, Image
from support import checkpoints
from support.cloud import ROLE
from support.cloud.commands import run

LLAMA = {"model_type": "llama", "num_hidden_layers": 1, "hidden_size": 64, "num_attention_heads": 4}
IMAGE = "example.com/toy:1"


class Toy(Container):
    name = "the toy"
    engine = "toy"

    def default_image(self, workload):
        return Image(IMAGE)

    def is_default_image(self, uri, region):
        return uri == IMAGE

    def variables(self, workload):
        return {"TOY_BATCH": str(workload.bundle.source.settings.max_batch_size)}

    def recognises(self, image, variables):
        return "TOY_BATCH" in variables


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setattr(containers, "CONTAINERS", [Toy(), *containers.CONTAINERS])


@pytest.fixture
def model(tmp_path):
    return checkpoints.model(tmp_path / "model", {"config.json": LLAMA})


def deploy(model, *flags, status=0):
    return run("deploy", model, "--name", "demo", "--role", ROLE, *flags, status=status)


def test_a_dry_run_has_its_image_and_its_variables(model):
    flags = ("--bucket", "models", "--set", "max_batch_size=4", "--env", "A=b", "--dry-run", "--json")
    container = deploy(model, "--engine", "toy", *flags).planned("CreateModel")["PrimaryContainer"]
    assert container["Image"] == IMAGE
    assert container["Environment"] == {"A": "b", "TOY_BATCH": "4"}


def test_an_update_keeps_it(model, no_containers):
    deploy(model, "--engine", "toy")
    assert "No call is needed" in deploy(model, "--dry-run").err
    moved = run("deploy", "--name", "demo", "--instance-type", "ml.m5.xlarge", "--dry-run", "--json")
    (variant,) = moved.planned("CreateEndpointConfig")["ProductionVariants"]
    assert variant["ModelName"] == run("status", "demo", "--json").json["model"]


def test_the_registry_gives_the_engines_and_a_container_refuses_what_it_cannot_use(model):
    offline = ("--bucket", "models", "--dry-run")
    refusal = deploy(model, "--engine", "vlm", *offline, status=1).err
    assert "must be sagegen or toy or vllm" in refusal and "Did you mean 'vllm'" in refusal
    refusal = deploy(model, "--engine", "toy", "--workers", 2, *offline, status=1).err
    assert "--workers does not apply to the toy" in refusal
