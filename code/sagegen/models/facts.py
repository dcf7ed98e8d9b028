"""What a model's config and the headers of its files say of its size and its window. Needs no torch."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from sagegen.models.quantization.schemes import WEIGHT_NAMES, Scheme, scheme_of
from sagegen.models.sizes import ModelSizes, decoder_config, read_sizes
from sagegen.settings import Settings
from sagegen.sources import Source
from sagegen.sources.files import CONFIG, read_json
from sagegen.sources.weight_files import read_header, weight_files

_UNLIMITED_WINDOW = 4096  # for models whose positions have no end, such as T5's
_TYPICAL_NEW_TOKENS = 256  # of a request that names no number
_SCALES = re.compile(r"\.(scales|SCB|weight\.absmax|weight_scale|weight_scale_inv)$")

_TensorHeaders = dict[str, tuple[str, int]]  # by a tensor's name, its safetensors type and count of numbers


@dataclass(frozen=True)
class Window:
    """The most tokens of a prompt, and of the decoder's sequence (which for a causal model includes it)."""

    prompt: int
    decoder: int

    def max_cached_tokens(self, seq2seq: bool) -> int:
        """Returns the most tokens that one sequence can have in the KV cache, its encoder's included."""
        if seq2seq:
            return self.prompt + self.decoder
        return self.decoder


@dataclass(frozen=True)
class ModelFacts:
    """What is known of a model without loading its weights."""

    config: Mapping[str, Any]
    numbers: Counter[str]  # how many the checkpoint holds of each safetensors type, such as "BF16", or "Q4"
    adapter_bytes: int = 0
    scheme: Scheme | None = None  # of a checkpoint that was saved quantized

    @classmethod
    def of(cls, source: Source, config: Mapping[str, Any] | None = None) -> Self:
        """Reads the facts from a model's config.json and the headers of its weight files.

        `config` stands in for that file. The loader gives transformers' reading, with its class's defaults.
        """
        if not config:
            config = read_json(source.weights / CONFIG) | source.settings.config
        tensors: _TensorHeaders = {}
        for file in weight_files(source.weights):
            tensors |= _read_tensor_headers(file)
        scheme = scheme_of(config, tensors)
        return cls(config, _count_numbers(tensors, scheme), _adapter_file_bytes(source), scheme)

    @cached_property
    def sizes(self) -> ModelSizes:
        """Returns the layers, widths, heads and positions that the config gives."""
        return read_sizes(self.config)

    @property
    def type(self) -> str:
        """Returns the config's model_type, such as "llama"."""
        return str(self.config.get("model_type"))

    @property
    def seq2seq(self) -> bool:
        """Returns whether the model has an encoder as well as a decoder."""
        return bool(self.config.get("is_encoder_decoder"))

    @property
    def dtype(self) -> str:
        """Returns the type that the model was saved in. For float32 files, a config's 16-bit type wins."""
        numbers = self.numbers
        if numbers["BF16"] + numbers["F16"] > numbers["F32"] + numbers["F64"]:
            return "bfloat16" if numbers["BF16"] >= numbers["F16"] else "float16"
        stated = self.config.get("dtype") or self.config.get("torch_dtype")
        if stated in ("bfloat16", "float16"):
            return str(stated)
        return "float32"

    @property
    def embedding_numbers(self) -> int:
        """Returns how many numbers the token embeddings and the head hold. A tied head adds none."""
        num_tables = 1 if self.config.get("tie_word_embeddings", True) else 2
        return num_tables * self.sizes.vocab_size * self.sizes.hidden_size

    @property
    def wide_numbers(self) -> int:
        """Returns how many numbers T5's `wo` layers hold. They stay wide, as they overflow float16."""
        if self.type not in ("t5", "mt5", "umt5"):
            return 0
        sizes = self.sizes
        return (sizes.num_encoder_layers + sizes.num_layers) * sizes.ffn_size * sizes.hidden_size

    def window(self, settings: Settings) -> Window:
        """Returns the model's limits on tokens, with the prompt's lowered to `max_input_tokens`."""
        max_input_tokens = settings.max_input_tokens or 0
        if self.seq2seq:
            max_prompt = self.sizes.max_encoder_positions or max_input_tokens or _UNLIMITED_WINDOW
            max_decoder = self.sizes.max_positions or _UNLIMITED_WINDOW
        else:
            max_decoder = self._causal_positions(max_input_tokens)
            max_prompt = max_decoder - 1
        if max_input_tokens:
            max_prompt = min(max_prompt, max_input_tokens)
        return Window(max_prompt, max_decoder)

    def longest_request(self, settings: Settings) -> int:
        """Returns the tokens of a request with the longest prompt and an answer of the default length."""
        window = self.window(settings)
        new_tokens = settings.parameters.max_new_tokens or _TYPICAL_NEW_TOKENS
        return min(window.prompt + new_tokens, window.max_cached_tokens(self.seq2seq))

    def _causal_positions(self, max_input_tokens: int) -> int:
        """Returns the most tokens of a causal model's prompt and answer together."""
        short_window = short_rope_window(self.config)
        if short_window > max_input_tokens:
            return short_window
        return self.sizes.max_positions or max_input_tokens + _UNLIMITED_WINDOW


def short_rope_window(config: Mapping[str, Any]) -> int:
    """Returns the positions that longrope's short factors cover, or 0 for a model with one set of factors.

    Past them, longrope changes its factors for a whole call: for neighbours and later chunks too.
    """
    decoder = decoder_config(config)
    rope = decoder | (decoder.get("rope_parameters") or decoder.get("rope_scaling") or {})
    if rope.get("short_factor") == rope.get("long_factor"):
        return 0
    return int(rope.get("original_max_position_embeddings", 0))


def stored_width(kind: str) -> float:
    """Returns the bytes of one number of a type whose name gives its bits, such as "BF16" or "float32"."""
    bits = re.search(r"\d+", kind)
    if bits is None:  # BOOL
        return 1
    return int(bits[0]) / 8


def _adapter_file_bytes(source: Source) -> int:
    """Returns the total size of the weight files of all the adapters that come with the model."""
    folders = [folder for folder in (source.adapter, *source.adapters.values()) if folder]
    return sum(path.stat().st_size for folder in folders for path in folder.glob("adapter_model.*"))


def _read_tensor_headers(path: Path) -> _TensorHeaders:
    """Returns each tensor's type and count of numbers. A pickled file counts as one tensor."""
    if path.suffix != ".safetensors":
        kind = _pickled_type(path)
        return {path.name: (kind, int(path.stat().st_size / stored_width(kind)))}
    return {name: (entry["dtype"], math.prod(entry["shape"])) for name, entry in read_header(path).items()}


def _pickled_type(path: Path) -> str:
    """Returns a pickled file's type of tensor from the classes named at its start, without unpickling."""
    with path.open("rb") as file:
        start = file.read(1 << 16)
    if b"BFloat16Storage" in start:
        return "BF16"
    if b"HalfStorage" in start:
        return "F16"
    return "F32"


def _count_numbers(tensors: _TensorHeaders, scheme: Scheme | None) -> Counter[str]:
    """Counts a checkpoint's numbers by type. A quantized layer counts its weights, and not their scales."""
    bits = 0
    quantized_modules = set()
    if scheme and scheme.bits in (4, 8):
        bits = scheme.bits
        quantized_modules = {_SCALES.sub("", name) for name in tensors if _SCALES.search(name)}

    numbers: Counter[str] = Counter()
    for name, (kind, count) in tensors.items():
        module, _, part = name.rpartition(".")
        if module in quantized_modules and part in WEIGHT_NAMES:
            is_widened = kind.startswith("F8") and kind != "F8_E4M3"
            held_as = "F32" if is_widened else f"Q{bits}"
            numbers[held_as] += int(count * stored_width(kind) * 8 / bits)
        elif module not in quantized_modules and name.partition(".weight.")[0] not in quantized_modules:
            numbers[kind] += count
    return numbers
