"""Decides which requests run, and which of their tokens each step computes. It reads no tensor.

Requests have an order: every caller's first, as they arrived, then every caller's second, and so on. One that
does not fit is passed by those that do. But it never waits for a later one: those are preempted for it, as
they are when the KV cache runs out. A preempted request keeps its tokens, and prefills them when it resumes.
"""

from dataclasses import dataclass, field
from itertools import chain, zip_longest
from typing import NamedTuple

from sagegen.engine.kv_cache_manager import KVCacheManager, blocks_needed
from sagegen.engine.sequence import Request, Sequence
from sagegen.engine.speculative import SPARE_ROWS, propose
from sagegen.kernels.step import Span
from sagegen.models.runner import Runner
from sagegen.settings import Settings

_LOOKAHEAD = 2 * SPARE_ROWS  # a request is admitted with room for this many tokens: more than any one step's
_SCORED_ROWS = 128  # of prompts in one step. Each takes a row of logits, as wide as the vocabulary


@dataclass
class Work:
    """One request's part of a step."""

    request: Request
    encoder: Span | None = None
    spans: dict[Sequence, Span] = field(default_factory=dict)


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
        self.count = 0  # of requests, running or waiting
        self.cached_tokens = self.preemptions = 0
        self._callers: dict[int, list[Request]] = {}
        self._capacity, self._settings = runner.capacity, settings
        self._speculates = settings.speculation and runner.capacity.shares_blocks

    def requests(self) -> list[Request]:
        """All of them, in their order."""
        return list(filter(None, chain.from_iterable(zip_longest(*self._callers.values()))))

    def add(self, request: Request) -> None:
        self._callers.setdefault(request.caller, []).append(request)
        self.count += 1

    def schedule(self, now: float) -> list[Work]:
        """Every decoding sequence gets its token, and prefills share a budget, so streams keep moving."""
        if self.count > len(self.running):
            self._admit(now)
        batch = self._batch()
        while not self._capacity.shares_blocks and not self._fits(self._load(batch)):  # its padding has grown
            self._preempt(batch.pop())
        decoding = [request for request in batch if not request.prefill_left()]
        drafts = self._speculates and len(decoding) == len(batch)
        spare = SPARE_ROWS - sum(len(request.sequences) for request in decoding) if drafts else 0
        works = []
        for request in decoding:
            if work := self._decode(request, spare, batch):
                spare -= sum(span.outputs - 1 for span in work.spans.values())
                works.append(work)
        return works + self._prefill([request for request in batch if request.prefill_left()])

    def fork(self, request: Request, parent: Sequence, child: Sequence) -> None:
        self.cache.fork(parent, child)
        request.sequences.append(child)

    def drop(self, request: Request, sequence: Sequence) -> None:
        """The request leaves with its last sequence."""
        request.sequences.remove(sequence)
        self.cache.free(sequence)
        if request.sequences:
            return
        self._stop(request)
        self.count -= 1
        own = self._callers[request.caller]
        if own[0] is request:  # the caller has had its turn, and goes to the back
            del self._callers[request.caller]
        own.remove(request)
        if own:
            self._callers.setdefault(request.caller, own)

    def remove(self, request: Request) -> None:
        for sequence in request.sequences[:]:
            self.drop(request, sequence)

    def _batch(self) -> list[Request]:
        return [request for request in self.requests() if request in self.running]

    def _admit(self, now: float) -> None:
        later = self._batch()  # the running requests that the loop has not come to
        were_running, running = set(later), self._load(later)
        earlier, budget = _Load(), self._settings.max_step_tokens
        for request in self.requests():
            if budget <= 0 or earlier.rows >= self._settings.max_batch_size:
                return
            if request not in were_running:
                is_due = self._fits(self._load([request], earlier))
                while is_due and later and not self._has_room(request, running):
                    self._preempt(later.pop())
                    running = self._load(later, earlier)
                if not is_due and not self._has_room(request, running):
                    continue
                self._start(request, now)
                running = self._load([request], running)
            elif request in self.running:
                later.remove(request)
            else:
                continue  # just preempted
            earlier, budget = self._load([request], earlier), budget - request.prefill_left()

    def _load(self, requests: list[Request], beside: _Load | None = None) -> _Load:
        count, rows, blocks, longest = beside or _Load()
        for request in requests:
            options, most = request.options, max(len(one.generated) for one in request.sequences)
            width = len(request.sequences) if request.started and options.beams == 1 else options.width
            tokens = min(most + _LOOKAHEAD, options.max_new_tokens)
            own = blocks_needed(self._capacity, len(request.prompt), tokens, width, request.seq2seq)
            count, rows, blocks, longest = count + 1, rows + width, blocks + own, max(longest, own // width)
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
        pool = self.cache.pool
        blocks = pool.size - pool.available + running.rows - self.cache.held_by_others(request)
        return self._fits(self._load([request], running._replace(blocks=blocks)))

    def _start(self, request: Request, now: float) -> None:
        self.running.add(request)
        cached = self.cache.allocate(request)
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

    def _decode(self, request: Request, spare_rows: int, batch: list[Request]) -> Work | None:
        """When the pool is empty, preempts from the end of `batch`, which may be the request itself."""
        work = Work(request)
        for sequence in request.sequences:
            if sequence.pending is not None and len(sequence.generated) + 1 == request.options.max_new_tokens:
                continue  # that token is its last
            draft = propose(request, sequence, spare_rows)
            while request in self.running and not self.cache.extend(sequence, 1 + len(draft)):
                self._preempt(batch.pop())
            tokens = sequence.tokens[sequence.computed :].tolist() or [0]  # in place of a pending token
            work.spans[sequence] = self._span(request, sequence, tokens + draft, 1 + len(draft))
            spare_rows -= len(draft)
        return work if work.spans and request in self.running else None

    def _prefill(self, requests: list[Request]) -> list[Work]:
        works: list[Work] = []
        budget, scored_rows = self._settings.max_step_tokens, _SCORED_ROWS
        for request in requests:
            work, first = Work(request), request.sequences[0]
            if request.seq2seq and not request.encoded:
                work.encoder = Span(first.id, request.prompt, 0, request.encoder_table, 0, request.adapter)
            if budget <= 0 or (work.encoder and works and len(request.prompt) > budget):
                break  # an encoder reads its prompt whole
            left = budget
            # The others of a resumed request read the prompt from the first one's blocks.
            for sequence in [first] if first.computed < request.prefill_length(first) else request.sequences:
                end = min(request.prefill_length(sequence), sequence.computed + left)
                needs_logits = len(sequence.tokens) - 1 - request.unscored  # from this position on
                if request.unscored:
                    end = min(end, needs_logits + scored_rows)
                    scored_rows -= max(end - needs_logits, 0)
                if tokens := sequence.tokens[sequence.computed : end].tolist():
                    work.spans[sequence] = self._span(request, sequence, tokens, max(end - needs_logits, 0))
                    left -= len(tokens)
            budget = min(left, budget - len(request.prompt)) if work.encoder else left
            works += [work] if work.spans or work.encoder else []
        return works

    def _span(self, request: Request, sequence: Sequence, tokens: list[int], outputs: int) -> Span:
        return Span(
            sequence.id,
            tokens,
            sequence.computed,
            sequence.block_table[: -(-(sequence.computed + len(tokens)) // self._capacity.block_size)],
            outputs,
            request.adapter,
            request.encoder_table,
            len(request.prompt) if request.seq2seq else 0,
            sequence.pending,
        )
