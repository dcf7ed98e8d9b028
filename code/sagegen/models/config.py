"""A model's config, with the user's overrides, and what follows from it."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING, AutoConfig

from sagegen.errors import LoadError, RequestError, SettingsError, quote, suggest
from sagegen.parameters import Parameters, is_inert
from sagegen.settings import Settings
from sagegen.sources.files import CONFIG, read_json

logger = logging.getLogger(__name__)

Config = Any  # a transformers PreTrainedConfig, whose attributes differ by architecture

_WINDOW_KEYS = ("max_position_embeddings", "max_seq_len", "max_sequence_length", "seq_length")
_UNLIMITED_WINDOW = 4096  # for models whose positions have no end, such as T5's
_LIBRARY_MAX_LENGTH = 20  # old checkpoints saved transformers' own default, which nobody chose


@dataclass(frozen=True)
class Window:
    """The most tokens of a prompt, and of the decoder's sequence (which for a causal model includes it)."""

    prompt: int
    decoder: int


@dataclass(frozen=True)
class Defaults:
    parameters: Parameters
    decoder_start: int | None  # None for a causal model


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
    if (short := _short_rope_window(config)) and (settings.max_input_tokens or 0) >= short:
        logger.warning(
            "max_input_tokens is past %d, so longrope's long factors apply to every prompt.", short
        )
        rope = config.get_text_config().rope_parameters
        rope["short_factor"] = rope["long_factor"]
    return config


def _short_rope_window(config: Config) -> int | None:
    """Past this, longrope changes its factors for a whole call: for neighbours too, and between chunks."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    if rope.get("rope_type") != "longrope" or rope["short_factor"] == rope["long_factor"]:
        return None
    return int(rope["original_max_position_embeddings"])


def _override(config: Config, stored: dict[str, Any], overrides: Mapping[str, Any]) -> Config:
    """Builds the config anew from its file, since its class derives some values from others."""
    known = {*stored, *config.to_dict(), *config.attribute_map, "rope_scaling", "rope_theta"}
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


def window_of(config: Config, settings: Settings) -> Window:
    wanted = settings.max_input_tokens
    if config.is_encoder_decoder:
        longest = _positions(config, "encoder") or wanted or _UNLIMITED_WINDOW
        decoder = _positions(config, "decoder") or _UNLIMITED_WINDOW
    else:
        positions = _short_rope_window(config) or _positions(config.get_text_config(), "decoder")
        decoder = positions or (wanted or 0) + _UNLIMITED_WINDOW
        longest = decoder - 1
    if wanted and wanted > longest + 1:
        logger.warning("max_input_tokens is %d, but this model's window allows only %d.", wanted, longest)
    return Window(min(wanted or longest, longest), decoder)


def window_was_chosen(settings: Settings) -> bool:
    return bool(settings.max_input_tokens or settings.config.keys() & _WINDOW_KEYS)


def _positions(config: Config, side: str) -> int | None:
    """The encoder's or the decoder's, which may have a key or a whole config of its own."""
    own = getattr(config, side, None) or config
    keys = (f"max_{side}_position_embeddings", *_WINDOW_KEYS)
    return next(filter(None, (getattr(own, key, None) for key in keys)), None)


def generation_defaults(folder: Path, config: Config, settings: Settings) -> Defaults:
    """Older checkpoints keep these in config.json."""
    file = folder / "generation_config.json"
    stored = read_json(file if file.exists() else folder / CONFIG) | settings.config
    stored = {key: value for key, value in stored.items() if value is not None}
    if stored.get("max_length") == _LIBRARY_MAX_LENGTH:
        del stored["max_length"]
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
    return Defaults(Parameters(**usable), start)
