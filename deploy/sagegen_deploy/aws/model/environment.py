"""The container's variables: its server, its device, its workers, and limits that suit how it is called."""

from collections.abc import Iterator, Mapping

from sagegen.launcher import start
from sagegen.protocol import attributes
from sagegen.protocol.attributes import Server
from sagegen.service.loading import EXPECT_SHARED_ENGINE
from sagegen.settings import Settings
from sagegen.settings.task import HF_TASK
from sagegen_deploy.aws.arguments import AnyOptions, EndpointOptions
from sagegen_deploy.aws.client import DeployError
from sagegen_deploy.aws.sizing.sizer import Sizing
from sagegen_deploy.bundle import Bundle
from sagegen_deploy.bundle.requirements import SERVER, conflict
from sagegen_deploy.bundle.sharing import shares_an_engine, sharing_check

LONGEST_REQUEST = 3600  # seconds, for async and batch
_ASYNC_PAYLOAD_MB = 100
_PATIENT_MODES = ("async", "batch")  # nobody holds a connection open
_REALTIME_REQUEST = 60
_MARGIN = 60  # so that the text so far is on its way before SageMaker gives up
_LARGEST_RESPONSE = 1_000_000_000  # a larger one than its limit kills a model server's worker
_ADAPTER_MEMORY = 2**30  # about a dozen rank-16 adapters of a 7-billion-parameter model
_MAX_VARIABLES = 100
_MAX_VALUE = 1024  # bytes
LAUNCHER = "/opt/ml/model/code/sagegen/launcher/site"  # holds the sitecustomize that starts either server
WORKERS = "SAGEMAKER_MODEL_SERVER_WORKERS"
# Variables that only a toolkit reads, by how their names begin.
FOR_A_TOOLKIT = (
    "SAGEMAKER_MODEL_SERVER_", "SAGEMAKER_PROGRAM", "SAGEMAKER_DEFAULT_INVOCATIONS_ACCEPT", "MMS_",
)  # fmt: skip
ENDPOINT_NAME = "SAGEGEN_ENDPOINT_NAME"  # clients send it as `model`
# Every variable that sagegen sets, in any release, is in one of these two. An update tells a user's by them.
COMPUTED = (EXPECT_SHARED_ENGINE, HF_TASK, WORKERS, ENDPOINT_NAME, start.METRICS, start.SERVER)
FIXED_VALUES = {
    "SAGEGEN_DEVICE": "cuda",
    "SAGEGEN_ADAPTER_MEMORY": str(_ADAPTER_MEMORY),
    "SAGEGEN_REQUEST_TIMEOUT": str(LONGEST_REQUEST - _MARGIN),
    "SAGEMAKER_MAX_PAYLOAD_IN_MB": str(_ASYNC_PAYLOAD_MB),
    "SAGEMAKER_MODEL_SERVER_TIMEOUT_SECONDS": str(LONGEST_REQUEST),
    "MMS_MAX_RESPONSE_SIZE": str(_LARGEST_RESPONSE),
}


def server_of(options: AnyOptions, bundle: Bundle, sizing: Sizing) -> Server:
    """The server that a deployment gets. Raises DeployError when the one that is asked for cannot run."""
    if options.streaming and options.server == "toolkit":
        raise DeployError("--streaming builds an image with no toolkit; leave it or --server toolkit out.")
    if options.streaming:
        return "sagegen"
    if options.server == "sagegen" and (problem := conflict(bundle.pins, *SERVER)):
        raise DeployError(f"{problem} for --server sagegen. Loosen or remove that line.")
    asked = options.server or (options.workers and "toolkit")
    return asked or ("toolkit" if _why_the_toolkit(options, bundle, sizing) else "sagegen")


def server_note(options: AnyOptions, bundle: Bundle, sizing: Sizing) -> str | None:
    """For the user, when the default is not sagegen's server."""
    if options.streaming or options.server or options.workers:
        return None
    why = _why_the_toolkit(options, bundle, sizing)
    return why and f"The image's own server will run, not sagegen's, since {why}. --server chooses."


def _why_the_toolkit(options: AnyOptions, bundle: Bundle, sizing: Sizing) -> str | None:
    if options.image_uri:
        return "sagegen does not know how --image-uri starts"
    if name := next((name for name in options.env if name.startswith(FOR_A_TOOLKIT)), None):
        return f"only a toolkit reads {name}"
    if bundle.scripts.need_a_toolkit:
        return "your script uses a part of the context that only a toolkit has"
    if shares_an_engine(bundle) and bundle.scripts.wrap_the_model:
        return "your model_fn returns more than sagegen's model, and only its workers could call that at once"
    if not shares_an_engine(bundle) and sizing.workers > 1:
        return f"its {sizing.workers} workers each hold a copy of the model and answer at the same time"
    if sizing.engines > 1 and ":" not in bundle.source.settings.device:
        return f"it runs an engine on each of the {sizing.engines} GPUs, and sagegen's server would use one"
    return conflict(bundle.pins, *SERVER)


def concurrency(options: AnyOptions, bundle: Bundle, sizing: Sizing) -> int:
    """How many requests an instance works on at once."""
    if server_of(options, bundle, sizing) == "toolkit":
        return sizing.workers
    own_model = bundle.scripts.own_model and not shares_an_engine(bundle)
    on_device = 0 if options.mode == "batch" else sizing.requests or 0  # more would shrink the largest record
    return 1 if own_model else max(bundle.source.settings.max_batch_size, on_device)


def server_in(variables: Mapping[str, str]) -> Server:
    """The server of a model that sagegen made, in any release, by its `Environment`."""
    if LAUNCHER in variables.get("PYTHONPATH", "").split(":"):
        return "toolkit" if variables.get(start.SERVER) == "toolkit" else "sagegen"
    return "toolkit" if WORKERS in variables else "sagegen"


def fallback_warning(variables: Mapping[str, str], answer: str) -> str | None:
    """`answer` is the custom attributes of a response to `attributes.QUESTION`."""
    if (server_in(variables), attributes.server_in(answer)) != ("sagegen", "toolkit"):
        return None
    return (
        "sagegen's server did not start in this image, so the toolkit serves: it cannot stream, and has no "
        "metrics. The log's first lines that begin with `sagegen:` say why; with none, the image ignored "
        "PYTHONPATH. --streaming builds an image that needs no toolkit."
    )


def batching_warning(variables: Mapping[str, str], answer: str) -> str | None:
    one_at_a_time = attributes.OWN_MODEL in answer and attributes.server_in(answer) == "sagegen"
    if not (one_at_a_time and EXPECT_SHARED_ENGINE in variables):
        return None
    return (
        "Your model_fn returned something other than sagegen's model, so requests run one at a time. "
        "To batch them, return that model alone, or give --server toolkit."
    )


def room_for_adapters(options: AnyOptions, settings: Settings, sizing: Sizing) -> int:
    """The default `adapter_memory` of a component on a GPU, whose KV cache would otherwise leave none."""
    takes_adapters = isinstance(options, EndpointOptions) and options.is_component and sizing.gpu
    return _ADAPTER_MEMORY if takes_adapters and "adapter_memory" not in settings.model_fields_set else 0


def environment(
    options: AnyOptions, bundle: Bundle, sizing: Sizing, *, knows_endpoint_name: bool = True
) -> dict[str, str]:
    """The container's variables. The user's own win, and their PYTHONPATH follows ours.

    The code in a bundle of an earlier release does not start with a variable that it does not know.
    """
    settings = bundle.source.settings
    server = server_of(options, bundle, sizing)
    variables = sharing_check(bundle)
    variables |= {name: FIXED_VALUES[name] for name in _fixed_variables(options, settings, sizing)}
    if settings.task:  # where the next update finds it, and where a script for the toolkit looks
        variables[HF_TASK] = settings.task
    if not options.streaming:  # also for sagegen's server, since the toolkit starts if that does not
        variables[WORKERS] = str(sizing.workers)
    if isinstance(options, EndpointOptions) and knows_endpoint_name:
        variables[ENDPOINT_NAME] = options.name
    if isinstance(options, EndpointOptions) and server == "sagegen":
        variables[start.METRICS] = options.name
    variables |= options.env
    # The stock image sets no PYTHONPATH. Another image may, and ours would replace it.
    if not options.streaming and (server == "sagegen" or not options.image_uri):
        variables["PYTHONPATH"] = ":".join(filter(None, (LAUNCHER, options.env.get("PYTHONPATH"))))
        if len(variables["PYTHONPATH"].encode()) > _MAX_VALUE:
            raise DeployError(f"--env PYTHONPATH may have {_MAX_VALUE - len(LAUNCHER) - 1} bytes at most.")
        if server == "toolkit":
            variables[start.SERVER] = server
    check_count(variables)
    return dict(sorted(variables.items()))


def _fixed_variables(options: AnyOptions, settings: Settings, sizing: Sizing) -> Iterator[str]:
    """Those of FIXED_VALUES that this container needs."""
    patient = options.mode in _PATIENT_MODES
    if sizing.gpu and settings.device == "auto":  # which would serve from the CPU when CUDA does not work
        yield "SAGEGEN_DEVICE"
    if room_for_adapters(options, settings, sizing):
        yield "SAGEGEN_ADAPTER_MEMORY"
    if patient and settings.request_timeout is None:
        yield "SAGEGEN_REQUEST_TIMEOUT"
    if options.mode == "async":
        yield "SAGEMAKER_MAX_PAYLOAD_IN_MB"
    if patient and not options.streaming:
        yield "SAGEMAKER_MODEL_SERVER_TIMEOUT_SECONDS"
        yield "MMS_MAX_RESPONSE_SIZE"


def check_count(variables: Mapping[str, str]) -> None:
    if len(variables) > _MAX_VARIABLES:
        raise DeployError(
            f"The container would have {len(variables)} variables; the limit is {_MAX_VARIABLES}."
        )


def timeout_warning(options: AnyOptions, settings: Settings) -> str | None:
    limit = LONGEST_REQUEST if options.mode in _PATIENT_MODES else _REALTIME_REQUEST
    if (settings.request_timeout or 0) < limit:
        return None
    return (
        f"request_timeout is {settings.request_timeout:g} s, but SageMaker drops a request that is not "
        f"streamed after {limit} s, and then the text so far is lost."
    )
