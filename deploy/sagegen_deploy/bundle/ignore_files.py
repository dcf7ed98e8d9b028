"""Reads .gitignore and .sagegenignore, whose patterns dulwich matches as git does."""

import io
import json
import os
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath

from dulwich.ignore import Pattern, read_ignore_patterns
from dulwich.wildmatch import MalformedPattern

from sagegen.errors import LoadError

_GITIGNORE = ".gitignore"


def read_lines(path: Path) -> list[str]:
    """The lines of a file that a user typed, or none if it is not there. Raises LoadError."""
    if not path.is_file():
        return []
    try:
        data = path.read_bytes()
        # A file's name may hold any bytes, and Python spells those that are not UTF-8 in this way.
        return data.decode(json.detect_encoding(data), errors="surrogateescape").splitlines()
    except (OSError, UnicodeDecodeError) as error:
        raise LoadError(f"{path} cannot be read: {error}.") from None


class IgnoreFile:
    """The patterns of one file. The last one that matches decides, and none does where there is no file."""

    def __init__(self, path: Path) -> None:
        self._last_first: list[Pattern] = []
        for line in read_ignore_patterns(io.BytesIO(os.fsencode("\n".join(read_lines(path))))):
            with suppress(MalformedPattern):  # in git, such a line matches nothing
                self._last_first.insert(0, Pattern(line))

    def ignores(self, name: str, *, is_folder: bool) -> bool | None:
        """What git reads here about this very path: False for a line with "!", and None for no line."""
        encoded = os.fsencode(name)
        for pattern in self._last_first:
            if pattern.matches(encoded, is_folder):
                return pattern.is_exclude
        return None

    def covers(self, name: str) -> bool | None:
        """The same for a file and its folders together. So "!" works inside an ignored folder too."""
        for pattern in self._last_first:
            folders = PurePosixPath(name).parents[:-1]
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
        """Whether a pattern names this very path. The nearest file that has an opinion decides."""
        parts = name.split("/")
        views = []  # each file, and the path as seen from it
        for depth in reversed(range(len(parts))):
            views.append((self._file_in("/".join(parts[:depth])), "/".join(parts[depth:])))
        views += [(file, f"{way_down}/{name}") for file, way_down in self._outer]
        for file, path in views:
            verdict = file.ignores(path, is_folder=is_folder)
            if verdict is not None:
                return verdict
        return False


def _repository_above(top: Path) -> list[Path]:
    """The folders from `top`'s parent up to the root of its git repository. None outside a repository."""
    folders = [top, *top.parents]
    for depth, folder in enumerate(folders):
        if (folder / ".git").exists():
            return folders[1 : depth + 1]
    return []
