"""Memory on huge pages where Linux offers them. A step reads every weight once, so address lookups add up."""

import math
import mmap
from contextlib import suppress

import torch
from torch import Tensor

from sagegen.kernels.cpu.machine import CACHE_LINE

_CHUNK = 64 << 20  # the least that is mapped at once


class Arena:
    """Hands out bytes one after another. A page costs nothing until it is written."""

    def __init__(self) -> None:
        self._unused = torch.empty(0, dtype=torch.uint8)

    def take(self, *shape: int) -> Tensor:
        """Returns a uint8 tensor of that shape, which starts on a cache line."""
        size = math.prod(shape)
        if size > len(self._unused):
            pages = mmap.mmap(-1, max(size, _CHUNK), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            with suppress(AttributeError, OSError):
                pages.madvise(mmap.MADV_HUGEPAGE)
            self._unused = torch.frombuffer(pages, dtype=torch.uint8)
        taken = self._unused[:size]
        self._unused = self._unused[size + -size % CACHE_LINE :]
        return taken.view(shape)
