"""The bundle's code/ folder: ours, with a user's files laid over it."""

import ast
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from sagegen.errors import LoadError
from sagegen.hooks import FOOTER
from sagegen.hooks.user_code import UserCode, has_handler, is_shipped
from sagegen.sources.files import HANDLER, INFERENCE, REQUIREMENTS
from sagegen_deploy.bundle.model import Files
from sagegen_deploy.bundle.shipped import data_file, runtime_files
from sagegen_deploy.bundle.walk import walk

WHEELS = "vendored"

_COMPLETED = re.compile(rb"^[\w.]*complete\w*\(globals\(\)\).*\Z", re.MULTILINE)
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

# A toolkit looks only for code/inference.py.
HANDLER_HOOKS = b'''"""The hooks that run your handler.py under a SageMaker toolkit."""

from sagegen import hooks


def model_fn(model_dir):
    return hooks.load_handler(model_dir)


def predict_fn(data, handler):
    return handler(data)


hooks.complete(globals())
'''

# Hugging Face Inference Endpoints reads only the root of a repository.
ENDPOINT_HANDLER = b'''"""Where Inference Endpoints looks. The handler itself is code/handler.py."""

import importlib.util
import sys
from pathlib import Path

_code = Path(__file__).absolute().parent / "code"
sys.path.insert(0, str(_code))
_spec = importlib.util.spec_from_file_location("bundled_handler", _code / "handler.py")
_module = sys.modules[_spec.name] = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(_module)

EndpointHandler = _module.EndpointHandler
'''


@dataclass(frozen=True)
class Scripts:
    """What the text of a user's Python files says of them. Only running them could tell for certain."""

    load: bool = False  # they have a model_fn or a handler
    own_model: bool = False  # which does not call on sagegen's engine
    import_the_toolkit: bool = False
    need_a_toolkit: bool = False  # for its context
    wrap_the_model: bool = False  # model_fn returns it inside something else

    @classmethod
    def of(cls, code: UserCode) -> Self:
        texts = []
        if code.script:
            for path in importable_files(code).values():
                if path.suffix == ".py" and path.is_file() and not (path in code.unused or is_shipped(path)):
                    texts.append(path.read_bytes())
        load = bool(code.handler) or any(map(_MODEL_FN.search, texts))
        return cls(
            load,
            load and not any(map(_OUR_LOADER.search, texts)),
            any(map(_TOOLKIT_IMPORT.search, texts)),
            any(map(_TOOLKIT_CONTEXT.search, texts)),
            any(map(_wraps, texts)),
        )


def _wraps(text: bytes) -> bool:
    """Whether a model_fn plainly returns a container or a class's instance. `deploy` tests for the rest."""
    with suppress(SyntaxError, ValueError):  # it may be written for a later Python
        return any(
            isinstance(node.value, ast.Tuple)
            or re.match(r"[\[{]|(\w+\.)*([A-Z]\w*|dict)\(", ast.unparse(node.value))
            for hook in ast.parse(text).body
            if isinstance(hook, ast.FunctionDef) and hook.name == "model_fn"
            for node in ast.walk(hook)
            if isinstance(node, ast.Return) and node.value
        )
    return False


def importable_files(code: UserCode) -> dict[str, Path]:
    """The user's files in the folders that a script imports from, by their path there."""
    ours = [folder / name for folder in code.folders for name in ("sagegen", WHEELS)]
    files: dict[str, Path] = {}
    for folder in reversed(code.folders):
        files |= walk(folder, ours).files
    return files


def code_files(theirs: dict[str, Path], code: UserCode) -> Files:
    """Everything in code/ but the requirements, by path inside it."""
    files: Files = {name: data_file(f"code/{name}") for name in (INFERENCE, HANDLER)}
    files |= runtime_files()
    files |= {name: path for name, path in theirs.items() if name != REQUIREMENTS}
    if code.script:
        text = code.script.read_bytes()
        _require_python(code.script, text)
        if code.handler:
            files[INFERENCE] = HANDLER_HOOKS
        # A toolkit imports this file directly, so the file itself has to fill in the hooks that it lacks.
        elif not _COMPLETED.search(text.rstrip()):
            files[INFERENCE] = text.rstrip() + b"\n" + FOOTER.encode()
    return files


def endpoint_handler(theirs: dict[str, Path], code: UserCode) -> Path | bytes:
    """The handler.py of an endpoint's root: the model's own, or else one that calls the one in code/."""
    if code.handler and not (HANDLER in theirs and code.handler.samefile(theirs[HANDLER])):
        return code.handler
    if HANDLER in theirs and not has_handler(theirs[HANDLER]):
        raise LoadError(
            f"{theirs[HANDLER]} has no EndpointHandler class, which an endpoint seeks there. Rename it."
        )
    return ENDPOINT_HANDLER


def _require_python(script: Path, text: bytes) -> None:
    try:
        compile(text, script, "exec", dont_inherit=True)
    except (SyntaxError, ValueError) as error:
        raise LoadError(f"{script} is not valid Python: {error}.") from None
