"""The container of AWS's vLLM image, which runs none of a bundle's code."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from sagegen.errors import quote
from sagegen_deploy.aws.arguments import EndpointOptions
from sagegen_deploy.aws.choices import Choices
from sagegen_deploy.aws.client import DeployError
from sagegen_deploy.aws.containers.base import Container, Image, RequestFormat, Workload
from sagegen_deploy.aws.containers.variables import MAX_VALUE_BYTES
from sagegen_deploy.aws.containers.vllm import flags, refusals
from sagegen_deploy.aws.containers.vllm.flags import PREFIX, SERVED_NAMES, TENSOR_PARALLEL
from sagegen_deploy.aws.containers.vllm.memory import VllmMemory
from sagegen_deploy.aws.containers.vllm.request_format import NO_SUCH_SHAPE, Translation
from sagegen_deploy.aws.model import images
from sagegen_deploy.aws.model.deployed import DeployedModel
from sagegen_deploy.aws.sizing import instances
from sagegen_deploy.aws.sizing.fit import Fit
from sagegen_deploy.aws.sizing.footprint import Footprint
from sagegen_deploy.aws.sizing.memory_model import MemoryModel
from sagegen_deploy.bundle import Bundle


class Vllm(Container):
    name = "vLLM"
    engine = "vllm"
    has_aws_image = True
    shape_refusal = NO_SUCH_SHAPE

    def default_image(self, workload: Workload) -> Image:
        """Returns AWS's vLLM image in the account's region."""
        return Image(images.vllm_image(workload.account.region))

    def is_default_image(self, uri: str, region: str) -> bool:
        """Whether `uri` is AWS's vLLM image, in a version that any release has chosen."""
        return uri in images.vllm_images(region)

    def variables(self, workload: Workload) -> dict[str, str]:
        """Returns the bundle's layout and settings as vLLM's flags."""
        return flags.variables(workload.choices, workload.bundle, degree=workload.sizing.gpus or 1)

    def recognises(self, image: str, variables: Mapping[str, str]) -> bool:
        """Whether any variable is one of vLLM's flags."""
        return any(name.startswith(PREFIX) for name in variables)

    def check_options(self, choices: Choices) -> None:
        """Raises DeployError for serverless, a flag for sagegen's code, or a wrong number of GPUs."""
        if choices.mode == "serverless":
            choices.refuse_in_this_mode({"--engine vllm": True})
        super().check_options(choices)
        degree = choices.options.env.get(TENSOR_PARALLEL)
        if degree is not None and not re.fullmatch(r"[1-9][0-9]?", degree):
            raise DeployError(f"--env {TENSOR_PARALLEL} must be a number of GPUs; got {quote(degree)}.")

    def check_hardware(self, choices: Choices) -> None:
        """Raises DeployError for a type with no GPU, or with an unknown number of them."""
        options = choices.options
        names = options.instance_types
        # vLLM has kernels for newer GPUs than sagegen has figures for.
        all_have_gpus = all(name.startswith(("ml.g", "ml.p")) for name in names)
        instances.check_instance_types(names, batch=False, any_image=bool(options.image_uri) or all_have_gpus)
        for name in names:
            if not _asked_degree(choices) and not instances.lookup(name):
                raise DeployError(
                    f"sagegen does not know how many GPUs {name} has. Give --env {TENSOR_PARALLEL}=N."
                )

    def preview_memory_model(self, choices: Choices, footprint: Footprint) -> MemoryModel:
        """Returns the memory model of a Hub model's headers. Raises DeployError if vLLM cannot run it."""
        refusals.check_model(footprint)
        return VllmMemory(footprint, asked_gpus=_asked_degree(choices))

    def plan_bundle(self, choices: Choices) -> Bundle:
        """Lists the weights, tokenizer, adapters and settings. Raises DeployError if the model needs more."""
        bundle = super().plan_bundle(choices)
        refusals.check_bundle(bundle)
        entries = tuple(entry for entry in bundle.entries if not entry.name.startswith("code/"))
        return replace(bundle, entries=entries)

    def memory_model(self, choices: Choices, bundle: Bundle) -> MemoryModel:
        """Returns vLLM's memory model, with the memory that it keeps for adapters."""
        slots, rank = flags.lora_limits(choices, bundle)
        footprint = replace(Footprint.of(bundle.source), lora_ranks=slots * rank)
        return VllmMemory(footprint, asked_gpus=_asked_degree(choices))

    def environment(self, workload: Workload) -> dict[str, str]:
        """Returns all of the variables. Raises DeployError for one that is too long for SageMaker."""
        variables = super().environment(workload)
        for name, value in variables.items():
            if len(value.encode()) > MAX_VALUE_BYTES:
                message = f"{name} would have more than SageMaker's {MAX_VALUE_BYTES:,} bytes."
                if "LORA" in name:
                    message += " Bundle fewer adapters, and add the rest with `sagegen adapter add`."
                raise DeployError(message)
        return variables

    def describe_load(self, fit: Fit, workers: int) -> str:
        """Returns a clause that says how many requests run at once, and over how many GPUs."""
        load = super().describe_load(fit, workers)
        if fit.needs.gpus > 1:
            return f"{load}, split over {fit.needs.gpus} GPUs"
        return load

    def repeated_variables(self, options: EndpointOptions, deployed: DeployedModel) -> dict[str, str]:
        """Returns the user's variables and the served names, or no flag of vLLM's on leaving it."""
        variables = super().repeated_variables(options, deployed)
        if self.is_left_by(options):
            return {name: value for name, value in variables.items() if not name.startswith(PREFIX)}
        # One of the names is the Hub id, which the bundle does not know.
        return variables | {SERVED_NAMES: deployed.variables[SERVED_NAMES]}

    def recomputed_variables(self, deployed: DeployedModel) -> Mapping[str, str | None]:
        """Returns the flags that sagegen would have given a deployed model."""
        return flags.recomputed(deployed)

    def depends_on_variable(self, name: str) -> bool:
        """Whether the variable `name` is one of vLLM's flags, or the one that allows adding adapters."""
        return name.startswith(PREFIX) or name == flags.RUNTIME_LORA

    def request_format(self, body: object) -> RequestFormat:
        """Returns `body` translated to OpenAI's shape, which is the only one that vLLM takes."""
        return Translation(body)

    def ignores_adapter_defaults(self, variables: Mapping[str, str]) -> bool:
        """Returns True, since vLLM prompts and decodes every adapter as it does the base."""
        return True

    def check_added_adapter(self, deployed: DeployedModel, name: str, folder: Path, base: Path) -> None:
        """Raises DeployError for an adapter with too high a rank, more than plain LoRA, or own defaults."""
        highest_rank = int(deployed.variables.get(flags.MAX_RANK, flags.ADDED_RANK))
        refusals.check_adapter(name, folder, base, highest_rank)


def _asked_degree(choices: Choices) -> int:
    """Returns how many GPUs the user tells vLLM to use, or 0 if the user does not say."""
    return int(choices.options.env.get(TENSOR_PARALLEL, 0))
