"""`--streaming`: sagegen's server in sagegen's own image, which is built with Docker and pushed to ECR."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from sagegen_deploy import container as docker
from sagegen_deploy.aws.arguments import AnyOptions, EndpointOptions
from sagegen_deploy.aws.choices import Choices
from sagegen_deploy.aws.client import DeployError, Json
from sagegen_deploy.aws.containers.base import Image, Workload
from sagegen_deploy.aws.containers.bundle_code import BundleCode, metrics_variable
from sagegen_deploy.aws.containers.engine_memory import EngineMemory
from sagegen_deploy.aws.model import ecr
from sagegen_deploy.aws.sizing.fit import Fit
from sagegen_deploy.aws.sizing.instances import Instance
from sagegen_deploy.aws.sizing.memory_model import MemoryModel
from sagegen_deploy.aws.sizing.sizer import Sizing
from sagegen_deploy.bundle import Bundle, requirements


class OwnImageMemory(EngineMemory):
    def fit(self, instance: Instance, pool: Sequence[Instance] = ()) -> Fit:
        """Returns the fit. On a CPU with no room for float32, a script may keep its checkpoint's 16 bits."""
        fit = super().fit(instance, pool)
        if fit.fits or instance.gpus:
            return fit
        return replace(fit, needs=self.footprint.on(instance))


class OwnImage(BundleCode):
    name = "sagegen's image"
    bundle_suits_one_device = True  # the two images differ in their Python, and so in a bundle's wheels

    def is_asked_for(self, options: AnyOptions) -> bool:
        """Whether the options have --streaming."""
        return bool(options.streaming)

    def recognises(self, image: str, variables: Mapping[str, str]) -> bool:
        """Whether `image` is one that sagegen built and pushed."""
        return ecr.is_ours(image)

    def check_options(self, choices: Choices) -> None:
        """Raises DeployError for another image, a mode that cannot stream, or a flag of the toolkit's."""
        options = choices.options
        if options.image_uri:
            raise DeployError("--streaming builds an image and --image-uri names one; give only one of them.")
        if choices.mode != "realtime":
            choices.refuse_in_this_mode({"--streaming": options.streaming})
        if options.workers:
            raise DeployError("--workers does not apply with --streaming, whose server is one process.")
        if options.server == "toolkit":
            raise DeployError(
                "--streaming builds an image with no toolkit; leave it or --server toolkit out."
            )

    def memory_model(self, choices: Choices, bundle: Bundle) -> MemoryModel:
        """Returns the memory model of sagegen's server, as it runs in this image."""
        in_stock_image = super().memory_model(choices, bundle)
        return OwnImageMemory(
            in_stock_image.footprint,
            own_model=in_stock_image.own_model,
            script_engine=in_stock_image.script_engine,
        )

    def libraries(self, bundle: Bundle, sizing: Sizing) -> requirements.Image:
        """Returns the Python and the packages of sagegen's image for the sizing's device."""
        return docker.image(sizing.has_gpu)

    def default_image(self, workload: Workload) -> Image:
        """Returns sagegen's image in the account's ECR, with the build that puts it there."""
        choices = workload.choices
        if choices.kept_model:  # whose bundle suits the image that it has
            return Image(choices.kept_model.image)
        owner = choices.owner(workload.bundle)
        build = ecr.ImageBuild(workload.account, workload.account_id, owner, gpu=workload.sizing.has_gpu)
        return Image(build.uri, build=build)

    def is_default_image(self, uri: str, region: str) -> bool:
        """Whether `uri` is an image that sagegen built and pushed."""
        return ecr.is_ours(uri)

    def variables(self, workload: Workload) -> dict[str, str]:
        """Returns the variables of the bundle's code, and the one that turns on metrics."""
        return super().variables(workload) | metrics_variable(workload.choices)

    def needs_package_index(self, workload: Workload) -> bool:
        """Whether pip must reach PyPI for the user's own packages. The image has sagegen's."""
        return bool(workload.bundle.pins.lines) and super().needs_package_index(workload)

    def kept_options(self, options: EndpointOptions, tags: Mapping[str, str]) -> Json:
        """Returns the engine, --vendor, and --streaming unless a flag names another image or server."""
        kept = super().kept_options(options, tags)
        if not self.is_left_by(options):
            kept["streaming"] = not options.image_uri and options.server != "toolkit"
        return kept
