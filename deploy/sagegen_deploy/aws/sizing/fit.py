"""One model on one instance: whether it fits, how many requests it runs at once, and how many workers."""

from dataclasses import dataclass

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


@dataclass(frozen=True, kw_only=True)
class Fit:
    footprint: Footprint
    instance: Instance
    needs: Needs
    gpus: int  # that the model may use
    own_model: bool = False  # a script's own model_fn: every worker holds a copy
    usable_share: float = 0.95  # of the memory; the rest is for a step's activations
    gpu_runtime: int = RUNTIME  # the bytes that each GPU holds beside the weights and the cache

    @property
    def fits(self) -> bool:
        """Whether the instance has memory for the model and one request with the longest prompt."""
        return self._model_bytes + self._runtime_bytes(self.gpus) <= self._usable_bytes(self.gpus)

    @property
    def budget(self) -> str:
        """The memory that the model needs and the memory that there is, in words."""
        kind = "GPU memory" if self.gpus else "memory"
        return (
            f"{amount(self.needs.weights)} of weights, {amount(self.needs.cache)} of cache and "
            f"{amount(self._runtime_bytes(self.gpus))} of runtime in {amount(self._usable_bytes(self.gpus))} "
            f"of usable {kind}"
        )

    @property
    def request_tokens(self) -> int:
        """The length of the typical request by which `requests` counts."""
        return min(REQUEST_TOKENS, self.footprint.longest)

    def requests(self, workers: int = 0) -> int:
        """Returns how many typical requests one engine runs at once, beside `workers` toolkit workers."""
        cache_memory = self.footprint.settings.cache_memory
        needs = self.needs
        free = self._usable_bytes(needs.gpus) - self._runtime_bytes(needs.gpus) - needs.weights
        if workers and not needs.gpus:
            free -= LAUNCHER + workers * WORKER
        token_bytes = max(1, round(needs.token))
        tokens = (cache_memory or free) // token_bytes
        if not cache_memory and not needs.gpus and tokens > self.request_tokens + 2:
            # On a CPU the engine takes only a share of what is free.
            settings = Settings(max_batch_size=needs.rows)
            tokens = cache_blocks(settings, free, token_bytes, 1, self.footprint.longest)
        return max(1, min(tokens // self.request_tokens, needs.rows))

    @property
    def engines(self) -> int:
        """How many engines the toolkit would run: one on each GPU when the model fits one."""
        if self.instance.gpus and self._copies_a_gpu:
            return self.instance.gpus
        return 1

    @property
    def most_workers(self) -> int:
        """How many workers the toolkit has memory for. Zero if it would be short even with one."""
        spare = self.instance.memory - HOST - LAUNCHER
        gpus = self.instance.gpus
        # On the host, a process that uses CUDA takes about twice a CPU one's runtime.
        engine_bytes = 2 * RUNTIME if gpus else RUNTIME + self._model_bytes
        if not self.own_model:
            return max(0, (spare - engine_bytes * self.engines) // WORKER)
        copies = spare // engine_bytes
        if gpus:
            copies = min(copies, max(1, gpus * self._copies_a_gpu))
        return max(0, copies)

    @property
    def workers(self) -> int:
        """How many workers the toolkit gets when the user names no number."""
        instance = self.instance
        most = self.most_workers
        if self.own_model:
            useful = self.engines if instance.gpus else instance.vcpus // 2
            return max(1, min(most, useful))
        # What the workers leave is for activations and, on a CPU, for a cache that holds many requests.
        share = most * 3 // 4 if instance.gpus else most // 2
        full_batches = self.footprint.settings.max_batch_size * self.engines
        return max(1, min(share, full_batches, _WORKERS_A_VCPU * instance.vcpus))

    @property
    def _model_bytes(self) -> int:
        """The weights, and the least cache that serves."""
        return self.needs.weights + self.needs.cache

    @property
    def _copies_a_gpu(self) -> int:
        """How many copies of the model one GPU has memory for."""
        return self._usable_bytes(1) // (self._model_bytes + RUNTIME)

    def _runtime_bytes(self, gpus: int) -> int:
        """Returns what the software takes on `gpus` GPUs, or of the host's memory when `gpus` is 0."""
        return gpus * self.gpu_runtime if gpus else RUNTIME + HOST

    def _usable_bytes(self, gpus: int) -> int:
        """Returns the memory that can be filled on `gpus` GPUs, or on the host when `gpus` is 0."""
        total = gpus * self.instance.gpu_memory or self.instance.memory
        return int(self.usable_share * total)


def amount(num_bytes: int) -> str:
    """Writes a size in GB, or in MB if it is small."""
    if num_bytes >= GB / 10:
        return f"{num_bytes / GB:.1f} GB"
    return f"{num_bytes / 2**20:.0f} MB"
