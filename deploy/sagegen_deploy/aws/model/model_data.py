"""A bundle in S3, keyed by its content: one archive, or a prefix of plain files."""

import io
import re
import tempfile
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from boto3.s3.transfer import ProgressCallbackInvoker, TransferConfig, create_transfer_manager
from rich.filesize import decimal

from sagegen.sources.cache import cache_folder
from sagegen_deploy.aws.client import naming
from sagegen_deploy.aws.client.account import Account, Json, fingerprint
from sagegen_deploy.aws.client.exceptions import DeployError, ignoring_missing
from sagegen_deploy.bundle import Bundle, archive
from sagegen_deploy.terminal import console, progress

UNCOMPRESSED_ABOVE = 2**30
_ARCHIVE = "model.tar.gz"
_WORTH_COPYING = 2**20  # a smaller file is sent sooner than it is looked for
_TRANSFER = TransferConfig(multipart_chunksize=16 * 2**20, preferred_transfer_client="classic")
_OURS = re.compile(re.escape(naming.BUNDLES) + r"[^/]+/[0-9a-f]{12}/model(\.tar\.gz|/.+)")


@dataclass(frozen=True)
class Artifact:
    account: Account
    bucket: str
    name: str
    bundle: Bundle
    uncompressed: bool
    kms_key: str | None

    @cached_property
    def key(self) -> str:
        version = fingerprint([self.bundle.digest(), self.kms_key])
        return f"{naming.bundles_prefix(self.name)}{version}/{'model/' if self.uncompressed else _ARCHIVE}"

    @property
    def uri(self) -> str:
        return f"s3://{self.bucket}/{self.key}"

    def location(self) -> Json:
        """The part of a container's definition that says where the model is."""
        if not self.uncompressed:
            return {"ModelDataUrl": self.uri}
        source = {"S3Uri": self.uri, "S3DataType": "S3Prefix", "CompressionType": "None"}
        return {"ModelDataSource": {"S3DataSource": source}}

    def upload(self) -> None:
        """Sends only what the bucket lacks. What it holds under another key is copied inside S3."""
        listing = self.account.items(
            "s3", "ListObjectsV2", "Contents", Bucket=self.bucket, Prefix=naming.BUNDLES
        )
        stored = {item["Key"]: item["Size"] for item in listing if _OURS.fullmatch(item["Key"])}
        if self.uncompressed:
            self._upload_files(stored)
        elif self.key not in stored:
            self._upload_archive(stored)

    def _upload_archive(self, stored: dict[str, int]) -> None:
        digest = self.bundle.digest()
        if twin := self._find(digest, (key for key in stored if key.endswith(f"/{_ARCHIVE}"))):
            self._transfer([_File(self.key, digest, stored[twin], twin)])
            return
        with tempfile.TemporaryDirectory(dir=cache_folder("uploads")) as scratch:  # /tmp may be small
            path = Path(scratch) / _ARCHIVE
            archive.write(self.bundle, path)
            self._transfer([_File(self.key, digest, path.stat().st_size, lambda: path.open("rb"))])

    def _upload_files(self, stored: dict[str, int]) -> None:
        files = []
        for entry in self.bundle.entries:
            if (key := self.key + entry.name) not in stored:
                alike = (key for key, size in stored.items() if size == entry.size >= _WORTH_COPYING)
                twin = self._find(entry.digest(), alike)
                files.append(_File(key, entry.digest(), entry.size, twin or entry.open))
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
            ExitStack() as opened,
            progress("Uploading", total) as advance,
            create_transfer_manager(self.account.client("s3"), _TRANSFER) as manager,
        ):
            watchers = [ProgressCallbackInvoker(advance)]
            transfers = []
            for file in files:
                extra = {"Metadata": {"sha256": file.digest}, **encryption(self.kms_key)}
                if isinstance(file.source, str):
                    twin = {"Bucket": self.bucket, "Key": file.source}
                    extra["MetadataDirective"] = "REPLACE"
                    transfers.append(manager.copy(twin, self.bucket, file.key, extra, watchers))
                elif file.size < _WORTH_COPYING:  # so that a bundle of many files holds few open
                    with file.source() as content:
                        data = io.BytesIO(content.read())
                    transfers.append(manager.upload(data, self.bucket, file.key, extra, watchers))
                else:
                    content = opened.enter_context(file.source())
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
    source: str | Callable[[], Any]  # the key of an object with the same content, or a way to open it


def encryption(kms_key: str | None) -> Json:
    return {"ServerSideEncryption": "aws:kms", "SSEKMSKeyId": kms_key} if kms_key else {}


def remove_bundles(account: Account, bucket: str, name: str, keep: Iterable[str] = ()) -> list[Json]:
    """Deletes the bundles of `name`, but for the URIs in `keep`. Returns as `delete_objects` does."""
    place = {"Bucket": bucket, "Prefix": naming.bundles_prefix(name)}
    kept = tuple(filter(None, keep))  # a model may have no artifact, and every URI starts with ""
    keys = [
        item["Key"]
        for item in account.items("s3", "ListObjectsV2", "Contents", **place)
        if _OURS.fullmatch(item["Key"]) and not f"s3://{bucket}/{item['Key']}".startswith(kept)
    ]
    return delete_objects(account, bucket, keys)


def abort_uploads(account: Account, bucket: str, name: str) -> int:
    """A process that was killed leaves parts that no listing of objects shows, and they are billed."""
    place = {"Bucket": bucket, "Prefix": naming.bundles_prefix(name)}
    unfinished = list(account.items("s3", "ListMultipartUploads", "Uploads", **place))
    for upload in unfinished:
        account.client("s3").abort_multipart_upload(
            Bucket=bucket, Key=upload["Key"], UploadId=upload["UploadId"]
        )
    return len(unfinished)


def delete_objects(account: Account, bucket: str, keys: list[str]) -> list[Json]:
    """Returns S3's word on each. One with a DeleteMarker is only hidden: the bucket keeps versions."""
    deleted = []
    for start in range(0, len(keys), 1000):
        objects = [{"Key": key} for key in keys[start : start + 1000]]
        answer = account.client("s3").delete_objects(Bucket=bucket, Delete={"Objects": objects})
        for failure in answer.get("Errors", []):
            raise DeployError(
                f"s3://{bucket}/{failure['Key']} was not deleted, which takes s3:DeleteObject. "
                f"AWS said: {failure['Message']}"
            )
        deleted += answer.get("Deleted", [])
    return deleted
