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
    """Returns peft's name for an adapter number. Users' names may hold characters that a module's cannot."""
    return f"adapter_{number}" if number else "__base__"


def without_peft(model: Model) -> Model:
    """Returns the transformers model inside a PeftModel, or any other model as it is."""
    if hasattr(model, "get_base_model"):
        return model.get_base_model()
    return model


def add_adapters(base: Model, adapters: Adapters, merge: bool) -> Model:
    """Returns the model with all its adapters. With `merge`, its own is added to the weights if it can be."""
    if not adapters.all():
        return base
    from peft import get_peft_model

    has_grown = _fit_vocabulary(base, adapters)
    shared_weights = base.state_dict() if adapters.selectable else {}
    first = adapters.all()[0]
    model = get_peft_model(base, _load_peft_config(first), adapter_name(1))
    for number, adapter in enumerate(adapters.all(), 1):
        if number > 1:
            model.add_adapter(adapter_name(number), _load_peft_config(adapter))
        _load_tensors(model, adapter, adapter_name(number), shared_weights)
    if has_grown and any(layer.weight.isnan().any() for layer in _embedding_and_head(base)):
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


def _load_peft_config(adapter: Adapter) -> Any:
    """Loads an adapter's config. Raises LoadError for an option that this peft would silently leave out."""
    import peft

    config_class = peft.PEFT_TYPE_TO_CONFIG_MAPPING.get(adapter.config.get("peft_type"))
    if config_class is None:
        unknown = ["peft_type"]
    else:
        known = {field.name for field in fields(config_class)}
        unknown = [key for key in adapter.extra_options() if key not in known]
    if unknown:
        key = unknown[0]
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
    """Loads an adapter's tensors into `model` under peft's `name`. Raises LoadError for a mismatch.

    `shared_weights` are the base's own, where other adapters use them too. It may not change those.
    """
    from peft import set_peft_model_state_dict
    from peft.utils import ModulesToSaveWrapper

    copied_modules = tuple(
        f"{path}."
        for path, module in model.named_modules()
        if isinstance(module, ModulesToSaveWrapper) and name in module.modules_to_save
    )
    tensors = {}
    for key in adapter.checkpoint.shapes:
        tensor = adapter.checkpoint.read(key)
        shared = shared_weights.get(key.removeprefix(PEFT_PREFIX).replace(".base_layer.", "."))
        if shared is None or key.startswith(copied_modules):
            tensors[key] = tensor
        elif not _has_same_values(tensor, shared):
            raise LoadError(
                f"The adapter in {adapter.folder} replaces its base's {key.removeprefix(PEFT_PREFIX)}, which "
                "other requests use too. Serve it alone, as MODEL."
            )

    report = set_peft_model_state_dict(model, tensors, name)
    # Beside a module that it saved whole, peft may write the same weights under its wrapper's names.
    unused = [
        key for key in report.unexpected_keys if not (key.startswith(copied_modules) or is_leftover(key, {}))
    ]
    if unused:
        raise LoadError(
            f"The adapter in {adapter.folder} holds {some_of(_saved_names(unused, name))}, for which its "
            f"base and its {ADAPTER_CONFIG} have no place. Set base_model to the model it was trained on."
        )
    prefix = model.base_model.prefix  # such as "lora_"
    missing = [key for key in report.missing_keys if prefix in key and f".{name}." in f"{key}."]
    if missing:
        raise adapter.missing_weights_error(_saved_names(missing, name))


def _saved_names(keys: list[str], name: str) -> list[str]:
    """Returns peft's keys of the adapter `name` as a user knows them, without peft's prefix or that name."""
    return [key.removeprefix(PEFT_PREFIX).replace(f".{name}", "") for key in keys]


def _has_same_values(saved: Tensor, held: Tensor) -> bool:
    """Returns whether two tensors are equal in the narrower of their types. Training's may differ."""
    if saved.shape != held.shape:
        return False
    narrower = min(saved.dtype, held.dtype, key=lambda dtype: dtype.itemsize)
    return torch.equal(saved.to(narrower), held.to("cpu", narrower))


def _embedding_and_head(model: Model) -> tuple[Any, Any]:
    """Returns the model's token embeddings and its output layer."""
    return model.get_input_embeddings(), model.get_output_embeddings()


def _fit_vocabulary(model: Model, adapters: Adapters) -> bool:
    """Resizes the embeddings to those that an adapter saved. Returns True if that added rows.

    New rows are NaN, so that any which the adapter does not fill can be found.
    """
    embeddings = _embedding_and_head(model)
    vocab_size: int = embeddings[0].num_embeddings
    names = [name for name, module in model.named_modules() if module in embeddings]
    suffixes = ("weight", "base_layer.weight", "modules_to_save.weight", "token_adapter.base_layer.weight")
    keys = [f"{PEFT_PREFIX}{name}.{suffix}" for name in names for suffix in suffixes]
    saved_sizes = {
        adapter.checkpoint.shapes[key][0]
        for adapter in adapters.all()
        for key in keys
        if key in adapter.checkpoint.shapes
    }
    if saved_sizes <= {vocab_size}:
        return False
    if adapters.selectable:
        raise LoadError(
            "An adapter that changes the vocabulary cannot share a base. Serve it alone, as MODEL."
        )
    model.resize_token_embeddings(max(saved_sizes), mean_resizing=False)
    for layer in _embedding_and_head(model):
        layer.weight[vocab_size:] = torch.nan
    return max(saved_sizes) > vocab_size
