"""The file that a table's answers go to. It replaces only what sagegen wrote."""

import hashlib
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from sagegen import disk
from sagegen.errors import RequestError
from sagegen.sources.cache import cache_folder
from sagegen_deploy.tables import formats
from sagegen_deploy.tables.rows import Input


@dataclass(frozen=True)
class Output:
    """An output file. With `force`, it may replace a file that sagegen did not write."""

    path: Path
    force: bool = False

    def check_place(self, input: Path) -> None:
        """Raises RequestError if the file cannot be written, or must not be."""
        if self.path.exists() and self.path.samefile(input):
            raise RequestError(
                f"--output {self.path} is the input file, which would be lost. Choose another name."
            )
        if disk.is_stream(self.path):
            return
        if not os.access(Path(os.path.realpath(self.path)).parent, os.W_OK):
            raise RequestError(f"--output {self.path}: its folder does not exist or cannot be written.")
        formats.check_name(self.path, input)
        self._check_replaceable()

    def save(self, table: Input, answers: formats.Answers) -> None:
        """Writes the rows with their answers. An existing file stays until the new one is whole."""
        with disk.replacing(self.path) as draft:
            formats.write(draft, table, answers)
            receipt = _receipt(draft)
            self._check_replaceable()  # someone may have saved a file here during the run
        with suppress(OSError):  # without it, the next run only asks for --force
            receipt.touch()

    def _check_replaceable(self) -> None:
        """Raises RequestError if a file is there that sagegen did not write, unless `force` is set."""
        if self.force or not self.path.is_file() or self.path.stat().st_size == 0:
            return
        if not _receipt(self.path).exists():
            raise not_ours(str(self.path))


def not_ours(place: str) -> RequestError:
    """Returns the error for an output that exists and is not sagegen's."""
    return RequestError(
        f"{place} exists, and is not as sagegen wrote it. Choose another --output, or add --force to "
        "replace it."
    )


def _receipt(path: Path) -> Path:
    """Returns the path of the empty cache file which, if it exists, says that sagegen wrote this content.

    It is named for the content's digest, so an output that the user has edited is safe too.
    """
    with path.open("rb") as file:
        return cache_folder("outputs") / hashlib.file_digest(file, "sha256").hexdigest()
