"""Which layers an adapter's config says it updates. These are peft's rules, which takes seconds to import."""

import re
from collections.abc import Mapping
from typing import Any

from sagegen.models.tensor_names import layer_number

HEADS = ("lm_head", "embed_out")
# A tied head goes by its embeddings' name.
_NOT_IN_ALL_LINEAR = (*HEADS, "shared", "embed_tokens", "embed_in", "wte", "word_embeddings")


def is_targeted(module: str, config: Mapping[str, Any]) -> bool:
    """Returns whether peft would give this linear layer an update, under an adapter's `config`."""
    targets = config.get("target_modules")
    if _matches(module, config.get("exclude_modules")):
        return False
    if targets == "all-linear":
        return not _matches(module, list(_NOT_IN_ALL_LINEAR))
    if not _matches(module, targets):
        return False

    layers = config.get("layers_to_transform")
    if layers in (None, []) or isinstance(targets, str) or module in (targets or ()):
        return True
    if isinstance(layers, int):
        layers = [layers]
    if not all(isinstance(number, int) for number in layers):
        raise TypeError("layers are given as whole numbers")
    return _layer_index(module, config.get("layers_pattern")) in layers


def _matches(module: str, names: str | list[str] | None) -> bool:
    """Returns whether `names` picks the module. Text is a regex for its whole name; a list holds endings."""
    if isinstance(names, str):
        return re.fullmatch(names, module) is not None
    return any(f".{module}".endswith(f".{name}") for name in names or ())


def _layer_index(module: str, list_names: str | list[str] | None) -> int | None:
    """Returns the module's index in the first of these lists of layers that holds it, or None."""
    if not list_names:
        return layer_number(module)
    if isinstance(list_names, str):
        list_names = [list_names]
    for name in list_names:
        found = re.search(rf"\.(?:{name})\.(?P<number>\d+)\.", f".{module}")
        if found:
            return int(found["number"])
    return None
