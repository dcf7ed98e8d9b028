"""Batch Transform over one table: its rows go to S3 as a file for each instance, and return as one file."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, model_validator

from sagegen import disk
from sagegen.errors import RequestError
from sagegen.hooks.events import as_data
from sagegen.protocol import dumps, media
from sagegen.protocol.limits import MEGABYTE
from sagegen.protocol.records import is_unreadable, line_for, unreadable
from sagegen.protocol.shortfalls import mark_shortfalls
from sagegen.protocol.user_message import asks_for_full_text
from sagegen_deploy.aws.arguments import BatchOptions
from sagegen_deploy.aws.batch import outputs
from sagegen_deploy.aws.batch.spec import JobSpec, choose_sending, decide_files_job, decide_table_model
from sagegen_deploy.aws.batch.transform_input import TransformInput
from sagegen_deploy.aws.batch.transform_job import BatchResult, TransformJob
from sagegen_deploy.aws.choices import JobChoices
from sagegen_deploy.aws.client import Account, ApiCall, DeployError, Json, naming, s3
from sagegen_deploy.aws.model_spec import ModelSpec
from sagegen_deploy.tables import formats
from sagegen_deploy.tables.chat_choice import Sending, under_own_key
from sagegen_deploy.tables.output import Output
from sagegen_deploy.tables.rows import Input, Row
from sagegen_deploy.tables.sheets import BINARY
from sagegen_deploy.tables.tally import Tally
from sagegen_deploy.terminal import console, harmless

_TABLE_FLAGS = ("template", "column", "sheet", "quoting")  # SageMaker's own splitting cannot honour these
_INPUT_FLAGS = (*_TABLE_FLAGS, "encoding", "format", "header")


@contextmanager
def batch_job(given: Json, *, dry_run: bool = False) -> Iterator["TableJob | TransformJob"]:
    """Decides the job that `given` asks for. Files that SageMaker can split go to it as they are."""
    if _sagemaker_can_split(given):
        yield _files_job(given, dry_run)
        return
    with disk.scratch() as folder, ExitStack() as stack:
        yield TableJob.from_options(given, folder, stack, dry_run)


def _files_job(given: Json, dry_run: bool) -> TransformJob:
    """Decides the job over files in S3. Raises RequestError if it would replace someone else's results."""
    options = BatchOptions.parse(**{key: given[key] for key in given.keys() - _TABLE_FLAGS})
    account = Account(options.region, options.profile)
    if not dry_run and not options.force:
        outputs.check_results(account, options.input, options.output)
    return TransformJob(account, decide_files_job(account, options, dry_run=dry_run))


def _sagemaker_can_split(given: Json) -> bool:
    """Whether the options ask for nothing but lines of files in S3, answered to files in S3."""
    input = str(given["input"])
    if not input.startswith("s3://") or not str(given["output"]).startswith("s3://"):
        return False
    if PurePosixPath(input.lower()).suffix in (*BINARY, ".tsv") or given.get("format") == "tsv":
        return False
    if given.get("header") not in (None, "present", "absent"):  # a row's number
        return False
    if given.get("chat") and _names_a_file(str(given["output"])):
        return False
    return not any(map(given.get, _TABLE_FLAGS))


def _names_a_file(output: str) -> bool:
    """Whether `output` looks like one file's name, and not like a folder or a prefix."""
    return not output.endswith("/") and bool(PurePosixPath(output).suffix)


class _TableOptions(BatchOptions):
    input: Annotated[str, BeforeValidator(str)]
    output: Annotated[str, BeforeValidator(str)]

    @model_validator(mode="after")
    def _check_places(self) -> Self:
        """Refuses an output that is not one file, or that is the input."""
        if not _names_a_file(self.output) or Path(self.output).is_dir():
            raise ValueError("A table's answers go to one file, so --output needs a name such as answers.csv")
        if self.input == self.output:
            raise ValueError(
                f"--output {self.output} is the input file, which would be lost. Choose another name"
            )
        return self


@dataclass(frozen=True, kw_only=True)
class TableJob:
    job: TransformJob  # on the files in S3
    table: Input
    sending: Sending
    output: str
    saved: Output  # the output, or what is uploaded as it
    force: bool  # it may replace an output that sagegen did not write
    folder: Path  # for the table's parts and their answers

    @classmethod
    def from_options(cls, given: Json, folder: Path, stack: ExitStack, dry_run: bool) -> Self:
        """Checks the table and the output, and decides the job. `stack` keeps the table open."""
        options = _TableOptions.parse(**{key: given[key] for key in given.keys() - _INPUT_FLAGS})
        output = options.output
        account = Account(options.region, options.profile)
        path = _local_input(account, options.input, folder)
        if output.startswith("s3://"):
            saved = Output(folder / PurePosixPath(output).name)
            place = output  # it names the job's owner
        else:
            saved = Output(Path(output), options.force)
            place = str(saved.path.absolute())
        saved.check_place(path)
        flags = {key: given[key] for key in _INPUT_FLAGS if given.get(key) is not None}
        flags["full_text"] = asks_for_full_text(options.settings)
        table = stack.enter_context(Input(path, **flags, carries=formats.is_table(saved.path)).checked())
        formats.check_fit(saved.path, table)
        if output.startswith("s3://") and not dry_run:
            account.client("s3").head_bucket(Bucket=s3.split(output)[0])
            if not options.force:
                outputs.check_table(account, output)

        num_files = min(options.instances, table.count)
        model = decide_table_model(account, JobChoices.of(options, num_files, place), dry_run=dry_run)
        sending = choose_sending(options, model)
        run = naming.fingerprint([table.digest, num_files, model.name, sending.value])
        home = f"s3://{model.upload.role_and_bucket.bucket}/{naming.tables_prefix(model.owner)}{run}"
        spec = JobSpec(
            model=model,
            instances=num_files,
            input=f"{home}/input/",
            files=TransformInput(media.JSON_LINES, gzip=False, count=num_files),
            output=f"{home}/output/",
        )
        return cls(
            job=TransformJob(account, spec),
            table=table,
            sending=sending,
            output=output,
            saved=saved,
            force=options.force,
            folder=folder,
        )

    @property
    def model(self) -> ModelSpec:
        """The model that the job runs."""
        return self.job.model

    def calls(self) -> list[ApiCall]:
        """Returns what `run` would call, apart from the uploads, the waiting and the downloads."""
        return self.job.calls()

    def run(self) -> BatchResult:
        """Has the job answer the table's rows, and saves the answers.

        The files stay in S3 until their answers are saved, so a second run does only what is left.
        """
        account = self.job.account
        parts = self._split()
        name = self._answer(parts)
        tally = Tally.of(self._answers(parts))
        tally.require_count(self.table.count)
        try:
            self._save(parts, tally)
        except BaseException:
            console.print(f"The answers are kept in {self.job.spec.output}, for the same command to fetch.")
            raise
        bucket, inputs = s3.split(self.job.spec.input)
        s3.delete_objects(account, bucket, [*s3.list_objects(account, bucket, inputs.removesuffix("input/"))])
        console.print(harmless(tally.summary()), style="red" if tally.errors else None)
        return BatchResult(self.job.model.owner, name, self.output, tally.errors, tally.warned)

    def _answer(self, parts: list[Path]) -> str:
        """Runs the job unless it has run, and fetches each part's PART.out. Returns the job's name."""
        job = self.job
        account = job.account
        client = account.client("s3")
        bucket, inputs = s3.split(job.spec.input)
        results = s3.split(job.spec.output)[1]

        def upload() -> None:
            """Puts the table's parts where the job reads them."""
            for part in parts:
                client.upload_file(str(part), bucket, inputs + part.name, s3.encryption(job.model.kms_key))

        name = None
        if len(s3.list_objects(account, bucket, results)) == len(parts):
            name = job.find_earlier("Completed")  # it ended while nobody waited for it
        if name is None:
            name = job.run(upload).job
        for part in parts:
            client.download_file(bucket, f"{results}{part.name}.out", f"{part}.out")
            if sum(1 for _ in _lines(Path(f"{part}.out"))) != sum(1 for _ in _lines(part)):
                raise DeployError(f"{job.spec.output}{part.name}.out does not have one line for each row.")
        return name

    def _save(self, parts: list[Path], tally: Tally) -> None:
        """Writes the table with its answers to the output, unless that would lose one with better answers."""
        account = self.job.account
        in_s3 = self.output.startswith("s3://")
        if tally.errors == tally.count and self._output_exists():
            raise RequestError(
                f"No record was answered, so {self.output} is left as it was. See {tally.first_error}"
            )
        self.saved.save(self.table, lambda: self._answers(parts))
        if not in_s3:
            return
        if not self.force:
            outputs.check_table(account, self.output)  # someone may have put a file there during the job
        outputs.upload_table(account, self.saved.path, self.output, self.job.model.kms_key)

    def _output_exists(self) -> bool:
        """Whether the output is there already, on this machine or in S3."""
        if not self.output.startswith("s3://"):
            return self.saved.path.is_file()
        bucket, key = s3.split(self.output)
        return key in s3.list_objects(self.job.account, bucket, key)

    def _records(self) -> Iterator[Any]:
        """Returns the request of each row, or its error."""
        return map(self._request, self.table.rows())

    def _request(self, row: Row) -> Any:
        """Returns a row's request. One over the job's limit is an error, since it would fail all of it."""
        record = self.sending.body(row.record)
        if len(dumps(record).encode()) < self.job.payload_mb * MEGABYTE:
            return record
        return unreadable(f"The row is over the job's limit of {self.job.payload_mb} MB.")

    def _answers(self, parts: list[Path]) -> Iterator[dict[str, Any]]:
        """Yields each row's answer, taking them from the parts in the turn in which the rows were dealt."""
        results = cycle([_lines(Path(f"{part}.out")) for part in parts])
        for row in self.table.rows():
            record = self._request(row)
            if is_unreadable(record):
                yield record
            else:
                line = line_for(None, as_data(next(next(results))))
                yield under_own_key(row.record, mark_shortfalls(line))

    def _split(self) -> list[Path]:
        """Writes the rows' requests to one file for each instance, and returns those that are not empty.

        The rows are dealt out in turn, which also evens out a table that is sorted by length.
        """
        parts = [self.folder / f"part-{number:04}.jsonl" for number in range(self.job.spec.instances)]
        records = (record for record in self._records() if not is_unreadable(record))
        with disk.writing(self.folder), ExitStack() as stack:
            files = [stack.enter_context(part.open("w", encoding="utf-8", newline="")) for part in parts]
            for file, record in zip(cycle(files), records):
                file.write(f"{dumps(record)}\n")
        parts = [part for part in parts if part.stat().st_size]
        if not parts:
            raise DeployError(f"No row can be sent. The first: {next(self._records())['error']}")
        return parts


def _local_input(account: Account, input: str, folder: Path) -> Path:
    """Returns the table's file on this machine, which is downloaded if it is in S3."""
    if not input.startswith("s3://"):
        path = Path(input)
        if not path.exists() or path.is_dir():
            raise DeployError(f"--input {input} is neither a file nor an s3:// address.")
        return path
    bucket, key = s3.split(input)
    if key not in s3.list_objects(account, bucket, key):
        raise DeployError(f"--input {input} is no file. A table is one object, not a prefix.")
    path = folder / "input" / PurePosixPath(key).name
    path.parent.mkdir()
    account.client("s3").download_file(bucket, key, str(path))
    return path


def _lines(path: Path) -> Iterator[bytes]:
    """Yields the lines of a file that are not blank, without their ends."""
    with path.open("rb") as file:
        yield from filter(None, map(bytes.strip, file))
