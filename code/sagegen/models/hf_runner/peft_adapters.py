"""Loads a transformers model's adapters through peft, and checks that it took all of each."""

from dataclasses import fields
from typing import Any

import torch
from torch import Tensor

from sagegen.errors import LoadError, quote
from sagegen.models.lora import PEFT_PREFIX, Adapter, Adapters
from sagegen.models.tensor_names import is_leftover, some_of
from sagegen.sources.files import ADAPTER_CONFIG

Model = Any  # a PreTrainedModel or a PeftModel


def adapter_name(number: int) -> str:
    """peft's name for an adapter number. Users' names may hold characters that a module's cannot."""
    return f"adapter_{number}" if number else "__base__"


def add_adapters(base: Model, adapters: Adapters, merge: bool) -> Model:
    """Returns the model with all its adapters. With `merge`, its own is added to the weights if it can be."""
    if not adapters.all():
        return base
    from peft import get_peft_model

    has_grown = _fit_vocabulary(base, adapters)
    shared_weights = base.state_dict() if adapters.selectable else {}
    first = adapters.all()[0]
    model = get_peft_model(base, _peft_config(first), adapter_name(1))
    for number, adapter in enumerate(adapters.all(), 1):
        if number > 1:
            model.add_adapter(adapter_name(number), _peft_config(adapter))
        _load_tensors(model, adapter, adapter_name(number), shared_weights)
    if has_grown and any(layer.weight.isnan().any() for layer in _embeddings(base)):
        raise LoadError(
            f"The adapter in {first.folder} added tokens, but lacks their rows in the embeddings or the "
            "head. Save it again with save_embedding_layers=True."
        )

    # Merging into a head that is tied to the embeddings would change those too.
    touches_head = any(module.endswith("lm_head") for module in first.modules())
    touches_head |= any("lora_embedding" in name for name in first.checkpoint.shapes)
    if adapters.merged and merge and not touches_head:
        return model.merge_and_unload()
    return model


def _peft_config(adapter: Adapter) -> Any:
    """Raises LoadError for an option that this peft does not know, and would leave out."""
    import peft

    config_class = peft.PEFT_TYPE_TO_CONFIG_MAPPING.get(adapter.config.get("peft_type"))
    known = {field.name for field in fields(config_class)} if config_class else set()
    unknown = [key for key in adapter.options() if key not in known]
    if config_class is None or unknown:
        key = unknown[0] if config_class else "peft_type"
        raise LoadError(
            f"{adapter.folder / ADAPTER_CONFIG} sets {quote(key)} to {quote(adapter.config.get(key))}, "
            f"which peft {peft.__version__} does not know. Install the peft that trained it, or remove a key "
            "that only concerns training."
        )
    config = peft.PeftConfig.from_pretrained(str(adapter.folder))
    config.inference_mode = True
    config.base_model_name_or_path = None  # or peft warns that the base has moved
    return config


def _load_tensors(model: Model, adapter: Adapter, name: str, shared_weights: dict[str, Tensor]) -> None:
    """`shared_weights` are the base's own, where other adapters use them too."""
    from peft import set_peft_model_state_dict
    from peft.utils import ModulesToSaveWrapper

    own_copies = tuple(
        f"{path}."
        for path, module in model.named_modules()
        if isinstance(module, ModulesToSaveWrapper) and name in module.modules_to_save
    )
    tensors = {}
    for key in adapter.checkpoint.shapes:
        tensor = adapter.checkpoint.read(key)
        shared = shared_weights.get(key.removeprefix(PEFT_PREFIX).replace(".base_layer.", "."))
        if shared is None or key.startswith(own_copies):
            tensors[key] = tensor
        elif not _has_same_values(tensor, shared):
            raise LoadError(
                f"The adapter in {adapter.folder} replaces its base's {key.removeprefix(PEFT_PREFIX)}, which "
                "other requests use too. Serve it alone, as MODEL."
            )

    report = set_peft_model_state_dict(model, tensors, name)
    # Beside a module that it saved whole, peft may write the same weights under its wrapper's names.
    unused = [
        key for key in report.unexpected_keys if not (key.startswith(own_copies) or is_leftover(key, {}))
    ]
    if unused:
        raise LoadError(
            f"The adapter in {adapter.folder} holds {some_of(_as_saved(unused, name))}, for which its base "
            f"and its {ADAPTER_CONFIG} have no place. Set base_model to the model it was trained on."
        )
    kind = model.base_model.prefix  # such as "lora_"
    missing = [key for key in report.missing_keys if kind in key and f".{name}." in f"{key}."]
    if missing:
        raise adapter.incomplete(_as_saved(missing, name))


def _as_saved(keys: list[str], name: str) -> list[str]:
    return [key.removeprefix(PEFT_PREFIX).replace(f".{name}", "") for key in keys]


def _has_same_values(saved: Tensor, held: Tensor) -> bool:
    """Training may have held the base in a narrower or a wider type than this."""
    if saved.shape != held.shape:
        return False
    narrower = min(saved.dtype, held.dtype, key=lambda dtype: dtype.itemsize)
    return torch.equal(saved.to(narrower), held.to("cpu", narrower))


def _embeddings(model: Model) -> tuple[Any, Any]:
    return model.get_input_embeddings(), model.get_output_embeddings()


def _fit_vocabulary(model: Model, adapters: Adapters) -> bool:
    """Resizes the embeddings to those that an adapter saved. Returns True if that added rows.

    New rows are NaN, so that any which the adapter does not fill can be found.
    """
    embeddings = _embeddings(model)
    size: int = embeddings[0].num_embeddings
    names = [name for name, module in model.named_modules() if module in embeddings]
    suffixes = ("weight", "base_layer.weight", "modules_to_save.weight", "token_adapter.base_layer.weight")
    keys = [f"{PEFT_PREFIX}{name}.{suffix}" for name in names for suffix in suffixes]
    saved_sizes = {
        adapter.checkpoint.shapes[key][0]
        for adapter in adapters.all()
        for key in keys
        if key in adapter.checkpoint.shapes
    }
    if saved_sizes <= {size}:
        return False
    if adapters.selectable:
        raise LoadError(
            "An adapter that changes the vocabulary cannot share a base. Serve it alone, as MODEL."
        )
    model.resize_token_embeddings(max(saved_sizes), mean_resizing=False)
    for layer in _embeddings(model):
        layer.weight[size:] = torch.nan
    return max(saved_sizes) > size
