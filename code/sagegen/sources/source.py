"""Gathers a model's parts: its settings, weights, tokenizer, adapters and code."""

import contextlib
import logging
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sagegen.errors import LoadError
from sagegen.settings import SETTINGS_FILE, Settings, choose, load_settings, resolve
from sagegen.sources.files import (
    ADAPTER_CONFIG,
    CONFIG,
    HANDLER,
    MODEL_FILES,
    REMOTE_CODE,
    TOKENIZER_CONFIG,
    TOKENIZER_FILES,
    VOCABULARIES,
    read_json,
)
from sagegen.sources.folder import Folder
from sagegen.sources.search import find_model, open_folder, unwrap
from sagegen.sources.weight_files import MODEL_WEIGHTS, adapter_files, take_weights

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Source:
    """A model whose files are all on this machine."""

    name: str  # for display
    root: Path  # the folder that MODEL names: a bundle's root
    settings: Settings
    weights: Path  # config.json and the weights; for an adapter, its base
    tokenizer: Path
    adapter: Path | None  # set when MODEL itself is a PEFT adapter
    adapters: Mapping[str, Path]
    code: Path | None  # root/code, when it exists and may run
    chosen: Mapping[str, Any] = field(default_factory=dict, repr=False)  # what was set over the preset
    local: bool = True  # False when `root` came from the Hub, and holds only the files that sagegen needs
    problem: str | None = None  # why only a script can load it; `weights` and `tokenizer` are then `root`


def locate(model: str | Path, overrides: Mapping[str, Any] = {}) -> Source:
    """Downloads or unpacks what `model` needs. It is a Hub id, a folder or an archive. Raises LoadError."""
    # Reading the caller's own settings first also reports their mistakes before any download.
    callers_settings = load_settings(None, overrides)
    # With the `model` setting, the revision is that model's and not the root's.
    root_revision = None if callers_settings.model else callers_settings.revision
    place = model.absolute() if isinstance(model, Path) else model
    root = unwrap(open_folder(str(place), revision=root_revision))
    root.take([SETTINGS_FILE])
    chosen = choose(root.path, overrides, trusted=root.trusted)
    settings = resolve(chosen)

    adapters = _fetch_named_adapters(root, settings)
    main = _find_main_model(root, settings, skip=list(adapters.values()))
    adapter = None
    base = main
    if main.has(ADAPTER_CONFIG):
        adapter = main.path
        base = _find_base_model(main, root, settings)
    elif settings.base_model:
        raise LoadError(f"base_model is set, but {main.label} is not an adapter: it has no {ADAPTER_CONFIG}.")

    remote_code = REMOTE_CODE if settings.trust_remote_code else ()
    base.take((*MODEL_FILES, *remote_code))
    read_json(base.path / CONFIG)  # refuses a damaged one before the weights are downloaded
    tokenizer = _find_tokenizer(main, base, root, settings)
    tokenizer.take((*TOKENIZER_FILES, *remote_code))
    take_weights(base, MODEL_WEIGHTS)

    name = str(model)
    if settings.model and not main.trusted:
        name = settings.model
    return Source(
        name=name,
        root=root.path,
        settings=settings,
        weights=base.path,
        tokenizer=tokenizer.path,
        adapter=adapter,
        adapters=adapters,
        code=_fetch_code(root, settings),
        chosen=chosen,
        local=root.trusted,
    )


def plain_folder(
    model: str | Path, overrides: Mapping[str, Any], problem: str | None = None
) -> Source | None:
    """Returns `model` as its own script sees it, with no search for weights or a tokenizer.

    Returns None unless it is on this machine. `problem` says why `locate` failed, if it did.
    """
    if not os.path.exists(os.path.expanduser(model)):  # noqa: PTH110, PTH111 (pathlib's raise on odd names)
        return None
    root = unwrap(open_folder(str(model)))
    chosen = choose(root.path, overrides)
    settings = resolve(chosen)
    return Source(
        name=str(model),
        root=root.path,
        settings=settings,
        weights=root.path,
        tokenizer=root.path,
        adapter=None,
        adapters={},
        code=_fetch_code(root, settings),
        chosen=chosen,
        problem=problem,
    )


def open_adapter(place: str, beside: Folder | None = None) -> Folder:
    """Fetches, checks and returns the adapter in a folder, an archive or a Hub id. Raises LoadError."""
    folder = find_model(open_folder(place, beside=beside))
    adapter_files(folder)
    return folder


@contextlib.contextmanager
def _errors_naming(setting: str) -> Iterator[None]:
    """Puts the setting's name before the message of a LoadError in the block."""
    try:
        yield
    except LoadError as error:
        raise LoadError(f"{setting}: {error}") from None


def _fetch_named_adapters(root: Folder, settings: Settings) -> dict[str, Path]:
    """Fetches each adapter of the [adapters] table, and returns their folders by name."""
    folders = {}
    for name, place in settings.adapters.items():
        with _errors_naming(f"adapters.{name}"):
            folders[name] = open_adapter(place, root).path
    return folders


def _find_main_model(root: Folder, settings: Settings, skip: list[Path]) -> Folder:
    """Returns the model or adapter to serve: the setting's, or else the one in `root` outside `skip`."""
    if settings.model:
        with _errors_naming("model"):
            return find_model(open_folder(settings.model, beside=root, revision=settings.revision))
    if settings.revision and root.trusted:
        raise LoadError(f"revision is set, but {root.label} is not a Hub repository. Leave it out.")
    other_parts = [root.path / place for place in (settings.base_model, settings.tokenizer) if place]
    return find_model(root, skip=[*skip, *other_parts])


def _find_base_model(adapter: Folder, root: Folder, settings: Settings) -> Folder:
    """Returns an adapter's base: the setting's, else one in its own folder, else the one that it names."""
    adapter_files(adapter)
    config = read_json(adapter.path / ADAPTER_CONFIG)
    if settings.base_model:
        with _errors_naming("base_model"):
            return _find_whole_model(open_folder(settings.base_model, beside=root))
    if adapter.has(CONFIG) and adapter.has(*MODEL_WEIGHTS):
        return adapter

    remedy = "Set base_model to the base's Hub id or folder, as in `--set base_model=PATH`."
    trained_on = config.get("base_model_name_or_path")
    if not trained_on:
        raise LoadError(f"The adapter {adapter.label} does not name its base. {remedy}")
    try:
        return _find_whole_model(
            open_folder(str(trained_on), beside=adapter, revision=config.get("revision"))
        )
    except LoadError as error:
        raise LoadError(f"The base of the adapter {adapter.label} is missing: {error} {remedy}") from None


def _find_whole_model(folder: Folder) -> Folder:
    """Returns the model in a folder, as `find_model` does, but raises LoadError for an adapter."""
    model = find_model(folder)
    if model.has(ADAPTER_CONFIG) and not model.has(*MODEL_WEIGHTS):
        raise LoadError(f"{model.label} is itself an adapter, not a whole model.")
    return model


def _find_tokenizer(main: Folder, base: Folder, root: Folder, settings: Settings) -> Folder:
    """Returns the tokenizer's folder: the setting's, else the first with a vocabulary, else the fallback."""
    if settings.tokenizer is not None:
        return _open_tokenizer("tokenizer", settings.tokenizer, root)
    for folder in (main, base, root):
        if folder.has(*VOCABULARIES):
            return folder
    if settings.fallback_tokenizer is not None:
        return _open_tokenizer("fallback_tokenizer", settings.fallback_tokenizer, root)
    # A tokenizer of bytes, such as ByT5's, has no vocabulary.
    if any("ByT5" in str(read_json(path).get("tokenizer_class")) for path in base.take([TOKENIZER_CONFIG])):
        return base
    raise LoadError(
        f"{main.label} has no tokenizer (tokenizer.json, spiece.model or the like). "
        "Save one beside the weights, or set tokenizer to a Hub id or a folder."
    )


def _open_tokenizer(setting: str, place: str, root: Folder) -> Folder:
    """Returns the folder at the `place` that a setting gives. Raises LoadError if it has no tokenizer."""
    with _errors_naming(setting):
        folder = open_folder(place, beside=root)
        if not folder.has(*VOCABULARIES, TOKENIZER_CONFIG):
            raise LoadError(f"{folder.label} has no tokenizer. {folder.contents()}")
        return folder


def _fetch_code(root: Folder, settings: Settings) -> Path | None:
    """Fetches and returns the model's code/ folder. Returns None if there is none, or it may not run."""
    if root.has(HANDLER) and not root.trusted:
        logger.warning("%s has a %s, which runs only from a copy on your disk.", root.label, HANDLER)
    if not root.has_folder("code"):
        return None
    if not root.trusted and not settings.trust_remote_code:
        logger.warning("%s has a code/ folder, which runs only with trust_remote_code.", root.label)
        return None
    root.fetch(name for name in root.names if name.startswith("code/"))
    return root.path / "code"
