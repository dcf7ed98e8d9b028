"""Brings what is named by an s3:// address onto this machine. Every other place is found by `locate`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sagegen.settings import load_settings
from sagegen.settings.parse import overlay
from sagegen.sources.source import open_adapter, plain_folder
from sagegen.sources.weight_files import adapter_files


def local_model(model: str | Path, region: str | None, profile: str | None) -> str | Path:
    """Returns MODEL as `plan` and `locate` take it: an s3:// archive or prefix is downloaded first."""
    if not _in_s3(model):
        return model
    from sagegen_deploy import download  # boto3 is slow to import

    return download.fetch(str(model), region=region, profile=profile)


def local_settings(
    model: str | Path, overrides: Mapping[str, Any], region: str | None, profile: str | None
) -> dict[str, Any]:
    """Returns `overrides` for a `local_model`, with a local copy of each part that its settings place in S3.

    A Hub repository's own settings are not read, so they cannot make use of the caller's credentials.
    """
    folder = plain_folder(model, overrides)
    settings = folder.settings if folder else load_settings(None, overrides)

    def download_from_s3(places: Mapping[str, str | None]) -> dict[str, Any]:
        """Downloads the places that are in S3, and returns their local paths by the same keys."""
        paths = {}
        for key, place in places.items():
            if _in_s3(place):
                paths[key] = str(local_model(str(place), region, profile))
        return paths

    part_keys = {"model", "base_model", "tokenizer", "fallback_tokenizer"}
    local_parts = download_from_s3(settings.model_dump(include=part_keys))
    local_adapters = download_from_s3(settings.adapters)
    if local_adapters:
        local_parts["adapters"] = local_adapters
    return overlay(overrides, local_parts)


def local_adapter(place: str | Path, region: str | None, profile: str | None) -> tuple[Path, list[Path]]:
    """Fetches the adapter at any place. Returns its folder, and the checked files that a server needs."""
    folder = open_adapter(str(local_model(place, region, profile)))
    return folder.path, adapter_files(folder)


def _in_s3(place: object) -> bool:
    return str(place).startswith("s3://")
