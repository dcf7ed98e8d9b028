"""What cannot carry over to vLLM. Each check raises one DeployError that lists all that it finds."""

import re
from collections.abc import Iterator
from pathlib import Path

from sagegen.errors import quote
from sagegen.hooks.user_code import find_code
from sagegen.models.quantization.schemes import BITSANDBYTES
from sagegen.settings import Settings
from sagegen.settings.task import HF_TASK, PLAIN_TASKS
from sagegen.sources.files import ADAPTER_CONFIG, GENERATION_CONFIG, read_json
from sagegen_deploy.aws.client import DeployError, Json
from sagegen_deploy.aws.containers.adapter_defaults import (
    differing_defaults,
    generation_config,
    has_own_template,
)
from sagegen_deploy.aws.containers.vllm.flags import RANKS
from sagegen_deploy.aws.sizing.footprint import Footprint
from sagegen_deploy.bundle import Bundle

# The settings that packaging settles, that become flags, or that ask only for what vLLM does anyway.
_CARRIED = (
    "preset", "model", "revision", "tokenizer", "fallback_tokenizer", "base_model", "adapters", "api_key",
    "trust_remote_code", "config", "dtype", "max_input_tokens", "max_batch_size", "max_step_tokens",
    "cache_memory", "prefix_cache", "cuda_graphs", "speculation", "unknown_keys", "unknown_models", "task",
)  # fmt: skip
# What vLLM's LoRA refuses or passes over.
_PLAIN = {"peft_type": "LORA", "bias": "none"}
_PEFT_OPTIONS = (
    "use_dora", "modules_to_save", "rank_pattern", "alpha_pattern", "lora_bias", "trainable_token_indices",
    "layer_replication", "alora_invocation_tokens",
)  # fmt: skip
# The generation defaults that change answers and that vLLM does not read, each with the value that is none.
_UNREAD_DEFAULTS = {
    "num_beams": 1, "typical_p": 1, "encoder_repetition_penalty": 1, "guidance_scale": 1,
    "no_repeat_ngram_size": 0, "min_length": 0, "min_new_tokens": 0, "epsilon_cutoff": 0, "eta_cutoff": 0,
    "penalty_alpha": 0, "bad_words_ids": [], "suppress_tokens": [], "begin_suppress_tokens": [],
    "sequence_bias": [], "stop_strings": [], "forced_bos_token_id": None, "forced_eos_token_id": None,
    "exponential_decay_length_penalty": None,
}  # fmt: skip
# Those that it reads, but only from the base's file.
_READ_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "max_new_tokens")


def check_model(footprint: Footprint) -> None:
    """Refuses a model or a setting that vLLM lacks. It needs no weights."""
    _refuse(list(_model_problems(footprint)))


def check_bundle(bundle: Bundle) -> None:
    """Refuses what `check_model` does, and any script, adapter or generation default that vLLM lacks."""
    problems = list(_bundle_problems(bundle))
    if not bundle.source.problem:
        problems += _model_problems(Footprint.of(bundle.source))
    _refuse(problems)


def check_adapter(name: str, folder: Path, base: Path, highest_rank: int) -> None:
    """Refuses an adapter that a running vLLM would not serve rightly. `base` has its model's small files."""
    _refuse(
        [*_lora_problems(name, folder, highest_rank), *_adapter_default_problems(name, folder, base, base)]
    )


def _refuse(problems: list[str]) -> None:
    """Raises DeployError with a list of `problems`, unless there are none."""
    if problems:
        listed = "".join(f"\n  {problem}" for problem in problems)
        raise DeployError(
            f"These cannot carry over to vLLM:{listed}\nLeave them out, or give --engine sagegen."
        )


def _model_problems(footprint: Footprint) -> Iterator[str]:
    """Yields what vLLM lacks of the model's family, its quantization, its task and its settings."""
    model = footprint.model
    settings = footprint.settings
    if not footprint.suits_vllm:
        kind = "seq2seq model" if model.seq2seq else "model"
        yield f"a {kind} of the type {model.type}"
    if model.scheme and model.scheme.name in BITSANDBYTES:
        yield "a checkpoint that bitsandbytes quantized (vLLM takes AWQ, GPTQ and FP8)"
    if settings.task not in PLAIN_TASKS:
        yield f"the task {quote(settings.task)} (or {HF_TASK}), which an update keeps until --set task="
    yield from _setting_problems(settings)


def _setting_problems(settings: Settings) -> Iterator[str]:
    """Yields each setting that only sagegen's engine has, and that is not at its default."""
    defaults = Settings()
    origin = f" (the preset {settings.preset} may set it)" if settings.preset else ""
    for key, value in settings:
        if key in ("parameters", "sampling") and value.given():
            yield f"defaults for {', '.join(value.given())}, which each request can send{origin}"
        elif key not in _CARRIED and value != getattr(defaults, key) and (key, value) != ("device", "cuda"):
            yield f"the setting {key}{origin}"


def _bundle_problems(bundle: Bundle) -> Iterator[str]:
    """Yields what vLLM lacks of the bundle's script, its adapters and its generation config."""
    source = bundle.source
    script = find_code(source, None).script
    if script:
        yield f"the hooks of {script}"
    if source.adapter:
        yield "an adapter as MODEL, as requests would get its base: deploy that with --adapter NAME=PLACE"
    for name, folder in source.adapters.items():
        yield from _lora_problems(name, folder, RANKS[-1])
        yield from _adapter_default_problems(name, folder, source.weights, source.tokenizer)
    unread = _unread_defaults(generation_config(source.weights))
    if unread:
        yield f"{', '.join(unread)} in the model's {GENERATION_CONFIG}, which vLLM would pass over"


def _adapter_default_problems(name: str, folder: Path, weights: Path, tokenizer: Path) -> Iterator[str]:
    """Yields where an adapter's template and defaults differ from its base's, which vLLM would use."""
    if has_own_template(folder, tokenizer):
        yield f"the adapter {quote(name)}, whose chat template is not the model's"
    generation = generation_config(folder)
    keys = differing_defaults(generation, generation_config(weights), _READ_DEFAULTS)
    keys += _unread_defaults(generation)
    if keys:
        yield f"the adapter {quote(name)}, whose {GENERATION_CONFIG} has its own {', '.join(keys)}"


def _unread_defaults(generation: Json) -> list[str]:
    """Returns the keys of a generation config that change answers, and that vLLM does not read."""
    return [key for key, neutral in _UNREAD_DEFAULTS.items() if generation.get(key) not in (None, neutral)]


def _lora_problems(name: str, folder: Path, highest_rank: int) -> Iterator[str]:
    """Yields a line if the adapter is more than plain LoRA, or has a rank or a name that vLLM refuses."""
    config = read_json(folder / ADAPTER_CONFIG)
    lacking = [key for key in _PEFT_OPTIONS if config.get(key)]
    lacking += [f"{key} {config[key]}" for key, only in _PLAIN.items() if config.get(key, only) != only]
    if config.get("r", 0) > highest_rank:
        lacking.append(f"a rank above {highest_rank}")
    if not re.fullmatch(r"\w[\w./-]*", name, re.ASCII):
        lacking.append("a name that is more than letters, digits and _./-")
    if lacking:
        yield f"the adapter {quote(name)}, which has {' and '.join(lacking)}"
