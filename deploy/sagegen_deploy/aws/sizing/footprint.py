"""How much memory a model will take on an instance, by the plan that its loader will follow there."""

import math
from dataclasses import dataclass, replace
from typing import Self

from sagegen.models.facts import ModelFacts, stored_width
from sagegen.models.plan import GENERAL_CACHE_COPIES, Machine, Plan, make_plan
from sagegen.settings import Settings
from sagegen.sources import Source
from sagegen_deploy.aws.sizing.instances import Instance

_NEW_TOKENS = 256  # of a request that names no number, as the plan counts
_LORA_BYTES = 40  # a rank, a layer and a unit of width: 16-bit factors on each of Llama's projections


@dataclass(frozen=True)
class Needs:
    """Bytes, on one instance."""

    weights: int
    cache: int  # the least that serves: one full window, or `cache_memory`
    token: float  # of cache
    gpus: int  # that one copy of the model lies on
    rows: int  # of a full batch


@dataclass(frozen=True)
class Footprint:
    settings: Settings
    model: ModelFacts
    lora_ranks: int = 0  # the sum over the slots that vLLM keeps for adapters

    @classmethod
    def of(cls, source: Source) -> Self:
        return cls(source.settings, ModelFacts.of(source))

    @property
    def parameters(self) -> int:
        return self.model.numbers.total()

    @property
    def needs_bfloat16(self) -> bool:
        """Whether float16 could overflow, or is not what the settings ask for."""
        if self.settings.dtype != "auto":
            return self.settings.dtype == "bfloat16"
        return self.settings.quantize == "nf4" or "BF16" in self.model.numbers or "t5" in self.model.type

    @property
    def keeps_float32(self) -> bool:
        """Whether a GPU holds it in float32 only because it was saved so."""
        settings = self.settings
        return settings.dtype == "auto" and settings.quantize == "none" and self.model.dtype == "float32"

    def in_sixteen_bits(self) -> Self:
        """As vLLM holds a float32 checkpoint on a GPU, and as a script is taken to."""
        if not self.keeps_float32:
            return self
        return replace(self, settings=self.settings.model_copy(update={"dtype": "float16"}))

    @property
    def suits_vllm(self) -> bool:
        """Of the families that sagegen serves, vLLM lacks these."""
        return not self.model.seq2seq and self.model.type != "mpt"

    @property
    def stored_bytes(self) -> int:
        return int(sum(count * stored_width(kind) for kind, count in self.model.numbers.items()))

    @property
    def longest(self) -> int:
        """The tokens of a request with the longest prompt."""
        window = self.model.window(self.settings)
        new_tokens = self.settings.parameters.max_new_tokens or _NEW_TOKENS
        return min(window.prompt + new_tokens, window.decoder + self.model.seq2seq * window.prompt)

    def plan(self, instance: Instance, why_general: str | None = None) -> Plan:
        gpus = (instance.gpu_memory,) * instance.gpus
        machine = Machine(instance.memory, gpus, instance.bfloat16, fp8=instance.fp8)
        return make_plan(self.model, self.settings, machine, why_general)

    def on(self, instance: Instance, *, own_model: bool = False) -> Needs:
        """Under sagegen's engine. A script's `own_model` loads as transformers does."""
        if own_model and instance.gpus and self.keeps_float32:
            return self.in_sixteen_bits().on(instance, own_model=True)
        plan = self.plan(instance, "a script's own model" if own_model else None)
        unlimited = replace(self, settings=self.settings.model_copy(update={"cache_memory": None}))
        window = unlimited.plan(instance, plan.why_general).cache_bytes
        window //= GENERAL_CACHE_COPIES if own_model else 1
        gpus = instance.gpus if plan.spread else min(instance.gpus, 1)
        cache, rows = self.settings.cache_memory or window, plan.settings.max_batch_size
        return Needs(plan.weight_bytes, cache, window / self.longest, gpus, rows)

    def on_vllm(self, instance: Instance, degree: int) -> Needs:
        """Split over `degree` GPUs. With fewer key heads than that, each GPU holds a copy of one."""
        machine = Machine(instance.memory, (instance.gpu_memory,), fp8=True)  # vLLM never widens FP8
        plan = make_plan(self.model, self.in_sixteen_bits().settings, machine)
        token = self.model.cache_numbers * stored_width(plan.dtype) * max(1, degree / self._heads[1])
        widths = self._figure("hidden_size", "n_embd") * self._figure("num_hidden_layers", "n_layer")
        weights = plan.weight_bytes + self.lora_ranks * widths * _LORA_BYTES
        cache = self.settings.cache_memory or int(token * self.longest)
        return Needs(weights, cache, token, degree, self.settings.max_batch_size)

    def tensor_parallel_degree(self, gpus: int) -> int:
        """The most of `gpus` GPUs that the heads and the feed-forward layers divide among evenly."""
        heads, key_heads = self._heads
        most = math.gcd(gpus, heads, self._figure("intermediate_size", "ffn_dim", "n_inner"))
        return max(
            degree
            for degree in range(1, most + 1)
            if most % degree == 0 and 0 in (key_heads % degree, degree % key_heads)
        )

    @property
    def _heads(self) -> tuple[int, int]:
        """Of queries, and of keys."""
        heads = self._figure("num_attention_heads", "num_heads", "n_head", "n_heads") or 1
        shared = 1 if self.model.config.get("multi_query") else heads
        return heads, self._figure("num_key_value_heads", "num_kv_heads") or shared

    def _figure(self, *keys: str) -> int:
        config = {**self.model.config, **(self.model.config.get("text_config") or {})}
        return next((config[key] for key in keys if isinstance(config.get(key), int)), 0)
