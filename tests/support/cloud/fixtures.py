"""Fixtures for a conftest.py to import. `cloud` needs `running_cloud` beside it."""

import os

import pytest

from support.cloud import Cloud, docker


@pytest.fixture(scope="session")
def running_cloud():
    cloud = Cloud()
    yield cloud
    cloud.close()


@pytest.fixture
def cloud(running_cloud, monkeypatch, request):
    """An empty account, which boto3 reaches in this process and in its children."""
    running_cloud.reset()
    monkeypatch.setenv("AWS_ENDPOINT_URL", running_cloud.url)
    if "trials" not in request.fixturenames:  # a trial would start each model twice, and stop the bad ones
        monkeypatch.setattr("sagegen_deploy.aws.endpoint.create_or_update.try_here", lambda *_: None)
    yield running_cloud
    assert not running_cloud.faults, running_cloud.faults[0]


@pytest.fixture
def docker_calls(tmp_path, monkeypatch):
    """Puts a stand-in `docker` on the PATH, and gives the file of its calls."""
    (folder := tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
    return docker.install(folder)
