"""sagegen's server runs on the transformers that it is tested with, and the toolkit on the image's own."""

import contextlib
import json
import os
import subprocess
import sys
from dataclasses import replace
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from sagegen.launcher import start
from sagegen_deploy.bundle import requirements
from sagegen_deploy.bundle.stock_types import STOCK_TYPES
from support import ROOT, checkpoints, oracle, tiny
from support.cloud import ROLE, Cloud
from support.cloud.commands import echo, run
from support.environments import environment
from support.server import Url, wait_for

DEMO = ("--name", "demo", "--role", ROLE)
NEW_TYPE = "hyperclovax"
# The stock image has these for its own transformers, in versions that the tested one takes too.
IN_THE_IMAGE = {"filelock", "fsspec", "numpy", "packaging", "psutil", "pyyaml", "torch", "tqdm", "typer"}


def saved_as(folder, model_type, version="5.27.1"):
    config = {"model_type": model_type, "num_hidden_layers": 1, "hidden_size": 8}
    return checkpoints.put(echo(folder), {"config.json": config | {"transformers_version": version}})


def variables(model, *flags):
    planned = run("deploy", model, *DEMO, "--dry-run", "--json", *flags).planned("CreateModel")
    return planned["PrimaryContainer"]["Environment"]


def test_the_libraries_are_those_of_these_tests_and_lack_nothing():
    assert {name: metadata.version(name) for name in start.LIBRARIES} == start.LIBRARIES
    lines = (ROOT / "code/requirements.txt").read_text().splitlines()
    pinned = start.LIBRARIES | dict(line.split()[0].split("==") for line in lines if line[0] != "#")
    for name in start.LIBRARIES:
        for need in map(Requirement, metadata.requires(name) or ()):
            needed = canonicalize_name(need.name)
            if needed not in IN_THE_IMAGE and (not need.marker or need.marker.evaluate({"extra": ""})):
                assert pinned[needed] in need.specifier, (name, need)


def test_a_script_s_own_model_keeps_the_image_s_version_while_that_can_load_it(cloud, tiny_t5, tmp_path):
    assert start.TESTED in variables(tiny_t5)
    assert start.TESTED not in variables(tiny_t5, "--server", "toolkit")
    assert start.TESTED not in variables(saved_as(tmp_path, "llama"))
    assert start.TESTED not in variables(saved_as(tmp_path, "gemma4_text", "5.5.0.dev0"))
    assert start.TESTED not in variables(saved_as(tmp_path, "registered_by_the_script"))
    assert start.TESTED in variables(saved_as(tmp_path, NEW_TYPE))


@pytest.mark.parametrize(
    ("model_type", "cause"), [(NEW_TYPE, "lacks the model type"), ("gemma4_text", "saves it")]
)
def test_where_the_image_s_version_must_serve_a_model_that_it_cannot_load_is_refused(
    cloud, tmp_path, model_type, cause
):
    model = saved_as(tmp_path, model_type)
    said = run("deploy", model, *DEMO, "--server", "toolkit", status=1).err
    assert cause in said and "--server sagegen" in said
    checkpoints.put(model, {"code/requirements.txt": "transformers==5.5.3"})
    said = run("deploy", model, *DEMO, status=1).err
    assert cause in said and "transformers==5.5.3" in said
    assert cloud.changes(s3=True) == []


@contextlib.contextmanager
def on_the_image_s_libraries(folder, variables):
    """The bundle's launcher, with the stock image's torch and transformers and with no package index."""
    tools, log_file = folder.parent / "tools", folder.parent / "log"
    tools.mkdir()
    (tools / "pip").symlink_to(metadata.distribution("pip").locate_file("pip"))
    settings = {"PYTHONPATH": str(tools), "TMPDIR": str(folder.parent), "PIP_NO_INDEX": "1"}
    settings |= {start.HOST: "127.0.0.1", "SAGEMAKER_BIND_TO_PORT": "0", "SAGEGEN_KERNELS": "torch"}
    command = [environment("stock-image"), "-P", folder / "code/sagegen/launcher/start.py", "no-toolkit"]
    with log_file.open("w") as log:
        process = subprocess.Popen(command, env=os.environ | variables | settings, stdout=log, stderr=log)

    def address():
        assert process.poll() is None, log_file.read_text()
        return log_file.read_text().partition("Ready at ")[2].partition("\n")[0]

    try:
        url = Url(wait_for(address, 300))
        url.log_file = log_file
        yield url
    finally:
        process.kill()
        process.wait()


@pytest.mark.integration
@pytest.mark.skipif(sys.platform != "linux", reason="the wheels are the image's")
def test_gemma_4_and_a_type_that_the_image_lacks_answer_on_its_libraries(cloud, tmp_path, monkeypatch):
    python = environment("stock-image")
    script = "import json, transformers as t; print(json.dumps([t.__version__, *t.CONFIG_MAPPING.keys()]))"
    # The wheels must suit this Python, and not the image's.
    version = f"{sys.version_info.major}.{sys.version_info.minor}"
    image = replace(requirements.STOCK_IMAGE, python=version)
    monkeypatch.setattr(requirements, "STOCK_IMAGE", image)
    with contextlib.closing(Cloud(on_the_image_s_libraries)) as stock:
        monkeypatch.setenv("AWS_ENDPOINT_URL", stock.url)
        for model_type, shape in (("gemma4_text", {}), (NEW_TYPE, tiny.SHAPES["llama"])):
            model = tiny.save(tmp_path / model_type, model_type, **shape)
            run("deploy", model, *DEMO, "--vendor")
            answer = run("invoke", "demo", "Once upon a time", "-p", "max_new_tokens=5").out
            assert answer.strip() == oracle.Oracle(model).text("Once upon a time", max_new_tokens=5).strip()
    left, *types = json.loads(subprocess.check_output([python, "-c", script]))
    assert left == "5.5.3" and set(types) == STOCK_TYPES and NEW_TYPE not in types
