"""Unpacks an archive into the cache, once, and never outside its own folder there.

Each archive has an entry in the cache: a folder with `files/`, and with `origin`, which holds the archive's
path. Every process that uses the files has a shared lock on `origin`.
"""

import contextlib
import gzip
import hashlib
import logging
import lzma
import os
import posixpath
import tarfile
import zipfile
import zlib
from pathlib import Path, PureWindowsPath
from typing import IO

from sagegen.disk import creating_folder, discard_folder, hold
from sagegen.errors import LoadError, quote
from sagegen.sources.cache import cache_folder

logger = logging.getLogger(__name__)

_ERRORS_OF_DAMAGE = (
    tarfile.TarError,
    zipfile.BadZipFile,
    gzip.BadGzipFile,
    zlib.error,
    lzma.LZMAError,
    EOFError,
    ValueError,  # a name that no file can have
    RuntimeError,  # a zip's method or password
)
_held: dict[Path, IO[bytes]] = {}  # the locked `origin` of each entry, open for the life of the process


def unpack(archive: Path) -> Path:
    """Returns the folder with a tar or zip archive's files, unpacking it if need be. Raises LoadError."""
    archive = archive.resolve()
    cache = cache_folder("archives")
    try:
        entry = cache / _entry_name(archive)
        files = entry / "files"
        _mark_in_use(entry, archive)
        if not files.is_dir():
            _remove_outdated_entries(cache)
            logger.info("Unpacking %s into %s.", archive, files)
            with creating_folder(files) as draft:
                _extract(archive, draft)
    except _ERRORS_OF_DAMAGE as error:
        raise LoadError(f"{archive} is cut short or damaged ({error}). Copy or package it again.") from None
    except OSError as error:
        raise LoadError(
            f"{archive} was not unpacked into {cache}: {error}. XDG_CACHE_HOME says where it goes."
        ) from None
    return files


def _entry_name(archive: Path) -> str:
    """Returns the name of the archive's entry in the cache, which changes when the archive does."""
    status = archive.stat()
    identity = (archive, status.st_size, status.st_mtime_ns, status.st_ino)
    return hashlib.sha256(ascii(identity).encode()).hexdigest()[:24]


def _mark_in_use(entry: Path, archive: Path) -> None:
    """Creates the entry if it is new, and locks it against removal until this process ends."""
    if entry in _held and entry.is_dir():
        return
    entry.mkdir(exist_ok=True)
    origin = (entry / "origin").open("ab", buffering=0)
    _held[entry] = origin
    hold(origin, shared=True)
    if origin.tell() == 0:
        (entry / "origin").write_bytes(os.fsencode(archive))


def _remove_outdated_entries(cache: Path) -> None:
    """Removes the entries that no process uses and whose archive has changed or gone."""
    for entry in cache.iterdir():
        with contextlib.suppress(OSError), (entry / "origin").open("rb+") as origin:
            recorded_path = os.fsdecode(origin.read())
            if not recorded_path:  # another process is only just creating it
                continue
            archive = Path(recorded_path)
            is_current = archive.exists() and _entry_name(archive) == entry.name
            if not is_current and hold(origin):
                discard_folder(entry)


def _extract(archive: Path, folder: Path) -> None:
    """Extracts a tar or a zip archive into `folder`. Raises LoadError for any other file."""
    if tarfile.is_tarfile(archive):
        _untar(archive, folder)
    elif archive.suffix == ".zip":
        _unzip(archive, folder)
    else:
        raise LoadError(
            f"{archive} is not a tar or zip archive, or is cut short. For a model, name its folder."
        )


def _untar(archive: Path, folder: Path) -> None:
    """Extracts a tar archive into `folder`, and refuses any name or link that leads outside.

    Links wait until the end and become files. With no symbolic link on disk, no name can lead outside.
    """
    links: dict[str, str] = {}  # each one's target, from the top of the archive
    with tarfile.open(archive) as tar:
        tar.extraction_filter = getattr(tarfile, "data_filter", None)  # Debian 12's Python has none
        for member in tar:
            member.name = _safe_name(member.name, archive)
            if member.issym():
                links[member.name] = posixpath.join(posixpath.dirname(member.name), member.linkname)
            elif member.islnk():
                links[member.name] = member.linkname
            elif member.isdev():
                raise LoadError(f"{archive} holds {quote(member.name)}, which is a device or a pipe.")
            else:
                tar.extract(member, folder, set_attrs=False)
        while tar.fileobj.read(1 << 20):  # gzip checks its sum only at the end
            pass
    _make_hard_links(links, archive, folder)


def _make_hard_links(links: dict[str, str], archive: Path, folder: Path) -> None:
    """Makes each link a second name of its target. Raises LoadError if that is no file inside `folder`."""
    for name, target in links.items():
        original = Path(os.path.normpath(folder / target))
        if not original.is_relative_to(folder) or not original.is_file():
            raise LoadError(
                f"In {archive}, {quote(name)} is a link to {quote(target)}, "
                "which is not a file in the archive. Pack it again with `tar --dereference`."
            )
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).hardlink_to(original)


def _unzip(archive: Path, folder: Path) -> None:
    """Extracts the files of a zip archive into `folder`, and refuses any name that leads outside."""
    with zipfile.ZipFile(archive) as zipped:
        for member in zipped.infolist():
            if not member.filename.endswith(("/", "\\")):
                member.filename = _safe_name(member.filename, archive)
                zipped.extract(member, folder)


def _safe_name(name: str, archive: Path) -> str:
    """Returns a member's name with forward slashes. Raises LoadError if it is absolute or has `..`."""
    # The libraries would silently move an absolute name inside, and take a backslash for a letter.
    path = PureWindowsPath(name)  # which knows both separators, and drives
    if path.anchor or ".." in path.parts:
        raise LoadError(f"{archive} holds {quote(name)}, which would land outside its folder.")
    return path.as_posix()
