"""The families that have a tuned runner. To add one, write its file in `families/` and its line here."""

import importlib
from typing import Any

# A config's model_type, and its class in `families/`. Named as text, since a deployment has no use for torch.
FAMILIES = {
    **dict.fromkeys(["llama", "mistral", "qwen2", "qwen3"], "llama.Llama"),
    **dict.fromkeys(["mpt"], "mpt.Mpt"),
    **dict.fromkeys(["t5", "mt5"], "t5.T5"),
}


def family_of(model_type: str) -> Any:
    """A class that is made from a config and its Weights, and raises UnsupportedError for an option it lacks.

    It has `heads`, `cache_layers` and `decode(ops)`, and for a seq2seq model `encode(ops)`.
    """
    module, name = FAMILIES[model_type].split(".")
    return getattr(importlib.import_module(f"sagegen.models.families.{module}"), name)
