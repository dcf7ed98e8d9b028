"""How much memory a model will take on an instance, by the plan that its loader will follow there."""

from dataclasses import dataclass
from typing import Self

from sagegen.models.facts import ModelFacts
from sagegen.models.plan import GENERAL_CACHE_COPIES, Machine, make_plan
from sagegen.settings import Settings
from sagegen.sources import Source
from sagegen_deploy.aws.sizing.instances import Instance


@dataclass(frozen=True)
class Footprint:
    settings: Settings
    model: ModelFacts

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

    def on(self, instance: Instance, *, own_model: bool = False) -> tuple[int, int]:
        """The bytes of its weights and of its KV cache. A script's `own_model` loads as transformers does."""
        machine = Machine(instance.memory, (instance.gpu_memory,) * instance.gpus, instance.bfloat16)
        plan = make_plan(self.model, self.settings, machine, "a script's own model" if own_model else None)
        copies = GENERAL_CACHE_COPIES if own_model and not self.settings.cache_memory else 1
        return plan.weight_bytes, plan.cache_bytes // copies
