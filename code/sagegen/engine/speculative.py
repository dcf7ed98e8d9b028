"""Speculative decoding by prompt lookup: where the last tokens occurred before, draft what followed them.

The step that computes a sequence's next token checks its guesses too. A guess is kept only when it is the
very token that would have been chosen, so answers are the same with and without.
"""

import numpy as np

from sagegen.engine.ngrams import positions_after
from sagegen.engine.sequence import Request, Sequence

# Up to this many rows, a step waits for the weights to be read and more rows cost little.
SPARE_ROWS = 8
_MATCHED_TOKENS = 2
_FIRST_DRAFT = 2
_MIN_CREDIT = -2


def propose(request: Request, sequence: Sequence, spare_rows: int) -> list[int]:
    options = request.options
    unseen = int(sequence.pending is not None)  # the guess for a pending token is passed over
    room = options.max_new_tokens - len(sequence.generated) - unseen - 1
    length = min(spare_rows, room, _FIRST_DRAFT + max(sequence.draft_credit, 0))
    if length <= 0 or options.beams > 1:
        return []
    tokens = np.array(sequence.tokens)
    source = np.concatenate([request.prompt, tokens]) if request.seq2seq else tokens
    matched = _MATCHED_TOKENS - min(sequence.draft_credit, 0)  # after misses, ask for more evidence
    if len(tokens) <= matched or not len(found := positions_after(source, tokens[-matched:])):
        return []
    guess: list[int] = source[found[-1] + unseen :][:length].tolist()
    return guess


def review(sequence: Sequence, drafted: int, accepted: int) -> None:
    """Drafts grow while they hold, and get shorter and rarer when they miss."""
    if accepted == drafted:
        sequence.draft_credit = min(max(sequence.draft_credit, 0) + accepted, SPARE_ROWS)
    elif accepted:
        sequence.draft_credit = 0
    else:
        sequence.draft_credit = max(min(sequence.draft_credit, 0) - 1, _MIN_CREDIT)
