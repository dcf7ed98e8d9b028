"""A Hub repository as a folder whose files are downloaded only when they are needed."""

import logging
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from sagegen.disk import is_abandoned, no_room
from sagegen.errors import LoadError, quote
from sagegen.settings import SETTINGS_FILE
from sagegen.sources.files import ADAPTER_CONFIG, CONFIG, TOKENIZER_CONFIG
from sagegen.sources.folder import Folder

logger = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 10  # to wait for the Hub before the cache stands in
# Small files, one of which shows where the cache keeps a repository.
_LANDMARKS = (CONFIG, ADAPTER_CONFIG, SETTINGS_FILE, TOKENIZER_CONFIG, ".gitattributes")


@dataclass(frozen=True, kw_only=True)
class HubFolder(Folder):
    """A Hub repository at one commit, or a folder inside it."""

    repository: str
    snapshot: Path  # the cache's folder for one commit, named by its hash
    listing: tuple[str, ...]  # every file of that commit

    def _list_files(self) -> Iterable[str]:
        """Yields the relative path of each file that the Hub lists here, whether it is downloaded or not."""
        for name in self.listing:
            path = self.snapshot / name
            if path.is_relative_to(self.path):
                yield path.relative_to(self.path).as_posix()

    def fetch(self, names: Iterable[str]) -> None:
        """Downloads those of the files that the cache lacks."""
        for name in names:
            path = self.path / name
            if not path.exists():
                _download(self.repository, path.relative_to(self.snapshot).as_posix(), self.snapshot.name)


def open_repository(repository: str, revision: str | None) -> Folder:
    """Returns the repository as the Hub lists it, or as the cache has it when the Hub cannot be asked."""
    import huggingface_hub as hub  # a bundle never gets here, so it starts without the import

    try:
        info = hub.HfApi().model_info(repository, revision=revision, timeout=_TIMEOUT_SECONDS)
    except Exception as error:  # the HTTP library's errors share no base, and it differs between versions
        return _open_cached_copy(repository, revision, _describe_failure(error, revision))
    listing = tuple(sibling.rfilename for sibling in info.siblings or ())
    landmarks = [name for name in _LANDMARKS if name in listing]
    if not landmarks:
        raise LoadError(
            f"The Hub repository {repository} has no {CONFIG}, so it is not a transformers model."
        )
    snapshot = _cached_snapshot(repository, landmarks[0], revision)
    if snapshot is None or snapshot.name != info.sha:
        # Asking by the revision's name records its commit in the cache, which a start with no network needs.
        snapshot = _download(repository, landmarks[0], revision).parent
    return HubFolder(
        path=snapshot,
        label=repository,
        trusted=False,
        repository=repository,
        snapshot=snapshot,
        listing=listing,
    )


def _open_cached_copy(repository: str, revision: str | None, hub_failure: str) -> Folder:
    """Returns the cache's copy of a repository. Without one, raises a LoadError that gives `hub_failure`."""
    for name in _LANDMARKS:
        snapshot = _cached_snapshot(repository, name, revision)
        if snapshot is not None:
            logger.info("Using the cached copy of %s: %s.", repository, hub_failure)
            return Folder(snapshot, repository, trusted=False)
    raise LoadError(f"{quote(repository)} is not a folder or an archive here, and {hub_failure}.") from None


def _cached_snapshot(repository: str, name: str, revision: str | None) -> Path | None:
    """Returns the cache's folder for the revision, if it has the top-level file `name`."""
    import huggingface_hub as hub

    cached = hub.try_to_load_from_cache(repository, name, revision=revision)
    if not isinstance(cached, str):  # None, or a mark that the repository has no such file
        return None
    return Path(cached).parent


def _download(repository: str, name: str, revision: str | None) -> Path:
    """Downloads one file into the Hub's cache, and returns its path there. Raises LoadError."""
    import huggingface_hub as hub

    _remove_killed_downloads(Path(hub.constants.HF_HUB_CACHE), repository)
    try:
        return Path(hub.hf_hub_download(repository, name, revision=revision))
    except Exception as error:
        reason = _describe_failure(error, revision)
        raise LoadError(f"{name} of {repository} was not downloaded: {reason}.") from None


def _remove_killed_downloads(cache: Path, repository: str) -> None:
    """Deletes the repository's partial files that no process is writing. huggingface_hub resumes none."""
    folder = f"models--{repository.replace('/', '--')}"
    with suppress(OSError):
        for partial in (cache / folder / "blobs").glob("*.*.incomplete"):  # ETAG.RANDOM.incomplete
            etag = partial.name.partition(".")[0]
            if is_abandoned(cache / ".locks" / folder / f"{etag}.lock"):
                partial.unlink()


def _describe_failure(error: Exception, revision: str | None) -> str:
    """Returns a clause that says why a call to the Hub failed, with the remedy where there is one."""
    from huggingface_hub import constants, errors

    token = "`hf auth login` or HF_TOKEN"
    if isinstance(error, errors.GatedRepoError):
        return f"the Hub gates it; accept its terms on its page, then give a token with {token}"
    if isinstance(error, errors.RevisionNotFoundError):
        return f"the Hub has no revision {quote(revision)} of it"
    if isinstance(error, errors.RepositoryNotFoundError):
        return f"the Hub has no such model; check the name, and for a private one use {token}"
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE forbids asking the Hub"
    if isinstance(error, errors.HfHubHTTPError):
        return f"the Hub answered with status {error.response.status_code}"
    reason = no_room(error)
    if not reason and isinstance(error, OSError) and error.filename:  # a network's errors name no file
        reason = error.strerror
    if reason:
        return f"the Hub's cache, {constants.HF_HUB_CACHE}, cannot be written ({reason}); HF_HOME moves it"
    return f"the Hub cannot be reached ({type(error).__name__})"
