"""How parameters are read, layered and fitted to the model."""

import pytest

from sagegen import RequestError
from sagegen.parameters import Parameters
from sagegen.protocol.bodies.tgi import AskBody
from sagegen.service.generation_options import merge
from sagegen.settings import load_settings
from support.rig import Rig

FORTY_TOKENS = " a" * 40


def merged(asked, model=None, **overrides):
    return merge(
        AskBody(ask="x", parameters=Parameters.parse(asked)),
        load_settings(None, overrides),
        Parameters(**model or {}),
    )


def test_spellings_numbers_as_text_and_values_that_change_nothing_are_accepted():
    given = {"max_tokens": "5", "sample": "False", "stop_sequence": "\n", "top_p": None, "watermark": False}
    parsed = Parameters.parse(given | {"best_of": 1, "use_cache": True, "pad_token_id": 0})
    assert parsed.given() == {"max_new_tokens": 5, "do_sample": False, "stop": ["\n"]}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"max_new_token": 5}, "Did you mean 'max_new_tokens'"),
        ({"max_tokens": 0}, "max_tokens: must be greater than or equal to 1; got 0"),
        ({"max_new_tokens": True}, "must be a number"),
        ({"temperature": float("nan")}, "temperature"),
        ({"num_beams": 1_000_000}, "num_beams: must be less than or equal to 32"),
        ({"watermark": True}, "watermark: True is not supported"),
        ({"stop": "a", "stop_sequences": ["b"]}, "one parameter but differ"),
        ({"stop": [""]}, "stop"),
        ({"grammar": {"type": "lark", "value": "x"}}, "json, json_schema"),
    ],
)
def test_a_bad_parameter_is_refused_by_name(given, message):
    with pytest.raises(RequestError, match=message):
        Parameters.parse(given)


def test_the_request_beats_settings_which_beat_the_preset_which_beats_the_model():
    model = {"top_k": 1, "top_p": 0.1, "temperature": 0.1, "min_p": 0.1}
    result = merged({"top_k": 4}, model, preset="chatyuan", parameters={"top_k": 3, "top_p": 0.3})
    assert (result.top_k, result.top_p, result.temperature, result.min_p) == (4, 0.3, 0.7, 0.1)


@pytest.mark.parametrize(
    ("asked", "samples"),
    [
        ({}, False), ({"temperature": 0.5}, True), ({"top_p": 0.5}, True), ({"top_k": 5}, True),
        ({"temperature": 0.5, "do_sample": False}, False), ({"temperature": 0, "do_sample": True}, False),
        ({"temperature": 1e-40}, False), ({"top_k": -1}, True),
    ],
)  # fmt: skip
def test_what_turns_sampling_on(asked, samples):
    assert merged(asked, {"temperature": 0.6}).do_sample is samples


def test_parameters_for_sampling_apply_only_then():
    assert merged({}, preset="chatyuan").no_repeat_ngram_size == 3
    assert merged({"sample": False}, preset="chatyuan").no_repeat_ngram_size is None
    assert merged({"do_sample": True}).top_k == 50


def test_max_length_counts_a_causal_prompt_but_not_an_encoder_s(pair):
    rig, oracle = pair
    if oracle.seq2seq:
        assert len(rig.run(FORTY_TOKENS, max_length=20).tokens) == 19
    else:
        with pytest.raises(RequestError, match=r"max_length is 20.* 40 tokens"):
            rig.add(FORTY_TOKENS, max_length=20)


def test_a_default_length_shrinks_to_the_window_and_a_requested_one_is_refused(tiny_llama):
    with Rig(tiny_llama, config={"max_position_embeddings": 50}, parameters={"max_new_tokens": 30}) as rig:
        assert len(rig.run(FORTY_TOKENS).tokens) == 10
        assert len(rig.run(FORTY_TOKENS, max_length=43).tokens) == 3
        with pytest.raises(RequestError, match=r"max_new_tokens: 11 .* window of 50 tokens.* room for 10"):
            rig.add(FORTY_TOKENS, max_new_tokens=11)
        with pytest.raises(RequestError, match="has 80 tokens, and the limit is 49"):
            rig.add(FORTY_TOKENS * 2)
        assert len(rig.run(FORTY_TOKENS * 2, truncation=True, max_new_tokens=5).request.prompt) == 45
        cuts = ({"truncation": True}, {"truncate": 45})
        assert [len(rig.run(FORTY_TOKENS, **cut).request.prompt) for cut in cuts] == [40, 40]
        assert [len(rig.run(FORTY_TOKENS * 2, **cut).request.prompt) for cut in cuts] == [25, 45]


def test_a_request_that_the_cache_can_never_hold_is_refused(tiny_llama):
    with Rig(tiny_llama, cache_memory="128KiB") as rig:
        tokens = rig.runner.capacity.blocks * rig.runner.capacity.block_size
        assert len(rig.run(FORTY_TOKENS, min_new_tokens=tokens - 39).tokens) == tokens - 39
        with pytest.raises(RequestError, match="does not fit the KV cache"):
            rig.add(FORTY_TOKENS, max_new_tokens=tokens)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"num_return_sequences": 2}, "greedy decoding has one answer"),
        ({"num_return_sequences": 3, "num_beams": 2}, "num_beams is only 2"),
        ({"min_new_tokens": 9, "max_new_tokens": 8}, "min_new_tokens asks for 9"),
        ({"eos_token_id": 10**6}, "eos_token_id: token 1000000 is outside"),
        ({"bad_words_ids": [[1, 10**6]]}, "bad_words_ids"),
        ({"adapter_id": "french"}, "This model has none"),
    ],
)
def test_parameters_that_do_not_suit_the_model_are_refused(causal, parameters, message):
    with pytest.raises(RequestError, match=message):
        causal.add("Hello", **parameters)


def test_a_seed_gives_the_same_text_alone_and_in_a_crowd_and_no_seed_does_not(pair):
    rig, _ = pair
    case = {"temperature": 4.0, "max_new_tokens": 12}
    alone = rig.run("Hello", seed=0, **case)
    others = [rig.add("Hello", top_p=0.9, top_k=top_k, **case) for top_k in (0, 200, 200)]
    crowded = rig.add("Hello", seed=0, num_return_sequences=3, **case)
    rig.finish()
    assert crowded.tokens == alone.tokens
    assert len({tuple(tokens) for tokens in [*crowded.all_tokens, *(other.tokens for other in others)]}) == 6
    reported = others[1].completions[0].seed
    assert rig.run("Hello", top_p=0.9, top_k=200, seed=reported, **case).tokens == others[1].tokens


def test_log_probabilities_are_the_model_s_own_before_any_rule(pair):
    rig, oracle = pair
    handle = rig.run("Hello", max_new_tokens=5, top_n_tokens=3, temperature=2.0, repetition_penalty=2.0)
    expected = oracle.logits("Hello", handle.tokens).log_softmax(1)
    for token, row in zip(handle.completions[0].tokens, expected, strict=True):
        assert token.logprob == pytest.approx(float(row[token.id]), abs=1e-3)
        assert [top.id for top in token.top] == row.topk(3).indices.tolist()


def test_max_time_ends_a_sequence_with_the_text_so_far(causal):
    (end,) = causal.run("Hello", max_time=1e-9).completions
    assert (end.finish_reason, len(end.tokens)) == ("timeout", 1)


def test_a_time_out_within_a_long_prompt_ends_it_with_no_text_since_a_retry_would_not_help(causal):
    handle = causal.add(FORTY_TOKENS * 20, num_return_sequences=2, do_sample=True)
    causal.step()
    handle.request.deadline = 0
    causal.finish()
    assert [(end.finish_reason, end.text) for end in handle.completions] == [("timeout", "")] * 2
