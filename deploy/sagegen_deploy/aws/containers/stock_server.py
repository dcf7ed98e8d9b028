"""The default container: sagegen's server in the stock image. It gives way to the toolkit where it must."""

from collections.abc import Mapping

from sagegen.launcher import start
from sagegen.protocol import attributes
from sagegen_deploy.aws.arguments import EndpointOptions
from sagegen_deploy.aws.choices import Choices
from sagegen_deploy.aws.client import DeployError
from sagegen_deploy.aws.containers.base import Container, Workload
from sagegen_deploy.aws.containers.bundle_code import metrics_variable
from sagegen_deploy.aws.containers.stock_image import StockImage, launcher_variable
from sagegen_deploy.aws.containers.stock_libraries import (
    check_image_can_load,
    gets_tested_libraries,
    why_image_cannot_load,
)
from sagegen_deploy.aws.containers.toolkit import Toolkit
from sagegen_deploy.aws.containers.variables import FOR_A_TOOLKIT
from sagegen_deploy.aws.sizing.memory_model import MemoryModel
from sagegen_deploy.aws.sizing.sizer import Sizing
from sagegen_deploy.bundle import Bundle, requirements
from sagegen_deploy.bundle.manifest import with_library_wheels


class StockServer(StockImage):
    name = "sagegen's server"
    server = "sagegen"

    def recognises(self, image: str, variables: Mapping[str, str]) -> bool:
        """Takes any model that no other container has recognised."""
        return True

    def plan_bundle(self, choices: Choices) -> Bundle:
        """Lists the bundle's files. Raises DeployError if its pins rule out the --server that is given."""
        bundle = super().plan_bundle(choices)
        if choices.options.server:
            problem = requirements.conflict(bundle.pins, *requirements.SERVER)
            if problem:
                raise DeployError(f"{problem} for --server sagegen. Loosen or remove that line.")
        return bundle

    def memory_model(self, choices: Choices, bundle: Bundle) -> MemoryModel:
        """Returns the engine's memory model, or the toolkit's if the user's code will need that."""
        if not choices.options.server and _why_code_needs_toolkit(choices, bundle):
            return Toolkit().memory_model(choices, bundle)
        return super().memory_model(choices, bundle)

    def finish_bundle(self, choices: Choices, bundle: Bundle, sizing: Sizing) -> Bundle:
        """Returns the bundle with its pins and wheels, those of the tested libraries among them."""
        bundle = super().finish_bundle(choices, bundle, sizing)
        is_vendored = choices.options.vendor or choices.options.network_isolation
        if is_vendored and gets_tested_libraries(choices, bundle):
            return with_library_wheels(bundle)
        return bundle

    def settle(self, workload: Workload) -> Container:
        """Returns the toolkit if the workload needs it or runs better in it, unless --server says not to."""
        reason = None
        if not workload.choices.options.server:
            reason = _why_code_needs_toolkit(workload.choices, workload.bundle)
            if reason is None and not why_image_cannot_load(workload.bundle):
                reason = _why_hardware_suits_toolkit(workload)
        if reason:
            return Toolkit(unasked_because=reason).settle(workload)
        check_image_can_load(workload.choices, workload.bundle, under_toolkit=False)
        return self

    def variables(self, workload: Workload) -> dict[str, str]:
        """Returns the stock image's variables, and those that turn on metrics and the tested libraries."""
        variables = super().variables(workload) | metrics_variable(workload.choices)
        if gets_tested_libraries(workload.choices, workload.bundle):
            variables[start.TESTED] = "1"
        return variables

    def environment(self, workload: Workload) -> dict[str, str]:
        """Returns all of the variables, with the PYTHONPATH that starts sagegen's server."""
        return super().environment(workload) | launcher_variable(workload.choices)

    def fallback_warning(self, answer: str) -> str | None:
        """Returns a warning if `answer`, a response's custom attributes, came from the toolkit."""
        if attributes.server_in(answer) != "toolkit":
            return None
        return (
            "sagegen's server did not start in this image, so the toolkit serves: it cannot stream, and has "
            "no metrics. The log's first lines that begin with `sagegen:` say why; with none, the image "
            "ignored PYTHONPATH. --streaming builds an image that needs no toolkit."
        )


def _why_code_needs_toolkit(choices: Choices, bundle: Bundle) -> str | None:
    """Returns why the user's image, variables, script or requirements may need the toolkit, if they do."""
    if choices.options.image_uri:
        return "sagegen does not know how --image-uri starts"
    for name in choices.options.env:
        if name.startswith(FOR_A_TOOLKIT):
            return f"only a toolkit reads {name}"
    if bundle.scripts.need_a_toolkit:
        return "your script uses a part of the context that only a toolkit has"
    conflict = requirements.conflict(bundle.pins, *requirements.SERVER)
    if conflict:
        return conflict
    if bundle.scripts.load and _would_lose_toolkit(choices):
        return "the endpoint has it now, and your script may rely on its workers"
    return None


def _would_lose_toolkit(choices: Choices) -> bool:
    """Whether the endpoint that is being updated runs the toolkit, and nothing allows it to lose that."""
    options = choices.options
    if not isinstance(options, EndpointOptions) or options.allow_removal:
        return False
    return choices.running_variables.get(start.SERVER) == "toolkit"


def _why_hardware_suits_toolkit(workload: Workload) -> str | None:
    """Returns why the toolkit would get more out of the instance than one process can, if it would.

    Neither reason changes which instance is best, so the sizing stands.
    """
    bundle = workload.bundle
    sizing = workload.sizing
    if bundle.copy_per_worker:
        is_on_transformers = not any(fit.batches for fit in sizing.fits)
        if is_on_transformers and sizing.workers > 1:
            return (
                f"the engine will not run your script's model, and {sizing.workers} workers with a copy each "
                "answer at the same time"
            )
    elif sizing.engines > 1 and ":" not in bundle.source.settings.device:
        return f"it runs an engine on each of the {sizing.engines} GPUs, and sagegen's server would use one"
    return None
