"""Keeps each sequence's block table: the blocks that it holds, shares, or finds in the prefix cache."""

from sagegen.engine.block_pool import BlockPool, prefix_hash
from sagegen.engine.sequence import NO_SLOT, Request, Sequence
from sagegen.engine.sequence_table import NO_BLOCK, SequenceTable, slots_of
from sagegen.models.runner import Capacity, Runner


def blocks_needed(capacity: Capacity, prompt: int, new_tokens: int, width: int, seq2seq: bool) -> int:
    """The most blocks that a request can hold. Its last token never enters the cache."""
    size = capacity.block_size
    encoder, decoder_prompt = (-(-prompt // size), 1) if seq2seq else (0, prompt)
    each = encoder + -(-(decoder_prompt + new_tokens - 1) // size)
    shared = encoder + decoder_prompt // size if capacity.shares_blocks else 0
    return shared + width * (each - shared)


class KVCacheManager:
    """Sequences share only full blocks. The block that one writes to is its own."""

    def __init__(self, runner: Runner, prefix_cache: bool) -> None:
        self.pool = BlockPool(runner.capacity.blocks)
        self.table = SequenceTable(runner.capacity.block_size)
        self._runner, self._size = runner, runner.capacity.block_size
        self._shares = runner.capacity.shares_blocks
        self._reuses = prefix_cache and self._shares

    def held_by_others(self, request: Request) -> int:
        """How many of a waiting request's blocks would cost nothing."""
        found = self._find_encoder(request) + self._find(request, request.sequences[0])
        return sum(self.pool.ref_count(block) > 0 for block in found)

    def allocate(self, request: Request) -> int:
        """Gives a request blocks for the tokens that it has. Returns how much of its prompt was cached."""
        # What is cached is held first, or the allocations might evict it.
        request.encoder_table = self.pool.share(self._find_encoder(request))
        tables = [self.pool.share(self._find(request, sequence)) for sequence in request.sequences]
        request.encoded = bool(request.encoder_table)
        self._fill(request.encoder_table, len(request.prompt) * request.seq2seq)
        prompt_blocks = len(request.prompt) // self._size if self._shares and not request.seq2seq else 0
        for sequence, blocks in zip(request.sequences, tables, strict=True):
            blocks += self.pool.share(tables[0][len(blocks) : prompt_blocks])  # the first computes those
            self.table.add(sequence)
            self.table.num_computed[sequence.slot] = len(blocks) * self._size
            self._fill(blocks, len(sequence.tokens))
            self.table.append_blocks(sequence.slot, blocks)
        if request.seq2seq:
            return len(request.prompt) * request.encoded
        return self.num_computed(request.sequences[0])

    def num_computed(self, sequence: Sequence) -> int:
        """How many of a running sequence's tokens are in the cache."""
        return self.table.num_computed.item(sequence.slot)

    def without_room(self, sequences: list[Sequence]) -> list[Sequence]:
        """Those that need another block for their next token."""
        slots = slots_of(sequences)
        is_full = self.table.num_computed[slots] >= self.table.num_blocks[slots] * self._size
        return [sequences[number] for number in is_full.nonzero()[0].tolist()]

    def extend(self, sequence: Sequence, count: int) -> bool:
        """Makes room for that many more tokens. False when the pool has too few blocks."""
        wanted = -(-(self.num_computed(sequence) + count) // self._size)
        missing = wanted - self.table.num_blocks.item(sequence.slot)
        if missing > self.pool.available:
            return False
        self.table.append_blocks(sequence.slot, [self.pool.allocate() for _ in range(missing)])
        return True

    def fork(self, parent: Sequence, child: Sequence, *, copy: bool = True) -> None:
        """Gives the child what the parent has in the cache. It is new, or else a beam of the same length.

        It shares the parent's full blocks. With `copy`, its next step copies the partly filled one.
        """
        table = self.table
        num_full, rest = divmod(self.num_computed(parent), self._size)
        inherited = table.block_table(parent.slot).tolist()
        if child.slot == NO_SLOT:
            table.add(child)
            table.append_blocks(child.slot, self.pool.share(inherited[:num_full]))
            table.num_computed[child.slot] = self.num_computed(parent)
        else:
            blocks = table.block_table(child.slot)
            own = blocks.tolist()
            num_common = num_full  # beams that have parted never share a later block
            while num_common and own[num_common - 1] != inherited[num_common - 1]:
                num_common -= 1
            if num_common < num_full:
                blocks[num_common:num_full] = self.pool.share(inherited[num_common:num_full])
                self.pool.free(own[num_common:num_full])
        if copy and rest:
            self.pool.share([inherited[num_full]])  # the parent may end before the copy is made
            table.copy_sources[child.slot] = inherited[num_full]
        self._runner.fork(parent.id, child.id)

    def free(self, sequence: Sequence) -> None:
        if sequence.slot != NO_SLOT:
            self._release_copy_source(sequence.slot)
            self.pool.free(self.table.block_table(sequence.slot).tolist())
            self.table.remove(sequence)
        self._runner.release(sequence.id)

    def mark_encoded(self, request: Request) -> None:
        request.encoded = True
        for sequence in request.sequences[1:]:
            self._runner.fork(request.sequences[0].id, sequence.id)
        if self._reuses:
            for block, prefix in zip(request.encoder_table, self._encoder_hashes(request), strict=True):
                self.pool.set_hash(block, prefix)

    def mark_decoded(self, sequences: list[Sequence]) -> None:
        """One more token of each is in the cache."""
        slots = slots_of(sequences)
        counts = self.table.num_computed[slots] + 1
        self.table.num_computed[slots] = counts
        for slot in slots[self.table.copy_sources[slots] != NO_BLOCK].tolist():
            self._release_copy_source(slot)
        for number in (counts % self._size == 0).nonzero()[0].tolist():
            self._offer_block(sequences[number], counts.item(number) // self._size - 1)

    def mark_computed(self, sequence: Sequence, count: int) -> None:
        """That many more of the sequence's tokens are in the cache."""
        before = self.num_computed(sequence)
        self.table.num_computed[sequence.slot] += count
        self._release_copy_source(sequence.slot)
        for number in range(before // self._size, (before + count) // self._size):
            self._offer_block(sequence, number)

    def _offer_block(self, sequence: Sequence, number: int) -> None:
        """Puts a block that has become full into the prefix cache."""
        request = sequence.request
        # Most beams are dropped, and their blocks would only push useful prefixes out.
        if self._reuses and (request.options.beams == 1 or not request.started):
            block = self.table.block_table(sequence.slot).item(number)
            self.pool.set_hash(block, self._hash(request, sequence, number))

    def _release_copy_source(self, slot: int) -> None:
        source = self.table.copy_sources.item(slot)
        if source != NO_BLOCK:
            self.pool.free([source])
            self.table.copy_sources[slot] = NO_BLOCK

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
        return self._encoder_hashes(request)[-1] if request.seq2seq else _owner_of(request)

    def _encoder_hashes(self, request: Request) -> list[bytes]:
        """Every block depends on the whole prompt."""
        if not request.encoder_hashes:
            whole, blocks = (
                prefix_hash(_owner_of(request), request.prompt),
                -(-len(request.prompt) // self._size),
            )
            request.encoder_hashes = [prefix_hash(whole, [number]) for number in range(blocks)]
        return request.encoder_hashes


def _owner_of(request: Request) -> bytes:
    """Starts a chain of prefix hashes, so that no other adapter or end user finds its blocks.

    A removed adapter's blocks match nothing, and so age out.
    """
    return b"adapter %d %d, salt %s:" % (request.adapter, request.adapter_serial, request.cache_salt)
