"""A bundle's settings as vLLM's flags, which its image takes as variables."""

import json
import posixpath
import re
import tomllib

from sagegen.settings import SETTINGS_FILE, Settings
from sagegen.sources.files import ADAPTER_CONFIG, read_json
from sagegen_deploy.aws.choices import Choices
from sagegen_deploy.aws.client import Json
from sagegen_deploy.aws.model.deployed import DeployedModel
from sagegen_deploy.aws.sizing import instances
from sagegen_deploy.aws.sizing.footprint import Footprint
from sagegen_deploy.bundle import Bundle

PREFIX = "SM_VLLM_"  # the image turns SM_VLLM_X_Y into the flag --x-y, and a JSON list into its values
SERVED_NAMES = "SM_VLLM_SERVED_MODEL_NAME"
TENSOR_PARALLEL = "SM_VLLM_TENSOR_PARALLEL_SIZE"
MAX_RANK = "SM_VLLM_MAX_LORA_RANK"
RUNTIME_LORA = "VLLM_ALLOW_RUNTIME_LORA_UPDATING"  # without it, SageMaker's routes for adapters are missing
RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # the limits that vLLM can be given
ADDED_RANK = 64  # for the adapters that a component takes later
_SLOTS = 4  # adapters in one batch; each slot takes GPU memory at the highest rank
_ROOT = "/opt/ml/model"
# The variables that sagegen sets only when the bundle has that setting.
_FROM_SETTINGS = {
    "SM_VLLM_MAX_NUM_SEQS": "max_batch_size",
    "SM_VLLM_MAX_NUM_BATCHED_TOKENS": "max_step_tokens",
    "SM_VLLM_MAX_MODEL_LEN": "max_input_tokens",
    "SM_VLLM_KV_CACHE_MEMORY_BYTES": "cache_memory",
    "SM_VLLM_DTYPE": "dtype",
    "SM_VLLM_HF_OVERRIDES": "config",
    "SM_VLLM_TOKENIZER": "tokenizer",
    "SM_VLLM_TRUST_REMOTE_CODE": "trust_remote_code",
    "SM_VLLM_NO_ENABLE_PREFIX_CACHING": "prefix_cache",
    "SM_VLLM_ENFORCE_EAGER": "cuda_graphs",
}
# The variables that follow from where the bundle has its parts.
_FROM_LAYOUT = ("SM_VLLM_MODEL", "SM_VLLM_ENABLE_LORA", "SM_VLLM_LORA_MODULES", RUNTIME_LORA)


def variables(choices: Choices, bundle: Bundle, degree: int) -> dict[str, str]:
    """Returns the variables that have vLLM serve `bundle` on `degree` GPUs."""
    # vLLM refuses a request whose `model` is not one of these, unless it is empty.
    served_names = [choices.owner(bundle)]
    if not bundle.source.local:
        served_names.append(bundle.source.name)
    slots, rank = lora_limits(choices, bundle)
    flags = {
        "served_model_name": served_names,
        "tensor_parallel_size": degree,
        "enable_lora": slots > 0,
        "max_loras": slots,
        "max_lora_rank": rank,
        **_layout_flags(bundle),
        **_settings_flags(bundle, degree),
    }
    # A flag whose value is false, zero or empty is left to vLLM's default.
    result = {PREFIX + flag.upper(): _as_text(value) for flag, value in flags.items() if value}
    if choices.is_component:
        result[RUNTIME_LORA] = "true"
    return result


def lora_limits(choices: Choices, bundle: Bundle) -> tuple[int, int]:
    """Returns how many adapters one batch may use, and their highest rank. Both are 0 with no adapters."""
    ranks = [read_json(folder / ADAPTER_CONFIG).get("r", 8) for folder in bundle.source.adapters.values()]
    if choices.is_component:
        ranks += [ADDED_RANK] * _SLOTS
    if not ranks:
        return 0, 0
    return min(len(ranks), _SLOTS), next(limit for limit in RANKS if limit >= max(ranks))


def recomputed(deployed: DeployedModel) -> dict[str, str | None]:
    """Returns what `variables` gave a deployed model. Where that is not known, its own value stands in."""
    actual = deployed.variables
    contents = deployed.contents
    values = {name: actual.get(name) for name in _FROM_LAYOUT}
    values["SM_VLLM_MAX_NUM_SEQS"] = str(Settings().max_batch_size)
    settings = {key.partition(".")[0] for key in contents.settings}
    for name, setting in _FROM_SETTINGS.items():
        if setting in settings:
            values[name] = actual.get(name)
    if _has_default_served_names(deployed):
        values[SERVED_NAMES] = actual[SERVED_NAMES]
    pool = instances.known(deployed.instance_types)
    if pool:
        values[TENSOR_PARALLEL] = str(min(instance.gpus for instance in pool))
    slots = _SLOTS if deployed.is_component else min(len(contents.adapters), _SLOTS)
    values["SM_VLLM_MAX_LORAS"] = str(slots)
    rank = actual.get(MAX_RANK, "")
    if rank.isdecimal() and int(rank) <= ADDED_RANK:
        values[MAX_RANK] = rank
    return values


def _has_default_served_names(deployed: DeployedModel) -> bool:
    """Whether a deployed model answers to its endpoint's name, and to no other but its Hub id."""
    names = re.findall(r'"([^"]*)"', deployed.variables.get(SERVED_NAMES, ""))
    hub_id = deployed.contents.model
    if hub_id is None:  # an export records no name for its model
        return names[:1] == [deployed.endpoint]
    return names in ([deployed.endpoint], [deployed.endpoint, hub_id])


def _layout_flags(bundle: Bundle) -> Json:
    """Returns the flags that say where the model, its tokenizer and its adapters are in the container."""
    entry = next(entry for entry in bundle.entries if entry.name == SETTINGS_FILE)
    places = tomllib.loads(entry.read().decode())
    flags: Json = {"model": _mounted(places.get("model", "."))}
    if "tokenizer" in places:
        flags["tokenizer"] = _mounted(places["tokenizer"])
    flags["lora_modules"] = [f"{name}={_mounted(home)}" for name, home in places.get("adapters", {}).items()]
    return flags


def _settings_flags(bundle: Bundle, degree: int) -> Json:
    """Returns the flags that stand for the bundle's settings."""
    settings = bundle.source.settings
    flags: Json = {
        "max_num_seqs": settings.max_batch_size,
        "hf_overrides": settings.config,
        "trust_remote_code": settings.trust_remote_code,
        "no_enable_prefix_caching": not settings.prefix_cache,
        "enforce_eager": not settings.cuda_graphs,
    }
    if "max_step_tokens" in settings.model_fields_set:
        flags["max_num_batched_tokens"] = settings.max_step_tokens
    if settings.max_input_tokens:
        flags["max_model_len"] = Footprint.of(bundle.source).longest
    if settings.cache_memory:
        flags["kv_cache_memory_bytes"] = settings.cache_memory // degree  # on each GPU
    if settings.dtype != "auto":
        flags["dtype"] = settings.dtype
    return flags


def _mounted(folder: str) -> str:
    """Returns the path at which the container sees a folder of the bundle."""
    return posixpath.normpath(f"{_ROOT}/{folder}")


def _as_text(value: object) -> str:
    """Writes a flag's value for a variable: text as it is, and anything else as compact JSON."""
    if isinstance(value, str):
        return value
    return json.dumps(value, separators=(",", ":"))
