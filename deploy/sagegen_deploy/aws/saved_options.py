"""The options that a model's folder keeps for `sagegen deploy`, under [deploy] in its sagegen.toml."""

import os
from collections.abc import Container
from pathlib import Path
from typing import Any

from sagegen.errors import quote
from sagegen.settings import SETTINGS_FILE, Settings
from sagegen.settings.parse import read_deploy_table
from sagegen_deploy.aws.arguments import EndpointOptions
from sagegen_deploy.errors import DeployError


def with_saved_options(given: dict[str, Any], *, ignored: Container[str] = ()) -> dict[str, Any]:
    """Returns the fields of EndpointOptions in `given`, over those that MODEL's folder keeps.

    Only a folder on this machine is read, so that no download can choose a role or an endpoint.
    """
    given = {key: value for key, value in given.items() if value is not None}
    path = Path(given["model"], SETTINGS_FILE) if "model" in given else None
    saved = _read(path) if path and os.access(path, os.R_OK) else {}
    options = {key: value for key, value in saved.items() if key not in ignored} | given
    for table in ("tags", "env"):
        if isinstance(saved.get(table), dict) and isinstance(given.get(table), dict):
            options[table] = saved[table] | given[table]
    if "name" not in options:
        raise DeployError(
            'Give the endpoint\'s name: --name NAME, name="demo" in Python, or name under [deploy] in the '
            f"{SETTINGS_FILE} of MODEL's folder."
        )
    if saved:
        try:
            EndpointOptions.parse(**options)
        except DeployError as error:
            raise DeployError(f"{error} Options also come from [deploy] in {path}.") from None
    return options


def _read(path: Path) -> dict[str, Any]:
    """Returns the options in a settings file. A relative `code` starts from the file's folder."""
    saved = read_deploy_table(path)
    for key in saved:
        if key in Settings.model_fields or key == "settings":
            raise DeployError(f"{path}: {quote(key)} belongs with the model's settings, above [deploy].")
    if isinstance(saved.get("code"), str):
        saved["code"] = (path.parent / Path(saved["code"]).expanduser()).resolve()
    return saved
