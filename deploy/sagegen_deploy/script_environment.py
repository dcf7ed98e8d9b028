"""Gives a script on this machine the packages that its requirements.txt asks for.

Its environment lies over the present one, so pip adds only what differs, and torch is seldom fetched again.
"""

import contextlib
import hashlib
import importlib.metadata
import importlib.util
import logging
import os
import re
import site
import sys
import sysconfig
import venv
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sagegen import disk
from sagegen.errors import LoadError
from sagegen.hooks.script import find_source
from sagegen.hooks.user_code import UserCode, find_code
from sagegen.sources.cache import cache_folder
from sagegen.sources.source import plain_folder
from sagegen_deploy.bundle.pins import Pins, requirement, without_credentials
from sagegen_deploy.bundle.requirements import (
    IMAGE_PACKAGES,
    PYDANTIC,
    TOOLKIT,
    check_compatible,
    check_engine,
    run_pip,
)
from sagegen_deploy.bundle.scripts import Scripts

logger = logging.getLogger(__name__)

_LAYER = "sagegen-outer.pth"  # puts the outer environment's packages behind this one's
# A constraints file with a relative path, which pip seeks beside the file that names it.
_CONSTRAINT = re.compile(r"^(-c|--constraint)[\s=]*+(?!/|.*://)")
_MAIN = "from sagegen_deploy.cli import main; main()"


def restart_for_script(model: str | Path, overrides: Mapping[str, Any], code: Path | None) -> None:
    """Runs this process's command again in the script's environment. Returns if the present one will do."""
    source = None
    if plain_folder(model, overrides):
        source = find_source(model, overrides)
    user_code = find_code(source, code)
    has_restarted = Path(sysconfig.get_path("purelib"), _LAYER).exists()
    if not user_code.script or has_restarted:
        return
    python = environment_for(user_code)
    if python:
        os.execv(python, [str(python), "-P", "-c", _MAIN, *sys.argv[1:]])


def environment_for(code: UserCode) -> Path | None:
    """Returns the Python of a cached environment with the script's packages, which it builds if need be.

    Returns None when this environment lacks nothing. Raises LoadError if pip fails.
    """
    scripts = Scripts.of(code)
    pins = Pins.read(code.requirements)
    if not scripts.own_model:
        check_engine(pins)
    if scripts.import_the_toolkit and not importlib.util.find_spec("sagemaker_inference"):
        pins = Pins((*pins.lines, TOOLKIT))
    lacking = [line for line in pins.lines if _is_lacking(line)]
    if not lacking:
        return None
    check_compatible(pins, PYDANTIC)

    script_folder = code.requirements.parent if code.requirements else Path.cwd()
    lines = [_CONSTRAINT.sub(lambda _: f"-c {script_folder.as_uri()}/", line) for line in pins.lines]
    if not scripts.own_model:
        lines += _engine_pins(Pins(tuple(lacking)))
    folder = _environment_folder(lines, lacking, script_folder)
    if folder.is_dir():
        return _python_in(folder)

    packages = without_credentials(", ".join(lacking))
    logger.info("Installing %s for your script, once, in %s.", packages, folder)
    with disk.writing(folder), disk.scratch(folder.parent) as scratch:
        complaint = _build(scratch / "draft", lines, script_folder)
        if complaint:
            raise LoadError(
                "pip could not install your script's requirements. Mend requirements.txt, or give "
                f"--no-install to run it on the packages that are here.\n{complaint}"
            )
        with contextlib.suppress(OSError):  # another process has finished the same one first
            (scratch / "draft").rename(folder)
    return _python_in(folder)


def _engine_pins(lacking: Pins) -> list[str]:
    """Returns requirements that hold the engine's libraries at their installed versions.

    So a new package cannot move them. Those that the user's own lines name are left out.
    """
    moved = {name for name in IMAGE_PACKAGES if lacking.versions(name) is not None}
    if "transformers" in moved:
        moved.add("huggingface-hub")
    kept = [name for name in IMAGE_PACKAGES if name not in moved and _installed_version(name)]
    return [f"{name}=={_installed_version(name)}" for name in kept]


def _environment_folder(lines: list[str], lacking: list[str], script_folder: Path) -> Path:
    """Returns the environment's place in the cache, named for all that decides what it holds."""
    recipe: list[object] = [lines, lacking, sys.prefix, sys.version]
    if any(requirement(line) is None for line in lacking):  # ./lib is installed from the files there now
        digests = {hashlib.sha256(path.read_bytes()).hexdigest() for path in script_folder.rglob("*.py")}
        recipe += [script_folder, sorted(digests)]
    return cache_folder("environments").absolute() / hashlib.sha256(repr(recipe).encode()).hexdigest()[:24]


def _installed_version(name: str) -> str | None:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None


def _is_lacking(line: str) -> bool:
    """Returns whether a line of requirements.txt may ask for something that is not installed here."""
    wanted = requirement(line)
    if wanted is None:  # a path or an address may hold anything
        return not line.startswith("-") or line.startswith(("-e", "--editable", "-r", "--requirement"))
    if wanted.marker and not wanted.marker.evaluate():
        return False
    version = _installed_version(wanted.name)
    if not version or wanted.url:
        return True
    return not wanted.specifier.contains(version, prereleases=True)


def _python_in(folder: Path) -> Path:
    """Returns the interpreter of the virtual environment in `folder`."""
    return Path(sysconfig.get_path("scripts", "venv", {"base": folder}), "python")


def _build(folder: Path, lines: list[str], script_folder: Path) -> str | None:
    """Makes an environment over the present one, and installs `lines`. Returns pip's complaint, if any."""
    venv.create(folder, symlinks=os.name != "nt", with_pip=not importlib.util.find_spec("pip"))
    # addsitedir, unlike a bare path, also follows editable installs.
    sites = [place for place in sys.path if place in (*site.getsitepackages(), site.USER_SITE)]
    layer = Path(sysconfig.get_path("purelib", "venv", {"base": folder}), _LAYER)
    layer.write_text("".join(f"import site; site.addsitedir({place!a})\n" for place in sites))
    listing = folder / "requirements.txt"
    listing.write_text("\n".join([*lines, PYDANTIC]), encoding="utf-8")
    install = [str(_python_in(folder)), "-m", "pip", "install", "--no-compile", f"--requirement={listing}"]
    return run_pip(install, folder.parent, cwd=script_folder)
