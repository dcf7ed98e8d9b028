"""The launcher before a stand-in for the image's entry point, and with the real pip."""

import json
import os
import shutil
import subprocess
import sys
import venv
from importlib import metadata
from pathlib import Path

import pytest

from sagegen.launcher import start
from support.checkpoints import empty_wheels, put

LAUNCHER = Path(start.__file__).parent
TELL = """
import json, os, sys
print(json.dumps([sys.argv[1:], os.getpid(), os.environ.get("PYTHONPATH"), hasattr(sys, "customized")]))
"""


@pytest.fixture
def run(tmp_path):
    """Runs a script with the launcher's sitecustomize and an image's own. start.py only tells what it got."""
    shutil.copytree(LAUNCHER / "site", tmp_path / "launcher/site")
    scripts = dict.fromkeys(("launcher/start.py", "dockerd-entrypoint.py", "other.py"), TELL)
    put(tmp_path, scripts | {"theirs/sitecustomize.py": "import sys; sys.customized = True"})

    def run(*arguments):
        variables = os.environ | {"PYTHONPATH": "launcher/site:theirs"}
        command = [sys.executable, *arguments]
        with subprocess.Popen(command, cwd=tmp_path, env=variables, stdout=subprocess.PIPE) as process:
            given, pid, *rest = json.load(process.stdout)
        assert pid == process.pid  # which gets the container's SIGTERM
        return [given, *rest]

    return run


def test_the_entry_point_is_handed_over_in_the_same_process_and_only_once(run):
    entry_point = [sys.executable, "-u", "dockerd-entrypoint.py", "serve"]
    assert run(*entry_point[1:]) == [entry_point, "theirs", True]


@pytest.mark.parametrize("command", [("other.py", "serve"), ("dockerd-entrypoint.py", "train")])
def test_any_other_program_runs_as_it_did_with_the_images_own_sitecustomize(run, command):
    assert run(*command) == [[command[1]], "launcher/site:theirs", True]


def test_without_the_rest_of_the_launcher_the_entry_point_runs(run, tmp_path):
    (tmp_path / "launcher/start.py").unlink()
    assert run("dockerd-entrypoint.py", "serve") == [["serve"], "theirs", True]


def test_another_model_does_not_answer_in_place_of_the_bundle():
    command = [sys.executable, "-P", LAUNCHER / "start.py", sys.executable, "-c", "print('the toolkit')"]
    result = subprocess.run(command, env=os.environ | {"HF_MODEL_ID": "gpt2"}, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (1, "")
    assert "with HF_MODEL_ID set" in result.stderr


@pytest.mark.parametrize(
    ("line", "held"),
    [
        ("torchvision==0.1\nnumpy-financial<0.1", ["torch", "numpy"]),
        ("torch>=2  # any\nnumpy", ["torch", "numpy"]),
        ("numpy<1; sys_platform == 'win32'", ["torch", "numpy"]),
        ("numpy=1", ["torch", "numpy"]),
        ("NumPy<1", ["torch"]),
        ("torch @ file:///torch.whl", ["numpy"]),
    ],
)
def test_only_a_line_that_asks_for_another_torch_or_numpy_frees_it(line, held):
    assert start.constraints(line) == [f"{name}=={metadata.version(name)}" for name in held]


def test_pip_takes_the_newest_release_that_leaves_torch_alone(tmp_path):
    venv.create(tmp_path / "image", symlinks=True)
    packages = next(tmp_path.glob("image/lib/python*/site-packages"))
    (packages / "pip").symlink_to(metadata.distribution("pip").locate_file("pip"))
    put(packages, {"torch-2.6.0+cu124.dist-info/METADATA": "Name: torch\nVersion: 2.6.0+cu124\n"})
    empty_wheels(tmp_path, {"scorer-1.0": ["torch>=2"], "scorer-2.0": ["torch>=2.7"], "torch-2.13": []})
    put(tmp_path, {"requirements.txt": f"scorer\n--no-index\n--find-links {tmp_path}"})
    command = [
        tmp_path / "image/bin/python",
        LAUNCHER / "start.py",
        "--install",
        tmp_path / "requirements.txt",
    ]
    subprocess.run(command, check=True, env=os.environ | {"TMPDIR": str(tmp_path)})
    assert sorted(each.stem for each in packages.glob("*.dist-info")) == ["scorer-1.0", "torch-2.6.0+cu124"]
