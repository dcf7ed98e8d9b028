import huggingface_hub.constants
import pytest

from support.cloud import ROLE, commands
from support.cloud.fixtures import cloud, docker_calls, running_cloud  # noqa: F401


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", huggingface_hub.constants.HF_HOME)  # which would follow XDG_CACHE_HOME
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def deploy(cloud, tmp_path):  # noqa: F811
    """Deploys a version of the echo model as "demo"."""

    def run(version="v1", *flags, status=0, name="demo"):
        model = commands.echo(tmp_path, version)
        return commands.run("deploy", model, "--name", name, "--role", ROLE, *flags, status=status)

    return run


@pytest.fixture
def trials():
    """Deployments try their bundle on this machine first, as they do for users."""


@pytest.fixture
def no_containers(cloud, monkeypatch):  # noqa: F811
    """Deployments start nothing and send no request: for tests of what is stored, kept and deleted."""
    monkeypatch.setattr(cloud.sagemaker, "launch", lambda *_: "a container")
    for name in ("try_model", "try_adapters"):
        monkeypatch.setattr(f"sagegen_deploy.aws.endpoint.create_or_update.{name}", lambda *_: False)
