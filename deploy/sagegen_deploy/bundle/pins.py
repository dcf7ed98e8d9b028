"""Reads a user's requirements.txt as pip would, to learn which versions it asks for."""

import json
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
        """Raises LoadError for a line that would stop pip, as that is otherwise learnt from an endpoint."""
        if path is None:
            return cls()
        found = list(_lines(path, ()))
        return cls(tuple(line for line, _ in found), tuple(origin for _, origin in found))

    def packages(self, markers: Mapping[str, str] = {}) -> Iterator[Requirement]:
        """The lines that name a package and apply here, or on the machine that `markers` describe."""
        for each in filter(None, map(requirement, self.lines)):
            if not each.marker or each.marker.evaluate(dict(markers)):
                yield each

    def versions(self, name: str, markers: Mapping[str, str] = {}) -> SpecifierSet | None:
        """What its lines allow together. None for a package that no line names."""
        found = [each.specifier for each in self.packages(markers) if canonicalize_name(each.name) == name]
        return SpecifierSet(",".join(map(str, found))) if found else None


def requirement(line: str) -> Requirement | None:
    """None for an option, a path or a bare address. Raises InvalidRequirement."""
    return None if _NO_NAME.match(line) else Requirement(re.split(r"\s--", line)[0])


def reaches(allowed: SpecifierSet | None, least: str) -> bool:
    """Whether some version from `least` on is allowed. It is enough to try those at and by each bound."""
    bounds = [least, *(each.version.removesuffix(".*") for each in allowed or () if each.operator != "===")]
    tried = (version for bound in bounds for version in (bound, f"{Version(bound).base_version}.0.0.1"))
    return allowed is None or any((allowed & f">={least}").filter(tried, prereleases=True))


def without_credentials(text: str) -> str:
    """`text` for a message, with the user and password of each address hidden."""
    return _CREDENTIALS.sub("****@", text)


def _lines(path: Path, including: tuple[Path, ...]) -> Iterator[tuple[str, str]]:
    """Each of a user's statements, with its file and line."""
    if path.resolve() in including:
        raise LoadError(f"{path} includes itself.")
    begun = ""
    below_ours = False
    for number, raw in enumerate([*_read(path).splitlines(), ""], 1):
        below_ours = below_ours or raw.strip() == OURS
        line = " ".join((begun + _COMMENT.sub("", raw)).split())
        begun = ""
        included = _INCLUDE.fullmatch(line)
        if line.endswith("\\"):
            begun = line[:-1]
        elif included:
            yield from _lines(path.parent / included[1].strip("'\""), (*including, path.resolve()))
        elif line and not (below_ours and _is_ours(line)):  # `echo jieba >>` adds a user's line below ours
            origin = f"{path}, line {number}"
            try:
                _try_out(requirement(line))
            except (ValueError, LookupError, RecursionError, SyntaxError):
                raise LoadError(
                    f"{origin}: pip cannot read {quote(without_credentials(line))}. "
                    "Write one package a line, as in transformers==4.49.0."
                ) from None
            yield line, origin


def _read(path: Path) -> str:
    try:
        data = path.read_bytes()
        return data.decode(json.detect_encoding(data))  # `pip freeze >` writes UTF-16 in PowerShell
    except OSError as error:
        raise LoadError(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise LoadError(f"{path}, line {line}, is not Unicode text. Save the file as UTF-8.") from None


def _is_ours(line: str) -> bool:
    """Whether sagegen could have written this line."""
    our_packages = re.findall(r"(?m)^[\w-]+(?===)", data_file("code/requirements.txt").read_text())
    return bool(_BOUND_OR_OPTION.fullmatch(line)) or re.split("[=>]=", line)[0] in our_packages


def _try_out(wanted: Requirement | None) -> None:
    """Some faults show only when a version is compared or a marker is evaluated."""
    for each in wanted.specifier if wanted else ():
        Version(each.version if each.operator == "===" else each.version.removesuffix(".*"))
    if wanted and wanted.marker:
        wanted.marker.evaluate()
