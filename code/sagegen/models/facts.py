"""What a model's config and the headers of its files say of its size and its window. Needs no torch."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from sagegen.models.quantization.schemes import Scheme, scheme_of
from sagegen.settings import Settings
from sagegen.sources import Source
from sagegen.sources.files import CONFIG, read_json
from sagegen.sources.weight_files import read_header, weight_files

WINDOW_KEYS = ("max_position_embeddings", "max_seq_len", "max_sequence_length", "seq_length")
_UNLIMITED_WINDOW = 4096  # for models whose positions have no end, such as T5's
_SCALES = re.compile(r"\.(scales|SCB|weight\.absmax|weight_scale|weight_scale_inv)$")


@dataclass(frozen=True)
class Window:
    """The most tokens of a prompt, and of the decoder's sequence (which for a causal model includes it)."""

    prompt: int
    decoder: int


@dataclass(frozen=True)
class ModelFacts:
    config: Mapping[str, Any]
    numbers: Counter[str]  # how many the checkpoint holds of each safetensors type, such as "BF16", or "Q4"
    adapter_bytes: int = 0
    scheme: Scheme | None = None  # of a checkpoint that was saved quantized

    @classmethod
    def of(cls, source: Source, config: Mapping[str, Any] | None = None) -> Self:
        """`config` is transformers' reading of the file, which adds its class's defaults."""
        adapters = [folder for folder in (source.adapter, *source.adapters.values()) if folder]
        config = config or read_json(source.weights / CONFIG) | source.settings.config
        tensors = {name: one for file in weight_files(source.weights) for name, one in _tensors(file).items()}
        scheme = scheme_of(config, tensors)
        return cls(
            config,
            _count_numbers(tensors, scheme),
            sum(path.stat().st_size for folder in adapters for path in folder.glob("adapter_model.*")),
            scheme,
        )

    @property
    def type(self) -> str:
        return str(self.config.get("model_type"))

    @property
    def seq2seq(self) -> bool:
        return bool(self.config.get("is_encoder_decoder"))

    @property
    def dtype(self) -> str:
        """The type that the model was saved in. Files in float32 count as 16 bits if the config says so."""
        sixteen_bits = self.numbers["BF16"] + self.numbers["F16"]
        stated = self.config.get("dtype") or self.config.get("torch_dtype")
        if sixteen_bits > self.numbers["F32"] + self.numbers["F64"]:
            return "bfloat16" if self.numbers["BF16"] >= self.numbers["F16"] else "float16"
        return str(stated) if stated in ("bfloat16", "float16") else "float32"

    @property
    def embedding_numbers(self) -> int:
        """Of the embeddings and the head."""
        tables = 1 if self.config.get("tie_word_embeddings", True) else 2
        return tables * self._figure("vocab_size", default=0) * self._width

    @property
    def wide_numbers(self) -> int:
        """Of T5's `wo` layers, whose results overflow float16."""
        if self.type not in ("t5", "mt5", "umt5"):
            return 0
        return (self._figure("num_layers") + self._layers) * self._figure("d_ff", default=0) * self._width

    @property
    def _heads(self) -> int:
        return self._figure(
            "num_attention_heads", "decoder_attention_heads", "num_heads", "n_head", "n_heads"
        )

    @property
    def head_size(self) -> int:
        return self._figure("head_dim", "d_kv", default=self._width // self._heads)

    @property
    def cache_numbers(self) -> int:
        """The keys and values of one token."""
        key_heads = 1 if self.config.get("multi_query") else self._heads
        grouped = "num_kv_heads" if self.config.get("new_decoder_architecture") else "num_key_value_heads"
        key_heads = self._figure(grouped, default=key_heads)
        return 2 * self._layers * key_heads * self.head_size

    def window(self, settings: Settings) -> Window:
        wanted = settings.max_input_tokens
        if self.seq2seq:
            longest = self._positions("encoder") or wanted or _UNLIMITED_WINDOW
            decoder = self._positions("decoder") or _UNLIMITED_WINDOW
        else:
            short = self.short_rope_window
            positions = self._figure(*WINDOW_KEYS, "n_positions", "context_length", default=0)
            decoder = short if short > (wanted or 0) else positions or (wanted or 0) + _UNLIMITED_WINDOW
            longest = decoder - 1
        return Window(min(wanted or longest, longest), decoder)

    @property
    def short_rope_window(self) -> int:
        """Past this, longrope changes its factors for a whole call: for neighbours and later chunks too."""
        text = self._text_config
        rope = {**text, **(text.get("rope_parameters") or text.get("rope_scaling") or {})}
        if rope.get("short_factor") == rope.get("long_factor"):
            return 0
        return int(rope.get("original_max_position_embeddings", 0))

    @property
    def _text_config(self) -> Mapping[str, Any]:
        return {**self.config, **(self.config.get("text_config") or {})}

    @property
    def _width(self) -> int:
        return self._figure("hidden_size", "d_model", "n_embd", "n_embed", default=4096)

    @property
    def _layers(self) -> int:
        keys = (
            "num_decoder_layers",
            "decoder_layers",
            "num_hidden_layers",
            "num_layers",
            "n_layer",
            "n_layers",
        )
        return self._figure(*keys, default=32)

    def _figure(self, *keys: str, default: int = 1) -> int:
        """Architectures spell the same figure differently, and some nest it."""
        return _first(self._text_config, keys) or default

    def _positions(self, side: str) -> int:
        """The encoder's or the decoder's, which may have a key or a whole config of its own."""
        own = self.config.get(side)
        keys = (f"max_{side}_position_embeddings", *WINDOW_KEYS)
        return _first(own, (*keys, "n_positions")) if isinstance(own, Mapping) else _first(self.config, keys)


def stored_width(kind: str) -> float:
    bits = re.search(r"\d+", kind)
    return int(bits[0]) / 8 if bits else 1  # BOOL


def _first(config: Mapping[str, Any], keys: tuple[str, ...]) -> int:
    return next((config[key] for key in keys if isinstance(config.get(key), int) and config[key] > 0), 0)


def _tensors(path: Path) -> dict[str, tuple[str, int]]:
    """Each one's type and count of numbers."""
    if path.suffix != ".safetensors":  # nothing is unpickled: it opens with its storage classes' names
        with path.open("rb") as file:
            listing = file.read(1 << 16)
        kind = "BF16" if b"BFloat16Storage" in listing else "F16" if b"HalfStorage" in listing else "F32"
        return {path.name: (kind, int(path.stat().st_size / stored_width(kind)))}
    return {name: (one["dtype"], math.prod(one["shape"])) for name, one in read_header(path).items()}


def _count_numbers(tensors: Mapping[str, tuple[str, int]], scheme: Scheme | None) -> Counter[str]:
    """A quantized layer counts its weights, however they are packed, and not their scales."""
    bits = scheme.bits if scheme and scheme.bits in (4, 8) else 0
    quantized = {name[: found.start()] for name in tensors if bits and (found := _SCALES.search(name))}
    numbers: Counter[str] = Counter()
    for name, (kind, count) in tensors.items():
        module, _, part = name.rpartition(".")
        if module in quantized and part in ("weight", "qweight", "weight_packed"):
            is_widened = kind.startswith("F8") and kind != "F8_E4M3"
            numbers["F32" if is_widened else f"Q{bits}"] += int(count * stored_width(kind) * 8 / bits)
        elif module not in quantized and name.partition(".weight.")[0] not in quantized:
            numbers[kind] += count
    return numbers
