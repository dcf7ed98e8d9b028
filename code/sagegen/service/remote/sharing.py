"""Whether a toolkit's worker shares an engine, and which one."""

import os
from pathlib import Path

from sagegen.service.remote.client import RemoteService
from sagegen.service.remote.launch import Launcher
from sagegen.sources import Source

_WORKER_COUNTS = (
    "SAGEMAKER_MODEL_SERVER_WORKERS",
    "SAGEMAKER_TS_MAX_WORKERS",
    "MMS_DEFAULT_WORKERS_PER_MODEL",
    "TS_DEFAULT_WORKERS_PER_MODEL",
)


def has_several_workers(gpu_id: int | None) -> bool:
    """A toolkit does not tell its workers how many they are, so this follows its rules. In doubt, true."""
    if counts := [count for name in _WORKER_COUNTS if (count := os.environ.get(name, "").strip())]:
        return any(count != "1" for count in counts)
    if os.environ.get("SAGEMAKER_MULTI_MODEL") == "true":
        return False
    return (os.cpu_count() if gpu_id is None else len(list(Path("/dev").glob("nvidia[0-9]*")))) != 1


def attach(source: Source, gpu_id: int | None) -> RemoteService:
    """Waits for the engine that serves a worker on `gpu_id`, and starts it if no other worker has.

    Only an engine can tell whether the model fits one GPU, so every worker asks the first GPU's. When the
    model is spread over several, on the CPU, or pinned by the `device` setting, that one serves them all.
    """
    first = RemoteService(Launcher(source, gpu_id=0))
    if not gpu_id or first.info.device != "cuda:0" or source.settings.device == "cuda:0":
        return first
    with first:
        return RemoteService(Launcher(source, gpu_id))
