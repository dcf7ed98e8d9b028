"""Reads .gitignore and .sagegenignore, whose patterns dulwich matches as git does."""

import io
import os
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath

from dulwich.ignore import Pattern, read_ignore_patterns
from dulwich.wildmatch import MalformedPattern

from sagegen.errors import LoadError
from sagegen.text_file import read_text_file

_GITIGNORE = ".gitignore"


def read_lines(path: Path) -> list[str]:
    """Returns the lines of a file that a user typed, or [] if it is not there. Raises LoadError."""
    if not path.is_file():
        return []
    # A file's name may hold any bytes, and Python spells those that are not UTF-8 in this way.
    return read_text_file(path, LoadError, errors="surrogateescape").splitlines()


class IgnoreFile:
    """The patterns of one file. The last one that matches decides, and none does where there is no file."""

    def __init__(self, path: Path) -> None:
        self._last_first: list[Pattern] = []
        content = os.fsencode("\n".join(read_lines(path)))
        for line in read_ignore_patterns(io.BytesIO(content)):
            with suppress(MalformedPattern):  # in git, such a line matches nothing
                self._last_first.insert(0, Pattern(line))

    def ignores(self, name: str, *, is_folder: bool) -> bool | None:
        """Returns True if a line ignores this very path, False if a "!" line keeps it, or else None."""
        encoded = os.fsencode(name)
        for pattern in self._last_first:
            if pattern.matches(encoded, is_folder):
                return pattern.is_exclude
        return None

    def covers(self, name: str) -> bool | None:
        """Returns True if a line ignores the file or a folder of it, False if a "!" line keeps it, or None.

        So, unlike in git, "!" works inside an ignored folder too.
        """
        folders = PurePosixPath(name).parents[:-1]
        for pattern in self._last_first:
            in_folder = any(pattern.matches(os.fsencode(folder), True) for folder in folders)
            if in_folder or pattern.matches(os.fsencode(name), False):
                return pattern.is_exclude
        return None


class GitIgnore:
    """The .gitignore files that bear on a folder: those in it, and those above it in its repository."""

    def __init__(self, top: Path) -> None:
        self._top = top.resolve()
        self._file_in = cache(lambda folder: IgnoreFile(self._top / folder / _GITIGNORE))
        self._outer: list[tuple[IgnoreFile, str]] = []  # each with the path from there to `top`
        for folder in _repository_above(self._top):
            file = IgnoreFile(folder / _GITIGNORE)
            way_down = self._top.relative_to(folder).as_posix()
            # `outputs/*` says nothing about which of that folder's files are wanted, once a user names it.
            if not file.ignores(f"{way_down}/any name", is_folder=False):
                self._outer.append((file, way_down))

    def ignores(self, name: str, *, is_folder: bool) -> bool:
        """Returns whether this very path is ignored. The nearest file with a matching line decides."""
        parts = name.split("/")
        views = []  # each file, and the path as seen from it
        for depth in reversed(range(len(parts))):
            file = self._file_in("/".join(parts[:depth]))
            views.append((file, "/".join(parts[depth:])))
        views += [(file, f"{way_down}/{name}") for file, way_down in self._outer]
        for file, path in views:
            verdict = file.ignores(path, is_folder=is_folder)
            if verdict is not None:
                return verdict
        return False


def _repository_above(top: Path) -> list[Path]:
    """Returns the folders from `top`'s parent up to the root of its git repository, or [] outside one."""
    folders = [top, *top.parents]
    for depth, folder in enumerate(folders):
        if (folder / ".git").exists():
            return folders[1 : depth + 1]
    return []
