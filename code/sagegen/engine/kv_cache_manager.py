"""Keeps each sequence's block table: the blocks that it holds, shares, or finds in the prefix cache."""

from sagegen.engine.block_pool import BlockPool, prefix_hash
from sagegen.engine.sequence import NO_SLOT, Request, Sequence
from sagegen.engine.sequence_table import NO_BLOCK, SequenceTable, slots_of
from sagegen.engine.state_cache import StateCache, snapshot_positions
from sagegen.models.runner import Capacity, Runner


def blocks_needed(capacity: Capacity, prompt: int, new_tokens: int, width: int, seq2seq: bool) -> int:
    """Returns the most blocks that a request can hold.

    It has `prompt` tokens, and `width` sequences of up to `new_tokens` each. The last token never enters the
    cache.
    """
    block_size = capacity.block_size
    encoder_blocks = 0
    decoder_prompt = prompt
    if seq2seq:
        encoder_blocks = -(-prompt // block_size)
        decoder_prompt = 1  # the start token
    sequence_blocks = encoder_blocks + -(-(decoder_prompt + new_tokens - 1) // block_size)
    shared_blocks = 0
    if capacity.shares_blocks:
        shared_blocks = encoder_blocks + decoder_prompt // block_size
    return shared_blocks + width * (sequence_blocks - shared_blocks)


class KVCacheManager:
    """Gives sequences their blocks from the pool, and records how many of their tokens are computed.

    Sequences share only full blocks. The block that one writes to is its own, and so is any recurrent state.
    """

    def __init__(self, runner: Runner, prefix_cache: bool) -> None:
        self.pool = BlockPool(runner.capacity.blocks)
        self.table = SequenceTable(runner.capacity.block_size)
        self.states = StateCache(runner) if runner.capacity.states else None
        self._runner = runner
        self._block_size = runner.capacity.block_size
        self._shares_blocks = runner.capacity.shares_blocks
        self._caches_prefixes = prefix_cache and self._shares_blocks

    def num_blocks_held_by_others(self, request: Request) -> int:
        """Counts a waiting request's cached blocks that running requests hold, and so cost it nothing."""
        first = request.sequences[0]
        found = self._find_cached_encoder(request)
        found = found + self._resumable(first, self._find_cached_blocks(request, first))
        return sum(self.pool.ref_count(block) > 0 for block in found)

    def allocate(self, request: Request) -> int:
        """Gives a request blocks for the tokens that it has. Returns how many prompt tokens were cached."""
        # What is cached is held first, or the allocations might evict it.
        request.encoder_table = self.pool.share(self._find_cached_encoder(request))
        prefixes = [self._hold_cached_prefix(request, sequence) for sequence in request.sequences]
        request.encoded = bool(request.encoder_table)
        num_shared = 0  # the prompt's full blocks, which the first sequence computes for all
        if request.seq2seq:
            self._grow_table(request.encoder_table, len(request.prompt))
        elif self._shares_blocks:
            num_shared = len(request.prompt) // self._block_size
        first_blocks, _ = prefixes[0]
        for sequence, (blocks, state) in zip(request.sequences, prefixes, strict=True):
            num_computed_blocks = len(blocks)
            blocks += self.pool.share(first_blocks[len(blocks) : num_shared])
            if not self.states:  # a state has to pass those tokens itself, which writes the same keys again
                num_computed_blocks = len(blocks)
            self.table.add(sequence)
            self.table.states[sequence.slot] = state
            self.table.num_computed[sequence.slot] = num_computed_blocks * self._block_size
            self._grow_table(blocks, len(sequence.tokens))
            self.table.append_blocks(sequence.slot, blocks)
        if request.seq2seq:
            return len(request.prompt) if request.encoded else 0
        return self.num_computed(request.sequences[0])

    def _hold_cached_prefix(self, request: Request, sequence: Sequence) -> tuple[list[int], int]:
        """Holds and returns a sequence's cached blocks, and a slot with its recurrent state after them."""
        known = self._find_cached_blocks(request, sequence)
        blocks = self.pool.share(self._resumable(sequence, known))
        if not self.states:
            return blocks, 0
        if self._caches_prefixes:
            start = len(blocks) * self._block_size
            num_known = len(known) * self._block_size
            sequence.snapshots = snapshot_positions(len(request.prompt), start, num_known, self._block_size)
        return blocks, self.states.start(sequence.prefix_hashes[: len(blocks)])

    def audit(self) -> None:
        """Raises RuntimeError if a block or a state has leaked. Call it only when no request is running."""
        self.pool.audit()
        if self.states:
            self.states.pool.audit()

    def num_computed(self, sequence: Sequence) -> int:
        """Returns how many of a running sequence's tokens are in the KV cache."""
        return self.table.num_computed.item(sequence.slot)

    def needing_a_block(self, sequences: list[Sequence]) -> list[Sequence]:
        """Returns the sequences that need another block for their next token."""
        slots = slots_of(sequences)
        is_full = self.table.num_computed[slots] >= self.table.num_blocks[slots] * self._block_size
        return [sequences[number] for number in is_full.nonzero()[0].tolist()]

    def extend(self, sequence: Sequence, num_tokens: int) -> bool:
        """Makes room for `num_tokens` more tokens. Returns False if the pool has too few blocks."""
        num_wanted = -(-(self.num_computed(sequence) + num_tokens) // self._block_size)
        num_missing = num_wanted - self.table.num_blocks.item(sequence.slot)
        if num_missing > self.pool.num_available:
            return False
        self.table.append_blocks(sequence.slot, [self.pool.allocate() for _ in range(num_missing)])
        return True

    def fork(self, parent: Sequence, child: Sequence, *, copy: bool = True) -> None:
        """Gives the child what the parent has in the KV cache.

        The child is new, or else a beam of the same length. It shares the parent's full blocks. With `copy`,
        its next step copies the partly filled one. A recurrent state is copied at once.
        """
        table = self.table
        num_full, num_in_last_block = divmod(self.num_computed(parent), self._block_size)
        parent_blocks = table.block_table(parent.slot).tolist()
        if child.slot == NO_SLOT:
            table.add(child)
            table.append_blocks(child.slot, self.pool.share(parent_blocks[:num_full]))
            table.num_computed[child.slot] = self.num_computed(parent)
            if self.states:
                table.states[child.slot] = self.states.pool.allocate()
        else:
            child_table = table.block_table(child.slot)
            child_blocks = child_table.tolist()
            num_common = num_full  # beams that have parted never share a later block
            while num_common and child_blocks[num_common - 1] != parent_blocks[num_common - 1]:
                num_common -= 1
            if num_common < num_full:
                child_table[num_common:num_full] = self.pool.share(parent_blocks[num_common:num_full])
                self.pool.free(child_blocks[num_common:num_full])
        if copy and num_in_last_block:
            self.pool.share([parent_blocks[num_full]])  # the parent may end before the copy is made
            table.copy_sources[child.slot] = parent_blocks[num_full]
        if self.states:
            self._runner.copy_state(table.states.item(parent.slot), table.states.item(child.slot))
        self._runner.fork(parent.id, child.id)

    def free(self, sequence: Sequence) -> None:
        """Releases a sequence's blocks, its slot, and whatever the runner keeps for it."""
        if sequence.slot != NO_SLOT:
            self._release_copy_source(sequence.slot)
            self.pool.free(self.table.block_table(sequence.slot).tolist())
            if self.states:
                self.states.pool.free([self.table.states.item(sequence.slot)])
            self.table.remove(sequence)
        self._runner.release(sequence.id)

    def mark_encoded(self, request: Request) -> None:
        """Records that the encoder has read the prompt, and enters its blocks into the prefix cache."""
        request.encoded = True
        for sequence in request.sequences[1:]:
            self._runner.fork(request.sequences[0].id, sequence.id)
        if self._caches_prefixes:
            for block, prefix in zip(request.encoder_table, self._encoder_hashes(request), strict=True):
                self.pool.set_hash(block, prefix)

    def mark_decoded(self, sequences: list[Sequence]) -> None:
        """Records that one more token of each sequence is in the KV cache."""
        slots = slots_of(sequences)
        num_computed = self.table.num_computed[slots] + 1
        self.table.num_computed[slots] = num_computed
        for slot in slots[self.table.copy_sources[slots] != NO_BLOCK].tolist():
            self._release_copy_source(slot)
        for row in (num_computed % self._block_size == 0).nonzero()[0].tolist():
            self._cache_block(sequences[row], num_computed.item(row) // self._block_size - 1)

    def mark_computed(self, sequence: Sequence, num_tokens: int) -> None:
        """Records that `num_tokens` more of the sequence's tokens are in the KV cache."""
        start = self.num_computed(sequence)
        self.table.num_computed[sequence.slot] += num_tokens
        self._release_copy_source(sequence.slot)
        for number in range(start // self._block_size, (start + num_tokens) // self._block_size):
            self._cache_block(sequence, number)
        if self.states and sequence.snapshots[:1] == [start + num_tokens]:
            last_block = sequence.snapshots.pop(0) // self._block_size - 1
            prefix = self._block_hash(sequence.request, sequence, last_block)
            self.states.take_snapshot(self.table.states.item(sequence.slot), prefix)

    def _cache_block(self, sequence: Sequence, number: int) -> None:
        """Enters the sequence's block `number`, which has become full, into the prefix cache."""
        request = sequence.request
        # Most beams are dropped, and their blocks would only push useful prefixes out.
        if self._caches_prefixes and (request.options.beams == 1 or not request.started):
            block = self.table.block_table(sequence.slot).item(number)
            self.pool.set_hash(block, self._block_hash(request, sequence, number))

    def _release_copy_source(self, slot: int) -> None:
        """Drops the reference that `fork` took to the parent's partly filled block, if there is one."""
        source = self.table.copy_sources.item(slot)
        if source != NO_BLOCK:
            self.pool.free([source])
            self.table.copy_sources[slot] = NO_BLOCK

    def _grow_table(self, table: list[int], num_tokens: int) -> None:
        """Appends new blocks to a block table until it has room for `num_tokens`."""
        while len(table) * self._block_size < num_tokens:
            table.append(self.pool.allocate())

    def _resumable(self, sequence: Sequence, blocks: list[int]) -> list[int]:
        """Returns those of a sequence's cached blocks after which it can start to compute."""
        if self.states:
            return blocks[: self.states.num_resumable(sequence.prefix_hashes[: len(blocks)])]
        return blocks

    def _find_cached_blocks(self, request: Request, sequence: Sequence) -> list[int]:
        """Returns the blocks at the sequence's start that the prefix cache has.

        A prefill's last token is always computed, for its logits. So is a token whose next must be scored.
        """
        if not self._caches_prefixes:
            return []
        num_reusable_tokens = request.prefill_length(sequence) - 1 - request.num_unscored
        num_blocks = num_reusable_tokens // self._block_size
        return self.pool.find(self._block_hash(request, sequence, number) for number in range(num_blocks))

    def _find_cached_encoder(self, request: Request) -> list[int]:
        """Returns the encoder's blocks for this prompt if the prefix cache has them all, or else none."""
        if not self._caches_prefixes or not request.seq2seq:
            return []
        hashes = self._encoder_hashes(request)
        blocks = self.pool.find(hashes)
        return blocks if len(blocks) == len(hashes) else []

    def _block_hash(self, request: Request, sequence: Sequence, number: int) -> bytes:
        """Returns the prefix hash of the sequence's full block `number`. The sequence keeps the hashes."""
        hashes = sequence.prefix_hashes
        while len(hashes) <= number:
            parent = hashes[-1] if hashes else self._root_hash(request)
            start = len(hashes) * self._block_size
            hashes.append(prefix_hash(parent, sequence.tokens[start : start + self._block_size]))
        return hashes[number]

    def _root_hash(self, request: Request) -> bytes:
        """Returns the parent hash of a sequence's first block, which stands for its owner and its encoder."""
        if request.seq2seq:
            return self._encoder_hashes(request)[-1]
        return _cache_namespace(request)

    def _encoder_hashes(self, request: Request) -> list[bytes]:
        """Returns the prefix hash of each of the encoder's blocks. Each depends on the whole prompt."""
        if not request.encoder_hashes:
            prompt_hash = prefix_hash(_cache_namespace(request), request.prompt)
            num_blocks = -(-len(request.prompt) // self._block_size)
            request.encoder_hashes = [prefix_hash(prompt_hash, [number]) for number in range(num_blocks)]
        return request.encoder_hashes


def _cache_namespace(request: Request) -> bytes:
    """Returns the start of a chain of prefix hashes, so that no other adapter or end user finds its blocks.

    A removed adapter's blocks match nothing, and so age out.
    """
    return b"adapter %d %d, salt %s:" % (request.adapter, request.adapter_serial, request.cache_salt)
