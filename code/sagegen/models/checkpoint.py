"""Reads a checkpoint one tensor at a time, so that loading never holds a second copy of the model."""

import zipfile
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from sagegen.errors import LoadError
from sagegen.models.tensor_names import without_wrappers
from sagegen.sources.weight_files import MODEL_WEIGHTS, read_header, weight_files


class Checkpoint:
    """The first of `choices` that is in `folder`. A tensor goes by what `rename` makes of its saved name."""

    def __init__(
        self, folder: Path, choices: tuple[str, ...] = MODEL_WEIGHTS,
        rename: Callable[[str], str] = without_wrappers,
    ) -> None:  # fmt: skip
        self.folder = folder
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._places: dict[str, tuple[Path, str]] = {}  # each tensor's file, and its name there
        self._unpickled: tuple[Path, dict[str, Tensor]] | None = None
        for file in weight_files(folder, choices):
            for saved_name, shape in self._shapes_in(file).items():
                name = rename(saved_name)
                if name in self._places and self._places[name][1] != saved_name:
                    raise LoadError(
                        f"{folder} holds the same tensor as {self._places[name][1]} and as {saved_name}. "
                        "Save it again with only one of them."
                    )
                self.shapes[name] = shape
                self._places[name] = file, saved_name
        self.unread = set(self.shapes)

    @property
    def has_renamed(self) -> bool:
        return any(name != saved_name for name, (_, saved_name) in self._places.items())

    def check_shape(self, name: str, found: tuple[int, ...], expected: tuple[int, ...]) -> None:
        if found != expected:
            raise LoadError(
                f"{name} in {self.folder} is {found}, but the model's config makes it {expected}."
            )

    def read(self, name: str) -> Tensor:
        """Mapped from the file where its format allows; the pages are given back with the tensor."""
        file, saved_name = self._places[name]
        self.unread.discard(name)
        if file.suffix != ".safetensors":
            return self._unpickle(file)[saved_name]
        with safe_open(file, "pt") as opened:
            tensor: Tensor = opened.get_tensor(saved_name)
        return tensor

    def _shapes_in(self, file: Path) -> dict[str, tuple[int, ...]]:
        if file.suffix == ".safetensors":
            return {name: tuple(entry["shape"]) for name, entry in read_header(file).items()}
        return {name: tuple(tensor.shape) for name, tensor in self._unpickle(file).items()}

    def _unpickle(self, file: Path) -> dict[str, Tensor]:
        if self._unpickled is None or self._unpickled[0] != file or zipfile.is_zipfile(file):
            try:
                stored = torch.load(
                    file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file)
                )
                self._unpickled = file, {k: v for k, v in stored.items() if isinstance(v, Tensor)}
            except Exception as error:  # unpickling raises many kinds
                raise LoadError(
                    f"{file} cannot be read as plain tensors, and pickled code is never run. "
                    f"Save the model again as safetensors. ({type(error).__name__})"
                ) from error
        return self._unpickled[1]
