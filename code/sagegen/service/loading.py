"""`sagegen.load`, and what a host tells it while a `model_fn` runs."""

import os
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sagegen import heap
from sagegen.kernels.cpu import precompile
from sagegen.service.base import Service
from sagegen.settings import Settings, load_settings
from sagegen.settings.parse import overlay
from sagegen.sources import Source, locate

# `sagegen deploy` sets this variable when it has counted workers on the belief that they share an engine.
EXPECT_SHARED_ENGINE = "EXPECT_SAGEGEN_SHARED_ENGINE"


@dataclass(frozen=True)
class HostInfo:
    """A `model_fn` gets only a folder. This is the rest of what its host knows."""

    model_dir: Path | None = None  # the folder that the host passed
    model: str | Path | None = None  # what the user called it; a Hub id is trusted less than its folder
    overrides: Mapping[str, Any] = field(default_factory=dict)
    source: Source | None = None  # `model` with `overrides`, when the host has located it already
    gpu_id: int | None = None
    toolkit: bool = False  # this process is one of a SageMaker toolkit's workers
    stock_image: bool = False  # sagegen's server stands in for the Hugging Face toolkit
    on_main_thread: Callable[..., Any] | None = None  # calls a function on the thread that runs model_fn

    def run(self, model_fn: Callable[[], Any]) -> Any:
        """Calls `model_fn`, in which `load` knows this host."""
        token = _CURRENT.set(self)
        try:
            if not (self.toolkit and os.environ.get(EXPECT_SHARED_ENGINE)):
                return model_fn()
            from sagegen.service import remote

            return remote.require_attach(model_fn, self.gpu_id)
        finally:
            _CURRENT.reset(token)

    def settings(self, model_dir: Path) -> Settings:
        """Returns the settings that a script with a model of its own is served under."""
        if self.source is not None:
            return self.source.settings
        return load_settings(model_dir, self.overrides)

    def locate(self, model: str | Path, settings: Mapping[str, Any]) -> Source:
        if self.model is None or Path(model) != self.model_dir:
            return locate(model, settings)
        if self.source is not None and not settings:
            return self.source
        return locate(self.model, overlay(settings, self.overrides))  # flags beat the script


_NVIDIA_DRIVER = Path("/dev/nvidiactl")
_CURRENT: ContextVar[HostInfo] = ContextVar("sagegen_host")


def load(model: str | Path, **settings: Any) -> Service:
    """Starts the engine on a Hub id, a folder or an archive. `settings` override the model's own."""
    host = _CURRENT.get(HostInfo())
    source = host.locate(model, settings)
    if host.toolkit and source.settings.shared_engine:
        from sagegen.service import remote  # needs Unix, as the toolkits do

        if remote.has_several_workers(host.gpu_id):
            return remote.attach(source, host.gpu_id)
    return start_engine(source, host.gpu_id)


def start_engine(source: Source, gpu_id: int | None) -> Service:
    """In this process."""
    settings = source.settings
    on_cpu = settings.device == "cpu" or not _NVIDIA_DRIVER.exists()
    with heap.not_collecting():
        if on_cpu and settings.kernels in ("auto", "numba") and settings.runner != "general":
            precompile.start()
        from sagegen.service.local import LocalService  # brings in torch

        return LocalService(source, gpu_id)
