"""Compiles the kernels into numba's cache on another core, while this process imports torch.

That is all it does. If it fails, the first step compiles them.
"""

import os
import subprocess
import sys
import threading
from pathlib import Path

# Collecting garbage, and tidying up at the end, would only cost time.
_SCRIPT = """import gc, os; gc.disable()
from sagegen.kernels.cpu.replay import ThreadPool; ThreadPool(1).on_rows(0); os._exit(0)"""
_compiling: list[threading.Thread] = []


def start() -> None:
    try:
        from sagegen.kernels.cpu.replay import cache_is_stale
    except ImportError:  # the loader says so
        return
    if not _compiling and cache_is_stale():
        _compiling.append(thread := threading.Thread(target=_compile, name="sagegen-compiler", daemon=True))
        thread.start()


def is_running() -> bool:
    return any(thread.is_alive() for thread in _compiling)


def wait() -> None:
    for thread in _compiling:
        thread.join()


def _compile() -> None:
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(str(Path(path).absolute()) for path in sys.path)}
    subprocess.run([sys.executable, "-P", "-c", _SCRIPT], env=variables, capture_output=True, check=False)
