"""Finds what a script's author meant as a hook, under a name that no host calls. Nothing is run here."""

import ast
import difflib
from collections.abc import Iterator
from pathlib import Path

from sagegen.errors import LoadError
from sagegen.hooks.signatures import HOOK_NAMES, STEP_NAMES

_NEAR = 0.8  # `predict` and `ouput_fn` are near a hook's name, and `train_fn` is not


def check_hook_names(script: Path) -> None:
    """Refuses an inference.py in which sagegen's hook would answer in place of a function of the user's."""
    try:
        tree = ast.parse(script.read_bytes())
    except (SyntaxError, ValueError):  # importing it will name the line
        return
    defined = _defined_names(tree)
    if "*" in defined:  # any hook may come from there
        return
    used = _used_names(tree)
    hooks = {name for name in HOOK_NAMES if name in defined or name in used}
    if not hooks:
        _refuse_hidden_hooks(script, tree)
    for name, node in defined.items():
        if name in hooks or name in used or node.col_offset > 0:
            continue
        finding = f"{script}, line {node.lineno}: nothing would call {name}"
        nearest = difflib.get_close_matches(name.lower(), _missing_hooks(hooks), n=1, cutoff=_NEAR)
        if nearest and isinstance(node, ast.FunctionDef):
            raise LoadError(f"{finding}. If it is a hook, name it {nearest[0]}; if not, remove it.")
        if not hooks:
            raise LoadError(
                f"{finding}, and the file has no hook, so sagegen's own would answer. The hooks are "
                f"{', '.join(HOOK_NAMES)}. An EndpointHandler class goes in a handler.py."
            )


def _refuse_hidden_hooks(script: Path, tree: ast.Module) -> None:
    """Raises LoadError if a function has a hook's name in a place where no host would find it."""
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and node.name in HOOK_NAMES:
            raise LoadError(
                f"{script}, line {node.lineno}: nothing would call {node.name} there, so sagegen's own would "
                "answer. A hook is a function at the top of the file, outside any class or __main__ block."
            )


def _missing_hooks(hooks: set[str]) -> set[str]:
    """Returns the hooks that a script with `hooks` could still add. transform_fn excludes the three steps."""
    missing = set(HOOK_NAMES) - hooks
    if "transform_fn" in hooks:
        return missing.difference(STEP_NAMES)
    if hooks.intersection(STEP_NAMES):
        return missing - {"transform_fn"}
    return missing


def _defined_names(tree: ast.Module) -> dict[str, ast.stmt]:
    """Returns the statement of each function, class and name that is imported from a module."""
    names: dict[str, ast.stmt] = {}
    for node in _module_level_nodes(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            names.setdefault(node.name, node)
        elif isinstance(node, ast.ImportFrom) and node.module != "__future__":
            for alias in node.names:
                names.setdefault(alias.asname or alias.name, node)
    return names


def _module_level_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """Yields the nodes whose names become the module's own: none inside a function, a class or __main__."""
    for child in ast.iter_child_nodes(node):
        yield child
        is_main = isinstance(child, ast.If) and ast.unparse(child.test) == "__name__ == '__main__'"
        if not is_main and not isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield from _module_level_nodes(child)


def _used_names(tree: ast.Module) -> set[str]:
    """Returns the names that the script reads, assigns or spells as text."""
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Name):
            names.add(node.id)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            names.add(node.value)
    return names
