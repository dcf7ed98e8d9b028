"""`python start.py ENTRY_POINT...`: installs a bundle's requirements, and becomes its server.

Whatever keeps sagegen's server from starting leaves the container to the toolkit, by way of ENTRY_POINT.
With `--install FILE` it only installs, which is what sagegen's own image needs.
"""

import os
import re
import signal
import subprocess
import sys
import tempfile
import traceback
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import NoReturn

# Not SAGEGEN_..., which are settings.
SERVER = "START_SAGEGEN_UNDER"  # "toolkit", or else sagegen's own server starts
HOST = "BIND_SAGEGEN_TO_HOST"
METRICS = "PUBLISH_SAGEGEN_METRICS"  # the endpoint's name, under which the server's metrics reach CloudWatch
TESTED = "INSTALL_SAGEGEN_LIBRARIES"  # set if sagegen's server is to run on LIBRARIES
CODE_ARTIFACT = "CA_REPOSITORY_ARN"

# The versions that sagegen is tested with, and all that they need beyond the stock image and the server.
LIBRARIES = {
    "accelerate": "1.16.0", "hf-xet": "1.8.2", "httpcore2": "2.18.4", "httpx2": "2.18.4",
    "huggingface-hub": "2.8.0", "kernels": "0.19.3", "peft": "0.22.0", "regex": "2026.12.23",
    "safetensors": "0.8.0", "tokenizers": "0.23.3", "tomlkit": "0.15.3", "transformers": "5.27.1",
    "truststore": "0.10.5",
}  # fmt: skip
# A line of requirements.txt that tells pip where packages are.
INDEX_OPTION = re.compile(r"-[if]\b|--(index-url|extra-index-url|no-index|find-links|trusted-host)\b")

_PIP = ("-m", "pip", "install", "--quiet", "--disable-pip-version-check")
_HELD = ("torch", "numpy")  # the image's torch fits its driver and NCCL, and its packages that numpy
_CODE = Path(__file__).absolute().parents[2]
_GATE = _CODE / "sagegen" / "toolkit" / "gate.py"
_PROGRAM = "sagegen.hooks.toolkit_program"  # the toolkit imports this, which imports inference.py
# Only the toolkit knows how to sign in to the CodeArtifact repository that CA_REPOSITORY_ARN names.
_CODE_ARTIFACT = "from sagemaker_inference import model_server; model_server._install_requirements()"


def log(text: str) -> None:
    """Writes one line of the launcher's to the container's log."""
    print(f"sagegen: {text}", file=sys.stderr, flush=True)


def _version_of(name: str) -> str | None:
    """Returns the version of a package in the image, or None if it has none."""
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(name)
    return None


def constraints(requirements: str) -> list[str]:
    """Returns pins that hold torch and numpy where they are, unless `requirements` asks for another."""
    held = {}
    for name in _HELD:
        version = _version_of(name)
        if version:
            held[name] = version
    for line in requirements.splitlines():
        if re.match(rf"({'|'.join(held)})(?![\w.-])", line, re.IGNORECASE):
            with suppress(ValueError):  # pip will log what is wrong with it
                held = {name: version for name, version in held.items() if _allows(line, name, version)}
    return [f"{name}=={version}" for name, version in held.items()]


def _allows(line: str, name: str, version: str) -> bool:
    """Returns whether a requirement's line leaves the package `name` free to stay at `version`."""
    from packaging.requirements import Requirement  # transformers needs it, so every image has it

    requirement = Requirement(re.split(r"\s(#|--)", line)[0])
    if requirement.name.lower() != name or (requirement.marker and not requirement.marker.evaluate()):
        return True
    return not requirement.url and requirement.specifier.contains(version, prereleases=True)


def constrain(requirements: Path) -> None:
    """Gives pip the `constraints` for a requirements file, in a variable that the toolkit's pip obeys too."""
    lines = constraints(requirements.read_text(encoding="utf-8", errors="replace"))
    with tempfile.NamedTemporaryFile("w", prefix="sagegen-", suffix=".txt", delete=False) as file:
        file.write("\n".join(lines))
    os.environ["PIP_CONSTRAINT"] = (
        f"{os.environ.get('PIP_CONSTRAINT', '')} {Path(file.name).as_uri()}".strip()
    )
    log(f"installing {requirements}, constrained to {' and '.join(lines) or 'nothing'}")


def install(requirements: Path) -> int:
    """Installs a requirements file, and returns pip's exit status."""
    pip = [*_PIP, f"--requirement={requirements}"]
    command = ["-c", _CODE_ARTIFACT] if os.environ.get(CODE_ARTIFACT) else pip
    return subprocess.call([sys.executable, *command])


def install_libraries(requirements: Path) -> str | None:
    """Installs LIBRARIES from where `requirements` gets its packages, and returns their folder.

    It is a folder of their own, so that the toolkit still finds the image's versions if it has to serve.
    Returns None if the image has them all, or if pip fails.
    """
    pins = [f"{name}=={version}" for name, version in LIBRARIES.items() if _version_of(name) != version]
    if not pins:
        return None
    lines = requirements.read_text(encoding="utf-8", errors="replace").splitlines()
    folder = tempfile.mkdtemp(prefix="sagegen-libraries-")
    listing = Path(folder, "requirements.txt")
    listing.write_text("\n".join([*filter(INDEX_OPTION.match, lines), *pins]), encoding="utf-8")
    log(f"installing transformers {LIBRARIES['transformers']} and its libraries for sagegen's server")
    pip = [*_PIP, "--no-deps", "--no-compile", f"--target={folder}", f"--requirement={listing}"]
    if subprocess.call([sys.executable, *pip], cwd=requirements.parent):  # where --find-links starts from
        log(f"they did not install, so the image's transformers {_version_of('transformers')} will serve")
        return None
    return folder


def become_the_server(requirements: Path) -> str:
    """Installs the requirements, and replaces this process with sagegen's server.

    It returns only if it cannot, with the reason.
    """
    libraries = None
    if requirements.is_file():
        status = install(requirements)
        if status != 0:
            return f"pip ended with status {status}"
        if os.environ.get(TESTED):
            libraries = install_libraries(requirements)
    # A script finds what a toolkit's worker gives it: code/ first on the path, and the model's folder last.
    folders = (str(_CODE), os.environ.get("PYTHONPATH"), libraries, str(_CODE.parent))
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, folders))}
    if subprocess.call([sys.executable, "-P", "-c", "import sagegen.server.running"], env=variables):
        return "its packages do not import"
    host = os.environ.get(HOST, "0.0.0.0")
    server = ["-m", "sagegen.server", "--stock-image", f"--model={_CODE.parent}", f"--host={host}"]
    log("starting sagegen's server in place of the toolkit")
    return os.execve(sys.executable, [sys.executable, "-P", *server], variables)


def start(entry_point: list[str]) -> NoReturn:
    """Replaces this process with sagegen's server, or else with the toolkit that `entry_point` starts."""
    if os.environ.get("HF_MODEL_ID"):
        log("error: with HF_MODEL_ID set, the toolkit would serve that model and not this bundle. Unset it.")
        sys.exit(1)
    # Each of these asks the toolkit for something other than the bundle's script.
    other_script = os.environ.get("SAGEMAKER_PROGRAM", "inference").removesuffix(".py") != "inference"
    if other_script or os.environ.get("SAGEMAKER_MULTI_MODEL") == "true":
        os.execv(entry_point[0], entry_point)
    requirements = _CODE / "requirements.txt"
    try:
        if requirements.is_file():
            constrain(requirements)
        if os.environ.get(SERVER) != "toolkit":
            obstacle = become_the_server(requirements)
            log(f"sagegen's server cannot start, as {obstacle}. The toolkit will.")
    except Exception:
        log(f"the toolkit will serve, after this error:\n{traceback.format_exc()}")
    os.environ["SAGEMAKER_PROGRAM"] = _PROGRAM
    os.execv(sys.executable, [sys.executable, "-P", str(_GATE), *entry_point])


if __name__ == "__main__":
    # A container's first process ignores the signals that it does not handle.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    if sys.argv[1] == "--install":
        constrain(Path(sys.argv[2]))
        sys.exit(install(Path(sys.argv[2])))
    start(sys.argv[1:])
