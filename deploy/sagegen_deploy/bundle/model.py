"""The model's part of a bundle: weights, tokenizer, adapters, remote code and sagegen.toml."""

import json
import logging
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import tomli_w

from sagegen.errors import LoadError
from sagegen.settings import FORMAT, SETTINGS_FILE
from sagegen.settings.parse import overlay
from sagegen.sources import Source
from sagegen.sources.files import (
    CONFIG,
    MODEL_FILES,
    REMOTE_CODE,
    TOKENIZER_CONFIG,
    TOKENIZER_FILES,
    read_json,
)
from sagegen.sources.folder import Folder
from sagegen.sources.search import open_folder
from sagegen.sources.weight_files import MODEL_WEIGHTS, adapter_files, take_weights

logger = logging.getLogger(__name__)

Files = dict[str, Path | bytes]  # by path inside the bundle

# These say where the parts were. The bundle has the parts, and says where they are now.
_PLACE_KEYS = ("model", "revision", "tokenizer", "fallback_tokenizer", "base_model", "adapters")
_OTHER_REPOSITORY = re.compile(r'(?<=")([\w./-]+?)--')  # in an auto_map: "owner/name--module.Class"


@dataclass(frozen=True)
class _Layout:
    """The folder inside a bundle for each part of a model. The root is "."."""

    main: str  # MODEL itself: the weights, or an adapter
    weights: str
    tokenizer: str
    adapters: dict[str, str]  # by name
    settings: dict[str, Any]  # the keys of sagegen.toml that say where these are


def model_files(source: Source, *, keep_place: bool, any_type: bool = False) -> Files:
    """Returns the model's files and its sagegen.toml, by their path inside the bundle.

    MODEL's own files go to the root, unless `keep_place` leaves them where a user's script looks.
    `any_type` says that a script loads the model, so transformers need not know its type.
    """
    if source.problem:
        return _files_for_a_script(source)
    layout = _choose_layout(source, keep_place=keep_place)
    base = _local_folder(source.weights)
    tokenizer = _local_folder(source.tokenizer)

    files = _placed(layout.weights, base, [*base.take(MODEL_FILES), *take_weights(base, MODEL_WEIGHTS)])
    files |= _placed(layout.tokenizer, tokenizer, tokenizer.take(TOKENIZER_FILES))
    if source.adapter:
        files |= _placed_adapter(layout.main, source.adapter)
    for name, place in layout.adapters.items():
        files |= _placed_adapter(place, source.adapters[name])

    if source.settings.trust_remote_code:
        files |= _remote_code_files(layout.weights, base, CONFIG)
        files |= _remote_code_files(layout.tokenizer, tokenizer, TOKENIZER_CONFIG)
    elif not any_type:
        _require_built_in_type(source)

    settings = _settings_to_save(source) | layout.settings
    nulls = _pop_config_with_nulls(settings)
    if nulls:
        config_name = _join(layout.weights, CONFIG)
        files[config_name] = _overlaid_json(files[config_name], nulls)
    files[SETTINGS_FILE] = _settings_file(settings)
    return files


def _choose_layout(source: Source, *, keep_place: bool) -> _Layout:
    """Decides each part's folder in the bundle. Parts that share a folder now share one there."""
    main = source.adapter or source.weights
    places = {main: "."}
    if keep_place and main.is_relative_to(source.root):
        places[main] = main.relative_to(source.root).as_posix()
    places.setdefault(source.weights, "base")
    places.setdefault(source.tokenizer, "tokenizer")

    adapters = {}
    for number, name in enumerate(sorted(source.adapters), 1):
        safe_name = re.sub(r"[^A-Za-z0-9_-]", "_", name)[:60]
        adapters[name] = f"adapters/{number}-{safe_name}"

    settings: dict[str, Any] = {}
    if places[main] != ".":
        settings["model"] = places[main]
    if source.weights != main:
        settings["base_model"] = places[source.weights]
    if source.tokenizer != main:
        settings["tokenizer"] = places[source.tokenizer]
    if adapters:
        settings["adapters"] = adapters
    return _Layout(
        main=places[main],
        weights=places[source.weights],
        tokenizer=places[source.tokenizer],
        adapters=adapters,
        settings=settings,
    )


def _files_for_a_script(source: Source) -> Files:
    """Returns only sagegen.toml, for a model that only its script can load. The rest are a user's files."""
    folder = _local_folder(source.root)
    if folder.has(*MODEL_WEIGHTS):
        take_weights(folder, MODEL_WEIGHTS)  # damaged weights are of no use to a script either
    keys = sorted(source.chosen.keys() & {*_PLACE_KEYS, "config"})
    if keys:
        raise LoadError(f"{source.problem} Your script may load it all the same, but not with {keys[0]} set.")
    logger.warning("%s So it is packed as it is, for your script to load.", source.problem)
    return {SETTINGS_FILE: _settings_file(_settings_to_save(source))}


def _local_folder(path: Path) -> Folder:
    return Folder(path, label=str(path))


def _join(place: str, name: str) -> str:
    """Returns the path inside the bundle of the file `name` in the folder `place`."""
    return str(PurePosixPath(place, name))


def _placed(place: str, folder: Folder, paths: Iterable[Path]) -> Files:
    """Returns these files of `folder` by the paths that they get when it lies at `place` in the bundle."""
    return {_join(place, path.relative_to(folder.path).as_posix()): path for path in paths}


def _placed_adapter(place: str, path: Path) -> Files:
    """Returns the files of the adapter at `path`, by the paths that they get at `place` in the bundle."""
    folder = _local_folder(path)
    return _placed(place, folder, adapter_files(folder))


def _json_bytes(content: Mapping[str, Any]) -> bytes:
    return f"{json.dumps(content, indent=2)}\n".encode()


def _remote_code_files(place: str, folder: Folder, config_name: str) -> Files:
    """Returns the code that the auto_map of the folder's config names, for `place` in the bundle.

    Another repository's code moves in, and the config is rewritten to match, so that no start fetches it.
    """
    if not folder.has(config_name):
        return {}
    config = read_json(folder.path / config_name)
    if not config.get("auto_map"):
        return {}
    files = _placed(place, folder, folder.take(REMOTE_CODE))
    auto_map = json.dumps(config["auto_map"])
    repositories = sorted(set(_OTHER_REPOSITORY.findall(auto_map)))
    for repository in repositories:
        try:
            other = open_folder(repository)
            files |= _placed(place, other, other.take(REMOTE_CODE))
        except LoadError as error:
            raise LoadError(f"The auto_map of {folder.path / config_name} names code in {error}") from None
    if repositories:
        config["auto_map"] = json.loads(_OTHER_REPOSITORY.sub("", auto_map))
        files[_join(place, config_name)] = _json_bytes(config)
    return files


def _require_built_in_type(source: Source) -> None:
    """Raises LoadError for a model that transformers can load only with the model's own code."""
    config = read_json(source.weights / CONFIG)
    if "auto_map" not in config:
        return
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES  # slow, and seldom needed

    if config.get("model_type") not in CONFIG_MAPPING_NAMES:
        raise LoadError(
            f"{source.name} is of type {config.get('model_type')!r}, which runs only with its own code. "
            "Read that code, then bundle it with `--set trust_remote_code=true`."
        )


def _settings_to_save(source: Source) -> dict[str, Any]:
    """Returns the settings that the user chose, less the API key and the earlier places of the parts."""
    settings = {key: value for key, value in source.chosen.items() if key not in _PLACE_KEYS}
    if settings.pop("api_key", None):
        logger.warning(
            "api_key is a secret, so it is not in the bundle. On SageMaker, IAM guards the endpoint. "
            "Set SAGEGEN_API_KEY only on a server of your own."
        )
    return settings


def _pop_config_with_nulls(settings: dict[str, Any]) -> dict[str, Any]:
    """Removes and returns the keys of [config] whose values hold a null.

    TOML has no null, so those go into config.json itself.
    """
    config = settings.get("config", {})
    with_nulls = {key: value for key, value in config.items() if _has_null(value)}
    if with_nulls:
        settings["config"] = {key: value for key, value in config.items() if key not in with_nulls}
    return with_nulls


def _has_null(value: object) -> bool:
    """Returns whether the value is None, or holds a None at any depth."""
    if isinstance(value, Mapping):
        return any(_has_null(item) for item in value.values())
    if isinstance(value, list):
        return any(_has_null(item) for item in value)
    return value is None


def _overlaid_json(file: Path | bytes, overrides: Mapping[str, Any]) -> bytes:
    """Returns a JSON file's content with `overrides` laid over it."""
    content = json.loads(file) if isinstance(file, bytes) else read_json(file)
    return _json_bytes(overlay(content, overrides))


def _settings_file(settings: Mapping[str, Any]) -> bytes:
    """Returns the content of sagegen.toml. Its keys are sorted, so that equal settings give equal bytes."""
    ordered = json.loads(json.dumps(settings, sort_keys=True))
    return tomli_w.dumps({"format": FORMAT, **ordered}).encode()
