"""An endpoint's versions: the one that a deployment makes, and those that are kept to go back to."""

from dataclasses import dataclass
from typing import Self

from sagegen.errors import quote
from sagegen_deploy.aws import containers
from sagegen_deploy.aws.arguments import Mode
from sagegen_deploy.aws.client import Account, DeployError, Json, naming
from sagegen_deploy.aws.containers import Container
from sagegen_deploy.aws.containers.variables import WORKERS
from sagegen_deploy.aws.endpoint.description import (
    EndpointDescription,
    container_of,
    image_of,
    mode_of,
    model_data_of,
    variant_of,
)
from sagegen_deploy.aws.model.contents import Contents
from sagegen_deploy.aws.model.deployed import DeployedModel
from sagegen_deploy.aws.sizing.instances import placed_on

KEPT = 3
LONGEST_START = 3600  # seconds: SageMaker's limit


@dataclass(frozen=True, kw_only=True)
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
        """Reads the endpoint's version `name` back from AWS. Returns None if it has been deleted."""
        if endpoint.has_component:
            config = account.describe("EndpointConfig", endpoint.config)
            model_name = name
        else:
            config = account.describe("EndpointConfig", name)
            model_name = variant_of(config).get("ModelName", "")
        model = account.describe("Model", model_name) if model_name else {}
        if not model:
            return None
        contents = Contents.read(account, model_data_of(model))
        tags = account.tags(model["ModelArn"])
        resources = endpoint.component.get("Specification", {}).get("ComputeResourceRequirements")
        return cls(
            config=config,
            model=model,
            contents=contents,
            concurrency=_recorded_concurrency(model, tags, contents),
            component=specification(name, resources, LONGEST_START) if resources else None,
            chosen=_recorded_choices(model, tags, contents),
        )

    @classmethod
    def read_serving(cls, account: Account, endpoint: EndpointDescription) -> Self | None:
        """Reads the version that the endpoint serves. Returns None if it has none, or that is deleted."""
        if not endpoint.version:
            return None
        return cls.read(account, endpoint, endpoint.version)

    @property
    def name(self) -> str:
        """The config's name, or the model's when a component runs it, since the config then names none."""
        return str(self.model["ModelName"] if self.component else self.config_name)

    @property
    def config_name(self) -> str:
        return str(self.config["EndpointConfigName"])

    @property
    def variant(self) -> Json:
        """Its config's one production variant."""
        return variant_of(self.config)

    @property
    def variables(self) -> dict[str, str]:
        """Its container's environment variables."""
        return variables_of(self.model)

    @property
    def container(self) -> Container:
        """The kind of container that runs its model."""
        return recognise_container(self.model)

    @property
    def mode(self) -> Mode:
        """Whether it is real-time, serverless or async."""
        return mode_of(self.config)

    @property
    def instance_types(self) -> list[str]:
        """Its instance types in order of priority. A serverless endpoint has none."""
        names = placed_on(self.variant)
        return names.split(",") if names else []

    def deployed_model(self, endpoint: str) -> DeployedModel:
        """Returns its model, as the containers read it. `endpoint` is the name of its endpoint."""
        return DeployedModel(
            endpoint=endpoint,
            image=image_of(self.model),
            variables=self.variables,
            bundle_uri=model_data_of(self.model),
            contents=self.contents,
            chosen=self.chosen,
            instance_types=self.instance_types,
            is_component=bool(self.component),
        )

    def user_variables(self, endpoint: str) -> dict[str, str]:
        """Returns the variables that came from --env. `endpoint` is the name of its endpoint."""
        return self.container.user_variables(self.deployed_model(endpoint))


def variables_of(model: Json) -> dict[str, str]:
    """Returns the variables of a model, which is as CreateModel takes it or as DescribeModel gives it."""
    return dict(container_of(model).get("Environment", {}))


def recognise_container(model: Json) -> Container:
    """Returns the kind of container that a model runs."""
    return containers.recognise(image_of(model), variables_of(model))


def _recorded_concurrency(model: Json, tags: dict[str, str], contents: Contents) -> int:
    """Returns how many requests an instance of a deployed model takes at once."""
    if naming.CONCURRENCY in tags:
        return int(tags[naming.CONCURRENCY])
    # Format 1 has no tag: a toolkit's workers took a request each, and sagegen's image a batch.
    return int(variables_of(model).get(WORKERS) or contents.settings.get("max_batch_size", 32))


def _recorded_choices(model: Json, tags: dict[str, str], contents: Contents) -> frozenset[str]:
    """Returns the names of the choices that a deployed model was made with; see `model.chosen`."""
    names = frozenset(tags.get(naming.CHOSEN, "").split())
    # Before 0.2.0 no choice was recorded. This one shows in the bundle, unless a preset made it.
    chose_tokenizer = contents.settings.get("tokenizer") == "tokenizer" and not contents.settings.get(
        "preset"
    )
    if chose_tokenizer and recognise_container(model).runs_earlier_code(variables_of(model)):
        return names | {"tokenizer"}
    return names


def specification(model_name: str, resources: Json, start_seconds: int) -> Json:
    """Returns the Specification of an inference component that runs the model `model_name`."""
    return {
        "ModelName": model_name,
        "ComputeResourceRequirements": resources,
        "StartupParameters": start_limits(start_seconds),
    }


def start_limits(seconds: int) -> Json:
    """Returns the parameters that allow `seconds` for a model's download, and as long for its start."""
    return {
        "ModelDataDownloadTimeoutInSeconds": seconds,
        "ContainerStartupHealthCheckTimeoutInSeconds": seconds,
    }


def kept_after(account: Account, present: EndpointDescription, new: Version) -> list[str]:
    """Returns the names of the versions to keep once `new` has been deployed, newest first."""
    if present.status in ("Failed", "Deleting"):
        return [new.name]
    earlier = [name for name in (present.proven, *present.versions) if name in present.versions]
    if new.mode != "serverless" and not new.component:  # SageMaker has no way back to serverless
        earlier = [name for name in earlier if mode_of(account.describe("EndpointConfig", name)) == new.mode]
    return list(dict.fromkeys([new.name, *earlier]))[:KEPT]


def to_go_back_to(present: EndpointDescription, asked: str | None) -> str:
    """Returns the kept version whose id starts with `asked`, or else the one before that which serves."""
    kept = present.versions
    if asked is not None:
        found = [name for name in kept if asked and naming.version_id(name).startswith(asked.lower())]
        if len(found) != 1:
            ids = ", ".join(map(naming.version_id, kept))
            raise DeployError(
                f"--to {quote(asked)} does not name one version of {present.name}: it has {ids}."
            )
        return found[0]
    older = []
    if present.proven and present.proven in kept:
        older = kept[kept.index(present.proven) + 1 :]
        if present.is_mixed or present.version not in (present.proven, *older[:1]):
            return present.proven  # an interrupted update has put an untested version in its place
    if not older:
        raise DeployError(
            f"{present.name} has no earlier version. `sagegen status {present.name}` lists those kept."
        )
    return older[0]
