"""Makes the model fail, in any process that imports this before it loads. The soak ships it with --code.

A prompt that starts with "fire" runs out of memory in every step, and one that starts with "fog" gets logits
that are not finite. Now and then a crowded step runs out of memory too, which no request may notice.
"""

import dataclasses
import itertools
import sys

import torch
from transformers import AutoTokenizer

from sagegen.service import local

CROWD = 3  # more sequences than any one request of the soak has


class FaultyRunner:
    def __init__(self, runner, tokenizer):
        self._runner, self._steps = runner, itertools.count(1)
        self._words = {tokenizer(word).input_ids[0]: word for word in ("fire", "fog")}
        self._doomed = {}  # sequence -> word

    def __getattr__(self, name):
        return getattr(self._runner, name)

    def encode(self, spans):
        self._read_prompts(spans)
        self._runner.encode(spans)

    def forward(self, spans):
        self._read_prompts(spans)
        fates = [self._doomed.get(span.sequence) for span in spans]
        if next(self._steps) % 50 == 0 and len(spans) >= CROWD:
            print("A crowded step was failed.", file=sys.stderr, flush=True)
            raise torch.OutOfMemoryError("injected into a crowded step")
        if "fire" in fates:
            raise torch.OutOfMemoryError("injected for one request")
        logits = self._runner.forward(spans)
        for fate, rows in zip(fates, logits.split([span.outputs for span in spans]), strict=True):
            if fate == "fog":
                rows.fill_(torch.nan)
        return logits

    def release(self, sequence):
        self._doomed.pop(sequence, None)
        self._runner.release(sequence)

    def _read_prompts(self, spans):
        for span in spans:
            if span.start == 0 and span.tokens[0] in self._words:
                self._doomed[span.sequence] = self._words[span.tokens[0]]


def _load_faulty(source, *arguments, load=local.load_model):
    model = load(source, *arguments)
    return dataclasses.replace(
        model, runner=FaultyRunner(model.runner, AutoTokenizer.from_pretrained(source.tokenizer))
    )


local.load_model = _load_faulty
