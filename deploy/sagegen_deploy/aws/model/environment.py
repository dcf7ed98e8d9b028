"""The container's variables: its device, its workers, and limits that suit the way it is called."""

from sagegen.settings import Settings
from sagegen_deploy.aws.arguments import AnyOptions
from sagegen_deploy.aws.client import DeployError
from sagegen_deploy.aws.sizing.sizer import Sizing
from sagegen_deploy.bundle import Bundle
from sagegen_deploy.bundle.sharing import sharing_check

LONGEST_REQUEST = 3600  # seconds, for async and batch
_ASYNC_PAYLOAD_MB = 100
_PATIENT_MODES = ("async", "batch")  # nobody holds a connection open
_REALTIME_REQUEST = 60
_MARGIN = 60  # so that the text so far is on its way before SageMaker gives up
_LARGEST_RESPONSE = 1_000_000_000  # a larger one than its limit kills a model server's worker
_MAX_VARIABLES = 100


def environment(options: AnyOptions, bundle: Bundle, sizing: Sizing) -> dict[str, str]:
    """The user's own variables win."""
    settings, patient = bundle.source.settings, options.mode in _PATIENT_MODES
    variables: dict[str, object] = {**sharing_check(bundle)}
    if sizing.gpu and settings.device == "auto":  # which would serve from the CPU when CUDA does not work
        variables["SAGEGEN_DEVICE"] = "cuda"
    if patient and settings.request_timeout is None:
        variables["SAGEGEN_REQUEST_TIMEOUT"] = LONGEST_REQUEST - _MARGIN
    if options.mode == "async":
        variables["SAGEMAKER_MAX_PAYLOAD_IN_MB"] = _ASYNC_PAYLOAD_MB
    if not options.streaming:  # sagegen's own server is one process
        variables["SAGEMAKER_MODEL_SERVER_WORKERS"] = sizing.workers
        if patient:
            variables["SAGEMAKER_MODEL_SERVER_TIMEOUT_SECONDS"] = LONGEST_REQUEST
            variables["MMS_MAX_RESPONSE_SIZE"] = _LARGEST_RESPONSE
    merged = {name: str(value) for name, value in variables.items()} | options.env
    if len(merged) > _MAX_VARIABLES:
        raise DeployError(f"The container would have {len(merged)} variables; the limit is {_MAX_VARIABLES}.")
    return dict(sorted(merged.items()))


def timeout_warning(options: AnyOptions, settings: Settings) -> str | None:
    limit = LONGEST_REQUEST if options.mode in _PATIENT_MODES else _REALTIME_REQUEST
    if (settings.request_timeout or 0) < limit:
        return None
    return (
        f"request_timeout is {settings.request_timeout:g} s, but SageMaker drops a request that is not "
        f"streamed after {limit} s, and then the text so far is lost."
    )
