import json

import pytest

from support import FLAN, SMOL, tiny
from support.oracle import PROMPTS, Oracle
from support.rig import Rig

# facebook/bart-large-cnn's generation_config.json, with the ids of this tokenizer and shorter lengths.
BART_DEFAULTS = {
    "num_beams": 4, "no_repeat_ngram_size": 3, "min_length": 12, "max_length": 30, "length_penalty": 2.0,
    "early_stopping": True, "decoder_start_token_id": 1, "forced_bos_token_id": 5, "eos_token_id": 1,
    "forced_eos_token_id": 1, "pad_token_id": 0,
}  # fmt: skip


def check(rig, oracle, cases):
    """All the cases share one batch, beside a plain request."""
    handles = [rig.add(prompt, **parameters) for prompt, parameters in cases]
    rig.add("A plain neighbour", max_new_tokens=5, num_beams=1)
    rig.finish()
    for (prompt, parameters), handle in zip(cases, handles, strict=True):
        assert handle.all_tokens == oracle.generate(prompt, **parameters), parameters


@pytest.mark.parametrize("name", [FLAN, SMOL])
def test_beams_on_a_real_model_equal_transformers(name):
    cases = [
        (PROMPTS[0], {"num_beams": 4, "num_return_sequences": 3, "max_new_tokens": 14}),
        (
            PROMPTS[2],
            {"num_beams": 3, "no_repeat_ngram_size": 2, "length_penalty": 2.0, "max_new_tokens": 14},
        ),
        (
            PROMPTS[4],
            {"num_beams": 2, "early_stopping": True, "repetition_penalty": 1.3, "max_new_tokens": 10},
        ),
    ]
    with Rig(name) as rig:
        check(rig, Oracle(name), cases)


def test_every_way_of_stopping_a_search_equals_transformers(pair):
    rig, oracle = pair
    wide = rig.run(PROMPTS[0], num_beams=8, num_return_sequences=8, max_new_tokens=10).all_tokens
    ends = sorted({tokens[at] for tokens in wide for at in (2, 5, 8)})  # so that beams end at many lengths
    common = {"num_beams": 3, "num_return_sequences": 3, "max_new_tokens": 36, "eos_token_id": ends}
    cases = [
        (PROMPTS[0], {**common, "early_stopping": early, "length_penalty": penalty})
        for early in (True, False, "never")
        for penalty in (-1.0, 1.0, 2.0)
    ]
    check(rig, oracle, cases)


@pytest.mark.parametrize("runner", ["tuned", "general"])
def test_a_bart_uses_its_own_generation_defaults(tmp_path, runner):
    folder = tiny.save(tmp_path, "bart")
    (folder / "generation_config.json").write_text(json.dumps(BART_DEFAULTS))
    with Rig(folder, runner=runner) as rig:
        check(rig, Oracle(folder), [(prompt, {}) for prompt in PROMPTS[:3]])
        assert rig.run(PROMPTS[0]).tokens[0] == BART_DEFAULTS["forced_bos_token_id"]


@pytest.mark.integration
def test_bart_large_cnn_with_no_parameters_equals_transformers():
    oracle = Oracle("facebook/bart-large-cnn")
    with Rig("facebook/bart-large-cnn", runner="tuned") as rig:
        check(rig, oracle, [(PROMPTS[2], {})])
        plain = {"num_beams": 1, "min_length": 0, "no_repeat_ngram_size": 0, "forced_eos_token_id": []}
        oracle.model.generation_config.update(**plain | {"forced_eos_token_id": None})
        oracle.check_greedy(PROMPTS[2], rig.run(PROMPTS[2], max_new_tokens=8, **plain))


def test_beams_share_their_prompt_in_the_cache(pair):
    rig, _ = pair
    handle = rig.add(PROMPTS[2] * 4, num_beams=8, max_new_tokens=6)
    rig.step(4)
    pool, prompt_blocks = (
        rig.core.scheduler.cache.pool,
        len(handle.request.prompt) // rig.runner.capacity.block_size,
    )
    assert len(handle.request.sequences) == 8
    assert (
        prompt_blocks < pool.size - pool.num_available <= prompt_blocks + 2 * 8
    )  # the new tokens lie in two
    rig.finish()


def test_sampled_beams_follow_their_seed_and_filters(pair):
    rig, _ = pair
    common = {"num_beams": 3, "max_new_tokens": 8, "temperature": 5.0}
    first, again, other = (rig.run("Hello", seed=seed, **common).tokens for seed in (1, 1, 2))
    assert first == again != other
    narrow = rig.run("Hello", top_k=2, top_n_tokens=2, **common).completions[0]
    assert all(token.id in [top.id for top in token.top] for token in narrow.tokens)


def test_a_stop_string_ends_a_beam(causal):
    text = causal.run("Hello", num_beams=3, max_new_tokens=10).text
    handle = causal.run("Hello", num_beams=3, max_new_tokens=10, stop=text[4:7], length_penalty=0)
    assert (handle.text, handle.completions[0].finish_reason) == (text[:4], "stop_sequence")


def test_searches_of_every_kind_give_in_one_batch_what_they_give_alone(pair):
    rig, _ = pair
    plain = rig.run("Hello", num_beams=3, max_new_tokens=9)
    kinds = [
        {"num_beams": 3},
        {"num_beams": 3, "stop": "\U000f0000"},  # never begun; spelled as it goes, unlike the first
        {"num_beams": 2, "stop": plain.text[4:7]},
        {"num_beams": 5, "num_return_sequences": 5, "eos_token_id": plain.tokens[3:6]},
        {"num_beams": 4, "num_return_sequences": 2, "temperature": 5.0, "seed": 1},
    ]

    def told(handle):
        return [[(token.id, token.text, token.special) for token in one.tokens] for one in handle.completions]

    alone = [told(rig.run("Hello", max_new_tokens=9, **kind)) for kind in kinds]
    handles = [rig.add("Hello", max_new_tokens=9, **kind) for kind in kinds]
    rig.finish()
    assert list(map(told, handles)) == alone and alone[0] == alone[1]
