"""Settings: a preset, under `sagegen.toml`, under `SAGEGEN_<KEY>` variables, under flags."""

from sagegen.settings.merge import PRESETS, choose, load_settings, resolve
from sagegen.settings.parse import FORMAT, SETTINGS_FILE, read_assignments
from sagegen.settings.schema import Settings

__all__ = [
    "FORMAT",
    "PRESETS",
    "SETTINGS_FILE",
    "Settings",
    "choose",
    "load_settings",
    "read_assignments",
    "resolve",
]
