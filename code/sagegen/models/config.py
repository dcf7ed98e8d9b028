"""A model's config, with the user's overrides, and what follows from it."""

import logging
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING, AutoConfig

from sagegen.errors import LoadError, SettingsError, quote, suggest
from sagegen.models.defaults import GENERATION_KEYS
from sagegen.models.facts import ModelFacts
from sagegen.settings import Settings
from sagegen.sources.files import CONFIG, read_json

logger = logging.getLogger(__name__)

Config = Any  # a transformers PreTrainedConfig, whose attributes differ by architecture

_TASK_KEYS = ("prefix", "task_specific_params")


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
        if key in GENERATION_KEYS and key not in config.to_dict():
            continue  # `generation_defaults` reads it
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
