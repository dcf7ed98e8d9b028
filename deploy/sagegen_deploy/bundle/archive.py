"""Writes a bundle as a model.tar.gz or as a folder: the same bytes every time, and whole or not at all."""

import shutil
import tarfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from sagegen import disk
from sagegen.errors import LoadError
from sagegen_deploy.bundle.destination import check, remember
from sagegen_deploy.bundle.entry import Entry
from sagegen_deploy.bundle.manifest import Bundle
from sagegen_deploy.bundle.parallel_gzip import gzip_into
from sagegen_deploy.terminal import progress

_CHUNK_BYTES = 2 << 20
# Weights and wheels do not repeat themselves. Huffman codes still shrink the weights' exponents.
_SUFFIXES_WITHOUT_REPEATS = (".safetensors", ".bin", ".whl")

Advance = Callable[[int], None]  # moves a progress bar on by that many bytes


def write(bundle: Bundle, destination: Path, *, force: bool = False) -> None:
    """Writes a .tar.gz, in bounded memory. What was at `destination` stays until the new one is whole.

    Raises LoadError if that is not sagegen's own, unless `force` is set.
    """
    check(destination, is_archive=True, force=force, inputs=bundle.inputs)
    with (
        disk.replacing(destination) as draft,
        draft.open("wb") as file,
        progress("Packing", bundle.size) as advance,
    ):
        _write_tar_gz(bundle, file, advance)


def write_folder(bundle: Bundle, destination: Path, *, force: bool = False) -> None:
    """Copies the files into a folder, on the same terms as `write`."""
    check(destination, is_archive=False, force=force, inputs=bundle.inputs)
    with disk.replacing(destination) as draft, progress("Copying", bundle.size) as advance:
        for entry in bundle.entries:
            path = draft / entry.name
            path.parent.mkdir(parents=True, exist_ok=True)
            with _reading(entry, advance) as reader, path.open("wb") as file:
                shutil.copyfileobj(reader, file, _CHUNK_BYTES)
        check(destination, is_archive=False, force=force)  # copying takes a while
        if destination.exists():  # a rename replaces only an empty folder. This one goes with the scratch
            destination.resolve().rename(draft.with_name(f"{draft.name}-replaced"))
    remember(destination)


def _write_tar_gz(bundle: Bundle, file: BinaryIO, advance: Advance) -> None:
    """Writes the bundle's files as a gzipped tar that holds no dates, owners or folders."""
    with (
        gzip_into(file) as gzipped,
        tarfile.TarFile(fileobj=gzipped, mode="w", encoding="utf-8", copybufsize=_CHUNK_BYTES) as tar,
    ):
        for entry in bundle.entries:
            member = tarfile.TarInfo(entry.name)  # mode 644, owner root, time 0
            member.size = entry.size
            gzipped.huffman_only = entry.name.endswith(_SUFFIXES_WITHOUT_REPEATS)
            with _reading(entry, advance) as reader:
                tar.addfile(member, reader)


class _EntryReader:
    """Reads a bundle's file, moves the progress bar, and notices when the file's size is not as planned."""

    def __init__(self, entry: Entry, file: BinaryIO, advance: Advance) -> None:
        self._entry = entry
        self._file = file
        self._advance = advance
        self._num_bytes_left = entry.size

    def read(self, size: int = _CHUNK_BYTES, /) -> bytes:
        """Returns up to `size` bytes. Raises LoadError if the file ends sooner or later than planned."""
        data = self._file.read(size)
        if len(data) != min(size, self._num_bytes_left):
            raise LoadError(
                f"{self._entry.name} changed while it was being packed. Try again once it is complete."
            )
        self._num_bytes_left -= len(data)
        self._advance(len(data))
        return data


@contextmanager
def _reading(entry: Entry, advance: Advance) -> Iterator[_EntryReader]:
    """Opens a bundle's file for a block that reads all of it. Raises LoadError if its size has changed."""
    with entry.open() as file:
        reader = _EntryReader(entry, file, advance)
        yield reader
        reader.read(1)  # tarfile stops at the planned size, so it would miss that the file has grown
