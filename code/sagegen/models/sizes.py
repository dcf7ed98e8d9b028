"""The one reader of the sizes in a model's config, which architectures spell differently. Needs no torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import prod
from typing import Any

WINDOW_KEYS = ("max_position_embeddings", "max_seq_len", "max_sequence_length", "seq_length")

# The first key that a config has wins. A decoder's come first, as BART's shared names are its encoder's.
_LAYER_KEYS = (
    "num_decoder_layers",
    "decoder_layers",
    "num_hidden_layers",
    "num_layers",
    "n_layer",
    "n_layers",
)
_ENCODER_LAYER_KEYS = ("encoder_layers", "num_hidden_layers", "num_layers")
_HIDDEN_SIZE_KEYS = ("hidden_size", "d_model", "n_embd", "n_embed")
_HEAD_KEYS = ("decoder_attention_heads", "num_attention_heads", "num_heads", "n_head", "n_heads")
_HEAD_SIZE_KEYS = ("head_dim", "d_kv")
_FFN_SIZE_KEYS = ("d_ff", "decoder_ffn_dim", "intermediate_size", "ffn_dim", "n_inner", "ffn_hidden_size")

# What configs call a layer with recurrent state, and one that is only an MLP.
_RECURRENT_LAYERS = ("linear_attention", "conv", "mamba", "M")
_MLP_LAYERS = ("mlp", "moe", "-", "E")

# Their positions start after the row of the padding token, and their configs count the rows before too.
_LIKE_ROBERTA = (
    "camembert", "data2vec-text", "roberta", "roberta-prelayernorm", "xlm-roberta", "xlm-roberta-xl", "xmod",
)  # fmt: skip

# A config that names no layers or no width is taken for that of a model of 7 billion parameters.
_ASSUMED_LAYERS = 32
_ASSUMED_HIDDEN_SIZE = 4096

# What transformers' class supplies, by model_type, where a config.json leaves it out.
_CLASS_DEFAULTS: dict[str, dict[str, int]] = {
    "falcon": {"multi_query": True},
    "gpt_bigcode": {"multi_query": True},
    "gemma3_text": {
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "vocab_size": 262_208,
    },
}


@dataclass(frozen=True)
class ModelSizes:
    """The sizes of the part of a model that generates: a seq2seq model's decoder, or a language model."""

    num_layers: int
    hidden_size: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    # These are 0 where the config does not state them.
    ffn_size: int
    vocab_size: int
    max_positions: int
    num_encoder_layers: int = 0
    max_encoder_positions: int = 0
    num_layers_without_kv: int = 0  # they are recurrent, have no mixer, or read an earlier layer's keys
    state_numbers: int = 0  # of one sequence's recurrent state, in all layers

    @property
    def kv_numbers_per_token(self) -> int:
        """Returns how many numbers one token adds to the KV cache: its keys and values in all layers."""
        return 2 * (self.num_layers - self.num_layers_without_kv) * self.num_kv_heads * self.head_size


def read_sizes(config: Mapping[str, Any]) -> ModelSizes:
    """Reads the sizes from the contents of a config.json, or from transformers' reading of that file."""
    decoder = decoder_config(config)
    hidden_size = _first_size(decoder, *_HIDDEN_SIZE_KEYS) or _ASSUMED_HIDDEN_SIZE
    num_heads = _first_size(decoder, *_HEAD_KEYS) or 1

    if config.get("is_encoder_decoder"):
        max_positions = _seq2seq_positions(config, "decoder")
        max_encoder_positions = _seq2seq_positions(config, "encoder")
        num_encoder_layers = _first_size(_with_nested(config, "encoder"), *_ENCODER_LAYER_KEYS)
    else:
        max_positions = _first_size(decoder, *WINDOW_KEYS, "n_positions", "context_length")
        if max_positions and decoder.get("model_type") in _LIKE_ROBERTA:
            max_positions -= _first_size(decoder, "pad_token_id") + 1
        max_encoder_positions = 0
        num_encoder_layers = 0

    layer_types = _layer_types(decoder)
    num_recurrent = sum(layer_type in _RECURRENT_LAYERS for layer_type in layer_types)
    num_mlps = sum(layer_type in _MLP_LAYERS for layer_type in layer_types)
    all_heads = [layer_heads(decoder, index) for index in range(len(layer_types) or 1)]
    num_kv_heads, head_size = max(all_heads, key=prod)  # every layer of the KV cache has room for the widest
    return ModelSizes(
        num_layers=_first_size(decoder, *_LAYER_KEYS) or len(layer_types) or _ASSUMED_LAYERS,
        hidden_size=hidden_size,
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_size=head_size,
        ffn_size=_first_size(decoder, *_FFN_SIZE_KEYS),
        vocab_size=_first_size(decoder, "vocab_size"),
        max_positions=max_positions,
        num_encoder_layers=num_encoder_layers,
        max_encoder_positions=max_encoder_positions,
        num_layers_without_kv=num_recurrent + num_mlps + _first_size(decoder, "num_kv_shared_layers"),
        state_numbers=num_recurrent * _state_numbers(decoder, hidden_size),
    )


def layer_heads(decoder: Mapping[str, Any], index: int) -> tuple[int, int]:
    """Returns the number and the size of a layer's heads of keys. In Gemma 4 they differ among layers."""
    own = dict(decoder)
    by_layer = decoder.get("per_layer_config")
    if isinstance(by_layer, Mapping):
        for number, overrides in by_layer.items():
            if str(number).lstrip("0") == str(index).lstrip("0") and isinstance(overrides, Mapping):
                own |= overrides
    elif _first_size(own, "global_head_dim") and _layer_types(own)[index : index + 1] == ["full_attention"]:
        own["head_dim"] = own["global_head_dim"]
        if own.get("attention_k_eq_v"):
            own["num_key_value_heads"] = _first_size(own, "num_global_key_value_heads", "num_key_value_heads")
    num_heads = _first_size(own, *_HEAD_KEYS) or 1
    hidden_size = _first_size(own, *_HIDDEN_SIZE_KEYS) or _ASSUMED_HIDDEN_SIZE
    return _count_kv_heads(own, num_heads), _first_size(own, *_HEAD_SIZE_KEYS) or hidden_size // num_heads


def decoder_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the config as one flat table, in which a nested language model's or decoder's keys win."""
    flat = _with_nested(_with_nested(config, "text_config"), "decoder")
    return _CLASS_DEFAULTS.get(str(flat.get("model_type")), {}) | flat


def _with_nested(config: Mapping[str, Any], part: str) -> dict[str, Any]:
    """Returns the config with the keys of its nested config `part`, if it has one, in place of its own."""
    nested = config.get(part)
    if isinstance(nested, Mapping):
        return {**config, **nested}
    return dict(config)


def _layer_types(config: Mapping[str, Any]) -> list[str]:
    """Returns each layer's kind, in the config's own words, or nothing if it does not list them."""
    for key in ("layer_types", "layers_block_type", "hybrid_override_pattern"):
        if isinstance(config.get(key), list | str):
            return list(config[key])
    if isinstance(config.get("full_attn_idxs"), list):  # the first LFM2
        layers = range(_first_size(config, *_LAYER_KEYS))
        return ["full_attention" if index in config["full_attn_idxs"] else "conv" for index in layers]
    return []


def _state_numbers(config: Mapping[str, Any], hidden_size: int) -> int:
    """Returns the state of one recurrent layer: gated delta-net, a short convolution, or else Mamba."""

    def size(*keys: str) -> int:
        return _first_size(config, *keys)

    if size("linear_num_value_heads"):
        values = size("linear_num_value_heads") * size("linear_value_head_dim")
        channels = 2 * size("linear_num_key_heads") * size("linear_key_head_dim") + values
        return values * size("linear_key_head_dim") + channels * (size("linear_conv_kernel_dim") - 1)
    if size("conv_L_cache"):
        return hidden_size * (size("conv_L_cache") - 1)
    width = size("mamba_num_heads") * size("mamba_head_dim") or size("mamba_expand", "expand") * hidden_size
    state_size = size("mamba_d_state", "ssm_state_size", "state_size")
    channels = width + 2 * size("mamba_n_groups", "n_groups") * state_size
    return width * state_size + channels * size("mamba_d_conv", "conv_kernel")


def _count_kv_heads(config: Mapping[str, Any], num_heads: int) -> int:
    """Returns the heads of keys and values in a layer. Several heads of queries may share each."""
    if config.get("new_decoder_architecture"):  # Falcon-40B, which sets multi_query and ignores it
        return _first_size(config, "num_kv_heads") or num_heads
    stated = _first_size(config, "num_key_value_heads")
    if stated:
        return stated
    if config.get("multi_query"):  # Falcon-7B, which is saved with a num_kv_heads of 71 and ignores it
        return 1
    if config.get("model_type") == "dbrx":  # MPT may have this key too, but transformers ignores it there
        return _first_size(_with_nested(config, "attn_config"), "kv_n_heads") or 1
    return _first_size(config, "num_kv_heads") or num_heads


def _seq2seq_positions(config: Mapping[str, Any], side: str) -> int:
    """Returns the most positions of the "encoder" or the "decoder", or 0 if it has no limit."""
    keys = (f"max_{side}_position_embeddings", *WINDOW_KEYS)
    nested = config.get(side)
    if isinstance(nested, Mapping):
        return _first_size(nested, *keys, "n_positions")
    return _first_size(config, *keys)  # T5's n_positions limits nothing


def _first_size(config: Mapping[str, Any], *keys: str) -> int:
    """Returns the first positive whole number that the config has under one of `keys`, or else 0."""
    for key in keys:
        value = config.get(key)
        if isinstance(value, int) and value > 0:
            return value
    return 0
