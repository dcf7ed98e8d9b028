import os
import shutil
import tempfile

import psutil
import pytest

from support.server import wait_for
from support.toolkit import ENGINE_MODULE, running, session


@pytest.fixture(scope="module", autouse=True)
def temp():
    """The temporary folder of these tests' workers, so that they meet no other engine."""
    with tempfile.TemporaryDirectory(prefix="shared") as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("TMPDIR", folder)
        patch.setattr(tempfile, "tempdir", folder)
        patch.setenv("SAGEMAKER_MODEL_SERVER_WORKERS", "4")
        patch.setenv("SAGEGEN_KERNELS", "torch")  # every engine here would compile or load numba's
        yield folder


@pytest.fixture
def model(tiny_t5, tmp_path):
    """A copy of the tiny model, which therefore gets an engine of its own."""
    return shutil.copytree(tiny_t5, tmp_path / "model")


@pytest.fixture
def engines():
    """Gives the engines that this process has started since the test began. All must be gone at its end."""

    def own():
        found = session(os.getsid(0), f"-m {ENGINE_MODULE}")
        return [engine for engine in found if engine in psutil.Process().children()]

    before = own()
    yield lambda: [engine for engine in running(own()) if engine not in before]
    wait_for(lambda: set(own()) <= set(before))
