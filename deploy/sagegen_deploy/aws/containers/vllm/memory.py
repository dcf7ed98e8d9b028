"""How vLLM holds a model: split over as many GPUs as divide its heads, which all work on every token."""

import math
from collections.abc import Callable, Iterator, Sequence

from sagegen_deploy.aws.client import DeployError
from sagegen_deploy.aws.sizing.fit import RUNTIME, Fit
from sagegen_deploy.aws.sizing.instances import Instance
from sagegen_deploy.aws.sizing.memory_model import MemoryModel

_USABLE = 0.92  # its gpu_memory_utilization, which must hold the activations too


class VllmMemory(MemoryModel):
    gpus_take_turns = False

    def fit(self, instance: Instance, pool: Sequence[Instance] = ()) -> Fit:
        """Returns the model's fit when it is split over as many of the instance's GPUs as it can be."""
        gpus = math.gcd(instance.gpus, *(other.gpus for other in pool))  # one degree must suit a whole pool
        degree = self.asked_gpus or self.footprint.tensor_parallel_degree(gpus)
        return Fit(
            footprint=self.footprint,
            instance=instance,
            needs=self.footprint.on_vllm(instance, degree),
            gpus=degree,
            usable_share=_USABLE,
            gpu_runtime=2 * RUNTIME,
        )

    def wants_gpu(self) -> tuple[bool, str]:
        """Returns True, and the reason: vLLM's image always needs a GPU."""
        return True, "the engine is vLLM"

    def check_device(self, instance: Instance, remedy: Callable[[], str]) -> None:
        """Raises DeployError if `instance` has no GPU that the image supports, or fewer than were asked."""
        if not instance.gpus or ".p3." in instance.name:
            raise DeployError(
                f"AWS's vLLM image needs a GPU that CUDA 13 supports, and {instance.name} has none. "
                f"{remedy()}"
            )
        if instance.gpus < self.asked_gpus:
            raise DeployError(
                f"vLLM is to use {self.asked_gpus} GPUs, and {instance.name} has {instance.gpus}."
            )

    def describe_instance(self, fit: Fit) -> str:
        """Names the instance, and says how many of its GPUs vLLM can use if that is not all."""
        instance = fit.instance
        if fit.gpus < instance.gpus:
            return f"{instance.name}, of whose {instance.gpus} GPUs vLLM can use {fit.gpus} here"
        return instance.name

    def weights_advice(self) -> str:
        """Returns the kinds of smaller checkpoint that vLLM takes."""
        return "an AWQ, GPTQ or FP8 checkpoint is smaller"

    def cache_advice(self) -> str:
        """Returns the setting that shrinks the least KV cache that vLLM needs."""
        return "--set max_input_tokens=N shortens the window"

    def warnings(self, fit: Fit) -> Iterator[str]:
        """Yields a warning if some of the instance's GPUs would be idle."""
        instance = fit.instance
        if fit.gpus < instance.gpus and not self.asked_gpus:
            yield (
                f"vLLM will use {fit.gpus} of the {instance.gpus} GPUs of {instance.name}: the number must "
                "divide the model's heads, and the GPUs of every type in the pool."
            )
