"""From a name to a folder, and from a folder to the model in it."""

import contextlib
import posixpath
import re
from collections.abc import Collection
from pathlib import Path

from sagegen.errors import LoadError
from sagegen.settings import SETTINGS_FILE
from sagegen.sources.files import ADAPTER_CONFIG, CONFIG, HANDLER, INFERENCE
from sagegen.sources.folder import Folder
from sagegen.sources.hub import open_repository
from sagegen.sources.unpack import unpack

_HUB_ID = re.compile(r"(?P<repository>(\w[\w.-]{0,95}/)?\w[\w.-]{0,95})(@(?P<revision>[\w./-]+))?", re.ASCII)
ARCHIVES = (".tar", ".tar.gz", ".tgz", ".zip")


def open_folder(name: str, *, beside: Folder | None = None, revision: str | None = None) -> Folder:
    """Returns the folder that `name` means. Raises LoadError.

    It is tried as a path inside `beside`, then as a local folder or archive, and then as a Hub id.
    """
    if not name.strip():
        raise LoadError("The model's name is empty. Give a Hub id, a folder or an archive.")
    if beside is not None:
        inner = posixpath.normpath(name.replace("\\", "/"))
        if inner == ".":
            return beside
        if beside.has_folder(inner):
            return beside.child(inner)
    path = _find_on_disk(name, beside)
    if path is None:
        return _open_hub_id(name, revision)
    if path.is_dir():
        return Folder(path, name)
    return Folder(unpack(path), name)


def _open_hub_id(name: str, revision: str | None) -> Folder:
    """Returns the repository `owner/name` or `owner/name@revision`. Raises LoadError for any other name."""
    if name.startswith("s3://"):
        raise LoadError(
            f"{name!r} is an address, which only the commands and sagegen_deploy download, and only when "
            "you give it yourself. `sagegen package` makes a local bundle with it."
        )
    if "://" in name:
        raise LoadError(f"{name!r} is an address. Give a Hub id, or download the archive and give its path.")
    hub_id = _HUB_ID.fullmatch(name)
    if hub_id is None or name.endswith(ARCHIVES) or ".." in name or "--" in name:
        raise LoadError(f"{name!r} does not exist here, and is not a Hub id such as google/flan-t5-base.")
    return open_repository(hub_id["repository"], hub_id["revision"] or revision)


def _find_on_disk(name: str, beside: Folder | None) -> Path | None:
    """Returns the existing path that `name` gives from a trusted `beside` or from the current folder."""
    starts = [Path()]
    if beside is not None and beside.trusted:
        starts.insert(0, beside.path)
    for start in starts:
        # Not this machine's: too long a name, a folder that is closed to us, an unknown user's home.
        with contextlib.suppress(OSError, RuntimeError, ValueError):
            return (start / Path(name).expanduser()).resolve(strict=True)
    return None


def unwrap(folder: Folder) -> Folder:
    """Returns the one subfolder that wraps a bundle, as `tar czf x.tgz my-model` leaves it, or `folder`."""
    subfolders = {name.partition("/")[0] for name in folder.names if "/" in name}
    if len(subfolders) != 1 or "code" in subfolders or folder.has(CONFIG, ADAPTER_CONFIG, SETTINGS_FILE):
        return folder
    inner = unwrap(folder.child(subfolders.pop()))
    if inner.has(SETTINGS_FILE):
        return inner
    if inner.has_folder("code") and inner.has(CONFIG, ADAPTER_CONFIG):
        return inner
    if inner.has(HANDLER, f"code/{INFERENCE}", f"code/{HANDLER}") and not folder.has("*"):
        return inner
    return folder


def find_model(folder: Folder, *, skip: Collection[Path] = ()) -> Folder:
    """Returns the folder itself if it has a model or an adapter, or else the one below it that has.

    The subfolders in `skip` do not count. Raises LoadError if there is none, or several.
    """
    with_config = {
        posixpath.dirname(name)
        for name in folder.names
        if posixpath.basename(name) in (CONFIG, ADAPTER_CONFIG) and not name.startswith("code/")
    }
    if "" in with_config:
        return folder
    places = _final_models([place for place in with_config if folder.path / place not in skip])
    if not places:
        raise LoadError(f"{folder.label} has no {CONFIG} or {ADAPTER_CONFIG}. {folder.contents()}")
    if len(places) > 1:
        raise LoadError(
            f"{folder.label} holds {len(places)} models: {', '.join(map(repr, places[:8]))}. "
            f"Choose one with the model setting, such as `--set model={places[-1]}`."
        )
    return folder.child(places[0])


def _final_models(places: list[str]) -> list[str]:
    """Returns the folders that lie in no other of them, sorted. Checkpoints count only if they are all."""
    prefixes = tuple(f"{place}/" for place in places)
    outermost = sorted(place for place in places if not place.startswith(prefixes))
    # A training job leaves its checkpoints beside the final model.
    finals = [place for place in outermost if not re.search(r"checkpoint-\d+$", place)]
    return finals or outermost
