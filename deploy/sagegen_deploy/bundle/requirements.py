"""A bundle's requirements.txt, and the wheels that let it install with no network."""

import hashlib
import logging
import os
import re
import subprocess
import sys
import zipfile
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from sagegen import disk
from sagegen.errors import LoadError, quote
from sagegen.models.plan import Plan
from sagegen.models.quantization.schemes import BITSANDBYTES
from sagegen.sources import Source
from sagegen.sources.cache import cache_folder
from sagegen.sources.files import CONFIG, read_json
from sagegen_deploy.bundle.code import Scripts
from sagegen_deploy.bundle.pins import OURS, Pins, reaches, without_credentials

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Image:
    """What vendored wheels must fit."""

    name: str
    python: str
    packages: dict[str, str]


# What the stock image has, and a bundle must leave as it is.
IMAGE_PACKAGES = {
    "accelerate": "1.12.0",
    "huggingface-hub": "1.10.0",
    "numpy": "1.26.4",
    "peft": "0.18.1",
    "torch": "2.6.0",
    "transformers": "5.5.3",
}
STOCK_IMAGE = Image("the stock image", "3.12", IMAGE_PACKAGES)
# AWS's image for transformers 4. The other one's toolkit, peft and diffusers were chosen for version 5.
_OLDER_PACKAGES = {"accelerate": "1.4.0", "huggingface-hub": "0.29.1", "peft": "0.14.0", "torch": "2.6.0"}
OLDER_STOCK_IMAGE = Image("the stock image", "3.12", _OLDER_PACKAGES | {"transformers": "4.49.0"})
IMAGE_MARKERS = {
    "os_name": "posix", "sys_platform": "linux", "platform_system": "Linux", "platform_machine": "x86_64",
    "python_version": "3.12", "python_full_version": "3.12.0",
}  # fmt: skip
_IMAGE_PLATFORMS = ("manylinux2014_x86_64", *(f"manylinux_2_{glibc}_x86_64" for glibc in range(17, 36)))

# The oldest versions that sagegen runs on. lock.py turns these into pins.
_BITSANDBYTES = "bitsandbytes>=0.50"
PYDANTIC = "pydantic>=2.9"  # all that sagegen needs to host a script's own model
_ENGINE = ("llguidance>=1.0", "numba>=0.61", PYDANTIC)
SERVER = ("fastapi>=0.115", "httptools>=0.6.3", "prometheus-client>=0.20", "uvicorn>=0.30")
TOOLKIT = "sagemaker-inference"  # only hosts without a toolkit get it: it would overwrite PyTorch's


def stock_image(pins: Pins) -> Image:
    return STOCK_IMAGE if reaches(pins.versions("transformers", IMAGE_MARKERS), "5") else OLDER_STOCK_IMAGE


def misfit(pins: Pins, image: Image) -> str | None:
    """Why `image` would not start with the transformers that `pins` ask for."""
    allowed = pins.versions("transformers", IMAGE_MARKERS)
    if image is OLDER_STOCK_IMAGE and not reaches(allowed, "4.44"):  # it imports diffusers and peft
        return (
            f"The stock image's toolkit does not start with transformers{allowed}. Pin 4.44 or later, or "
            "deploy with --streaming, whose image has no toolkit."
        )
    if image.python != "3.11" and not reaches(allowed, "4.34"):
        return (
            f"transformers{allowed} needs a tokenizers that has no wheel for Python {image.python}. Pin 4.34 "
            "or later, or build sagegen's image with BASE_IMAGE=python:3.11-slim and give --image-uri."
        )
    return None


def listing(pins: Pins, ours: Iterable[str]) -> str:
    return "\n".join([*pins.lines, OURS, *sorted(ours), ""])


def needs(source: Source, pins: Pins, scripts: Scripts, *, server: bool) -> list[str]:
    """What sagegen needs for this model, and for its own `server` unless a user's line rules that out."""
    if hashed := next((line for line in pins.lines if re.search(r"--(hash|require-hashes)", line)), None):
        raise LoadError(
            f"requirements.txt has hashes, as in {quote(without_credentials(hashed))}, so pip would refuse "
            "the lines that sagegen adds. Write it without them; --vendor fixes the very files."
        )
    if not scripts.own_model:
        check_engine(pins)
    image = stock_image(pins)
    for name, allowed in _replaced(pins, image).items():
        logger.warning(
            "Your requirements.txt asks for %s, which replaces the stock image's %s at every start.",
            f"{name}{allowed}",
            image.packages[name],
        )
    needed = [*_ENGINE, *([_BITSANDBYTES] if _needs_bitsandbytes(source) else [])]
    if scripts.own_model:  # then the engine's packages give way to the script's
        spare = {*_ENGINE} if image is not STOCK_IMAGE else set()
        spare |= {line for line in needed if pins.versions(Requirement(line).name, IMAGE_MARKERS) is not None}
        needed = [line for line in needed if line == PYDANTIC or line not in spare]
    check_compatible(pins, *needed)
    return [*needed, *(SERVER if server and not conflict(pins, *SERVER) else ())]


def check_engine(pins: Pins) -> None:
    """Raises LoadError for a line that rules out what sagegen's engine runs on."""
    if stock_image(pins) is not STOCK_IMAGE:
        allowed = pins.versions("transformers", IMAGE_MARKERS)
        raise LoadError(
            f"requirements.txt asks for transformers{allowed}, and sagegen's engine is made for "
            "transformers 5. Drop the pin, or give your script a model_fn that loads its own model."
        )
    check_compatible(pins, *_ENGINE)


def check_compatible(pins: Pins, *needed: str) -> None:
    if problem := conflict(pins, *needed):
        raise LoadError(f"{problem}. Loosen or remove that line.")


def conflict(pins: Pins, *needed: str) -> str | None:
    """Each of `needed` has the form name>=version."""
    for name, least in (line.split(">=") for line in needed):
        if not reaches(allowed := pins.versions(name, IMAGE_MARKERS), least):
            return f"requirements.txt asks for {name}{allowed}, and sagegen needs {least} or later"
    return None


def under(pins: Pins, image: Image) -> Image:
    """`image` less the packages that `pins` replace. torch and numpy must stay."""
    moved = _replaced(pins, image).keys() - {"torch", "numpy"}
    moved |= {"huggingface-hub"} if "transformers" in moved else set()
    kept = {name: version for name, version in image.packages.items() if name not in moved}
    return replace(image, packages=kept)


def _replaced(pins: Pins, image: Image) -> dict[str, SpecifierSet]:
    asked = {name: pins.versions(name, IMAGE_MARKERS) for name in image.packages}
    return {
        name: allowed for name, allowed in asked.items() if allowed and image.packages[name] not in allowed
    }


def check_loadable(plan: Plan, pins: Pins) -> None:
    """Raises LoadError where the container would, for a model that needs the tuned runner."""
    if not plan.why_general:
        return
    if demand := plan.settings.demands_tuned_runner():
        raise LoadError(f"{demand}, but the model cannot have the tuned runner: {plan.why_general}.")
    if plan.scheme and plan.scheme.needs_package:
        problem = (
            f"The model cannot have the tuned runner ({plan.why_general}), and transformers needs a further "
            f"package for {plan.scheme.name} checkpoints."
        )
        if not pins.lines:
            raise LoadError(f"{problem} List that in code/requirements.txt, or take another checkpoint.")
        logger.warning("%s Make sure that your requirements.txt has it.", problem)


def _needs_bitsandbytes(source: Source) -> bool:
    # int8 counts whatever the model: only at start is it known whether our CPU kernels serve it.
    saved = {} if source.problem else read_json(source.weights / CONFIG).get("quantization_config") or {}
    saved_by_it = any(saved.get(key) for key in ("load_in_8bit", "load_in_4bit"))
    return (
        source.settings.quantize in BITSANDBYTES or saved_by_it or saved.get("quant_method") == "bitsandbytes"
    )


def vendor(text: str, image: Image) -> list[Path]:
    """The wheels that `text` adds to `image`. Cached, so that a bundle comes out the same again."""
    for line in text.splitlines():
        if re.match(r"\s*(-[erc]\b|--(editable|requirement|constraint)|[./]|[^#\s-][^#]*://)", line):
            shown = without_credentials(line.strip())
            raise LoadError(f"--vendor takes packages by name, and requirements.txt has {shown!r}.")
    key = hashlib.sha256(repr((text, image.packages, image.python)).encode()).hexdigest()[:24]
    wheels = cache_folder("wheels") / key
    if not wheels.is_dir():
        logger.info("Downloading the wheels that %s lacks.", image.name)
        with disk.replacing(wheels) as draft:
            _download(text, image, draft.parent).replace(draft)
    return sorted(wheels.glob("*.whl"))


def _download(text: str, image: Image, scratch: Path) -> Path:
    # pip cannot be told what another machine has. Empty wheels stand in for the image's packages, so
    # that it resolves against their versions and downloads neither them nor what they need.
    stand_ins = [_stand_in(scratch, name, version) for name, version in image.packages.items()]
    (scratch / "requirements.txt").write_text(text, encoding="utf-8")
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:", "--dest=wheels"]
    command += [f"--python-version={image.python}", *(f"--platform={name}" for name in _IMAGE_PLATFORMS)]
    command += ["--requirement=requirements.txt", *stand_ins]
    if complaint := run_pip(command, scratch, cwd=scratch):
        raise LoadError(
            f"--vendor found no wheels that fit {image.name} (Linux, Python {image.python}, "
            f"{', '.join(f'{name} {version}' for name, version in image.packages.items())}):\n{complaint}"
        )
    for name in stand_ins:
        (scratch / "wheels" / name).unlink(missing_ok=True)
    return scratch / "wheels"


def run_pip(command: list[str], scratch: Path, *, cwd: Path) -> str | None:
    """The end of pip's complaint, if it fails. A full disk raises OSError."""
    variables = os.environ | {"TMPDIR": str(scratch)}  # a pip that is stopped leaves its own folders
    done = subprocess.run(
        command, cwd=cwd, env=variables, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    if done.returncode and (reason := disk.no_room(done.stderr)):
        raise OSError(reason)
    if not done.returncode:
        return None
    last_lines = done.stderr.strip().splitlines()[-6:]
    return without_credentials("\n".join(last_lines)) or "It gave no reason."


def _stand_in(folder: Path, name: str, version: str) -> str:
    stem = f"{name.replace('-', '_')}-{version}"
    with zipfile.ZipFile(folder / f"{stem}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(
            f"{stem}.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        )
        wheel.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\nTag: py3-none-any\n")
    return f"{stem}-py3-none-any.whl"
