"""Deleting what sagegen made for a name, and nothing else."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Self

from botocore.exceptions import ClientError

from sagegen_deploy import s3
from sagegen_deploy.aws.client import naming
from sagegen_deploy.aws.client.account import Account, Call, Json
from sagegen_deploy.aws.client.cloudwatch import endpoint_group
from sagegen_deploy.aws.client.exceptions import DeployError, describe, ignoring_missing, is_denied, leaving
from sagegen_deploy.aws.endpoint import autoscaling as scaling
from sagegen_deploy.aws.endpoint import description as state
from sagegen_deploy.aws.endpoint.autoscaling import Scaling
from sagegen_deploy.aws.endpoint.description import State
from sagegen_deploy.aws.model import ecr
from sagegen_deploy.aws.model.model_data import abort_uploads, delete_objects, remove_bundles
from sagegen_deploy.aws.model.role_and_bucket import default_bucket

_BOOKKEEPING = (naming.OWNER, naming.PROVEN, naming.ADOPTED, naming.INSTANCES)


@dataclass
class Removal:
    deleted: list[str] = field(default_factory=list)
    kept: list[str] = field(default_factory=list)  # each with its reason


@dataclass(frozen=True)
class _Versions:
    """sagegen's configs and models for a name that are not needed, and the models that are."""

    configs: dict[str, Json]
    models: dict[str, Json]
    needed: list[Json]

    @classmethod
    def find(cls, account: Account, name: str, *, serving: str | None) -> Self:
        """`serving` is the config that the endpoint is on."""

        def described(kind: str, names: list[str]) -> dict[str, Json]:
            return {each: found for each in names if (found := state.describe(account, kind, each))}

        current = described("EndpointConfig", [serving] if serving else []).values()
        variants = [variant for config in current for variant in config["ProductionVariants"]]
        used = [variant["ModelName"] for variant in variants if "ModelName" in variant]
        configs = [each for each in naming.owned(account, "EndpointConfig", name) if each != serving]
        models = [each for each in naming.owned(account, "Model", name) if each not in used]
        needed = list(described("Model", used).values())
        return cls(described("EndpointConfig", configs), described("Model", models), needed)

    @property
    def buckets(self) -> set[str]:
        return {s3.split(state.artifact_of(model))[0] for model in self.models.values()}

    @property
    def use_own_image(self) -> bool:
        return any(ecr.is_ours(state.image_of(model)) for model in self.models.values())

    def adopted_from(self, account: Account) -> str | None:
        tags = (naming.read_tags(account, config["EndpointConfigArn"]) for config in self.configs.values())
        return next((each[naming.ADOPTED] for each in tags if naming.ADOPTED in each), None)

    def remove_bundles(self, account: Account, bucket: str, name: str, removal: Removal) -> None:
        what = f"bundles in s3://{bucket}/{naming.bundles_prefix(name)}"
        with ignoring_missing():
            if deleted := remove_bundles(account, bucket, name, keep=map(state.artifact_of, self.needed)):
                removal.deleted.append(what)
            if any(each.get("DeleteMarker") for each in deleted):
                removal.kept.append(
                    f"versions of the deleted {what}, since the bucket is versioned. They are billed until "
                    "you or a lifecycle rule remove them."
                )

    def remove_images(self, account: Account, name: str) -> list[str]:
        tags = ecr.remove_images(account, name, keep=map(state.image_of, self.needed))
        return [f"image {ecr.REPOSITORY}:{tag}" for tag in tags]

    def remove_definitions(self, account: Account) -> list[str]:
        """These go last, since they are the record of where the rest is."""
        for kind, names in (("EndpointConfig", self.configs), ("Model", self.models)):
            for name in names:
                with ignoring_missing():
                    account.make(Call("sagemaker", f"Delete{kind}", {f"{kind}Name": name}))
        return [
            *(f"endpoint config {name}" for name in self.configs),
            *(f"model {name}" for name in self.models),
        ]


def prune(account: Account, name: str, bucket: str, *, serving: str) -> Removal:
    """Removes the earlier versions, once the config `serving` has proven itself."""
    earlier, removal = _Versions.find(account, name, serving=serving), Removal()
    for place in sorted({bucket, *earlier.buckets}):
        earlier.remove_bundles(account, place, name, removal)
    if earlier.use_own_image:
        removal.deleted += earlier.remove_images(account, name)
    removal.deleted += earlier.remove_definitions(account)
    return removal


def delete(account: Account, name: str, *, bucket: str | None = None, keep_logs: bool = False) -> Removal:
    """`bucket` is for a run that was cut short before any model recorded where its upload went."""
    present = state.read(account, name)
    flags = (f" --bucket {bucket}" if bucket else "") + (" --keep-logs" if keep_logs else "")
    command = f"sagegen delete {name}{flags} {account.flags}"
    with leaving(lambda: f"Parts of {name} may be left, and billed. To carry on:\n  {command}"):
        if present and present.ours:
            present = state.settle(account, name)  # a busy endpoint cannot be deleted
        foreign = present if present and not present.ours else None
        versions = _Versions.find(account, name, serving=foreign.config if foreign else None)
        removal = Removal()
        if foreign:
            disown(account, foreign)
            removal.kept.append(f"the endpoint {name}, which is not sagegen's")
        else:
            _remove_endpoint(account, name, present, versions, removal, keep_logs=keep_logs)
        _stop_jobs(account, name, removal)
        for place in sorted({bucket or default_bucket(account), *versions.buckets}):
            certain = place == bucket or place in versions.buckets
            with _noting_denial(removal, f"any bundle in s3://{place}", certain=certain):
                versions.remove_bundles(account, place, name, removal)
                _remove_requests(account, place, name, removal)
            _abort_uploads(account, place, name, removal)
        with _noting_denial(removal, "any image in ECR", certain=versions.use_own_image):
            removal.deleted += versions.remove_images(account, name)
        removal.deleted += versions.remove_definitions(account)
    if foreign and not removal.deleted:
        raise DeployError(
            f"The endpoint {name} is not sagegen's, so it was left alone. If it should go, run "
            f"`aws sagemaker delete-endpoint --endpoint-name {name} {account.flags}`."
        )
    return removal


def delete_endpoint(account: Account, name: str) -> None:
    try:
        account.client("sagemaker").delete_endpoint(EndpointName=name)
    except ClientError:  # boto3 may have sent it again after losing the answer
        if (found := state.describe(account, "Endpoint", name)) and found["EndpointStatus"] != "Deleting":
            raise
    if left := state.settle(account, name):
        raise DeployError(f"{name} was not deleted: {left.endpoint.get('FailureReason', left.status)}")


def disown(account: Account, endpoint: State) -> None:
    if endpoint.tagged:
        keys = [key for key in _BOOKKEEPING if key in endpoint.tags]
        account.client("sagemaker").delete_tags(ResourceArn=endpoint.endpoint["EndpointArn"], TagKeys=keys)


def _remove_endpoint(
    account: Account,
    name: str,
    present: State | None,
    versions: _Versions,
    removal: Removal,
    *,
    keep_logs: bool,
) -> None:
    variants = {
        (config["ProductionVariants"][0]["VariantName"], state.mode_of(config))
        for config in versions.configs.values()
    }
    if present:  # first, since nothing that goes wrong below should keep it running
        delete_endpoint(account, name)
        removal.deleted.append(f"endpoint {name}")
    for variant, mode in sorted(variants):
        scaled = Scaling.read(account, name, variant, queued=mode == "async")
        if calls := scaled.calls_to(scaled.none()):
            scaling.apply(account, calls)
            removal.deleted.append(f"autoscaling of {name}")
    group = endpoint_group(name)
    if earlier := (present and present.tags.get(naming.ADOPTED)) or versions.adopted_from(account):
        removal.kept.append(f"the config {earlier}, its model and the log {group}, from before the adoption")
    elif (present or variants) and not keep_logs:
        with _noting_denial(removal, f"the log {group}", certain=False), ignoring_missing():
            account.client("logs").delete_log_group(logGroupName=group)
            removal.deleted.append(f"log {group}")


def _stop_jobs(account: Account, name: str, removal: Removal) -> None:
    for job in naming.owned(account, "TransformJob", name, StatusEquals="InProgress"):
        account.client("sagemaker").stop_transform_job(TransformJobName=job)
        state.await_job(account, job)
        removal.deleted.append(f"running batch job {job}")


def _abort_uploads(account: Account, bucket: str, name: str, removal: Removal) -> None:
    with _noting_denial(removal, f"any unfinished upload to {bucket}", certain=False), ignoring_missing():
        if abort_uploads(account, bucket, name):
            removal.deleted.append(f"unfinished uploads to s3://{bucket}")


def _remove_requests(account: Account, bucket: str, name: str, removal: Removal) -> None:
    """sagegen's own async requests go. The results of other callers are their data, and stay."""
    home = naming.async_prefix(name)
    with ignoring_missing():
        keys = [
            item["Key"]
            for item in account.items("s3", "ListObjectsV2", "Contents", Bucket=bucket, Prefix=home)
        ]
        ours = [key for key in keys if key.startswith(f"{home}{naming.REQUESTS}")]
        delete_objects(account, bucket, ours)
        if results := len(keys) - len(ours):
            removal.kept.append(f"{results:,} async results in s3://{bucket}/{home}, which are your data")


@contextmanager
def _noting_denial(removal: Removal, what: str, *, certain: bool) -> Iterator[None]:
    """A permission for a feature that was never used may be missing without anything being wrong."""
    try:
        yield
    except ClientError as error:
        if certain or not is_denied(error):
            raise
        removal.kept.append(f"{what}. {describe(error)}")
