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
    """Measures this machine for the plan. `gpu_id` is the GPU that a toolkit gave this worker.

    Raises SettingsError if the `device` setting names a GPU that is not here.
    """
    memory = free_memory(torch.device("cpu"))
    num_gpus = 0
    if settings.device != "cpu" and torch.cuda.is_available():
        num_gpus = torch.cuda.device_count()
    if not num_gpus and not settings.device.startswith("cuda"):
        return Machine(memory)
    gpu = int(settings.device.partition(":")[2] or gpu_id or 0)
    if gpu >= num_gpus:
        problem = f"device: cuda:{gpu} was asked for, but torch sees {num_gpus} GPUs here."
        if not num_gpus:
            problem += f" {_why_no_cuda()}"
        raise SettingsError(problem)
    # Asking for free memory opens a context that costs some, so other GPUs are taken to be empty.
    free = [torch.cuda.get_device_properties(index).total_memory for index in range(num_gpus)]
    free[gpu] = free_memory(torch.device("cuda", gpu))
    capability = torch.cuda.get_device_capability(gpu)
    return Machine(memory, tuple(free), bfloat16=capability >= (8, 0), gpu=gpu, fp8=capability >= (8, 9))


def free_memory(device: torch.device) -> int:
    """Returns the bytes that are free on a device. On a GPU, torch first gives its cache back."""
    if device.type == "cuda":
        return _free_gpu_memory(device)
    return _free_host_memory()


def _free_gpu_memory(device: torch.device) -> int:
    """Empties torch's cache, renews `keep_margin`'s limit if there is one, and returns the free bytes."""
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    if device in _first_shares:
        allowed = torch.cuda.memory_reserved(device) + max(free - GPU_MARGIN, 0)
        torch.cuda.set_per_process_memory_fraction(min(allowed / total, _first_shares[device]), device)
    return free


def _free_host_memory() -> int:
    """Returns the bytes that this process can still take, within its container's limit."""
    free: int = psutil.virtual_memory().available
    limit = _cgroup_numbers("memory.max") or _cgroup_numbers("memory/memory.limit_in_bytes")
    if limit:
        used = psutil.Process().memory_info()
        free = min(free, limit[0] - used.rss + getattr(used, "shared", 0))  # mapped files can be dropped
    return free


def keep_margin(device: torch.device) -> None:
    """Makes torch empty its cache or raise, from now on, rather than take a GPU's last GPU_MARGIN bytes.

    The limit is the whole process's. It depends only on what is used outside torch, and is set again whenever
    free memory is measured, so a model that loads later gets all that is free then.
    """
    if device.type == "cuda":
        _first_shares.setdefault(device, torch.cuda.get_per_process_memory_fraction(device))
        free_memory(device)


def free_at_peak(device: torch.device, work: Callable[[], None]) -> int:
    """Runs `work`, and returns the bytes that were free on the GPU when it needed the most.

    torch keeps all that it took, gaps included, so that can be read afterwards.
    """
    torch.cuda.empty_cache()
    work()
    torch.cuda.synchronize(device)
    return torch.cuda.mem_get_info(device)[0]


def current(device: torch.device) -> AbstractContextManager[Any]:
    """Returns a context in which `device` is this thread's GPU, where Triton launches and graphs replay."""
    if device.type == "cuda":
        return torch.cuda.device(device)
    return nullcontext()


def default_threads() -> int:
    """Returns the number of physical cores that this process may use, within its container's quota.

    OMP_NUM_THREADS is no guide: the toolkit sets it to 1.
    """
    logical = os.cpu_count() or 1
    allowed = logical
    if hasattr(os, "sched_getaffinity"):
        allowed = len(os.sched_getaffinity(0))
    cores: int = min(allowed, psutil.cpu_count(logical=False) or logical)
    quota = _cgroup_numbers("cpu.max") or _cgroup_numbers("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
    if not quota:
        return cores
    return min(cores, math.ceil(quota[0] / quota[1]))


def _cgroup_numbers(*names: str) -> list[int]:
    """Returns the numbers in these files of the container's limits, or none if there is no limit."""
    try:
        numbers = [int(word) for name in names for word in (_CGROUP / name).read_text().split()]
    except (OSError, ValueError):
        return []
    if any(number <= 0 for number in numbers):
        return []
    return numbers


def _why_no_cuda() -> str:
    """Returns torch's own explanation of why CUDA does not start, or an empty string if it does."""
    try:
        torch.cuda.init()
    except (AssertionError, RuntimeError) as error:
        return f"torch {torch.__version__} says: {' '.join(str(error).split())}"
    return ""
