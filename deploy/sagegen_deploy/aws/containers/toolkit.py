"""The image's own toolkit: a model server whose workers each take one request at a time."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from sagegen.launcher import start
from sagegen_deploy.aws.arguments import AnyOptions, EndpointOptions
from sagegen_deploy.aws.choices import Choices
from sagegen_deploy.aws.client import Json, naming
from sagegen_deploy.aws.containers.base import Container, Workload
from sagegen_deploy.aws.containers.bundle_code import footprint_of
from sagegen_deploy.aws.containers.engine_memory import EngineMemory
from sagegen_deploy.aws.containers.stock_image import StockImage, launcher_variable
from sagegen_deploy.aws.containers.stock_libraries import check_image_can_load
from sagegen_deploy.aws.containers.variables import LAUNCHER, WORKERS
from sagegen_deploy.aws.model import chosen
from sagegen_deploy.aws.model.deployed import DeployedModel
from sagegen_deploy.aws.sizing import advice
from sagegen_deploy.aws.sizing.fit import Fit
from sagegen_deploy.aws.sizing.memory_model import MemoryModel
from sagegen_deploy.bundle import Bundle


class ToolkitMemory(EngineMemory):
    def lacks_workers(self, fit: Fit) -> bool:
        """Whether the instance has too few workers for a useful batch, since each takes one request."""
        if self.useful_batch:
            return fit.workers < self.useful_batch
        return super().lacks_workers(fit)


@dataclass(frozen=True)
class Toolkit(StockImage):
    unasked_because: str | None = None  # why it takes the place of sagegen's server, if no flag asked for it

    name = "the toolkit"
    server = "toolkit"
    has_workers = True
    has_only_invocations = True

    def is_asked_for(self, options: AnyOptions) -> bool:
        """Whether the options have --server toolkit or --workers."""
        return options.server == "toolkit" or bool(options.workers)

    def recognises(self, image: str, variables: Mapping[str, str]) -> bool:
        """Whether the variables have the launcher start the toolkit, or count workers with no launcher."""
        if LAUNCHER in variables.get("PYTHONPATH", "").split(":"):
            return variables.get(start.SERVER) == "toolkit"
        return WORKERS in variables  # a model of format 1, or one in the user's image

    def memory_model(self, choices: Choices, bundle: Bundle) -> MemoryModel:
        """Returns the engine's memory model, which here also wants workers for a useful batch."""
        return ToolkitMemory(
            footprint_of(choices, bundle),
            own_model=bundle.copy_per_worker,
            is_batch_job=choices.mode == "batch",
        )

    def settle(self, workload: Workload) -> Container:
        """Returns itself. Raises DeployError for a model that the image's own libraries cannot load."""
        check_image_can_load(workload.choices, workload.bundle, under_toolkit=True)
        return self

    def environment(self, workload: Workload) -> dict[str, str]:
        """Returns all of the variables. In the stock image, they have the launcher start the toolkit."""
        variables = super().environment(workload)
        # The stock image sets no PYTHONPATH. Another image may, and ours would replace it.
        if workload.choices.options.image_uri:
            return variables
        return variables | launcher_variable(workload.choices) | {start.SERVER: "toolkit"}

    def concurrency(self, workload: Workload) -> int:
        """Returns the number of workers, or for a real-time endpoint as many as have room in a cache."""
        sizing = workload.sizing
        if workload.choices.is_queued or sizing.requests is None:
            return sizing.workers
        return min(_requests_at_once(fit, sizing.workers) for fit in sizing.fits)

    def reports_concurrency(self, workload: Workload) -> bool:
        """Returns False: a toolkit takes a request for each worker, and has no route that says so."""
        return False

    def describe_load(self, fit: Fit, workers: int) -> str:
        """Returns a clause that says how many requests run at once, and through how many workers."""
        load = advice.load_clause(fit, _requests_at_once(fit, workers))
        return f"{load}, through {advice.counted(workers, 'toolkit worker')}"

    def notices(self, workload: Workload) -> list[str]:
        """Returns why the toolkit runs if nobody asked for it, and any warning about time-outs."""
        notices = super().notices(workload)
        if self.unasked_because:
            reason = self.unasked_because
            notices.insert(
                0, f"The image's own server will run, not sagegen's, since {reason}. --server chooses."
            )
        return notices

    def records(self, options: EndpointOptions) -> dict[str, str]:
        """Returns the tag that keeps later updates on the toolkit, if --server asked for it."""
        return {naming.SERVER: "toolkit"} if options.server else {}

    def kept_options(self, options: EndpointOptions, tags: Mapping[str, str]) -> Json:
        """Returns the engine, --vendor, and --server if the model's `tags` say that it was given."""
        kept = super().kept_options(options, tags)
        if self.stays(options):
            kept["server"] = tags.get(naming.SERVER)  # format 1 has no such tag, so it moves to the default
        return kept

    def repeated_options(self, options: EndpointOptions, deployed: DeployedModel, region: str) -> Json:
        """Returns the image and the server, and the number of workers where that still applies."""
        repeated = super().repeated_options(options, deployed, region)
        is_serverless = options.mode == "serverless" or not deployed.instance_types
        if not self.stays(options) or options.workers or is_serverless:
            return repeated
        has_same_hardware = not options.instance_type and not options.mode
        if has_same_hardware or chosen.WORKERS in deployed.chosen:
            repeated["workers"] = int(deployed.variables[WORKERS])
        return repeated

    def lost_choices(
        self, options: EndpointOptions, old: DeployedModel, new: DeployedModel, region: str
    ) -> Iterator[str]:
        """Yields the user's image, the toolkit itself or its number of workers, if `new` lacks them."""
        yield from super().lost_choices(options, old, new, region)
        loses_toolkit = start.SERVER in old.variables and start.SERVER not in new.variables
        if loses_toolkit and options.server is None and not options.streaming:
            yield "the toolkit as its server (--workers, or --server toolkit)"
        elif not options.workers and self._loses_worker_count(old, new):
            yield f"--workers {old.variables[WORKERS]}"

    def _loses_worker_count(self, old: DeployedModel, new: DeployedModel) -> bool:
        """Whether `new` stays on the toolkit, with another number of workers than the user gave `old`."""
        if not self.recognises(new.image, new.variables):
            return False
        if old.variables.get(WORKERS) == new.variables.get(WORKERS):
            return False
        if self.runs_earlier_code(old.variables) and old.instance_types == new.instance_types:
            return True  # that release recorded no choices, and sagegen's own count would be the same again
        return chosen.WORKERS in old.chosen


def _requests_at_once(fit: Fit, workers: int) -> int:
    """Returns how many requests the instance runs at once: one a worker, while its engines have memory."""
    return min(workers, fit.engines * fit.requests(workers))
