"""The container's variables: its device, its workers, and limits that suit the way it is called."""

from dataclasses import dataclass

from sagegen.settings import Settings
from sagegen_deploy.aws.client.exceptions import DeployError

LONGEST_REQUEST = 3600  # seconds, for async and batch
ASYNC_PAYLOAD_MB = 100
_REALTIME_REQUEST = 60
_MARGIN = 60  # so that the text so far is on its way before SageMaker gives up
_LARGEST_RESPONSE = 1_000_000_000  # a larger one than its limit kills a model server's worker
_MAX_VARIABLES = 100


@dataclass(frozen=True)
class Serving:
    workers: int | None  # None for sagegen's own server, which is one process
    patient: bool  # async or batch: nobody holds a connection open
    payload_mb: int | None = None


def environment(serving: Serving, settings: Settings, own: dict[str, str], *, gpu: bool) -> dict[str, str]:
    """`own` holds the user's variables, which win."""
    variables: dict[str, object] = {}
    if gpu and settings.device == "auto":  # which would serve from the CPU when CUDA does not work
        variables["SAGEGEN_DEVICE"] = "cuda"
    if serving.patient and settings.request_timeout is None:
        variables["SAGEGEN_REQUEST_TIMEOUT"] = LONGEST_REQUEST - _MARGIN
    if serving.payload_mb:
        variables["SAGEMAKER_MAX_PAYLOAD_IN_MB"] = serving.payload_mb
    if serving.workers:
        variables["SAGEMAKER_MODEL_SERVER_WORKERS"] = serving.workers
        if serving.patient:
            variables["SAGEMAKER_MODEL_SERVER_TIMEOUT_SECONDS"] = LONGEST_REQUEST
            variables["MMS_MAX_RESPONSE_SIZE"] = _LARGEST_RESPONSE
    merged = {name: str(value) for name, value in variables.items()} | own
    if len(merged) > _MAX_VARIABLES:
        raise DeployError(f"The container would have {len(merged)} variables; the limit is {_MAX_VARIABLES}.")
    return dict(sorted(merged.items()))


def timeout_warning(serving: Serving, settings: Settings) -> str | None:
    limit = LONGEST_REQUEST if serving.patient else _REALTIME_REQUEST
    if (settings.request_timeout or 0) < limit:
        return None
    return (
        f"request_timeout is {settings.request_timeout:g} s, but SageMaker drops a request that is not "
        f"streamed after {limit} s, and then the text so far is lost."
    )
