"""Builds the image that runs sagegen's own server."""

import hashlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from sagegen import disk
from sagegen.errors import SagegenError
from sagegen_deploy import studio
from sagegen_deploy.bundle.requirements import Image
from sagegen_deploy.bundle.shipped import data_file, runtime_files

# What the base images hold.
_CPU_PYTHON = "3.12"
_GPU_PYTHON = "3.11"
_GPU_TORCH = "2.6.0"
CPU_BASE = f"python:{_CPU_PYTHON}-slim"
# CUDA 12.4, like the stock GPU image, so that the same SageMaker hosts and drivers run both.
GPU_BASE = f"pytorch/pytorch:{_GPU_TORCH}-cuda12.4-cudnn9-runtime"


class ContainerError(SagegenError):
    """Docker is missing, or failed."""

    error_type = "container"


def _context_files() -> dict[str, Path]:
    """Returns the files of Docker's build context, by their names in it."""
    return {"Dockerfile": data_file("deploy/Dockerfile"), **runtime_files()}


def _base_image(gpu: bool) -> str:
    return GPU_BASE if gpu else CPU_BASE


def image(gpu: bool) -> Image:
    """Returns the versions of Python and the packages in the image. They decide a bundle's wheels."""
    pinned = re.findall(r"\b([\w-]+)==([\d.]+)", data_file("deploy/Dockerfile").read_text())
    packages = {name.replace("_", "-"): version for name, version in pinned}
    if gpu:
        packages["torch"] = _GPU_TORCH
    python = _GPU_PYTHON if gpu else _CPU_PYTHON
    return Image("sagegen's image", python, packages)


def write_context(folder: Path) -> None:
    """Fills `folder` with the Dockerfile and what it copies."""
    for name, path in _context_files().items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, folder / name)


def context_digest(gpu: bool) -> str:
    """Returns a SHA-256 of everything that goes into the image, for its tag."""
    listing = [
        (name, hashlib.sha256(path.read_bytes()).hexdigest()) for name, path in _context_files().items()
    ]
    return hashlib.sha256(ascii((_base_image(gpu), listing)).encode()).hexdigest()


def docker_problem() -> str | None:
    """Returns why Docker cannot be used here, or None if it can."""
    if shutil.which("docker") is None:
        return "Docker is not installed"
    try:
        answer = subprocess.run(["docker", "info"], capture_output=True, text=True, timeout=60)
    except subprocess.TimeoutExpired:
        return "Docker did not answer within a minute"
    if answer.returncode == 0:
        return None
    if "permission denied" in answer.stderr.lower():
        return "this user is not permitted to use Docker"
    return "no Docker engine is running"


def build(tag: str, *, gpu: bool) -> None:
    """Builds the image with Docker, whose output goes to stderr. Raises ContainerError."""
    problem = docker_problem()
    if problem:
        raise ContainerError(f"Building sagegen's image needs Docker, and {problem}.")
    with disk.scratch() as folder:
        with disk.writing(folder):
            write_context(folder)
        options, variables = _builder_settings()
        command = ["docker", "build", "--platform", "linux/amd64", "--tag", tag, *options]  # as the hosts are
        command += ["--build-arg", f"BASE_IMAGE={_base_image(gpu)}", str(folder)]
        status = subprocess.run(command, stdout=sys.__stderr__, env=os.environ | variables).returncode
    if status:
        raise ContainerError(f"`docker build` ended with status {status}; its output is above.")


def _builder_settings() -> tuple[list[str], dict[str, str]]:
    """Returns the options and variables with which Docker here builds an image that SageMaker takes."""
    if "DomainId" in studio.metadata():  # Studio allows only this network, and BuildKit no named one
        return ["--network", "sagemaker"], {"DOCKER_BUILDKIT": "0"}
    version = subprocess.run(["docker", "buildx", "version"], capture_output=True, text=True)
    if "buildx" not in version.stdout or os.environ.get("DOCKER_BUILDKIT") == "0":
        return [], {}  # the classic builder, which has no --output
    # SageMaker refuses an OCI manifest, and the image index that an attestation brings.
    return ["--output", "type=docker,oci-mediatypes=false"], {"BUILDX_NO_DEFAULT_ATTESTATIONS": "1"}
