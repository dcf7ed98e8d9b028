"""One file of a bundle."""

import hashlib
import io
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, Self

from sagegen.errors import LoadError
from sagegen.sources.digests import file_digest


@dataclass(frozen=True)
class Entry:
    """A file that a bundle will hold: one on disk, or bytes that sagegen made."""

    name: str  # its path inside the bundle
    size: int
    content: Path | bytes = field(repr=False)

    @classmethod
    def of(cls, name: str, content: Path | bytes) -> Self:
        """Returns the entry with this content, and its present size. Raises LoadError if it is unreadable."""
        if isinstance(content, bytes):
            return cls(name, len(content), content)
        if not content.is_file() or not os.access(content, os.R_OK):
            raise LoadError(f"{content} cannot be read: it is a broken link, no file, or not permitted.")
        return cls(name, content.stat().st_size, content.resolve())

    def open(self) -> BinaryIO:
        """Opens the content for reading."""
        if isinstance(self.content, bytes):
            return io.BytesIO(self.content)
        return self.content.open("rb")

    def read(self) -> bytes:
        """Returns the whole content."""
        with self.open() as file:
            return file.read()

    def digest(self) -> str:
        """Returns the SHA-256 of the content."""
        if isinstance(self.content, bytes):
            return hashlib.sha256(self.content).hexdigest()
        return file_digest(self.content)
