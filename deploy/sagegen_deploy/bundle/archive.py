"""Writes a bundle as a model.tar.gz or as a folder: the same bytes every time, and whole or not at all."""

import os
import struct
import tarfile
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO

from sagegen import disk
from sagegen.errors import LoadError
from sagegen_deploy.bundle.destination import GZIP_HEADER, check, remember
from sagegen_deploy.bundle.entry import Entry
from sagegen_deploy.bundle.manifest import Bundle
from sagegen_deploy.terminal import progress

_CHUNK = 2 << 20
_WORKERS = min(os.cpu_count() or 1, 16)
_DENSE = (".safetensors", ".bin", ".whl")
_LAST_BLOCK = b"\x03\x00"

Advance = Callable[[int], None]
Chunk = tuple[bytes, bool]  # data, and whether it is dense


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
        _gzip(_tar(bundle.entries, advance), file)


def write_folder(bundle: Bundle, destination: Path, *, force: bool = False) -> None:
    """Copies the files into a folder, on the same terms as `write`."""
    check(destination, is_archive=False, force=force, inputs=bundle.inputs)
    with disk.replacing(destination) as draft, progress("Copying", bundle.size) as advance:
        for entry in bundle.entries:
            (draft / entry.name).parent.mkdir(parents=True, exist_ok=True)
            with (draft / entry.name).open("wb") as file:
                file.writelines(_read(entry, advance))
        check(destination, is_archive=False, force=force)  # copying takes a while
        if destination.exists():  # a rename replaces only an empty folder. This one goes with the scratch
            destination.resolve().rename(draft.with_name(f"{draft.name}-replaced"))
    remember(destination)


def _read(entry: Entry, advance: Advance) -> Iterator[bytes]:
    done = 0
    with entry.open() as file:
        while data := file.read(_CHUNK):
            done += len(data)
            advance(len(data))
            yield data
    if done != entry.size:
        raise LoadError(f"{entry.name} changed while it was being packed. Try again once it is complete.")


def _tar(entries: Iterable[Entry], advance: Advance) -> Iterator[Chunk]:
    for entry in entries:
        header = tarfile.TarInfo(entry.name)  # mode 644, owner root, time 0
        header.size = entry.size
        yield header.tobuf(tarfile.PAX_FORMAT, "utf-8"), False
        for data in _read(entry, advance):
            yield data, entry.name.endswith(_DENSE)
        yield bytes(-entry.size % tarfile.BLOCKSIZE), False
    yield bytes(tarfile.RECORDSIZE), False


def _gzip(chunks: Iterable[Chunk], file: BinaryIO) -> None:
    """One ordinary gzip member, from chunks that are deflated side by side and each end on a byte."""
    checksum = length = 0
    pending: deque[Future[bytes]] = deque()
    file.write(GZIP_HEADER)
    with ThreadPoolExecutor(_WORKERS) as pool:
        for data, dense in chunks:
            pending.append(pool.submit(_deflate, data, dense))
            checksum, length = zlib.crc32(data, checksum), length + len(data)
            if len(pending) > 2 * _WORKERS:
                file.write(pending.popleft().result())
        file.writelines(future.result() for future in pending)
    file.write(_LAST_BLOCK + struct.pack("<II", checksum, length % 2**32))


def _deflate(data: bytes, dense: bool) -> bytes:
    # Weights do not repeat, so the slow search for matches is skipped. Huffman codes still shrink exponents.
    strategy = zlib.Z_HUFFMAN_ONLY if dense else zlib.Z_DEFAULT_STRATEGY
    deflater = zlib.compressobj(6, zlib.DEFLATED, -zlib.MAX_WBITS, 9, strategy)
    return deflater.compress(data) + deflater.flush(zlib.Z_SYNC_FLUSH)
