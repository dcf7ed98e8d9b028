"""Picks one copy of a folder's weights, and checks that each file is whole without loading it."""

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

_REMEDY = "Copy or download it again."


def weight_files(folder: Path, choices: tuple[str, ...] = (*MODEL_WEIGHTS, *ADAPTER_WEIGHTS)) -> list[Path]:
    """Returns the files with the tensors of the first of `choices` that `folder` has. Raises LoadError."""
    files = take_weights(Folder(folder, str(folder)), choices)
    return [path for path in files if path.suffix != ".json"]


def adapter_files(folder: Folder) -> list[Path]:
    """Fetches, checks and returns the files that a server needs of an adapter. Its config comes first."""
    if not folder.take([ADAPTER_CONFIG]):
        raise LoadError(f"{folder.label} is not a PEFT adapter: it has no {ADAPTER_CONFIG}.")
    read_json(folder.path / ADAPTER_CONFIG)  # refuses a damaged one
    weights = take_weights(folder, ADAPTER_WEIGHTS)
    return [folder.path / ADAPTER_CONFIG, *weights, *folder.take((GENERATION_CONFIG, *CHAT_TEMPLATE_FILES))]


def take_weights(folder: Folder, choices: tuple[str, ...]) -> list[Path]:
    """Fetches, checks and returns the first of `choices` that is there: a file, or an index and shards."""
    present = [name for name in choices if name in folder.names]
    if not present:
        raise LoadError(
            f"{folder.label} has no weights that sagegen reads ({', '.join(choices)}). {folder.contents()}"
        )
    chosen = present[0]
    folder.fetch([chosen])
    if not chosen.endswith(".json"):
        _require_whole(folder.path / chosen)
        return [folder.path / chosen]

    shards = _shard_names(folder, chosen)
    folder.fetch(shards)
    for name in shards:
        _require_whole(folder.path / name)
    return [folder.path / name for name in (chosen, *shards)]


def read_header(path: Path) -> dict[str, Any]:
    """Returns each tensor's `dtype` and `shape` in a safetensors file. Raises LoadError if it is damaged."""
    from safetensors import SafetensorError, safe_open  # a script with its own model needs only pydantic

    tensors = {}
    try:
        with safe_open(path, "numpy") as file:  # "pt" would import torch
            names = file.keys()
            for name in names:
                unread = file.get_slice(name)
                tensors[name] = {"dtype": unread.get_dtype(), "shape": unread.get_shape()}
    except SafetensorError as error:
        size = path.stat().st_size
        raise LoadError(
            f"{path} is cut short or damaged: it has {size:,} bytes ({error}). {_REMEDY}"
        ) from None
    except OSError as error:
        raise LoadError(f"{path} cannot be read: {error}.") from None
    return tensors


def _shard_names(folder: Folder, index: str) -> list[str]:
    """Returns the files that an index lists, sorted. Raises LoadError if the folder lacks one."""
    weight_map = read_json(folder.path / index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise LoadError(f"{folder.path / index} has no weight_map. {_REMEDY}")
    shards = sorted({str(name) for name in weight_map.values()})
    for name in shards:
        if name not in folder.names:  # which also keeps an index from naming a file elsewhere
            raise LoadError(f"{folder.label} lacks {quote(name)}, which {index} lists. {_REMEDY}")
    return shards


def _require_whole(path: Path) -> None:
    """Raises LoadError if a file of weights is unreadable, a Git LFS pointer, or cut short."""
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
