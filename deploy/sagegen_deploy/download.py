"""Reading from S3: an archive, such as a training job's output, or a prefix, such as an endpoint's bundle.

The copy of a prefix is a folder of hard links into one store of objects, which are named by their ETags.
Each version of an endpoint has a prefix of its own, and so the weights that they share are fetched once.
"""

import hashlib
import logging
import posixpath
import re
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

from boto3.s3.transfer import ProgressCallbackInvoker, TransferConfig, create_transfer_manager
from botocore.exceptions import ClientError
from rich.filesize import decimal
from s3transfer.exceptions import RetriesExceededError, S3DownloadFailedError

from sagegen import disk
from sagegen.settings import SETTINGS_FILE
from sagegen.sources.cache import cache_folder
from sagegen.sources.search import ARCHIVES
from sagegen_deploy.aws.client import Account, DeployError, Json, explained, ignoring_missing, naming, s3
from sagegen_deploy.aws.client.exceptions import code, is_denied, is_missing
from sagegen_deploy.terminal import progress

logger = logging.getLogger(__name__)

_JOB_OUTPUT = "output/model.tar.gz"  # below a training job's prefix
_TRANSFER = TransferConfig(preferred_transfer_client="classic")  # the other one bypasses botocore's events


@dataclass(frozen=True)
class _Object:
    """An object in S3, as it was when it was listed."""

    bucket: str
    key: str
    size: int
    etag: str

    @property
    def content_id(self) -> str:
        """Returns a file name that changes when the object does, and that its copies in the bucket share."""
        return _short_hash([self.bucket, self.size, self.etag])


def fetch(uri: str, *, region: str | None = None, profile: str | None = None) -> Path:
    """Returns a local copy of the archive or prefix at `uri`. Only what has changed is downloaded again."""
    bucket, key = s3.split(uri)
    if not bucket:
        raise DeployError(f"{uri} names no bucket. Write s3://BUCKET/PREFIX/ or s3://BUCKET/model.tar.gz.")
    with explained():
        account = Account(region, profile)
        if not key or key.endswith("/"):
            return _fetch_prefix(account, bucket, key, uri)
        try:
            archive = _find_object(account, bucket, key)
            if archive:
                return _fetch_archive(account, archive)
        except ClientError as error:
            # A caller who may read only what is under the prefix is refused the name without its slash.
            if not is_denied(error) or not _list_files(account, bucket, f"{key}/"):
                raise
        return _fetch_prefix(account, bucket, f"{key}/", uri)


def _find_object(account: Account, bucket: str, key: str) -> _Object | None:
    """Returns the object with this key. Returns None if it is missing, or empty as a folder's mark is."""
    with ignoring_missing():
        head = account.client("s3").head_object(Bucket=bucket, Key=key)
        if head["ContentLength"]:
            return _Object(bucket=bucket, key=key, size=head["ContentLength"], etag=head["ETag"])
    return None


def _list_files(account: Account, bucket: str, prefix: str) -> dict[str, _Object]:
    """Returns the objects below a prefix by their relative paths, less those that only mark folders."""
    objects = {}
    for item in s3.listing(account, bucket, prefix):
        key = item["Key"]
        if item["Size"] or not key.endswith(("/", "_$folder$")):
            name = key.removeprefix(prefix)
            objects[name] = _Object(bucket=bucket, key=key, size=item["Size"], etag=item["ETag"])

    folders = {name[: slash.start()] for name in objects for slash in re.finditer("/", name)}
    files = {name: file for name, file in objects.items() if file.size or name not in folders}
    for name, file in files.items():
        if name in folders or not _is_plain_relative_path(name):
            raise DeployError(
                f"The key {file.key!r} in {bucket} cannot be a file inside a folder: it leads outside, "
                "has an empty part or a backslash, or is also a folder's name. Rename or remove it."
            )
    return files


def _is_plain_relative_path(name: str) -> bool:
    """Returns whether the name is a path with no root, drive, backslash, `.`, `..` or empty part."""
    path = PureWindowsPath(name)  # which knows both separators, and drives
    return not path.anchor and ".." not in path.parts and path.as_posix() == name and name != "."


def _fetch_archive(account: Account, archive: _Object) -> Path:
    """Returns the cached copy of an archive. A new version is downloaded, and replaces earlier ones."""
    uri = f"s3://{archive.bucket}/{archive.key}"
    suffix = "".join(Path(archive.key).suffixes[-2:])
    copy = _folder_of_copies(uri) / f"{archive.content_id}{suffix}"
    if not copy.is_file():
        _download(account, uri, {copy: archive}, copy.parent)
        for outdated in _earlier_copies(copy):
            outdated.unlink(missing_ok=True)
    return copy


def _fetch_prefix(account: Account, bucket: str, prefix: str, typed_uri: str) -> Path:
    """Returns a local copy of a prefix, or of the one archive or bundle that is all it holds.

    `typed_uri` is the address as the user gave it, for messages.
    """
    uri = f"s3://{bucket}/{prefix}"
    files = _list_files(account, bucket, prefix)
    if not files:
        raise DeployError(f"{typed_uri} does not exist, or is empty. `aws s3 ls` shows what is there.")
    packages = _inner_packages(files)
    if not packages:
        return _fetch_folder(account, bucket, prefix, files)
    if len(packages) > 1:
        shown = ", ".join(map(repr, packages[:8]))
        raise DeployError(
            f"{uri} holds {len(packages)} archives or bundles: {shown}. Add one to the address."
        )

    package = packages[0]
    logger.info("Taking %s%s, the one model under %s.", uri, package, typed_uri)
    if package in files:
        return _fetch_archive(account, files[package])
    return _fetch_prefix(account, bucket, prefix + package, typed_uri)


def _fetch_folder(account: Account, bucket: str, prefix: str, files: dict[str, _Object]) -> Path:
    """Returns a folder with the prefix's `files`. Only those that the store lacks are downloaded."""
    uri = f"s3://{bucket}/{prefix}"
    version = _short_hash(sorted((name, file.content_id) for name, file in files.items()))
    copy = _folder_of_copies(uri) / version
    if copy.is_dir():
        return copy

    store = cache_folder("s3-objects")
    wanted = {store / file.content_id: file for file in files.values()}
    missing = {path: file for path, file in wanted.items() if not path.is_file()}
    if missing:
        _download(account, uri, missing, store)
    if _list_files(account, bucket, prefix) != files:
        raise _changed_error(uri)
    with disk.writing(copy), disk.creating_folder(copy) as draft:
        for name, file in files.items():
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).hardlink_to(store / file.content_id)
    _remove_copies(_earlier_copies(copy), store)
    return copy


def _inner_packages(names: Collection[str]) -> list[str]:
    """Returns the archives and the bundles' folders under a prefix, or [] if it has files of its own."""
    roots = {name.removesuffix(SETTINGS_FILE) for name in names if posixpath.basename(name) == SETTINGS_FILE}
    bundles = {root for root in roots if not root.startswith(tuple(roots - {root}))}  # the outermost
    outside_bundles = {name for name in names if not name.startswith(tuple(bundles))}
    packages = bundles | {name for name in outside_bundles if name.endswith(ARCHIVES)}
    if _JOB_OUTPUT in packages:  # beside it are the job's source, logs and profiles
        return [_JOB_OUTPUT]

    records = {naming.record_of(package).lstrip("/") for package in packages}
    has_other_files = bool(outside_bundles - packages - records)
    is_itself_a_bundle = "" in bundles
    if has_other_files or is_itself_a_bundle:
        return []
    return sorted(packages)


def _download(account: Account, uri: str, files: Mapping[Path, _Object], folder: Path) -> None:
    """Downloads each object to its path in `folder`.

    A file appears only once it is whole, so the next run keeps what an interrupted one got.
    """
    total_size = sum(file.size for file in files.values())
    _require_room(uri, total_size, folder)
    client = account.client("s3")
    etags = {file.key: file.etag for file in files.values()}

    def require_listed_etag(params: Json, **_: object) -> None:  # the manager has no argument for this
        params["IfMatch"] = etags[params["Key"]]

    client.meta.events.register("before-parameter-build.s3.GetObject", require_listed_etag)
    # Leaving the manager early cancels its transfers.
    with (
        _explaining_transfer_errors(uri),
        disk.writing(folder),
        disk.scratch(folder) as scratch,
        progress(f"Downloading {uri}", total_size) as advance,
        create_transfer_manager(client, _TRANSFER) as manager,
    ):
        subscribers = [ProgressCallbackInvoker(advance)]
        transfers = {}
        for path in sorted(files, key=lambda path: files[path].size):
            file = files[path]
            draft = str(scratch / path.name)
            transfers[path] = manager.download(file.bucket, file.key, draft, subscribers=subscribers)
        for path, transfer in transfers.items():
            transfer.result()
            disk.commit(scratch / path.name, path)


def _require_room(uri: str, size: int, folder: Path) -> None:
    """Raises DeployError if the disk of `folder` has fewer than `size` bytes free."""
    free = shutil.disk_usage(folder).free
    if size > free:
        raise DeployError(
            f"{uri} needs {decimal(size)} in {folder}, and {decimal(free)} are free. Make room there, or "
            "move the cache with XDG_CACHE_HOME."
        )


@contextmanager
def _explaining_transfer_errors(uri: str) -> Iterator[None]:
    """Turns a download that broke off, or whose objects changed meanwhile, into a DeployError."""
    try:
        yield
    except RetriesExceededError as error:
        raise DeployError(f"The download of {uri} broke off: {error.last_exception} Try again.") from error
    except S3DownloadFailedError as error:
        raise _changed_error(uri) from error
    except ClientError as error:
        if is_missing(error) or code(error) == "PreconditionFailed":
            raise _changed_error(uri) from error
        raise


def _changed_error(uri: str) -> DeployError:
    """Returns the error for an address whose objects changed during the download."""
    return DeployError(f"{uri} changed while it was being downloaded. Try again once it is complete.")


def _earlier_copies(copy: Path) -> set[Path]:
    """Returns the other copies of the same address. What is hidden there is another run's draft."""
    return set(copy.parent.glob("[!.]*")) - {copy}


def _remove_copies(copies: Iterable[Path], store: Path) -> None:
    """Removes copies of a prefix, and those of their objects in `store` that no other copy links to."""
    for copy in copies:
        with suppress(OSError):  # another run is removing it
            inodes = {path.stat().st_ino for path in copy.rglob("*")}
            disk.discard_folder(copy)
            for path in store.glob("[!.]*"):
                status = path.stat()
                if status.st_ino in inodes and status.st_nlink == 1:
                    path.unlink()


def _folder_of_copies(uri: str) -> Path:
    """Creates and returns the cache's folder for the copies of one address."""
    # Messages about a copy show its path, so the address can be read in it.
    readable = re.sub(r"[^A-Za-z0-9-]+", "_", uri.removeprefix("s3://")).strip("_")[:100]
    folder = cache_folder("s3") / f"{readable}-{_short_hash(uri)}"
    with disk.writing(folder):
        folder.mkdir(exist_ok=True)
    return folder


def _short_hash(value: object) -> str:
    """Returns 16 hex digits that stand for the value's repr."""
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]
