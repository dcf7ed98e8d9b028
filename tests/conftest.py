"""Keeps every test away from AWS, and offers the tiny models that many of them share."""

import os
import re
from pathlib import Path

import pytest

os.environ.setdefault("TRITON_INTERPRET", "1")  # Triton reads it on import, which transformers can cause
if "PYTEST_XDIST_WORKER" in os.environ:  # each has a core; on shared ones, threads mostly wait for each other
    os.environ.setdefault("OMP_NUM_THREADS", "1")

GPU_TESTS = Path(__file__).parent / "kernels"


def pytest_configure(config):
    # Before any test module imports boto3 or the SDK; child processes inherit it.
    for name in [name for name in os.environ if name.startswith(("SAGEGEN_", "HF_TASK"))]:
        del os.environ[name]
    os.environ["OMP_WAIT_POLICY"] = "PASSIVE"  # tests and their servers share cores, so threads must not spin
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    os.environ["SAGEMAKER_USER_CONFIG_OVERRIDE"] = str(Path(__file__).parent / "support/sagemaker.yaml")
    # Compiling the secret scanner's rules takes seconds, and many tests move the cache that would keep them.
    os.environ.setdefault("KF_RULE_CACHE_DIR", str(Path.home() / ".cache/sagegen/tests/secret-rules"))
    if config.getoption("markexpr") == "aws":
        return
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(
        AWS_ACCESS_KEY_ID="testing",
        AWS_SECRET_ACCESS_KEY="testing",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_EC2_METADATA_DISABLED="true",
        AWS_ENDPOINT_URL="http://127.0.0.1:9",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    )


def pytest_ignore_collect(collection_path, config):
    """Collects only the GPU tests' folder for them, since a GPU machine lacks what the others import."""
    only_gpu_tests = re.fullmatch(r"(gpu|kernel)( and (not )?\w+)*", config.getoption("markexpr"))
    if only_gpu_tests and not collection_path.is_relative_to(GPU_TESTS):
        return True
    return None


@pytest.hookimpl(tryfirst=True)  # before `-m` chooses
def pytest_collection_modifyitems(items):
    lines = Path(__file__).with_name("slow.txt").read_text().splitlines()
    slow = re.compile("|".join(line for line in lines if line and not line.startswith("#")))
    for item in items:
        if item.get_closest_marker("gpu"):
            if not item.path.is_relative_to(GPU_TESTS):
                raise pytest.UsageError(f"{item.nodeid} would never run: GPU tests belong in {GPU_TESTS}.")
        elif slow.search(item.nodeid):
            item.add_marker("slow")


@pytest.fixture(
    params=[
        pytest.param("cpu", marks=pytest.mark.kernel),
        pytest.param("cuda", marks=[pytest.mark.kernel, pytest.mark.gpu]),
    ]
)
def device(request):
    """Triton's kernels run in its interpreter, or under `make test-gpu` on the GPU."""
    from benchmarks.interpreter import mend_interpreter

    interprets = os.environ["TRITON_INTERPRET"] == "1"
    assert (request.param == "cpu") == interprets, "a GPU needs TRITON_INTERPRET=0, which on_gpu.py sets"
    if interprets:
        mend_interpreter()
    return request.param


@pytest.fixture(scope="session")
def tiny_t5(tmp_path_factory):
    """The folder of a random two-layer T5 with flan-t5-small's tokenizer."""
    from support import tiny

    return tiny.save(tmp_path_factory.mktemp("tiny-t5"), "t5")


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    """The folder of a random two-layer Llama with SmolLM2's tokenizer and chat template."""
    from support import tiny

    return tiny.save(tmp_path_factory.mktemp("tiny-llama"), "llama")
