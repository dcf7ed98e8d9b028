"""A model's bundle in S3, keyed by its content: one archive, or a prefix of plain files."""

import io
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from boto3.s3.transfer import ProgressCallbackInvoker, TransferConfig, create_transfer_manager
from rich.filesize import decimal

from sagegen import disk
from sagegen.sources.cache import cache_folder
from sagegen_deploy.aws.arguments import AnyOptions
from sagegen_deploy.aws.client import Account, Json, ignoring_missing, naming, s3
from sagegen_deploy.bundle import Bundle, archive
from sagegen_deploy.terminal import console, progress

UNCOMPRESSED_ABOVE = 2**30
_ARCHIVE = "model.tar.gz"
_WORTH_COPYING = 2**20  # a smaller file is sent sooner than it is looked for
_TRANSFER = TransferConfig(multipart_chunksize=16 * 2**20, preferred_transfer_client="classic")


class ModelData:
    def __init__(self, account: Account, bucket: str, name: str, bundle: Bundle, options: AnyOptions) -> None:
        self.account, self.bucket, self.bundle, self.kms_key = account, bucket, bundle, options.kms_key
        self.uncompressed = options.uncompressed
        if self.uncompressed is None:
            given = str(options.model).rstrip("/")  # a promoted bundle stays plain, so its files are copied
            plain = given.startswith(f"s3://{bucket}/{naming.BUNDLES}") and given.endswith("/model")
            self.uncompressed = (plain or bundle.size > UNCOMPRESSED_ABOVE) and options.mode != "serverless"
        version = naming.fingerprint([bundle.digest(), self.kms_key])
        self.key = f"{naming.bundles_prefix(name)}{version}/{'model/' if self.uncompressed else _ARCHIVE}"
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
        digest = self.bundle.digest()
        if twin := self._find(digest, (key for key in stored if key.endswith(f"/{_ARCHIVE}"))):
            self._transfer([_File(self.key, digest, stored[twin], twin)])
            return
        with disk.scratch(cache_folder("uploads")) as scratch:  # /tmp may be small
            path = scratch / _ARCHIVE
            archive.write(self.bundle, path)
            self._transfer([_File(self.key, digest, path.stat().st_size, path)])

    def _upload_files(self, stored: dict[str, int]) -> None:
        files = []
        for entry in self.bundle.entries:
            if (key := self.key + entry.name) not in stored:
                alike = (key for key, size in stored.items() if size == entry.size >= _WORTH_COPYING)
                twin = self._find(entry.digest(), alike)
                files.append(_File(key, entry.digest(), entry.size, twin or entry.content))
        if files:
            self._transfer(files)

    def _find(self, digest: str, keys: Iterable[str]) -> str | None:
        for key in keys:
            with ignoring_missing():
                head = self.account.client("s3").head_object(Bucket=self.bucket, Key=key)
                if head["Metadata"].get("sha256") == digest:
                    return key
        return None

    def _transfer(self, files: list["_File"]) -> None:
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


def location_of(uri: str) -> Json:
    """The part of a container's definition that says where the model is."""
    if not uri.endswith("/"):
        return {"ModelDataUrl": uri}
    source = {"S3Uri": uri, "S3DataType": "S3Prefix", "CompressionType": "None"}
    return {"ModelDataSource": {"S3DataSource": source}}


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
