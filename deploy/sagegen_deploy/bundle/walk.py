"""Lists the files of a user's folder."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from sagegen.errors import LoadError
from sagegen.settings import SETTINGS_FILE

IGNORE_FILE = ".sagegenignore"
ALLOW_FILE = ".sagegenallow"
WHEELS = "vendored"  # the folder in code/ that --vendor fills


@dataclass
class Listing:
    """A folder's files, and what was passed over. Both go by their path inside the folder."""

    top: Path
    files: dict[str, Path] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)  # the reason for each


def walk(top: Path, skip: Iterable[Path] = ()) -> Listing:
    """Lists what could be packed from `top`, following links. What is in `skip` is not even mentioned."""
    listing = Listing(top)
    skipped = {_comparable_path(path) for path in skip}

    def visit(folder: Path, ancestors: tuple[Path, ...]) -> None:
        """Adds a folder's files to the listing. `ancestors` are the resolved folders that led here."""
        for path in _children(folder):
            if path.name == "__pycache__" or path.suffix == ".pyc" or _comparable_path(path) in skipped:
                continue
            name = path.relative_to(top).as_posix()
            reason = _why_never_packed(path)
            if reason:
                listing.left_out[name] = reason
            elif not path.is_dir():
                listing.files[name] = path
            else:
                target = path.resolve()
                is_loop = any(ancestor.is_relative_to(target) for ancestor in ancestors)
                if not is_loop:
                    visit(path, (*ancestors, target))

    visit(top, (top.resolve(),))
    return listing


def importable_files(folders: Sequence[Path]) -> dict[str, Path]:
    """Returns the user's files in the folders that a script imports from, by their path there.

    An earlier folder's file hides a later one's.
    """
    added_by_sagegen = [folder / name for folder in folders for name in ("sagegen", WHEELS)]
    files: dict[str, Path] = {}
    for folder in reversed(folders):
        files |= walk(folder, skip=added_by_sagegen).files
    return files


def is_bundle(folder: Path) -> bool:
    """Returns whether `sagegen package` made this folder, or the archive that it came from."""
    return (folder / SETTINGS_FILE).is_file() and (folder / "code/sagegen/__init__.py").is_file()


def _children(folder: Path) -> list[Path]:
    """Returns what is directly in the folder, sorted. Raises LoadError."""
    try:
        return sorted(folder.iterdir())
    except OSError as error:
        raise LoadError(f"{folder} cannot be read: {error.strerror}.") from None


def _why_never_packed(path: Path) -> str | None:
    """Returns the reason why no bundle holds this file or folder, or None if one may."""
    if path.name.startswith(".") and path.name not in (IGNORE_FILE, ALLOW_FILE):
        return "hidden"  # .env and .git keep secrets
    if not path.is_dir():
        return None
    if not os.access(path, os.R_OK | os.X_OK):
        return "not permitted to read"
    if (path / "pyvenv.cfg").exists() or (path / "conda-meta").exists():
        return "Python environments"
    if is_bundle(path):
        return "earlier bundles"
    return None


def _comparable_path(path: Path) -> Path:
    """Returns the absolute path with the links to folders resolved, so that two paths can be compared."""
    # A file's own link is not followed: in the Hub's cache, files with the same content share a target.
    if path.is_dir():
        return path.resolve()
    return path.parent.resolve() / path.name
