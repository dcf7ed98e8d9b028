"""One model on one instance: whether it fits, how many requests it runs at once, and how many workers."""

from dataclasses import dataclass
from functools import cached_property

from sagegen.models.memory import cache_blocks
from sagegen.models.plan import REQUEST_TOKENS
from sagegen.settings import Settings
from sagegen_deploy.aws.sizing.footprint import Footprint, Needs
from sagegen_deploy.aws.sizing.instances import GB, Instance

RUNTIME = GB  # Python and torch in a process that holds the model, or CUDA's context on a GPU
HOST = GB  # the system, and the toolkit's Java front end
# A worker holds no weights, but the toolkit makes it import torch and diffusers, as its launcher does.
WORKER = int(0.45 * GB)
LAUNCHER = int(0.4 * GB)
_WORKERS_A_VCPU = 8
_USABLE = 0.95  # the rest is for a step's activations
_VLLM_USABLE = 0.92  # its gpu_memory_utilization, which must hold the activations too


@dataclass(frozen=True)
class Fit:
    footprint: Footprint
    instance: Instance
    own_model: bool = False  # a script's own model_fn: every worker holds a copy
    tensor_parallel: int | None = None  # vLLM's degree; None for sagegen's engine

    @cached_property
    def needs(self) -> Needs:
        if self.tensor_parallel:
            return self.footprint.on_vllm(self.instance, self.tensor_parallel)
        return self.footprint.on(self.instance, own_model=self.own_model)

    @property
    def fits(self) -> bool:
        """Whether one request with the longest prompt does."""
        return self._model + self._runtime(self._gpus) <= self._room(self._gpus)

    @property
    def budget(self) -> str:
        return (
            f"{amount(self.needs.weights)} of weights, {amount(self.needs.cache)} of cache and "
            f"{amount(self._runtime(self._gpus))} of runtime in {amount(self._room(self._gpus))} of "
            f"usable {'GPU ' if self._gpus else ''}memory"
        )

    @property
    def request_tokens(self) -> int:
        return min(REQUEST_TOKENS, self.footprint.longest)

    def requests(self, workers: int = 0) -> int:
        """How many of `request_tokens` one engine runs at once, beside the toolkit's `workers` if any."""
        settings, needs = self.footprint.settings, self.needs
        free = self._room(needs.gpus) - self._runtime(needs.gpus) - needs.weights
        if workers and not needs.gpus:
            free -= LAUNCHER + workers * WORKER
        token, rows = max(1, round(needs.token)), needs.rows
        tokens = (settings.cache_memory or free) // token
        if not (settings.cache_memory or needs.gpus) and tokens > self.request_tokens + 2:
            # On a CPU the engine takes only a share of what is free.
            tokens = cache_blocks(Settings(max_batch_size=rows), free, token, 1, self.footprint.longest)
        return max(1, min(tokens // self.request_tokens, rows))

    @property
    def engines(self) -> int:
        """Under the toolkit: one on each GPU when the model fits one."""
        return self.instance.gpus if self.instance.gpus and self._copies_a_gpu else 1

    @property
    def most_workers(self) -> int:
        """That the toolkit has memory for. Zero if it would be short even with one."""
        spare, gpus = self.instance.memory - HOST - LAUNCHER, self.instance.gpus
        # On the host, a process that uses CUDA takes about twice a CPU one's runtime.
        engine = 2 * RUNTIME if gpus else RUNTIME + self._model
        if not self.own_model:
            return max(0, (spare - engine * self.engines) // WORKER)
        return max(0, min(spare // engine, max(1, gpus * self._copies_a_gpu)) if gpus else spare // engine)

    @property
    def workers(self) -> int:
        instance, most = self.instance, self.most_workers
        if self.own_model:
            return max(1, min(most, self.engines if instance.gpus else instance.vcpus // 2))
        # What the workers leave is for activations and, on a CPU, for a cache that holds many requests.
        share = most * 3 // 4 if instance.gpus else most // 2
        full_batches = self.footprint.settings.max_batch_size * self.engines
        return max(1, min(share, full_batches, _WORKERS_A_VCPU * instance.vcpus))

    @property
    def _gpus(self) -> int:
        """That the model may use."""
        return self.tensor_parallel or self.instance.gpus

    @property
    def _model(self) -> int:
        return self.needs.weights + self.needs.cache

    @property
    def _copies_a_gpu(self) -> int:
        return self._room(1) // (self._model + RUNTIME)

    def _runtime(self, gpus: int) -> int:
        return RUNTIME * gpus * (2 if self.tensor_parallel else 1) or RUNTIME + HOST

    def _room(self, gpus: int) -> int:
        usable = _VLLM_USABLE if self.tensor_parallel else _USABLE
        return int(usable * (gpus * self.instance.gpu_memory or self.instance.memory))


def amount(count: int) -> str:
    return f"{count / GB:.1f} GB" if count >= GB / 10 else f"{count / 2**20:.0f} MB"
