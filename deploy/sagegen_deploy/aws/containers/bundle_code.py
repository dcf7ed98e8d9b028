"""What the three containers share in which a bundle's own code runs: its hooks, and its copy of sagegen."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from sagegen.errors import quote
from sagegen.launcher import start
from sagegen.settings import Settings
from sagegen.settings.task import HF_TASK, check_task
from sagegen_deploy.aws.arguments import EndpointOptions
from sagegen_deploy.aws.choices import Choices
from sagegen_deploy.aws.client import DeployError, Json, naming
from sagegen_deploy.aws.containers import adapter_defaults, packaging
from sagegen_deploy.aws.containers.base import Container, Workload
from sagegen_deploy.aws.containers.engine_memory import EngineMemory
from sagegen_deploy.aws.containers.variables import (
    ADAPTER_MEMORY,
    COMPUTED,
    ENDPOINT_NAME,
    FIXED_VALUES,
    FOR_A_TOOLKIT,
    LAUNCHER,
    LONGEST_REQUEST,
    MERGE_ADAPTER,
    fixed,
)
from sagegen_deploy.aws.model.deployed import DeployedModel
from sagegen_deploy.aws.sizing import instances
from sagegen_deploy.aws.sizing.footprint import Footprint
from sagegen_deploy.aws.sizing.memory_model import USEFUL_BATCH, MemoryModel
from sagegen_deploy.aws.sizing.sizer import Sizing
from sagegen_deploy.bundle import Bundle, requirements, with_pins, with_wheels

_REALTIME_REQUEST = 60  # seconds
_SCRIPT_ENGINE = "code/sagegen/generate"  # the part of a bundle that puts a script's model on the engine
_PACKAGE_SOURCES = ("PIP_INDEX_URL", "PIP_FIND_LINKS", "PIP_PROXY", "HTTPS_PROXY", start.CODE_ARTIFACT)
# The keys of a generation config that change no answer. The end tokens are compared as a set.
_NOT_COMPARED = (
    "transformers_version", "_from_model_config", "use_cache", "bos_token_id", "pad_token_id", "eos_token_id",
)  # fmt: skip


class BundleCode(Container):
    engine = "sagegen"

    @abstractmethod
    def libraries(self, bundle: Bundle, sizing: Sizing) -> requirements.Image:
        """Returns the Python and the packages of the default image."""

    def preview_memory_model(self, choices: Choices, footprint: Footprint) -> MemoryModel:
        """Returns the memory model of sagegen's engine, for a model with no script."""
        return EngineMemory(footprint, is_batch_job=choices.mode == "batch")

    def plan_bundle(self, choices: Choices) -> Bundle:
        """Lists the model's files with its code. Raises an error for a task that the model cannot do."""
        options = choices.options
        has_default_image = not options.image_uri
        bundle = packaging.plan_bundle(
            choices,
            with_server=has_default_image or options.server == "sagegen",
            for_stock_libraries=has_default_image,
        )
        task = bundle.source.settings.task
        if task and not bundle.scripts.own_model:
            check_task(task, seq2seq=Footprint.of(bundle.source).model.seq2seq)
        return bundle

    def memory_model(self, choices: Choices, bundle: Bundle) -> MemoryModel:
        """Returns the memory model of sagegen's server, whose engine runs its own model or a script's."""
        return EngineMemory(
            footprint_of(choices, bundle),
            own_model=_has_own_model(bundle),
            script_engine=_may_get_script_engine(choices, bundle),
            is_batch_job=choices.mode == "batch",
        )

    def finish_bundle(self, choices: Choices, bundle: Bundle, sizing: Sizing) -> Bundle:
        """Returns `bundle` with its requirements pinned for the image, and their wheels if it needs them."""
        options = choices.options
        libraries = self.libraries(bundle, sizing)
        if options.image_uri:  # whose Python and packages are unknown
            return with_wheels(bundle, libraries) if options.vendor else bundle
        if not bundle.scripts.own_model:
            _check_loadable_when_spread(bundle, sizing)
        problem = requirements.misfit(bundle.pins, libraries)
        if problem:
            raise DeployError(problem)
        bundle = with_pins(bundle, libraries)
        if options.vendor or options.network_isolation:  # an isolated container can install nothing
            return with_wheels(bundle, libraries)
        return bundle

    def variables(self, workload: Workload) -> dict[str, str]:
        """Returns the variables for the device, the task, the endpoint's name and the mode's limits."""
        choices = workload.choices
        settings = workload.bundle.source.settings
        has_gpu = workload.sizing.has_gpu
        variables: dict[str, str] = {}
        if has_gpu and settings.device == "auto":  # which would serve from the CPU when CUDA does not work
            variables |= fixed("SAGEGEN_DEVICE")
        if has_gpu and _wants_room_for_adapters(choices, settings):
            variables |= fixed("SAGEGEN_ADAPTER_MEMORY")
        if _keeps_adapter_apart(choices, workload.bundle):
            variables |= fixed(MERGE_ADAPTER)
        if choices.is_queued and settings.request_timeout is None:
            variables |= fixed("SAGEGEN_REQUEST_TIMEOUT")
        if choices.mode == "async":
            variables |= fixed("SAGEMAKER_MAX_PAYLOAD_IN_MB")
        if settings.task:  # where the next update finds it, and where a script for the toolkit looks
            variables[HF_TASK] = settings.task
        # The code in a bundle of an earlier release does not start with a variable that it does not know.
        keeps_earlier_code = choices.kept_model and self.runs_earlier_code(choices.kept_model.variables)
        if choices.endpoint and not keeps_earlier_code:
            variables[ENDPOINT_NAME] = choices.endpoint
        return variables

    def needs_package_index(self, workload: Workload) -> bool:
        """Whether pip must reach PyPI at the start: nothing is vendored, and no mirror or proxy is named."""
        options = workload.choices.options
        has_own_source = any(name.upper() in _PACKAGE_SOURCES for name in options.env)
        has_own_source |= any(start.INDEX_OPTION.match(line) for line in workload.bundle.pins.lines)
        return not (options.vendor or options.network_isolation or options.image_uri or has_own_source)

    def trial_flags(self) -> list[str] | None:
        """Returns the flags with which `python -m sagegen.server` runs a bundle as this container does."""
        return ["--stock-image"] if self.has_aws_image else []

    def batch_size(self, workload: Workload) -> int:
        """Returns how many requests one process works on at once: just one for a model on transformers."""
        bundle = workload.bundle
        if _has_own_model(bundle) and not _gets_script_engine(workload):
            return 1
        batch_size = bundle.source.settings.max_batch_size
        if workload.choices.mode == "batch":  # more would shrink the largest record
            return batch_size
        if _scales_early(workload):
            return USEFUL_BATCH
        return max(batch_size, workload.sizing.requests or 0)

    def reports_concurrency(self, workload: Workload) -> bool:
        """Whether the model is a script's, of which the server learns at its start if it can be batched."""
        return _gets_script_engine(workload)

    def notices(self, workload: Workload) -> list[str]:
        """Returns a warning for a `request_timeout` that SageMaker cuts short, and why it scales early."""
        choices = workload.choices
        notices = []
        timeout = workload.bundle.source.settings.request_timeout
        limit = LONGEST_REQUEST if choices.is_queued else _REALTIME_REQUEST
        if timeout is not None and timeout >= limit:
            notices.append(
                f"request_timeout is {timeout:g} s, but SageMaker drops a request that is not "
                f"streamed after {limit} s, and then the text so far is lost."
            )
        uses_concurrency = choices.is_queued or choices.instances.fewest < choices.instances.most
        if uses_concurrency and self.reports_concurrency(workload) and _scales_early(workload):
            notices.append(
                f"An instance counts as full at {self.concurrency(workload)} requests, in case your script "
                "runs one at a time. If it batches, --set max_batch_size=N says how many it takes."
            )
        return notices

    def kept_options(self, options: EndpointOptions, tags: Mapping[str, str]) -> Json:
        """Returns the engine and --vendor, as the deployed model with `tags` has them."""
        kept = super().kept_options(options, tags)
        if not self.is_left_by(options):
            kept["vendor"] = naming.VENDORED in tags
        return kept

    def user_variables(self, deployed: DeployedModel) -> dict[str, str]:
        """Returns the variables that came from --env, with the launcher's folder taken off PYTHONPATH."""
        variables = super().user_variables(deployed)
        if "PYTHONPATH" in variables:
            folders = [folder for folder in variables.pop("PYTHONPATH").split(":") if folder != LAUNCHER]
            if folders:
                variables["PYTHONPATH"] = ":".join(folders)
        return variables

    def recomputed_variables(self, deployed: DeployedModel) -> Mapping[str, str | None]:
        """Returns sagegen's fixed values, and the deployed value of each variable that it computes."""
        return {name: deployed.variables.get(name) for name in COMPUTED} | FIXED_VALUES

    def depends_on_variable(self, name: str) -> bool:
        """Whether sagegen sets the variable `name` itself, or only a toolkit reads it."""
        return name.startswith(FOR_A_TOOLKIT) or name in ("PYTHONPATH", *COMPUTED, *FIXED_VALUES)

    def runs_earlier_code(self, variables: Mapping[str, str]) -> bool:
        """Whether the bundle's sagegen is from before 0.2.0, which got no endpoint's name."""
        return ENDPOINT_NAME not in variables

    def may_merge_adapter(self, deployed: DeployedModel) -> bool:
        """Whether MODEL is the bundle's only adapter, and neither a setting nor a variable keeps it apart."""
        settings = deployed.contents.settings
        is_kept_apart = MERGE_ADAPTER in deployed.variables or settings.get("merge_adapter") is False
        return "base_model" in settings and not deployed.contents.adapters and not is_kept_apart

    def ignores_adapter_defaults(self, variables: Mapping[str, str]) -> bool:
        """Whether the bundle's sagegen is too old to read an adapter's own template and defaults."""
        return self.runs_earlier_code(variables)

    def check_added_adapter(self, deployed: DeployedModel, name: str, folder: Path, base: Path) -> None:
        """Raises DeployError if the adapter's template or defaults differ from those in `base`."""
        ignored = ["chat template"] if adapter_defaults.has_own_template(folder, base) else []
        generation = adapter_defaults.generation_config(folder)
        keys = [key for key in generation if key not in _NOT_COMPARED]
        ignored += adapter_defaults.differing_defaults(
            generation, adapter_defaults.generation_config(base), keys
        )
        if ignored:
            endpoint = deployed.endpoint
            raise DeployError(
                f"The adapter {quote(name)} has its own {', '.join(ignored)}, which the earlier sagegen that "
                f"{endpoint} runs would ignore. Run `sagegen deploy MODEL --name {endpoint}` again, and then "
                "add it."
            )


def metrics_variable(choices: Choices) -> dict[str, str]:
    """Returns the variable that has sagegen's server publish an endpoint's metrics. A job has none."""
    return {start.METRICS: choices.endpoint} if choices.endpoint else {}


def footprint_of(choices: Choices, bundle: Bundle) -> Footprint:
    """Returns the model's footprint, with the memory that it will keep for adapters that are added later."""
    footprint = Footprint.of(bundle.source)
    if not _wants_room_for_adapters(choices, footprint.settings):
        return footprint
    names = choices.options.instance_types
    if names:
        has_gpu = instances.has_gpu(names)
    else:
        has_gpu, _ = MemoryModel(footprint).wants_gpu()
    if not has_gpu:
        return footprint
    settings = footprint.settings.model_copy(update={"adapter_memory": ADAPTER_MEMORY})
    return replace(footprint, settings=settings)


def _gets_script_engine(workload: Workload) -> bool:
    """Whether sagegen's server will run a script's own model on the engine, as far as can be told here."""
    fits = workload.sizing.fits
    if fits:
        return any(fit.script_engine for fit in fits)
    return _may_get_script_engine(workload.choices, workload.bundle)


def _has_own_model(bundle: Bundle) -> bool:
    """Whether the bundle's script is taken to load its model as transformers does."""
    return bundle.scripts.load and bundle.copy_per_worker


def _may_get_script_engine(choices: Choices, bundle: Bundle) -> bool:
    """Whether the engine may run a script's own model, on hardware with room for it."""
    source = bundle.source
    if not _has_own_model(bundle) or not source.settings.script_engine:
        return False
    if choices.kept_model and not (source.root / _SCRIPT_ENGINE).is_dir():  # an earlier release's bundle
        return False
    # The engine also takes a model that only its script can read, such as a pickled one.
    return bool(source.problem) or Footprint.of(source).suits_script_engine


def _scales_early(workload: Workload) -> bool:
    """Whether an endpoint counts on only a small batch, since its script may turn out not to batch at all.

    Its requests would then time out before a full batch of them was waiting, and it would never scale.
    """
    if workload.choices.mode == "batch" or not _gets_script_engine(workload):
        return False
    return "max_batch_size" not in workload.bundle.source.settings.model_fields_set


def _wants_room_for_adapters(choices: Choices, settings: Settings) -> bool:
    """Whether adapters can be added later, and no setting keeps the KV cache from taking a GPU's memory."""
    return choices.is_component and "adapter_memory" not in settings.model_fields_set


def _keeps_adapter_apart(choices: Choices, bundle: Bundle) -> bool:
    """Whether MODEL is an adapter that must not be merged into its base, since others can be added later."""
    if choices.kept_model:  # whose code may not know the setting
        return MERGE_ADAPTER in choices.kept_model.variables
    source = bundle.source
    return choices.is_component and bool(source.adapter) and "merge_adapter" not in source.chosen


def _check_loadable_when_spread(bundle: Bundle, sizing: Sizing) -> None:
    """Raises LoadError for a model that loads on one device, but not over the GPUs that it will have."""
    for instance in instances.known(sizing.instance_types):
        plan = Footprint.of(bundle.source).plan(instance)
        if plan.spread:
            requirements.check_loadable(plan, bundle.pins)
