"""What the scheduler has picked for one step."""

from collections.abc import Collection
from dataclasses import dataclass, field

from sagegen.engine.sequence import Request, Sequence
from sagegen.engine.sequence_table import SequenceTable, slots_of
from sagegen.kernels.step import Pending, Step


@dataclass(slots=True)
class Chunk:
    """The part of a prompt that a step computes."""

    sequence: Sequence
    tokens: list[int]
    outputs: int  # how many of the last tokens need logits


@dataclass(slots=True)
class Batch:
    """The work that the scheduler picked for one step.

    The step's spans and its logits are in the order of these fields.
    """

    decoding: list[Sequence] = field(default_factory=list)  # each computes its last token
    drafts: dict[Sequence, list[int]] = field(default_factory=dict)  # these also compute guesses of the next
    chunks: list[Chunk] = field(default_factory=list)
    encoding: list[Request] = field(default_factory=list)  # the encoder reads their prompts first

    def __bool__(self) -> bool:
        return bool(self.decoding or self.drafts or self.chunks)

    def sequences(self) -> list[Sequence]:
        """Returns every sequence of the batch, in the order of the step's spans."""
        return [*self.decoding, *self.drafts, *(chunk.sequence for chunk in self.chunks)]

    def requests(self) -> list[Request]:
        """Returns the requests that the batch's sequences belong to, each once."""
        return list(dict.fromkeys(sequence.request for sequence in self.sequences()))

    def part(self, requests: Collection[Request]) -> "Batch":
        """Returns the batch of what these requests still need, to try again after a step has failed."""
        wanted = {sequence for request in requests for sequence in request.sequences}
        return Batch(
            decoding=[sequence for sequence in self.decoding if sequence in wanted],
            drafts={sequence: draft for sequence, draft in self.drafts.items() if sequence in wanted},
            chunks=[chunk for chunk in self.chunks if chunk.sequence in wanted],
            encoding=[request for request in self.encoding if request in requests and not request.encoded],
        )

    def step(self, table: SequenceTable, pending: Pending | None) -> Step:
        """Returns the Step that the decoder runs for this batch.

        Where a token is still pending on the device, the token before it stands in as a placeholder.
        """
        tokens = [sequence.tokens[-1] for sequence in self.decoding]
        counts = [1] * len(tokens)
        for sequence, draft in self.drafts.items():
            tokens += [sequence.tokens[-1], *draft]
            counts.append(1 + len(draft))
        outputs = counts[:]
        for chunk in self.chunks:
            tokens += chunk.tokens
            counts.append(len(chunk.tokens))
            outputs.append(chunk.outputs)
        sequences = self.sequences()
        pending_places = [sequence.pending for sequence in sequences]
        return table.step(slots_of(sequences), tokens, counts, outputs, pending_places, pending)
