"""Settings, in layers that each override the one before: a preset, `sagegen.toml`, variables, flags."""

from sagegen.settings.merge import choose, load_settings, resolve
from sagegen.settings.parse import FORMAT, PRESETS, SETTINGS_FILE, read_assignments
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
