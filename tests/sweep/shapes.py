"""Shrinks any model type's default config, by the usual names of its sizes."""

import re
from itertools import cycle, islice

import torch
from transformers import CONFIG_MAPPING, PreTrainedConfig

VOCABULARY = 256
_LAYERS = 4
_MAX_PARAMETERS = 40_000_000
# The first pattern that matches a whole number's key gives its value.
_SIZES = {
    r"(\w+_)?vocab_size(_per_layer_input)?|num_embeddings": VOCABULARY,
    r"bos_token_id|decoder_start_token_id|bos_index": 1,
    r"eos_token_id|eos_index": 2,
    r"pad_token_id|pad_index": 0,
    r"num_hidden_layers|num_layers|n_layers?|(num_)?(en|de)coder_layers|num_blocks": _LAYERS,
    r"depth|first_k_dense_replace|num_dense_layers|n_dense_first_layers|n_group|topk_group": 1,
    r"(mamba_)?n_groups|mamba_ngroups|n_shared_experts|num_shared_experts": 1,
    r"num_nextn_predict_layers|num_mtp_layers|mtp_num_hidden_layers|num_kv_shared_layers": 0,
    r"hidden_size|d_model|n_embd|n_embed|dim|emb_dim|embed_dim|embedding_(size|dim)|word_embed_proj_dim": 64,
    r"(in|out)put_embedding_size|out_hidden_size": 64,
    r"(cross_)?attention_hidden_size|lru_width": 64,
    r"mamba_d_ssm": 128,
    r"mamba_(n|num)_heads|n_mamba_heads": 8,
    r"linear_(key|value)_head_dim": 32,
    r"linear_num_(key|value)_heads|index_n_heads": 2,
    r"(\w+_)?num_(global_)?key_value_heads|num_kv_heads|kv_n_heads|num_query_groups": "keys",
    r"(\w+_)?(num_attention_heads|attention_heads|num_heads|n_heads?)|num_(en|de)coder_attention_heads": 4,
    r"qk_(no|ro)pe_head_dim|rotary_dim|mamba_d_state|(ssm_)?state_size|hidden_size_per_layer_input": 8,
    r"(\w+_)?head_dim|d_kv|d_head|dim_head|mamba_d_head|kv_channels": 16,
    r"attention_head_size|(mamba_)?chunk_size": 16,
    r"(q|kv|o)_lora_rank": 32,
    r"(\w+_)?(intermediate_size|ffn_dim|ffn_hidden_size)(_\w+)?|d_ff|dff|n_inner|d_inner|dim_ff": 64,
    r"num_experts_per_tok(en)?|moe_topk|moe_top_k|moe_k|top_k_experts|top_k|num_selected_experts": 2,
    r"num_(local_|routed_)?experts|n_routed_experts|moe_num_experts|zero_expert_num": 4,
    r"(\w+_)?sliding_window(_size)?|window_size": 9,
    r"(original_)?max_position_embeddings|n_positions|max_seq_len|max_target_positions": 256,
}
# Some default configs lack values that their models need.
_UNSET = {"head_dim": 16, "num_key_value_heads": 4, "num_experts_per_tok": 2, "n_routed_experts": 4}


def _shrunk(config, key_heads, keeps_patterns):
    """What to give a config's class for a tiny model like this config's."""
    values = config.to_dict()
    num_layers = getattr(config, "num_hidden_layers", None)
    sizes = {}
    for key, value in values.items():
        part = vars(config).get(key)
        size = next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, key)), None)
        if isinstance(part, PreTrainedConfig):
            sizes[key] = _shrunk(part, key_heads, keeps_patterns) | {"model_type": part.model_type}
        elif size is not None and (type(value) is int or (key.endswith("_token_id") and value)):
            sizes[key] = key_heads if size == "keys" else size
        elif value is None and key in _UNSET:
            sizes[key] = _UNSET[key]
        elif keeps_patterns and isinstance(value, list) and len(value) == num_layers:  # one for each layer
            kinds = list({repr(entry): entry for entry in value}.values())
            sizes[key] = list(islice(cycle(kinds), _LAYERS))
    if "qk_rope_head_dim" in sizes:  # latent attention derives these
        sizes = {key: size for key, size in sizes.items() if key not in ("head_dim", "qk_head_dim")}
        sizes["num_key_value_heads"] = 4
    if "is_decoder" in values and not config.is_encoder_decoder and "encoder_layers" not in values:
        sizes["is_decoder"] = True
    return sizes


def _candidates(model_type):
    default = CONFIG_MAPPING[model_type]()
    for key_heads, keeps_patterns in ((2, True), (2, False), (4, True), (4, False)):
        sizes = _shrunk(default, key_heads, keeps_patterns)
        if "encoder" in sizes:
            sizes["encoder"].pop("is_decoder", None)
        yield sizes | _SPECIAL.get(model_type, {})


def tiny_model(model_type, auto_class):
    """A tiny model that transformers can run. Raises the last failure if no shrinking gives one."""
    for sizes in _candidates(model_type):
        try:
            config = CONFIG_MAPPING[model_type](**sizes)
            with torch.device("meta"):
                assert auto_class.from_config(config).num_parameters() < _MAX_PARAMETERS, "it stays large"
            model = auto_class.from_config(config, dtype=torch.float32).eval()
            tokens = torch.arange(3, 20)[None]
            decoder_inputs = {"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}
            with torch.no_grad():
                model(input_ids=tokens, **decoder_inputs, use_cache=False)
            return model
        except Exception as error:
            failure = error
    raise failure


# What the patterns above get wrong.
_SPECIAL = {
    "bailing_hybrid": {"n_group": 1, "topk_group": 1},
    "cohere_compass_text": {
        "rope_parameters": {
            kind: {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
            for kind in ("full_attention", "sliding_attention")
        }
    },
    "big_bird": {"attention_type": "original_full"},  # the other is not causal
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 64},
    },
    "kolibri1_1": {"index_num_heads": 2},
    "longcat_flash": {"head_dim": 8},
    "zamba": {
        "layers_block_type": ["mamba", "hybrid"] * 2,
        "attention_hidden_size": 128,
        "attention_head_dim": 32,
    },
    "zamba2": {
        "layers_block_type": ["mamba", "hybrid"] * 2,
        "attention_hidden_size": 128,
        "attention_head_dim": 32,
    },
    "dots1": {"n_shared_experts": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
}
