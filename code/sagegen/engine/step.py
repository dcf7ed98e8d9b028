"""One step of the continuous batch: schedule, run, choose, record.

On a GPU a step is only queued, so steps overlap. The next is scheduled and queued before this one's tokens
are recorded, and reads them on the device. Its own are chosen after that, when all before them are known.
"""

import logging
import random
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sagegen.engine import speculative
from sagegen.engine.beam_search import BeamStep, best_beams
from sagegen.engine.choices import Choice, Choices, Turn, rows_of
from sagegen.engine.outputs import OutputProcessor, completion
from sagegen.engine.scheduler import Scheduler, Work
from sagegen.engine.sequence import Request, Sequence
from sagegen.errors import GenerationError, OverloadedError, SagegenError
from sagegen.kernels.step import Pending, Step
from sagegen.kernels.transfer import Download
from sagegen.models.runner import Runner
from sagegen.settings import Settings
from sagegen.text.vocabulary import Vocabulary
from sagegen.types import Failure, Piece

logger = logging.getLogger(__name__)


class EngineCore:
    """Not thread-safe. Every request that is not cancelled ends exactly once: in completions or a failure."""

    def __init__(self, runner: Runner, vocabulary: Vocabulary, settings: Settings) -> None:
        self.scheduler = Scheduler(runner, settings)
        self.totals: Counter[str] = Counter()  # under EngineStats' names
        self._runner, self._outputs = runner, OutputProcessor(vocabulary)
        self._overlaps = settings.overlap and runner.capacity.asynchronous
        self._choices: Choices | None = None  # the last step's, until they are recorded

    def step(self) -> None:
        now = time.monotonic()
        for request in self.scheduler.requests():
            if request.cancelled:
                self.scheduler.remove(request)
            elif (request.is_late(now) if request.started else now >= request.deadline) and (
                request not in self.scheduler.running or request.prefill_left()
            ):
                self._time_out(request, now)
        if works := self.scheduler.schedule(now):
            self.totals["steps"] += 1
            self._run(works)
        else:
            self._record()

    def between_steps(self, change: Callable[[], Any]) -> Any:
        """Changes the runner, with no step under way on the device and in the mode that it was loaded in."""
        self._record()
        with torch.inference_mode(False), torch.no_grad():
            return change()

    def fail(self, request: Request, error: SagegenError) -> None:
        if request.sequences:
            self.scheduler.remove(request)
            request.emit(Failure(request.task, error))

    def _time_out(self, request: Request, now: float) -> None:
        """While it is not decoding. Trying again helps a request that only waited, but no slow prompt."""
        if not request.started and request not in self.scheduler.running:
            waited = now - request.submitted
            self.fail(
                request,
                OverloadedError(f"The request timed out after {waited:.1f} s with no token; retry later."),
            )
            return
        cut = [replace(sequence, finish_reason="timeout") for sequence in request.sequences]
        self.scheduler.remove(request)
        if not request.started:
            request.first_token = now
            cut = [replace(cut[0], index=index) for index in range(request.options.sequences)]
        elif request.options.beams > 1:
            cut = best_beams(request, cut, self._outputs)
        for sequence in cut:
            request.emit(completion(request, sequence))

    def _blame(self, requests: list[Request], problem: str) -> None:
        # Some CUDA errors break the device for good. Those are raised again here, and stop the engine.
        for gpu in range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0):
            if torch.cuda.memory_allocated(gpu):
                torch.cuda.synchronize(gpu)
        for request in requests:
            self.fail(request, GenerationError(f"The model failed: {problem[:300]}"))

    def _run(self, works: list[Work]) -> None:
        """A step that fails, say out of memory, is halved until it passes or one request is to blame."""
        problem = None
        try:
            logits = self._forward(works)
        except Exception as error:
            logger.warning("A step of %d requests failed", len(works), exc_info=len(works) == 1)
            problem = (
                f"{type(error).__name__}: {error}"  # not the error, whose frames hold the step's tensors
            )
        self._record()
        if problem is None:
            self._choose(works, logits)
        elif len(works) == 1:
            self._blame([works[0].request], problem)
        else:
            for half in (works[: len(works) // 2], works[len(works) // 2 :]):
                for work in half:
                    work.spans = {
                        one: span for one, span in work.spans.items() if one in work.request.sequences
                    }
                if left := [work for work in half if work.spans]:
                    self._run(left)

    def _forward(self, works: list[Work]) -> Tensor:
        if encoding := [
            (work.request, work.encoder) for work in works if work.encoder and not work.request.encoded
        ]:
            self._runner.encode(Step.of([span for _, span in encoding], self._runner.capacity.block_size))
            for request, _ in encoding:
                self.scheduler.cache.mark_encoded(request)
        spans, waiting = [], []
        for span in (span for work in works for span in work.spans.values()):
            spans.append(replace(span, pending=-1 if span.pending is None else len(waiting)))
            waiting += [] if span.pending is None else [span.pending]
        pending = Pending(torch.cat(waiting)) if waiting else None
        copies = np.array(self.scheduler.cache.copies, np.int64).reshape(-1, 2)
        self.scheduler.cache.copies.clear()
        return self._runner.forward(Step.of(spans, self._runner.capacity.block_size, pending, copies))

    def _choose(self, works: list[Work], logits: Tensor) -> None:
        now, row, download = time.monotonic(), 0, Download()
        turns: list[Turn] = []
        searches: dict[Request, range] = {}  # and their rows
        for work in works:
            request, first = work.request, row
            own = []
            for sequence, span in work.spans.items():
                if scored := min(span.outputs, request.unscored):
                    with self._blaming([request]):
                        self._outputs.score(request, self._runner.log_softmax(logits[row : row + scored]))
                    span, first = replace(span, outputs=span.outputs - scored), row + scored
                    row = first
                draft = span.tokens[len(span.tokens) - span.outputs + 1 :]
                if sequence in request.sequences:  # or its pending token was its last, and this row is spare
                    self.scheduler.cache.mark_computed(
                        request, sequence, span.start + len(span.tokens) - len(draft)
                    )
                    own.append(Turn(request, sequence, row, draft))
                row += span.outputs
            if row == first or not request.sequences:
                continue  # its prompt has chunks to go
            if not request.started:
                own = [Turn(request, sequence, first, []) for sequence in self._start(request, now)]
            if request.options.beams > 1:
                searches[request] = range(first, row)
            else:
                turns += own

        beams = None
        if searches:
            with self._blaming([*searches]):
                scores = self._runner.log_softmax(rows_of(logits, [*chain(*searches.values())]))
                beams = BeamStep([*searches], scores, download, self._runner.top_scores)
        with self._blaming([*(turn.request for turn in turns), *searches]):
            self._choices = Choices(logits, turns, beams, download, self._runner.top_scores)
            # What a beam search or a draft computes next depends on what this step finds.
            if self._overlaps and turns and not searches and not any(turn.draft for turn in turns):
                self._choices.leave_pending()
                return
        self._record()

    def _record(self) -> None:
        """Waits for the tokens that were chosen last, and acts on them."""
        choices, self._choices = self._choices, None
        if choices is None:
            return
        with self._blaming(choices.requests):
            results, now = choices.results(), time.monotonic()
            for turn, chosen in zip(choices.turns, results, strict=True):
                turn.sequence.pending = None
                if turn.sequence in turn.request.sequences:
                    self._take(turn, chosen, now)
            if beams := choices.beams:
                for request in beams.requests:
                    self._advance_beams(request, beams, now)

    @contextmanager
    def _blaming(self, requests: list[Request]) -> Iterator[None]:
        """Choosing tokens can run out of memory too. It changes the logits, so it cannot be tried again."""
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            logger.exception("Choosing the tokens of %d sequences failed", len(requests))
            self._blame(requests, f"{type(error).__name__}: {error}")

    def _start(self, request: Request, now: float) -> list[Sequence]:
        """The prompt is computed: its one sequence becomes as many as were asked for."""
        request.first_token = now
        self.totals["prompt_tokens"] += len(request.prompt)
        options, first = request.options, request.sequences[0]
        first.constraint = options.grammar and options.grammar.fork()
        for _ in range(1, options.sequences if options.beams == 1 else 1):
            self.scheduler.fork(request, first, first.branch())
        for index, sequence in enumerate(request.sequences):
            sequence.index = index
            if options.sampling:
                sequence.random = random.Random(f"{options.sampling.seed} {index}")
        return request.sequences

    def _take(self, turn: Turn, chosen: list[Choice], now: float) -> None:
        """Each choice after the first holds only if the token before it was the one drafted."""
        request, sequence, accepted = turn.request, turn.sequence, 0
        for choice in chosen:
            if choice.error:
                self.fail(request, choice.error)
                return
            self._outputs.append(request, sequence, choice.token, choice.ranked, now)
            self.totals["generated_tokens"] += 1
            if sequence.finish_reason:
                self.scheduler.drop(request, sequence)
                request.emit(completion(request, sequence))
                return
            if request.stream:
                request.emit(Piece(request.task, sequence.index, sequence.generated[-1], request.format))
            if turn.draft[accepted : accepted + 1] != [choice.token]:
                break
            self.scheduler.cache.mark_computed(request, sequence, len(sequence.tokens))
            accepted += 1
        if turn.draft:
            self.totals.update(drafted_tokens=len(turn.draft), accepted_tokens=accepted)
            speculative.review(sequence, len(turn.draft), accepted)

    def _advance_beams(self, request: Request, beams: BeamStep, now: float) -> None:
        try:
            following = beams.advance(request, self._outputs, now)
        except SagegenError as error:
            self.fail(request, error)
            return
        kept = [beam for _, beam in following]
        for parent, beam in following:
            if beam is not parent:
                self.scheduler.fork(request, parent, beam)
        for beam in [one for one in request.sequences if one not in kept]:
            self.scheduler.drop(request, beam)
        if kept:
            request.sequences = kept  # the best first
            return
        # Any beam may still be overtaken until the end, so a stream gets its tokens with the completion.
        for beam in best_beams(request, [], self._outputs):
            self.totals["generated_tokens"] += len(beam.generated)
            request.emit(completion(request, beam))
