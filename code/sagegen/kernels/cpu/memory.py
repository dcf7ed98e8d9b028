"""Memory on huge pages where Linux offers them. A step reads every weight once, so address lookups add up."""

import math
import mmap
from contextlib import suppress

import torch
from torch import Tensor

from sagegen.kernels.cpu.machine import CACHE_LINE

_CHUNK = 64 << 20


class Arena:
    """Hands out bytes one after another. A page costs nothing until it is written."""

    def __init__(self) -> None:
        self._rest = torch.empty(0, dtype=torch.uint8)

    def take(self, *shape: int) -> Tensor:
        size = math.prod(shape)
        if size > len(self._rest):
            pages = mmap.mmap(-1, max(size, _CHUNK), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            with suppress(AttributeError, OSError):
                pages.madvise(mmap.MADV_HUGEPAGE)
            self._rest = torch.frombuffer(pages, dtype=torch.uint8)
        taken, self._rest = self._rest[:size], self._rest[size + -size % CACHE_LINE :]
        return taken.view(shape)
