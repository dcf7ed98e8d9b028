"""Finds a model's `inference.py` and imports it as a toolkit would."""

import importlib.util
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sagegen.errors import LoadError
from sagegen.hooks.toolkit_adapter import Hooks, hooks_of
from sagegen.service.loading import HostInfo
from sagegen.settings import Settings, load_settings
from sagegen.sources import locate
from sagegen.sources.search import open_folder, unwrap

_MODULE = "inference"


@dataclass(frozen=True)
class Script:
    """A model's files and the folders of its code, before any of that code has run."""

    name: str
    settings: Settings
    host: HostInfo
    folders: Sequence[Path]  # the first has the last word

    def import_hooks(self) -> Hooks:
        path = next((file for folder in self.folders if (file := folder / f"{_MODULE}.py").is_file()), None)
        if path is None:
            return hooks_of({})
        sys.path[:0] = map(str, self.folders)  # for the modules beside it
        spec = importlib.util.spec_from_file_location(_MODULE, path)
        assert spec is not None and spec.loader is not None  # true of every .py file
        module = sys.modules[_MODULE] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return hooks_of(vars(module))


def find_script(model: str | Path, overrides: Mapping[str, Any], code: Path | None) -> Script:
    """`code` is a folder laid over the model's own `code/`."""
    if code is not None and not code.is_dir():
        raise LoadError(
            f"The code folder {str(code)!r} does not exist. Give the folder that holds inference.py."
        )
    try:
        source = locate(model, overrides)
        name, root, settings, own = source.name, source.root, source.settings, source.code
    except LoadError:
        if not Path(model).exists():
            raise
        # A script's own model_fn may load what sagegen cannot. Ours will raise this error again.
        source, name, root = None, str(model), unwrap(open_folder(str(model))).path
        settings, own = load_settings(root, overrides), root / "code"
    folders = [folder.resolve() for folder in (code, own) if folder is not None and folder.is_dir()]
    return Script(name, settings, HostInfo(root, model, overrides, source), folders)
