"""The variables that sagegen sets where a bundle's own code runs, and SageMaker's limits on any variables."""

from collections.abc import Mapping

from sagegen.launcher import start
from sagegen.service.loading import EXPECT_SHARED_ENGINE
from sagegen.settings.task import HF_TASK
from sagegen_deploy.aws.client import DeployError

MAX_VALUE_BYTES = 1024
_MAX_VARIABLES = 100

LONGEST_REQUEST = 3600  # seconds, for async and batch
ADAPTER_MEMORY = 2**30  # about a dozen rank-16 adapters of a 7-billion-parameter model
_MARGIN = 60  # so that the text so far is on its way before SageMaker gives up
_ASYNC_PAYLOAD_MB = 100
_LARGEST_RESPONSE = 1_000_000_000  # a larger one than its limit kills a model server's worker

LAUNCHER = "/opt/ml/model/code/sagegen/launcher/site"  # holds the sitecustomize that starts either server
WORKERS = "SAGEMAKER_MODEL_SERVER_WORKERS"
ENDPOINT_NAME = "SAGEGEN_ENDPOINT_NAME"  # clients send it as `model`
MERGE_ADAPTER = "SAGEGEN_MERGE_ADAPTER"
# Variables that only a toolkit reads, by how their names begin.
FOR_A_TOOLKIT = (
    "SAGEMAKER_MODEL_SERVER_", "SAGEMAKER_PROGRAM", "SAGEMAKER_DEFAULT_INVOCATIONS_ACCEPT", "MMS_",
)  # fmt: skip
# Every variable that sagegen sets, in any release, is in one of these two. An update tells a user's by them.
COMPUTED = (EXPECT_SHARED_ENGINE, HF_TASK, WORKERS, ENDPOINT_NAME, start.METRICS, start.SERVER, start.TESTED)
FIXED_VALUES = {
    "SAGEGEN_DEVICE": "cuda",
    "SAGEGEN_ADAPTER_MEMORY": str(ADAPTER_MEMORY),
    MERGE_ADAPTER: "false",
    "SAGEGEN_REQUEST_TIMEOUT": str(LONGEST_REQUEST - _MARGIN),
    "SAGEMAKER_MAX_PAYLOAD_IN_MB": str(_ASYNC_PAYLOAD_MB),
    "SAGEMAKER_MODEL_SERVER_TIMEOUT_SECONDS": str(LONGEST_REQUEST),
    "MMS_MAX_RESPONSE_SIZE": str(_LARGEST_RESPONSE),
}


def fixed(*names: str) -> dict[str, str]:
    """Returns the variables `names`, each with its value in FIXED_VALUES."""
    return {name: FIXED_VALUES[name] for name in names}


def check_count(variables: Mapping[str, str]) -> None:
    """Raises DeployError if there are more variables than SageMaker takes."""
    if len(variables) > _MAX_VARIABLES:
        raise DeployError(
            f"The container would have {len(variables)} variables; the limit is {_MAX_VARIABLES}."
        )
