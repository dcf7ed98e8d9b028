"""Python imports this before the image's entry point, when PYTHONPATH names this folder.

The folder holds nothing else, so that it hides no other module.
"""

import os
import sys
from pathlib import Path

_HERE = Path(__file__).absolute().parent


def _without_this_folder(folders: "list[str]") -> "list[str]":
    """Returns an import path less the folder that holds this file."""
    return [folder for folder in folders if Path(folder).absolute() != _HERE]


if [Path(sys.argv[0]).name, *sys.argv[1:]] == ["dockerd-entrypoint.py", "serve"]:
    _command = [sys.executable, *sys.orig_argv[1:]]
    # No later process sees this folder: not pip, a worker, a script's child or the entry point itself.
    _others = _without_this_folder(os.environ.pop("PYTHONPATH", "").split(os.pathsep))
    if any(_others):
        os.environ["PYTHONPATH"] = os.pathsep.join(_others)
    # Should this raise, Python reports it and goes on to the toolkit.
    _start = _HERE.with_name("start.py")
    if sys.version_info >= (3, 11) and _start.is_file():
        os.execv(sys.executable, [sys.executable, "-P", str(_start), *_command])

# Python imports only the first module of this name. It ignores the ImportError when there is no other.
sys.path[:] = _without_this_folder(sys.path)
del sys.modules[__name__]
__import__("sitecustomize")
