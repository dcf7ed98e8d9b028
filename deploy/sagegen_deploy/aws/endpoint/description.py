"""An endpoint as SageMaker has it now."""

from dataclasses import dataclass
from datetime import timedelta
from typing import NoReturn

from sagegen_deploy.aws.arguments import Mode
from sagegen_deploy.aws.client import naming
from sagegen_deploy.aws.client.account import Account, Call, Json, polling
from sagegen_deploy.aws.client.exceptions import DeployError, ignoring_missing
from sagegen_deploy.terminal import console

BUSY = ("Creating", "Updating", "SystemUpdating", "RollingBack", "Deleting")
_LONGEST_WAIT = 3 * 3600  # beyond SageMaker's own limits on a download and a start together


def describe(account: Account, kind: str, name: str) -> Json | None:
    """`kind` is Endpoint, EndpointConfig, Model or TransformJob. None when there is no such thing."""
    with ignoring_missing():
        return account.make(Call("sagemaker", f"Describe{kind}", {f"{kind}Name": name}))
    return None


@dataclass(frozen=True)
class State:
    endpoint: Json
    tags: dict[str, str]

    @property
    def name(self) -> str:
        return str(self.endpoint["EndpointName"])

    @property
    def status(self) -> str:
        return str(self.endpoint["EndpointStatus"])

    @property
    def config(self) -> str:
        return str(self.endpoint["EndpointConfigName"])

    @property
    def heading_for(self) -> str:
        """The config that it will have if what is under way succeeds."""
        pending = self.endpoint.get("PendingDeploymentSummary", {}) if self.status in BUSY else {}
        return str(pending.get("EndpointConfigName", self.config))

    @property
    def variant(self) -> Json:
        """Empty until there are instances."""
        variants: list[Json] = self.endpoint.get("ProductionVariants") or [{}]
        return variants[0]

    @property
    def ours(self) -> bool:
        """An adopted endpoint that is back on its old config is its old owner's again."""
        return self.tagged and self.heading_for != self.tags.get(naming.ADOPTED)

    @property
    def tagged(self) -> bool:
        """Tags that were copied from another endpoint name that one."""
        return self.tags.get(naming.OWNER) == self.name

    @property
    def intended_bounds(self) -> tuple[int, int] | None:
        """The autoscaling that sagegen was last asked for, which an interrupted run may have yet to apply."""
        fewest, _, most = self.tags.get(naming.INSTANCES, "-").partition("-")
        return (int(fewest), int(most)) if fewest != most else None


def read(account: Account, name: str) -> State | None:
    if endpoint := describe(account, "Endpoint", name):
        if (spelled := endpoint["EndpointName"]) != name:
            raise DeployError(
                f"SageMaker takes {name} for the endpoint {spelled}, as the names differ only in case. "
                f"Write {spelled} if you mean that one."
            )
        with ignoring_missing():
            return State(endpoint, naming.read_tags(account, endpoint["EndpointArn"]))
    return None


def missing(account: Account, name: str) -> NoReturn:
    raise DeployError(
        f"There is no endpoint {name} in {account.region}. `sagegen list` shows those there are."
    )


def settle(account: Account, name: str) -> State | None:
    """Waits for whatever is under way. None when the endpoint is gone."""
    with console.status("") as spinner:
        for waited in polling():
            endpoint = describe(account, "Endpoint", name)
            if endpoint is None:
                return None
            status = endpoint["EndpointStatus"]
            if status not in BUSY:
                break
            if waited > _LONGEST_WAIT:
                raise DeployError(f"{name} is still {status} after {_LONGEST_WAIT // 3600} hours.")
            spinner.update(_progress(name, status, waited))
    return read(account, name)


def await_job(account: Account, name: str) -> Json:
    with console.status("") as spinner:
        for waited in polling():
            job: Json = account.client("sagemaker").describe_transform_job(TransformJobName=name)
            if job["TransformJobStatus"] not in ("InProgress", "Stopping"):
                break
            spinner.update(_progress(name, job["TransformJobStatus"], waited))
    return job


def _progress(name: str, status: str, waited: float) -> str:
    return f"{name} is {status} ({timedelta(seconds=int(waited))})"


def mode_of(config: Json) -> Mode:
    if "AsyncInferenceConfig" in config:
        return "async"
    return "serverless" if "ServerlessConfig" in config["ProductionVariants"][0] else "realtime"


def instance_type_of(account: Account, config: str) -> str | None:
    found = describe(account, "EndpointConfig", config)
    return found["ProductionVariants"][0].get("InstanceType") if found else None


def image_of(model: Json) -> str:
    return str(_container_of(model).get("Image", ""))


def artifact_of(model: Json) -> str:
    container = _container_of(model)
    prefix = container.get("ModelDataSource", {}).get("S3DataSource", {}).get("S3Uri")
    return str(prefix or container.get("ModelDataUrl", ""))


def _container_of(model: Json) -> Json:
    container: Json = model.get("PrimaryContainer") or (model.get("Containers") or [{}])[0]
    return container
