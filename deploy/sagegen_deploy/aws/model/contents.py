"""What a stored bundle holds, from a small file beside it, so that looking costs no download."""

import json
import tarfile
import tomllib
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, field
from typing import Self

from sagegen.settings import SETTINGS_FILE
from sagegen_deploy.aws.client import Account, Json, ignoring_missing, naming, s3
from sagegen_deploy.bundle import Bundle
from sagegen_deploy.terminal import console


@dataclass(frozen=True)
class Contents:
    model: str | None = None  # MODEL's name
    settings: Json = field(default_factory=dict)  # its sagegen.toml, with dotted keys and no adapters
    adapters: dict[str, str | None] = field(default_factory=dict)  # each name's fingerprint, if recorded
    parts: dict[str, str] = field(default_factory=dict)  # the fingerprints of the other files, by kind

    @classmethod
    def of(cls, bundle: Bundle) -> Self:
        files = {entry.name: entry for entry in bundle.entries}
        settings = tomllib.loads(files.pop(SETTINGS_FILE).read().decode())

        def take(folder: str) -> str:
            inside = [name for name in files if name.startswith(folder)]
            return naming.fingerprint(
                [(name.removeprefix(folder), files.pop(name).digest()) for name in inside]
            )

        adapters = {name: take(f"{home}/") for name, home in settings.pop("adapters", {}).items()}
        parts = {"sagegen's code": take("code/sagegen/"), "scripts": take("code/"), "weights": take("")}
        return cls(bundle.source.name, dotted(settings), dict(adapters), parts)

    @classmethod
    def read(cls, account: Account, uri: str) -> Self:
        """Of the bundle at `uri`. Empty for one that is gone, or that sagegen did not upload."""
        bucket, key = s3.split(uri)
        if not key.startswith(naming.BUNDLES):
            return cls()
        if (recorded := _get(account, bucket, naming.record_of(key))) is not None:
            return cls(**json.loads(recorded))
        # Format 1 has no record, so its settings come from the bundle itself.
        text = read_files(account, uri, [SETTINGS_FILE]).get(SETTINGS_FILE, b"")
        settings = tomllib.loads(text.decode())
        adapters = dict.fromkeys(settings.pop("adapters", {}))
        return cls(None, dotted(settings), adapters)

    def record(self, account: Account, uri: str, kms_key: str | None) -> None:
        bucket, key = s3.split(uri)
        if _get(account, bucket, naming.record_of(key)) is None:
            body = json.dumps(asdict(self)).encode()
            account.client("s3").put_object(
                Bucket=bucket, Key=naming.record_of(key), Body=body, **s3.encryption(kms_key)
            )


def dotted(table: Mapping[str, object], prefix: str = "") -> Json:
    """A table of settings as one flat dict, with keys such as parameters.top_p."""
    flat: Json = {}
    for key, value in table.items():
        flat |= dotted(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return {key: value for key, value in flat.items() if key != "format"}


def _get(account: Account, bucket: str, key: str) -> bytes | None:
    with ignoring_missing():
        return bytes(account.client("s3").get_object(Bucket=bucket, Key=key)["Body"].read())
    return None


def read_files(account: Account, uri: str, names: Sequence[str]) -> dict[str, bytes]:
    """Those of `names` that the bundle at `uri` has. Empty for one that sagegen did not upload."""
    bucket, key = s3.split(uri)
    if not key.startswith(naming.BUNDLES):
        return {}
    if not key.endswith("/"):
        return _unpack(account, bucket, key, names)
    files = {name: _get(account, bucket, key + name) for name in names}
    return {name: content for name, content in files.items() if content is not None}


def _unpack(account: Account, bucket: str, key: str, names: Sequence[str]) -> dict[str, bytes]:
    """sagegen writes an archive's files in the order of their names, so the rest is not downloaded."""
    files = {}
    with ignoring_missing(), console.status(f"Reading s3://{bucket}/{key}"):
        body = account.client("s3").get_object(Bucket=bucket, Key=key)["Body"]
        with closing(body), tarfile.open(fileobj=body, mode="r|gz") as archive:
            for member in archive:
                if member.name in names and (file := archive.extractfile(member)):
                    files[member.name] = file.read()
                if member.name >= max(names):
                    break
    return files
