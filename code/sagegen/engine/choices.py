"""Chooses all of a step's tokens on the device, and brings them to the host in one copy."""

from dataclasses import dataclass
from itertools import accumulate, islice

from torch import Tensor

from sagegen.engine.beam_search import BeamStep
from sagegen.engine.logits_processors import process_logits
from sagegen.engine.outputs import Ranked, download_logprobs, no_token_left, not_finite
from sagegen.engine.sampler import NOT_FINITE, TopScores, sample
from sagegen.engine.sequence import Request, Sequence
from sagegen.errors import SagegenError
from sagegen.kernels.transfer import Download, upload


@dataclass(frozen=True)
class Turn:
    """A sequence whose next token comes from a row of the logits. A row for each drafted token follows."""

    request: Request
    sequence: Sequence
    row: int
    draft: list[int]


@dataclass(frozen=True)
class Choice:
    token: int
    ranked: Ranked | None
    error: SagegenError | None


def rows_of(logits: Tensor, places: list[int]) -> Tensor:
    """With no copy where they lie in order."""
    in_order = places == list(range(places[0], places[0] + len(places)))
    return logits[places[0] : places[-1] + 1] if in_order else logits[upload(places, logits.device)]


class Choices:
    """Making this only queues work on a GPU. `results` waits for it."""

    def __init__(
        self, logits: Tensor, turns: list[Turn], beams: BeamStep | None, download: Download, top: TopScores
    ) -> None:
        """`download` already holds what `beams` found."""
        self.turns, self.beams = turns, beams
        if turns:
            self._choose(logits, download, top)
        download.start()

    @property
    def requests(self) -> list[Request]:
        return [turn.request for turn in self.turns] + (self.beams.requests if self.beams else [])

    def leave_pending(self) -> None:
        """Hands each sequence its token where it is. There are no drafts."""
        for turn, token in zip(self.turns, self._on_device.clamp_min(0).split(1), strict=True):
            turn.sequence.pending = token

    def results(self) -> list[list[Choice]]:
        """For each turn, its next token and the one after each drafted token."""
        if not self.turns:
            return []
        ranked = dict(zip(self._shown, self._ranked(), strict=True)) if self._shown else {}
        choices = (
            Choice(token, ranked.get(row), self._error(row, token))
            for row, token in enumerate(self._tokens())
        )
        return [list(islice(choices, 1 + len(turn.draft))) for turn in self.turns]

    def _choose(self, logits: Tensor, download: Download, top: TopScores) -> None:
        device = logits.device
        places = [turn.row + ahead for turn in self.turns for ahead in range(1 + len(turn.draft))]
        scores = rows_of(logits, places)
        rows = [
            (turn.request.options, sequence)
            for turn in self.turns
            for sequence in accumulate(turn.draft, Sequence.supposing, initial=turn.sequence)
        ]
        self._shown = [row for row, (options, _) in enumerate(rows) if options.logprobs]
        if self._shown:
            shown, own = upload([self._shown, range(len(self._shown))], device)
            logprobs = scores[shown].log_softmax(1)

        self._dead_ends = process_logits(scores, rows)
        samplings, uniforms = [options.sampling for options, _ in rows], [one.uniform() for _, one in rows]
        self._on_device = tokens = sample(scores, samplings, uniforms, top)
        self._tokens = download.add(tokens)
        if self._shown:
            count = max(options.top_tokens for options, _ in rows)
            self._ranked = download_logprobs(download, logprobs, own, tokens[shown].clamp_min(0), count)

    def _error(self, row: int, token: int) -> SagegenError | None:
        if token >= 0:
            return None
        return not_finite() if token == NOT_FINITE else self._dead_ends.get(row) or no_token_left()
