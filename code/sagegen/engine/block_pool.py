"""Allocates and frees the KV cache's blocks, and keeps the prefix cache. The tensors belong to the runner."""

import hashlib
from array import array
from collections.abc import Iterable


def prefix_hash(parent: bytes, tokens: Iterable[int]) -> bytes:
    """Returns a block's key in the prefix cache, from its tokens and the key of the block before it.

    It is SHA-256, so that no client can make two keys collide.
    """
    return hashlib.sha256(parent + array("q", tokens).tobytes()).digest()


class BlockPool:
    """Hands out the KV cache's blocks by number, and counts the references to each.

    A block is free, held by sequences, or idle: held by none, but cached under its prefix hash.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self._ref_counts = [0] * size
        self._free = list(reversed(range(size)))  # a stack, so that few pages are ever touched
        self._idle: dict[int, None] = {}  # the longest unused first
        self._block_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def num_available(self) -> int:
        """Counts the blocks that can be allocated: the free ones and the idle ones."""
        return len(self._free) + len(self._idle)

    def allocate(self) -> int:
        """Returns a block with one reference.

        When none is free, it evicts the one that has been idle longest.
        """
        if self._free:
            block = self._free.pop()
        else:
            block = next(iter(self._idle))
            del self._idle[block]
            del self._block_of[self._hash_of.pop(block)]
        self._ref_counts[block] = 1
        return block

    def share(self, blocks: Iterable[int]) -> list[int]:
        """Adds a reference to each block, and returns the blocks as a new list."""
        shared = list(blocks)
        for block in shared:
            self._ref_counts[block] += 1
            self._idle.pop(block, None)
        return shared

    def free(self, blocks: list[int]) -> None:
        """Drops a reference to each block, and empties the list.

        Later blocks go idle first, and so are evicted first, since a prefix is of no use without its start.
        """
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
        """Enters a block whose content is final into the prefix cache, unless it or its hash is there."""
        if prefix not in self._block_of and block not in self._hash_of:
            self._block_of[prefix] = block
            self._hash_of[block] = prefix

    def find(self, hashes: Iterable[bytes]) -> list[int]:
        """Returns the cached block of each hash, up to the first hash that is not cached."""
        found = []
        for prefix in hashes:
            if prefix not in self._block_of:
                break
            found.append(self._block_of[prefix])
        return found

    def audit(self) -> None:
        """Raises RuntimeError if a block has leaked. Call it only when no request is running."""
        if self.num_available != self.size:
            raise RuntimeError(
                f"{self.size - self.num_available} cache blocks are held, but no request is running"
            )
