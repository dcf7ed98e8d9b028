"""PEFT adapters: what kind each is, and a plain LoRA's matrices."""

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sagegen.errors import LoadError, quote
from sagegen.models.checkpoint import Checkpoint
from sagegen.models.lora_targets import is_targeted
from sagegen.models.tensor_names import some_of, without_wrappers
from sagegen.sources import Source
from sagegen.sources.files import ADAPTER_CONFIG, read_json
from sagegen.sources.weight_files import ADAPTER_WEIGHTS, MODEL_WEIGHTS

Shape = tuple[int, int]  # a linear layer's outputs and inputs
# By layer, `down` [rank, inputs] and scaled `up` [rank, outputs]: its weight gains up.T @ down.
Updates = Mapping[str, tuple[Tensor, Tensor]]

PEFT_PREFIX = "base_model.model."
_LORA_TENSOR = re.compile(r"base_model\.model\.(.+)\.lora_[AB]\.weight")
# Keys of a plain LoRA, and those that only say how an adapter was trained.
_PLAIN_KEYS = {
    "auto_mapping", "base_model_name_or_path", "eva_config", "exclude_modules", "fan_in_fan_out",
    "inference_mode", "layers_pattern", "layers_to_transform", "lora_alpha", "lora_dropout", "lora_dtype",
    "lorap_emb_lr", "lorap_lr_ratio", "megatron_core", "merge_weights", "peft_type", "peft_version",
    "qalora_group_size", "r", "revision", "runtime_config", "target_modules", "task_type", "use_rslora",
}  # fmt: skip
_PLAIN_VALUES = {"bias": ("none",), "init_lora_weights": (True, "gaussian", "eva", "orthogonal")}
_STARTS_THAT_CHANGE_THE_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")
_OPTIONS_THAT_CHANGE_THE_BASE = ("layer_replication", "kasa_config")
_PEFT_DEFAULT = 8  # of both r and lora_alpha


def _as_peft_saves(name: str) -> str:
    """Returns a tensor's name as peft saves it: without training's wrappers, or the adapter's own name."""
    name = re.sub(r"(\.lora_\w+)\.default\b", r"\1", without_wrappers(name))
    if name.startswith("base_model."):
        return name
    return PEFT_PREFIX + name


class Adapter:
    """A PEFT adapter's folder: its config, and its tensors, which are read when they are asked for."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config: dict[str, Any] = read_json(folder / ADAPTER_CONFIG)
        self.checkpoint = Checkpoint(folder, ADAPTER_WEIGHTS, _as_peft_saves)
        if not self.numbers():
            raise LoadError(
                f"The adapter in {folder} holds no tensors, or only empty ones. Save it again with peft's "
                "save_pretrained, after gathering its weights if training sharded them."
            )
        self.kind = str(self.config.get("peft_type"))
        if self.config.get("use_dora"):
            self.kind = "DORA"
        # These add virtual tokens, or switch on partway through a prompt.
        if self.config.get("num_virtual_tokens") or self.config.get("alora_invocation_tokens"):
            kind = "an activated LoRA" if self.kind == "LORA" else f"a {self.kind} adapter"
            raise LoadError(f"{folder} is {kind}, which sagegen does not serve. LoRA, DoRA and IA3 work.")

    @classmethod
    def to_add(cls, folder: Path) -> "Adapter":
        """Opens an adapter to add to a running model. Raises LoadError unless it is a plain LoRA.

        A caller names the folder, so nothing is unpickled.
        """
        for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS[0]):
            if not (folder / name).is_file():
                raise LoadError(
                    f"{folder} has no {name}. Give a folder on the server with {ADAPTER_CONFIG} and "
                    f"{ADAPTER_WEIGHTS[0]}, as peft's save_pretrained leaves them."
                )
        model_files = [name for name in MODEL_WEIGHTS if (folder / name).exists()]
        if model_files:
            raise LoadError(
                f"{folder} holds a model's {model_files[0]} too. Move the adapter to a folder of its own."
            )
        adapter = cls(folder)
        adapter.check_can_share_base()
        feature = adapter.beyond_plain_lora()
        if feature:
            raise LoadError(
                f"The adapter in {folder} has {quote(feature)}, and only a plain LoRA can be added to a "
                "running model. Give it at the start, with --adapter."
            )
        return adapter

    def extra_options(self) -> list[str]:
        """Returns the keys that its config sets beyond a plain LoRA's."""
        return [
            key
            for key, value in self.config.items()
            if value and key not in _PLAIN_KEYS and value not in _PLAIN_VALUES.get(key, ())
        ]

    def beyond_plain_lora(self) -> str | None:
        """Returns the first feature that it has beyond low-rank updates to linear layers, or None."""
        if self.kind != "LORA":
            return self.kind
        options = self.extra_options()
        if options:
            return options[0]
        return next((name for name in self.checkpoint.shapes if not _LORA_TENSOR.fullmatch(name)), None)

    def check_can_share_base(self) -> None:
        """Raises LoadError if serving it would change the answers of the base, or of other adapters."""
        reason = self._why_not_shared()
        if reason:
            raise LoadError(f"{self.folder} {reason}. Serve it alone, as MODEL.")

    def _why_not_shared(self) -> str | None:
        """Returns why it cannot share its base with other adapters, or None if it can."""
        if self.kind != "LORA":
            return f"is a {self.kind} adapter, and only LoRA adapters can share a base"
        start = self.config.get("init_lora_weights")
        if str(start).lower().startswith(_STARTS_THAT_CHANGE_THE_BASE):
            return f'changes its base\'s weights as it loads (init_lora_weights is "{start}")'
        for key in _OPTIONS_THAT_CHANGE_THE_BASE:
            if self.config.get(key):
                return f"changes its base as it loads ({key} is set)"
        bias = self.config.get("bias", "none")
        if bias != "none":
            return f'replaces its base\'s biases (bias is "{bias}")'
        return None

    def modules(self) -> set[str]:
        """Returns the names of the layers that it has LoRA matrices for."""
        matches = map(_LORA_TENSOR.fullmatch, self.checkpoint.shapes)
        return {match[1] for match in matches if match}

    def numbers(self) -> int:
        """Returns how many numbers its tensors hold in all."""
        return sum(map(math.prod, self.checkpoint.shapes.values()))

    def check_complete(self, layers: Collection[str]) -> None:
        """Raises LoadError unless it updates each of the base's linear `layers` that its config targets."""
        updated = self.modules()
        config = dict(self.config)
        if not config.get("target_modules"):  # peft's default takes the same layers in every block
            config["target_modules"] = list({module.rpartition(".")[2] for module in updated})
        try:
            missing = [module for module in layers if is_targeted(module, config) and module not in updated]
        except (re.error, TypeError) as error:
            raise LoadError(
                f"{self.folder / ADAPTER_CONFIG}: target_modules, exclude_modules, layers_to_transform or "
                f"layers_pattern cannot be read ({error})."
            ) from None
        if missing:
            raise self.missing_weights_error(missing)

    def missing_weights_error(self, missing: Collection[str]) -> LoadError:
        """Returns the error for layers that its config targets, and its file has no weights for."""
        return LoadError(
            f"The adapter in {self.folder} lacks the weights for {some_of(missing)}, which its "
            f"{ADAPTER_CONFIG} targets. Set base_model to the model it was trained on, or save the adapter "
            "again. If those layers were not trained, leave them out with target_modules or "
            "layers_to_transform."
        )

    def updates(self, shapes: Mapping[str, Shape], dtype: torch.dtype) -> Updates:
        """Reads and checks all its updates, for a base with these linear layers that computes in `dtype`."""
        unknown = self.modules() - shapes.keys()
        if unknown:
            raise LoadError(
                f"The adapter in {self.folder} does not fit its base: it changes {quote(min(unknown))}, "
                "which is no linear layer that can be updated here. Use the model it was trained on."
            )
        self.check_complete(shapes)
        updates = self.read_updates(shapes)
        for module, pair in updates.items():
            # In a batch, zero times infinity would reach other adapters' rows.
            if not all(matrix.to(dtype).isfinite().all() for matrix in pair):
                raise LoadError(f"The adapter in {self.folder} is not finite in {dtype}, at {module}.")
        return updates

    def read_updates(self, shapes: Mapping[str, Shape]) -> Updates:
        """Reads its updates to those of these layers that it changes."""
        updates = {}
        for module, shape in shapes.items():
            update = self.read_update(module, shape)
            if update:
                updates[module] = update
        return updates

    def read_update(self, module: str, shape: Shape) -> tuple[Tensor, Tensor] | None:
        """Reads its `down` and scaled `up` matrices for one layer. Returns None if it has none there."""
        names = [f"{PEFT_PREFIX}{module}.lora_{half}.weight" for half in "AB"]
        if not any(name in self.checkpoint.shapes for name in names):
            return None
        rank = self.config.get("r", _PEFT_DEFAULT)
        alpha = self.config.get("lora_alpha", _PEFT_DEFAULT)
        if not (isinstance(rank, int) and rank > 0 and isinstance(alpha, int | float)):
            raise LoadError(
                f"{self.folder / ADAPTER_CONFIG}: r must be a whole number above 0 and lora_alpha a number; "
                f"got {quote(rank)} and {quote(alpha)}."
            )
        found = [self.checkpoint.shapes.get(name) for name in names]
        outputs, inputs = shape
        if found != [(rank, inputs), (outputs, rank)]:
            raise LoadError(
                f"The adapter in {self.folder} does not fit its base: {module} is {shape}, and its rank "
                f"{rank} matrices are {found[0]} and {found[1]}. "
                "Set base_model to the model it was trained on."
            )
        down, up = (self.checkpoint.read(name).to(torch.float32, copy=True) for name in names)  # not mapped
        divisor = math.sqrt(rank) if self.config.get("use_rslora") else rank
        return down, up.T * alpha / divisor


@dataclass(frozen=True)
class Adapters:
    """Either one adapter that is part of the model, or several that each request chooses from."""

    merged: Adapter | None
    selectable: list[Adapter]  # adapter number n is selectable[n - 1]; 0 is the base
    numbers: dict[str | None, int]  # by the name that a request gives, if it gives one

    @classmethod
    def of(cls, source: Source) -> "Adapters":
        """Opens and numbers the adapters that come with a model."""
        if (source.weights / ADAPTER_CONFIG).exists():  # the adapter may be merged already, or not
            raise LoadError(
                f"{source.weights} holds both a model and an adapter. "
                "Move the adapter to a folder of its own."
            )
        model_adapter = Adapter(source.adapter) if source.adapter else None
        if not source.adapters:
            return cls(merged=model_adapter, selectable=[], numbers={None: 0})

        selectable = [Adapter(folder) for folder in source.adapters.values()]
        numbers: dict[str | None, int] = {None: 0}
        numbers.update({name: number for number, name in enumerate(source.adapters, 1)})
        # Named adapters were trained on the bare base, so MODEL's own adapter cannot be merged into it.
        if model_adapter:
            selectable.append(model_adapter)
            numbers[None] = len(selectable)
        for adapter in selectable:
            adapter.check_can_share_base()
        return cls(merged=None, selectable=selectable, numbers=numbers)

    def unmerged(self) -> "Adapters":
        """Returns adapters that give the same answers, but leave the base's weights as they are."""
        if not self.merged:
            return self
        return Adapters(merged=None, selectable=[self.merged], numbers={None: 1})

    def all(self) -> list[Adapter]:
        """Returns the merged adapter, or else those that requests choose from."""
        return [self.merged] if self.merged else self.selectable
