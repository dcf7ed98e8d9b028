"""The hand-written families. To add one, write its file in `families/` and its line here."""

import importlib
from typing import Any

# A config's model_type, and its class in `families/`. Named as text, since a deployment has no use for torch.
SCRIPT_FAMILIES = {  # these also take over a model that a script has loaded
    "llama": "llama.Llama",
    "mistral": "llama.Mistral",
    "phi3": "llama.Phi3",
    "qwen2": "qwen.Qwen2",
    "qwen3": "qwen.Qwen3",
    "gemma": "gemma.Gemma",
    "gemma2": "gemma.Gemma2",
    **dict.fromkeys(["gemma3", "gemma3_text"], "gemma.Gemma3"),
    "gpt2": "gpt.Gpt2",
    "gptj": "gpt.GptJ",
    "gpt_neox": "gpt.GptNeoX",
    "opt": "gpt.Opt",
    "bloom": "gpt.Bloom",
    "falcon": "gpt.Falcon",
    "mpt": "mpt.Mpt",
    **dict.fromkeys(["bart", "mbart", "marian", "m2m_100", "pegasus"], "bart.Bart"),
    **dict.fromkeys(["t5", "mt5"], "t5.T5"),
}
FAMILIES = SCRIPT_FAMILIES | {
    "qwen3_moe": "qwen.Qwen3Moe",
    **dict.fromkeys(["qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"], "qwen.Qwen3_5"),
    **dict.fromkeys(["gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text"], "gemma4.Gemma4"),
    "lfm2": "lfm2.Lfm2",
    "gpt_oss": "gpt_oss.GptOss",
    "umt5": "t5.T5",
    "t5gemma": "t5gemma.T5Gemma",
    "t5gemma2": "t5gemma2.T5Gemma2",
}


def family_of(model_type: str) -> Any:
    """Imports and returns the class that implements a model_type on the tuned runner.

    That class is made from a config and its Weights, and raises UnsupportedError for an option that it lacks.
    It has `cache`, which is a CacheShape, and `decode(ops)`, and for a seq2seq model `encode(ops)`.
    """
    module, name = FAMILIES[model_type].split(".")
    return getattr(importlib.import_module(f"sagegen.models.families.{module}"), name)
