"""What a model takes in memory, from its config alone. A deployment sizes instances by it, without torch."""

from collections.abc import Mapping
from typing import Any

T5_TYPES = ("t5", "mt5")
LLAMA_TYPES = ("llama", "mistral", "qwen2", "qwen3")
TUNED_TYPES = (*T5_TYPES, *LLAMA_TYPES, "mpt")
QUANTIZED_BYTES = {"int8": 1.07, "nf4": 0.57}  # a weight, scales included
GENERAL_CACHE_COPIES = 3  # a step of the general runner holds the old batch, the regrouped one and the new
SAMPLER_ROWS = 32  # that are sorted at once, in float64


def sampler_bytes(rows: int, vocabulary: int) -> int:
    """The most that choosing tokens takes beside the logits."""
    return (12 * rows + 80 * min(rows, SAMPLER_ROWS)) * vocabulary


def cache_numbers(config: Mapping[str, Any], window: int) -> int:
    """The keys and values of one request that fills the window."""
    layers = first_figure(config, "num_decoder_layers", "decoder_layers", "num_hidden_layers", "num_layers",
                          "n_layer", "n_layers", default=32)  # fmt: skip
    heads = first_figure(
        config, "num_attention_heads", "decoder_attention_heads", "num_heads", "n_head", "n_heads"
    )
    hidden = first_figure(config, "hidden_size", "d_model", "n_embd", "n_embed", default=4096)
    head_size = first_figure(config, "head_dim", "d_kv", default=hidden // heads)
    key_heads = first_figure(config, "num_key_value_heads", default=1 if config.get("multi_query") else heads)
    # A seq2seq decoder also keeps keys and values for the encoder's output.
    return 2 * layers * key_heads * head_size * window * (2 if config.get("is_encoder_decoder") else 1)


def first_figure(config: Mapping[str, Any], *keys: str, default: int = 1) -> int:
    """Architectures spell the same figure differently, and some nest it."""
    config = {**config, **(config.get("text_config") or {})}
    return next((config[key] for key in keys if isinstance(config.get(key), int) and config[key]), default)
