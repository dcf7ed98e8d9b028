"""The bundle's code/ folder: ours, with a user's files laid over it."""

import logging
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from sagegen.errors import LoadError
from sagegen.hooks import FOOTER
from sagegen.settings import SETTINGS_FILE
from sagegen.sources import Source
from sagegen_deploy.bundle.entry import Entry
from sagegen_deploy.bundle.model import Files
from sagegen_deploy.bundle.shipped import data_file, runtime_files

logger = logging.getLogger(__name__)

REQUIREMENTS = "requirements.txt"
WHEELS = "vendored"

_TRAINING_FILES = ("checkpoint-*", "*.safetensors", "*.bin", "*.pt", "*.pth")
_COMPLETED = re.compile(rb"^[\w.]*complete\w*\(globals\(\)\).*\Z", re.MULTILINE)

# The SHA-256 of every inference.py and handler.py that sagegen has shipped. Add to it; never take away.
SHIPPED_DIGESTS = {
    "82e97dde9f3665afd85aca1fa9855c71139fd352e1fc522dfa481657f3b1eb52": "inference.py",
    "dc3bb7d29cd8408be21a673a2107adef959b186d85e9c77768906b0c6474f860": "handler.py",
    "06e74245c64fa33015976aa37f1dc4274bf2df7787dafa58beb7e31ecfcb29ab": "inference.py",
    "8b20f88dee330aa9d83018fa73622f9d985c8e7f9ba8340d91c503f2504e9bfb": "handler.py",
}

# Hugging Face Inference Endpoints reads only the root of a repository.
ENDPOINT_HANDLER = b'''"""Where Inference Endpoints looks. The handler itself is code/handler.py."""

import importlib.util
import sys
from pathlib import Path

_code = Path(__file__).absolute().parent / "code"
sys.path.insert(0, str(_code))
_spec = importlib.util.spec_from_file_location("bundled_handler", _code / "handler.py")
_module = sys.modules[_spec.name] = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(_module)

EndpointHandler = _module.EndpointHandler
'''


def user_files(source: Source, code: Path | None, *, bundled: Iterable[Path | bytes]) -> dict[str, Path]:
    """The model's own code/ under `code`, by path inside code/. What is `bundled` does not go in twice."""
    files: dict[str, Path] = {}
    if source.code:
        # An earlier bundle's copy of sagegen, and its wheels, give way to this version's.
        files |= _walk(source.code, [source.code / "sagegen", source.code / WHEELS])
    if code is not None:
        files |= _given_files(source, code, bundled)
    return {name: path for name, path in files.items() if not _is_unedited(name, path)}


def _is_unedited(name: str, path: Path) -> bool:
    """A file that sagegen wrote gives way to this version's."""
    if name not in SHIPPED_DIGESTS.values():
        return False
    return SHIPPED_DIGESTS.get(Entry.of(name, path).digest()) == name


def _given_files(source: Source, code: Path, bundled: Iterable[Path | bytes]) -> dict[str, Path]:
    if not code.is_dir():
        raise LoadError(f"--code takes a folder, and {code} is not one.")
    # `--code .` often holds the model too, or is its folder, with all that training left there.
    model = [source.root, source.weights, source.adapter, source.code, *source.adapters.values(), *bundled]
    model += [path for pattern in _TRAINING_FILES for path in source.root.glob(pattern)]
    model.append(code / "model.tar.gz")
    given = dict(_walk(code, [path for path in model if isinstance(path, Path)]))
    # A settings file can hold the api_key, and only the model's own is read.
    if (stray := given.pop(SETTINGS_FILE, None)) and stray.parent.resolve() != source.root:
        logger.warning("%s is left out: settings are read from the model's folder, not from --code.", stray)
    if not given:
        raise LoadError(f"--code {code} holds no files.")
    return given


def code_files(theirs: dict[str, Path]) -> Files:
    """Everything in code/ but the requirements, by path inside it."""
    files: Files = {name: data_file(f"code/{name}") for name in ("inference.py", "handler.py")}
    files |= runtime_files()
    files |= {name: path for name, path in theirs.items() if name != REQUIREMENTS}
    if script := theirs.get("inference.py"):
        text = script.read_bytes()
        _require_python(script, text)
        # A toolkit imports this file directly, so the file itself has to fill in the hooks that it lacks.
        if not _COMPLETED.search(text.rstrip()):
            files["inference.py"] = text.rstrip() + b"\n" + FOOTER.encode()
    return files


def _require_python(script: Path, text: bytes) -> None:
    try:
        compile(text, script, "exec", dont_inherit=True)
    except (SyntaxError, ValueError) as error:
        raise LoadError(f"{script} is not valid Python: {error}.") from None


def _walk(top: Path, skip: Iterable[Path]) -> Iterator[tuple[str, Path]]:
    """Leaves out hidden files, where .env and .git keep secrets, and Python's own by-products."""
    skipped = set(map(_place, skip))

    def wanted(path: Path) -> bool:
        by_product = path.name == "__pycache__" or path.suffix == ".pyc" or (path / "pyvenv.cfg").exists()
        # A link to a folder above itself would never end.
        loops = path.is_symlink() and path.parent.resolve().is_relative_to(path.resolve())
        return not (path.name.startswith(".") or by_product or loops or _place(path) in skipped)

    for parent, folders, names in os.walk(top, followlinks=True):
        folders[:] = [name for name in folders if wanted(Path(parent, name))]
        for path in filter(wanted, (Path(parent, name) for name in names)):
            yield path.relative_to(top).as_posix(), path


def _place(path: Path) -> Path:
    # A file's own link is not followed: in the Hub's cache, files with the same content share a target.
    return path.resolve() if path.is_dir() else path.parent.resolve() / path.name
