"""The runner for the models that have a file in `families/`."""

import os
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from sagegen.errors import AdapterError, AdapterMemoryError, LoadError
from sagegen.kernels.interface import Kernels, Pass
from sagegen.kernels.step import Span, Step
from sagegen.kernels.torch.graphs import CHECKED_BLOCKS, captures_on
from sagegen.kernels.torch.kernels import TorchKernels
from sagegen.models.config import Config
from sagegen.models.device import GPU_MARGIN, free_at_peak, free_memory, keep_margin
from sagegen.models.lora import Updates
from sagegen.models.plan import Plan, adapter_room, cache_blocks, check_adapter_fits, sampler_bytes
from sagegen.models.quantization.schemes import BITSANDBYTES
from sagegen.models.registry import family_of
from sagegen.models.runner import NO_MEMORY_FOR_ADAPTER, Capacity, Runner, UnsupportedError
from sagegen.models.weights import Weights
from sagegen.parameters import MAX_SEQUENCES
from sagegen.settings import Settings

_WORKSPACE = 40 << 20  # what torch allocates for cuBLAS on the engine's thread


def make_kernels(plan: Plan, settings: Settings, threads: int) -> Kernels:
    """The plan's kernels, or torch's where those cannot be imported."""
    device = torch.device(plan.device)
    new_capture = captures_on(device) if settings.cuda_graphs and device.type == "cuda" else None
    arguments = device, getattr(torch, plan.dtype), settings.max_batch_size, new_capture
    notes = []
    if plan.kernels == "triton":
        try:
            from sagegen.kernels.triton.kernels import TritonKernels
        except Exception as error:  # a Triton that does not suit this torch or driver raises many kinds
            if settings.kernels == "triton":
                raise LoadError(f'kernels is "triton", but Triton cannot be imported: {error}.') from error
            notes.append(f"the Triton kernels are off: {error}")
        else:
            return TritonKernels(*arguments, required=settings.kernels == "triton")
    elif plan.kernels == "numba":
        try:
            if os.name != "posix":
                raise ImportError("they need a POSIX system")
            from sagegen.kernels.cpu.kernels import CpuKernels
        except ImportError as error:
            notes.append(f"the CPU kernels are off: {error}")
            if (
                settings.quantize in BITSANDBYTES and settings.runner != "tuned"
            ):  # bitsandbytes is faster there
                raise UnsupportedError(notes[0]) from None
        else:
            keeps_values = plan.scheme and plan.scheme.bits == 4
            return CpuKernels(threads, "none" if keeps_values else settings.quantize, plan.dtype)
    kernels = TorchKernels(*arguments)
    kernels.notes += notes
    return kernels


class TunedRunner(Runner):
    _encode: Pass | None = None
    _decode: Pass | None = None

    def __init__(
        self, config: Config, weights: Weights, settings: Settings, plan: Plan, threads: int
    ) -> None:
        self._kernels = kernels = weights.kernels
        self._model = model = family_of(config.model_type)(config, weights)
        window, device = plan.window, torch.device(plan.device)
        weights.check_all_used(config)
        self.vocabulary: int = config.get_text_config().vocab_size
        self.notes, self.device = kernels.notes, device
        self._slots, self.linear_shapes = weights.slots, weights.slots.shapes
        self._bundled_bytes = self._slots.nbytes()
        # torch's idle threads spin, which would take cores from kernels that bring their own.
        self.torch_threads = 1 if kernels.has_threads else threads

        self._window, self._step_tokens = window, settings.max_step_tokens
        self._sequences = max(settings.max_batch_size, MAX_SEQUENCES)
        self._longest = window.decoder + (window.prompt if config.is_encoder_decoder else 0)
        block_bytes, free = kernels.block_bytes(model.cache_layers, model.heads), free_memory(device)
        most_tokens = free // block_bytes * kernels.block_size
        left = None if device.type == "cpu" else self._left_for_cache(most_tokens)
        blocks = cache_blocks(settings, free, block_bytes, kernels.block_size, self._longest, left)
        if left is not None and blocks * block_bytes + settings.adapter_memory > left:
            self.notes.append("cache_memory leaves too little memory for the largest step")
        self.adapter_room = adapter_room(settings, free, blocks * block_bytes, left)
        self._compile(blocks)
        free_memory(device)  # cuBLAS and CUDA itself cannot take what torch keeps
        if settings.cache_memory is None:  # or the GPU may be shared, and what is free now says little
            keep_margin(device)
        self.capacity = Capacity(kernels.block_size, blocks, asynchronous=kernels.asynchronous)
        self.name = f"{type(model).__name__.lower()} on {kernels.name} kernels"

    def encode(self, step: Step) -> None:
        assert self._encode is not None
        self._encode(step)

    def forward(self, step: Step) -> Tensor:
        assert self._decode is not None
        return self._decode(step)

    def log_softmax(self, logits: Tensor) -> Tensor:
        return self._kernels.log_softmax(logits)

    def top_scores(self, scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
        return self._kernels.top_scores(scores, count)

    def add_adapter(self, updates: Updates) -> int:
        check_adapter_fits(self._slots.nbytes(updates) - self._bundled_bytes, self.adapter_room)
        slot = self._slots.free_slot()
        refusal: AdapterError | None = None
        try:
            self._recompile(lambda: self._slots.fill(slot, updates))
        except (torch.OutOfMemoryError, MemoryError):
            refusal = AdapterMemoryError(NO_MEMORY_FOR_ADAPTER)
        except (LoadError, RuntimeError) as error:
            refusal = AdapterError(f"The kernels cannot take the adapter: {error}")
        if refusal:  # outside the handler, whose traceback holds tensors
            self.remove_adapter(slot)
            raise refusal
        return slot

    def remove_adapter(self, number: int) -> None:
        self._recompile(lambda: self._slots.clear(number))

    def close(self) -> None:
        self._kernels.close()
        self._drop_passes()
        del self._kernels, self._model, self._slots

    def _recompile(self, change: Callable[[], None]) -> None:
        """The tape and the graphs hold the adapters' addresses. They go first, and give back their memory."""
        self._drop_passes()
        change()
        self._compile()
        free_memory(self.device)

    def _drop_passes(self) -> None:
        self._encode = self._decode = None

    def _compile(self, new_blocks: int = 0) -> None:
        """On a new cache of that many blocks, or else on the one in use."""
        kernels, model, rows = self._kernels, self._model, self._step_tokens + self._sequences
        if new_blocks:
            kernels.allocate(model.cache_layers, model.heads, new_blocks)
        if hasattr(model, "encode"):
            longest_step = max(rows, self._window.prompt)
            self._encode = kernels.compile(model.encode, longest_step, self._longest, decodes=False)
        self._decode = kernels.compile(model.decode, rows, self._longest, decodes=True)

    def _left_for_cache(self, most_tokens: int) -> int:
        """Measured on the least cache, with graphs that are captured again on the real one."""
        self._compile(CHECKED_BLOCKS)
        left = free_at_peak(self.device, lambda: self._run_largest_step(max(most_tokens, 1)))
        self._drop_passes()
        free_memory(self.device)  # gives back what the step and the graphs took, so the cache is one piece
        return left - sampler_bytes(self._sequences, self.vocabulary) - _WORKSPACE - GPU_MARGIN

    def _run_largest_step(self, most_tokens: int) -> None:
        """A full batch and a full chunk, all at the end of the window, after the longest encoder prompt.

        Any step may have to run plainly, in memory beside the graphs' own. So these exceed every graph:
        the encoder's by a token, and the decoder's by its outputs.
        """
        prompt = min(self._window.prompt, most_tokens)
        end = min(self._window.decoder, most_tokens)
        block_size = self._kernels.block_size

        def table(tokens: int) -> list[int]:
            return [0] * -(-tokens // block_size)

        def lengths(tokens: int, longest: int) -> list[int]:
            """Several, where a step is longer than the window."""
            return [min(longest, tokens - first) for first in range(0, tokens, longest)]

        if self._encode:
            tokens = max(self._step_tokens + self._sequences, prompt) + 1
            prompts = [Span(0, [0] * length, 0, table(length), 0) for length in lengths(tokens, prompt)]
            self._encode(Step.of(prompts, block_size))
        spans = [
            Span(0, [0] * length, end - length, table(end), 1, 0, table(prompt), prompt)
            for length in [1] * self._sequences + lengths(self._step_tokens, min(prompt, end))
        ]
        copies = np.tile([1, 0], (self._sequences, 1))
        self.forward(Step.of(spans, block_size, copies=copies))
