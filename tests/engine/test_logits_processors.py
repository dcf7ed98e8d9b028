"""Each rule that changes logits, against transformers' own: on bare scores, and through whole generations."""

from array import array

import torch
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st

from sagegen.engine.logits_processors import process_logits
from sagegen.engine.ngrams import Phrases, positions_after
from support.sequences import sequences_of

WIDTH = 50
HISTORY = [3, 4, 5, 9, 3, 4, 7, 9, 3, 4]  # the last four were generated


def scores_of(rows):
    return torch.randn(rows, WIDTH, generator=torch.Generator().manual_seed(rows)) * 3


RULES = [
    ({"repetition_penalty": 1.7}, hf.RepetitionPenaltyLogitsProcessor(1.7), HISTORY, 4),
    ({"repetition_penalty": 0.6}, hf.RepetitionPenaltyLogitsProcessor(0.6), HISTORY, 4),
    *(({"no_repeat_ngram_size": n}, hf.NoRepeatNGramLogitsProcessor(n), HISTORY, 4) for n in (1, 2, 3, 4)),
    ({"min_new_tokens": 5, "end_tokens": (1,)}, hf.MinNewTokensLengthLogitsProcessor(6, 5, 1), HISTORY, 4),
    (
        {"banned_tokens": (8,), "banned_phrases": Phrases([((3, 4), 11), ((4,), 12), ((5, 4), 13)])},
        hf.NoBadWordsLogitsProcessor([[8], [3, 4, 11], [4, 12], [5, 4, 13]]), HISTORY, 4,
    ),
    ({"forced_first_token": 6}, hf.ForcedBOSTokenLogitsProcessor(6), [0], 0),
    ({"forced_last_tokens": (1,), "max_new_tokens": 5}, hf.ForcedEOSTokenLogitsProcessor(11, 1), HISTORY, 4),
    ({"banned_first_tokens": (2, 3)}, hf.SuppressTokensAtBeginLogitsProcessor([2, 3], 10), HISTORY, 0),
]  # fmt: skip


def test_every_rule_equals_transformers_in_one_mixed_batch():
    scores = scores_of(len(RULES) + 1)
    rows = [sequences_of(*history, **rule)[0] for rule, _, *history in RULES]
    ours = scores.clone()
    process_logits(ours, rows + sequences_of(HISTORY, 4))
    for row, (rule, theirs, tokens, _) in enumerate(RULES):
        expected = theirs(torch.tensor([tokens]), scores[row : row + 1].clone())[0]
        assert not torch.equal(expected, scores[row]), rule
        torch.testing.assert_close(ours[row], expected, msg=str(rule))
    assert torch.equal(ours[-1], scores[-1])


def test_frequency_and_presence_penalties_count_generated_tokens_as_openai_defines_them():
    scores = torch.zeros(1, WIDTH)
    process_logits(scores, sequences_of([1, 2, 3, 3, 4], 3, frequency_penalty=0.5, presence_penalty=0.25))
    assert scores[0, :6].tolist() == [0, 0, 0, -1.25, -0.75, 0]


# The bytes of some of these also occur across the border of two others.
tokens = st.lists(st.sampled_from([0, 1, 256, 257, 65536]), max_size=12)


@settings(max_examples=300, deadline=None, derandomize=True)
@given(tokens, tokens.map(lambda run: run[:2]))
def test_a_run_is_found_wherever_a_token_follows_it(text, run):
    expected = [end for end in range(len(run), len(text)) if text[end - len(run) : end] == run]
    assert list(positions_after(array("q", text), array("q", run))) == expected[::-1]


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
