"""Merges the layers of settings: a preset, `sagegen.toml`, variables and flags."""

import logging
import os
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any

from sagegen.errors import quote
from sagegen.parameters import SAME_LIMITS, SAMPLING_NAMES
from sagegen.settings.parse import PREFIX, PRESETS, SETTINGS_FILE, Table, overlay, read_file, read_variable
from sagegen.settings.schema import Settings
from sagegen.settings.task import HF_TASK
from sagegen.settings.validate import RESET, validate_layer

logger = logging.getLogger(__name__)


def load_settings(folder: Path | None, overrides: Mapping[str, Any]) -> Settings:
    """Returns the settings of the model in `folder`, with all layers merged. Raises SettingsError."""
    return resolve(choose(folder, overrides))


def choose(folder: Path | None, overrides: Mapping[str, Any], *, trusted: bool = True) -> Table:
    """Returns what the user set in `folder`'s file, in variables and in `overrides`, as one table.

    The table has the file's shape, and holds neither defaults nor the preset's values. A file that is not
    `trusted` came with a Hub repository, and cannot allow code to run.
    """
    from_variables = _with_implied_sampling(_read_variables())
    from_overrides = _with_implied_sampling(validate_layer(overrides, "Settings"))
    from_caller = _merge_layers(from_variables, from_overrides)
    if folder is None or not (folder / SETTINGS_FILE).is_file():
        return from_caller

    path = folder / SETTINGS_FILE
    from_file = _with_implied_sampling(validate_layer(read_file(path), str(path)))
    if not trusted and not from_caller.get("trust_remote_code"):
        _drop_keys_that_run_code(from_file)
    return _merge_layers(from_file, from_caller)


def resolve(chosen: Mapping[str, Any]) -> Settings:
    """Returns the Settings for a table from `choose`, with its preset and the defaults filling the gaps."""
    from_preset: Table = {}
    preset = chosen.get("preset")
    if preset:
        from_preset = validate_layer(read_file(PRESETS[preset]), f"The preset {preset}")

    values = _without_resets(_merge_layers(from_preset, chosen))
    for name in ("parameters", "adapters", "config"):
        values[name] = _without_resets(values.get(name, {}))
    values["sampling"] = _without_resets(values["parameters"].pop("sampling", {}))
    return Settings.model_validate(values)


def _read_variables() -> Table:
    """Returns the one layer that HF_TASK and all SAGEGEN_* variables make. An empty one counts as unset."""
    layer: Table = {}
    task = os.environ.get(HF_TASK, "").strip()
    if task:
        layer["task"] = task
    for name, text in sorted(os.environ.items()):
        if name.upper().startswith(PREFIX) and text.strip():
            layer = overlay(layer, validate_layer(read_variable(name, text), name))
    return layer


def _with_implied_sampling(layer: Table) -> Table:
    """Returns the layer with do_sample on, if it sets a temperature or a filter and leaves do_sample unset.

    A request's parameters follow the same rule.
    """
    parameters = layer.get("parameters", {})
    if "do_sample" in parameters or _without_resets(parameters).keys().isdisjoint(SAMPLING_NAMES):
        return layer
    return overlay(layer, {"parameters": {"do_sample": True}})


def _drop_keys_that_run_code(layer: Table) -> None:
    """Removes the keys by which a Hub repository's file could make code run, and warns of them."""
    # transformers fetches and runs the kernel that a config's *_implementation names.
    config = layer.get("config", {})
    dropped = [key for key in config if "implementation" in key or key == "auto_map"]
    for key in dropped:
        del config[key]
    if layer.pop("trust_remote_code", False):
        dropped.append("trust_remote_code")
    if dropped:
        logger.warning(
            "Left out %s from the Hub repository's %s, since it could make code run. "
            "To allow that, set trust_remote_code yourself.",
            quote(dropped),
            SETTINGS_FILE,
        )


def _merge_layers(earlier: Mapping[str, Any], later: Mapping[str, Any]) -> Table:
    """Returns two layers as one.

    A later layer overrides an earlier one, even when the two use different aliases of a key, such as
    max_length and max_new_tokens, or when the earlier one has the key under [parameters.sampling].
    """
    merged = overlay(earlier, later)
    later_parameters = _without_resets(later.get("parameters", {}))
    if not later_parameters:
        return merged

    overridden = set(later_parameters)
    for aliases in SAME_LIMITS:
        if not aliases.isdisjoint(later_parameters):
            overridden |= aliases
    parameters = _without_keys(merged["parameters"], overridden - set(later_parameters))
    if parameters.get("sampling"):
        later_sampling = later_parameters.get("sampling", {})
        parameters["sampling"] = _without_keys(parameters["sampling"], overridden - set(later_sampling))
    merged["parameters"] = parameters
    return merged


def _without_keys(table: Mapping[str, Any], keys: Container[str]) -> Table:
    return {key: value for key, value in table.items() if key not in keys}


def _without_resets(table: Mapping[str, Any]) -> Table:
    """Returns the table less the keys whose value is empty text, which asks for the default again."""
    return {key: value for key, value in table.items() if value != RESET}
