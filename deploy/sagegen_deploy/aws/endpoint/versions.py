"""An endpoint's versions: the one that a deployment makes, and those that are kept to go back to."""

from dataclasses import dataclass
from typing import Self

from sagegen.errors import quote
from sagegen_deploy.aws.arguments import Mode
from sagegen_deploy.aws.client import Account, DeployError, Json, naming
from sagegen_deploy.aws.endpoint.description import (
    EndpointDescription,
    container_of,
    mode_of,
    model_data_of,
    variant_of,
)
from sagegen_deploy.aws.model import environment, vllm
from sagegen_deploy.aws.model.contents import Contents
from sagegen_deploy.aws.model.user_variables import user_variables
from sagegen_deploy.aws.sizing.instances import placed_on

KEPT = 3
LONGEST_START = 3600  # seconds: SageMaker's limit


@dataclass(frozen=True)
class Version:
    """A model under an endpoint config. Each is as its Create call takes it, or as Describe gives it."""

    config: Json
    model: Json
    contents: Contents
    concurrency: int  # the requests that an instance takes at once
    start_seconds: int = LONGEST_START  # for the download, and again for the start
    component: Json | None = None  # the Specification of the inference component that runs the model
    chosen: frozenset[str] = frozenset()  # see `model.chosen`

    @classmethod
    def read(cls, account: Account, endpoint: EndpointDescription, name: str) -> Self | None:
        """None when it has been deleted."""
        config = account.describe("EndpointConfig", endpoint.config if endpoint.has_component else name)
        model_name = name if endpoint.has_component else variant_of(config).get("ModelName")
        if not (model := model_name and account.describe("Model", model_name)):
            return None
        contents, component = Contents.read(account, model_data_of(model)), None
        # Format 1 has no tag: a toolkit's workers took a request each, and sagegen's image a batch.
        variables = model.get("PrimaryContainer", {}).get("Environment", {})
        untagged = variables.get("SAGEMAKER_MODEL_SERVER_WORKERS") or contents.settings.get(
            "max_batch_size", 32
        )
        tags = account.tags(model["ModelArn"])
        concurrency = int(tags.get(naming.CONCURRENCY, untagged))
        chosen = frozenset(tags.get(naming.CHOSEN, "").split())
        # Before 0.2.0 no choice was recorded. This one shows in the bundle, unless a preset made it.
        has_tokenizer_apart = contents.settings.get("tokenizer") == "tokenizer"
        if _is_earlier_code(variables) and has_tokenizer_apart and not contents.settings.get("preset"):
            chosen |= {"tokenizer"}
        if resources := endpoint.component.get("Specification", {}).get("ComputeResourceRequirements"):
            component = specification(name, resources, LONGEST_START)
        return cls(config, model, contents, concurrency, component=component, chosen=chosen)

    @property
    def name(self) -> str:
        """The config's, or the model's when a component runs it, since the config then names no model."""
        return str(self.model["ModelName"] if self.component else self.config_name)

    @property
    def config_name(self) -> str:
        return str(self.config["EndpointConfigName"])

    @property
    def variant(self) -> Json:
        return variant_of(self.config)

    @property
    def variables(self) -> dict[str, str]:
        return dict(container_of(self.model).get("Environment", {}))

    @property
    def runs_earlier_code(self) -> bool:
        """Whether the sagegen that serves is from before 0.2.0."""
        return _is_earlier_code(self.variables)

    @property
    def mode(self) -> Mode:
        return mode_of(self.config)

    @property
    def instance_types(self) -> list[str]:
        """Empty for a serverless endpoint."""
        names = placed_on(self.variant)
        return names.split(",") if names else []

    def user_variables(self, endpoint: str) -> dict[str, str]:
        """The variables that came from --env."""
        return user_variables(
            self.variables, endpoint, self.contents, self.instance_types, component=bool(self.component)
        )


def _is_earlier_code(variables: dict[str, str]) -> bool:
    return not vllm.runs(variables) and environment.ENDPOINT_NAME not in variables


def specification(model_name: str, resources: Json, start_seconds: int) -> Json:
    return {
        "ModelName": model_name,
        "ComputeResourceRequirements": resources,
        "StartupParameters": start_limits(start_seconds),
    }


def start_limits(seconds: int) -> Json:
    return {
        "ModelDataDownloadTimeoutInSeconds": seconds,
        "ContainerStartupHealthCheckTimeoutInSeconds": seconds,
    }


def kept_after(account: Account, present: EndpointDescription | None, new: Version) -> list[str]:
    """The versions to keep once `new` has been deployed, newest first."""
    if present is None or present.status in ("Failed", "Deleting"):
        return [new.name]
    earlier = [name for name in (present.proven, *present.versions) if name in present.versions]
    if new.mode != "serverless" and not new.component:  # SageMaker has no way back to serverless
        earlier = [name for name in earlier if mode_of(account.describe("EndpointConfig", name)) == new.mode]
    return list(dict.fromkeys([new.name, *earlier]))[:KEPT]


def to_go_back_to(present: EndpointDescription, asked: str | None) -> str:
    """The kept version whose id starts with `asked`, or else the one before that which serves."""
    kept = present.versions
    if asked is not None:
        found = [name for name in kept if asked and naming.version_id(name).startswith(asked.lower())]
        if len(found) != 1:
            ids = ", ".join(map(naming.version_id, kept))
            raise DeployError(
                f"--to {quote(asked)} does not name one version of {present.name}: it has {ids}."
            )
        return found[0]
    older = kept[kept.index(present.proven) + 1 :] if present.proven in kept else []
    if present.proven in kept and present.version not in (present.proven, *older[:1]):
        return present.proven  # an interrupted update has put an untested version in its place
    if not older:
        raise DeployError(
            f"{present.name} has no earlier version. `sagegen status {present.name}` lists those kept."
        )
    return older[0]
