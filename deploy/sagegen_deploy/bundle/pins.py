"""Reads a user's requirements.txt as pip would, to learn which versions it asks for."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from sagegen.errors import LoadError, quote
from sagegen.text_file import read_text_file
from sagegen_deploy.bundle.shipped import data_file

OURS = "# Added by `sagegen package`, which writes everything below this line anew."

_COMMENT = re.compile(r"(^|\s)#.*")
_INCLUDE = re.compile(r"(?:-r|--requirement)[\s=]*(?!.*://)([^\0]+)")
_NO_NAME = re.compile(r"[-.~$]|[^\s;@]*([/\\]|\.(whl|zip|gz)\b)")  # an option, a path or an address
_CREDENTIALS = re.compile(r"(?<=://)[^\s/]+@")
# What sagegen writes below OURS, but for its own packages: bounds, and the options for vendored wheels.
_BOUND_OR_OPTION = re.compile(r"[\w.-]+<=[\w.!]+|--no-index|--find-links vendored")


@dataclass(frozen=True)
class Pins:
    """Statements for pip, with no comments and with included files in place."""

    lines: tuple[str, ...] = ()
    origins: tuple[str, ...] = field(default=(), compare=False)  # each one's file and line, for messages

    @classmethod
    def read(cls, path: Path | None) -> Self:
        """Reads a requirements file, if there is one.

        Raises LoadError for a line that would stop pip, as that is otherwise learnt from an endpoint.
        """
        if path is None:
            return cls()
        statements = list(_read_statements(path))
        return cls(
            lines=tuple(line for line, _ in statements),
            origins=tuple(origin for _, origin in statements),
        )

    def packages(self, markers: Mapping[str, str] = {}) -> Iterator[Requirement]:
        """Yields the lines that name a package and apply here, or on the machine that `markers` describe."""
        for line in self.lines:
            wanted = requirement(line)
            if wanted and (not wanted.marker or wanted.marker.evaluate(dict(markers))):
                yield wanted

    def versions(self, name: str, markers: Mapping[str, str] = {}) -> SpecifierSet | None:
        """Returns the versions of a package that all of its lines allow, or None if no line names it."""
        specifiers = []
        for wanted in self.packages(markers):
            if canonicalize_name(wanted.name) == name:
                specifiers.append(str(wanted.specifier))
        if not specifiers:
            return None
        return SpecifierSet(",".join(specifiers))


def requirement(line: str) -> Requirement | None:
    """Parses one line. Returns None for an option, a path or a bare address. Raises InvalidRequirement."""
    if _NO_NAME.match(line):
        return None
    without_options = re.split(r"\s--", line)[0]
    return Requirement(without_options)


def reaches(allowed: SpecifierSet | None, least: str) -> bool:
    """Returns whether `allowed` admits the version `least` or any later one. None admits all."""
    if allowed is None:
        return True
    bounds = [least]
    bounds += [specifier.version.removesuffix(".*") for specifier in allowed if specifier.operator != "==="]
    # It is enough to try the versions at each bound and just above it.
    candidates = []
    for bound in bounds:
        candidates += [bound, f"{Version(bound).base_version}.0.0.1"]
    return any((allowed & f">={least}").filter(candidates, prereleases=True))


def without_credentials(text: str) -> str:
    """Returns `text` with the user and password of each address hidden, for a message."""
    return _CREDENTIALS.sub("****@", text)


def _read_statements(path: Path, included_by: tuple[Path, ...] = ()) -> Iterator[tuple[str, str]]:
    """Yields each of a user's statements with its file and line, following `-r` into other files."""
    if path.resolve() in included_by:
        raise LoadError(f"{path} includes itself.")
    raw_lines = read_text_file(path, LoadError).splitlines()
    continued = ""  # the lines before this one that ended in a backslash
    below_ours = False
    for number, raw_line in enumerate([*raw_lines, ""], 1):  # the empty one ends a continued last line
        if raw_line.strip() == OURS:
            below_ours = True
        line = " ".join((continued + _COMMENT.sub("", raw_line)).split())
        continued = ""
        include = _INCLUDE.fullmatch(line)
        if line.endswith("\\"):
            continued = line[:-1]
        elif include:
            included_path = path.parent / include[1].strip("'\"")
            yield from _read_statements(included_path, (*included_by, path.resolve()))
        elif line and not (below_ours and _is_ours(line)):  # `echo jieba >>` adds a user's line below ours
            origin = f"{path}, line {number}"
            _require_readable_by_pip(line, origin)
            yield line, origin


def _is_ours(line: str) -> bool:
    """Returns whether sagegen could have written this line."""
    our_packages = re.findall(r"(?m)^[\w-]+(?===)", data_file("code/requirements.txt").read_text())
    return bool(_BOUND_OR_OPTION.fullmatch(line)) or re.split("[=>]=", line)[0] in our_packages


def _require_readable_by_pip(line: str, origin: str) -> None:
    """Raises a LoadError that begins with `origin`, if pip would fail on this line."""
    try:
        wanted = requirement(line)
        if wanted is None:
            return
        # Some faults show only when a version is compared or a marker is evaluated.
        for specifier in wanted.specifier:
            version = specifier.version
            if specifier.operator != "===":
                version = version.removesuffix(".*")
            Version(version)
        if wanted.marker:
            wanted.marker.evaluate()
    except (ValueError, LookupError, RecursionError, SyntaxError):
        raise LoadError(
            f"{origin}: pip cannot read {quote(without_credentials(line))}. "
            "Write one package a line, as in transformers==4.49.0."
        ) from None
