"""An endpoint as DescribeEndpoint has it now, and what its config and its model say."""

from typing import NoReturn

from sagegen_deploy.aws.arguments import Mode
from sagegen_deploy.aws.client import Account, DeployError, Json, ignoring_missing, naming
from sagegen_deploy.aws.client.account import BUSY
from sagegen_deploy.aws.sizing.instances import placed_on

_LONGEST_WAIT = 8  # hours: SageMaker's own limit on an update


class EndpointDescription:
    def __init__(self, response: Json, tags: dict[str, str], component: Json) -> None:
        """`component` describes the inference component that runs its model, or is empty."""
        self.response, self.tags, self.component = response, tags, component
        self.name: str = response["EndpointName"]
        self.status: str = response["EndpointStatus"]
        self.component_status: str | None = component.get("InferenceComponentStatus")
        self.config: str = response["EndpointConfigName"]
        self.reason: str | None = component.get("FailureReason") or response.get("FailureReason")
        self.failure = self.reason or "SageMaker gave no reason."
        self.variant: Json = (response.get("ProductionVariants") or [{}])[0]  # empty with no instances yet
        # The config that it will have if what is under way succeeds.
        pending = response.get("PendingDeploymentSummary", {}) if self.status in BUSY else {}
        self.heading_for = str(pending.get("EndpointConfigName", self.config))
        # Tags that were copied from another endpoint name that one.
        self.tagged = tags.get(naming.OWNER) == self.name
        # An adopted endpoint that is back on its old config is its old owner's again.
        self.ours = self.tagged and self.heading_for != tags.get(naming.ADOPTED)
        self.has_component = tags.get(naming.COMPONENT) == self.name  # or is about to
        self.proven = tags.get(naming.PROVEN)

    @property
    def state(self) -> str:
        """The status of the endpoint, or of its component once the endpoint is in service."""
        return self.component_status or self.status if self.status == "InService" else self.status

    @property
    def user_tags(self) -> dict[str, str]:
        """Without those that AWS, SageMaker Studio and sagegen put there."""
        reserved = ("aws:", "sagemaker:", "sagegen:")
        return {key: value for key, value in self.tags.items() if not key.startswith(reserved)}

    @property
    def busy(self) -> bool:
        return self.state in BUSY

    @property
    def version(self) -> str | None:
        """The name of what it serves: its config, or its component's model."""
        return self.component.get("Specification", {}).get("ModelName") if self.has_component else self.config

    @property
    def versions(self) -> list[str]:
        """Those that are kept, newest first. In format 1 that is the proven one alone."""
        kept = [f"{naming.stem(self.name)}-{each}" for each in self.tags.get(naming.VERSIONS, "").split()]
        if self.proven and self.proven not in kept and naming.is_version_of(self.name, self.proven):
            kept.insert(0, self.proven)
        return kept

    @property
    def count(self) -> int:
        """The instances, or the copies of its component, that it is meant to have."""
        return self._count("Desired")

    @property
    def running(self) -> int:
        return self._count("Current")

    def _count(self, which: str) -> int:
        if self.has_component:
            return int(self.component.get("RuntimeConfig", {}).get(f"{which}CopyCount", 0))
        return int(self.variant.get(f"{which}InstanceCount", 0))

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
            tags = account.tags(response["EndpointArn"])
            component = account.describe("InferenceComponent", name) if naming.COMPONENT in tags else {}
            return EndpointDescription(
                response, tags, component if component.get("EndpointName") == name else {}
            )
    return None


def require_ours(account: Account, name: str) -> EndpointDescription:
    present = read_endpoint(account, name) or no_such_endpoint(account, name)
    refuse_a_stacks(present)
    if not present.ours:
        raise DeployError(f"The endpoint {name} is not sagegen's, so it was left alone.")
    return present


def refuse_a_stacks(present: EndpointDescription | None) -> None:
    if present and naming.STACK in present.tags:
        raise DeployError(
            f"The endpoint {present.name} belongs to a CloudFormation stack, so it was left alone. Update "
            "the stack with a template from `sagegen deploy --export cloudformation`, or delete the stack."
        )


def no_such_endpoint(account: Account, name: str) -> NoReturn:
    raise DeployError(
        f"There is no endpoint {name} in {account.region}. `sagegen list` shows those there are."
    )


def wait_until_idle(account: Account, name: str) -> EndpointDescription | None:
    """Waits for whatever is under way. None when the endpoint is gone."""
    while account.wait("Endpoint", name, limit=_LONGEST_WAIT) and (present := read_endpoint(account, name)):
        if not present.busy:
            return present
        if present.component:
            account.wait("InferenceComponent", name, limit=_LONGEST_WAIT)
    return None


def variant_of(config: Json) -> Json:
    """Empty for a config that has been deleted."""
    variant: Json = config.get("ProductionVariants", [{}])[0]
    return variant


def mode_of(config: Json) -> Mode:
    if "AsyncInferenceConfig" in config:
        return "async"
    return "serverless" if "ServerlessConfig" in variant_of(config) else "realtime"


def hardware_of(variant: Json) -> str | None:
    if serverless := variant.get("ServerlessConfig"):
        return f"{serverless['MemorySizeInMB']} MB"
    return placed_on(variant)


def is_for_components(config: Json) -> bool:
    return "ExecutionRoleArn" in config


def image_of(model: Json) -> str:
    return str(container_of(model).get("Image", ""))


def model_data_of(model: Json) -> str:
    container = container_of(model)
    prefix = container.get("ModelDataSource", {}).get("S3DataSource", {}).get("S3Uri")
    return str(prefix or container.get("ModelDataUrl", ""))


def container_of(model: Json) -> Json:
    container: Json = model.get("PrimaryContainer") or (model.get("Containers") or [{}])[0]
    return container
