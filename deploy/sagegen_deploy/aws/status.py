"""What is running: the facts behind `sagegen list` and `sagegen status`."""

from sagegen_deploy.aws.client import naming
from sagegen_deploy.aws.client.account import Account, Json
from sagegen_deploy.aws.client.cloudwatch import Log
from sagegen_deploy.aws.client.exceptions import ignoring_missing
from sagegen_deploy.aws.endpoint import description as state
from sagegen_deploy.aws.endpoint.autoscaling import Scaling
from sagegen_deploy.aws.endpoint.description import State


def everything(account: Account) -> list[Json]:
    """sagegen's endpoints, its batch jobs that are still running, and the bundles that ended jobs left."""
    rows = []
    for item in account.items("sagemaker", "ListEndpoints", "Endpoints"):
        with ignoring_missing():
            if naming.OWNER in naming.read_tags(account, item["EndpointArn"]):
                found = state.read(account, item["EndpointName"])
                rows += [_summary(found, _config(account, found))] if found and found.ours else []
    for item in account.items(
        "sagemaker", "ListTransformJobs", "TransformJobSummaries", StatusEquals="InProgress"
    ):
        if name := naming.read_tags(account, item["TransformJobArn"]).get(naming.OWNER):
            rows.append(_job(account, name, item["TransformJobName"]))
    rows += _stored(account, {row["name"] for row in rows})
    columns = ("name", "status", "mode", "hardware", "instances", "created")
    return sorted(({key: row[key] for key in columns} for row in rows), key=lambda row: row["name"])


def status(account: Account, name: str) -> Json:
    """Of the endpoint `name`, or else of the last batch job under that name."""
    found = state.read(account, name)
    if found is None:
        job = _last_job(account, name)
        return _job(account, name, job) if job else state.missing(account, name)
    config = _config(account, found)
    variant = config["ProductionVariants"][0]
    model = state.describe(account, "Model", variant["ModelName"]) if "ModelName" in variant else None
    bounds = Scaling.read(account, name, variant["VariantName"]).bounds if "VariantName" in variant else None
    return _summary(found, config) | {
        "region": account.region,
        "managed": found.ours,
        "autoscaling": {"min": bounds[0], "max": bounds[1]} if bounds else None,
        "config": found.config,
        "model": variant.get("ModelName"),
        "image": state.image_of(model) if model else None,
        "bundle": state.artifact_of(model) if model else None,
        "adopted_from": found.tags.get(naming.ADOPTED),
        "failure": found.endpoint.get("FailureReason"),
    }


def log_of(account: Account, name: str) -> Log:
    """An endpoint's log outlives the endpoint, so that a failed start can be read afterwards."""
    log = Log.of_endpoint(account, name)
    if state.describe(account, "Endpoint", name) or log.tail(1):
        return log
    job = _last_job(account, name)
    return Log.of_job(account, job) if job else state.missing(account, name)


def _stored(account: Account, listed: set[str]) -> list[Json]:
    idle = {"status": "Stored", "mode": "batch", "hardware": None, "instances": 0}
    rows = {}
    for item in account.items("sagemaker", "ListModels", "Models", NameContains=naming.BATCH):
        with ignoring_missing():
            name = naming.read_tags(account, item["ModelArn"]).get(naming.OWNER)
            if name and name not in listed:
                rows[name] = {"name": name, "created": item["CreationTime"].isoformat(timespec="seconds")}
    return [row | idle for row in rows.values()]


def _last_job(account: Account, name: str) -> str | None:
    jobs = naming.owned(account, "TransformJob", name)
    return max(jobs, key=lambda job: int(job.rpartition("-")[2]), default=None)


def _config(account: Account, found: State) -> Json:
    return state.describe(account, "EndpointConfig", found.config) or {"ProductionVariants": [{}]}


def _summary(found: State, config: Json) -> Json:
    variant = config["ProductionVariants"][0]
    serverless = variant.get("ServerlessConfig")
    return {
        "name": found.name,
        "status": found.status,
        "mode": state.mode_of(config),
        "hardware": f"{serverless['MemorySizeInMB']} MB" if serverless else variant.get("InstanceType"),
        "instances": None if serverless else found.variant.get("CurrentInstanceCount", 0),
        "created": found.endpoint["CreationTime"].isoformat(timespec="seconds"),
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
