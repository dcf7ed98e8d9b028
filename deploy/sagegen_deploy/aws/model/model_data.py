"""A model's bundle in S3, keyed by its content: one archive, or a prefix of plain files."""

import io
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from boto3.s3.transfer import ProgressCallbackInvoker, TransferConfig, create_transfer_manager
from rich.filesize import decimal

from sagegen import disk
from sagegen.sources.cache import cache_folder
from sagegen_deploy.aws.client import Account, ignoring_missing, naming, s3
from sagegen_deploy.bundle import Bundle, archive
from sagegen_deploy.terminal import console, progress

UNCOMPRESSED_ABOVE = 2**30
_ARCHIVE = "model.tar.gz"
_WORTH_COPYING = 2**20  # a smaller file is sent sooner than it is looked for
_TRANSFER = TransferConfig(multipart_chunksize=16 * 2**20, preferred_transfer_client="classic")


def is_stored_plain(model: str, bucket: str, bundle_bytes: int) -> bool:
    """Whether the bundle of MODEL goes to `bucket` as plain files, and not as an archive, by default."""
    model = model.rstrip("/")
    # A promoted bundle stays plain, so that its files are copied inside S3.
    is_promoted = model.startswith(f"s3://{bucket}/{naming.BUNDLES}") and model.endswith("/model")
    return is_promoted or bundle_bytes > UNCOMPRESSED_ABOVE


class ModelData:
    """A bundle at its place in S3, among those of the endpoint or the job `name`."""

    def __init__(
        self,
        account: Account,
        bucket: str,
        name: str,
        bundle: Bundle,
        kms_key: str | None,
        *,
        uncompressed: bool,
    ) -> None:
        self.account = account
        self.bucket = bucket
        self.bundle = bundle
        self.kms_key = kms_key
        self.uncompressed = uncompressed
        version = naming.fingerprint([bundle.digest(), self.kms_key])
        leaf = "model/" if uncompressed else _ARCHIVE
        self.key = f"{naming.bundles_prefix(name)}{version}/{leaf}"
        self.uri = f"s3://{bucket}/{self.key}"

    def upload(self) -> None:
        """Sends only what the bucket lacks. What it holds under another key is copied inside S3."""
        listing = s3.list_objects(self.account, self.bucket, naming.BUNDLES)
        stored = {key: size for key, size in listing.items() if naming.is_bundle_file(key)}
        if self.uncompressed:
            self._upload_files(stored)
        elif self.key not in stored:
            self._upload_archive(stored)

    def _upload_archive(self, stored: dict[str, int]) -> None:
        """Sends the bundle as one archive, or copies an equal one. `stored` has each key's size."""
        digest = self.bundle.digest()
        twin = self._find_twin(digest, (key for key in stored if key.endswith(f"/{_ARCHIVE}")))
        if twin:
            self._transfer([_File(self.key, digest, stored[twin], twin)])
            return
        with disk.scratch(cache_folder("uploads")) as scratch:  # /tmp may be small
            path = scratch / _ARCHIVE
            archive.write(self.bundle, path)
            self._transfer([_File(self.key, digest, path.stat().st_size, path)])

    def _upload_files(self, stored: dict[str, int]) -> None:
        """Sends or copies each of the bundle's files that is not among the `stored` keys."""
        files = []
        for entry in self.bundle.entries:
            key = self.key + entry.name
            if key not in stored:
                alike = (other for other, size in stored.items() if size == entry.size >= _WORTH_COPYING)
                twin = self._find_twin(entry.digest(), alike)
                files.append(_File(key, entry.digest(), entry.size, twin or entry.content))
        if files:
            self._transfer(files)

    def _find_twin(self, digest: str, keys: Iterable[str]) -> str | None:
        """Returns the first of `keys` whose content has the SHA-256 `digest`, if one has."""
        for key in keys:
            with ignoring_missing():
                head = self.account.client("s3").head_object(Bucket=self.bucket, Key=key)
                if head["Metadata"].get("sha256") == digest:
                    return key
        return None

    def _transfer(self, files: list["_File"]) -> None:
        """Uploads or copies `files` side by side, under one progress bar."""
        total = sum(file.size for file in files)
        # Leaving the manager early cancels its transfers and aborts their multipart uploads.
        with (
            progress("Uploading", total) as advance,
            create_transfer_manager(self.account.client("s3"), _TRANSFER) as manager,
        ):
            watchers = [ProgressCallbackInvoker(advance)]
            transfers = []
            for file in files:
                extra = {"Metadata": {"sha256": file.digest}, **s3.encryption(self.kms_key)}
                if isinstance(file.source, str):
                    twin = {"Bucket": self.bucket, "Key": file.source}
                    extra["MetadataDirective"] = "REPLACE"
                    transfers.append(manager.copy(twin, self.bucket, file.key, extra, watchers))
                else:  # given a name, the manager opens a file only while it sends it
                    content = io.BytesIO(file.source) if isinstance(file.source, bytes) else str(file.source)
                    transfers.append(manager.upload(content, self.bucket, file.key, extra, watchers))
            for transfer in transfers:
                transfer.result()
        copied = sum(file.size for file in files if isinstance(file.source, str))
        reused = f", and copied {decimal(copied)} that the bucket already had" if copied else ""
        console.print(f"Uploaded {decimal(total - copied)} to {self.uri}{reused}.")


@dataclass(frozen=True)
class _File:
    key: str
    digest: str
    size: int
    source: str | Path | bytes  # a str is the key of an object with the same content


def was_uploaded(account: Account, bucket: str, key: str) -> bool:
    """Whether sagegen wrote this object below its bundles' prefix."""
    if not naming.is_bundle_file(key):
        return naming.is_table_file(key)
    if not naming.is_plain_file(key):
        return True
    # Any name can be that of a bundle's file, but each that sagegen uploads has its digest with it.
    with ignoring_missing():
        return "sha256" in account.client("s3").head_object(Bucket=bucket, Key=key)["Metadata"]
    return True  # it has been deleted meanwhile
