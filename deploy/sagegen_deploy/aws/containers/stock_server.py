"""The default container: sagegen's server in the stock image. It gives way to the toolkit where it must."""

from collections.abc import Mapping

from sagegen.protocol import attributes
from sagegen_deploy.aws.choices import Choices
from sagegen_deploy.aws.client import DeployError
from sagegen_deploy.aws.containers.base import Container, Workload
from sagegen_deploy.aws.containers.bundle_code import footprint_of, metrics_variable
from sagegen_deploy.aws.containers.engine_memory import EngineMemory
from sagegen_deploy.aws.containers.stock_image import StockImage, launcher_variable
from sagegen_deploy.aws.containers.toolkit import Toolkit
from sagegen_deploy.aws.containers.variables import FOR_A_TOOLKIT
from sagegen_deploy.aws.sizing.memory_model import MemoryModel
from sagegen_deploy.aws.sizing.sizer import Sizing
from sagegen_deploy.bundle import Bundle, requirements
from sagegen_deploy.bundle.sharing import holds_a_copy_a_worker, shares_an_engine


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
        return EngineMemory(
            footprint_of(choices, bundle),
            own_model=holds_a_copy_a_worker(bundle),
            is_batch_job=choices.mode == "batch",
        )

    def settle(self, workload: Workload) -> Container:
        """Returns the toolkit if the workload needs it or runs better in it, unless --server says not to."""
        if workload.choices.options.server:
            return self
        reason = _why_code_needs_toolkit(workload.choices, workload.bundle)
        if reason is None:
            reason = _why_hardware_suits_toolkit(workload.bundle, workload.sizing)
        return Toolkit(unasked_because=reason) if reason else self

    def variables(self, workload: Workload) -> dict[str, str]:
        """Returns the stock image's variables, and the one that turns on metrics."""
        return super().variables(workload) | metrics_variable(workload.choices)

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
    """Returns why the user's image, variables, script or requirements need the toolkit, if they do."""
    if choices.options.image_uri:
        return "sagegen does not know how --image-uri starts"
    for name in choices.options.env:
        if name.startswith(FOR_A_TOOLKIT):
            return f"only a toolkit reads {name}"
    if bundle.scripts.need_a_toolkit:
        return "your script uses a part of the context that only a toolkit has"
    if shares_an_engine(bundle) and bundle.scripts.wrap_the_model:
        return "your model_fn returns more than sagegen's model, and only its workers could call that at once"
    return requirements.conflict(bundle.pins, *requirements.SERVER)


def _why_hardware_suits_toolkit(bundle: Bundle, sizing: Sizing) -> str | None:
    """Returns why the toolkit would get more out of the instance than one process can, if it would.

    Neither reason changes which instance is best, so the sizing stands.
    """
    if not shares_an_engine(bundle) and sizing.workers > 1:
        return f"its {sizing.workers} workers each hold a copy of the model and answer at the same time"
    if sizing.engines > 1 and ":" not in bundle.source.settings.device:
        return f"it runs an engine on each of the {sizing.engines} GPUs, and sagegen's server would use one"
    return None
