"""A model's config, with the user's overrides, and what follows from it."""

import logging
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING, AutoConfig

from sagegen.errors import LoadError, RequestError, SettingsError, quote, suggest
from sagegen.models.facts import ModelFacts
from sagegen.parameters import Parameters, is_inert
from sagegen.settings import Settings
from sagegen.settings.task import check_task, pipeline_of
from sagegen.sources.files import CONFIG, read_json

logger = logging.getLogger(__name__)

Config = Any  # a transformers PreTrainedConfig, whose attributes differ by architecture

_LIBRARY_MAX_LENGTH = 20  # old checkpoints saved transformers' own default, which nobody chose
_TASK_KEYS = ("prefix", "task_specific_params")


@dataclass(frozen=True)
class Defaults:
    parameters: Parameters
    decoder_start: int | None  # None for a causal model
    task: str | None = None  # the setting's, with the languages that the config gives a bare "translation"
    prefix: str = ""
    task_prefixes: Mapping[str, str] = field(default_factory=dict)  # of each task that the config lists


def needs_remote_code(folder: Path) -> bool:
    """A built-in class wins over the repository's own, which often no longer imports."""
    stored = read_json(folder / CONFIG)
    return "auto_map" in stored and stored.get("model_type") not in CONFIG_MAPPING


def load_config(folder: Path, settings: Settings) -> Config:
    remote = needs_remote_code(folder)
    if remote and not settings.trust_remote_code:
        raise LoadError(
            f"The model in {folder} brings its own code. Read it, then set trust_remote_code = true."
        )
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=remote)
    except Exception as error:  # config classes raise many kinds
        raise LoadError(f"{folder / CONFIG} cannot be loaded: {error}") from error
    if settings.config:
        config = _override(config, read_json(folder / CONFIG), settings.config)
    config.use_cache = True  # MPT's config turns it off
    if 0 < ModelFacts(as_mapping(config), Counter()).short_rope_window <= (settings.max_input_tokens or 0):
        logger.warning("max_input_tokens is past longrope's short window, so its long factors always apply.")
        rope = config.get_text_config().rope_parameters
        rope["short_factor"] = rope["long_factor"]
    return config


def as_mapping(config: Config) -> dict[str, Any]:
    """With each figure also under the name that all architectures share."""
    return {**config.to_dict(), **{name: getattr(config, name, None) for name in config.attribute_map}}


def _override(config: Config, stored: dict[str, Any], overrides: Mapping[str, Any]) -> Config:
    """Builds the config anew from its file, since its class derives some values from others."""
    known = {*stored, *config.to_dict(), *config.attribute_map, "rope_scaling", "rope_theta", *_TASK_KEYS}
    for key, value in overrides.items():
        if key not in known:
            raise SettingsError(
                f"config.{key}: a {config.model_type} model has no such key.{suggest(key, known)}"
            )
        both_tables = isinstance(value, Mapping) and isinstance(stored.get(key), Mapping)
        stored[config.attribute_map.get(key, key)] = {**stored[key], **value} if both_tables else value
    if "rope_theta" in overrides and "rope_parameters" in stored:
        stored["rope_parameters"] = {**stored["rope_parameters"], "rope_theta": overrides["rope_theta"]}
    try:
        changed = type(config).from_dict(stored)
    except Exception as error:
        raise SettingsError(f"config: {quote(dict(overrides))} does not suit this model: {error}") from error
    changed.name_or_path = config.name_or_path
    return changed


def generation_defaults(folder: Path, config: Config, settings: Settings) -> Defaults:
    """Older checkpoints keep these in config.json."""
    file = folder / "generation_config.json"
    task, prefix, for_task = _task_defaults(config, settings.task)
    stored = read_json(file if file.exists() else folder / CONFIG) | for_task | settings.config
    stored = {key: value for key, value in stored.items() if value is not None}
    if stored.get("max_length") == _LIBRARY_MAX_LENGTH:
        del stored["max_length"]
    if task and "max_length" not in stored:  # what a pipeline's callers got
        stored.setdefault("max_new_tokens", _LIBRARY_MAX_LENGTH)
    stored.setdefault("eos_token_id", getattr(config, "eos_token_id", None))

    usable: dict[str, Any] = {}
    for key, value in stored.items():
        try:
            if key in Parameters.model_fields or key == "stop_strings":
                usable |= Parameters.parse({key: value}).given()
            elif key != "decoder_start_token_id" and not is_inert(key, value):
                raise RequestError(f"{key} is not supported.")
        except RequestError as error:
            logger.warning("One of the model's generation defaults is left out: %s", error)

    start = None
    if config.is_encoder_decoder:
        names = ("decoder_start_token_id", "bos_token_id")
        options = (stored.get(name, getattr(config, name, None)) for name in names)
        start = next((token for token in options if token is not None), None)
        if start is None:
            raise LoadError(f"The model in {folder} has no decoder_start_token_id; set it under [config].")
    return Defaults(Parameters(**usable), start, task, prefix, _task_prefixes(config))


def _task_defaults(config: Config, task: str | None) -> tuple[str | None, str, dict[str, Any]]:
    """The task's full name, prefix and parameters, as transformers 4's pipelines took them from a config."""
    check_task(task, seq2seq=config.is_encoder_decoder)
    if not pipeline_of(task):
        return None, "", {}
    tables = getattr(config, "task_specific_params", None) or {}
    if not isinstance(tables, dict) or not all(isinstance(table, dict) for table in tables.values()):
        raise LoadError(f"task_specific_params must hold an object for each task; got {quote(tables)}.")
    if task == "translation":
        task = next((name for name in tables if pipeline_of(name) == task), task)
    parameters = dict(tables.get(task, {}))
    prefix = parameters.pop("prefix", getattr(config, "prefix", None)) or ""
    if not isinstance(prefix, str):
        raise LoadError(f"The config's prefix for {task} must be text; got {quote(prefix)}.")
    if tables and task == "summarization" and task not in tables:
        logger.warning(
            "The config has task_specific_params for %s, but none for %s.", ", ".join(tables), task
        )
    logger.info("The task is %s, with the prefix %r.", task, prefix)
    return task, prefix, parameters


def _task_prefixes(config: Config) -> dict[str, str]:
    tables = getattr(config, "task_specific_params", None)
    if not config.is_encoder_decoder or not isinstance(tables, dict):
        return {}
    return {task: str(table.get("prefix") or "") for task, table in tables.items() if isinstance(table, dict)}
