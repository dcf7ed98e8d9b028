"""What sagegen asks of a container.

A new kind must give its image and its variables, and recognise both in a deployed model. The other methods
have defaults that suit a server which takes sagegen's request shapes, and runs none of the bundle's code.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Protocol

from sagegen_deploy.aws.arguments import AnyOptions, EndpointOptions
from sagegen_deploy.aws.choices import Choices
from sagegen_deploy.aws.client import Account, DeployError, Json
from sagegen_deploy.aws.containers import packaging
from sagegen_deploy.aws.model import images
from sagegen_deploy.aws.model.deployed import DeployedModel
from sagegen_deploy.aws.model.ecr import ImageBuild
from sagegen_deploy.aws.sizing import advice, instances
from sagegen_deploy.aws.sizing.fit import Fit
from sagegen_deploy.aws.sizing.footprint import Footprint
from sagegen_deploy.aws.sizing.memory_model import MemoryModel
from sagegen_deploy.aws.sizing.sizer import Sizing
from sagegen_deploy.bundle import Bundle


@dataclass(frozen=True)
class Workload:
    """A packaged model with its hardware, from which a container works out its image and its variables."""

    choices: Choices
    bundle: Bundle
    sizing: Sizing
    account: Account
    account_id: str  # which a dry run may not ask AWS for


@dataclass(frozen=True)
class Image:
    uri: str
    is_users: bool = False  # --image-uri names it, so sagegen does not know what it holds
    build: ImageBuild | None = None  # what puts it there, if it is not in a registry yet


class RequestFormat(Protocol):
    """One body as a container takes it, and the container's answer as the body's sender expects it."""

    @property
    def request(self) -> object:
        """The body to send."""

    def answer(self, raw: bytes) -> bytes:
        """Converts the container's whole response."""

    def stream(self, parts: Iterable[bytes]) -> Iterator[bytes]:
        """Converts the container's streamed response."""


@dataclass(frozen=True)
class _Unchanged:
    """The request format of a container that takes sagegen's own shapes."""

    request: object

    def answer(self, raw: bytes) -> bytes:
        """Returns the response as it is."""
        return raw

    def stream(self, parts: Iterable[bytes]) -> Iterator[bytes]:
        """Yields the parts as they are."""
        yield from parts


class Container(ABC):
    name: ClassVar[str]  # for messages
    engine: ClassVar[str]  # the value of --engine that selects it
    has_aws_image: ClassVar[bool] = False  # AWS publishes its image, in some regions only
    has_workers: ClassVar[bool] = False  # it has processes that --workers counts
    has_only_invocations: ClassVar[bool] = False  # it has no route for OpenAI's clients or for adapters
    bundle_suits_one_device: ClassVar[bool] = False  # moving between CPUs and GPUs takes another bundle
    shape_refusal: ClassVar[str | None] = None  # its words for a body in sagegen's shapes, if it takes none

    # What every container must say.

    @abstractmethod
    def default_image(self, workload: Workload) -> Image:
        """Returns the image that runs unless --image-uri names another."""

    @abstractmethod
    def is_default_image(self, uri: str, region: str) -> bool:
        """Whether `default_image` has returned `uri` in any release. Any other image is the user's choice."""

    @abstractmethod
    def variables(self, workload: Workload) -> dict[str, str]:
        """Returns the variables that sagegen sets."""

    @abstractmethod
    def recognises(self, image: str, variables: Mapping[str, str]) -> bool:
        """Whether a deployed model of any release runs this container."""

    # Choosing it, before the model's files are read.

    def is_asked_for(self, options: AnyOptions) -> bool:
        """Whether the options pick this container among those of its engine."""
        return True

    def check_options(self, choices: Choices) -> None:
        """Raises DeployError for an option that this container has no use for."""
        options = choices.options
        for_sagegens_code = {
            "--server": options.server,
            "--workers": options.workers,
            "--streaming": options.streaming,
            "--code": options.code,
            "--vendor": options.vendor,
        }
        for flag, value in for_sagegens_code.items():
            if value:
                raise DeployError(
                    f"{flag} does not apply to {self.name}; leave it out, or give --engine sagegen."
                )

    def check_region(self, options: AnyOptions, region: str) -> None:
        """Raises DeployError for a region that has no image for this container."""
        if self.has_aws_image and not options.image_uri:
            images.check_region(region)

    def check_hardware(self, choices: Choices) -> None:
        """Raises DeployError for an instance type that this container has no image for."""
        options = choices.options
        instances.check_instance_types(
            options.instance_types, batch=choices.mode == "batch", any_image=bool(options.image_uri)
        )

    # Packaging and sizing.

    def preview_memory_model(self, choices: Choices, footprint: Footprint) -> MemoryModel:
        """Returns the memory model for a Hub model of which only the headers have been read."""
        return MemoryModel(footprint)

    def plan_bundle(self, choices: Choices) -> Bundle:
        """Lists the bundle's files, as far as they do not depend on the hardware."""
        return packaging.plan_bundle(choices, with_server=False, for_stock_libraries=False)

    def memory_model(self, choices: Choices, bundle: Bundle) -> MemoryModel:
        """Returns how this container holds the bundle's model, by which its hardware is chosen."""
        return self.preview_memory_model(choices, Footprint.of(bundle.source))

    def finish_bundle(self, choices: Choices, bundle: Bundle, sizing: Sizing) -> Bundle:
        """Returns `bundle` with whatever depends on the hardware."""
        return bundle

    # Running a workload.

    def settle(self, workload: Workload) -> "Container":
        """Returns the container that will run: this one, unless the workload needs another in its place."""
        return self

    def image(self, workload: Workload) -> Image:
        """Returns the user's image if there is one, or else the default."""
        uri = workload.choices.options.image_uri
        if uri:
            return Image(uri, is_users=True)
        return self.default_image(workload)

    def environment(self, workload: Workload) -> dict[str, str]:
        """Returns all of the container's variables. The user's own win over sagegen's."""
        return self.variables(workload) | workload.choices.options.env

    def needs_package_index(self, workload: Workload) -> bool:
        """Whether it must reach PyPI in order to start."""
        return False

    def trial_flags(self) -> list[str] | None:
        """Returns the flags of sagegen's server with which it can be tried, or None if it cannot."""
        return None

    def batch_size(self, workload: Workload) -> int:
        """Returns how many requests an instance would work on at once, if it had the memory."""
        return workload.bundle.source.settings.max_batch_size

    def concurrency(self, workload: Workload) -> int:
        """Returns how many requests an instance should be sent at once."""
        batch_size = self.batch_size(workload)
        # A queue's requests may be short, and those that do not fit lose nothing by waiting in the engine.
        if workload.choices.is_queued or workload.sizing.requests is None:
            return batch_size
        return min(batch_size, workload.sizing.requests)

    def reports_concurrency(self, workload: Workload) -> bool:
        """Whether only the running server can tell how many requests it takes, so a job should ask it."""
        return False

    def describe_load(self, fit: Fit, workers: int) -> str:
        """Returns a clause that says how many requests the instance of `fit` runs at once."""
        return advice.load_clause(fit, fit.requests())

    def notices(self, workload: Workload) -> list[str]:
        """Returns what the user should be told before anything is created."""
        return []

    # Updating an endpoint that runs it.

    def records(self, options: EndpointOptions) -> dict[str, str]:
        """Returns the tags that a model needs so that `kept_options` can read them later."""
        return {}

    def kept_options(self, options: EndpointOptions, tags: Mapping[str, str]) -> Json:
        """Returns the options that any update keeps unless `options` give them. `tags` are the model's."""
        return {"engine": self.engine}

    def repeated_options(self, options: EndpointOptions, deployed: DeployedModel, region: str) -> Json:
        """Returns the further options that an update with no MODEL keeps, such as the user's image."""
        if self._drops_users_image(options, deployed, region):
            return {"image_uri": deployed.image}
        return {}

    def repeated_variables(self, options: EndpointOptions, deployed: DeployedModel) -> dict[str, str]:
        """Returns the variables that an update with no MODEL keeps as if --env gave them."""
        return self.user_variables(deployed)

    def lost_choices(
        self, options: EndpointOptions, old: DeployedModel, new: DeployedModel, region: str
    ) -> Iterator[str]:
        """Yields the user's choices of image and server that `old` has, and that `new` lacks unasked."""
        if self._drops_users_image(options, old, region):
            yield f"--image-uri {old.image}"

    def user_variables(self, deployed: DeployedModel) -> dict[str, str]:
        """Returns the variables that came from --env.

        No release records them, so they are told from those that sagegen sets by their names and values.
        """
        ours = self.recomputed_variables(deployed)
        return {name: value for name, value in deployed.variables.items() if value != ours.get(name)}

    def recomputed_variables(self, deployed: DeployedModel) -> Mapping[str, str | None]:
        """Returns the values that sagegen would have given the variables of a deployed model."""
        return {}

    def depends_on_variable(self, name: str) -> bool:
        """Whether giving or removing a variable can select this container, or change its other variables."""
        return False

    def runs_earlier_code(self, variables: Mapping[str, str]) -> bool:
        """Whether a deployed model with these variables runs a sagegen from before 0.2.0."""
        return False

    def is_left_by(self, options: EndpointOptions) -> bool:
        """Whether the options move an endpoint from this container to another engine."""
        return options.engine not in (None, self.engine)

    def _drops_users_image(self, options: EndpointOptions, deployed: DeployedModel, region: str) -> bool:
        """Whether the user chose the deployed image, and `options` name no image."""
        if options.image_uri or options.streaming:
            return False
        return not self.is_default_image(deployed.image, region)

    # Calling an endpoint that runs it.

    def request_format(self, body: object) -> RequestFormat:
        """Returns how to send `body`, which has one of sagegen's shapes. Raises RequestError."""
        return _Unchanged(body)

    def fallback_warning(self, answer: str) -> str | None:
        """Returns a warning if `answer`, a response's custom attributes, came from another server."""
        return None

    def may_merge_adapter(self, deployed: DeployedModel) -> bool:
        """Whether it may merge an adapter that is MODEL into the weights, which then take no other."""
        return False

    def ignores_adapter_defaults(self, variables: Mapping[str, str]) -> bool:
        """Whether it prompts and decodes every adapter as it does the base, whatever the adapter holds."""
        return False

    def check_added_adapter(self, deployed: DeployedModel, name: str, folder: Path, base: Path) -> None:
        """Raises DeployError for an adapter that it would answer wrongly for.

        It is called if `ignores_adapter_defaults`. `base` has the model's template and generation config.
        """
        return
