"""A model's config, with the user's overrides, and what follows from it."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING, AutoConfig

from sagegen.errors import LoadError, SettingsError, quote, suggest
from sagegen.models.defaults import GENERATION_KEYS
from sagegen.models.facts import short_rope_window
from sagegen.settings import Settings
from sagegen.sources.files import CONFIG, read_json

logger = logging.getLogger(__name__)

Config = Any  # a transformers PreTrainedConfig, whose attributes differ by architecture

_TASK_KEYS = ("prefix", "task_specific_params")


def needs_remote_code(folder: Path) -> bool:
    """Returns whether the model runs only with the code in its repository.

    A built-in class wins over the repository's own, which often no longer imports.
    """
    stored = read_json(folder / CONFIG)
    return "auto_map" in stored and stored.get("model_type") not in CONFIG_MAPPING


def load_config(folder: Path, settings: Settings) -> Config:
    """Loads transformers' config of the model in `folder`, with the overrides under [config] applied."""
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
        config = _with_overrides(config, read_json(folder / CONFIG), settings.config)
    config.use_cache = True  # MPT's config turns it off
    short_window = short_rope_window(as_mapping(config))
    if 0 < short_window <= (settings.max_input_tokens or 0):
        logger.warning("max_input_tokens is past longrope's short window, so its long factors always apply.")
        rope = config.get_text_config().rope_parameters
        rope["short_factor"] = rope["long_factor"]
    return config


def as_mapping(config: Config) -> dict[str, Any]:
    """Returns the config as a dict, with each size also under the name that all architectures share."""
    return {**config.to_dict(), **{name: getattr(config, name, None) for name in config.attribute_map}}


def _with_overrides(config: Config, stored: dict[str, Any], overrides: Mapping[str, Any]) -> Config:
    """Builds the config anew from its `stored` file and the overrides. Raises SettingsError for a bad one.

    Setting attributes would not do, since a config's class derives some values from others.
    """
    known = {*stored, *config.to_dict(), *config.attribute_map, "rope_scaling", "rope_theta", *_TASK_KEYS}
    for key, value in overrides.items():
        if key in GENERATION_KEYS and key not in config.to_dict():
            continue  # `generation_defaults` reads it
        if key not in known:
            raise SettingsError(
                f"config.{key}: a {config.model_type} model has no such key.{suggest(key, known)}"
            )
        if isinstance(value, Mapping) and isinstance(stored.get(key), Mapping):
            value = {**stored[key], **value}
        stored[config.attribute_map.get(key, key)] = value
    if "rope_theta" in overrides and "rope_parameters" in stored:
        stored["rope_parameters"] = {**stored["rope_parameters"], "rope_theta": overrides["rope_theta"]}
    try:
        changed = type(config).from_dict(stored)
    except Exception as error:
        raise SettingsError(f"config: {quote(dict(overrides))} does not suit this model: {error}") from error
    changed.name_or_path = config.name_or_path
    return changed
