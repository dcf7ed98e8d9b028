"""What a bundle may be written over: nothing, or one that sagegen wrote and nobody has changed."""

import hashlib
import os
import tarfile
import zlib
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

from sagegen import disk
from sagegen.errors import LoadError
from sagegen.sources.cache import cache_folder
from sagegen.sources.files import REQUIREMENTS
from sagegen_deploy.bundle.parallel_gzip import GZIP_HEADER
from sagegen_deploy.bundle.pins import OURS


def check(destination: Path, *, is_archive: bool, force: bool, inputs: Iterable[Path] = ()) -> None:
    """Raises LoadError if writing a bundle there would lose anything. `force` never costs the `inputs`."""
    with disk.writing(destination):
        if not destination.exists() or (is_archive and disk.is_stream(destination)):
            return
        if is_archive and destination.is_dir():
            raise LoadError(f"{destination} is a folder. Give the archive's own name, such as model.tar.gz.")
        if not is_archive and not destination.is_dir():
            raise LoadError(f"{destination} is not a folder. Choose another, or end it in .tar.gz.")
        if _is_empty(destination):
            return
        _refuse_protected_place(destination, inputs)
        if force:
            return
        if is_archive and not _is_our_archive(destination.resolve(), _size_and_time(destination)):
            raise LoadError(
                f"{destination} exists, and sagegen did not write it. Give another -o, or --force to "
                "replace it."
            )
        if not is_archive and not _is_unchanged(destination):
            raise LoadError(
                f"{destination} is not an empty folder, nor a bundle just as sagegen wrote it here. Give "
                "another -o, or --force to delete all that it holds."
            )


def remember(folder: Path) -> None:
    """Notes a folder as it was just written. The note is in the cache, so the bundle holds nothing of it."""
    with suppress(OSError):  # without the note, replacing the folder takes --force
        _note_path(folder).write_text(_fingerprint(folder))


def _is_empty(path: Path) -> bool:
    if path.is_dir():
        return not any(path.iterdir())
    return path.stat().st_size == 0


def _refuse_protected_place(destination: Path, inputs: Iterable[Path]) -> None:
    """Raises LoadError if the destination holds an input, the current or home folder, or a git repository."""
    place = destination.resolve()
    for path in inputs:
        if os.path.exists(path) and path.resolve().is_relative_to(place):  # noqa: PTH110 (it may be a Hub id)
            raise LoadError(
                f"The bundle would overwrite {path}, which it is made from, and what it leaves out would "
                "be lost. Give another -o."
            )
    if Path.cwd().is_relative_to(place) or Path.home().resolve().is_relative_to(place):
        raise LoadError(f"{destination} holds the current folder or your home folder. Give another -o.")
    if (place / ".git").exists():
        raise LoadError(f"{destination} is a git repository. Give another -o, and copy the files from there.")


@cache  # the command asks before its slow steps and again after them, and base weights come before code/
def _is_our_archive(path: Path, size_and_time: tuple[int, int]) -> bool:
    """Returns whether sagegen wrote the archive. `size_and_time` only keys the cache of answers.

    It must have sagegen's requirements, in the form of every release: no folders, dates or owners. So a
    training job's output that holds a copy of a bundle's code/ does not pass, nor one that was repacked.
    """
    with path.open("rb") as file:
        if file.read(len(GZIP_HEADER)) != GZIP_HEADER:
            return False
    with suppress(tarfile.TarError, EOFError, OSError, zlib.error), tarfile.open(path, "r:gz") as archive:
        for member in archive:
            if not member.isreg() or member.mtime or member.uname or member.mode != 0o644:
                return False
            if member.name == f"code/{REQUIREMENTS}":
                listing = archive.extractfile(member)
                return listing is not None and OURS.encode() in listing.read()
    return False


def _is_unchanged(folder: Path) -> bool:
    """Returns whether the folder is still as `remember` last saw it."""
    note = _note_path(folder)
    return note.is_file() and note.read_text() == _fingerprint(folder)


def _note_path(folder: Path) -> Path:
    """Returns the path of the cache's file that holds this folder's fingerprint."""
    return cache_folder("folders") / hashlib.sha256(os.fsencode(folder.resolve())).hexdigest()


def _fingerprint(folder: Path) -> str:
    """Returns a digest that changes when a file is added, removed or edited, but not when it is served."""
    files = [path for path in folder.rglob("*") if not path.is_dir() and path.parent.name != "__pycache__"]
    listing = sorted((path.relative_to(folder).as_posix(), _size_and_time(path)) for path in files)
    return hashlib.sha256(ascii(listing).encode()).hexdigest()


def _size_and_time(path: Path) -> tuple[int, int]:
    """Returns the size and the time of change of a file, or of the link itself if that is broken."""
    status = path.stat() if path.exists() else path.lstat()
    return status.st_size, status.st_mtime_ns
