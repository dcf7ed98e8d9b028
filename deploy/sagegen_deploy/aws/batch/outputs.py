"""Keeps a batch job from replacing an object in S3 that sagegen did not write."""

from collections.abc import Iterable
from datetime import timedelta
from pathlib import Path

from sagegen_deploy.aws.client import Account, Json, naming, s3
from sagegen_deploy.aws.client.exceptions import ignoring, is_denied
from sagegen_deploy.tables.output import not_ours

_MARK = {"written-by": "sagegen"}  # in a table's metadata, which an upload of an edited copy does not keep
_CLOCK_SLACK = timedelta(seconds=5)  # S3's times are whole seconds, and come from another clock


def check_table(account: Account, uri: str) -> None:
    """Raises RequestError if there is an object at `uri` that `upload_table` did not put there."""
    bucket, key = s3.split(uri)
    if not s3.list_objects(account, bucket, key).get(key):
        return
    with ignoring(is_denied):
        if _MARK.items() <= account.client("s3").head_object(Bucket=bucket, Key=key)["Metadata"].items():
            return
    raise not_ours(uri)


def upload_table(account: Account, path: Path, uri: str, kms_key: str | None) -> None:
    """Uploads a table of answers to `uri`, marked as sagegen's so that a later job may replace it."""
    bucket, key = s3.split(uri)
    account.client("s3").upload_file(str(path), bucket, key, s3.encryption(kms_key) | {"Metadata": _MARK})


def check_results(account: Account, input: str, output: str) -> None:
    """Raises RequestError if a job over `input` would replace a FILE.out that no job of sagegen's wrote.

    SageMaker writes those files and gives them no mark, so each must date from a job that wrote there.
    """
    bucket, prefix = s3.split(f"{output.rstrip('/')}/")
    present = {item["Key"]: item for item in s3.listing(account, bucket, prefix) if item["Size"]}
    if not present:
        return
    input_bucket, input_prefix = s3.split(input)
    folder = input_prefix.rpartition("/")[0]
    names = (
        key.removeprefix(folder).lstrip("/") for key in s3.list_objects(account, input_bucket, input_prefix)
    )
    keys = (f"{prefix}{name}.out" for name in names)
    unexplained = [present[key] for key in keys if key in present]
    if not unexplained:
        return

    for job in account.items("sagemaker", "ListTransformJobs", NameContains=naming.BATCH):
        during = {item["Key"] for item in _written_during(job, unexplained)}
        if during and _output_of(account, job) == output.rstrip("/"):
            unexplained = [item for item in unexplained if item["Key"] not in during]
        if not unexplained:
            return
    raise not_ours(f"s3://{bucket}/{unexplained[0]['Key']}")


def _written_during(job: Json, items: Iterable[Json]) -> list[Json]:
    """Returns those of the listed objects `items` that were written while `job` ran."""
    start = job["CreationTime"] - _CLOCK_SLACK
    items = [item for item in items if item["LastModified"] >= start]
    if "TransformEndTime" not in job:  # it is still running
        return items
    return [item for item in items if item["LastModified"] <= job["TransformEndTime"] + _CLOCK_SLACK]


def _output_of(account: Account, job: Json) -> str:
    """Returns the S3 prefix that a listed job wrote to, with no slash at its end."""
    described = account.describe("TransformJob", job["TransformJobName"])
    return str(described.get("TransformOutput", {}).get("S3OutputPath", "")).rstrip("/")
