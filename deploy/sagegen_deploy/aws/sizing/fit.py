"""One model on one instance: whether it fits, how many requests it runs at once, and how many workers."""

from dataclasses import dataclass

from sagegen.models.memory import cache_blocks
from sagegen.models.plan import REQUEST_TOKENS
from sagegen.settings import Settings
from sagegen_deploy.aws.sizing.footprint import Footprint, Needs
from sagegen_deploy.aws.sizing.instances import GB, Instance

RUNTIME = GB  # Python and torch in a process that holds the model, or CUDA's context on a GPU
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
    own_model: bool = False  # a script loads the model, so `needs` are those under transformers
    script_engine: bool = False  # the engine runs that model
    usable_share: float = 0.95  # of the memory; the rest is for a step's activations
    gpu_runtime: int = RUNTIME  # the bytes that each GPU holds beside the weights and the cache

    @property
    def fits(self) -> bool:
        """Whether the instance has memory for the model and one request with the longest prompt."""
        needed = self._model_bytes + self.needs.packing + self._runtime_bytes(self.gpus)
        return needed <= self._usable_bytes(self.gpus)

    @property
    def batches(self) -> bool:
        """Whether an engine runs the model. Without one, a process takes one request at a time."""
        return self.script_engine or not self.own_model

    @property
    def copy_per_worker(self) -> bool:
        """Whether each of the toolkit's workers would hold the model."""
        return self.own_model or not self.footprint.settings.shared_engine

    @property
    def budget(self) -> str:
        """The memory that the model needs and the memory that there is, in words."""
        kind = "GPU memory" if self.gpus else "memory"
        weights = f"{amount(self.needs.weights)} of weights"
        if self.needs.packing:
            weights += f", {amount(self.needs.packing)} for the engine to pack them"
        return (
            f"{weights}, {amount(self.needs.cache)} of cache and "
            f"{amount(self._runtime_bytes(self.gpus))} of runtime in {amount(self._usable_bytes(self.gpus))} "
            f"of usable {kind}"
        )

    @property
    def request_tokens(self) -> int:
        """The length of the typical request by which `requests` counts."""
        return min(REQUEST_TOKENS, self.footprint.longest)

    def requests(self, workers: int = 0) -> int:
        """Returns how many typical requests one engine runs at once, beside `workers` toolkit workers."""
        if not self.batches:
            return 1
        cache_memory = self.footprint.settings.cache_memory
        needs = self.needs
        free = self._usable_bytes(needs.gpus) - self._runtime_bytes(needs.gpus) - needs.weights
        if workers and not needs.gpus:
            free -= LAUNCHER + workers * WORKER
        token_bytes = max(1, round(needs.token))
        if cache_memory:
            tokens = cache_memory // token_bytes
        elif self.script_engine:  # which leaves half of the room to the script
            tokens = (free - needs.packing) // 2 // token_bytes
        else:
            tokens = self._tokens_in(free, token_bytes)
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
        spare = self.instance.memory - self.instance.system_memory - LAUNCHER
        gpus = self.instance.gpus
        # On the host, a process that uses CUDA takes about twice a CPU one's runtime.
        engine_bytes = 2 * RUNTIME if gpus else RUNTIME + self._model_bytes
        if not self.copy_per_worker:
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
        if self.copy_per_worker:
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

    def _tokens_in(self, free: int, token_bytes: int) -> int:
        """Returns how many tokens the cache gets of the `free` bytes. On a CPU it takes only a share."""
        tokens = free // token_bytes
        if self.needs.gpus or tokens <= self.request_tokens + 2:
            return tokens
        settings = Settings(max_batch_size=self.needs.rows)
        return cache_blocks(settings, free, token_bytes, 1, self.footprint.longest)

    def _runtime_bytes(self, gpus: int) -> int:
        """Returns what the software takes on `gpus` GPUs, or of the host's memory when `gpus` is 0."""
        return gpus * self.gpu_runtime if gpus else RUNTIME + self.instance.system_memory

    def _usable_bytes(self, gpus: int) -> int:
        """Returns the memory that can be filled on `gpus` GPUs, or on the host when `gpus` is 0."""
        total = gpus * self.instance.gpu_memory or self.instance.memory
        return int(self.usable_share * total)


def amount(num_bytes: int) -> str:
    """Writes a size in GB, or in MB if it is small."""
    if num_bytes >= GB / 10:
        return f"{num_bytes / GB:.1f} GB"
    return f"{num_bytes / 2**20:.0f} MB"
