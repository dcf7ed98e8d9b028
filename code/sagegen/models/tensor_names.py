"""What a saved tensor's name means: what training's wrappers added, and whether it may go unused."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

# What torch.compile, FSDP, activation checkpointing and DistributedDataParallel add to a name.
WRAPPERS = (r"_orig_mod\.", r"_fsdp_wrapped_module\.", r"_checkpoint_wrapped_module\.", r"^module\.")

_LEFTOVERS = (
    # Masks, tables of positions and markers, which older code saved and today's computes.
    r"\.(inv_freq|cos_cached|sin_cached|position_ids|masked_bias|causal_mask|_float_tensor|_extra_state)$",
    r"\.(attn|attention|crossattention)\.bias$",
    r"\.(attn\.embed_positions|embed_positions\.weights)$",
    r"\.(encoder|decoder)\.version$",
    # The first T5 checkpoints have this bias, which T5 never used.
    r"\.EncDecAttention\.relative_attention_bias\.weight$",
    # Scales for rounding activations and the KV cache, which stay unrounded here.
    r"\.(input|output|activation|q|k|v|kv|prob)_(scale|scale_ub|zero_point)$",
    r"\.(weight_shape|weight_format)$",
    # Heads beside the one that generates: for rewards in training, for drafts, and BERT's for sentences.
    r"\.(v_head|value_head|mtp|mtp_layers|medusa_head|multiple_choice_head|pooler|seq_relationship)\.",
    # The parts that see or hear.
    r"\.(vision_\w+|visual|image_\w+|audio_\w+|embed_vision|embed_audio|multi_modal_projector|mm_\w+)\b",
)
_LEFTOVER = re.compile("|".join(_LEFTOVERS))
_LAYER_NUMBER = re.compile(r"\.(?:layers|layer|h|block|blocks)\.(\d+)\.")


def without_wrappers(name: str) -> str:
    """Returns a tensor's name without the prefixes that training's wrappers added."""
    for wrapper in WRAPPERS:
        name = re.sub(wrapper, "", name)
    return name


def layer_number(name: str) -> int | None:
    """Returns the index of the layer that a tensor belongs to, or None if it is outside the layers."""
    found = _LAYER_NUMBER.search(f".{name}")
    return int(found[1]) if found else None


def is_leftover(name: str, config: Mapping[str, Any]) -> bool:
    """Returns whether the model generates the same text without this tensor."""
    if "lora_" in name:
        return False
    if _LEFTOVER.search(f".{name}"):
        return True
    # Multi-token prediction saves its drafting layers after the model's own.
    text_config = config.get("text_config") or config
    num_layers = text_config.get("num_hidden_layers") or 0
    num_drafting = text_config.get("num_nextn_predict_layers") or text_config.get("num_mtp_layers") or 0
    return layer_number(name) in range(num_layers, num_layers + num_drafting)


def some_of(names: Iterable[str]) -> str:
    """Shortens names for a message: "'first' and 3 more"."""
    first, *others = sorted(names)
    shown = repr(first[:200])
    if not others:
        return shown
    return f"{shown} and {len(others):,} more"
