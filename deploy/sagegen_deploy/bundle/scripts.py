"""Classifies a user's Python files by their text. Only running them could tell for certain what they do."""

import ast
import re
from dataclasses import dataclass
from typing import Self

from sagegen.hooks.user_code import UserCode, is_shipped
from sagegen_deploy.bundle.walk import importable_files

# Outside comments and `quotes`: sagegen.load, under any alias, or the default model_fn.
_OUR_LOADER = re.compile(
    rb"^[^#`\n]*(\bsagegen\.load|\bhooks\.model_fn|from sagegen(\.\w+)* import (\([^)]*|.*)\b(load|model_fn)"
    rb"|import sagegen as (?P<alias>\w+)\b(?s:.*)\b(?P=alias)\.load)\b",
    re.MULTILINE,
)
_MODEL_FN = re.compile(rb"^[^#`\n]*\bmodel_fn\b", re.MULTILINE)
_TOOLKIT_IMPORT = re.compile(rb"^\s*(from|import)\s.*\bsagemaker_inference\b", re.MULTILINE)
# The parts of a toolkit's context that sagegen's lacks.
_TOOLKIT_CONTEXT = re.compile(
    rb"^[^#`\n]*\b(context|ctx)\."
    rb"(metrics|manifest|model_name|request_ids|set_all_response_status|get_response_\w+)\b",
    re.MULTILINE,
)
# The start of a list, a dict, a set, or a call of a class.
_CONTAINER_OR_INSTANCE = re.compile(r"[\[{]|(\w+\.)*([A-Z]\w*|dict)\(")


@dataclass(frozen=True)
class Scripts:
    """What a user's Python files seem to do."""

    load: bool = False  # they load the model: they have a model_fn or a handler
    own_model: bool = False  # they load it without sagegen's engine
    import_the_toolkit: bool = False
    need_a_toolkit: bool = False  # they use a part of its context that sagegen's server lacks
    wrap_the_model: bool = False  # their model_fn returns the model inside something else

    @classmethod
    def of(cls, code: UserCode) -> Self:
        """Classifies the user's script together with the modules that it could import."""
        texts = _read_users_modules(code)

        def any_text_has(pattern: re.Pattern[bytes]) -> bool:
            return any(pattern.search(text) for text in texts)

        load = code.handler is not None or any_text_has(_MODEL_FN)
        return cls(
            load=load,
            own_model=load and not any_text_has(_OUR_LOADER),
            import_the_toolkit=any_text_has(_TOOLKIT_IMPORT),
            need_a_toolkit=any_text_has(_TOOLKIT_CONTEXT),
            wrap_the_model=any(_wraps_the_model(text) for text in texts),
        )


def _read_users_modules(code: UserCode) -> list[bytes]:
    """Returns the text of each .py file that may run. Without a script none does."""
    if code.script is None:
        return []
    texts = []
    for path in importable_files(code.folders).values():
        if path.suffix == ".py" and path.is_file() and path not in code.unused and not is_shipped(path):
            texts.append(path.read_bytes())
    return texts


def _wraps_the_model(text: bytes) -> bool:
    """Returns whether the module's model_fn plainly returns a container or an instance of a class.

    `deploy` finds any other wrapping by its test requests.
    """
    try:
        for value in _values_returned_by_model_fn(ast.parse(text)):
            if isinstance(value, ast.Tuple) or _CONTAINER_OR_INSTANCE.match(ast.unparse(value)):
                return True
    except (SyntaxError, ValueError):  # it may be written for a later Python
        pass
    return False


def _values_returned_by_model_fn(module: ast.Module) -> list[ast.expr]:
    values = []
    for statement in module.body:
        if isinstance(statement, ast.FunctionDef) and statement.name == "model_fn":
            returns = [node for node in ast.walk(statement) if isinstance(node, ast.Return)]
            values += [node.value for node in returns if node.value]
    return values
