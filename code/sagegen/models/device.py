"""What this machine has for a model: its GPUs, memory and cores."""

import math
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import psutil
import torch

from sagegen.errors import SettingsError
from sagegen.models.plan import Machine
from sagegen.settings import Settings

_CGROUP = Path("/sys/fs/cgroup")
GPU_MARGIN = 128 << 20  # for what CUDA takes outside torch, such as kernels that it loads at first use
# The GPUs on which the margin is kept, with the share of each that torch was allowed before.
_first_shares: dict[torch.device, float] = {}


def inspect_machine(settings: Settings, gpu_id: int | None) -> Machine:
    """`gpu_id` is the GPU that a toolkit gave this worker."""
    memory = free_memory(torch.device("cpu"))
    count = torch.cuda.device_count() if settings.device != "cpu" and torch.cuda.is_available() else 0
    if not count and not settings.device.startswith("cuda"):
        return Machine(memory)
    own = int(settings.device.partition(":")[2] or gpu_id or 0)
    if own >= count:
        why = "" if count else f" {_why_no_cuda()}"
        raise SettingsError(f"device: cuda:{own} was asked for, but torch sees {count} GPUs here.{why}")
    # Asking for free memory opens a context that costs some, so other GPUs are taken to be empty.
    free = [torch.cuda.get_device_properties(gpu).total_memory for gpu in range(count)]
    free[own] = free_memory(torch.device("cuda", own))
    capability = torch.cuda.get_device_capability(own)
    return Machine(memory, tuple(free), capability >= (8, 0), own, fp8=capability >= (8, 9))


def free_memory(device: torch.device) -> int:
    """The bytes that are free once torch has given its cache back. It also renews `keep_margin`'s limit."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        free_on_gpu, total = torch.cuda.mem_get_info(device)
        if device in _first_shares:
            allowed = torch.cuda.memory_reserved(device) + max(free_on_gpu - GPU_MARGIN, 0)
            torch.cuda.set_per_process_memory_fraction(min(allowed / total, _first_shares[device]), device)
        return free_on_gpu
    free: int = psutil.virtual_memory().available
    limit = _cgroup_numbers("memory.max") or _cgroup_numbers("memory/memory.limit_in_bytes")
    if limit:
        used = psutil.Process().memory_info()
        free = min(free, limit[0] - used.rss + getattr(used, "shared", 0))  # mapped files can be dropped
    return free


def keep_margin(device: torch.device) -> None:
    """From now on, torch empties its cache or raises rather than take a GPU's last GPU_MARGIN bytes.

    The limit is the whole process's. It depends only on what is used outside torch, and is set again whenever
    free memory is measured, so a model that loads later gets all that is free then.
    """
    if device.type == "cuda":
        _first_shares.setdefault(device, torch.cuda.get_per_process_memory_fraction(device))
        free_memory(device)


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
