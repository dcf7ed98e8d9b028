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
    name: str  # its path inside the bundle
    size: int
    content: Path | bytes = field(repr=False)

    @classmethod
    def of(cls, name: str, content: Path | bytes) -> Self:
        if isinstance(content, bytes):
            return cls(name, len(content), content)
        if not content.is_file() or not os.access(content, os.R_OK):
            raise LoadError(f"{content} cannot be read: it is a broken link, no file, or not permitted.")
        return cls(name, content.stat().st_size, content.resolve())

    def open(self) -> BinaryIO:
        return io.BytesIO(self.content) if isinstance(self.content, bytes) else self.content.open("rb")

    def read(self) -> bytes:
        return self.content if isinstance(self.content, bytes) else self.content.read_bytes()

    def digest(self) -> str:
        """The SHA-256 of the content."""
        if isinstance(self.content, bytes):
            return hashlib.sha256(self.content).hexdigest()
        return file_digest(self.content)
