"""What `deploy` uploads and sets, under the real toolkit and model server of AWS's stock image."""

import contextlib

import pytest

import sagegen
import sagegen_deploy
from support.cloud import ROLE, Cloud
from support.cloud.commands import echo, run, why_not_cuda
from support.server import Url
from support.toolkit import require_java, running_toolkit

pytestmark = pytest.mark.integration


@contextlib.contextmanager
def stock_image(folder, variables):
    """Like SageMaker, this goes by /ping alone, which is 200 even when the model has failed to load."""
    workers = int(variables["SAGEMAKER_MODEL_SERVER_WORKERS"])
    with running_toolkit("huggingface", folder, workers=workers, env=variables, wait=False) as toolkit:
        toolkit.wait_for_log("Model server started")
        url = Url(toolkit.url)
        url.log_file = toolkit.log_file
        yield url


@pytest.fixture
def running_cloud():
    require_java()
    with contextlib.closing(Cloud(stock_image)) as cloud:
        yield cloud


def test_an_async_endpoint_takes_a_body_that_a_real_time_one_could_not(cloud, tiny_t5):
    with sagegen_deploy.deploy(tiny_t5, name="demo", role=ROLE, mode="async", workers=2) as endpoint:
        text = endpoint.predict("Hello", max_new_tokens=6)
        assert "".join(endpoint.stream("Hello", max_new_tokens=6)) == text
        assert (
            endpoint.predict({"ask": "Hello", "max_new_tokens": 6, "id": "x" * 7_000_000})["answer"] == text
        )
        with pytest.raises(sagegen.RequestError, match="top_p"):
            endpoint.predict("Hello", top_p=7)


def test_only_the_test_request_shows_that_a_model_did_not_load(cloud, tmp_path):
    said = run("deploy", echo(tmp_path, "dead"), "--name", "demo", "--role", ROLE, status=1).err
    assert "started, but its test request failed" in said and "the weights are cursed" in said
    assert cloud.endpoint("demo") is None


def test_a_gpu_instance_without_cuda_fails_with_the_shared_engines_reason(cloud, tiny_t5):
    reason, flags = why_not_cuda(tiny_t5), ("--name", "demo", "--role", ROLE, "--workers", 2)
    said = run("deploy", tiny_t5, *flags, "--instance-type", "ml.g5.xlarge", status=1).err
    assert f"its test request failed: {reason}" in said
    assert cloud.endpoint("demo") is None
    assert "Served by: device cpu, precision float32, runner t5 on" in run("deploy", tiny_t5, *flags).err
