"""Decides which requests run, and which of their tokens each step computes. It reads no tensor.

Requests have an order: every caller's first, as they arrived, then every caller's second, and so on. One that
does not fit is passed by those that do. But it never waits for a later one: those are preempted for it, as
they are when the KV cache runs out. A preempted request keeps its tokens, and prefills them when it resumes.
"""

from collections.abc import Iterable
from itertools import chain, zip_longest
from typing import NamedTuple

from sagegen.engine.batch import Batch, Chunk
from sagegen.engine.kv_cache_manager import KVCacheManager, blocks_needed
from sagegen.engine.sequence import Request, Sequence
from sagegen.engine.speculative import SPARE_ROWS, propose
from sagegen.kernels.step import NOT_PENDING
from sagegen.models.runner import Runner
from sagegen.settings import Settings

_LOOKAHEAD = 2 * SPARE_ROWS  # a request is admitted with room for this many tokens: more than any one step's
_SCORED_ROWS = 128  # of prompts in one step. Each takes a row of logits, as wide as the vocabulary


class _Load(NamedTuple):
    """What some requests take together, if they share no prefix."""

    requests: int = 0
    rows: int = 0
    blocks: int = 0
    longest: int = 0  # in blocks


class Scheduler:
    def __init__(self, runner: Runner, settings: Settings) -> None:
        self.cache = KVCacheManager(runner, settings.prefix_cache)
        self.running: set[Request] = set()
        self._prefilling: set[Request] = set()  # the running requests that do not decode yet
        self.count = 0  # of requests, running or waiting
        self.cached_tokens = self.preemptions = 0
        self._callers: dict[int, list[Request]] = {}
        self._order: list[Request] | None = None  # kept until a request comes or goes
        self._capacity, self._settings = runner.capacity, settings
        self._speculates = settings.speculation and runner.capacity.shares_blocks

    def requests(self) -> list[Request]:
        """All of them, in their order. The list is not changed later."""
        if self._order is None:
            self._order = [own[0] for own in self._callers.values()]
            if len(self._order) < self.count:
                others = [own[1:] for own in self._callers.values() if len(own) > 1]
                self._order += filter(None, chain.from_iterable(zip_longest(*others)))
        return self._order

    def add(self, request: Request) -> None:
        self._callers.setdefault(request.caller, []).append(request)
        self.count += 1
        self._order = None

    def schedule(self, now: float) -> Batch:
        """Every decoding sequence gets its token, and prefills share a budget, so streams keep moving."""
        self._prefilling = set(filter(self._prefill_left, self._prefilling))
        if self.count > len(self.running):
            self._admit(now)
        running = self._running_in_order()
        while not self._capacity.shares_blocks and not self._fits(self._load(running)):  # padding has grown
            self._preempt(running.pop())
        batch = self._decode(running)
        if self._prefilling:
            self._prefill([request for request in running if request in self._prefilling], batch)
        return batch

    def is_decoding(self, request: Request) -> bool:
        return request in self.running and not self._prefill_left(request)

    def _prefill_left(self, request: Request) -> int:
        """The tokens that a running request has to compute before it decodes."""
        left = len(request.prompt) if request.seq2seq and not request.encoded else 0
        for sequence in request.sequences:
            left += max(request.prefill_length(sequence) - self.cache.num_computed(sequence), 0)
        return left

    def branch(self, parent: Sequence, *, copy: bool = True) -> None:
        """Adds a sequence to the parent's request. `copy` is as in KVCacheManager.fork."""
        child = parent.branch()
        self.cache.fork(parent, child, copy=copy)
        parent.request.sequences.append(child)

    def drop(self, sequence: Sequence) -> None:
        """Ends a sequence. Its request leaves with the last."""
        request = sequence.request
        request.sequences.remove(sequence)
        sequence.dropped = True
        self.cache.free(sequence)
        if request.options.beams == 1:  # a search keeps its places, and fills them again
            request.num_rows -= 1
        if request.sequences:
            return
        self._stop(request)
        self.count -= 1
        self._order = None
        own = self._callers[request.caller]
        if own[0] is request:  # the caller has had its turn, and goes to the back
            del self._callers[request.caller]
        own.remove(request)
        if own:
            self._callers.setdefault(request.caller, own)

    def remove(self, request: Request) -> None:
        for sequence in request.sequences[:]:
            self.drop(sequence)

    def _running_in_order(self) -> list[Request]:
        return [request for request in self.requests() if request in self.running]

    def _admit(self, now: float) -> None:
        """Starts the waiting requests that have room, or that have a right to the room of later ones."""
        were_running = set(self.running)
        later = self._running_in_order()[::-1]  # those that the loop has not come to, the next one last
        running = self._running_load()
        earlier: list[Request] = []  # the running requests that it has passed
        earlier_rows = 0
        counted = _Load()  # the load of `earlier`, brought up to date only when a request finds no room
        budget = self._settings.max_step_tokens
        for request in self.requests():
            if budget <= 0 or earlier_rows >= self._settings.max_batch_size:
                return
            if request in were_running:
                if request not in self.running:
                    continue  # just preempted
                later.pop()
            else:
                if not self._has_room(request, running):
                    if earlier and earlier_rows + request.num_rows > self._settings.max_batch_size:
                        continue
                    counted = self._load(earlier[counted.requests :], counted)
                    if not self._fits(self._load([request], counted)):
                        continue
                    while later and not self._has_room(request, running):
                        self._preempt(later.pop(0))
                        running = self._running_load()
                self._start(request, now)
                running = self._load([request], running)
            earlier.append(request)
            earlier_rows += request.num_rows
            if request in self._prefilling:
                budget -= self._prefill_left(request)

    def _running_load(self) -> _Load:
        """For `_has_room`, which needs the blocks of the running requests only where they are padded."""
        if self._capacity.shares_blocks:
            return _Load(len(self.running), sum([request.num_rows for request in self.running]))
        return self._load(self.running)

    def _load(self, requests: Iterable[Request], beside: _Load | None = None) -> _Load:
        count, rows, blocks, longest = beside or _Load()
        for request in requests:
            generated = max([sequence.num_generated for sequence in request.sequences])
            tokens = min(generated + _LOOKAHEAD, request.options.max_new_tokens)
            own = blocks_needed(
                self._capacity, len(request.prompt), tokens, request.num_rows, request.seq2seq
            )
            count += 1
            rows += request.num_rows
            blocks += own
            longest = max(longest, own // request.num_rows)
        return _Load(count, rows, blocks, longest)

    def _fits(self, load: _Load) -> bool:
        """One request always does, even if it is wider than the batch."""
        capacity = self._capacity
        blocks = load.blocks if capacity.shares_blocks else load.rows * load.longest  # padding takes room too
        return load.requests <= 1 or (
            capacity.batches and load.rows <= self._settings.max_batch_size and blocks <= capacity.blocks
        )

    def _has_room(self, request: Request, running: _Load) -> bool:
        """Counts the blocks that are really held, and one more for each running sequence."""
        if running.requests and running.rows + request.num_rows > self._settings.max_batch_size:
            return False
        pool = self.cache.pool
        blocks = pool.size - pool.available + running.rows - self.cache.held_by_others(request)
        return self._fits(self._load([request], running._replace(blocks=blocks)))

    def _start(self, request: Request, now: float) -> None:
        self.running.add(request)
        cached = self.cache.allocate(request)
        if self._prefill_left(request):
            self._prefilling.add(request)
        if request.admitted is None:
            request.admitted = now
            self.cached_tokens += cached

    def _preempt(self, request: Request) -> None:
        self.preemptions += 1
        for sequence in request.sequences:
            self.cache.free(sequence)
        self._stop(request)

    def _stop(self, request: Request) -> None:
        self.cache.pool.free(request.encoder_table)
        self.running.discard(request)
        self._prefilling.discard(request)

    def _decode(self, running: list[Request]) -> Batch:
        """Finds each decoding sequence room for its token, by preempting from the end of `running`."""
        sequences = [
            sequence
            for request in running
            if request not in self._prefilling
            for sequence in request.sequences
            # A pending token that reaches the limit is the last, and needs no step.
            if sequence.pending == NOT_PENDING or sequence.num_generated + 1 < request.options.max_new_tokens
        ]
        drafts = self._draft(sequences)
        num_running = len(running)
        for sequence in sequences if drafts else self.cache.without_room(sequences):
            count = 1 + len(drafts.get(sequence, ()))
            while sequence.request in self.running and not self.cache.extend(sequence, count):
                self._preempt(running.pop())
        if len(running) < num_running:
            sequences = [sequence for sequence in sequences if sequence.request in self.running]
        if not drafts:
            return Batch(sequences)
        return Batch(
            [sequence for sequence in sequences if sequence not in drafts],
            {sequence: drafts[sequence] for sequence in sequences if sequence in drafts},
        )

    def _draft(self, sequences: list[Sequence]) -> dict[Sequence, list[int]]:
        """Shares out the rows that a small step has to spare."""
        spare_rows = SPARE_ROWS - len(sequences)
        if spare_rows <= 0 or self._prefilling or not self._speculates:
            return {}
        drafts = {}
        for sequence in sequences:
            if draft := propose(sequence, spare_rows):
                drafts[sequence] = draft
                spare_rows -= len(draft)
        return drafts

    def _prefill(self, requests: list[Request], batch: Batch) -> None:
        """Adds as much of their prompts to the batch as the step's budget allows."""
        budget = self._settings.max_step_tokens
        scored_rows = _SCORED_ROWS
        for request in requests:
            encodes = request.seq2seq and not request.encoded
            if budget <= 0 or (encodes and batch.chunks and len(request.prompt) > budget):
                break  # an encoder reads its prompt whole
            first = request.sequences[0]
            sequences = request.sequences
            if self.cache.num_computed(first) < request.prefill_length(first):
                sequences = [first]  # the others of a resumed request read the prompt from its blocks
            left = budget
            for sequence in sequences:
                start = self.cache.num_computed(sequence)
                end = min(request.prefill_length(sequence), start + left)
                needs_logits = len(sequence.tokens) - 1 - request.unscored  # from this position on
                if request.unscored:
                    end = min(end, needs_logits + scored_rows)
                    scored_rows -= max(end - needs_logits, 0)
                if tokens := sequence.tokens[start:end].tolist():
                    batch.chunks.append(Chunk(sequence, tokens, max(end - needs_logits, 0)))
                    left -= len(tokens)
            if encodes:
                batch.encoding.append(request)
                left = min(left, budget - len(request.prompt))
            budget = left
