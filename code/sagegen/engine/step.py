"""One step of the continuous batch: schedule, run, choose, record.

On a GPU a step is only queued, so steps overlap. The next is scheduled and queued before this one's tokens
are recorded, and reads them on the device. Its own are chosen after that, when all before them are known.
"""

import logging
import random
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from sagegen.engine import speculative
from sagegen.engine.batch import Batch
from sagegen.engine.beam_search import BeamStep, best_beams
from sagegen.engine.choices import Choices, Turns, rows_of
from sagegen.engine.outputs import OutputProcessor
from sagegen.engine.scheduler import Scheduler
from sagegen.engine.sequence import NO_SLOT, Request, Sequence
from sagegen.errors import GenerationError, OverloadedError, SagegenError
from sagegen.kernels.step import NOT_PENDING, Pending, Span, Step
from sagegen.kernels.transfer import Download
from sagegen.models.runner import Runner
from sagegen.settings import Settings
from sagegen.text.vocabulary import Vocabulary
from sagegen.types import Failure

logger = logging.getLogger(__name__)


@dataclass
class _Unrecorded:
    """What a step has chosen, until the host has acted on it."""

    choices: Choices | None = None
    beams: BeamStep | None = None
    pending: Pending | None = None  # set when the next step is queued first
    waiting: list[Sequence] = field(default_factory=list)  # those that have a place in `pending`


class EngineCore:
    """Not thread-safe. Every request that is not cancelled ends exactly once: in completions or a failure."""

    def __init__(self, runner: Runner, vocabulary: Vocabulary, settings: Settings) -> None:
        self.scheduler = Scheduler(runner, settings)
        self.totals: Counter[str] = Counter()  # under EngineStats' names
        self._runner = runner
        self._cache = self.scheduler.cache
        self._outputs = OutputProcessor(vocabulary)
        self._overlaps = settings.overlap and runner.capacity.asynchronous
        self._unrecorded = _Unrecorded()

    def step(self) -> None:
        now = time.monotonic()
        for request in self.scheduler.requests():
            if request.cancelled:
                self._abandon(request)
            elif now >= request.deadline and not self.scheduler.is_decoding(request):
                self._time_out(request, now)
        if batch := self.scheduler.schedule(now):
            self.totals["steps"] += 1
            self._run(batch)
        else:
            self._record()

    def between_steps(self, change: Callable[[], Any]) -> Any:
        """Changes the runner, with no step under way on the device and in the mode that it was loaded in."""
        self._record()
        with torch.inference_mode(False), torch.no_grad():
            return change()

    def fail(self, request: Request, error: SagegenError) -> None:
        if request.sequences:
            self._abandon(request)
            request.emit(Failure(request.task, error))

    def _abandon(self, request: Request) -> None:
        self.scheduler.remove(request)
        request.finished_beams.clear()  # they point back at it

    def _time_out(self, request: Request, now: float) -> None:
        """Ends a request that is not decoding. A retry helps one that only waited, but not a slow prompt."""
        if not request.started and request not in self.scheduler.running:
            waited = now - request.submitted
            self.fail(
                request,
                OverloadedError(f"The request timed out after {waited:.1f} s with no token; retry later."),
            )
            return
        cut = request.sequences[:]
        self.scheduler.remove(request)
        for sequence in cut:
            sequence.finish_reason = "timeout"
        if not request.started:
            request.first_token = now
            answers = list(enumerate(cut * request.options.sequences))
        elif request.options.beams > 1:
            answers = list(enumerate(best_beams(request, cut)))
        else:
            answers = [(sequence.index, sequence) for sequence in cut]
        for index, sequence in answers:
            request.emit(self._outputs.completion(sequence, index))

    def _blame(self, requests: list[Request], problem: str) -> None:
        # Some CUDA errors break the device for good. Those are raised again here, and stop the engine.
        for gpu in range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0):
            if torch.cuda.memory_allocated(gpu):
                torch.cuda.synchronize(gpu)
        for request in requests:
            self.fail(request, GenerationError(f"The model failed: {problem[:300]}"))

    def _run(self, batch: Batch) -> None:
        """Runs a step. One that fails, say out of memory, is halved until one request is to blame."""
        problem = None
        try:
            logits = self._forward(batch)
        except Exception as error:
            count = len(batch.requests())
            logger.warning("A step of %d requests failed", count, exc_info=count == 1)
            problem = f"{type(error).__name__}: {error}"  # not the error, whose frames hold tensors
        self._record(next_is_queued=problem is None)
        if problem is None:
            self._choose(batch, logits)
            return
        requests = batch.requests()
        if len(requests) == 1:
            self._blame(requests, problem)
            return
        for half in (requests[: len(requests) // 2], requests[len(requests) // 2 :]):
            if part := batch.part(half):
                self._run(part)
                self._record()  # only a whole step takes up what the last one left pending

    def _forward(self, batch: Batch) -> Tensor:
        if batch.encoding:
            spans = [
                Span(request.sequences[0].id, request.prompt, 0, request.encoder_table, 0, request.adapter)
                for request in batch.encoding
            ]
            self._runner.encode(Step.of(spans, self._runner.capacity.block_size))
            for request in batch.encoding:
                self._cache.mark_encoded(request)
        return self._runner.forward(batch.step(self._cache.table, self._unrecorded.pending))

    def _choose(self, batch: Batch, logits: Tensor) -> None:
        """Has the device choose the step's tokens. They are recorded now, or once the next step is queued."""
        turns, beam_rows = self._note_computed(batch, logits)
        download = Download()
        chosen = self._unrecorded
        searches = list(dict.fromkeys(beam.request for beam in beam_rows))
        if searches:
            with self._blaming(beam_rows):
                rows = [beam_rows[beam] for request in searches for beam in request.sequences]
                scores = self._runner.log_softmax(rows_of(logits, rows))
                chosen.beams = BeamStep(searches, scores, download, self._runner.top_scores)
                for request in searches:  # every winner needs a sequence, whose parent is not known yet
                    while len(request.sequences) < request.options.beams:
                        self.scheduler.branch(request.sequences[0], copy=False)
        with self._blaming(chain(turns.takers(), beam_rows)):
            if turns.sequences or turns.drafts:
                chosen.choices = Choices(logits, turns, self._cache.table, self._runner, download)
            download.start()
            # How much of a draft holds decides where the next step starts.
            if self._overlaps and not turns.drafts and (chosen.choices or chosen.beams):
                self._leave_pending(chosen)
                return
        self._record()

    def _note_computed(self, batch: Batch, logits: Tensor) -> tuple[Turns, dict[Sequence, int]]:
        """Notes what the step has computed. Returns who gets a token, and each beam's row of the logits."""
        self._cache.mark_decoded([sequence for sequence in batch.decoding if not sequence.dropped])
        turns = Turns()
        beam_rows = {}
        for row, sequence in enumerate(batch.decoding):
            # A sequence whose pending token was its last keeps its turn, so that no rows are copied.
            if sequence.request.options.beams == 1:
                turns.sequences.append(sequence)
                turns.rows.append(row)
            elif not sequence.dropped:
                beam_rows[sequence] = row

        end = len(batch.decoding)
        for sequence, draft in batch.drafts.items():
            if not sequence.dropped:
                self._cache.mark_computed(sequence, 1)
                turns.drafts.append((sequence, end, draft))
            end += 1 + len(draft)
        for chunk in batch.chunks:
            sequence = chunk.sequence
            request = sequence.request
            row = end
            end += chunk.outputs
            if scored := min(chunk.outputs, request.unscored):
                with self._blaming([sequence]):
                    self._outputs.score(request, self._runner.log_softmax(logits[row : row + scored]))
                row += scored
            if sequence.dropped:
                continue
            self._cache.mark_computed(sequence, len(chunk.tokens))
            if row < end:  # or else its prompt has chunks to go
                self._start(request)
                if request.options.beams > 1:
                    beam_rows[sequence] = row
                else:
                    turns.sequences += request.sequences
                    turns.rows += [row] * len(request.sequences)
        return turns, beam_rows

    def _start(self, request: Request) -> None:
        """The prompt is computed: its one sequence becomes as many as were asked for."""
        assert request.admitted is not None
        options = request.options
        request.first_token = time.monotonic()
        if options.max_time is not None:
            request.deadline = min(request.deadline, request.admitted + options.max_time)
        self.totals["prompt_tokens"] += len(request.prompt)
        first = request.sequences[0]
        first.constraint = options.grammar and options.grammar.fork()
        if options.stops or (request.stream and options.beams == 1):  # any other text is decoded at the end
            first.text = request.text.fork()
        if options.beams == 1:
            for _ in range(1, options.sequences):
                self.scheduler.branch(first)
        for index, sequence in enumerate(request.sequences):
            sequence.index = index
            if options.sampling:
                sequence.random = random.Random(f"{options.sampling.seed} {index}")

    def _leave_pending(self, chosen: _Unrecorded) -> None:
        """Lets the next step read the tokens on the device."""
        tokens = []
        waiting = []
        parents = None
        if chosen.choices:
            tokens.append(chosen.choices.tokens.clamp_min(0))
            waiting += chosen.choices.turns.sequences
        first_beam = len(waiting)
        if chosen.beams:
            beam_tokens, parents = chosen.beams.pending()
            tokens.append(beam_tokens)
            waiting += [beam for request in chosen.beams.requests for beam in request.sequences]
        chosen.pending = Pending(torch.cat(tokens), first_beam, parents)
        chosen.waiting = waiting
        for place, sequence in enumerate(waiting):
            sequence.pending = place

    def _record(self, *, next_is_queued: bool = False) -> None:
        """Waits for the tokens that were chosen last, and acts on them."""
        chosen = self._unrecorded
        self._unrecorded = _Unrecorded()
        for sequence in chosen.waiting:
            sequence.pending = NOT_PENDING
        if choices := chosen.choices:
            with self._blaming(choices.turns.takers()):
                self._record_choices(choices)
        if beams := chosen.beams:
            with self._blaming(beam for request in beams.requests for beam in request.sequences):
                self._record_beams(beams, next_is_queued)

    @contextmanager
    def _blaming(self, sequences: Iterable[Sequence]) -> Iterator[None]:
        """Fails their requests if choosing runs out of memory. That changes the logits, so is not redone."""
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            requests = list(dict.fromkeys(sequence.request for sequence in sequences))
            logger.exception("Choosing the tokens of %d requests failed", len(requests))
            self._blame(requests, f"{type(error).__name__}: {error}")

    def _record_choices(self, choices: Choices) -> None:
        tokens, ranks = choices.results()
        now = time.monotonic()
        generated = 0

        def take(sequence: Sequence, number: int) -> bool:
            """Gives the sequence that result. Returns whether it goes on."""
            nonlocal generated
            if sequence.dropped:
                return False
            if tokens[number] < 0:
                self.fail(sequence.request, choices.error(number, tokens[number]))
                return False
            num_sent = len(sequence.pieces)
            self._outputs.append(sequence, tokens[number], ranks.get(number), now)
            generated += 1
            request = sequence.request
            if sequence.finish_reason:
                self.totals["generated_tokens"] += generated  # before its caller can ask
                generated = 0
                self.scheduler.drop(sequence)
                request.emit(self._outputs.completion(sequence, sequence.index))
                return False
            if request.stream:
                self._outputs.send_pieces(sequence, num_sent)
            return True

        for number, sequence in enumerate(choices.turns.sequences):
            take(sequence, number)
        first = len(choices.turns.sequences)
        for sequence, _, draft in choices.turns.drafts:
            # Each result after the first holds only if the token before it was the one drafted.
            accepted = 0
            while take(sequence, first + accepted):
                if accepted == len(draft) or sequence.tokens[-1] != draft[accepted]:
                    break
                self._cache.mark_computed(sequence, 1)
                accepted += 1
            if not sequence.dropped:
                self.totals.update(drafted_tokens=len(draft), accepted_tokens=accepted)
                speculative.review(sequence, len(draft), accepted)
            first += 1 + len(draft)
        self.totals["generated_tokens"] += generated

    def _record_beams(self, beams: BeamStep, next_is_queued: bool) -> None:
        def fork(parent: Sequence, child: Sequence) -> None:
            if parent.slot != NO_SLOT:  # or else it has just been preempted
                self._cache.fork(parent, child, copy=not next_is_queued)  # a queued step copies by itself

        now = time.monotonic()
        for number, request in enumerate(beams.requests):
            if not request.sequences:
                continue
            try:
                following = beams.advance(number, self._outputs, fork, now)
            except SagegenError as error:
                self.fail(request, error)
                continue
            if len(following) < len(request.sequences):
                for beam in [one for one in request.sequences if one not in following]:
                    self.scheduler.drop(beam)
            request.sequences = following
            if not following:
                # Any beam may be overtaken until the end, so a stream gets its tokens with the completion.
                for index, beam in enumerate(best_beams(request, [])):
                    self.totals["generated_tokens"] += beam.num_generated
                    request.emit(self._outputs.completion(beam, index))
