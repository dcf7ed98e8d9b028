"""Tells the words that a script uses as paths from those that are only spelled like a folder."""

import ast
import re
from collections.abc import Sequence

# The names of functions that take a path, and of variables and arguments that hold one.
_TAKES_A_PATH = re.compile(
    r"(?i:open|load|read|path|dir|glob|walk|file|folder|pretrained|pipeline|connect|import_module)"
    r"|(Model|Transformer|Encoder|Tokenizer|Session|Client|Dataset)$"
)
_HOLDS_A_PATH = re.compile(r"(?i)path|dir|folder|file|root|checkpoint|^model$")


def words_used_as_paths(nodes: Sequence[ast.AST]) -> set[str]:
    """Returns the strings that stand where a path would, or are assigned to a variable that does."""
    places = [place for node in nodes for place in _places_for_a_path(node)]
    variables = {_last_name(place) for place in places if isinstance(place, ast.Name | ast.Attribute)}
    for node in nodes:
        for name, value in _assignments(node):
            if name in variables or _HOLDS_A_PATH.search(name):
                places += _alternatives(value)
    return {str(place.value) for place in places if isinstance(place, ast.Constant)}


def _places_for_a_path(node: ast.AST) -> list[ast.expr]:
    """Returns the node's children that are used as paths: around a `/`, or in a call such as `open`."""
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div):
        return [node.left, node.right]
    if isinstance(node, ast.JoinedStr):
        texts = [str(piece.value) for piece in node.values if isinstance(piece, ast.Constant)]
        if any("/" in text for text in texts) and not any("://" in text for text in texts):
            return [piece.value for piece in node.values if isinstance(piece, ast.FormattedValue)]
    if isinstance(node, ast.Call):
        function = _last_name(node.func)
        joins_parts = function == "join" and len(node.args) > 1
        if joins_parts or _TAKES_A_PATH.search(function):
            return node.args
    return []


def _assignments(node: ast.AST) -> list[tuple[str, ast.expr]]:
    """Returns the names that the node gives a value, each with that value."""
    if isinstance(node, ast.Assign):
        return [(_last_name(target), node.value) for target in node.targets]
    if isinstance(node, ast.AnnAssign) and node.value:
        return [(_last_name(node.target), node.value)]
    if isinstance(node, ast.For | ast.comprehension):
        return [(_last_name(node.target), node.iter)]
    if isinstance(node, ast.keyword) and node.arg:
        return [(node.arg, node.value)]
    if isinstance(node, ast.arguments):
        names = [argument.arg for argument in (*node.posonlyargs, *node.args)]
        return list(zip(reversed(names), reversed(node.defaults), strict=False))
    return []


def _alternatives(value: ast.expr) -> list[ast.expr]:
    """Returns what a value may turn out to be: an item of a list, either branch, or a variable's default."""
    if isinstance(value, ast.List | ast.Tuple):
        return value.elts
    if isinstance(value, ast.IfExp):
        return [value.body, value.orelse]
    if isinstance(value, ast.BoolOp):
        return value.values
    if isinstance(value, ast.Call) and _last_name(value.func) in ("get", "getenv"):
        return value.args[1:]
    return [value]


def _last_name(node: ast.expr) -> str:
    """Returns the last part of a dotted name, such as `join` of os.path.join, or "" for any other node."""
    if isinstance(node, ast.Attribute):
        return node.attr
    if isinstance(node, ast.Name):
        return node.id
    return ""
