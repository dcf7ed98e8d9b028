"""A folder of model files. A local one has them all; hub.py's fetches them when asked."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

from sagegen.errors import LoadError
from sagegen.sources.files import matching

_MAX_DEPTH = 4
_SKIPPED_FOLDERS = ("__MACOSX", "__pycache__")
_MAX_NAMES_SHOWN = 8


@dataclass(frozen=True)
class Folder:
    """A folder that may hold a model, an adapter or a tokenizer."""

    path: Path
    label: str  # what the user calls it
    trusted: bool = True  # False for what came from the Hub

    @cached_property
    def names(self) -> list[str]:
        """Returns the files in the folder and a few levels below, as sorted relative paths."""
        return sorted(self._list_files())

    def _list_files(self) -> Iterable[str]:
        """Yields the relative path of each file that is not hidden."""
        if not os.access(self.path, os.R_OK | os.X_OK):
            raise LoadError(f"{self.path} cannot be read: permission denied.")
        for parent, folders, files in os.walk(self.path, followlinks=True):
            parts = Path(parent).relative_to(self.path).parts
            # os.walk enters only the folders that stay in its list.
            folders[:] = [
                name for name in folders if not name.startswith(".") and name not in _SKIPPED_FOLDERS
            ]
            if len(parts) >= _MAX_DEPTH:
                folders.clear()
            for name in files:
                if not name.startswith("."):
                    yield "/".join((*parts, name))

    def fetch(self, names: Iterable[str]) -> None:
        """Makes sure that these of its files are on disk. A local folder has nothing to do."""

    def take(self, patterns: Iterable[str]) -> list[Path]:
        """Fetches the files that fit any of the patterns, and returns their paths."""
        names = matching(self.names, patterns)
        self.fetch(names)
        return [self.path / name for name in names]

    def has(self, *patterns: str) -> bool:
        """Returns whether any file fits any of the patterns."""
        return bool(matching(self.names, patterns))

    def has_folder(self, name: str) -> bool:
        """Returns whether the subfolder with this relative path holds any file."""
        return any(file.startswith(f"{name}/") for file in self.names)

    def child(self, name: str) -> Self:
        """Returns the subfolder with this relative path."""
        return replace(self, path=self.path / name, label=f"{self.label}/{name}")

    def contents(self) -> str:
        """Returns a sentence that names the first few files, for an error message."""
        if not self.names:
            return "It is empty."
        outermost_first = sorted(self.names, key=lambda name: name.count("/"))
        shown = ", ".join(map(repr, outermost_first[:_MAX_NAMES_SHOWN]))
        if len(self.names) > _MAX_NAMES_SHOWN:
            shown += f" and {len(self.names) - _MAX_NAMES_SHOWN:,} more"
        return f"It holds {shown}."
