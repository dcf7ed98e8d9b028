"""What a stored bundle holds. A small contents.json beside it says so, which saves downloading it."""

import json
import tarfile
import tomllib
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, field
from typing import Self

from pydantic import TypeAdapter, ValidationError

from sagegen.errors import explain
from sagegen.settings import SETTINGS_FILE
from sagegen_deploy.aws.client import Account, Json, ignoring_missing, naming, s3
from sagegen_deploy.aws.client.formats import CONTENTS_FORMAT, StoredFormatError, check_format
from sagegen_deploy.bundle import Bundle
from sagegen_deploy.bundle.entry import Entry
from sagegen_deploy.terminal import console


@dataclass(frozen=True)
class Contents:
    """A summary of a bundle, from which `status` and an update tell its versions apart."""

    model: str | None = None  # MODEL's name
    settings: Json = field(default_factory=dict)  # its sagegen.toml, with dotted keys and no adapters
    adapters: dict[str, str | None] = field(default_factory=dict)  # each name's fingerprint, if recorded
    parts: dict[str, str] = field(default_factory=dict)  # the fingerprints of the other files, by kind

    @classmethod
    def of(cls, bundle: Bundle) -> Self:
        """Summarizes a bundle that is about to be uploaded."""
        files = {entry.name: entry for entry in bundle.entries}
        settings = tomllib.loads(files.pop(SETTINGS_FILE).read().decode())
        adapters: dict[str, str | None] = {}
        for name, folder in settings.pop("adapters", {}).items():
            adapters[name] = _pop_fingerprint(files, f"{folder}/")
        parts = {
            "sagegen's code": _pop_fingerprint(files, "code/sagegen/"),
            "scripts": _pop_fingerprint(files, "code/"),
            "weights": _pop_fingerprint(files, ""),
        }
        return cls(bundle.source.name, dotted(settings), adapters, parts)

    @classmethod
    def read(cls, account: Account, uri: str) -> Self:
        """Reads the summary of the bundle at `uri`. Raises StoredFormatError.

        It is empty for a bundle that is gone, or that sagegen did not upload.
        """
        bucket, key = s3.split(uri)
        if not key.startswith(naming.BUNDLES):
            return cls()
        recorded = _get_object(account, bucket, naming.record_of(key))
        if recorded is not None:
            return cls._parse(recorded, naming.record_of(uri))
        # The first release wrote no contents.json, so the settings come from the bundle itself.
        text = read_files(account, uri, [SETTINGS_FILE]).get(SETTINGS_FILE, b"")
        settings = tomllib.loads(text.decode())
        adapters = dict.fromkeys(settings.pop("adapters", {}))
        return cls(settings=dotted(settings), adapters=adapters)

    @classmethod
    def _parse(cls, text: bytes, uri: str) -> Self:
        """Parses a contents.json, and ignores the keys that this release does not know."""
        try:
            record = TypeAdapter(Json).validate_json(text)
            check_format(uri, record.get("format", 1), CONTENTS_FORMAT)
            return TypeAdapter(cls).validate_python(record)
        except ValidationError as error:
            raise StoredFormatError(
                f"{uri} cannot be read: {explain(error)} Delete that object, and sagegen reads the bundle."
            ) from None

    def record(self, account: Account, uri: str, kms_key: str | None) -> None:
        """Writes the contents.json of the bundle at `uri`, unless it has one."""
        bucket, key = s3.split(naming.record_of(uri))
        if _get_object(account, bucket, key) is None:
            body = json.dumps({"format": CONTENTS_FORMAT, **asdict(self)}).encode()
            account.client("s3").put_object(Bucket=bucket, Key=key, Body=body, **s3.encryption(kms_key))


def dotted(table: Mapping[str, object], prefix: str = "") -> Json:
    """Flattens a table of settings into one dict, with keys such as parameters.top_p."""
    flat: Json = {}
    for key, value in table.items():
        if isinstance(value, dict):
            flat |= dotted(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = value
    flat.pop("format", None)  # the file's own, and no setting
    return flat


def read_files(account: Account, uri: str, names: Sequence[str]) -> dict[str, bytes]:
    """Downloads those of `names` that the bundle at `uri` has. Gives none if sagegen did not upload it."""
    bucket, key = s3.split(uri)
    if not key.startswith(naming.BUNDLES):
        return {}
    if not key.endswith("/"):
        return _read_from_archive(account, bucket, key, names)
    files = {name: _get_object(account, bucket, key + name) for name in names}
    return {name: content for name, content in files.items() if content is not None}


def _pop_fingerprint(files: dict[str, Entry], folder: str) -> str:
    """Removes the files under `folder` from `files`, and returns one fingerprint of them."""
    inside = [name for name in files if name.startswith(folder)]
    return naming.fingerprint([(name.removeprefix(folder), files.pop(name).digest()) for name in inside])


def _get_object(account: Account, bucket: str, key: str) -> bytes | None:
    """Downloads a small object. Returns None if there is none."""
    with ignoring_missing():
        return bytes(account.client("s3").get_object(Bucket=bucket, Key=key)["Body"].read())
    return None


def _read_from_archive(account: Account, bucket: str, key: str, names: Sequence[str]) -> dict[str, bytes]:
    """Reads files from an archive in S3. sagegen sorts an archive by name, so this stops after the last."""
    files = {}
    with ignoring_missing(), console.status(f"Reading s3://{bucket}/{key}"):
        body = account.client("s3").get_object(Bucket=bucket, Key=key)["Body"]
        with closing(body), tarfile.open(fileobj=body, mode="r|gz") as archive:
            for member in archive:
                file = archive.extractfile(member) if member.name in names else None
                if file:
                    files[member.name] = file.read()
                if member.name >= max(names):
                    break
    return files
