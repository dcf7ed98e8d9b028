"""From a model's files to a runner."""

import math
from dataclasses import dataclass

import torch

from sagegen.errors import LoadError, SettingsError
from sagegen.models.backend import choose_kernels, why_not_tuned
from sagegen.models.checkpoint import Checkpoint
from sagegen.models.config import (
    Config,
    Defaults,
    Window,
    generation_defaults,
    load_config,
    window_of,
    window_was_chosen,
)
from sagegen.models.lora import Adapters
from sagegen.models.placement import Machine, Placement, current, default_threads, place
from sagegen.models.quantization import saved_format
from sagegen.models.runner import Runner, UnsupportedError
from sagegen.models.sizes import GENERAL_CACHE_COPIES, T5_TYPES, cache_numbers
from sagegen.models.tuned import TunedRunner
from sagegen.models.weights import Weights
from sagegen.settings import Settings
from sagegen.sources import Source


@dataclass(frozen=True)
class LoadedModel:
    runner: Runner
    architecture: str
    window: Window
    defaults: Defaults
    adapter_numbers: dict[str, int]
    default_adapter: int
    device: str
    precision: str
    threads: int


@torch.no_grad()
def load_model(source: Source, tokenizer_size: int, gpu_id: int | None = None) -> LoadedModel:
    settings = source.settings
    config = load_config(source.weights, settings)
    defaults, window = generation_defaults(source.weights, config, settings), window_of(config, settings)
    checkpoint, adapters = Checkpoint(source.weights), Adapters.of(source)
    threads = settings.threads or default_threads()
    saved = saved_format(config)
    if saved and settings.quantize not in ("none", saved):
        raise SettingsError(
            f'quantize is "{settings.quantize}", but the checkpoint is quantized otherwise; use "none".'
        )
    placement = _place(settings, config, checkpoint, window, gpu_id)

    runner: Runner
    kernels = weights = None
    try:
        if adapters.all() and tokenizer_size > getattr(config, "vocab_size", tokenizer_size):
            raise UnsupportedError("an adapter added tokens")
        with current(placement.device):
            kernels = choose_kernels(config, settings, placement, threads)
            # The CPU kernels round to their own int8, after merging. Other formats keep an adapter on top.
            quantized = kernels.name != "numba" and (saved or settings.quantize != "none")
            own = adapters.unmerged() if quantized else adapters
            quantize = settings.quantize if quantized and not saved else "none"
            weights = Weights(checkpoint, own, kernels, placement, quantize)
            runner = TunedRunner(config, weights, settings, window, placement.device, threads)
        adapters, reason = own, None
    except BaseException as error:
        if kernels:
            kernels.close()
        if not isinstance(error, UnsupportedError):
            raise
        reason = str(error)
        if demand := settings.demands_tuned_runner():
            raise LoadError(f"{demand}, but {source.name} cannot have the tuned runner: {reason}.") from None
    if reason:  # outside the handler, whose traceback holds the weights read so far
        del kernels, weights
        # These import most of transformers, which takes seconds.
        from sagegen.models.hf_runner.pretrained import load_pretrained
        from sagegen.models.hf_runner.runner import GeneralRunner

        model = load_pretrained(source, config, checkpoint, adapters, placement, tokenizer_size)
        runner = GeneralRunner(
            model, len(adapters.selectable), settings, window, defaults.decoder_start, threads
        )
        runner.notes.insert(0, f"no tuned runner: {reason}")

    if (room := runner.capacity.blocks * runner.capacity.block_size) < window.prompt:
        runner.notes.append(f"the cache is too small for a prompt of over {room:,} tokens")

    precision = str(placement.dtype).removeprefix("torch.")
    narrow = "a quantized checkpoint" if saved else settings.quantize
    return LoadedModel(
        runner,
        config.model_type,
        window,
        defaults,
        adapters.numbers,
        adapters.default,
        "several GPUs" if placement.spread else str(placement.device),
        precision if narrow == "none" else narrow,
        threads,
    )


def _place(
    settings: Settings, config: Config, checkpoint: Checkpoint, window: Window, gpu_id: int | None
) -> Placement:
    parameters, wide = checkpoint.parameters, 0
    if saved_format(config):  # it stays as large as it is stored
        parameters, settings = checkpoint.stored_bytes // 2, settings.model_copy(update={"quantize": "none"})
    if config.model_type in (*T5_TYPES, "umt5"):
        wide = sum(
            math.prod(shape) for name, shape in checkpoint.shapes.items() if name.endswith(".wo.weight")
        )
    elif config.model_type == "longt5":  # transformers keeps none of it wide
        wide = parameters
    cache = cache_numbers(config.to_dict(), window.prompt)
    if why_not_tuned(config, settings):
        cache *= GENERAL_CACHE_COPIES
    elif settings.demands_tuned_runner() or not window_was_chosen(settings):
        cache = 0  # spreading would cost the model its runner, which is worth more than the end of its window
    machine = Machine.inspect(settings, gpu_id)
    return place(settings, machine, gpu_id, parameters, checkpoint.stored_bytes, wide, cache)
