"""Digests of files, which are remembered for large ones."""

import hashlib
from contextlib import suppress
from pathlib import Path

from sagegen.sources.cache import cache_folder

LARGE = 4 << 20  # bytes; above this a file is weights or a wheel, and worth remembering the digest of


def file_stamp(path: Path) -> str | None:
    """Returns text that changes whenever the file does, without reading it. None if there is no file."""
    if not path.is_file():
        return None
    status = path.stat()
    return ascii((path.resolve(), status.st_size, status.st_mtime_ns, status.st_ctime_ns))


def file_digest(path: Path) -> str:
    """Returns the SHA-256 of a file. A large one is read again only when it has changed."""
    if path.stat().st_size <= LARGE:
        return hashlib.sha256(path.read_bytes()).hexdigest()
    note = cache_folder("digests") / hashlib.sha256(str(file_stamp(path)).encode()).hexdigest()
    if note.is_file() and len(note.read_text()) == 64:
        return note.read_text()
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    with suppress(OSError):  # the note only saves time
        note.write_text(digest)
    return digest
