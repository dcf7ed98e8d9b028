"""Keeps each sequence's block table: the blocks that it holds, shares, or finds in the prefix cache."""

from sagegen.engine.block_pool import BlockPool, prefix_hash
from sagegen.engine.sequence import Request, Sequence
from sagegen.models.runner import Capacity, Runner


def blocks_needed(capacity: Capacity, prompt: int, new_tokens: int, width: int, seq2seq: bool) -> int:
    """The most blocks that a request can hold. Its last token never enters the cache."""
    size = capacity.block_size
    encoder, decoder_prompt = (-(-prompt // size), 1) if seq2seq else (0, prompt)
    each = encoder + -(-(decoder_prompt + new_tokens - 1) // size)
    shared = encoder + decoder_prompt // size if capacity.shares_blocks else 0
    return shared + width * (each - shared)


class KVCacheManager:
    def __init__(self, runner: Runner, prefix_cache: bool) -> None:
        self.pool = BlockPool(runner.capacity.blocks)
        self._runner, self._size = runner, runner.capacity.block_size
        self.copies: list[tuple[int, int]] = []
        self._shares = runner.capacity.shares_blocks
        self._reuses = prefix_cache and self._shares

    def held_by_others(self, request: Request) -> int:
        """How many of a waiting request's blocks would cost nothing."""
        found = self._find_encoder(request) + self._find(request, request.sequences[0])
        return sum(self.pool.ref_count(block) > 0 for block in found)

    def allocate(self, request: Request) -> int:
        """Gives a request blocks for the tokens that it has. Returns how much of its prompt was cached."""
        first = request.sequences[0]
        # What is cached is held first, or the allocations might evict it.
        request.encoder_table = self.pool.share(self._find_encoder(request))
        for sequence in request.sequences:
            sequence.block_table = self.pool.share(self._find(request, sequence))
        request.encoded = bool(request.encoder_table)
        self._fill(request.encoder_table, len(request.prompt) * request.seq2seq)
        prompt_blocks = len(request.prompt) // self._size if self._shares and not request.seq2seq else 0
        for sequence in request.sequences:  # the first computes the prompt for all
            sequence.block_table += self.pool.share(
                first.block_table[len(sequence.block_table) : prompt_blocks]
            )
            sequence.computed = len(sequence.block_table) * self._size
            self._fill(sequence.block_table, len(sequence.tokens))
        return len(request.prompt) * request.encoded if request.seq2seq else first.computed

    def extend(self, sequence: Sequence, count: int) -> bool:
        """Makes room for that many more tokens. False when the pool has too few blocks."""
        table, current = sequence.block_table, sequence.computed // self._size
        copies = current < len(table) and self.pool.ref_count(table[current]) > 1
        if copies + max(-(-(sequence.computed + count) // self._size) - len(table), 0) > self.pool.available:
            return False
        if copies:  # copy on write
            shared, table[current] = table[current], self.pool.allocate()
            self.copies.append((shared, table[current]))
            self.pool.free([shared])
        self._fill(table, sequence.computed + count)
        return True

    def fork(self, parent: Sequence, child: Sequence) -> None:
        child.block_table = self.pool.share(parent.block_table)
        self._runner.fork(parent.id, child.id)

    def free(self, sequence: Sequence) -> None:
        self.pool.free(sequence.block_table)
        self._runner.release(sequence.id)

    def mark_encoded(self, request: Request) -> None:
        request.encoded = True
        for sequence in request.sequences[1:]:
            self._runner.fork(request.sequences[0].id, sequence.id)
        if self._reuses:
            for block, prefix in zip(request.encoder_table, self._encoder_hashes(request), strict=True):
                self.pool.set_hash(block, prefix)

    def mark_computed(self, request: Request, sequence: Sequence, count: int) -> None:
        """The sequence's first `count` tokens are in the cache."""
        # Most beams are dropped, and their blocks would only push useful prefixes out.
        if self._reuses and (request.options.beams == 1 or not request.started):
            for number in range(sequence.computed // self._size, count // self._size):
                self.pool.set_hash(sequence.block_table[number], self._hash(request, sequence, number))
        sequence.computed = count

    def _fill(self, table: list[int], tokens: int) -> None:
        while len(table) * self._size < tokens:
            table.append(self.pool.allocate())

    def _find(self, request: Request, sequence: Sequence) -> list[int]:
        """A prefill's last token is always computed, for its logits. So is one whose next must be scored."""
        known = request.prefill_length(sequence) - 1 - request.unscored
        blocks = known // self._size if self._reuses else 0
        return self.pool.find(self._hash(request, sequence, number) for number in range(blocks))

    def _find_encoder(self, request: Request) -> list[int]:
        hashes = self._encoder_hashes(request) if self._reuses and request.seq2seq else []
        return found if len(found := self.pool.find(hashes)) == len(hashes) else []

    def _hash(self, request: Request, sequence: Sequence, number: int) -> bytes:
        hashes = sequence.prefix_hashes
        while len(hashes) <= number:
            parent, start = hashes[-1] if hashes else self._root(request), len(hashes) * self._size
            hashes.append(prefix_hash(parent, sequence.tokens[start : start + self._size]))
        return hashes[number]

    def _root(self, request: Request) -> bytes:
        return self._encoder_hashes(request)[-1] if request.seq2seq else _adapter_of(request)

    def _encoder_hashes(self, request: Request) -> list[bytes]:
        """Every block depends on the whole prompt."""
        if not request.encoder_hashes:
            whole, blocks = (
                prefix_hash(_adapter_of(request), request.prompt),
                -(-len(request.prompt) // self._size),
            )
            request.encoder_hashes = [prefix_hash(whole, [number]) for number in range(blocks)]
        return request.encoder_hashes


def _adapter_of(request: Request) -> bytes:
    """Starts a chain of prefix hashes. A removed adapter's blocks match nothing, and so age out."""
    return b"adapter %d %d:" % (request.adapter, request.adapter_serial)
