"""A batch job's input files, checked before any instance is paid for."""

import json
import re
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any, Self

from sagegen.errors import RequestError, quote
from sagegen.protocol import media, read_text
from sagegen.protocol.decode import decode_batch_part, line_key
from sagegen.protocol.delimited import read_table
from sagegen.protocol.records import is_unreadable
from sagegen.protocol.table_header import TableOptions
from sagegen_deploy.aws.arguments import BatchOptions, InputFormat
from sagegen_deploy.aws.client import Account, DeployError, s3
from sagegen_deploy.tables.sheets import guess_format

_CONTENT_TYPES = {"jsonl": media.JSON_LINES, "csv": media.CSV, "text": media.TEXT}
_SUFFIXES: dict[str, InputFormat] = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".csv": "csv",
    ".txt": "text",
}
_SAMPLE_BYTES = 1 << 18
_SAMPLED_FILES = 5
_HEADER_BYTES = 1 << 13  # read of each other CSV file, whose header must be the same
_READERS = 8


@dataclass(frozen=True)
class TransformInput:
    content_type: str
    gzip: bool
    count: int | None  # of the files; None when a dry run has not looked

    @classmethod
    def guess(cls, options: BatchOptions) -> Self:
        """Describes the input by its name alone, for a dry run that asks AWS nothing."""
        kind = options.format or _format_of(options.input) or "jsonl"
        return cls(_content_type(kind, options, None), options.input.endswith(".gz"), None)

    @classmethod
    def find(cls, account: Account, options: BatchOptions) -> Self:
        """Lists the input's files and checks their start. Raises DeployError if a job could not read them."""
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
        header = _check_files(account.client("s3"), bucket, keys, kind, options)
        return cls(_content_type(kind, options, header), gzip, len(keys))


def _check_files(
    client: Any, bucket: str, keys: list[str], kind: InputFormat, options: BatchOptions
) -> str | None:
    """Checks the start of the files, and returns the `line_key` of their header. Raises DeployError."""

    def check(key: str, size: int) -> str | None:
        """Checks the first `size` bytes of one file, and returns the `line_key` of its header."""
        try:
            return _check_lines(_first_lines(client, bucket, key, size, options.encoding), kind, options)
        except RequestError as error:
            raise DeployError(f"s3://{bucket}/{key}: {error}") from None

    sizes = [_SAMPLE_BYTES] * _SAMPLED_FILES
    if kind == "csv":
        sizes += [_HEADER_BYTES] * len(keys)
    with ThreadPoolExecutor(_READERS) as readers:
        headers = set(readers.map(check, keys, sizes)) - {None}
    if len(headers) > 1:
        raise DeployError(f"The files of {options.input} have different headers. Head each 'inputs'.")
    return next(iter(headers), None)


def _content_type(kind: InputFormat, options: BatchOptions, header: str | None) -> str:
    """Returns the job's content type. It is bare where it can be, since an input_fn may compare it whole."""
    parts = [_CONTENT_TYPES[kind]]
    if options.encoding:
        parts.append(f"charset={options.encoding}")
    if kind == "csv" and (options.header or header not in (None, "inputs")):
        parts.append("header=absent")
        if header:
            parts.append(f"skip={header}")
    return "; ".join(parts)


def _format_of(key: str) -> InputFormat | None:
    """Returns the format that a file's name shows, if it shows one."""
    return _SUFFIXES.get(PurePosixPath(key.lower().removesuffix(".gz")).suffix)


def _first_lines(client: Any, bucket: str, key: str, size: int, encoding: str | None) -> str:
    """Returns the whole lines in a file's first `size` bytes."""
    data = client.get_object(Bucket=bucket, Key=key, Range=f"bytes=0-{size - 1}")["Body"].read()
    is_cut = len(data) == size
    if key.endswith(".gz"):
        try:
            data = zlib.decompressobj(16 + zlib.MAX_WBITS).decompress(data, size)
        except zlib.error:
            raise RequestError("It is not a gzip file, despite its name.") from None
    if re.search(rb"\0|\r[^\r\n]", data):
        raise RequestError(
            "SageMaker cuts a file at each newline byte, which fails for UTF-16 and for lines that end in "
            "CR alone. Save it as UTF-8, with LF or CRLF line ends."
        )
    if is_cut or len(data) == size:
        data = data.rpartition(b"\n")[0]
    return read_text(data, encoding)


def _check_lines(text: str, kind: InputFormat, options: BatchOptions) -> str | None:
    """Checks that each line means alone what it means in the file. Returns the header's `line_key`."""
    if kind == "csv":
        return _check_table(text, options)
    first_line = text.strip().partition("\n")[0]
    if kind == "jsonl" and first_line and not _is_record(first_line):
        raise RequestError(
            f"It is not JSON Lines: it starts with {quote(first_line)}. Give one object a line, such as "
            '{"id": 1, "inputs": "..."}.'
        )
    if options.header == "present":
        raise RequestError("--header present describes a table. Add --format csv.")
    if kind == "text" and not options.format and guess_format(text, TableOptions(options.header)) != "text":
        raise RequestError("It starts like a table or JSON. Give --format jsonl, csv or text.")
    return None


def _check_table(text: str, options: BatchOptions) -> str | None:
    """Reads the text as a whole, and line by line as the job will, and refuses any difference."""
    lines = text.split("\n")
    table = read_table(iter([text]), ",", TableOptions(options.header))
    header = None
    if not table.header.is_absent:
        header = line_key(lines[table.header.number - 1])
    prompts = {}
    for row in table:
        record = table.request(row, row.texts)
        if is_unreadable(record):
            raise RequestError(record["error"])
        prompts[row.number] = list(record.values())

    content_type = media.content_type(_content_type("csv", options, header))
    for number, line in enumerate(lines, 1):
        if line_key(line) == header:
            continue
        try:
            records = decode_batch_part(line, content_type)
        except RequestError as error:
            records = [{"error": error}]
        if [value for record in records for value in record.values()] != prompts.get(number, []):
            raise RequestError(
                f"It has several columns, a title or a record of several lines, at {quote(line)}. SageMaker "
                "sends each line on its own, without the header. Give --column or --template, and a file as "
                "--output."
            )
    return header


def _is_record(line: str) -> bool:
    """Whether a line is a record of JSON Lines: an object or a string."""
    try:
        return isinstance(json.loads(line), dict | str)
    except ValueError:
        return False
