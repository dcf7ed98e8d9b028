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
from sagegen.settings import Settings
from sagegen.sources import Source
from sagegen.sources.cache import cache_folder
from sagegen.sources.files import CONFIG, read_json
from sagegen_deploy.bundle.pins import OURS, Pins, reaches, without_credentials
from sagegen_deploy.bundle.scripts import Scripts

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Image:
    """What a container image already has, which a bundle's requirements and wheels must fit."""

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
# A line that names another file, a path or an address.
_NOT_BY_NAME = re.compile(r"\s*(-[erc]\b|--(editable|requirement|constraint)|[./]|[^#\s-][^#]*://)")

# The oldest versions that sagegen runs on. lock.py turns these into pins.
_BITSANDBYTES = "bitsandbytes>=0.50"
PYDANTIC = "pydantic>=2.9"  # all that sagegen needs to host a script's own model
_NUMBA = "numba>=0.61"
KERNELS_AND_GRAMMARS = ("llguidance>=1.0", _NUMBA)  # a script's own model runs without them, if more slowly
_ENGINE = (*KERNELS_AND_GRAMMARS, PYDANTIC)
SERVER = ("fastapi>=0.115", "httptools>=0.6.3", "prometheus-client>=0.20", "uvicorn>=0.30")
TOOLKIT = "sagemaker-inference"  # only hosts without a toolkit get it: it would overwrite PyTorch's
# The versions of numpy that our numba installs beside: from the first, and below the second.
NUMPY_FOR_NUMBA = ("1.22", "2.6")


def stock_image(pins: Pins) -> Image:
    """Returns AWS's image with transformers 5, or its older one if the user's lines rule 5 out."""
    if reaches(pins.versions("transformers", IMAGE_MARKERS), "5"):
        return STOCK_IMAGE
    return OLDER_STOCK_IMAGE


def misfit(pins: Pins, image: Image) -> str | None:
    """Returns why `image` would not start with the transformers that `pins` ask for, or None if it would."""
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


def listing(pins: Pins, our_lines: Iterable[str]) -> str:
    """Returns the text of a bundle's requirements.txt: the user's lines, and then sagegen's below a mark."""
    return "\n".join([*pins.lines, OURS, *sorted(our_lines), ""])


def needs(source: Source, pins: Pins, scripts: Scripts, *, server: bool) -> list[str]:
    """Returns the packages that sagegen needs for this model, each as name>=version. Raises LoadError.

    With `server`, those of sagegen's server are included, unless a user's line rules one of them out.
    """
    _refuse_hashes(pins)
    if not scripts.own_model:
        check_engine(pins)
    _warn_of_replaced_packages(pins)

    needed = list(_ENGINE)
    if _needs_bitsandbytes(source):
        needed.append(_BITSANDBYTES)
    if scripts.own_model:
        needed = [need for need in needed if not _gives_way_to_a_script(need, source.settings, pins)]
    check_compatible(pins, *needed)
    if server and not conflict(pins, *SERVER):
        needed += SERVER
    return needed


def _refuse_hashes(pins: Pins) -> None:
    """Raises LoadError for a line with a hash, since pip would then demand one on every line."""
    for line in pins.lines:
        if re.search(r"--(hash|require-hashes)", line):
            raise LoadError(
                f"requirements.txt has hashes, as in {quote(without_credentials(line))}, so pip would refuse "
                "the lines that sagegen adds. Write it without them; --vendor fixes the very files."
            )


def _warn_of_replaced_packages(pins: Pins) -> None:
    """Logs a warning for each of the stock image's packages that the user's lines replace."""
    image = stock_image(pins)
    for name, allowed in _replaced_packages(image, pins).items():
        logger.warning(
            "Your requirements.txt asks for %s, which replaces the stock image's %s at every start.",
            f"{name}{allowed}",
            image.packages[name],
        )


def _gives_way_to_a_script(need: str, settings: Settings, pins: Pins) -> bool:
    """Returns whether a package of the engine's is left out for a script that loads its own model.

    It is if the engine is off, if the script lists that package itself, or if pip could not install both.
    """
    if need == PYDANTIC:
        return False
    if need in KERNELS_AND_GRAMMARS and not settings.script_engine:
        return True
    if need == _NUMBA and _rules_out_numba(pins):
        return True
    return pins.versions(Requirement(need).name, IMAGE_MARKERS) is not None


def _rules_out_numba(pins: Pins) -> bool:
    """Returns whether the user's lines ask for an llvmlite, or for a numpy that our numba does not take."""
    if pins.versions("llvmlite", IMAGE_MARKERS):  # each numba takes only its own
        return True
    numpy = pins.versions("numpy", IMAGE_MARKERS)
    if numpy is None:
        return False
    least, limit = NUMPY_FOR_NUMBA
    return not reaches(numpy & f"<{limit}", least)


def check_engine(pins: Pins) -> None:
    """Raises LoadError for a line that rules out what sagegen loads a model with."""
    if stock_image(pins) is not STOCK_IMAGE:
        allowed = pins.versions("transformers", IMAGE_MARKERS)
        raise LoadError(
            f"requirements.txt asks for transformers{allowed}, and sagegen itself loads models only with "
            "transformers 5. Drop the pin, or give your script a model_fn that loads its own model."
        )
    check_compatible(pins, *_ENGINE)


def check_compatible(pins: Pins, *needed: str) -> None:
    """Raises LoadError if the user's lines rule out any of `needed`, each of the form name>=version."""
    problem = conflict(pins, *needed)
    if problem:
        raise LoadError(f"{problem}. Loosen or remove that line.")


def conflict(pins: Pins, *needed: str) -> str | None:
    """Returns a message if the user's lines rule out any of `needed`, each of the form name>=version."""
    for need in needed:
        name, least = need.split(">=")
        allowed = pins.versions(name, IMAGE_MARKERS)
        if not reaches(allowed, least):
            return f"requirements.txt asks for {name}{allowed}, and sagegen needs {least} or later"
    return None


def without_replaced_packages(image: Image, pins: Pins) -> Image:
    """Returns `image` less the packages that the user's lines replace. torch and numpy always stay."""
    replaced = _replaced_packages(image, pins).keys() - {"torch", "numpy"}
    if "transformers" in replaced:
        replaced.add("huggingface-hub")
    kept = {name: version for name, version in image.packages.items() if name not in replaced}
    return replace(image, packages=kept)


def _replaced_packages(image: Image, pins: Pins) -> dict[str, SpecifierSet]:
    """Returns the image's packages whose version the user's lines rule out, each with what they allow."""
    replaced = {}
    for name, version in image.packages.items():
        allowed = pins.versions(name, IMAGE_MARKERS)
        if allowed and version not in allowed:
            replaced[name] = allowed
    return replaced


def check_loadable(plan: Plan, pins: Pins) -> None:
    """Raises LoadError where the container would, for a model that needs the tuned runner."""
    if not plan.why_general:
        return
    demand = plan.settings.demands_tuned_runner()
    if demand:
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
    """Returns whether the settings quantize as bitsandbytes can, or the checkpoint was saved by it."""
    # int8 counts whatever the model: only at start is it known whether our CPU kernels serve it.
    if source.settings.quantize in BITSANDBYTES:
        return True
    if source.problem:
        return False
    saved = read_json(source.weights / CONFIG).get("quantization_config") or {}
    if saved.get("load_in_8bit") or saved.get("load_in_4bit"):
        return True
    return saved.get("quant_method") == "bitsandbytes"


def vendor(text: str, image: Image, *pip_flags: str) -> list[Path]:
    """Returns the wheels that the requirements in `text` add to `image`. Raises LoadError.

    They are downloaded once and then cached, so that a bundle comes out the same again.
    """
    for line in text.splitlines():
        if _NOT_BY_NAME.match(line):
            shown = without_credentials(line.strip())
            raise LoadError(f"--vendor takes packages by name, and requirements.txt has {shown!r}.")
    key = hashlib.sha256(repr((text, image.packages, image.python, *pip_flags)).encode()).hexdigest()[:24]
    wheels = cache_folder("wheels") / key
    if not wheels.is_dir():
        logger.info("Downloading the wheels that %s lacks.", image.name)
        with disk.replacing(wheels) as draft:
            _download_wheels(text, image, pip_flags, draft.parent).replace(draft)
    return sorted(wheels.glob("*.whl"))


def _download_wheels(text: str, image: Image, pip_flags: Iterable[str], scratch: Path) -> Path:
    """Has pip download what the requirements in `text` add to `image`. Returns their folder in `scratch`."""
    # pip cannot be told what another machine has. Empty wheels stand in for the image's packages, so
    # that it resolves against their versions and downloads neither them nor what they need.
    stand_ins = [_write_empty_wheel(scratch, name, version) for name, version in image.packages.items()]
    (scratch / "requirements.txt").write_text(text, encoding="utf-8")
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:", "--dest=wheels"]
    command += [f"--python-version={image.python}", *(f"--platform={name}" for name in _IMAGE_PLATFORMS)]
    command += [*pip_flags, "--requirement=requirements.txt", *stand_ins]
    complaint = run_pip(command, scratch, cwd=scratch)
    if complaint:
        packages = ", ".join(f"{name} {version}" for name, version in image.packages.items())
        raise LoadError(
            f"--vendor found no wheels that fit {image.name} (Linux, Python {image.python}, {packages}):\n"
            f"{complaint}"
        )
    for name in stand_ins:
        (scratch / "wheels" / name).unlink(missing_ok=True)
    return scratch / "wheels"


def run_pip(command: list[str], scratch: Path, *, cwd: Path) -> str | None:
    """Runs pip with its temporary files in `scratch`. Returns the end of its error, or None if it succeeds.

    A full disk raises OSError.
    """
    variables = os.environ | {"TMPDIR": str(scratch)}  # a pip that is stopped leaves its own folders
    process = subprocess.run(
        command, cwd=cwd, env=variables, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    if process.returncode == 0:
        return None
    full_disk = disk.no_room(process.stderr)
    if full_disk:
        raise OSError(full_disk)
    last_lines = process.stderr.strip().splitlines()[-6:]
    return without_credentials("\n".join(last_lines)) or "It gave no reason."


def _write_empty_wheel(folder: Path, name: str, version: str) -> str:
    """Writes a wheel of this package that has no files and needs nothing. Returns its file name."""
    stem = f"{name.replace('-', '_')}-{version}"
    file_name = f"{stem}-py3-none-any.whl"
    with zipfile.ZipFile(folder / file_name, "w") as wheel:
        wheel.writestr(
            f"{stem}.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        )
        wheel.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\nTag: py3-none-any\n")
    return file_name
