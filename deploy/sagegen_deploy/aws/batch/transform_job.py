"""Batch Transform: a model over files in S3, on instances that stop when it is done."""

import time
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from sagegen_deploy.aws.arguments import BatchOptions
from sagegen_deploy.aws.batch.transform_input import BatchInput
from sagegen_deploy.aws.client import naming
from sagegen_deploy.aws.client.account import Account, Call, Json, fingerprint
from sagegen_deploy.aws.client.cloudwatch import Log
from sagegen_deploy.aws.client.exceptions import DeployError, leaving
from sagegen_deploy.aws.endpoint import description as state
from sagegen_deploy.aws.model import images
from sagegen_deploy.aws.model.environment import LONGEST_REQUEST, Serving
from sagegen_deploy.aws.model.role_and_bucket import Site
from sagegen_deploy.aws.model.sagemaker_model import Release, check_hardware, package
from sagegen_deploy.aws.sizing.instances import has_local_disk
from sagegen_deploy.terminal import console

_IN_FLIGHT_MB = 100  # SageMaker's limit on payload x concurrency
_PAYLOAD_MB = 6


@dataclass(frozen=True)
class BatchResult:
    name: str  # what `sagegen status`, `logs` and `delete` take
    job: str
    output: str  # each input file has a FILE.out here, with one JSON line a record


@dataclass(frozen=True)
class Batch:
    options: BatchOptions
    release: Release
    input: BatchInput

    @classmethod
    def draw(cls, options: BatchOptions, *, dry_run: bool = False) -> Self:
        account = Account(options.region, options.profile)
        check_hardware(account, options, batch=True)
        site = (Site.unchecked(account, options) if dry_run else None) or Site.check(account, options)
        found = BatchInput.unchecked(options) if site.offline else BatchInput.check(account, options)
        if found.files and found.files < options.instances:
            raise DeployError(
                f"SageMaker gives each instance whole files, and --input has {found.files} for "
                f"--instances {options.instances}. Split the input into more files, or use fewer instances."
            )
        bundle, placement = package(
            options, lambda sizer: sizer.place(options.instance_type, options.workers), batch=True
        )
        # `delete` stops every job under a name, so jobs that write to different places share none.
        name = naming.BATCH + fingerprint([bundle.digest(), options.output.rstrip("/")])[:8]
        release = Release(site, options, name, bundle, placement, Serving(placement.workers, patient=True))
        release.announce()
        return cls(options, release, found)

    def calls(self) -> list[Call]:
        """What `run` would call, apart from the upload and the waiting."""
        release = self.release
        start = [] if not release.site.offline and self._running() else [self._start()]
        return [*release.site.setup, *release.lacking(release.model), *start]

    def run(self) -> BatchResult:
        release, name = self.release, self._running()

        def leftovers() -> str:
            running = (
                f"The job {name} may be running, and is billed until it ends."
                if name
                else "No job is running."
            )
            return (
                f"{running} {release.stored()}\n"
                f"Run the same command to carry on. To stop and remove it all:\n  {release.delete_command}"
            )

        with leaving(leftovers):
            if name is None:
                release.publish()
                for call in release.lacking(release.model):
                    release.create(call)
                start = self._start()
                name = start.params["TransformJobName"]
                release.create(start)
            console.print(
                f"Waiting for the job {name}. `sagegen logs {release.name} --follow` shows its log."
            )
            ended = state.await_job(release.site.account, name)
            result, name = BatchResult(release.name, name, self.options.output), None
            if ended["TransformJobStatus"] != "Completed":
                raise DeployError(
                    f"The job {result.job} ended as {ended['TransformJobStatus']}: "
                    f"{ended.get('FailureReason', 'SageMaker gave no reason.')}\n"
                    f"{Log.of_job(release.site.account, result.job).ending(since=0)}"
                )
        console.print(f"The bundle is kept for the next job. To remove it:\n  {release.delete_command}")
        return result

    @cached_property
    def _job(self) -> Json:
        """A request holds one record, and the engine batches the many that are in flight.

        A payload's worth of records in one request could outlast any time-out, and be lost together.
        """
        options, release = self.options, self.release
        concurrency = min(release.placement.workers, _IN_FLIGHT_MB)
        instance_type = str(release.placement.instance_type)
        resources: Json = {"InstanceType": instance_type, "InstanceCount": options.instances}
        # Every answer ends with a newline, so none is added between them.
        output = {"S3OutputPath": options.output, "Accept": "application/jsonlines", "AssembleWith": "None"}
        if release.gpu:
            resources["TransformAmiVersion"] = images.BATCH_AMI
        if options.kms_key:
            output["KmsKeyId"] = options.kms_key
            if not has_local_disk(instance_type):
                resources["VolumeKmsKeyId"] = options.kms_key
        return {
            "ModelName": release.model_name,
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
        return naming.versioned(self.release.name, self._job)

    def _start(self) -> Call:
        named = {"TransformJobName": f"{self._stem}-{time.time_ns() // 10**6}", **self._job}
        return Call("sagemaker", "CreateTransformJob", named | {"Tags": naming.tag_list(self.release.tags)})

    def _running(self) -> str | None:
        """The job that an interrupted run of the same command left."""
        jobs = naming.owned(
            self.release.site.account, "TransformJob", self.release.name, StatusEquals="InProgress"
        )
        return next((job for job in jobs if job.startswith(self._stem)), None)
