"""An endpoint as DescribeEndpoint has it now, and what its config and its model say."""

from typing import NoReturn

from sagegen_deploy.aws.arguments import Mode
from sagegen_deploy.aws.client import Account, DeployError, Json, ignoring_missing, naming
from sagegen_deploy.aws.client.account import BUSY

_LONGEST_WAIT = 3  # hours: beyond SageMaker's own limits on a download and a start together


class EndpointDescription:
    def __init__(self, response: Json, tags: dict[str, str]) -> None:
        self.response, self.tags = response, tags
        self.name: str = response["EndpointName"]
        self.status: str = response["EndpointStatus"]
        self.config: str = response["EndpointConfigName"]
        self.failure: str = response.get("FailureReason", "SageMaker gave no reason.")
        self.variant: Json = (response.get("ProductionVariants") or [{}])[0]  # empty with no instances yet
        # The config that it will have if what is under way succeeds.
        pending = response.get("PendingDeploymentSummary", {}) if self.status in BUSY else {}
        self.heading_for = str(pending.get("EndpointConfigName", self.config))
        # Tags that were copied from another endpoint name that one.
        self.tagged = tags.get(naming.OWNER) == self.name
        # An adopted endpoint that is back on its old config is its old owner's again.
        self.ours = self.tagged and self.heading_for != tags.get(naming.ADOPTED)

    @property
    def intended_bounds(self) -> tuple[int, int] | None:
        """The autoscaling that sagegen was last asked for, which an interrupted run may have yet to apply."""
        fewest, _, most = self.tags.get(naming.INSTANCES, "-").partition("-")
        return (int(fewest), int(most)) if fewest != most else None


def read_endpoint(account: Account, name: str) -> EndpointDescription | None:
    if response := account.describe("Endpoint", name):
        if (spelled := response["EndpointName"]) != name:
            raise DeployError(
                f"SageMaker takes {name} for the endpoint {spelled}, as the names differ only in case. "
                f"Write {spelled} if you mean that one."
            )
        with ignoring_missing():
            return EndpointDescription(response, account.tags(response["EndpointArn"]))
    return None


def no_such_endpoint(account: Account, name: str) -> NoReturn:
    raise DeployError(
        f"There is no endpoint {name} in {account.region}. `sagegen list` shows those there are."
    )


def wait_until_idle(account: Account, name: str) -> EndpointDescription | None:
    """Waits for whatever is under way. None when the endpoint is gone."""
    return read_endpoint(account, name) if account.wait("Endpoint", name, limit=_LONGEST_WAIT) else None


def variant_of(config: Json) -> Json:
    """Empty for a config that has been deleted."""
    variant: Json = config.get("ProductionVariants", [{}])[0]
    return variant


def mode_of(config: Json) -> Mode:
    if "AsyncInferenceConfig" in config:
        return "async"
    return "serverless" if "ServerlessConfig" in variant_of(config) else "realtime"


def image_of(model: Json) -> str:
    return str(_container_of(model).get("Image", ""))


def model_data_of(model: Json) -> str:
    container = _container_of(model)
    prefix = container.get("ModelDataSource", {}).get("S3DataSource", {}).get("S3Uri")
    return str(prefix or container.get("ModelDataUrl", ""))


def _container_of(model: Json) -> Json:
    container: Json = model.get("PrimaryContainer") or (model.get("Containers") or [{}])[0]
    return container
