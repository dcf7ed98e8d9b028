"""A further kind of container is one class, and one line in the registry."""

import pytest

from sagegen_deploy.aws import containers
from sagegen_deploy.aws.arguments import EndpointOptions
from sagegen_deploy.aws.client import Account, DeployError
from sagegen_deploy.aws.containers import Container, Image
from sagegen_deploy.aws.endpoint.create_or_update import Deployment
from sagegen_deploy.aws.endpoint.decide import decide_deployment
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


def deployment(model, engine, **given):
    options = EndpointOptions.parse(model=model, name="demo", role=ROLE, **given)
    account = Account()
    spec = decide_deployment(account, options.model_copy(update={"engine": engine}), dry_run=True)
    return Deployment(account, spec)


def test_a_dry_run_has_its_image_and_its_variables(model):
    calls = deployment(model, "toy", bucket="models", settings={"max_batch_size": 4}, env={"A": "b"}).calls()
    assert [call.operation for call in calls] == ["CreateModel", "CreateEndpointConfig", "CreateEndpoint"]
    container = calls[0].params["PrimaryContainer"]
    assert container["Image"] == IMAGE
    assert container["Environment"] == {"A": "b", "TOY_BATCH": "4"}


def test_an_update_keeps_it(model, no_containers):
    assert deployment(model, "toy").run() == "created"
    assert "No call is needed" in run("deploy", model, "--name", "demo", "--dry-run").err
    moved = run("deploy", "--name", "demo", "--instance-type", "ml.m5.xlarge", "--dry-run", "--json")
    (variant,) = moved.planned("CreateEndpointConfig")["ProductionVariants"]
    assert variant["ModelName"] == run("status", "demo", "--json").json["model"]


def test_the_registry_gives_the_engines_and_a_container_refuses_what_it_cannot_use(model):
    with pytest.raises(DeployError, match=r"must be sagegen or toy or vllm.*Did you mean 'vllm'"):
        deployment(model, "vlm", bucket="models")
    with pytest.raises(DeployError, match="--workers does not apply to the toy"):
        deployment(model, "toy", bucket="models", workers=2)
