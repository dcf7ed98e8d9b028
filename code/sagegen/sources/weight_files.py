"""Picks one copy of a folder's weights, and checks that each file is whole without loading it."""

import json
import zipfile
from pathlib import Path
from typing import Any

from sagegen.errors import LoadError, quote
from sagegen.sources.files import ADAPTER_CONFIG, CHAT_TEMPLATE_FILES, GENERATION_CONFIG, read_json
from sagegen.sources.folder import Folder

# In the order that transformers and peft prefer them.
MODEL_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")

_MAX_HEADER = 100_000_000  # safetensors' own limit
_REMEDY = "Copy or download it again."


def weight_files(folder: Path) -> list[Path]:
    """The files that hold the tensors of the model, or else the adapter, in `folder`. Raises LoadError."""
    files = take_weights(Folder(folder, str(folder)), (*MODEL_WEIGHTS, *ADAPTER_WEIGHTS))
    return [path for path in files if path.suffix != ".json"]


def adapter_files(folder: Folder) -> list[Path]:
    """Fetches and checks what a server needs of an adapter: its config first, then its other files."""
    if not folder.take([ADAPTER_CONFIG]):
        raise LoadError(f"{folder.label} is not a PEFT adapter: it has no {ADAPTER_CONFIG}.")
    read_json(folder.path / ADAPTER_CONFIG)
    weights = take_weights(folder, ADAPTER_WEIGHTS)
    return [folder.path / ADAPTER_CONFIG, *weights, *folder.take((GENERATION_CONFIG, *CHAT_TEMPLATE_FILES))]


def take_weights(folder: Folder, choices: tuple[str, ...]) -> list[Path]:
    """Fetches and checks the first of `choices` that is there: one file, or an index and its shards."""
    first = next((name for name in choices if name in folder.names), None)
    if first is None:
        raise LoadError(
            f"{folder.label} has no weights that sagegen reads ({', '.join(choices)}). {folder.contents()}"
        )
    folder.fetch([first])
    names = _shards(folder, first) if first.endswith(".json") else [first]
    folder.fetch(names)
    for name in names:
        _check(folder.path / name)
    return [folder.path / name for name in dict.fromkeys((first, *names))]


def _shards(folder: Folder, index: str) -> list[str]:
    places = read_json(folder.path / index).get("weight_map")
    if not isinstance(places, dict) or not places:
        raise LoadError(f"{folder.path / index} has no weight_map. {_REMEDY}")
    shards = sorted({str(name) for name in places.values()})
    for name in shards:
        if name not in folder.names:  # which also keeps an index from naming a file elsewhere
            raise LoadError(f"{folder.label} lacks {quote(name)}, which {index} lists. {_REMEDY}")
    return shards


def _check(path: Path) -> None:
    try:
        with path.open("rb") as file:
            start = file.read(32)
    except OSError as error:
        raise LoadError(f"{path} cannot be read: {error.strerror}.") from None
    if start.startswith(b"version https://git-lfs"):
        raise LoadError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull` in its folder.")
    if path.suffix == ".safetensors":
        read_header(path)
    # torch saves a zip, whose directory is at its end; before 1.6 it saved a pickle, which has no length.
    elif not start.startswith(b"\x80") and not zipfile.is_zipfile(path):
        raise LoadError(f"{path} is cut short or damaged ({path.stat().st_size:,} bytes). {_REMEDY}")


def read_header(path: Path) -> dict[str, Any]:
    """Each tensor's `dtype` and `shape` in a safetensors file, which must be whole. Raises LoadError."""
    try:
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length) if length <= _MAX_HEADER else b"")
        tensors = {name: entry for name, entry in header.items() if name != "__metadata__"}
        expected = 8 + length + max((entry["data_offsets"][1] for entry in tensors.values()), default=0)
    except (ValueError, LookupError, TypeError, AttributeError):
        raise LoadError(f"{path} is cut short or damaged: its header cannot be read. {_REMEDY}") from None
    if (size := path.stat().st_size) != expected:
        fault = "cut short" if size < expected else "damaged"
        raise LoadError(f"{path} is {fault}: it has {size:,} bytes, not {expected:,}. {_REMEDY}")
    return tensors
