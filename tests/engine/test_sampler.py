"""The sampler on its torch forms, against transformers' warpers."""

from unittest.mock import Mock

import numpy as np
import pytest
import torch

from sagegen.engine.sampler import NOT_FINITE, kept_probabilities, sample
from sagegen.kernels.torch.sampling import NO_TOKEN
from sagegen.kernels.triton import sampling
from support.rig import Rig
from support.warpers import samplings_of, their_probabilities, their_token

CASES = [
    {}, {"temperature": 0.3}, {"top_k": 1}, {"top_k": 7}, {"top_k": 400}, {"top_k": 10**30}, {"top_p": 0.0},
    {"top_p": 0.45}, {"top_p": 0.999, "temperature": 2.0}, {"min_p": 0.1}, {"typical_p": 0.6},
    {"temperature": 0.7, "top_k": 50, "top_p": 0.45},
    {"temperature": 1.4, "top_k": 30, "top_p": 0.95, "min_p": 0.02, "typical_p": 0.8},
]  # fmt: skip


def scores_of(rows, width, spread):
    return torch.randn(rows, width, generator=torch.Generator().manual_seed(rows)) * spread


def test_every_sampling_filter_keeps_what_transformers_keeps():
    scores = scores_of(len(CASES), 500, 3.0)
    best, tokens = scores.sort(dim=1, descending=True)
    kept = kept_probabilities(best, samplings_of(CASES))
    ours = torch.zeros_like(kept).scatter(1, tokens, kept / kept.sum(1, keepdim=True))
    for row, case in enumerate(CASES):
        torch.testing.assert_close(ours[row], their_probabilities(scores[row], case), msg=str(case))


@pytest.fixture(params=["cpu", "gpu"])
def either_way(request, monkeypatch):
    """Off the CPU nothing may be read back, so `sample` takes no short cut."""
    if request.param == "gpu":
        monkeypatch.setattr(torch.Tensor, "is_cpu", False)


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("spread", [1.0, 5.0])  # a flat distribution overflows the shortlist
def test_a_uniform_number_picks_the_token_at_that_point_of_transformers_distribution(spread):
    cases = [*CASES, None] * 4  # more than are sorted at once
    scores = scores_of(len(cases), 20_011, spread)
    uniforms = np.random.default_rng(0).random(len(cases))
    given = scores.clone()
    ours = sample(given, samplings_of(cases), uniforms)
    assert ours.tolist() == list(map(their_token, scores, cases, uniforms))
    assert torch.equal(given, scores)


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize(
    ("case", "kept"),
    [
        ({"top_k": 2}, 40),
        ({"top_p": 0.26}, 11),
        ({"top_k": 2, "top_p": 0.5}, 20),  # of all 40, though a shortlist holds fewer
        ({"top_k": 50, "top_p": 0.26}, 11),
    ],
    ids=str,
)
def test_top_k_keeps_every_tie_with_its_last_and_top_p_the_first_that_it_needs(case, kept):
    tied = list(range(5, 2000, 50))
    scores = scores_of(1, 2000, 1.0).repeat(80, 1)
    scores[:, tied] = 30
    chosen = sample(scores, samplings_of([case] * 80), (np.arange(80) + 0.5) / 80)
    assert sorted(set(chosen.tolist())) == tied[:kept]


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("case", [None, {}, {"top_k": 5}, {"typical_p": 0.5}], ids=str)
def test_a_row_without_a_usable_score_is_marked_and_spoils_no_other(case):
    scores = torch.zeros(4, 50)
    scores[0, 3] = torch.nan
    scores[1, 4] = torch.inf
    scores[2] = -torch.inf
    scores[3, 7] = 99
    tokens = sample(scores, samplings_of([case] * 4), np.full(4, 0.5))
    assert tokens.tolist() == [NOT_FINITE, NOT_FINITE, NO_TOKEN, 7]


def test_a_seed_gives_the_same_tokens_on_triton_s_sampler(tiny_llama, monkeypatch):
    case = {"max_new_tokens": 2, "do_sample": True, "top_k": 0, "top_p": 0.1, "temperature": 0.1, "seed": 3}
    with Rig(tiny_llama, kernels="torch") as rig:
        assert rig.runner.draw is None
        expected = rig.run("Why?", **case).tokens
    draw = Mock(wraps=sampling.draw)
    monkeypatch.setattr(sampling, "draw", draw)
    with Rig(tiny_llama, kernels="triton") as rig:
        draw.reset_mock()  # forgets the check at start
        assert rig.run("Why?", **case).tokens == expected
    assert draw.call_count >= 2
