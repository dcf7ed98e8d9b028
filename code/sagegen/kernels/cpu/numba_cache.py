"""numba's cache of compiled code, made safe for a disk that is full, damaged or read-only."""

import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

from numba.core.caching import FunctionCache

logger = logging.getLogger(__name__)

INDEX_FILES = "replay.*.nbi"  # numba names them after the file of the function


class OptionalCache(FunctionCache):  # type: ignore[misc]
    """A cache whose failure only costs the time to compile.

    numba's own raises from the kernel's first call, in every thread, when the disk fails it.
    """

    def load_overload(self, *arguments: Any) -> Any:
        """Returns the compiled function, or None if it is absent or cannot be read."""
        with suppress(Exception):  # a damaged pickle raises many kinds
            return self._load_overload(*arguments)  # numba's own first imports all that compiling needs

    def save_overload(self, *arguments: Any) -> None:
        """Writes the compiled function, or else logs a warning and removes the index."""
        try:
            super().save_overload(*arguments)
        except Exception as error:
            logger.warning("The CPU kernels are not cached in %s: %s.", self.cache_path, error)
            # numba writes the index first, and it may point at an earlier release's kernels.
            for index in Path(self.cache_path).glob(INDEX_FILES):
                with suppress(OSError):
                    index.unlink()
