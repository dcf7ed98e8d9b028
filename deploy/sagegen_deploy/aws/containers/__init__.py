"""What runs a model on SageMaker: one class for each kind of container.

No other code asks which kind it has. It calls the methods of `base.Container`.
"""

from collections.abc import Mapping

from sagegen.errors import quote, suggest
from sagegen_deploy.aws.arguments import AnyOptions
from sagegen_deploy.aws.client import DeployError
from sagegen_deploy.aws.containers.base import Container, Image, Workload
from sagegen_deploy.aws.containers.own_image import OwnImage
from sagegen_deploy.aws.containers.stock_server import StockServer
from sagegen_deploy.aws.containers.toolkit import Toolkit
from sagegen_deploy.aws.containers.vllm import Vllm

__all__ = ["CONTAINERS", "DEFAULT", "Container", "Image", "Workload"]

DEFAULT = StockServer()
# The first that is asked for, or that recognises a deployed model, is taken. So the default comes last.
CONTAINERS: list[Container] = [
    Vllm(),
    OwnImage(),
    Toolkit(),
    DEFAULT,
]
# The options that choose among them. Each also changes what a bundle must hold.
OPTIONS = ("engine", "server", "streaming", "image_uri")


def choose(options: AnyOptions) -> Container:
    """Returns the container that the options ask for. Raises DeployError for an unknown engine."""
    engine = DEFAULT.engine if options.engine is None else options.engine
    for container in CONTAINERS:
        if container.engine == engine and container.is_asked_for(options):
            return container
    engines = sorted({container.engine for container in CONTAINERS})
    raise DeployError(
        f"--engine must be {' or '.join(engines)}; got {quote(engine)}.{suggest(engine, engines)}"
    )


def recognise(image: str, variables: Mapping[str, str]) -> Container:
    """Returns the container of a deployed model, from its image and its variables."""
    return next(container for container in CONTAINERS if container.recognises(image, variables))


def recognise_refusal(message: str) -> Container | None:
    """Returns the container that refuses sagegen's request shapes with `message`, if one does."""
    for container in CONTAINERS:
        if container.shape_refusal and container.shape_refusal in message:
            return container
    return None


def depends_on_variable(name: str) -> bool:
    """Whether giving or removing a variable can change the container, or the variables that sagegen sets."""
    return any(container.depends_on_variable(name) for container in CONTAINERS)
