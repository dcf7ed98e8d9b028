"""The files that a user's script names. Only running it could tell for certain which it opens."""

import ast
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Self

from sagegen_deploy.bundle.ignore_files import read_lines
from sagegen_deploy.bundle.path_use import words_used_as_paths
from sagegen_deploy.bundle.pins import Pins, requirement

_MODULES = (".py", ".so")
_CONFIGS = (".json", ".yaml", ".yml", ".toml", ".ini", ".cfg")
_LARGEST_CONFIG = 64 << 10  # bytes; a larger one is data
_WORD = re.compile(r"(?:\w+://)?[\w./-]+")
_PLACEHOLDER = re.compile(r"\{[^{}]*\}|%[sd]")
_PATTERN = re.compile(r"[\w.*-]+\.\w+")
# An address, a media type, or a place on the host.
_ELSEWHERE = re.compile(
    r"(?!file:)\w+://[^/].*|(application|text|image|audio|video)/[\w+*-]+(;.*)?|/(tmp|opt/ml/(input|output))/.*"
)
# What may stand before the name of a folder that lies at the top of the user's own.
_TOPS = ("", "*", ".", "..", "code", "model")


@dataclass
class Mentions:
    """What a script spells out, with the modules that it imports and the configs that it names."""

    names: set[str] = field(default_factory=set)  # of files and folders: "data/a.json" gives both
    words: set[str] = field(default_factory=set)  # strings such as "data" that are not used as paths
    ends: set[tuple[str, str]] = field(default_factory=set)  # the last two names of each path
    patterns: set[str] = field(default_factory=set)  # f"words_{language}.csv" gives words_*.csv
    modules: set[str] = field(default_factory=set)  # `import a.b` gives both

    @classmethod
    def of(cls, scripts: Iterable[Path], files: Mapping[str, Path], pins: Pins) -> Self:
        """Collects the mentions in `scripts` and `pins`, and then in those of `files` that they lead to."""
        mentions = cls()
        for line in pins.lines:
            if requirement(line) is None or "file:" in line:  # such as ./lib, or --find-links wheels
                for word in re.split(r"[\s=\[]", line):
                    mentions._add_path(word)
        for script in scripts:
            mentions._add_code(_without_unused_functions(_parse_module(script)))
        unread = {name: path for name, path in files.items() if path not in scripts}
        while True:
            reached = [name for name in unread if mentions._leads_to(name)]
            if not reached:
                return mentions
            for name in reached:
                mentions._add_file(unread.pop(name))

    def imports(self, name: str) -> bool:
        """Returns whether the file with this path is a module that is imported."""
        path = PurePosixPath(name)
        module = path.name.partition(".")[0]
        if path.suffix not in _MODULES or not self._knows_folders(path):
            return False
        return module in self.modules or module == "__init__" or path.name in self.names

    def matches(self, name: str, *, by_suffix_alone: bool = True) -> bool:
        """Returns whether the file with this path fits a name that is completed only at run time.

        Without `by_suffix_alone`, a pattern such as *.json does not count.
        """
        patterns = [pattern for pattern in self.patterns if by_suffix_alone or not pattern.startswith("*.")]
        return any(fnmatchcase(PurePosixPath(name).name, pattern) for pattern in patterns)

    def ends_at(self, folder: str, top: str) -> bool:
        """Returns whether a script's path ends at this folder. `top` is the name of the user's own folder."""
        path = PurePosixPath(top, folder)
        return any((parent, path.name) in self.ends for parent in (*_TOPS, path.parent.name))

    def _knows_folders(self, path: PurePosixPath) -> bool:
        """Returns whether every folder on the way to this file is mentioned somewhere."""
        known = (self.modules, self.names, self.words)
        return all(any(folder in names for names in known) for folder in path.parent.parts)

    def _leads_to(self, name: str) -> bool:
        """Returns whether the file is an imported module or a named config, whose mentions count too."""
        path = PurePosixPath(name)
        if path.suffix in _CONFIGS:
            return path.name in self.names and self._knows_folders(path)
        return path.suffix == ".py" and self.imports(name)

    def _add_file(self, path: Path) -> None:
        """Adds what a Python module or a small config file mentions."""
        if path.suffix == ".py":
            self._add_code(_parse_module(path))
        elif path.is_file() and path.stat().st_size <= _LARGEST_CONFIG:
            for word in _WORD.findall("\n".join(read_lines(path))):
                if "." in word or "/" in word:  # any other is more likely a key
                    self._add_path(word)

    def _add_code(self, statements: Iterable[ast.AST]) -> None:
        """Adds the imports and the strings in these statements."""
        nodes = list(_walk_skipping_keys(statements))
        used_as_paths = words_used_as_paths(nodes)
        for node in nodes:
            if isinstance(node, ast.alias):
                self.modules.update(node.name.split("."))
            elif isinstance(node, ast.ImportFrom) and node.module:
                self.modules.update(node.module.split("."))
            elif isinstance(node, ast.JoinedStr):
                self._add_path("".join(_text_of(piece) or "*" for piece in node.values))
            elif _text_of(node).isidentifier() and _text_of(node) not in used_as_paths:
                self.words.add(_text_of(node))
            else:
                self._add_path(_text_of(node))

    def _add_path(self, text: str) -> None:
        """Adds the names, the patterns and the end of a string that may be a local path."""
        if _ELSEWHERE.fullmatch(text):
            return
        parts = re.split(r"[/\\]", _PLACEHOLDER.sub("*", text))
        spelled_out = ["", "", *parts]
        while len(spelled_out) > 2 and not spelled_out[-1].strip("*"):  # data/ and data/* end at data
            spelled_out.pop()
        parent, last = spelled_out[-2:]
        if "*" in parent:
            parent = "*"
        self.ends.add((parent, last))
        for part in parts:
            if "*" not in part:
                self.names.add(part)
                continue
            if _PATTERN.fullmatch(part):
                self.patterns.add(re.sub(r"\*+", "*", part))
            self.names.add(part.strip("*"))  # as in f"{folder}labels.csv"


def _parse_module(path: Path) -> list[ast.stmt]:
    """Returns the module's statements less its `if __name__ == "__main__"` block, or [] if it is invalid."""
    try:
        statements = ast.parse(path.read_bytes()).body
    except (OSError, SyntaxError, ValueError, RecursionError):  # it may be written for a later Python
        return []
    return [statement for statement in statements if not _is_main_block(statement)]


def _is_main_block(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and ast.unparse(statement.test) == "__name__ == '__main__'"


def _without_unused_functions(statements: list[ast.stmt]) -> list[ast.stmt]:
    """Returns the statements less the functions that no hook leads to.

    On SageMaker, one file often both trains and serves.
    """
    used: list[ast.stmt] = []
    helpers: dict[str, ast.stmt] = {}
    for statement in statements:
        is_plain_function = isinstance(statement, ast.FunctionDef) and not statement.decorator_list
        name = getattr(statement, "name", "")
        if is_plain_function and not name.endswith("_fn"):
            helpers[name] = statement
        else:
            used.append(statement)
    for statement in used:  # which grows
        for node in ast.walk(statement):
            if isinstance(node, ast.Name) and node.id in helpers:
                used.append(helpers.pop(node.id))
    return used


def _walk_skipping_keys(statements: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Yields every node but the strings that cannot be paths, such as the key in `body["data"]`."""
    pending = list(statements)
    while pending:
        node = pending.pop()
        yield node
        not_paths = {id(child) for child in _keys_of(node) if _text_of(child)}
        if isinstance(node, ast.JoinedStr):  # its pieces of text mean nothing apart
            not_paths = {id(piece) for piece in node.values if _text_of(piece)}
        pending += [child for child in ast.iter_child_nodes(node) if id(child) not in not_paths]


def _keys_of(node: ast.AST) -> list[ast.expr]:
    """Returns the node's children that are keys or docstrings, or are only compared."""
    if isinstance(node, ast.Subscript):
        return [node.slice]
    if isinstance(node, ast.Dict):
        return [key for key in node.keys if key]
    if isinstance(node, ast.Compare):
        return [node.left, *node.comparators]
    if isinstance(node, ast.Expr):
        return [node.value]
    if isinstance(node, ast.Call) and getattr(node.func, "attr", "") in ("get", "pop", "setdefault"):
        return node.args[:1]
    return []


def _text_of(node: ast.AST) -> str:
    """Returns the value of a string literal, or "" for any other node."""
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        return node.value
    return ""
