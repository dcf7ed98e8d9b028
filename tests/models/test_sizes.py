"""The reader of a config's sizes, against the models that transformers builds from the same config."""

import json
from collections import Counter

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM

from sagegen.models.config import as_mapping
from sagegen.models.facts import ModelFacts
from sagegen.models.plan import Machine, make_plan
from sagegen.models.sizes import read_sizes
from sagegen.settings import Settings
from sagegen.sources import locate
from support.rig import Rig
from support.tiny import SHAPES, save

VOCABULARY = 104
TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
EYES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
# As Gemma 3 4B's config.json has it: the heads and their size are left to transformers' class.
SPARSE_GEMMA = {
    "model_type": "gemma3_text",
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
}
FALCON_7B = {"hidden_size": 71 * 2, "num_attention_heads": 71, "num_kv_heads": 71, "multi_query": True}
FALCON_40B = {"new_decoder_architecture": True, "multi_query": True, "num_kv_heads": 2}
DBRX = {
    "attn_config": {"kv_n_heads": 2, "clip_qkv": 8.0, "rope_theta": 500.0},
    "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 64},
}

# Each is a model_type, and what its config.json has beyond the tiny shape.
CASES = {
    "falcon-7b": ("falcon", FALCON_7B),
    "falcon-40b": ("falcon", FALCON_40B),
    "falcon-rw": ("falcon", {"multi_query": False}),
    "falcon-defaults": ("falcon", {}),
    "gpt_bigcode": ("gpt_bigcode", SHAPES["gpt2"] | {"n_inner": 72}),
    "gpt_bigcode-all-heads": ("gpt_bigcode", SHAPES["gpt2"] | {"multi_query": False}),
    "mpt": ("mpt", {}),
    "mpt-grouped": ("mpt", {"attn_config": {"attn_type": "multiquery_attention", "kv_n_heads": 1}}),
    "dbrx": ("dbrx", SHAPES["mpt"] | DBRX),
    "gpt2": ("gpt2", {}),
    "gptj": ("gptj", {}),
    "opt": ("opt", {}),
    "bloom": ("bloom", {}),
    "llama": ("llama", {}),
    "qwen3": ("qwen3", {}),
    "gemma3": ("gemma3", {"text_config": SHAPES["gemma3_text"] | TOKENS, "vision_config": EYES}),
    "gemma3-sparse": ("gemma3", {"text_config": SPARSE_GEMMA | TOKENS, "vision_config": EYES}),
    "t5": ("t5", {"num_layers": 3, "num_decoder_layers": 2}),
    "bart": ("bart", {"encoder_layers": 3, "encoder_attention_heads": 2, "encoder_ffn_dim": 56}),
    "t5gemma": (
        "t5gemma",
        {"encoder": SHAPES["gemma"] | TOKENS | {"num_hidden_layers": 3}, "decoder": SHAPES["gemma"] | TOKENS},
    ),
}


@torch.no_grad()
def cached_keys(model):
    """The shape of each decoder layer's keys after one token: [1, KV heads, 1, head size]."""
    token = torch.tensor([[5]])
    if model.config.is_encoder_decoder:
        cache = model(token, decoder_input_ids=token, use_cache=True).past_key_values.self_attention_cache
    else:
        cache = model(token, use_cache=True).past_key_values
    return [tuple(layer.keys.shape) for layer in cache.layers if layer.keys is not None]


@pytest.mark.parametrize("case", CASES)
def test_the_sizes_are_those_of_the_real_model_and_its_cache(case):
    model_type, overrides = CASES[case]
    written = {"model_type": model_type, **TOKENS, **SHAPES.get(model_type, {}), **overrides}
    config = AutoConfig.for_model(**json.loads(json.dumps(written)))
    written["is_encoder_decoder"] = config.is_encoder_decoder
    auto_class = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
    model = auto_class.from_config(config).eval()
    keys = cached_keys(model)
    widths = {width for weight in model.get_decoder().parameters() for width in weight.shape}

    # A deployment reads the file, as it was written or as transformers saves it. The loader reads the class.
    for reading in (written, json.loads(config.to_json_string()), as_mapping(config)):
        sizes = read_sizes(reading)
        assert keys == [(1, sizes.num_kv_heads, 1, sizes.head_size)] * sizes.num_layers
        assert sizes.kv_numbers_per_token == 2 * sum(torch.Size(shape).numel() for shape in keys)
        assert (sizes.vocab_size, sizes.hidden_size) == model.get_output_embeddings().weight.shape
        assert sizes.ffn_size in widths | {0}
        assert sizes.num_heads % sizes.num_kv_heads == 0


@pytest.mark.parametrize("model_type", ["qwen3_5_text", "lfm2", "granitemoehybrid"])
def test_a_hybrid_s_plan_has_the_cache_and_the_states_that_its_runner_allocates(model_type, tmp_path):
    folder = save(tmp_path, model_type)
    facts = ModelFacts.of(locate(folder))
    with Rig(folder, kernels="torch") as rig:
        cache = rig.runner._model.cache
    assert facts.sizes.state_numbers == cache.state_layers * cache.state_size
    assert facts.sizes.kv_numbers_per_token == 2 * cache.layers * cache.heads[0].keys * cache.heads[0].size

    settings = Settings().model_copy(update={"cache_memory": 2 * 5 * cache.state_bytes})  # half is for states
    assert make_plan(facts, settings, Machine(1 << 30)).settings.max_batch_size == 4


def test_gemma_4_s_plan_has_the_cache_that_its_runner_allocates(tmp_path):
    folder = save(tmp_path, "gemma4_text")
    with Rig(folder, kernels="torch") as rig:
        token_bytes = rig.runner._kernels.block_bytes(rig.runner._model.cache) // 16
    first_release = {"model_type": "gemma4_text", **SHAPES["gemma4_text"]}  # with `global_head_dim`
    for sizes in (ModelFacts.of(locate(folder)).sizes, read_sizes(first_release)):
        assert 4 * sizes.kv_numbers_per_token == token_bytes


def test_roberta_s_window_lacks_the_rows_up_to_its_padding_token_s():
    assert (
        read_sizes({"model_type": "roberta", "max_position_embeddings": 514, "pad_token_id": 1}).max_positions
        == 512
    )


def test_the_plan_knows_a_type_that_runs_one_request_at_a_time():
    plan = make_plan(ModelFacts({"model_type": "rwkv"}, Counter()), Settings(), Machine(1 << 30))
    assert plan.settings.max_batch_size == 1 and "interface for attention" in plan.why_general


@pytest.mark.parametrize(
    ("model_type", "heads", "ffn_size", "positions"),
    [
        ("falcon", 71, 18176, 2048),
        ("llama", 32, 11008, 2048),
        ("opt", 12, 3072, 2048),
        ("gpt2", 12, 0, 1024),
        ("bloom", 8, 0, 0),
        ("bart", 16, 4096, 1024),
        ("t5", 8, 2048, 0),
    ],
)
def test_the_heads_feed_forward_width_and_window_of_real_configs(model_type, heads, ffn_size, positions):
    sizes = read_sizes(AutoConfig.for_model(model_type).to_dict())
    assert (sizes.num_heads, sizes.ffn_size, sizes.max_positions) == (heads, ffn_size, positions)
