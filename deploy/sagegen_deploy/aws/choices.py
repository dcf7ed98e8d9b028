"""What the flags and the running endpoint ask for together. The model's files decide the rest of a spec."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Self

from sagegen_deploy.aws.arguments import AnyOptions, BatchOptions, EndpointOptions, Mode
from sagegen_deploy.aws.client import DeployError, Json, naming
from sagegen_deploy.aws.model.deployed import DeployedModel
from sagegen_deploy.bundle import Bundle


class Bounds(NamedTuple):
    """How many instances run. When the two numbers differ, autoscaling moves between them."""

    fewest: int
    most: int

    @property
    def first(self) -> int:
        """How many start with it. Even one that scales to zero must answer its test request."""
        return max(1, self.fewest)

    def __str__(self) -> str:
        """Returns the form that an endpoint's tag holds, such as 1-4."""
        return f"{self.fewest}-{self.most}"


@dataclass(frozen=True)
class Amendment:
    """What a deployment with no MODEL builds on."""

    deployed: DeployedModel
    keeps_bundle: bool  # no flag changes it, so it serves on as it is, with the code of its own release
    chosen: frozenset[str]  # see `model.chosen`; with this deployment's changes


@dataclass(frozen=True, kw_only=True)
class Choices(ABC):
    """The options of an endpoint or a batch job, with the facts that the two spell differently."""

    options: AnyOptions  # their gaps are filled from the running endpoint, if there is one
    mode: Mode | Literal["batch"]
    instances: Bounds
    endpoint: str | None = None  # its name; a batch job has none
    is_component: bool = False  # the model runs as an inference component, and not as its endpoint's variant
    memory: int | None = None  # MB, for serverless; None takes the least that fits
    uncompressed: bool | None = False  # None leaves it to the bundle's size
    running_variables: Mapping[str, str] = field(default_factory=dict)  # of the endpoint that is updated
    amendment: Amendment | None = None

    @abstractmethod
    def owner(self, bundle: Bundle) -> str:
        """Returns the name that the resources are made for, which `sagegen delete` takes."""

    @property
    def is_queued(self) -> bool:
        """Whether requests wait in a queue, so that nobody holds a connection open for an answer."""
        return self.mode in ("async", "batch")

    @property
    def kept_model(self) -> DeployedModel | None:
        """The deployed model, if its bundle serves on unchanged."""
        if self.amendment and self.amendment.keeps_bundle:
            return self.amendment.deployed
        return None

    def refuse_in_this_mode(self, flags: dict[str, object]) -> None:
        """Raises DeployError for the first of `flags` that has a value."""
        for flag, value in flags.items():
            if value:
                raise DeployError(
                    f"{flag} does not apply to {self.mode} endpoints; leave it out or change --mode."
                )


@dataclass(frozen=True, kw_only=True)
class EndpointChoices(Choices):
    options: EndpointOptions
    mode: Mode
    endpoint: str

    @classmethod
    def of(
        cls,
        given: EndpointOptions,
        kept: Json,
        running_variables: Mapping[str, str] = {},
        amendment: Amendment | None = None,
    ) -> Self:
        """Fills the gaps in `given` from `kept`, and then from the defaults.

        `kept` comes from the running endpoint. It holds only what the user left out, and merged tables.
        """
        options = given.model_copy(update=kept)
        mode = options.mode or "realtime"
        fewest = options.min_instances
        if fewest is None:
            fewest = 0 if mode == "async" else 1
        return cls(
            options=options,
            mode=mode,
            instances=Bounds(fewest, options.max_instances or max(fewest, 1)),
            endpoint=options.name,
            is_component=mode == "realtime" and bool(options.component or fewest == 0),
            memory=options.memory,
            uncompressed=options.uncompressed,
            running_variables=running_variables,
            amendment=amendment,
        )

    def owner(self, bundle: Bundle) -> str:
        """Returns the endpoint's name."""
        return self.endpoint

    def check_mode(self) -> None:
        """Raises DeployError for a flag that the mode has no use for."""
        options = self.options
        if self.mode == "serverless":
            for_instances: dict[str, object] = {
                "--instance-type": options.instance_type,
                "--min-instances": options.min_instances is not None,
                "--max-instances": options.max_instances,
                "--subnet": options.subnets,
                "--network-isolation": options.network_isolation,
                "--uncompressed": options.uncompressed,
                "--workers": options.workers,
                "--ami-version": options.ami_version,
                "--canary": options.canary,
                "--rolling": options.rolling,
            }
            self.refuse_in_this_mode(for_instances)
        else:
            self.refuse_in_this_mode(
                {"--memory": options.memory, "--max-concurrency": options.max_concurrency}
            )
        if self.mode != "realtime":
            self.refuse_in_this_mode({"--component": options.component})
        if self.is_component and options.component is False:
            raise DeployError(
                "Only an inference component takes a real-time endpoint to zero; drop --no-component."
            )


@dataclass(frozen=True, kw_only=True)
class JobChoices(Choices):
    options: BatchOptions
    destination: str  # where the user gets the answers

    @classmethod
    def of(cls, options: BatchOptions, num_instances: int, destination: str) -> Self:
        """Returns the choices of a job that runs on `num_instances` instances."""
        instances = Bounds(num_instances, num_instances)
        return cls(options=options, mode="batch", instances=instances, destination=destination)

    def owner(self, bundle: Bundle) -> str:
        """Returns a name for the job that follows from its bundle and its destination."""
        return naming.batch_name(bundle.digest(), self.destination)
