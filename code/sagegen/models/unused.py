"""Refuses a checkpoint that is not the model of its config, where loading would pass over the difference."""

from collections.abc import Iterable

from sagegen.errors import LoadError
from sagegen.models.checkpoint import Checkpoint
from sagegen.models.config import Config, as_mapping
from sagegen.models.tensor_names import is_leftover, layer_number, some_of
from sagegen.sources.files import CONFIG, read_json

_ALWAYS_TIED = ("t5", "mt5", "umt5", "longt5")  # by transformers, whatever their config says


def check_none_unused(checkpoint: Checkpoint, config: Config, unused: Iterable[str]) -> None:
    """Raises LoadError if a tensor that the model has no place for could have changed its answers."""
    values = as_mapping(config)
    lost = [name for name in unused if not (is_leftover(name, values) or _is_zero_bias(checkpoint, name))]
    if not lost:
        return
    adapter_tensors = [name for name in lost if "lora_" in name]
    if adapter_tensors:
        raise LoadError(
            f"The weights in {checkpoint.folder} hold a LoRA that was not merged: "
            f"{some_of(adapter_tensors)}. Save the result of peft's merge_and_unload(), or save the adapter "
            "alone and serve its folder."
        )
    options = "model_type"
    if any(layer_number(name) is not None for name in lost):
        options = "layers and biases"
    raise LoadError(
        f"The weights in {checkpoint.folder} hold {some_of(lost)}, for which the {config.model_type} model "
        f"of their config has no place. Correct the {options} in {CONFIG} or under [config]. If generating "
        "text needs no such tensor, load the model with transformers and save it again, which drops them."
    )


def check_head_saved(checkpoint: Checkpoint, config: Config) -> None:
    """Raises LoadError for an untied T5 that was saved without its head.

    It would be given its embeddings instead, and answer nonsense.
    """
    has_head = any(name.startswith("lm_head.") for name in checkpoint.shapes)
    if has_head or config.model_type not in _ALWAYS_TIED:
        return
    if read_json(checkpoint.folder / CONFIG).get("tie_word_embeddings") is False:
        raise LoadError(
            f"The weights in {checkpoint.folder} lack lm_head.weight, though their {CONFIG} sets "
            "tie_word_embeddings to false. Save the model again with its head."
        )


def _is_zero_bias(checkpoint: Checkpoint, name: str) -> bool:
    """Returns whether a tensor is a bias of zeros, which AutoGPTQ saves for every layer that has none."""
    return name.endswith(".bias") and name in checkpoint.shapes and not checkpoint.read(name).any()
