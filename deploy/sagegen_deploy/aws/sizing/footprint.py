"""How much memory a model will take, judged from its config and the headers of its files."""

import json
import math
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from sagegen.models.sizes import (
    GENERAL_CACHE_COPIES,
    QUANTIZED_BYTES,
    T5_TYPES,
    TUNED_TYPES,
    cache_numbers,
    first_figure,
)
from sagegen.settings import Settings
from sagegen.sources import Source, weight_files
from sagegen.sources.files import CONFIG, read_json

_DEFAULT_WINDOW = 2048
_DEFAULT_NEW_TOKENS = 256


@dataclass(frozen=True)
class Footprint:
    settings: Settings
    config: dict[str, Any]
    numbers: Counter[str]  # how many the checkpoint holds of each safetensors type, such as "BF16"
    adapter_bytes: int = 0

    @classmethod
    def of(cls, source: Source) -> Self:
        numbers: Counter[str] = Counter()
        for path in weight_files(source.weights):
            numbers += _count_safetensors(path) if path.suffix == ".safetensors" else _count_pickled(path)
        adapters = [folder for folder in (source.adapter, *source.adapters.values()) if folder]
        return cls(
            source.settings,
            read_json(source.weights / CONFIG) | source.settings.config,
            numbers,
            sum(path.stat().st_size for folder in adapters for path in folder.glob("adapter_model.*")),
        )

    @property
    def parameters(self) -> int:
        return self.numbers.total()

    @property
    def needs_bfloat16(self) -> bool:
        """Whether float16 would overflow, or is not what the settings ask for."""
        if self.settings.dtype != "auto":
            return self.settings.dtype == "bfloat16"
        return self.settings.quantize == "nf4" or "BF16" in self.numbers or self._type in T5_TYPES

    def weight_bytes(self, *, gpu: bool, own_model: bool = False) -> int:
        """`own_model` is for a script's model_fn, which is taken to load as transformers does."""
        tuned = self._tuned(gpu=gpu) and not own_model
        total = float(self.adapter_bytes)
        for kind, count in self.numbers.items():
            stored = _stored_width(kind)
            packed = kind not in ("F64", "F32", "F16", "BF16")  # quantized before it was saved
            total += count * (stored if packed else self._width(stored, gpu=gpu, tuned=tuned))
        return int(total)

    def cache_bytes(self, *, gpu: bool, own_model: bool = False) -> int:
        """The `cache_memory` setting, or else room for one request that fills the window."""
        if self.settings.cache_memory:
            return int(self.settings.cache_memory)
        copies = 1 if own_model or self._tuned(gpu=gpu) else GENERAL_CACHE_COPIES
        return copies * cache_numbers(self.config, self.window) * (2 if gpu else 4)

    @property
    def window(self) -> int:
        window = first_figure(
            self.config, "max_position_embeddings", "n_positions", "max_seq_len", default=_DEFAULT_WINDOW
        )
        if longest := self.settings.max_input_tokens:
            return min(window, longest + (self.settings.parameters.max_new_tokens or _DEFAULT_NEW_TOKENS))
        return window

    @property
    def _type(self) -> str:
        return str(self.config.get("model_type"))

    def _width(self, stored: float, *, gpu: bool, tuned: bool) -> float:
        if self.settings.quantize in QUANTIZED_BYTES:
            return QUANTIZED_BYTES[self.settings.quantize]
        if gpu:
            return 4 if self.settings.dtype == "float32" else 2
        return stored if tuned else 4  # the general runner widens a 16-bit checkpoint

    def _tuned(self, *, gpu: bool) -> bool:
        saved = self.config.get("quantization_config")
        if gpu or self.settings.demands_tuned_runner():
            readable = not saved or saved.get("load_in_4bit") or saved.get("load_in_8bit")
        else:
            readable = not saved and self.settings.quantize != "nf4"
        return self._type in TUNED_TYPES and self.settings.runner != "general" and bool(readable)


def _stored_width(kind: str) -> float:
    bits = re.search(r"\d+", kind)
    return int(bits[0]) / 8 if bits else 1  # BOOL


def _count_safetensors(path: Path) -> Counter[str]:
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    header.pop("__metadata__", None)
    numbers: Counter[str] = Counter()
    for tensor in header.values():
        numbers[tensor["dtype"]] += math.prod(tensor["shape"])
    return numbers


def _count_pickled(path: Path) -> Counter[str]:
    """Nothing is unpickled: the file opens with a listing that names its storage classes in plain text."""
    with path.open("rb") as file:
        listing = file.read(1 << 16)
    kind = "BF16" if b"BFloat16Storage" in listing else "F16" if b"HalfStorage" in listing else "F32"
    return Counter({kind: int(path.stat().st_size / _stored_width(kind))})
