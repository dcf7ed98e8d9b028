"""Random two-layer models, saved as real checkpoints with a real tokenizer."""

import functools

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
)

from support import FLAN, SMOL

_T5 = {
    "d_model": 48, "d_kv": 16, "d_ff": 80, "num_layers": 2, "num_heads": 4,
    "feed_forward_proj": "gated-gelu", "tie_word_embeddings": False, "decoder_start_token_id": 0,
}  # fmt: skip
_LLAMA = {
    "hidden_size": 64, "intermediate_size": 88, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "max_position_embeddings": 2048,
}  # fmt: skip
_BART = {
    "d_model": 48, "encoder_layers": 2, "decoder_layers": 2, "encoder_attention_heads": 4,
    "decoder_attention_heads": 4, "encoder_ffn_dim": 80, "decoder_ffn_dim": 80,
}  # fmt: skip
_GEMMA = _LLAMA | {"head_dim": 24, "query_pre_attn_scalar": 20, "sliding_window": 9}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 40}
_QWEN3_5 = _LLAMA | {
    "head_dim": 32, "num_hidden_layers": 3, "linear_num_key_heads": 1, "linear_num_value_heads": 2,
    "linear_key_head_dim": 24, "linear_value_head_dim": 32,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
}  # fmt: skip
_SLIDING_THEN_FULL = {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
_SEQ2SEQ = ("bart", "mbart", "marian", "m2m_100", "pegasus")
SHAPES = {
    "t5": _T5,
    "mt5": _T5,
    "umt5": _T5,
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "qwen2": _LLAMA,
    "qwen3": _LLAMA | {"head_dim": 32},
    "gpt2": {"n_embd": 48, "n_layer": 2, "n_head": 4},
    "gpt_neox": _LLAMA,
    "mpt": {"d_model": 64, "n_heads": 4, "n_layers": 2, "max_seq_len": 2048},
    "falcon": {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4},
    "gptj": {"n_embd": 48, "n_layer": 2, "n_head": 3, "rotary_dim": 6},
    "opt": {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4, "ffn_dim": 80},
    "bloom": {"hidden_size": 60, "n_layer": 2, "n_head": 6},
    "phi3": _LLAMA,
    "gemma": _LLAMA | {"head_dim": 24},
    "gemma2": _GEMMA | {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 4.0},
    "gemma3_text": _GEMMA | {"layer_types": ["sliding_attention", "full_attention"]},
    "qwen3_moe": _LLAMA | _EXPERTS,
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": _QWEN3_5 | _EXPERTS | {"shared_expert_intermediate_size": 48},
    "lfm2": _LLAMA | {
        "num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"], "block_multiple_of": 8,
        "conv_bias": True, "tie_word_embeddings": False,
    },
    "gpt_oss": _LLAMA | _SLIDING_THEN_FULL | {
        "head_dim": 16, "intermediate_size": 64, "num_local_experts": 5, "num_experts_per_tok": 3,
    },
    "gemma4_text": _LLAMA | {
        "num_hidden_layers": 4, "layer_types": _SLIDING_THEN_FULL["layer_types"] * 2, "sliding_window": 9,
        "head_dim": 16, "global_head_dim": 32, "num_kv_shared_layers": 2, "hidden_size_per_layer_input": 8,
        "vocab_size_per_layer_input": 49152, "tie_word_embeddings": False, "enable_moe_block": True,
        "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32,
    },
    "granitemoehybrid": _LLAMA | {
        "layer_types": ["mamba", "attention"], "mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 16,
        "num_local_experts": 4, "shared_intermediate_size": 32,
    },
    "bart": _BART,
    **dict.fromkeys(_SEQ2SEQ[1:], _BART | {"decoder_start_token_id": 1, "forced_eos_token_id": None}),
}  # fmt: skip


@functools.cache
def tokenizer(name):
    return AutoTokenizer.from_pretrained(name)


def save(folder, model_type, *, tokenizer_name=None, dtype=torch.float32, seed=0, **overrides):
    """Saves a model of `model_type` in `folder`, with `overrides` in its config, and returns the folder."""
    words = tokenizer(tokenizer_name or (FLAN if model_type in ("t5", "mt5", "umt5", *_SEQ2SEQ) else SMOL))
    special = {f"{kind}_token_id": getattr(words, f"{kind}_token_id") for kind in ("bos", "eos", "pad")}
    shape = {"vocab_size": len(words), **special, **SHAPES.get(model_type, {}), **overrides}
    config = AutoConfig.for_model(model_type, **shape)
    torch.manual_seed(seed)
    auto_class = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
    if model_type in ("mistral3", "qwen3_5"):  # with the parts that see images
        auto_class = AutoModelForImageTextToText
    model = auto_class.from_config(config)
    randomize(model)
    model.to(dtype).save_pretrained(folder)
    words.save_pretrained(folder)
    return folder


@torch.no_grad()
def randomize(model, gain=1.5):
    """The default start gives one token over and over, and zero biases, which would hide most mistakes."""
    for name, weight in (*model.named_parameters(), *model.named_buffers()):
        if name == "final_logits_bias":
            weight.normal_(0.0, 0.5)
        elif name.endswith(("layer_scalar", "per_expert_scale", "router.scale")):
            weight.uniform_(0.5, 1.5)
        elif not weight.requires_grad:  # sines and cosines
            continue
        elif name.endswith(("final_layer_norm.weight", "ln_f.weight", "norm_f.weight")):
            weight.normal_(0.0, 1.0)  # mixed signs, or a tied head favours the token that came in
        elif name.endswith("A_log"):  # so that a recurrent state lasts for many tokens
            weight.normal_(-3.0, 1.0)
        elif weight.ndim <= 1:
            weight.normal_(0.0 if name.endswith("bias") else 1.0, 0.2)
        elif name.endswith(("relative_attention_bias.weight", "shared.weight")):
            weight.normal_(0.0, 1.0)
        else:
            quiet = name.endswith(".q.weight") or "EncDecAttention.o" in name or "encoder_attn.out" in name
            weight.normal_(0.0, (0.5 if quiet else gain) / weight.shape[1] ** 0.5)
