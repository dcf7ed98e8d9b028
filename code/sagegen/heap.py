"""Tunes Python's garbage collector, and keeps glibc's heap near the memory that is in use."""

import ctypes
import gc
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_M_ARENA_MAX = -8  # from malloc.h


@contextmanager
def not_collecting() -> Iterator[None]:
    """Pauses the garbage collector for the block.

    Importing torch and transformers makes a million objects, and next to no garbage.
    """
    was_enabled = gc.isenabled()  # if not, another thread's block may have begun first
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.freeze()  # with the next line, this moves them to the oldest generation unvisited
            gc.unfreeze()
            gc.enable()


def share_arenas() -> None:
    """Makes all threads share two of glibc's malloc arenas, unless MALLOC_ARENA_MAX is set.

    Otherwise each request's thread gets an arena, and every one keeps its largest request's memory.
    """
    if _GLIBC and "MALLOC_ARENA_MAX" not in os.environ:
        _GLIBC.mallopt(_M_ARENA_MAX, 2)


def trim() -> None:
    """Gives back the free pages between live blocks, which glibc by itself keeps for ever."""
    if _GLIBC:
        _GLIBC.malloc_trim(0)
