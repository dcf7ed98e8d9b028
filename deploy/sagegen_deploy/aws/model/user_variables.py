"""Which of a deployed container's variables came from `--env`.

No release records that, so they are told from those that sagegen sets by their names and values.
"""

import re

from sagegen.settings import Settings
from sagegen_deploy.aws.arguments import TENSOR_PARALLEL
from sagegen_deploy.aws.client import Json
from sagegen_deploy.aws.model import environment, vllm
from sagegen_deploy.aws.model.contents import Contents
from sagegen_deploy.aws.sizing.instances import lookup

# The flags that sagegen sets on vLLM only when the bundle has that setting.
_VLLM_SETTINGS = {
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
_VLLM_PLACES = (
    "SM_VLLM_MODEL", "SM_VLLM_ENABLE_LORA", "SM_VLLM_LORA_MODULES", "VLLM_ALLOW_RUNTIME_LORA_UPDATING",
)  # fmt: skip


def user_variables(
    variables: dict[str, str], name: str, contents: Contents, instance_types: list[str], *, component: bool
) -> dict[str, str]:
    """The variables of the endpoint `name` that sagegen would not have set by itself."""
    if vllm.runs(variables):
        computed = _vllm_values(variables, name, contents, instance_types, component)
    else:
        computed = {key: variables.get(key) for key in environment.COMPUTED} | environment.FIXED_VALUES
    given = {key: value for key, value in variables.items() if value != computed.get(key)}
    if "PYTHONPATH" in given:
        folders = [folder for folder in given.pop("PYTHONPATH").split(":") if folder != environment.LAUNCHER]
        if folders:
            given["PYTHONPATH"] = ":".join(folders)
    return given


def affects_other_variables(name: str) -> bool:
    """Whether giving or removing this variable can change the server, or the variables that sagegen sets."""
    if name.startswith((vllm.PREFIX, *environment.FOR_A_TOOLKIT)):
        return True
    return name in ("PYTHONPATH", *environment.COMPUTED, *environment.FIXED_VALUES, *_VLLM_PLACES)


def _vllm_values(
    variables: dict[str, str], name: str, contents: Contents, instance_types: list[str], component: bool
) -> Json:
    """What sagegen would set. Where that cannot be worked out again, the container's own value stands in."""
    values: Json = {key: variables.get(key) for key in _VLLM_PLACES}
    values["SM_VLLM_MAX_NUM_SEQS"] = str(Settings().max_batch_size)
    settings = {key.partition(".")[0] for key in contents.settings}
    for key, setting in _VLLM_SETTINGS.items():
        if setting in settings:
            values[key] = variables.get(key)

    served = variables.get(vllm.SERVED_NAMES, "")
    names = re.findall(r'"([^"]*)"', served)
    # An export records no name for its model.
    if names in ([name], [name, contents.model]) or (contents.model is None and names[:1] == [name]):
        values[vllm.SERVED_NAMES] = served
    gpus = [instance.gpus for instance in map(lookup, instance_types) if instance]
    if gpus:
        values[TENSOR_PARALLEL] = str(min(gpus))

    slots = vllm.SLOTS if component else min(len(contents.adapters), vllm.SLOTS)
    values["SM_VLLM_MAX_LORAS"] = str(slots)
    rank = variables.get("SM_VLLM_MAX_LORA_RANK", "")
    if rank.isdecimal() and int(rank) <= vllm.ADDED_RANK:
        values["SM_VLLM_MAX_LORA_RANK"] = rank
    return values
