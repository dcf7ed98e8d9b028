"""Batch Transform over one table: its rows go to S3 as a file for each instance, and return as one file."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import cycle
from pathlib import Path, PurePosixPath
from typing import Annotated, Self

from pydantic import BeforeValidator, model_validator

from sagegen import disk
from sagegen.hooks.pipeline import as_data
from sagegen.protocol import dumps, media
from sagegen.protocol.limits import MEGABYTE
from sagegen.protocol.records import is_unreadable, line_for, unreadable
from sagegen_deploy.aws.arguments import BatchOptions
from sagegen_deploy.aws.batch.transform_input import TransformInput
from sagegen_deploy.aws.batch.transform_job import BatchResult, TransformJob
from sagegen_deploy.aws.client import Account, DeployError, Json, naming, s3
from sagegen_deploy.tables import formats
from sagegen_deploy.tables.answers import Answers, check_place, saving
from sagegen_deploy.tables.rows import Input, Row
from sagegen_deploy.tables.sheets import BINARY

_TABLE_FLAGS = ("template", "column", "chat", "quoting")  # SageMaker's own splitting cannot honour these
_FLAGS = (*_TABLE_FLAGS, "encoding", "format", "header")


@contextmanager
def batch_job(given: Json, *, dry_run: bool = False) -> Iterator["TableJob | TransformJob"]:
    """Files that SageMaker can split by itself go to it as they are."""
    input, output = str(given["input"]), str(given["output"])
    in_s3 = input.startswith("s3://") and output.startswith("s3://")
    splits = PurePosixPath(input.lower()).suffix not in (*BINARY, ".tsv") and given.get("format") != "tsv"
    if in_s3 and splits and not any(map(given.get, _TABLE_FLAGS)):
        yield TransformJob.from_options(
            {key: given[key] for key in given.keys() - _TABLE_FLAGS}, dry_run=dry_run
        )
        return
    with disk.scratch() as folder, ExitStack() as stack:
        yield TableJob.from_options(given, folder, stack, dry_run)


class _TableOptions(BatchOptions):
    input: Annotated[str, BeforeValidator(str)]
    output: Annotated[str, BeforeValidator(str)]

    @model_validator(mode="after")
    def _check_places(self) -> Self:
        if self.output.endswith("/") or not PurePosixPath(self.output).suffix or Path(self.output).is_dir():
            raise ValueError("A table's answers go to one file, so --output needs a name such as answers.csv")
        if self.input == self.output:
            raise ValueError(
                f"--output {self.output} is the input file, which would be lost. Choose another name"
            )
        return self


@dataclass(frozen=True)
class TableJob:
    job: TransformJob  # on the files in S3
    table: Input
    output: str
    saved: Path  # the output, or what is uploaded as it
    folder: Path

    @classmethod
    def from_options(cls, given: Json, folder: Path, stack: ExitStack, dry_run: bool) -> Self:
        options = _TableOptions.parse(**{key: given[key] for key in given.keys() - _FLAGS})
        input, output = options.input, options.output
        account, path = Account(options.region, options.profile), Path(input)
        if input.startswith("s3://"):
            bucket, key = s3.split(input)
            if key not in s3.list_objects(account, bucket, key):
                raise DeployError(f"--input {input} is no file. A table is one object, not a prefix.")
            (path := folder / "input" / PurePosixPath(key).name).parent.mkdir()
            account.client("s3").download_file(bucket, key, str(path))
        elif not path.exists() or path.is_dir():
            raise DeployError(f"--input {input} is neither a file nor an s3:// address.")
        saved = folder / PurePosixPath(output).name if output.startswith("s3://") else Path(output)
        flags = {key: given[key] for key in _FLAGS if given.get(key) is not None}
        table = stack.enter_context(Input(path, **flags, carries=formats.is_table(saved)).checked())
        check_place(saved, path, table.count)
        if output.startswith("s3://") and not dry_run:
            account.client("s3").head_bucket(Bucket=s3.split(output)[0])

        files = min(options.instances, table.count)
        place = output if output.startswith("s3://") else str(saved.absolute())  # it names the job's owner
        options = options.model_copy(update={"instances": files, "output": place})
        job = TransformJob.of(options, lambda *_: TransformInput(media.JSON_LINES, False, files), dry_run)
        run = naming.fingerprint([table.digest, files, job.model.name])
        home = f"s3://{job.model.access.bucket}/{naming.tables_prefix(job.model.owner)}{run}"
        options = options.model_copy(update={"input": f"{home}/input/", "output": f"{home}/output/"})
        return cls(replace(job, options=options), table, output, saved, folder)

    def run(self) -> tuple[BatchResult, Answers]:
        """The files stay in S3 until their answers are saved, so a second run does only what is left."""
        job, account = self.job, self.job.model.account
        bucket, inputs = s3.split(job.options.input)
        outputs, client = s3.split(job.options.output)[1], account.client("s3")
        parts, encryption = self._split(), s3.encryption(job.options.kms_key)

        def upload() -> None:
            for part in parts:
                client.upload_file(str(part), bucket, inputs + part.name, encryption)

        name = job.completed() if len(s3.list_objects(account, bucket, outputs)) == len(parts) else None
        name = name or job.run(upload).job
        for part in parts:
            client.download_file(bucket, f"{outputs}{part.name}.out", f"{part}.out")
            if sum(1 for _ in _lines(Path(f"{part}.out"))) != sum(1 for _ in _lines(part)):
                raise DeployError(f"{job.options.output}{part.name}.out does not have one line for each row.")
        lines = (
            line_for(None, as_data(next(one)))
            for one in cycle([_lines(Path(f"{part}.out")) for part in parts])
        )
        with saving(self.saved) as answers:
            for row in self._rows():
                answers.write(row.answered(row.record if is_unreadable(row.record) else next(lines)))
        if self.output.startswith("s3://"):
            client.upload_file(str(self.saved), *s3.split(self.output), encryption)
        s3.delete_objects(account, bucket, [*s3.list_objects(account, bucket, inputs.removesuffix("input/"))])
        return BatchResult(job.model.owner, name, self.output), answers

    def _rows(self) -> Iterator[Row]:
        """One record over the job's limit would fail all of it."""
        limit = self.job.payload_mb
        for row in self.table.rows():
            fits = len(dumps(row.record).encode()) < limit * MEGABYTE
            yield (
                row
                if fits
                else replace(row, record=unreadable(f"The row is over the job's limit of {limit} MB."))
            )

    def _split(self) -> list[Path]:
        """Deals the rows out in turn, which also evens out a table that is sorted by length."""
        parts = [self.folder / f"part-{number:04}.jsonl" for number in range(self.job.options.instances)]
        records = (row.record for row in self._rows() if not is_unreadable(row.record))
        with disk.writing(self.folder), ExitStack() as stack:
            files = [stack.enter_context(part.open("w", encoding="utf-8", newline="")) for part in parts]
            for file, record in zip(cycle(files), records):
                file.write(f"{dumps(record)}\n")
        if not (parts := [part for part in parts if part.stat().st_size]):
            raise DeployError(f"No row can be sent. The first: {next(self._rows()).record['error']}")
        return parts


def _lines(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from filter(None, map(bytes.strip, file))
