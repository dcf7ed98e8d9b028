"""Where sagegen keeps what it can make again."""

import os
from contextlib import suppress
from pathlib import Path

from sagegen.disk import process_scratch, sweep


def cache_folder(name: str) -> Path:
    """Creates and returns ~/.cache/sagegen/NAME, or a temporary folder where that cannot be written."""
    with suppress(OSError, RuntimeError):  # RuntimeError: a user with no home
        user_cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        folder = Path(user_cache, "sagegen", name)
        for below in ("*/", "*/*/"):  # a killed run may have left gigabytes in any part of the cache
            sweep(folder.parent, below)
        folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            return folder
    folder = process_scratch() / name
    folder.mkdir(exist_ok=True)
    return folder
