"""`--engine vllm`: a bundle's weights and adapters in AWS's vLLM image, and what cannot go there."""

import json
import posixpath
import re
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from sagegen.errors import quote
from sagegen.hooks.user_code import find_code
from sagegen.models.quantization.schemes import BITSANDBYTES
from sagegen.settings import SETTINGS_FILE, Settings
from sagegen.settings.task import HF_TASK, PLAIN_TASKS
from sagegen.sources.chat_template import read_chat_template
from sagegen.sources.files import ADAPTER_CONFIG, GENERATION_CONFIG, read_json
from sagegen_deploy.aws.arguments import AnyOptions, EndpointOptions
from sagegen_deploy.aws.client import DeployError, Json
from sagegen_deploy.aws.model.environment import check_count
from sagegen_deploy.aws.sizing.footprint import Footprint
from sagegen_deploy.aws.sizing.sizer import Sizing
from sagegen_deploy.bundle import Bundle

PREFIX = "SM_VLLM_"  # the image turns SM_VLLM_X_Y into the flag --x-y, and a JSON list into its values
SERVED_NAMES = f"{PREFIX}SERVED_MODEL_NAME"
_ROOT = "/opt/ml/model"
_MAX_VALUE = 1024  # bytes
_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # the limits that vLLM can be given
ADDED_RANK = 64  # for the adapters that a component takes later
SLOTS = 4  # adapters in one batch; each slot takes GPU memory at the highest rank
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


def runs(variables: Mapping[str, str]) -> bool:
    """Whether a model is vLLM's, by its `Environment`."""
    return any(name.startswith(PREFIX) for name in variables)


def check(footprint: Footprint) -> None:
    """What can be refused before the weights are downloaded."""
    _refuse(list(_model_problems(footprint)))


def check_added(name: str, folder: Path, base: Path, variables: Mapping[str, str]) -> None:
    """Of an adapter for a running model with that `Environment`. `base` has that model's small files."""
    highest_rank = int(variables.get(f"{PREFIX}MAX_LORA_RANK", ADDED_RANK))
    _refuse([*_adapter_problems(name, folder, highest_rank), *_own_defaults(name, folder, base, base)])


def without_code(bundle: Bundle) -> Bundle:
    """The weights, tokenizer, adapters and settings of `bundle`. Refuses one that needs more."""
    problems = list(_bundle_problems(bundle))
    _refuse(problems if bundle.source.problem else [*problems, *_model_problems(Footprint.of(bundle.source))])
    return replace(
        bundle, entries=tuple(each for each in bundle.entries if not each.name.startswith("code/"))
    )


def footprint(options: AnyOptions, bundle: Bundle) -> Footprint:
    slots, rank = _lora(options, bundle)
    return replace(Footprint.of(bundle.source), lora_ranks=slots * rank)


def environment(options: EndpointOptions, bundle: Bundle, sizing: Sizing) -> dict[str, str]:
    """The user's own variables win."""
    source, settings, degree = bundle.source, bundle.source.settings, sizing.tensor_parallel or 1
    places = tomllib.loads(
        next(each for each in bundle.entries if each.name == SETTINGS_FILE).read().decode()
    )
    slots, rank = _lora(options, bundle)
    flags = {
        "model": _path(places.get("model", ".")),
        "tokenizer": "tokenizer" in places and _path(places["tokenizer"]),
        # vLLM refuses a request whose `model` is not one of these, unless it is empty.
        "served_model_name": [options.name, *([] if source.local else [source.name])],
        "tensor_parallel_size": degree,
        "max_num_seqs": settings.max_batch_size,
        "max_num_batched_tokens": "max_step_tokens" in settings.model_fields_set and settings.max_step_tokens,
        "max_model_len": settings.max_input_tokens and Footprint.of(source).longest,
        "kv_cache_memory_bytes": (settings.cache_memory or 0) // degree,  # on each GPU
        "dtype": settings.dtype != "auto" and settings.dtype,
        "hf_overrides": settings.config,
        "trust_remote_code": settings.trust_remote_code,
        "no_enable_prefix_caching": not settings.prefix_cache,
        "enforce_eager": not settings.cuda_graphs,
        "enable_lora": bool(slots),
        "max_loras": slots,
        "max_lora_rank": rank,
        "lora_modules": [f"{name}={_path(home)}" for name, home in places.get("adapters", {}).items()],
    }
    variables = {
        PREFIX + flag.upper(): value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
        for flag, value in flags.items()
        if value
    }
    if options.is_component:  # or SageMaker's adapter routes are missing
        variables["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "true"
    variables |= options.env
    for name in (name for name, value in variables.items() if len(value.encode()) > _MAX_VALUE):
        remedy = " Bundle fewer adapters, and add the rest with `sagegen adapter add`." * ("LORA" in name)
        raise DeployError(f"{name} would have more than SageMaker's {_MAX_VALUE:,} bytes.{remedy}")
    check_count(variables)
    return dict(sorted(variables.items()))


def _path(home: str) -> str:
    return posixpath.normpath(f"{_ROOT}/{home}")


def _lora(options: AnyOptions, bundle: Bundle) -> tuple[int, int]:
    """How many adapters one batch may use, and their highest rank. Zeros for none."""
    ranks = [read_json(folder / ADAPTER_CONFIG).get("r", 8) for folder in bundle.source.adapters.values()]
    if isinstance(options, EndpointOptions) and options.is_component:
        ranks += [ADDED_RANK] * SLOTS
    return min(len(ranks), SLOTS), next(limit for limit in _RANKS if limit >= max(ranks)) if ranks else 0


def _refuse(problems: list[str]) -> None:
    if problems:
        listed = "".join(f"\n  {problem}" for problem in problems)
        raise DeployError(
            f"These cannot carry over to vLLM:{listed}\nLeave them out, or give --engine sagegen."
        )


def _model_problems(footprint: Footprint) -> Iterator[str]:
    model, settings, defaults = footprint.model, footprint.settings, Settings()
    if not footprint.suits_vllm:
        yield f"a {'seq2seq ' * model.seq2seq}model of the type {model.type}"
    if model.scheme and model.scheme.name in BITSANDBYTES:
        yield "a checkpoint that bitsandbytes quantized (vLLM takes AWQ, GPTQ and FP8)"
    if settings.task not in PLAIN_TASKS:
        yield f"the task {quote(settings.task)} (or {HF_TASK}), which an update keeps until --set task="
    origin = f" (the preset {settings.preset} may set it)" if settings.preset else ""
    for key, value in settings:
        if key in ("parameters", "sampling") and value.given():
            yield f"defaults for {', '.join(value.given())}, which each request can send{origin}"
        elif key not in _CARRIED and value != getattr(defaults, key) and (key, value) != ("device", "cuda"):
            yield f"the setting {key}{origin}"


def _bundle_problems(bundle: Bundle) -> Iterator[str]:
    source = bundle.source
    if script := find_code(source, None).script:
        yield f"the hooks of {script}"
    if source.adapter:
        yield "an adapter as MODEL, as requests would get its base: deploy that with --adapter NAME=PLACE"
    for name, folder in source.adapters.items():
        yield from _adapter_problems(name, folder, _RANKS[-1])
        yield from _own_defaults(name, folder, source.weights, source.tokenizer)
    if unread := _unread_defaults(generation_config(source.weights)):
        yield f"{', '.join(unread)} in the model's {GENERATION_CONFIG}, which vLLM would pass over"


def _own_defaults(name: str, folder: Path, weights: Path, tokenizer: Path) -> Iterator[str]:
    """vLLM prompts and decodes every adapter as it does the base."""
    template = read_chat_template(folder)
    if template is not None and template != read_chat_template(tokenizer):
        yield f"the adapter {quote(name)}, whose chat template is not the model's"
    own = generation_config(folder)
    base = generation_config(weights)
    differing = [key for key in _READ_DEFAULTS if own.get(key) not in (None, base.get(key))]
    if not end_tokens(own) <= end_tokens(base):
        differing.append("eos_token_id")
    if keys := [*differing, *_unread_defaults(own)]:
        yield f"the adapter {quote(name)}, whose {GENERATION_CONFIG} has its own {', '.join(keys)}"


def generation_config(folder: Path) -> Json:
    path = folder / GENERATION_CONFIG
    return read_json(path) if path.is_file() else {}


def end_tokens(generation: Json) -> set[object]:
    ids = generation.get("eos_token_id")
    return set(ids) if isinstance(ids, list) else {ids} - {None}


def _unread_defaults(generation: Json) -> list[str]:
    return [key for key, neutral in _UNREAD_DEFAULTS.items() if generation.get(key) not in (None, neutral)]


def _adapter_problems(name: str, folder: Path, highest_rank: int) -> Iterator[str]:
    config = read_json(folder / ADAPTER_CONFIG)
    lacking = [key for key in _PEFT_OPTIONS if config.get(key)]
    lacking += [f"{key} {config[key]}" for key, only in _PLAIN.items() if config.get(key, only) != only]
    if config.get("r", 0) > highest_rank:
        lacking.append(f"a rank above {highest_rank}")
    if not re.fullmatch(r"\w[\w./-]*", name, re.ASCII):
        lacking.append("a name that is more than letters, digits and _./-")
    if lacking:
        yield f"the adapter {quote(name)}, which has {' and '.join(lacking)}"
