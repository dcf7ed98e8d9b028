"""Writes gzip on several cores. The bytes do not depend on how many there are."""

import io
import os
import struct
import zlib
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import TYPE_CHECKING, BinaryIO

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

GZIP_HEADER = b"\x1f\x8b\x08\x00\x00\x00\x00\x00\x00\xff"  # deflate, with no name, time or system

_WORKERS = min(os.cpu_count() or 1, 16)
_LAST_BLOCK = b"\x03\x00"  # an empty block of deflate, marked as final


class GzipWriter(io.RawIOBase):
    """A file object that deflates each `write` on a pool's thread, and writes the results in order."""

    def __init__(self, file: BinaryIO, pool: ThreadPoolExecutor) -> None:
        self.huffman_only = False  # True skips the slow search for repeats, for data that has none
        self._file = file
        self._pool = pool
        self._pending: deque[Future[bytes]] = deque()
        self._checksum = 0
        self._num_bytes = 0

    def write(self, data: "ReadableBuffer", /) -> int:
        """Queues the data as one piece. Waits for the oldest piece when many are queued, to bound memory."""
        piece = bytes(data)
        self._pending.append(self._pool.submit(_deflate, piece, self.huffman_only))
        self._checksum = zlib.crc32(piece, self._checksum)
        self._num_bytes += len(piece)
        if len(self._pending) > 2 * _WORKERS:
            self._file.write(self._pending.popleft().result())
        return len(piece)

    def tell(self) -> int:
        """Returns the number of bytes given to `write` so far."""
        return self._num_bytes

    def finish(self) -> None:
        """Writes the pieces that are still queued, and then gzip's trailer."""
        while self._pending:
            self._file.write(self._pending.popleft().result())
        self._file.write(_LAST_BLOCK + struct.pack("<II", self._checksum, self._num_bytes % 2**32))


@contextmanager
def gzip_into(file: BinaryIO) -> Iterator[GzipWriter]:
    """Yields a writer whose data becomes one ordinary gzip member in `file`, if the block ends well."""
    file.write(GZIP_HEADER)
    with ThreadPoolExecutor(_WORKERS) as pool:
        writer = GzipWriter(file, pool)
        yield writer
        writer.finish()


def _deflate(data: bytes, huffman_only: bool) -> bytes:
    """Returns the data as deflate blocks that end on a whole byte, so that pieces can be joined."""
    strategy = zlib.Z_HUFFMAN_ONLY if huffman_only else zlib.Z_DEFAULT_STRATEGY
    deflater = zlib.compressobj(level=6, wbits=-zlib.MAX_WBITS, memLevel=9, strategy=strategy)
    return deflater.compress(data) + deflater.flush(zlib.Z_SYNC_FLUSH)
