"""Batch Transform: a model over files in S3, on instances that stop when it is done."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from sagegen.hooks.user_code import find_code
from sagegen_deploy.aws.arguments import BatchOptions
from sagegen_deploy.aws.batch import outputs
from sagegen_deploy.aws.batch.transform_input import TransformInput
from sagegen_deploy.aws.client import Account, ApiCall, DeployError, Json, leaving, naming
from sagegen_deploy.aws.client.cloudwatch import Log
from sagegen_deploy.aws.client.pricing import PriceList
from sagegen_deploy.aws.model import images
from sagegen_deploy.aws.model.environment import LONGEST_REQUEST
from sagegen_deploy.aws.model.role_and_bucket import RoleAndBucket, needs_no_lookup
from sagegen_deploy.aws.model.sagemaker_model import SageMakerModel, check_hardware
from sagegen_deploy.aws.sizing.instances import has_local_disk
from sagegen_deploy.tables.chat_choice import Sending, asked_sending, default_sending, takes_chats
from sagegen_deploy.terminal import console

_IN_FLIGHT_MB = 100  # SageMaker's limit on payload x concurrency
_PAYLOAD_MB = 6


@dataclass(frozen=True)
class BatchResult:
    name: str  # what `sagegen status`, `logs` and `delete` take
    job: str
    output: str  # a table's file, or the prefix under which each input file has its FILE.out
    # How many of a table's rows have an error, and how many a warning. A prefix's files are not read.
    errors: int | None = None
    warnings: int | None = None


@dataclass(frozen=True)
class TransformJob:
    options: BatchOptions
    model: SageMakerModel
    input: TransformInput

    @classmethod
    def from_options(cls, given: Json, *, dry_run: bool = False) -> Self:
        """The job for files that SageMaker splits by itself."""
        options = BatchOptions.parse(**given)
        if not dry_run and not options.force:
            outputs.check_results(Account(options.region, options.profile), options.input, options.output)
        job = cls.of(options, TransformInput.find, dry_run)
        if job.sending() is Sending.RAW:
            return job
        return replace(job, input=replace(job.input, content_type=f"{job.input.content_type}; chat=true"))

    @classmethod
    def of(cls, options: BatchOptions, find: Callable[..., TransformInput], dry_run: bool) -> Self:
        account, offline = Account(options.region, options.profile), dry_run and needs_no_lookup(options)
        check_hardware(account, options)
        access = RoleAndBucket.find(account, options, offline=offline)
        found = find(None if offline else account, options)
        if found.files and found.files < options.instances:
            raise DeployError(
                f"SageMaker gives each instance whole files, and --input has {found.files} for "
                f"--instances {options.instances}. Split the input into more files, or use fewer instances."
            )
        model = SageMakerModel(account, access, options, PriceList.read(account, "batch", offline=offline))
        model.announce()
        return cls(options, model, found)

    def sending(self) -> Sending:
        """Returns how the model is to get plain prompts."""
        asked = asked_sending(self.options.chat, self.options.settings)
        if asked:
            return asked
        source = self.model.bundle.source
        return default_sending(takes_chats(source, find_code(source, self.options.code)))

    def calls(self) -> list[ApiCall]:
        """What `run` would call, apart from the upload and the waiting."""
        model = self.model
        start = [] if not model.access.offline and self._running() else [self._start()]
        return [*model.access.setup, *model.if_missing(model.create_call), *start]

    def run(self, upload_input: Callable[[], None] = lambda: None) -> BatchResult:
        model, name = self.model, self._running()

        def leftovers() -> str:
            running = f"The job {name} may be running, and is billed until it ends." if name else None
            return (
                f"{running or 'No job is running.'} {model.stored()}\n"
                f"Run the same command to carry on. To stop and remove it all:\n  {model.delete_command}"
            )

        with leaving(leftovers):
            if name is None:
                model.upload()
                upload_input()
                model.account.create(*model.if_missing(model.create_call))
                start = self._start()
                name = start.params["TransformJobName"]
                model.account.create(start)
            console.print(f"Waiting for the job {name}. `sagegen logs {model.owner} --follow` shows its log.")
            ended = model.account.wait("TransformJob", name)
            result, name = BatchResult(model.owner, name, self.options.output), None
            if (status := ended.get("TransformJobStatus")) != "Completed":
                raise DeployError(
                    f"The job {result.job} ended as {status}: "
                    f"{ended.get('FailureReason', 'SageMaker gave no reason.')}\n"
                    f"{Log.of_job(model.account, result.job).ending(since=0)}"
                )
        console.print(f"The bundle is kept for the next job. To remove it:\n  {model.delete_command}")
        return result

    @property
    def payload_mb(self) -> int:
        return int(self._job["MaxPayloadInMB"])

    def completed(self) -> str | None:
        """A job of the same command that ended while nobody waited for it."""
        return self._running("Completed")

    @cached_property
    def _job(self) -> Json:
        """A request holds one record, and the engine batches the many that are in flight.

        A payload's worth of records in one request could outlast any time-out, and be lost together.
        """
        options, model = self.options, self.model
        concurrency = min(model.concurrency, _IN_FLIGHT_MB)
        instance_type = str(model.sizing.instance_type)
        resources: Json = {"InstanceType": instance_type, "InstanceCount": options.instances}
        # Every answer ends with a newline, so none is added between them.
        output = {"S3OutputPath": options.output, "Accept": "application/jsonlines", "AssembleWith": "None"}
        if model.sizing.gpu:
            resources["TransformAmiVersion"] = images.BATCH_AMI
        if options.kms_key:
            output["KmsKeyId"] = options.kms_key
            if not has_local_disk(instance_type):
                resources["VolumeKmsKeyId"] = options.kms_key
        return {
            "ModelName": model.name,
            "BatchStrategy": "SingleRecord",
            "MaxConcurrentTransforms": concurrency,
            "MaxPayloadInMB": min(_PAYLOAD_MB, _IN_FLIGHT_MB // concurrency),
            "ModelClientConfig": {"InvocationsTimeoutInSeconds": LONGEST_REQUEST, "InvocationsMaxRetries": 3},
            "TransformInput": {
                "DataSource": {"S3DataSource": {"S3DataType": "S3Prefix", "S3Uri": options.input}},
                "ContentType": self.input.content_type,
                "CompressionType": "Gzip" if self.input.gzip else "None",
                "SplitType": "Line",
            },
            "TransformOutput": output,
            "TransformResources": resources,
        }

    @property
    def _stem(self) -> str:
        return naming.versioned(self.model.owner, self._job)

    def _start(self) -> ApiCall:
        named = {"TransformJobName": f"{self._stem}-{time.time_ns() // 10**6}", **self._job}
        return ApiCall("sagemaker", "CreateTransformJob", named | {"Tags": naming.tag_list(self.model.tags)})

    def _running(self, status: str = "InProgress") -> str | None:
        """The job that an interrupted run of the same command left."""
        jobs = naming.owned(self.model.account, "TransformJob", self.model.owner, StatusEquals=status)
        return next((job for job in jobs if job.startswith(self._stem)), None)
