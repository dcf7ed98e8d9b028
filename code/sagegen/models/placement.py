"""Chooses the device, the precision and the size of the cache."""

import math
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch

from sagegen.errors import LoadError, SettingsError
from sagegen.models.sizes import QUANTIZED_BYTES
from sagegen.settings import Settings

_GPU_HEADROOM = 1 << 30  # for activations, graphs and a first cache
_TYPICAL_TOKENS = 2048  # the default cache holds a full batch of sequences this long
_CGROUP = Path("/sys/fs/cgroup")


@dataclass(frozen=True)
class Machine:
    free_memory: int
    free_gpu_memory: tuple[int, ...] = ()
    gpu_has_bfloat16: bool = True

    @classmethod
    def inspect(cls, settings: Settings, gpu_id: int | None) -> "Machine":
        if settings.device == "cpu" or not torch.cuda.is_available():
            return cls(free_memory(torch.device("cpu")))
        # Asking for free memory opens a context that costs some, so other GPUs are taken to be empty.
        count = torch.cuda.device_count()
        own = min(_own_gpu(settings, gpu_id), count - 1)
        free = [torch.cuda.get_device_properties(gpu).total_memory for gpu in range(count)]
        free[own] = free_memory(torch.device("cuda", own))
        return cls(
            free_memory(torch.device("cpu")), tuple(free), torch.cuda.get_device_capability(own)[0] >= 8
        )


@dataclass(frozen=True)
class Placement:
    device: torch.device
    dtype: torch.dtype
    spread: bool = False  # over every GPU, through accelerate


def place(
    settings: Settings, machine: Machine, gpu_id: int | None, parameters: int, stored_bytes: int,
    wide: int = 0, cache_numbers: int = 0,
) -> Placement:  # fmt: skip
    """Raises LoadError, with the sizes and the remedies, for weights that cannot fit.

    `wide` of the parameters would overflow float16: they stay float32 beside it, and are not quantized.
    `cache_numbers` is a KV cache that is worth spreading the model for.
    """
    gpus = machine.free_gpu_memory
    on_gpu = settings.device.startswith("cuda") or (settings.device == "auto" and bool(gpus))
    if settings.dtype != "auto":
        dtype: torch.dtype = getattr(torch, settings.dtype)
    elif on_gpu and machine.gpu_has_bfloat16:
        dtype = torch.bfloat16
    else:
        dtype = torch.float16 if on_gpu and wide < parameters else torch.float32
    kept = wide if on_gpu and wide < parameters else 0
    needed = int((parameters - kept) * QUANTIZED_BYTES.get(settings.quantize, dtype.itemsize))
    needed += kept * (4 if dtype == torch.float16 else dtype.itemsize)

    if not on_gpu:
        # A 16-bit checkpoint stays 16-bit on the CPU kernels; the general runner checks again.
        require_memory(min(needed, stored_bytes), machine.free_memory, parameters)
        return Placement(torch.device("cpu"), dtype)
    own = _own_gpu(settings, gpu_id)
    if own >= len(gpus):
        why = "" if gpus else f" {_why_no_cuda()}"
        raise SettingsError(f"device: cuda:{own} was asked for, but torch sees {len(gpus)} GPUs here.{why}")
    cache = cache_numbers and (settings.cache_memory or cache_numbers * dtype.itemsize)
    spread = needed + cache + _GPU_HEADROOM > gpus[own] and ":" not in settings.device and len(gpus) > 1
    usable = sum(free - _GPU_HEADROOM for free in (gpus if spread else [gpus[own]]))
    require_memory(needed, usable, parameters, "GPU memory")
    return Placement(torch.device("cuda", own), dtype, spread)


def require_memory(needed: int, free: int, parameters: int, kind: str = "memory") -> None:
    if needed <= free:
        return
    smaller = {name: int(parameters * size) for name, size in QUANTIZED_BYTES.items()}
    remedies = [f'quantize = "{name}" ({_size(size)})' for name, size in smaller.items() if size <= free]
    raise LoadError(
        f"The weights need {_size(needed)}, but {_size(free)} of {kind} is free for them. "
        f"Use {' or '.join([*remedies, f'a machine with more {kind}'])}."
    )


def cache_blocks(
    settings: Settings, free: int, block_bytes: int, block_size: int, longest: int, left: int | None = None
) -> int:
    """`longest` is the most tokens that one sequence can have in the cache.

    `left` is the memory that the largest step was measured to leave. Without it, a share is kept back.
    """
    if settings.cache_memory is None:
        spare = 2 * settings.max_batch_size  # for blocks that are partly filled
        rows = settings.max_batch_size
        batch, window, most = (
            (tokens // block_size + spare) * block_bytes
            for tokens in (rows * min(longest, _TYPICAL_TOKENS), longest, rows * longest)
        )
        share = int(max(min(batch, 0.6 * free), min(window, 0.9 * free)))
        budget = share if left is None else min(most, max(left, 0))
    elif settings.cache_memory > free:
        raise LoadError(
            f"cache_memory is {_size(settings.cache_memory)}, but the weights leave {_size(free)} free."
        )
    else:
        budget = settings.cache_memory
    if budget < 2 * block_bytes:
        raise LoadError(
            f"The KV cache has {_size(budget)} and needs at least {_size(2 * block_bytes)}. "
            "Raise cache_memory, lower max_step_tokens, quantize the model, or find more memory."
        )
    return budget // block_bytes


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    free: int = psutil.virtual_memory().available
    limit = _cgroup_numbers("memory.max") or _cgroup_numbers("memory/memory.limit_in_bytes")
    if limit:
        used = psutil.Process().memory_info()
        free = min(free, limit[0] - used.rss + getattr(used, "shared", 0))  # mapped files can be dropped
    return free


def free_at_peak(device: torch.device, work: Callable[[], None]) -> int:
    """What is free on a GPU while `work` needs the most. torch keeps all that it took, gaps included."""
    torch.cuda.empty_cache()
    work()
    torch.cuda.synchronize(device)
    return torch.cuda.mem_get_info(device)[0]


def current(device: torch.device) -> AbstractContextManager[Any]:
    """Each thread has a current GPU, on which Triton launches and graphs replay."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def default_threads() -> int:
    """One for each core that this process may use. OMP_NUM_THREADS is no guide: the toolkit sets it to 1."""
    logical = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else logical
    cores: int = min(allowed, psutil.cpu_count(logical=False) or logical)
    quota = _cgroup_numbers("cpu.max") or _cgroup_numbers("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
    return min(cores, math.ceil(quota[0] / quota[1])) if quota else cores


def _cgroup_numbers(*names: str) -> list[int]:
    """A container's limit, or nothing when there is none."""
    try:
        numbers = [int(word) for name in names for word in (_CGROUP / name).read_text().split()]
    except (OSError, ValueError):
        return []
    return numbers if all(number > 0 for number in numbers) else []


def _why_no_cuda() -> str:
    try:
        torch.cuda.init()
    except (AssertionError, RuntimeError) as error:
        return f"torch {torch.__version__} says: {' '.join(str(error).split())}"
    return ""


def _own_gpu(settings: Settings, gpu_id: int | None) -> int:
    return int(settings.device.partition(":")[2] or gpu_id or 0)


def _size(count: int) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e8 else f"{count / 1e6:.2f} MB"
