"""Triton's cache. Triton loads a kernel only from files, so without a cache they go to a scratch folder."""

import logging
import os
import shutil
from pathlib import Path
from typing import Any

from triton.runtime.cache import FileCacheManager

from sagegen.disk import process_scratch

logger = logging.getLogger(__name__)


class OptionalCache(FileCacheManager):  # type: ignore[misc]
    """Triton's file cache, which moves to a scratch folder when its own cannot be written."""

    def __init__(self, key: str, **options: bool) -> None:
        try:
            super().__init__(key, **options)
        except (OSError, RuntimeError):  # RuntimeError: a user with no home
            self._use_scratch()

    def put(self, data: Any, filename: str, binary: bool = True) -> Any:
        """Stores a compiled file, in the scratch folder if the cache's disk refuses it."""
        try:
            return super().put(data, filename, binary)
        except OSError:
            for unfinished in Path(self.cache_dir).glob(f"tmp.pid_{os.getpid()}_*"):
                shutil.rmtree(unfinished, ignore_errors=True)
            self._use_scratch()
            return super().put(data, filename, binary)

    def _use_scratch(self) -> None:
        """Points this kernel's cache at the process's scratch folder. The first time, it logs a warning."""
        folder = process_scratch() / "triton"
        if not folder.exists():
            logger.warning("The Triton kernels are not cached: TRITON_CACHE_DIR cannot be written.")
        kernel_folder = folder / self.key
        kernel_folder.mkdir(parents=True, exist_ok=True)
        self.cache_dir = str(kernel_folder)
        self.lock_path = str(kernel_folder / "lock")
