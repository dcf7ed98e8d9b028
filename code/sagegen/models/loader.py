"""From a model's files to a runner."""

import logging
from dataclasses import dataclass
from pathlib import Path

import torch

from sagegen.errors import LoadError, SettingsError
from sagegen.models.checkpoint import Checkpoint
from sagegen.models.config import Config, as_mapping, load_config
from sagegen.models.defaults import Defaults, generation_defaults
from sagegen.models.device import current, default_threads, inspect_machine
from sagegen.models.facts import ModelFacts, Window
from sagegen.models.fused_sampler import load_fused_sampler
from sagegen.models.lora import Adapters
from sagegen.models.plan import Plan, check_fits, make_plan
from sagegen.models.runner import Runner, UnsupportedError
from sagegen.models.tuned_runner import TunedRunner, make_kernels
from sagegen.models.weights import Weights
from sagegen.settings import Settings
from sagegen.sources import Source
from sagegen.types import ModelInfo

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadedModel:
    runner: Runner
    info: ModelInfo
    window: Window
    defaults: Defaults
    adapter_numbers: dict[str | None, int]  # None is a request that names no adapter
    merged_adapter: Path | None  # one that is part of the weights
    dtype: torch.dtype
    settings: Settings  # the plan's


@torch.no_grad()
def load_model(source: Source, tokenizer_size: int, gpu_id: int | None = None) -> LoadedModel:
    settings = source.settings
    config = load_config(source.weights, settings)
    defaults = generation_defaults(source.weights, config, settings)
    checkpoint, adapters = Checkpoint(source.weights), Adapters.of(source)
    facts, machine = ModelFacts.of(source, as_mapping(config)), inspect_machine(settings, gpu_id)
    if facts.scheme and settings.quantize not in ("none", facts.scheme.name):
        raise SettingsError(
            f'quantize is "{settings.quantize}", but the checkpoint is quantized otherwise; use "none".'
        )
    added_tokens = adapters.all() and tokenizer_size > getattr(config, "vocab_size", tokenizer_size)
    plan = make_plan(facts, settings, machine, "an adapter added tokens" if added_tokens else None)
    window, threads = plan.window, settings.threads or default_threads()
    if (wanted := settings.max_input_tokens or 0) > window.prompt + 1:
        logger.warning(
            "max_input_tokens is %d, but this model's window allows only %d.", wanted, window.prompt
        )

    runner: Runner
    if not plan.why_general:
        check_fits(facts, machine, plan)
        try:
            with current(torch.device(plan.device)):
                runner, adapters = _load_tuned(config, checkpoint, adapters, plan, threads)
        except UnsupportedError as error:
            plan = make_plan(facts, settings, machine, str(error))
        except torch.OutOfMemoryError as error:
            raise LoadError(
                "The GPU has too little memory for the weights and the largest step. Quantize the model, "
                "lower max_step_tokens, max_batch_size or max_input_tokens, or use a larger GPU."
            ) from error
    if reason := plan.why_general:  # outside the handler, whose traceback holds the weights read so far
        if demand := settings.demands_tuned_runner():
            raise LoadError(f"{demand}, but {source.name} cannot have the tuned runner: {reason}.")
        check_fits(facts, machine, plan)
        # These import most of transformers, which takes seconds.
        from sagegen.models.hf_runner.general import GeneralRunner
        from sagegen.models.hf_runner.pretrained import load_pretrained

        model = load_pretrained(source, config, adapters, plan, tokenizer_size)
        runner = GeneralRunner(
            model, len(adapters.selectable), settings, window, defaults.decoder_start, threads
        )
        runner.notes.insert(0, f"no tuned runner: {reason}")
    if plan.kernels == "triton":
        runner.draw = load_fused_sampler(runner, required=settings.kernels == "triton")

    if (room := runner.capacity.blocks * runner.capacity.block_size) < window.prompt:
        runner.notes.append(f"the cache is too small for a prompt of over {room:,} tokens")
    narrow = "a quantized checkpoint" if facts.scheme else settings.quantize
    info = ModelInfo(
        name=source.name,
        architecture=config.model_type,
        seq2seq=defaults.decoder_start is not None,
        runner=runner.name,
        device="several GPUs" if plan.spread else plan.device,
        precision=plan.dtype if narrow == "none" else narrow,
        threads=threads,
        max_input_tokens=window.prompt,
        max_total_tokens=window.decoder,
        max_batch_size=plan.settings.max_batch_size if runner.capacity.batches else 1,
        cache_tokens=room,
        adapters=tuple(source.adapters),
        notes=tuple(runner.notes),
    )
    merged = adapters.merged.folder if adapters.merged else None
    dtype = getattr(torch, plan.dtype)
    return LoadedModel(runner, info, window, defaults, adapters.numbers, merged, dtype, plan.settings)


def _load_tuned(
    config: Config, checkpoint: Checkpoint, adapters: Adapters, plan: Plan, threads: int
) -> tuple[Runner, Adapters]:
    kernels = make_kernels(plan, plan.settings, threads)
    try:
        adapters = adapters if plan.merges_adapter else adapters.unmerged()
        weights = Weights(checkpoint, adapters, kernels, plan)
        return TunedRunner(config, weights, plan.settings, plan, threads), adapters
    except BaseException:
        kernels.close()
        raise
