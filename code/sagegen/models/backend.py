"""Whether a model can have the tuned runner, and on which kernels."""

import os
from functools import partial

from sagegen.errors import LoadError
from sagegen.kernels.interface import Kernels
from sagegen.kernels.torch.graphs import CudaCapture
from sagegen.kernels.torch.kernels import TorchKernels
from sagegen.models.config import Config
from sagegen.models.placement import Placement
from sagegen.models.quantization import saved_format
from sagegen.models.runner import UnsupportedError
from sagegen.models.sizes import TUNED_TYPES
from sagegen.settings import Settings


def why_not_tuned(config: Config, settings: Settings) -> str | None:
    """What can be told before the model is placed or read."""
    if settings.runner == "general":
        return 'runner = "general"'
    if config.model_type not in TUNED_TYPES:
        return f"there is none for {config.model_type}"
    if (saved := saved_format(config)) not in (None, "int8", "nf4", "fp4"):
        return f"the checkpoint is quantized with {saved}"
    return None


def choose_kernels(config: Config, settings: Settings, placement: Placement, threads: int) -> Kernels:
    """Raises UnsupportedError when the model must go to the general runner."""
    if reason := why_not_tuned(config, settings):
        raise UnsupportedError(reason)
    if placement.spread:
        raise UnsupportedError("the model needs several GPUs")
    device, wanted, saved, notes = placement.device, settings.kernels, saved_format(config), []
    on_cpu = device.type == "cpu"
    new_capture = partial(CudaCapture, device) if settings.cuda_graphs and device.type == "cuda" else None
    arguments = device, placement.dtype, settings.max_batch_size, new_capture

    if wanted == "triton" or (wanted == "auto" and not on_cpu):
        try:
            from sagegen.kernels.triton.kernels import TritonKernels
        except Exception as error:  # a Triton that does not suit this torch or driver raises many kinds
            notes.append(f"the Triton kernels are off: {error}")
            if wanted == "triton":
                raise LoadError(f'kernels is "triton", but Triton cannot be imported: {error}.') from error
        else:
            return TritonKernels(*arguments, required=wanted == "triton")
    elif wanted == "auto" and settings.quantize != "nf4" and not saved:
        try:
            if os.name != "posix":
                raise ImportError("they need a POSIX system")
            from sagegen.kernels.cpu.kernels import CpuKernels
        except ImportError as error:
            notes.append(f"the CPU kernels are off: {error}")
        else:
            return CpuKernels(threads, int8=settings.quantize == "int8")
    if on_cpu and (saved or settings.quantize != "none") and settings.runner != "tuned":
        raise UnsupportedError(f"{saved or settings.quantize} runs on bitsandbytes here")  # which is faster
    kernels = TorchKernels(*arguments)
    kernels.notes += notes
    return kernels
