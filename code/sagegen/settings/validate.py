"""Checks one layer of settings on its own, so that an error can name the layer."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from sagegen.errors import RequestError, SettingsError, explain, quote, suggest
from sagegen.parameters import ALIASES, PARAMETER_NAMES, Parameters, normalize_keys
from sagegen.settings.parse import KEYS, PRESETS, Table, check_values
from sagegen.settings.schema import Settings

RESET = ""  # TOML has no null, so the empty text takes an earlier layer's value away

_FREE_TEXT_KEYS = ("prompt_template", "default_prompt", "api_key")
_CASE_INSENSITIVE_KEYS = (
    "preset",
    "device",
    "dtype",
    "quantize",
    "overflow",
    "unknown_keys",
    "unknown_models",
    "runner",
    "kernels",
)
_SIZE_KEYS = ("cache_memory", "adapter_memory")
# pydantic reads as much of a size as it can and ignores the rest. 2.500 MB and 2,500 MB are ambiguous.
_SIZE = re.compile(r"\d+ *[a-z]*|(\d*[.,]\d\d?|0?\.\d+) *[kmgtpe][a-z]+|\d+\.\d+ *[gt][a-z]+|\d+\.0", re.I)
_MAX_SIZE_LENGTH = 40


def validate_layer(layer: Mapping[str, Any], origin: str) -> Table:
    """Returns the layer with one spelling for each key, and values of their proper types.

    Raises a SettingsError that begins with `origin`, the name of the layer's file or variable.
    """
    check_values(layer, origin)
    try:
        return {key: _validate_setting(key, value) for key, value in normalize_keys(layer).items()}
    except ValidationError as error:
        raise SettingsError(f"{origin}: {explain(error)}") from None
    except (SettingsError, RequestError) as error:
        raise SettingsError(f"{origin}: {error}") from None


def _validate_setting(key: str, value: Any) -> Any:
    """Returns the value of one top-level key, in its proper type."""
    if key not in KEYS:
        raise SettingsError(f"{quote(key)} is not a setting.{_hint_for_unknown_key(key)}")
    if key == "parameters":
        return _validate_parameters(value, key)
    if key == "config":
        return _validate_field(key, _require_table(key, value))
    if key == "adapters":
        places = {name: _path_to_text(place) for name, place in _require_table(key, value).items()}
        return _validate_field(key, places)
    return _validate_scalar(key, value)


def _validate_scalar(key: str, value: Any) -> Any:
    """Returns the value of a setting that is not a table, in its proper type, or else RESET."""
    value = _path_to_text(value)
    if isinstance(value, str) and key not in _FREE_TEXT_KEYS:
        value = value.strip()
    if isinstance(value, str) and key in _CASE_INSENSITIVE_KEYS:
        value = value.lower()
    if value == RESET:
        return RESET

    if key == "api_key":  # pydantic's error would show the value
        if not isinstance(value, str):
            raise SettingsError("api_key must be text; put it in quotes.")
        return value
    if key == "preset":
        return _validate_preset(value)
    if key in _SIZE_KEYS:
        return _validate_size(key, value)
    return _validate_field(key, value)


def _validate_field(key: str, value: Any) -> Any:
    """Returns the value as its field in Settings converts it. Unlike pydantic, refuses true for a number."""
    converted = getattr(Settings.model_validate({key: value}), key)
    if isinstance(value, bool) and not isinstance(converted, bool):
        raise SettingsError(f"{key}: must be a number; got {str(value).lower()}.")
    return converted


def _validate_size(key: str, value: Any) -> int:
    """Returns the number of bytes in a size such as "2,5 GB". Refuses one that could be read in two ways."""
    if isinstance(value, str | float):
        text = str(value)
        if len(text) > _MAX_SIZE_LENGTH or not _SIZE.fullmatch(" ".join(text.split())):
            raise SettingsError(f"{key}: write one size, such as 2.5 GB or 2500 MB; got {quote(value)}.")
        value = text.replace(",", ".")
    return int(_validate_field(key, value))


def _validate_preset(value: object) -> str:
    """Returns the preset's name as PRESETS spells it."""
    name = str(value).replace("_", "-")
    if name not in PRESETS:
        known = ", ".join(PRESETS)
        raise SettingsError(f"{quote(value)} is not a preset ({known}).{suggest(name, PRESETS)}")
    return name


def _validate_parameters(given: object, table_name: str) -> Table:
    """Returns [parameters] or [parameters.sampling] with aliases resolved and values converted."""
    values = normalize_keys(_require_table(table_name, given))
    table: Table = {}
    if table_name == "parameters" and "sampling" in values:
        table["sampling"] = _validate_parameters(values.pop("sampling"), "parameters.sampling")

    to_parse = {}
    for key, value in values.items():
        if key in KEYS:
            raise SettingsError(
                f"{key} is a setting, not a parameter; in a file it goes above every [table]."
            )
        if value == RESET and key in PARAMETER_NAMES:
            table[ALIASES.get(key, key)] = RESET
        else:
            to_parse[key] = value
    try:
        return table | Parameters.parse(to_parse).model_dump(exclude_none=True)
    except RequestError as error:
        raise SettingsError(f"in [{table_name}], {error}") from None


def _require_table(name: str, value: object) -> Mapping[str, Any]:
    """Returns `value` if it is a table. Raises SettingsError otherwise."""
    if not isinstance(value, Mapping):
        raise SettingsError(f'{name} must be a table, such as {{"key": "value"}}; got {quote(value)}.')
    return value


def _hint_for_unknown_key(key: str) -> str:
    """Returns a sentence that says where the key belongs, or which setting it is close to. May be empty."""
    if key in PARAMETER_NAMES or key == "sampling":
        return f" It belongs in the parameters table, as parameters.{key}."
    return suggest(key, KEYS)


def _path_to_text(value: object) -> object:
    """Returns a Path as text, and any other value as it is."""
    if isinstance(value, Path):
        return os.fspath(value)
    return value
