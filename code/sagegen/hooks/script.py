"""Finds a model's `inference.py` or `handler.py`, and imports it as its own host would."""

import importlib.util
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sagegen.errors import LoadError
from sagegen.hooks.diagnosis import check_tokenizers, explaining
from sagegen.hooks.hook_names import check_hook_names
from sagegen.hooks.toolkit_adapter import Hooks, hooks_of
from sagegen.hooks.user_code import (
    UserCode,
    find_code,
    has_handler,
    is_shipped,
    refuse_stray_settings,
    require_choice,
    require_use,
)
from sagegen.service.loading import HostInfo
from sagegen.sources import Source, locate
from sagegen.sources.files import HANDLER, INFERENCE
from sagegen.sources.source import plain_folder


@dataclass(frozen=True)
class Script:
    """A model's files and its user's code, before any of that code has run."""

    source: Source
    host: HostInfo
    code: UserCode

    def import_hooks(self) -> Hooks:
        if (path := self.code.script) is None:
            return hooks_of({})
        # For the modules beside it, among which our own inference.py must hide none.
        sys.path[:0] = map(str, sorted(self.code.folders, key=lambda folder: is_shipped(folder / INFERENCE)))
        if self.code.handler:
            return Hooks(model_fn=lambda at: _start(path, at), predict_fn=lambda data, handler: handler(data))
        return hooks_of(_import(path))


def find_source(model: str | Path, overrides: Mapping[str, Any]) -> Source:
    """A script may load what sagegen cannot. Our own model_fn will then raise this error again."""
    try:
        return locate(model, overrides)
    except LoadError as error:
        if (folder := plain_folder(model, overrides, problem=str(error))) is None:
            raise
        return folder


def find_script(
    model: str | Path, overrides: Mapping[str, Any], code: Path | None, *, hf_endpoint: bool = False
) -> Script:
    """`code` is a folder laid over the model's own `code/`."""
    source = find_source(model, overrides)
    theirs = find_code(source, code, hf_endpoint=hf_endpoint)
    if code is not None:
        require_use(theirs, code)
        refuse_stray_settings(source, code)
    require_choice(theirs, source)
    if theirs.script and not theirs.handler:
        check_hook_names(theirs.script)
    theirs.announce(source.root)
    return Script(source, HostInfo(source.root, model, overrides, None if source.problem else source), theirs)


def load_handler(model_dir: str) -> Any:
    """The user's `EndpointHandler(model_dir)`, from the handler.py in `code/` or else beside it."""
    for path in (Path(model_dir, "code", HANDLER), Path(model_dir, HANDLER)):
        if has_handler(path) and not is_shipped(path):
            sys.path.insert(0, str(path.parent))
            if path.with_name(INFERENCE).is_file() and not is_shipped(path.with_name(INFERENCE)):
                sys.modules.pop("inference", None)  # the toolkit has imported ours under that name
            return _start(path, model_dir)
    raise LoadError(f"{model_dir} has no {HANDLER} with an EndpointHandler class of your own.")


def _start(path: Path, model_dir: str) -> Any:
    namespace = _import(path)
    if "EndpointHandler" not in namespace:
        raise LoadError(f"{path} mentions EndpointHandler, but defines no class of that name.")
    handler = namespace["EndpointHandler"](model_dir)
    if not callable(handler):
        raise LoadError(f"The EndpointHandler of {path} cannot be called. Give it a __call__(self, data).")
    check_tokenizers(handler, namespace)
    return handler


def _import(path: Path) -> dict[str, Any]:
    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec is not None and spec.loader is not None  # true of every .py file
    module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    with explaining():
        spec.loader.exec_module(module)
    return vars(module)
