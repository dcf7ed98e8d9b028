"""Decides which files of a user's folder go into a bundle."""

from collections.abc import Iterable
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Literal

from sagegen.errors import LoadError
from sagegen.sources.files import ADAPTER_CONFIG, CONFIG, HANDLER, INFERENCE, REQUIREMENTS
from sagegen_deploy.bundle import file_kinds
from sagegen_deploy.bundle.file_kinds import GIT_IGNORED, UNUSED, Kind
from sagegen_deploy.bundle.ignore_files import GitIgnore, IgnoreFile
from sagegen_deploy.bundle.mentions import Mentions
from sagegen_deploy.bundle.walk import ALLOW_FILE, IGNORE_FILE, Listing, walk

# A folder holds code, a model that the engine loads, or one that a script loads.
# "earlier code" is that of a deployed bundle, whose script is being replaced.
Role = Literal["code", "earlier code", "engine's model", "script's model"]

_LISTED = Kind(f"named by {IGNORE_FILE}")
_REPLACED = Kind("deployed code that the new script does not name")
_LINKED = Kind("links that lead out of the folder")


def select(
    top: Path, role: Role, mentions: Mentions, *, skip: Iterable[Path], spared: Iterable[Kind] = ()
) -> Listing:
    """Returns the files of `top` to pack, and why each other one stays out. The `spared` kinds are packed.

    Raises LoadError for a file that a script names and that only its owner may decide to pack.
    """
    found = walk(top, skip)
    selector = _Selector(top, role, mentions, found.files, spared)
    selected = Listing(top, left_out=found.left_out)
    for name, path in found.files.items():
        kind = selector.why_left_out(name)
        if kind is None:
            selected.files[name] = path
        else:
            selected.left_out[name] = kind.label
    return selected


class _Selector:
    """Judges each file of one folder by its kind, the ignore files, and what the user's script mentions."""

    def __init__(
        self, top: Path, role: Role, mentions: Mentions, names: Iterable[str], spared: Iterable[Kind]
    ) -> None:
        self._top = top
        self._role = role
        self._mentions = mentions
        self._spared = set(spared)
        self._users_patterns = IgnoreFile(top / IGNORE_FILE)
        self._gitignore = GitIgnore(top)
        self._folder_kinds = cache(self._kinds_of_folder)

        self._packages: set[str] = set()  # folders with a module that is imported
        self._model_folders: set[str] = set()  # those with weights right in them
        self._loadable_folders: set[str] = set()  # those with a model's config, or weights that are named
        self._partly_named: set[str] = set()  # those of which the script names something inside
        for name in names:
            self._classify_folders_of(name)

    def why_left_out(self, name: str) -> Kind | None:
        """Returns the kind that keeps this file out of the bundle, or None if it is packed.

        Raises LoadError for a file that the script names, and that only its owner may decide to pack.
        """
        if name in (INFERENCE, HANDLER, REQUIREMENTS) and self._role != "engine's model":
            return None
        listed = self._users_patterns.covers(name)
        if listed:
            return _LISTED
        if listed is not None or name in (IGNORE_FILE, ALLOW_FILE):  # a line that starts with "!"
            return None

        kinds = self._kinds_of_file(name)
        for kind, marked in kinds.items():
            if not self._is_needed(name, kind, marked):
                return kind
        needing_consent = [kind for kind in kinds if kind.needs_consent]
        if needing_consent:
            raise LoadError(
                f"Your script names {self._top / name}, and sagegen leaves out {needing_consent[0].label}. "
                f"Whoever can read the bundle would get it. In {self._top / IGNORE_FILE}, add the line "
                f"`!/{name}` to pack it, or `/{name}` to leave it out."
            )
        return None

    def _classify_folders_of(self, name: str) -> None:
        """Records what this file makes of the folders above it: packages, models, or partly named ones."""
        folders = _folders_of(name)
        if not folders:
            return
        if self._mentions.imports(name):
            self._packages.update(folders)
        if file_kinds.is_weights(name):
            self._model_folders.add(folders[-1])
        if self._is_a_models_entry(name):
            self._loadable_folders.add(folders[-1])
        for depth, path in enumerate([*folders, name]):
            if self._is_named(path):
                self._partly_named.update(folders[:depth])
        if self._mentions.matches(name):
            self._partly_named.update(folders)

    def _kinds_of_file(self, name: str) -> dict[Kind, str]:
        """Returns each kind that the file is of, with the outermost folder or file that makes it so."""
        marks: dict[Kind, str] = {}
        for folder in _folders_of(name):
            for kind in self._folder_kinds(folder):
                marks.setdefault(kind, folder)
        kind_by_name = file_kinds.kind_of_file(name)
        if kind_by_name:
            marks.setdefault(kind_by_name, name)
        if GIT_IGNORED not in marks and self._gitignore.ignores(name, is_folder=False):
            marks[GIT_IGNORED] = name
        if self._leads_out(name):
            marks.setdefault(_LINKED, name)
        if self._role == "engine's model":
            marks[UNUSED] = PurePosixPath(name).parts[0]
        if self._role == "earlier code":
            marks[_REPLACED] = PurePosixPath(name).parts[0]
        return {kind: marked for kind, marked in marks.items() if kind not in self._spared}

    def _kinds_of_folder(self, folder: str) -> list[Kind]:
        """Returns the kinds that this folder gives to all the files in it."""
        kinds = []
        kind_by_name = file_kinds.kind_of_folder(folder)
        if kind_by_name:
            kinds.append(kind_by_name)
        if self._gitignore.ignores(folder, is_folder=True):
            kinds.append(GIT_IGNORED)
        if self._leads_out(folder):
            kinds.append(_LINKED)
        return kinds

    def _leads_out(self, name: str) -> bool:
        """Returns whether this is a link to a place outside the folder, other than the Hub cache's blobs."""
        path = self._top / name
        if not path.is_symlink() or not path.exists():
            return False
        target = path.resolve()
        in_hub_cache = target.parent.name == "blobs" and target.parent.parent in self._top.resolve().parents
        return not in_hub_cache and not target.is_relative_to(self._top.resolve())

    def _is_needed(self, name: str, kind: Kind, marked: str) -> bool:
        """Returns whether the script needs the file, although it is of a `kind` that is left out.

        `marked` is what makes it of that kind: the file itself, or one of its folders.
        """
        if kind.needs_consent:
            return self._is_named(name)
        if kind in (GIT_IGNORED, _LINKED) and self._is_part_of_a_model(name, marked):
            return True
        if marked != name:
            is_a_word = PurePosixPath(marked).name in self._mentions.words
            if is_a_word and self._is_named(name):
                return True
            if not self._is_named(marked) and marked not in self._packages:
                return False
            if self._is_named(marked) and self._is_found_by_a_library(name):
                return True
        # Alone, f"{name}.json" says too little to pack what its owner keeps private.
        may_fit = kind is file_kinds.TABLES or any(map(self._is_named, _folders_of(name)))
        if may_fit and self._mentions.matches(name):
            return True
        if kind is file_kinds.DATA and self._mentions.matches(name, by_suffix_alone=False):
            return True
        if kind is not UNUSED and self._mentions.imports(name):  # modules are imported from code/
            return True
        return self._is_named(name) or self._is_in_a_named_folder(name)

    def _is_part_of_a_model(self, name: str, marked: str) -> bool:
        """Returns whether a git-ignored or linked file belongs to a model, and so is packed all the same.

        Weights are seldom kept in git, and often on another disk. Neither makes them private.
        """
        if self._role in ("code", "earlier code"):  # where a .bin or an .h5 is as likely to be data
            if marked != name or not file_kinds.is_weights(name):
                return False
            folder = name.rpartition("/")[0]
            return folder in self._loadable_folders and self._is_named(folder)
        return file_kinds.is_model_file(name) or not self._model_folders.isdisjoint(_folders_of(name))

    def _is_found_by_a_library(self, name: str) -> bool:
        """Returns whether a library loads this file when a script names only its folder."""
        if name.endswith(".py"):
            return True
        return file_kinds.is_model_file(name) and not self._loadable_folders.isdisjoint(_folders_of(name))

    def _is_a_models_entry(self, name: str) -> bool:
        """Returns whether loading this file makes a library look for other files beside it."""
        if PurePosixPath(name).name in (CONFIG, ADAPTER_CONFIG):
            return True
        return file_kinds.is_weights(name) and self._is_named(name)

    def _is_in_a_named_folder(self, name: str) -> bool:
        """Returns whether the script names a folder of this file and nothing in it, so may open it all."""
        folders = set(_folders_of(name)) - self._partly_named
        return any(self._mentions.ends_at(folder, self._top.absolute().name) for folder in folders)

    def _is_named(self, name: str) -> bool:
        """Returns whether the script spells out the last part of this path."""
        return name.rpartition("/")[2] in self._mentions.names


def _folders_of(name: str) -> list[str]:
    """Returns the folders that a file lies in, outermost first: a and a/b for a/b/c.txt."""
    parts = name.split("/")
    return ["/".join(parts[:depth]) for depth in range(1, len(parts))]
