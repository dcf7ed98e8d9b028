"""From a model's files to a runner."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from sagegen.errors import LoadError, SettingsError
from sagegen.kernels.interface import Kernels
from sagegen.models.checkpoint import Checkpoint
from sagegen.models.config import Config, as_mapping, load_config
from sagegen.models.defaults import Defaults, generation_defaults
from sagegen.models.device import current, default_threads, inspect_machine
from sagegen.models.facts import ModelFacts, Window
from sagegen.models.fused_sampler import load_fused_sampler
from sagegen.models.lora import Adapters
from sagegen.models.plan import Plan, check_fits, make_plan, why_not_transformers_code
from sagegen.models.registry import FAMILIES
from sagegen.models.runner import Runner, UnsupportedError
from sagegen.models.tuned_runner import Family, TunedRunner, make_kernels
from sagegen.models.unused import check_head_saved
from sagegen.models.weights import Weights, check_plain_lora
from sagegen.settings import Settings
from sagegen.sources import Source
from sagegen.types import ModelInfo

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadedModel:
    """A runner, with what the service needs to know of its model."""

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
    """Loads a model on the tuned runner if it can have that, or else on the general one.

    `gpu_id` is the GPU that a toolkit gave this worker.
    """
    settings = source.settings
    config = load_config(source.weights, settings)
    defaults = generation_defaults(source.weights, config, settings)
    checkpoint = Checkpoint(source.weights)
    check_head_saved(checkpoint, config)
    adapters = Adapters.of(source)
    if adapters.merged and not settings.merge_adapter and not adapters.merged.beyond_plain_lora():
        adapters = adapters.unmerged()
    facts = ModelFacts.of(source, as_mapping(config))
    machine = inspect_machine(settings, gpu_id)
    if facts.scheme and not facts.scheme.allows(settings.quantize):
        raise SettingsError(
            f'quantize is "{settings.quantize}", but the checkpoint is quantized otherwise; use "none".'
        )
    plan = make_plan(facts, settings, machine)
    threads = settings.threads or default_threads()
    _warn_of_short_window(settings, plan.window)

    runner: Runner
    if not plan.why_general:
        check_fits(facts, machine, plan)
        try:
            runner, adapters = _load_tuned(source, facts, config, checkpoint, adapters, plan, threads)
        except UnsupportedError as error:
            plan = make_plan(facts, settings, machine, str(error))
    if plan.why_general:  # outside the handler, whose traceback holds the weights read so far
        _check_general_allowed(source, plan.why_general)
        check_fits(facts, machine, plan)
        # These import most of transformers, which takes seconds.
        from sagegen.models.hf_runner.general import GeneralRunner
        from sagegen.models.hf_runner.pretrained import load_pretrained

        runner = GeneralRunner(
            model=load_pretrained(source, config, checkpoint, adapters, plan),
            num_bundled_adapters=len(adapters.selectable),
            settings=settings,
            window=plan.window,
            seq2seq=defaults.decoder_start is not None,
            threads=threads,
        )
        runner.notes.insert(0, f"no tuned runner: {plan.why_general}")
    if plan.kernels == "triton":
        runner.draw = load_fused_sampler(runner, required=settings.kernels == "triton")
    _note_refused_prompts(runner, plan.window, adapters, tokenizer_size)

    merged_adapter = adapters.merged.folder if adapters.merged else None
    return LoadedModel(
        runner=runner,
        info=describe_model(source.name, config, plan, runner, threads, tuple(source.adapters)),
        window=plan.window,
        defaults=defaults,
        adapter_numbers=adapters.numbers,
        merged_adapter=merged_adapter,
        dtype=getattr(torch, plan.dtype),
        settings=plan.settings,
    )


def _load_tuned(
    source: Source, facts: ModelFacts, config: Config, checkpoint: Checkpoint, adapters: Adapters, plan: Plan,
    threads: int,
) -> tuple[Runner, Adapters]:  # fmt: skip
    """Loads the tuned runner, and returns it with the adapters as it holds them: merged or not.

    It takes the model's hand-written family, or else transformers' own code. Raises UnsupportedError for a
    model that must have the general runner after all.
    """
    check_plain_lora(adapters)
    if not plan.merges_adapter:
        adapters = adapters.unmerged()
    with _explaining_lack_of_memory():
        lack = None
        if config.model_type in FAMILIES and plan.settings.runner != "transformers":
            try:
                weights_on = partial(Weights, checkpoint, adapters, plan=plan)
                return build_tuned(config, plan, threads, weights_on), adapters
            except UnsupportedError as error:
                if why_not_transformers_code(facts, plan.settings):
                    raise
                lack = str(error)

        # This imports most of transformers, which takes seconds.
        from sagegen.models.transformers.family import load_transformers_model

        try:
            tensors, family = load_transformers_model(source, facts, config, checkpoint, plan)
            runner = build_tuned(
                config, plan, threads, partial(Weights, tensors, adapters, plan=plan), family
            )
        except UnsupportedError as error:
            raise UnsupportedError(lack or str(error)) from None
    if lack:
        runner.notes.insert(0, f"no hand-written family: {lack}")
    return runner, adapters


@contextmanager
def _explaining_lack_of_memory() -> Iterator[None]:
    """Turns a GPU's lack of memory in the `with` block into a LoadError that names the remedies."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise LoadError(
            "The GPU has too little memory for the weights and the largest step. Quantize the model, "
            "lower max_step_tokens, max_batch_size or max_input_tokens, or use a larger GPU."
        ) from error


def build_tuned(
    config: Config, plan: Plan, threads: int, weights_on: Callable[[Kernels], Weights],
    family: Family | None = None,
) -> Runner:  # fmt: skip
    """Makes the plan's kernels, and the tuned runner on them. If that fails, the kernels are closed."""
    with current(torch.device(plan.device)), ExitStack() as on_failure:
        kernels = make_kernels(plan, plan.settings, threads)
        on_failure.callback(kernels.close)
        runner = TunedRunner(config, weights_on(kernels), plan.settings, plan, threads, family)
        on_failure.pop_all()
    return runner


def _check_general_allowed(source: Source, why_general: str) -> None:
    """Raises LoadError if a setting needs the tuned runner, which this model cannot have."""
    demand = source.settings.demands_tuned_runner()
    if demand:
        raise LoadError(f"{demand}, but {source.name} cannot have the tuned runner: {why_general}.")


def _warn_of_short_window(settings: Settings, window: Window) -> None:
    """Logs a warning if `max_input_tokens` asks for more than the model's window allows."""
    wanted = settings.max_input_tokens or 0
    if wanted > window.prompt + 1:
        logger.warning(
            "max_input_tokens is %d, but this model's window allows only %d.", wanted, window.prompt
        )


def _note_refused_prompts(runner: Runner, window: Window, adapters: Adapters, tokenizer_size: int) -> None:
    """Adds a note for prompts that fit the window but will be refused: for their length, or their tokens."""
    cache_tokens = runner.capacity.blocks * runner.capacity.block_size
    if cache_tokens < window.prompt:
        runner.notes.append(f"the cache is too small for a prompt of over {cache_tokens:,} tokens")
    if adapters.all() and tokenizer_size > runner.vocabulary:
        num_lacking = tokenizer_size - runner.vocabulary
        runner.notes.append(
            f"{num_lacking:,} added tokens have no embeddings, so prompts with them are refused"
        )


def describe_model(
    name: str, config: Config, plan: Plan, runner: Runner, threads: int, adapters: tuple[str, ...] = ()
) -> ModelInfo:
    """Returns what users are told of the loaded model: its runner, device, precision and limits."""
    device = "several GPUs" if plan.spread else plan.device
    max_batch_size = runner.capacity.max_rows(plan.settings.max_batch_size) if runner.capacity.batches else 1
    return ModelInfo(
        name=name,
        architecture=config.model_type,
        seq2seq=bool(config.is_encoder_decoder),
        runner=runner.name,
        device=device,
        precision=_describe_precision(plan),
        threads=threads,
        max_input_tokens=plan.window.prompt,
        max_total_tokens=plan.window.decoder,
        max_batch_size=max_batch_size,
        cache_tokens=runner.capacity.blocks * runner.capacity.block_size,
        adapters=adapters,
        notes=tuple(runner.notes),
    )


def _describe_precision(plan: Plan) -> str:
    """Names how the weights are quantized, or else the type that the model computes in."""
    if plan.settings.quantize != "none":
        return plan.settings.quantize
    if plan.scheme:
        return "a quantized checkpoint"
    return plan.dtype
