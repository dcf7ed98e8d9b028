"""A batch job's input files, checked before any instance is paid for."""

import csv
import json
import zlib
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Self

from sagegen.errors import quote
from sagegen_deploy.aws.arguments import BatchOptions, InputFormat
from sagegen_deploy.aws.client import Account, DeployError, s3

CONTENT_TYPES = {"jsonl": "application/jsonlines", "csv": "text/csv", "text": "text/plain"}
_SUFFIXES: dict[str, InputFormat] = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".csv": "csv",
    ".txt": "text",
}
_SAMPLE_BYTES = 1 << 18
_SAMPLED_FILES = 5


@dataclass(frozen=True)
class TransformInput:
    format: InputFormat
    gzip: bool
    files: int | None  # None when a dry run has not looked

    @classmethod
    def unchecked(cls, options: BatchOptions) -> Self:
        return cls(
            options.format or _format_of(options.input) or "jsonl", options.input.endswith(".gz"), None
        )

    @classmethod
    def check(cls, account: Account, options: BatchOptions) -> Self:
        bucket, prefix = s3.split(options.input)
        keys = [key for key, size in s3.list_objects(account, bucket, prefix).items() if size]
        if not keys:
            raise DeployError(f"--input {options.input} matches no file.")
        kinds = {(options.format or _format_of(key), key.endswith(".gz")): key for key in keys}
        if len(kinds) > 1:
            first, second, *_ = kinds.values()
            raise DeployError(
                f"--input {options.input} matches files of different kinds, such as {first} and {second}. "
                "A job takes one format, all gzipped or none."
            )
        (kind, gzip), example = kinds.popitem()
        if kind is None:
            raise DeployError(
                f"The name of {example} does not show its format. Give --format jsonl, csv or text."
            )
        for key in keys[:_SAMPLED_FILES]:
            _check_lines(f"s3://{bucket}/{key}", kind, _first_lines(account, bucket, key, gzip=gzip))
        return cls(kind, gzip, len(keys))


def _format_of(key: str) -> InputFormat | None:
    return _SUFFIXES.get(PurePosixPath(key.lower().removesuffix(".gz")).suffix)


def _first_lines(account: Account, bucket: str, key: str, *, gzip: bool) -> list[str]:
    start = account.client("s3").get_object(Bucket=bucket, Key=key, Range=f"bytes=0-{_SAMPLE_BYTES - 1}")
    data = start["Body"].read()
    whole = len(data) < _SAMPLE_BYTES
    if gzip:
        try:
            data = zlib.decompressobj(16 + zlib.MAX_WBITS).decompress(data, _SAMPLE_BYTES)
        except zlib.error:
            raise DeployError(f"s3://{bucket}/{key} is not a gzip file, despite its name.") from None
    lines: list[str] = data.decode("utf-8-sig", errors="replace").split("\n")
    return lines if whole and len(data) < _SAMPLE_BYTES else lines[:-1]


def _check_lines(uri: str, kind: InputFormat, lines: list[str]) -> None:
    """SageMaker cuts a file at each newline, and only the first part would have a header."""
    lines = [line for line in lines if line.strip()]
    if kind == "jsonl" and lines and not _is_record(lines[0]):
        raise DeployError(
            f"{uri} is not JSON Lines: it starts with {quote(lines[0])}. Give one object a line, such as "
            '{"id": 1, "inputs": "..."}.'
        )
    for line in lines if kind == "csv" else ():
        if line.count('"') % 2 or len(next(csv.reader([line.rstrip("\r")[: csv.field_size_limit()]]))) > 1:
            raise DeployError(
                f"{uri} has several columns or a record of several lines, at {quote(line)}. SageMaker sends "
                "each line on its own, without the header. Use JSON Lines, or quote each prompt."
            )


def _is_record(line: str) -> bool:
    try:
        return isinstance(json.loads(line), dict | str)
    except ValueError:
        return False
