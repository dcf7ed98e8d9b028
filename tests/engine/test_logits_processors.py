"""Each rule that changes logits, against transformers' own: on bare scores, and through whole generations."""

from array import array

import pytest
import torch
import transformers as hf

from sagegen.engine.logits_processors import process_logits
from sagegen.engine.ngrams import Phrases
from sagegen.engine.sampler import NO_TOKEN, NOT_FINITE, kept_probabilities, sample
from sagegen.engine.sequence import GenerationOptions, Sampling, Sequence
from sagegen.types import Token

WIDTH = 50
HISTORY = [3, 4, 5, 9, 3, 4, 7, 9, 3, 4]  # the last four were generated


def scores_of(rows, width=WIDTH, spread=3.0):
    return torch.randn(rows, width, generator=torch.Generator().manual_seed(rows)) * spread


def sequence_of(tokens, generated):
    return Sequence(
        array("q", tokens), None, generated=[Token(token, "") for token in tokens[len(tokens) - generated :]]
    )


RULES = [
    ({"repetition_penalty": 1.7}, hf.RepetitionPenaltyLogitsProcessor(1.7), HISTORY, 4),
    ({"repetition_penalty": 0.6}, hf.RepetitionPenaltyLogitsProcessor(0.6), HISTORY, 4),
    *(({"no_repeat_ngram_size": n}, hf.NoRepeatNGramLogitsProcessor(n), HISTORY, 4) for n in (1, 2, 3, 4)),
    ({"min_new_tokens": 5, "end_tokens": (1,)}, hf.MinNewTokensLengthLogitsProcessor(6, 5, 1), HISTORY, 4),
    (
        {"banned_tokens": (8,), "banned_phrases": Phrases([(3, 4, 11), (4, 12), (5, 4, 13)])},
        hf.NoBadWordsLogitsProcessor([[8], [3, 4, 11], [4, 12], [5, 4, 13]]), HISTORY, 4,
    ),
    ({"forced_first_token": 6}, hf.ForcedBOSTokenLogitsProcessor(6), [0], 0),
    ({"forced_last_tokens": (1,), "max_new_tokens": 5}, hf.ForcedEOSTokenLogitsProcessor(11, 1), HISTORY, 4),
    ({"banned_first_tokens": (2, 3)}, hf.SuppressTokensAtBeginLogitsProcessor([2, 3], 10), HISTORY, 0),
]  # fmt: skip


def test_every_rule_equals_transformers_in_one_mixed_batch():
    scores = scores_of(len(RULES) + 1)
    rows = [
        (GenerationOptions(**{"max_new_tokens": 99, **rule}), sequence_of(*history))
        for rule, _, *history in RULES
    ]
    ours = scores.clone()
    process_logits(ours, [*rows, (GenerationOptions(99), sequence_of(HISTORY, 4))])
    for row, (rule, theirs, tokens, _) in enumerate(RULES):
        expected = theirs(torch.tensor([tokens]), scores[row : row + 1].clone())[0]
        assert not torch.equal(expected, scores[row]), rule
        torch.testing.assert_close(ours[row], expected, msg=str(rule))
    assert torch.equal(ours[-1], scores[-1])


def test_frequency_and_presence_penalties_count_generated_tokens_as_openai_defines_them():
    scores = torch.zeros(1, WIDTH)
    process_logits(
        scores,
        [
            (
                GenerationOptions(9, frequency_penalty=0.5, presence_penalty=0.25),
                sequence_of([1, 2, 3, 3, 4], 3),
            )
        ],
    )
    assert scores[0, :6].tolist() == [0, 0, 0, -1.25, -0.75, 0]


SAMPLINGS = [
    {}, {"temperature": 0.3}, {"top_k": 1}, {"top_k": 7}, {"top_k": 400}, {"top_p": 0.0}, {"top_p": 0.45},
    {"top_p": 0.999, "temperature": 2.0}, {"min_p": 0.1}, {"typical_p": 0.6},
    {"temperature": 0.7, "top_k": 50, "top_p": 0.45},
    {"temperature": 1.4, "top_k": 30, "top_p": 0.95, "min_p": 0.02, "typical_p": 0.8},
]  # fmt: skip
WARPERS = {
    "temperature": hf.TemperatureLogitsWarper,
    "top_k": hf.TopKLogitsWarper,
    "top_p": hf.TopPLogitsWarper,
    "min_p": hf.MinPLogitsWarper,
    "typical_p": hf.TypicalLogitsWarper,
}


def their_probabilities(scores, sampling):
    scores = scores[None].double()
    for name, value in sampling.items():
        scores = WARPERS[name](value)(None, scores) if name == "temperature" else scores
    for name in list(WARPERS)[1:]:
        scores = WARPERS[name](sampling[name])(None, scores) if name in sampling else scores
    return scores.softmax(1)[0]


def test_every_sampling_filter_keeps_what_transformers_keeps():
    scores = scores_of(len(SAMPLINGS), 500)
    best, tokens = scores.sort(dim=1, descending=True)
    kept = kept_probabilities(best, [Sampling(0, **one) for one in SAMPLINGS])
    ours = torch.zeros_like(kept).scatter(1, tokens, kept / kept.sum(1, keepdim=True))
    for row, sampling in enumerate(SAMPLINGS):
        torch.testing.assert_close(ours[row], their_probabilities(scores[row], sampling), msg=str(sampling))


@pytest.fixture(params=["cpu", "gpu"])
def either_way(request, monkeypatch):
    """Off the CPU nothing may be read back, so `sample` takes no short cut."""
    if request.param == "gpu":
        monkeypatch.setattr(torch.Tensor, "is_cpu", False)


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("spread", [1.0, 5.0])  # a flat distribution overflows the short list of candidates
def test_a_uniform_number_picks_the_token_at_that_point_of_transformers_distribution(spread):
    scores = scores_of(len(SAMPLINGS), 20_011, spread)
    sums = [their_probabilities(row, one).cumsum(0) for row, one in zip(scores, SAMPLINGS, strict=True)]
    for uniform in (0.013, 0.31, 0.5, 0.77, 0.991):
        ours = sample(scores.clone(), [Sampling(0, **one) for one in SAMPLINGS], [uniform] * len(SAMPLINGS))
        assert ours.tolist() == [int(torch.searchsorted(one, 1 - uniform)) for one in sums]


@pytest.mark.usefixtures("either_way")
def test_top_k_keeps_every_token_that_ties_with_its_last():
    scores = torch.zeros(200, 9000)
    scores[:, :40] = 1
    chosen = sample(scores, [Sampling(0, top_k=2)] * 200, [n / 200 for n in range(200)])
    assert set(chosen.tolist()) == set(range(40))


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("sampling", [None, Sampling(0), Sampling(0, top_k=5), Sampling(0, typical_p=0.5)])
def test_a_row_without_a_usable_score_is_marked_and_spoils_no_other(sampling):
    scores = torch.zeros(4, WIDTH)
    scores[0, 3], scores[1, 4], scores[2], scores[3, 7] = torch.nan, torch.inf, -torch.inf, 99
    assert sample(scores, [sampling] * 4, [0.5] * 4).tolist() == [NOT_FINITE, NOT_FINITE, NO_TOKEN, 7]


def test_whole_generations_under_each_rule_equal_transformers(pair):
    rig, oracle = pair
    prompt = "one two one two one two"
    plain = rig.run(prompt, max_new_tokens=12).tokens
    before = 1 if oracle.seq2seq else oracle.encode(prompt).shape[1]
    cases = [
        {"repetition_penalty": 0.3},
        {"repetition_penalty": 0.2, "no_repeat_ngram_size": 2},
        {"bad_words_ids": [[plain[0]]]},
        {"bad_words_ids": [plain[2:4]]},
        {"suppress_tokens": plain[1:3]},
        {"begin_suppress_tokens": plain[:1]},
        {"eos_token_id": [5, plain[4]]},
        {"eos_token_id": plain[2], "min_new_tokens": 6},
        {"eos_token_id": plain[2], "min_length": before + 3},
        {"forced_eos_token_id": 9},
        {"max_new_tokens": None, "max_length": before + 5},
        *([{"forced_bos_token_id": 11}] if oracle.seq2seq else []),
    ]
    handles = [rig.add(prompt, **{"max_new_tokens": 12, **case}) for case in cases]
    rig.finish()
    for case, handle in zip(cases, handles, strict=True):
        assert handle.tokens != plain, case
        assert [handle.tokens] == oracle.generate(prompt, **{"max_new_tokens": 12, **case}), case
