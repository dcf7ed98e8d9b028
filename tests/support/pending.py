"""A step with pending tokens and beams, against the same step with all of that resolved on the host."""

from dataclasses import replace

import numpy as np
import torch

from sagegen.kernels.step import Pending, Span, Step

SIZE = 16
ENCODER = {"encoder_table": [0], "encoder_length": 5}
# Each search's position, and how far on each beam's parent is. The second is at the start of a block.
SEARCHES = [(19, [1, 0, -1]), (16, [0, -1]), (3, [1, 0])]
TOKENS = [11, 12, 13, 14, 15, 16, 17, 18, 19, 20]  # the first two places are no beams, and one beam has left


def check_pending_beams(runner, seq2seq, with_prompt, tolerance=1e-5):
    """The beams' blocks are 1 to 14. Those from 15 on belong to a sampled sequence and a new prompt."""
    encoder = ENCODER if seq2seq else {}
    if seq2seq:
        runner.encode(Step.of([Span(0, [4, 5, 6, 7, 8], 0, [0], 0)], SIZE))
    beams = []
    for position, parents in SEARCHES:
        for _ in parents:
            table = [1 + 2 * len(beams), 2 + 2 * len(beams)][: position // SIZE + 1]
            beams.append(Span(len(beams), [0], position, table, pending=3 + len(beams), **encoder))
    parents = [parent for _, own in SEARCHES for parent in own]
    sampled = Span(8, [0], 4, [16], pending=1, **encoder)  # its block starts as a copy of block 15
    prompts = [Span(9, list(range(30, 40)), 0, [17], **encoder)] if with_prompt else []

    def write_histories():
        histories = []
        for span in [*beams, replace(sampled, block_table=[15])]:
            tokens = [3 + (7 * span.sequence + at) % 90 for at in range(span.start)]
            histories.append(replace(span, tokens=tokens, start=0, pending=-1))
        runner.forward(Step.of(histories, SIZE))

    write_histories()
    on_device = (
        torch.tensor(TOKENS, device=runner.device),
        2,
        torch.tensor([0, *parents], device=runner.device),
    )
    step = Step.of([sampled, *beams, *prompts], SIZE, Pending(*on_device), np.array([(15, 16)]))
    before = list(step)
    found = runner.forward(step).clone()
    assert list(step) == before and step.copies.tolist() == [[15, 16]]

    resolved = [replace(sampled, tokens=[TOKENS[1]], pending=-1)]
    copies = [(15, 16)]
    for number, beam in enumerate(beams):
        parent = beams[number + parents[number]]
        table = [*parent.block_table[:-1], beam.block_table[-1]]
        resolved.append(replace(beam, tokens=[TOKENS[beam.pending]], block_table=table, pending=-1))
        if parent is not beam and beam.start % SIZE:
            copies.append((parent.block_table[-1], beam.block_table[-1]))
    following = Step.of([replace(span, start=span.start + 1) for span in resolved], SIZE)
    found_next = runner.forward(following).clone()  # it reads what the pending step left in the cache

    write_histories()
    expected = runner.forward(Step.of(resolved + prompts, SIZE, copies=np.array(copies)))
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=0)
    torch.testing.assert_close(found_next, runner.forward(following), atol=tolerance, rtol=0)
