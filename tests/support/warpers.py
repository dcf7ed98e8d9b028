"""transformers' logits warpers, as the oracle of every form of sampling."""

import numpy as np
import torch
import transformers as hf

from sagegen.engine.sampler import SAMPLING, sampling_record
from sagegen.engine.sequence import Sampling

WARPERS = {  # in the order in which `generate` applies them
    "temperature": hf.TemperatureLogitsWarper,
    "top_k": hf.TopKLogitsWarper,
    "top_p": hf.TopPLogitsWarper,
    "min_p": hf.MinPLogitsWarper,
    "typical_p": hf.TypicalLogitsWarper,
}


def samplings_of(cases):
    """A case is a dictionary of parameters, or None for a greedy row."""
    samplings = [None if case is None else Sampling(0, **case) for case in cases]
    return np.array([sampling_record(sampling) for sampling in samplings], SAMPLING)


def their_probabilities(scores, case):
    scores = scores[None].double().cpu()
    for name, warper in WARPERS.items():
        if name in case:
            scores = warper(case[name])(None, scores)
    return scores.softmax(1)[0]


def their_token(scores, case, uniform):
    if case is None:
        return int(scores.argmax())
    return int(torch.searchsorted(their_probabilities(scores, case).cumsum(0), 1 - uniform))
