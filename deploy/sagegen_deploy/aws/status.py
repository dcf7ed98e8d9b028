"""What is running: the facts behind `sagegen list` and `sagegen status`."""

from sagegen_deploy.aws.client import Account, Json, ignoring_missing, naming
from sagegen_deploy.aws.client.cloudwatch import Log
from sagegen_deploy.aws.endpoint.autoscaling import Autoscaling
from sagegen_deploy.aws.endpoint.description import (
    EndpointDescription,
    image_of,
    mode_of,
    model_data_of,
    no_such_endpoint,
    read_endpoint,
    variant_of,
)


def list_all(account: Account) -> list[Json]:
    """sagegen's endpoints, its batch jobs that are still running, and the bundles that ended jobs left."""
    rows = []
    for item in account.items("sagemaker", "ListEndpoints"):
        with ignoring_missing():
            if naming.OWNER in account.tags(item["EndpointArn"]):
                found = read_endpoint(account, item["EndpointName"])
                if found and found.ours:
                    rows.append(_summary(found, account.describe("EndpointConfig", found.config)))
    for item in account.items("sagemaker", "ListTransformJobs", StatusEquals="InProgress"):
        if name := account.tags(item["TransformJobArn"]).get(naming.OWNER):
            rows.append(_job(account, name, item["TransformJobName"]))
    rows += _stored(account, {row["name"] for row in rows})
    columns = ("name", "status", "mode", "hardware", "instances", "created")
    return sorted(({key: row[key] for key in columns} for row in rows), key=lambda row: row["name"])


def status_of(account: Account, name: str) -> Json:
    """Of the endpoint `name`, or else of the last batch job under that name."""
    found = read_endpoint(account, name)
    if found is None:
        job = _last_job(account, name)
        return _job(account, name, job) if job else no_such_endpoint(account, name)
    config = account.describe("EndpointConfig", found.config)
    variant = variant_of(config)
    model = account.describe("Model", variant["ModelName"]) if "ModelName" in variant else None
    bounds = (
        Autoscaling.read(account, name, variant["VariantName"]).bounds if "VariantName" in variant else None
    )
    return _summary(found, config) | {
        "region": account.region,
        "managed": found.ours,
        "autoscaling": {"min": bounds[0], "max": bounds[1]} if bounds else None,
        "config": found.config,
        "model": variant.get("ModelName"),
        "image": image_of(model) if model else None,
        "bundle": model_data_of(model) if model else None,
        "adopted_from": found.tags.get(naming.ADOPTED),
        "failure": found.response.get("FailureReason"),
    }


def log_of(account: Account, name: str) -> Log:
    """An endpoint's log outlives the endpoint, so that a failed start can be read afterwards."""
    log = Log.of_endpoint(account, name)
    if account.describe("Endpoint", name) or log.tail(1):
        return log
    job = _last_job(account, name)
    return Log.of_job(account, job) if job else no_such_endpoint(account, name)


def _stored(account: Account, listed: set[str]) -> list[Json]:
    idle = {"status": "Stored", "mode": "batch", "hardware": None, "instances": 0}
    rows = {}
    for item in account.items("sagemaker", "ListModels", NameContains=naming.BATCH):
        with ignoring_missing():
            name = account.tags(item["ModelArn"]).get(naming.OWNER)
            if name and name not in listed:
                rows[name] = {"name": name, "created": item["CreationTime"].isoformat(timespec="seconds")}
    return [row | idle for row in rows.values()]


def _last_job(account: Account, name: str) -> str | None:
    jobs = naming.owned(account, "TransformJob", name)
    return max(jobs, key=lambda job: int(job.rpartition("-")[2]), default=None)


def _summary(found: EndpointDescription, config: Json) -> Json:
    variant = variant_of(config)
    serverless = variant.get("ServerlessConfig")
    return {
        "name": found.name,
        "status": found.status,
        "mode": mode_of(config),
        "hardware": f"{serverless['MemorySizeInMB']} MB" if serverless else variant.get("InstanceType"),
        "instances": None if serverless else found.variant.get("CurrentInstanceCount", 0),
        "created": found.response["CreationTime"].isoformat(timespec="seconds"),
    }


def _job(account: Account, name: str, job_name: str) -> Json:
    job = account.client("sagemaker").describe_transform_job(TransformJobName=job_name)
    return {
        "name": name,
        "status": job["TransformJobStatus"],
        "mode": "batch",
        "hardware": job["TransformResources"]["InstanceType"],
        "instances": job["TransformResources"]["InstanceCount"],
        "created": job["CreationTime"].isoformat(timespec="seconds"),
        "region": account.region,
        "job": job_name,
        "output": job["TransformOutput"]["S3OutputPath"],
        "failure": job.get("FailureReason"),
    }
