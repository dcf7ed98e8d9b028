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


def propose_draft(sequence: Sequence, spare_rows: int) -> list[int]:
    """Returns up to `spare_rows` guesses at the sequence's coming tokens, or [] if it has none."""
    request = sequence.request
    num_pending = 0 if sequence.pending == NOT_PENDING else 1  # the guess for a pending token is skipped
    room = request.options.max_new_tokens - sequence.num_generated - num_pending - 1
    length = min(spare_rows, room, _FIRST_DRAFT + max(sequence.draft_credit, 0))
    num_to_match = _MATCHED_TOKENS - min(sequence.draft_credit, 0)  # after misses, ask for more evidence
    if length <= 0 or request.options.beams > 1 or len(sequence.tokens) <= num_to_match:
        return []
    source = sequence.tokens
    if request.seq2seq:
        source = array("q", request.prompt) + source
    match_end = next(positions_after(source, source[-num_to_match:]), len(source))
    start = match_end + num_pending
    return source[start : start + length].tolist()


def update_draft_credit(sequence: Sequence, num_drafted: int, num_accepted: int) -> None:
    """Records how a draft fared. Drafts grow while they hold, and get shorter and rarer when they miss."""
    if num_accepted == num_drafted:
        sequence.draft_credit = min(max(sequence.draft_credit, 0) + num_accepted, SPARE_ROWS)
    elif num_accepted:
        sequence.draft_credit = 0
    else:
        sequence.draft_credit = max(min(sequence.draft_credit, 0) - 1, _MIN_CREDIT)
