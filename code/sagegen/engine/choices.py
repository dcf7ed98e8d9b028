"""Chooses a token for each greedy or sampled sequence of a step, on the device."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np
from torch import Tensor

from sagegen.engine.logits_processors import process_logits
from sagegen.engine.outputs import download_logprobs, no_token_left, not_finite
from sagegen.engine.sampler import NOT_FINITE, sample
from sagegen.engine.sequence import Ranked, Sequence
from sagegen.engine.sequence_table import SequenceTable, slots_of
from sagegen.errors import SagegenError
from sagegen.kernels.transfer import Download, upload
from sagegen.models.runner import Runner


@dataclass
class Turns:
    """The sequences that get a token, and the row of the logits that each takes it from."""

    sequences: list[Sequence] = field(default_factory=list)
    rows: list[int] = field(default_factory=list)
    # Each of these has a row for its next token, and then one for each drafted token.
    drafts: list[tuple[Sequence, int, list[int]]] = field(default_factory=list)

    def takers(self) -> Iterator[Sequence]:
        """All the sequences, with a draft or without."""
        yield from self.sequences
        yield from (sequence for sequence, _, _ in self.drafts)


def rows_of(logits: Tensor, rows: list[int]) -> Tensor:
    """Those rows of the logits, with no copy where they lie in order."""
    first = rows[0]
    if rows == list(range(first, first + len(rows))):
        return logits[first : first + len(rows)]
    return logits[upload(np.array(rows), logits.device)]


class Choices:
    """A token for each of the turns' sequences, and then those of each draft.

    Making this only queues work on a GPU. `results` waits for the download.
    """

    def __init__(
        self, logits: Tensor, turns: Turns, table: SequenceTable, runner: Runner, download: Download
    ) -> None:
        self.turns = turns
        sequences = turns.sequences[:]
        rows = turns.rows[:]
        for sequence, row, draft in turns.drafts:
            sequences += accumulate(draft, Sequence.supposing, initial=sequence)
            rows += range(row, row + 1 + len(draft))
        scores = rows_of(logits, rows)

        self._shown = [row for row, sequence in enumerate(sequences) if sequence.request.options.logprobs]
        if self._shown:
            shown, numbers = upload([self._shown, range(len(self._shown))], logits.device)
            logprobs = scores[shown].log_softmax(1)

        self._dead_ends = process_logits(scores, sequences)
        # A sequence that has ended has no slot, and so reads the table's last. Its token is never used.
        samplings = table.sampling[slots_of(sequences)]
        uniforms = np.zeros(len(sequences))
        for row in samplings["temperature"].nonzero()[0].tolist():
            uniforms[row] = sequences[row].uniform()
        self.tokens = sample(scores, samplings, uniforms, runner.top_scores, runner.draw)  # on the device
        self._read_tokens = download.add(self.tokens)
        if self._shown:
            top = max(sequences[row].request.options.top_tokens for row in self._shown)
            chosen = self.tokens[shown].clamp_min(0)
            self._read_ranks = download_logprobs(download, logprobs, numbers, chosen, top)

    def results(self) -> tuple[list[int], dict[int, Ranked]]:
        """Each token, or a negative number for an `error`; and the log-probabilities that were asked for."""
        ranks = dict(zip(self._shown, self._read_ranks(), strict=True)) if self._shown else {}
        return self._read_tokens(), ranks

    def error(self, number: int, token: int) -> SagegenError:
        """Why that result is no token."""
        if token == NOT_FINITE:
            return not_finite()
        return self._dead_ends.get(number) or no_token_left()
