"""Allocates and frees the KV cache's blocks, and keeps the prefix cache. The tensors belong to the runner."""

import hashlib
from array import array
from collections.abc import Iterable


def prefix_hash(parent: bytes, tokens: Iterable[int]) -> bytes:
    """Names a block by its tokens and all that came before. Not a hash that a client could make collide."""
    return hashlib.sha256(parent + array("q", tokens).tobytes()).digest()


class BlockPool:
    """A block is free, held by sequences, or idle: held by none, but cached under its prefix hash."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._ref_counts = [0] * size
        self._free = list(reversed(range(size)))  # a stack, so that few pages are ever touched
        self._idle: dict[int, None] = {}  # the longest unused first
        self._block_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    def allocate(self) -> int:
        if self._free:
            block = self._free.pop()
        else:
            block = next(iter(self._idle))
            del self._idle[block], self._block_of[self._hash_of.pop(block)]
        self._ref_counts[block] = 1
        return block

    def share(self, blocks: Iterable[int]) -> list[int]:
        shared = list(blocks)
        for block in shared:
            self._ref_counts[block] += 1
            self._idle.pop(block, None)
        return shared

    def free(self, blocks: list[int]) -> None:
        """Empties the list. Later blocks go idle first, since a prefix is of no use without its start."""
        while blocks:
            block = blocks.pop()
            self._ref_counts[block] -= 1
            if self._ref_counts[block]:
                continue
            if block in self._hash_of:
                self._idle[block] = None
            else:
                self._free.append(block)

    def ref_count(self, block: int) -> int:
        return self._ref_counts[block]

    def set_hash(self, block: int, prefix: bytes) -> None:
        """The block's content is final, and others may use it."""
        if prefix not in self._block_of and block not in self._hash_of:
            self._block_of[prefix], self._hash_of[block] = block, prefix

    def find(self, hashes: Iterable[bytes]) -> list[int]:
        """The blocks of as many leading prefix hashes as are cached."""
        found = []
        for prefix in hashes:
            if prefix not in self._block_of:
                break
            found.append(self._block_of[prefix])
        return found

    def audit(self) -> None:
        """Call when no request is running."""
        if self.available != self.size:
            raise RuntimeError(
                f"{self.size - self.available} cache blocks are held, but no request is running"
            )
