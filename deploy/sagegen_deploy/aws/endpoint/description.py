"""An endpoint as DescribeEndpoint has it now, and what its config and its model say."""

from contextlib import suppress
from functools import partial
from typing import Literal, NoReturn

from sagegen_deploy.aws.arguments import Mode
from sagegen_deploy.aws.client import Account, DeployError, Json, ignoring_missing, naming
from sagegen_deploy.aws.client.account import BUSY
from sagegen_deploy.aws.client.cloudwatch import Log
from sagegen_deploy.aws.client.exceptions import AWS_ERRORS
from sagegen_deploy.aws.client.formats import TAGS_FORMAT, check_format
from sagegen_deploy.aws.sizing.instances import placed_on
from sagegen_deploy.terminal import console

_LONGEST_WAIT = 8  # hours: SageMaker's own limit on an update


class EndpointDescription:
    """An endpoint at one moment: SageMaker's description, and what sagegen's tags on it say."""

    def __init__(self, response: Json, tags: dict[str, str], component: Json) -> None:
        """`component` describes the inference component that runs its model, or is empty."""
        self.response = response
        self.tags = tags
        self.component = component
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
        # A rolling update and its rollback have both failed, and its instances are of both configs.
        self.is_mixed = self.status == "UpdateRollbackFailed"
        self.was_rolled = "RollingUpdatePolicy" in response.get("LastDeploymentConfig", {})

    def check_tag_format(self) -> None:
        """Raises StoredFormatError if a later release has tagged the endpoint in a way of its own."""
        if self.tagged:
            check_format(f"The endpoint {self.name}", self.tags.get(naming.FORMAT, 1), TAGS_FORMAT)

    @property
    def state(self) -> str:
        """The status of the endpoint, or of its component once the endpoint is in service."""
        if self.status == "InService" and self.component_status:
            return self.component_status
        return self.status

    @property
    def user_tags(self) -> dict[str, str]:
        """The user's own tags, without those that AWS, SageMaker Studio and sagegen put there."""
        reserved = ("aws:", "sagemaker:", "sagegen:")
        return {key: value for key, value in self.tags.items() if not key.startswith(reserved)}

    @property
    def busy(self) -> bool:
        """Whether SageMaker is changing the endpoint or its component, and so takes no other change."""
        return self.state in BUSY

    @property
    def version(self) -> str | None:
        """The name of what it serves: its config, or its component's model."""
        if not self.has_component:
            return self.config
        model_name: str | None = self.component.get("Specification", {}).get("ModelName")
        return model_name

    @property
    def versions(self) -> list[str]:
        """The names of the versions that are kept, newest first. The first release kept only one."""
        ids = self.tags.get(naming.VERSIONS, "").split()
        kept = [f"{naming.stem(self.name)}-{version_id}" for version_id in ids]
        if self.proven and self.proven not in kept and naming.is_version_of(self.name, self.proven):
            kept.insert(0, self.proven)
        return kept

    @property
    def count(self) -> int:
        """The instances, or the copies of its component, that it is meant to have."""
        return self._count("Desired")

    @property
    def running(self) -> int:
        """The instances, or the copies of its component, that it has now."""
        return self._count("Current")

    def _count(self, which: Literal["Desired", "Current"]) -> int:
        if self.has_component:
            return int(self.component.get("RuntimeConfig", {}).get(f"{which}CopyCount", 0))
        return int(self.variant.get(f"{which}InstanceCount", 0))

    @property
    def intended_bounds(self) -> tuple[int, int] | None:
        """The fewest and most instances that sagegen was last asked for, or None for a fixed count.

        An interrupted run may have yet to apply them.
        """
        fewest, _, most = self.tags.get(naming.INSTANCES, "-").partition("-")
        return (int(fewest), int(most)) if fewest != most else None


def read_endpoint(account: Account, name: str) -> EndpointDescription | None:
    """Describes the endpoint `name`. Returns None if there is none."""
    response = account.describe("Endpoint", name)
    if not response:
        return None
    spelled = response["EndpointName"]
    if spelled != name:
        raise DeployError(
            f"SageMaker takes {name} for the endpoint {spelled}, as the names differ only in case. "
            f"Write {spelled} if you mean that one."
        )
    with ignoring_missing():
        tags = account.tags(response["EndpointArn"])
        component: Json = {}
        if naming.COMPONENT in tags:
            component = account.describe("InferenceComponent", name)
        if component.get("EndpointName") != name:
            component = {}
        return EndpointDescription(response, tags, component)
    return None


def require_ours(account: Account, name: str) -> EndpointDescription:
    """Describes the endpoint `name`. Raises DeployError unless it exists and sagegen may change it."""
    present = read_endpoint(account, name) or no_such_endpoint(account, name)
    check_changeable(present)
    if not present.ours:
        raise DeployError(f"The endpoint {name} is not sagegen's, so it was left alone.")
    return present


def check_changeable(present: EndpointDescription | None) -> None:
    """Refuses an endpoint that a CloudFormation stack owns, or that has a later release's tags."""
    if present is None:
        return
    present.check_tag_format()
    if naming.STACK in present.tags:
        raise DeployError(
            f"The endpoint {present.name} belongs to a CloudFormation stack, so it was left alone. Update "
            "the stack with a template from `sagegen deploy --export cloudformation`, or delete the stack."
        )


def no_such_endpoint(account: Account, name: str) -> NoReturn:
    """Raises the error for a name that no endpoint has."""
    raise DeployError(
        f"There is no endpoint {name} in {account.region}. `sagegen list` shows those there are."
    )


def wait_until_idle(account: Account, name: str) -> EndpointDescription | None:
    """Waits until no change is under way, and describes the endpoint. Returns None if it is gone."""
    while account.wait("Endpoint", name, limit=_LONGEST_WAIT, if_slow=partial(_explain_silence, account)):
        present = read_endpoint(account, name)
        if present is None or not present.busy:
            return present
        if present.component:
            account.wait("InferenceComponent", name, limit=_LONGEST_WAIT)
    return None


def _explain_silence(account: Account, endpoint: Json) -> None:
    """Says what it may mean that a described endpoint is still being created, if it has written no log."""
    if endpoint["EndpointStatus"] != "Creating":
        return
    name = endpoint["EndpointName"]
    with suppress(*AWS_ERRORS):
        if not Log.of_endpoint(account, name).tail(1, since=endpoint["CreationTime"].timestamp()):
            console.print(
                f"{name} has no log yet. Unless a large model is still downloading, AWS may be short of its "
                "instance type. SageMaker then looks for half an hour before it gives up."
            )


def variant_of(config: Json) -> Json:
    """Returns a config's first production variant. It is empty for a config that has been deleted."""
    variant: Json = config.get("ProductionVariants", [{}])[0]
    return variant


def mode_of(config: Json) -> Mode:
    if "AsyncInferenceConfig" in config:
        return "async"
    if "ServerlessConfig" in variant_of(config):
        return "serverless"
    return "realtime"


def hardware_of(variant: Json) -> str | None:
    """Returns a variant's instance types, or its memory if it is serverless."""
    if variant.get("ServerlessConfig"):
        return f"{variant['ServerlessConfig']['MemorySizeInMB']} MB"
    return placed_on(variant)


def is_for_components(config: Json) -> bool:
    """Whether a config is for inference components. Only such a config has a role of its own."""
    return "ExecutionRoleArn" in config


def image_of(model: Json) -> str:
    return str(container_of(model).get("Image", ""))


def model_data_of(model: Json) -> str:
    """Returns the S3 URI of a model's bundle: an archive, or a prefix."""
    container = container_of(model)
    prefix = container.get("ModelDataSource", {}).get("S3DataSource", {}).get("S3Uri")
    return str(prefix or container.get("ModelDataUrl", ""))


def container_of(model: Json) -> Json:
    """Returns the definition of a model's first container, or an empty one."""
    container: Json = model.get("PrimaryContainer") or (model.get("Containers") or [{}])[0]
    return container
