"""Choosing tokens off the CPU. On the meta device any value that is read back is an error."""

import random
from array import array

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves

from benchmarks.trace import Trace
from sagegen.engine.beam_search import BeamStep
from sagegen.engine.choices import Choices, Turn
from sagegen.engine.sequence import GenerationOptions, Request, Sampling, Sequence
from sagegen.kernels.transfer import Download
from sagegen.models.plan import sampler_bytes
from sagegen.models.runner import Capacity
from sagegen.types import Token
from support.oracle import PROMPTS
from support.rig import Rig

VOCABULARY = 32_000
PENALTIES = {"repetition_penalty": 1.2, "frequency_penalty": 0.5, "no_repeat_ngram_size": 2}
KINDS = [
    {},
    {"logprobs": True, "top_tokens": 3, **PENALTIES},
    {"sampling": Sampling(0)},
    {"sampling": Sampling(0, 0.7, 50, 0.9), "logprobs": True},
    {"sampling": Sampling(0, typical_p=0.5), "forced_last_tokens": (2,), "max_new_tokens": 2},
]


class Transfers(Trace):
    def __init__(self):
        super().__init__()
        self.downloads = 0

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        devices = {one.device.type for one in tree_leaves(arguments) if torch.is_tensor(one) and one.ndim}
        assert len(devices) < 2, f"{operation} would copy a host tensor, and wait"
        target = (keywords or {}).get("device")
        if operation is torch.ops.aten._to_copy.default and target and target != arguments[0].device:
            assert keywords["non_blocking"]
            if target.type == "cpu":
                self.downloads += 1
                return torch.zeros(arguments[0].shape, dtype=arguments[0].dtype)
        return super().__torch_dispatch__(operation, types, arguments, keywords)


class AnyToken:
    def allowed(self):
        return np.ones(VOCABULARY, bool)


def request_of(count=1, **options):
    sequences = [Sequence(array("q", [5, 6, 5]), None, generated=[Token(5, "")]) for _ in range(count)]
    return Request(0, [5, 6], GenerationOptions(**{"max_new_tokens": 9, **options}), sequences, None)


def test_a_mixed_step_s_tokens_come_to_the_host_in_one_copy_that_nothing_waits_for():
    requests = [request_of(**kind) for kind in KINDS]
    requests[0].sequences[0].constraint = AnyToken()
    turns = [Turn(one, one.sequences[0], 3 * n, [6, 5] * (n % 2)) for n, one in enumerate(requests)]
    logits = torch.empty(20, VOCABULARY, device="meta")
    searches = [request_of(2, beams=2, **kind) for kind in KINDS[1:4]]
    for search in searches[1:]:
        search.sequences[0].random = random.Random(0)
    with Transfers() as seen:
        download = Download()
        results = Choices(
            logits, turns, BeamStep(searches, logits[14:], download, torch.topk), download, torch.topk
        ).results()
    assert seen.downloads == 1
    assert [len(choices) for choices in results] == [1, 3, 1, 3, 1]
    assert [len(choice.ranked[1]) for choice in results[1]] == [3] * 3 and results[0][0].ranked is None


@pytest.mark.parametrize("rows", [1, 32, 128])
def test_the_sampler_stays_within_the_memory_that_is_kept_for_it(rows):
    request = request_of(rows, sampling=Sampling(0, typical_p=0.5), logprobs=True, **PENALTIES)
    turns = [Turn(request, sequence, 0, []) for sequence in request.sequences]
    logits = torch.empty(1, VOCABULARY, device="meta")
    with Transfers() as seen:
        Choices(logits, turns, None, Download(), torch.topk)
    assert 0.7 < seen.peak / sampler_bytes(rows, VOCABULARY) <= 1


def test_overlapping_steps_change_no_answer(tiny_llama, monkeypatch):
    cases = [
        {"max_new_tokens": 20, "repetition_penalty": 0.05, "top_n_tokens": 2},
        {
            "max_new_tokens": 9,
            "temperature": 2.0,
            "seed": 1,
            "num_return_sequences": 3,
            "presence_penalty": 1.0,
        },
        {"max_new_tokens": 30, "grammar": {"type": "regex", "value": "(yes|no), (yes|no)"}},
        {"max_new_tokens": 5, "num_beams": 2},
        {"max_new_tokens": 30, "stop": "e"},
    ]
    monkeypatch.setattr(
        "sagegen.models.tuned_runner.Capacity",
        lambda *sizes, asynchronous: Capacity(*sizes, asynchronous=True),
    )
    answers = []
    for overlap in (True, False):
        with Rig(tiny_llama, kernels="torch", overlap=overlap) as rig:
            handles = [
                (rig.add(prompt, **case), rig.step(2))[0] for prompt, case in zip(PROMPTS, cases, strict=True)
            ]
            rig.finish()
            assert any(span.pending >= 0 for spans in rig.steps for span in spans) == overlap
        answers.append([(handle.all_tokens, handle.completions[0].finish_reason) for handle in handles])
    assert answers[0] == answers[1]
    assert {reason for _, reason in answers[0]} == {"length", "eos_token", "stop_sequence"}
