"""Speculative decoding by prompt lookup: where the last tokens occurred before, draft what followed them.

The step that computes a sequence's next token checks its guesses too. A guess is kept only when it is the
very token that would have been chosen, so answers are the same with and without.
"""

from array import array

from sagegen.engine.ngrams import positions_after
from sagegen.engine.sequence import Sequence
from sagegen.kernels.step import NOT_PENDING

# Up to this many rows, a step waits for the weights to be read and more rows cost little.
SPARE_ROWS = 8
_MATCHED_TOKENS = 2
_FIRST_DRAFT = 2
_MIN_CREDIT = -2


def propose(sequence: Sequence, spare_rows: int) -> list[int]:
    """The tokens that may follow the sequence's next one, if it has a guess."""
    request = sequence.request
    unseen = int(sequence.pending != NOT_PENDING)  # the guess for a pending token is passed over
    room = request.options.max_new_tokens - sequence.num_generated - unseen - 1
    length = min(spare_rows, room, _FIRST_DRAFT + max(sequence.draft_credit, 0))
    matched = _MATCHED_TOKENS - min(sequence.draft_credit, 0)  # after misses, ask for more evidence
    if length <= 0 or request.options.beams > 1 or len(sequence.tokens) <= matched:
        return []
    source = sequence.tokens
    if request.seq2seq:
        source = array("q", request.prompt) + source
    latest = next(positions_after(source, source[-matched:]), len(source))
    return source[latest + unseen : latest + unseen + length].tolist()


def review(sequence: Sequence, drafted: int, accepted: int) -> None:
    """Drafts grow while they hold, and get shorter and rarer when they miss."""
    if accepted == drafted:
        sequence.draft_credit = min(max(sequence.draft_credit, 0) + accepted, SPARE_ROWS)
    elif accepted:
        sequence.draft_credit = 0
    else:
        sequence.draft_credit = max(min(sequence.draft_credit, 0) - 1, _MIN_CREDIT)
