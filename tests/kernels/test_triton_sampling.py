"""Triton's sampler against transformers' warpers and the torch forms, its traffic, and its check at start."""

import sys
from functools import partial

import numpy as np
import pytest
import torch

from benchmarks import trace_sampler
from sagegen.engine.sampler import NOT_FINITE, sample
from sagegen.errors import LoadError
from sagegen.kernels.torch.sampling import NO_TOKEN
from sagegen.kernels.triton import sampling
from sagegen.kernels.triton.sampling import GPU_TILES, Tiles
from sagegen.models.fused_sampler import load_fused_sampler
from sagegen.models.runner import Runner
from support.warpers import samplings_of, their_token

SMALL_TILES = Tiles(parts=2, scores=256)  # so that 1,000 scores have several parts, each of several tiles
CASES = [
    None, {}, {"top_k": 1}, {"top_k": 700, "top_p": 0.97, "temperature": 3.0}, {"top_k": 10**30},
    {"top_p": 0.0}, {"top_p": 0.999999, "temperature": 2.0}, {"top_p": 0.9, "temperature": 1e-5},
    {"min_p": 0.1}, {"top_p": 0.95, "min_p": 0.01}, {"temperature": 0.7, "top_k": 50, "top_p": 0.45},
    {"typical_p": 0.6},
]  # fmt: skip


def noise(rows, width):
    return torch.randn(rows, width, generator=torch.Generator().manual_seed(rows))


def fused(scores, cases, uniforms, device, tiles=SMALL_TILES):
    """The rows lie unaligned between margins of NaN, which a stray read would turn into NOT_FINITE."""
    frame = torch.full((len(scores), scores.shape[1] + 6), torch.nan, device=device)
    placed = frame[:, 3:-3].copy_(scores)
    draw = partial(sampling.draw, tiles=tiles)
    return sample(placed, samplings_of(cases), np.array(uniforms), draw=draw).tolist()


def test_a_mixed_batch_gets_the_tokens_at_those_points_of_transformers_distributions(device):
    scores = 3 * noise(len(CASES), 1001)
    uniforms = np.random.default_rng(0).random(len(CASES))
    assert fused(scores, CASES, uniforms, device) == list(map(their_token, scores, CASES, uniforms))


@pytest.mark.parametrize(
    ("case", "last"),
    [({"top_k": 2}, 39), ({"top_p": 0.76}, 30), ({"top_k": 2, "top_p": 0.5}, 19), (None, 0)],
    ids=str,
)
def test_top_k_keeps_every_tie_with_its_last_and_top_p_the_first_that_it_needs(device, case, last):
    tied = list(range(5, 1000, 25))
    scores = noise(1, 1000).repeat(2, 1) - 40
    scores[:, tied] = 0.0
    scores[:, tied[::2]] = -0.0
    assert fused(scores, [case] * 2, [0.0, 1 - 2**-53], device) == [tied[last], tied[0]]


def test_ties_bans_and_outliers_give_the_cpu_s_tokens(device):
    scores = noise(6, 1000)
    scores[0] = 7.0
    scores[1] = (scores[1] - 100).bfloat16()
    scores[2, 10:] = -torch.inf  # fewer are left than top_k asks for
    scores[3, ::3] = -1e30
    scores[4] *= 1e-3
    scores[5, :600] = -torch.inf  # a whole part
    cases = [{"top_p": 0.9}] * 6
    cases[2] = {"top_k": 50, "top_p": 0.9}
    uniforms = np.random.default_rng(1).random(6)
    assert fused(scores, cases, uniforms, device) == sample(scores, samplings_of(cases), uniforms).tolist()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, on inf - inf
@pytest.mark.parametrize("case", [None, {"top_p": 0.5}, {"typical_p": 0.5}], ids=str)
def test_a_row_without_a_usable_score_is_marked_and_spoils_no_other(device, case):
    scores = torch.zeros(4, 300)
    scores[0, 299] = torch.nan
    scores[1, 4] = torch.inf
    scores[2] = -torch.inf
    scores[3, 7] = 99
    assert fused(scores, [case] * 3 + [{}], [0.5] * 4, device) == [NOT_FINITE, NOT_FINITE, NO_TOKEN, 7]


@pytest.mark.gpu
@pytest.mark.parametrize("logits", [trace_sampler.peaked, trace_sampler.flat])
def test_a_full_batch_gets_the_cpu_s_tokens_and_the_same_in_any_batch_and_tiles(logits):
    scores, cases = logits(256), (CASES * 22)[:256]
    uniforms = trace_sampler.uniforms(256)
    tokens = fused(scores, cases, uniforms, "cuda", GPU_TILES)
    on_cpu = sample(scores, samplings_of(cases), uniforms).tolist()
    assert (np.array(tokens) != on_cpu).sum() <= 3  # rounding can move a point past a very light token
    assert fused(scores, cases, uniforms, "cuda") == tokens
    assert fused(scores[9:10], cases[9:10], uniforms[9:10], "cuda", GPU_TILES) == tokens[9:10]


@pytest.mark.parametrize("logits", [trace_sampler.peaked, trace_sampler.flat])
def test_256_rows_with_top_p_move_at_most_four_times_their_bytes(logits):
    scores = logits(1)
    launches, multiple, tokens = trace_sampler.trace_sample(scores, [trace_sampler.TOP_P])
    assert tokens == sample(scores, samplings_of([{"top_p": 0.9}]), trace_sampler.uniforms(1))
    assert launches == 5 and 3 < multiple <= 4


@pytest.fixture
def runner(device):
    runner = Runner()
    runner.device = torch.device(device)
    runner.vocabulary = 32_128
    runner.notes = []
    return runner


def test_the_check_at_start_passes(runner):
    assert load_fused_sampler(runner, required=True) is sampling.draw


@pytest.mark.parametrize("fault", ["results", "import"])
def test_torch_stands_in_for_a_faulty_sampler_unless_triton_was_asked_for(runner, fault, monkeypatch):
    def without_top_p(scores, samplings, uniforms):
        return sample(scores, samplings_of([{}] * len(scores)), uniforms)

    if fault == "results":
        monkeypatch.setattr(sampling, "draw", without_top_p)
        reason = "its results differ"
    else:
        monkeypatch.setitem(sys.modules, sampling.__name__, None)
        reason = "it cannot be compiled or launched"
    assert load_fused_sampler(runner, required=False) is None
    (note,) = runner.notes
    assert note.startswith(f"torch stands in for Triton's sample: {reason}")
    with pytest.raises(LoadError, match=f"Triton's sample cannot be used: {reason}"):
        load_fused_sampler(runner, required=True)
