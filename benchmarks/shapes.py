"""Checkpoints of random weights in real models' shapes."""

import re
from pathlib import Path

import torch
from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    PreTrainedTokenizerFast,
)

SHAPES = {
    "flan-t5-xl": {
        "model_type": "t5", "vocab_size": 32128, "d_model": 2048, "d_ff": 5120, "d_kv": 64, "num_heads": 32,
        "num_layers": 24, "feed_forward_proj": "gated-gelu", "tie_word_embeddings": False,
        "decoder_start_token_id": 0,
    },
    "Llama-2-7B": {
        "model_type": "llama", "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008,
        "num_attention_heads": 32, "num_hidden_layers": 32, "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
    },
    "MPT-7B": {
        "model_type": "mpt", "vocab_size": 50432, "d_model": 4096, "n_heads": 32, "n_layers": 32,
        "max_seq_len": 2048,
    },
}  # fmt: skip
# Models whose steps are so short that the host can hold a GPU back.
SMALL_SHAPES = {
    "flan-t5-base": SHAPES["flan-t5-xl"] | {"d_model": 768, "d_ff": 2048, "num_heads": 12, "num_layers": 12},
    "opus-mt": {
        "model_type": "marian", "vocab_size": 58101, "d_model": 512, "max_position_embeddings": 512,
        "encoder_layers": 6, "encoder_attention_heads": 8, "encoder_ffn_dim": 2048,
        "decoder_layers": 6, "decoder_attention_heads": 8, "decoder_ffn_dim": 2048,
        "scale_embedding": True, "activation_function": "swish", "forced_eos_token_id": None,
        "pad_token_id": 0, "decoder_start_token_id": 0, "eos_token_id": 1,
    },
    "Llama-3.2-1B": {
        "model_type": "llama", "vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 8192,
        "num_attention_heads": 32, "num_key_value_heads": 8, "num_hidden_layers": 16,
        "max_position_embeddings": 8192, "tie_word_embeddings": True,
    },
}  # fmt: skip
# Both have 0.8 billion parameters.
NEWER_SHAPES = {
    "Qwen3.5-sized": {
        "model_type": "qwen3_5_text", "vocab_size": 248320, "hidden_size": 1024, "intermediate_size": 3584,
        "num_hidden_layers": 24, "num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 256,
        "linear_num_key_heads": 16, "linear_num_value_heads": 16, "tie_word_embeddings": True,
        "rope_parameters": {
            "rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25,
            "mrope_section": [11, 11, 10], "mrope_interleaved": True,
        },
    },
    "Qwen3-MoE-sized": {
        "model_type": "qwen3_moe", "vocab_size": 49152, "hidden_size": 1024, "num_hidden_layers": 12,
        "num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 64, "num_experts": 48,
        "num_experts_per_tok": 4, "moe_intermediate_size": 384, "norm_topk_prob": True,
        "tie_word_embeddings": True,
    },
}  # fmt: skip
_TWO = {"num_hidden_layers": 2, "vocab_size": 1024}
_SLIDING = _TWO | {"layer_types": ["sliding_attention", "full_attention"]}
_LINEAR = _TWO | {"layer_types": ["linear_attention", "full_attention"]}
_GEMMA_4B = _SLIDING | {"hidden_size": 2560, "intermediate_size": 10240}
# One layer of each kind, in sizes like a real model's. The vocabulary is small, or the head would hide them.
NEWER_LAYERS = {
    "Qwen3.5": NEWER_SHAPES["Qwen3.5-sized"] | _LINEAR,
    "Qwen3.5-MoE": _LINEAR | {"model_type": "qwen3_5_moe_text"},
    "Qwen3-MoE": NEWER_SHAPES["Qwen3-MoE-sized"] | _TWO,
    "gpt-oss": _SLIDING | {"model_type": "gpt_oss", "num_local_experts": 32},
    "LFM2": _TWO | {"model_type": "lfm2", "layer_types": ["conv", "full_attention"]},
    "Gemma 4": _GEMMA_4B | {
        "model_type": "gemma4_text", "num_key_value_heads": 2, "layer_types": _SLIDING["layer_types"] * 2,
        "num_hidden_layers": 4, "num_kv_shared_layers": 2, "vocab_size_per_layer_input": 1024,
    },
    "Gemma 4 with experts": _SLIDING | {
        "model_type": "gemma4_text", "hidden_size": 2816, "intermediate_size": 2112, "sliding_window": 1024,
        "num_attention_heads": 16, "num_key_value_heads": 8, "num_global_key_value_heads": 2,
        "attention_k_eq_v": True, "hidden_size_per_layer_input": 0, "enable_moe_block": True,
        "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704,
    },
    "umT5": SHAPES["flan-t5-xl"] | {"model_type": "umt5", "num_layers": 2, "vocab_size": 1024},
    "T5Gemma": {"model_type": "t5gemma", "encoder": _SLIDING, "decoder": _SLIDING, "vocab_size": 1024},
    "T5Gemma 2": {
        "model_type": "t5gemma2", "encoder": {"text_config": _GEMMA_4B | {"sliding_window": 1024}},
        "decoder": _GEMMA_4B | {"sliding_window": 1024},
    },
}  # fmt: skip
ALL_SHAPES = SHAPES | SMALL_SHAPES
_TINY = {
    "vocab_size": 256, "d_model": 64, "hidden_size": 64, "d_ff": 128, "intermediate_size": 128, "d_kv": 32,
    "num_heads": 2, "n_heads": 2, "num_attention_heads": 2, "num_layers": 3, "n_layers": 3,
    "num_hidden_layers": 3, "num_key_value_heads": 1, "encoder_layers": 3, "decoder_layers": 3,
    "encoder_attention_heads": 2, "decoder_attention_heads": 2,
    "encoder_ffn_dim": 128, "decoder_ffn_dim": 128,
}  # fmt: skip
DISTINCT_LAYERS = 2


def tiny(shape):
    return {key: _TINY.get(key, value) for key, value in shape.items()}


def sixteen_bits(device):
    old_gpu = torch.device(device).type == "cuda" and torch.cuda.get_device_capability(device)[0] < 8
    return torch.float16 if old_gpu else torch.bfloat16


def save_random(folder, shape, device):
    """Returns the tokenizer, whose words are the numbers below the vocabulary's size.

    Later layers repeat the first two, and torch's own format stores a repeated tensor once. So a 7B model
    is a file of 1.3 GB that stays in the page cache, and takes its full size only when copied to a GPU.
    """
    config = AutoConfig.for_model(**shape)
    auto_class = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
    with torch.device("meta"):
        model = auto_class.from_config(config, dtype=sixteen_bits(device))
    chance, made, weights = torch.Generator(device).manual_seed(0), {}, {}
    # The list leaves out tied weights, and transformers ties T5's head whatever the config says.
    head = [] if shape.get("tie_word_embeddings", True) else [("lm_head.weight", model.lm_head.weight)]
    for name, empty in [*model.named_parameters(), *head]:
        first = re.sub(r"(?<=\.)\d+", lambda layer: str(int(layer[0]) % DISTINCT_LAYERS), name, count=1)
        if first not in made:
            # Products keep their input's size, far from float16's limit. T5's queries hold attention's scale.
            spread = (empty.shape[-1] * (config.d_kv if name.endswith(".q.weight") else 1)) ** -0.5
            noise = torch.randn(empty.shape, generator=chance, device=device) * spread
            if empty.ndim == 1 and name.endswith(".weight"):  # a norm's weights are near 1
                noise += 1
            made[first] = noise.to(empty.dtype).cpu()
        weights[name] = made[first]
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    if config.model_type == "marian":
        _search_with_beams(model)
    model.generation_config.save_pretrained(folder)
    torch.save(weights, Path(folder, "pytorch_model.bin"))

    tokenizer = number_tokenizer(config.vocab_size, end_token=config.eos_token_id or 0)
    tokenizer.save_pretrained(folder)
    return tokenizer


def number_tokenizer(size, end_token):
    """A tokenizer whose words are the numbers below `size`."""
    backend = Tokenizer(models.WordLevel({str(token): token for token in range(size)}, "2"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": 0, "bos_token": 0, "unk_token": 2, "eos_token": end_token}
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        # As whole words, or they would split every number that has their digit.
        **{role: AddedToken(str(token), single_word=True) for role, token in special.items()},
    )


def _search_with_beams(model):
    """Gives a Marian model four beams, which run for 48 tokens."""
    model.generation_config.update(
        num_beams=4, min_length=49, max_length=49, suppress_tokens=[model.config.pad_token_id]
    )


def marian_sized(folder):
    """An opus-mt model's shape in float32, with GPT-2's words."""
    if not folder.exists():
        words = AutoTokenizer.from_pretrained("openai-community/gpt2", pad_token="<pad>")
        vocabulary = {
            "vocab_size": len(words),
            "eos_token_id": words.eos_token_id,
            "pad_token_id": words.pad_token_id,
            "decoder_start_token_id": words.pad_token_id,
        }
        torch.manual_seed(0)
        model = AutoModelForSeq2SeqLM.from_config(
            AutoConfig.for_model(**SMALL_SHAPES["opus-mt"] | vocabulary)
        )
        _search_with_beams(model)
        model.save_pretrained(folder)
        words.save_pretrained(folder)
    return str(folder)


def llama_sized(folder):
    """Llama 3.2 1B's shape in bfloat16, with SmolLM2's words."""
    if not folder.exists():
        words = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
        save_random(folder, SMALL_SHAPES["Llama-3.2-1B"], "cpu")
        words.save_pretrained(folder)
    return str(folder)


def newer_sized(folder):
    """The shape in NEWER_SHAPES that has the folder's name, in bfloat16, with SmolLM2's words."""
    if not folder.exists():
        words = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
        config = AutoConfig.for_model(**NEWER_SHAPES[folder.name], eos_token_id=words.eos_token_id)
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        words.save_pretrained(folder)
    return str(folder)
