"""Compiles the kernels into numba's cache on another core, while this process imports torch.

That is all it does. If it fails, the first step compiles them.
"""

import os
import subprocess
import sys
import threading
from pathlib import Path

# Collecting garbage, and tidying up at the end, would only cost time.
_SCRIPT = """
import gc, os
gc.disable()
from sagegen.kernels.cpu.replay import ThreadPool
ThreadPool(1).run_rowwise(num_rows=0)
os._exit(0)
"""
_thread: threading.Thread | None = None  # it waits for the other process


def start() -> None:
    """Starts the compiling process, unless the cache is up to date or one was started before."""
    global _thread
    try:
        from sagegen.kernels.cpu.replay import cache_is_stale
    except ImportError:  # the loader says so
        return
    if _thread is None and cache_is_stale():
        _thread = threading.Thread(target=_run_compiling_process, name="sagegen-compiler", daemon=True)
        _thread.start()


def is_running() -> bool:
    """Returns True while the compiling process runs."""
    return _thread is not None and _thread.is_alive()


def wait() -> None:
    """Waits for the compiling process to end, if one was started."""
    if _thread is not None:
        _thread.join()


def _run_compiling_process() -> None:
    """Runs the script in a new Python that has this one's import path, and ignores any failure."""
    import_path = os.pathsep.join(str(Path(path).absolute()) for path in sys.path)
    variables = os.environ | {"PYTHONPATH": import_path}
    subprocess.run([sys.executable, "-P", "-c", _SCRIPT], env=variables, capture_output=True, check=False)
