"""What is running: the facts behind `sagegen list` and `sagegen status`."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from operator import itemgetter
from typing import TypeVar

from botocore.exceptions import ClientError

from sagegen_deploy.aws.client import Account, Json, ignoring_missing, naming
from sagegen_deploy.aws.client.cloudwatch import Log, recent_traffic
from sagegen_deploy.aws.client.exceptions import is_denied, reword
from sagegen_deploy.aws.client.formats import StoredFormatError
from sagegen_deploy.aws.client.pricing import PriceList
from sagegen_deploy.aws.client.quotas import instances_by_type
from sagegen_deploy.aws.endpoint.adapters import adapters_of
from sagegen_deploy.aws.endpoint.autoscaling import Autoscaling
from sagegen_deploy.aws.endpoint.description import (
    EndpointDescription,
    hardware_of,
    image_of,
    mode_of,
    model_data_of,
    no_such_endpoint,
    read_endpoint,
    variant_of,
)
from sagegen_deploy.aws.endpoint.versions import Version
from sagegen_deploy.terminal import console

T = TypeVar("T")
PriceLists = Callable[[str], PriceList]  # by mode


def list_all(account: Account) -> list[Json]:
    """Returns a row for each of sagegen's endpoints, running batch jobs, and bundles of ended jobs."""
    prices = _price_lists(account)
    rows: list[Json] = []
    for item in account.items("sagemaker", "ListEndpoints"):
        with ignoring_missing():
            if naming.OWNER in account.tags(item["EndpointArn"]):
                found = read_endpoint(account, item["EndpointName"])
                if found and found.ours:
                    config = account.describe("EndpointConfig", found.config)
                    count = _count_failed_scalings(account, found, config)
                    rows.append(_summary(found, config, prices) | {"failed_scalings": count})
    for item in account.items("sagemaker", "ListTransformJobs", StatusEquals="InProgress"):
        name = account.tags(item["TransformJobArn"]).get(naming.OWNER)
        if name:
            rows.append(_job_facts(account, name, item["TransformJobName"], prices))
    rows += _stored_bundles(account, {row["name"] for row in rows})
    columns = (
        "name",
        "status",
        "mode",
        "hardware",
        "instances",
        "created",
        "failed_scalings",
        "hourly_price",
    )
    return sorted(({key: row.get(key) for key in columns} for row in rows), key=lambda row: row["name"])


def status_of(account: Account, name: str) -> Json:
    """Returns the facts of the endpoint `name`, or else of the last batch job under that name."""
    found = read_endpoint(account, name)
    if found is None:
        job = _last_job(account, name)
        if job is None:
            no_such_endpoint(account, name)
        return _job_facts(account, name, job, _price_lists(account))
    config = account.describe("EndpointConfig", found.config)
    variant = variant_of(config)
    model_name = found.version if found.has_component else variant.get("ModelName")
    model = account.describe("Model", model_name) if model_name else None
    bounds = Autoscaling.of(name, config).read(account).bounds if config else None
    facts = _summary(found, config, _price_lists(account)) | {
        "region": account.region,
        "managed": found.ours,
        "autoscaling": {"min": bounds[0], "max": bounds[1]} if bounds else None,
        "failed_scalings": _failed_scalings(account, name, config) if bounds else None,
        "config": found.config,
        "component": name if found.component else None,
        "model": model_name,
        "image": image_of(model) if model else None,
        "bundle": model_data_of(model) if model else None,
        "adopted_from": found.tags.get(naming.ADOPTED),
        "failure": found.reason,
    }
    return facts | _optional_facts(account, found, variant.get("VariantName", "AllTraffic"))


def _optional_facts(account: Account, found: EndpointDescription, variant_name: str) -> Json:
    """Returns an endpoint's traffic, added adapters and versions. Any that cannot be read is None."""
    name = found.name
    dimensions = {"EndpointName": name, "VariantName": variant_name}
    if found.component:
        dimensions = {"InferenceComponentName": name}
    extras: dict[str, Callable[[], object]] = {
        "last_hour": lambda: recent_traffic(account, dimensions),
        "added_adapters": lambda: list(adapters_of(account, name)) if found.component else None,
        "versions": lambda: _versions(account, found) if found.ours else None,
    }
    return {key: _if_readable(key, read) for key, read in extras.items()}


def _if_readable(key: str, read: Callable[[], T]) -> T | None:
    """Returns what `read` does. If that is denied or of a later format, it says that `key` is left out."""
    try:
        return read()
    except ClientError as error:
        if not is_denied(error):
            raise
        console.print(f"{key} is left out. {reword(error)}")
    except StoredFormatError as error:
        console.print(f"{key} is left out. {error}")
    return None


def _count_failed_scalings(account: Account, found: EndpointDescription, config: Json) -> int | None:
    """Counts the last day's failed scaling activities of an endpoint whose tags say that it scales."""
    with suppress(StoredFormatError):
        found.check_tag_format()
        failures = _failed_scalings(account, found.name, config) if found.intended_bounds else None
        if failures is not None:
            return len(failures)
    return None


def _failed_scalings(account: Account, name: str, config: Json) -> list[str] | None:
    """Returns the last day's failed scaling activities of an endpoint with that config, if permitted."""
    if not config:
        return None
    return _if_readable("failed_scalings", partial(Autoscaling.of(name, config).recent_failures, account))


def _price_lists(account: Account) -> PriceLists:
    """Returns the function that reads a mode's prices once, and says why if there are none."""

    @cache
    def read(mode: str) -> PriceList:
        prices = PriceList.read(account, mode)
        if prices.problem:
            console.print(f"hourly_price is left out: {prices.problem}.")
        return prices

    return read


def log_of(account: Account, name: str) -> Log:
    """Returns the log of an endpoint or a job. It outlives an endpoint, so a failed start can be read."""
    found = read_endpoint(account, name)
    if found:
        return Log.of_endpoint(account, name, component=found.has_component)
    logs = [Log.of_endpoint(account, name, component=component) for component in (False, True)]
    written = [(event["timestamp"], log) for log in logs for event in log.tail(1)]
    if written:
        return max(written, key=itemgetter(0))[1]
    job = _last_job(account, name)
    if job is None:
        no_such_endpoint(account, name)
    return Log.of_job(account, job)


def _versions(account: Account, found: EndpointDescription) -> list[Json]:
    """Returns a row for each version that is kept, newest first."""
    found.check_tag_format()
    rows = []
    for name in found.versions:
        version = Version.read(account, found, name)
        if version is None:
            continue
        described = version.model if version.component else version.config
        rows.append(
            {
                "id": naming.version_id(version.name),
                "serving": version.name == found.version,
                "created": described["CreationTime"].isoformat(timespec="seconds"),
                "model": version.contents.model,
                "hardware": hardware_of(version.variant),
                "adapters": list(version.contents.adapters),
                "settings": version.contents.settings,
                "bundle": model_data_of(version.model),
            }
        )
    return rows


def _stored_bundles(account: Account, listed: set[str]) -> list[Json]:
    """Returns a row for each batch bundle that is stored under a name that is not `listed` yet."""
    idle = {"status": "Stored", "mode": "batch", "hardware": None, "instances": 0}
    rows = {}
    for item in account.items("sagemaker", "ListModels", NameContains=naming.BATCH):
        with ignoring_missing():
            name = account.tags(item["ModelArn"]).get(naming.OWNER)
            if name and name not in listed:
                rows[name] = {"name": name, "created": item["CreationTime"].isoformat(timespec="seconds")}
    return [row | idle for row in rows.values()]


def _last_job(account: Account, name: str) -> str | None:
    """Returns the newest batch job that sagegen started for `name`, if there is one."""
    jobs = naming.owned(account, "TransformJob", name)
    return max(jobs, key=lambda job: int(job.rpartition("-")[2]), default=None)


def _summary(found: EndpointDescription, config: Json, prices: PriceLists) -> Json:
    """Returns the facts that `sagegen list` shows of an endpoint."""
    mode = mode_of(config)
    instances = None
    price = None
    if mode != "serverless":  # which is billed by the second of work
        instances = found.variant.get("CurrentInstanceCount", 0)
        price = prices(mode).hourly(instances_by_type(found.variant, variant_of(config).get("InstanceType")))
    return {
        "name": found.name,
        "status": found.state,
        "mode": mode,
        "hardware": hardware_of(variant_of(config)),
        "instances": instances,
        "hourly_price": price,
        "created": found.response["CreationTime"].isoformat(timespec="seconds"),
    }


def _job_facts(account: Account, name: str, job_name: str, prices: PriceLists) -> Json:
    """Returns the facts of the batch job `job_name`, which sagegen started for `name`."""
    job = account.client("sagemaker").describe_transform_job(TransformJobName=job_name)
    instance_type = job["TransformResources"]["InstanceType"]
    count = job["TransformResources"]["InstanceCount"]
    is_billed = job["TransformJobStatus"] == "InProgress"
    return {
        "name": name,
        "status": job["TransformJobStatus"],
        "mode": "batch",
        "hardware": instance_type,
        "instances": count,
        "hourly_price": prices("batch").hourly({instance_type: count}) if is_billed else None,
        "created": job["CreationTime"].isoformat(timespec="seconds"),
        "region": account.region,
        "job": job_name,
        "output": job["TransformOutput"]["S3OutputPath"],
        "failure": job.get("FailureReason"),
    }
