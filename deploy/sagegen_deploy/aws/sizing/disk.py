"""The disks that cannot be made larger: a serverless container's, and a batch job's."""

from collections.abc import Sequence

from sagegen_deploy.aws.client import DeployError
from sagegen_deploy.aws.sizing.fit import amount
from sagegen_deploy.aws.sizing.instances import GB, has_local_disk

_SERVERLESS_DISK = 5 * GB
_BATCH_VOLUME = 30 * GB
# Of serverless's three minutes, one is allowed for imports, requirements and compiling kernels.
_LOADING_SECONDS = 120
_LOADING_RATE = 20 * 2**20  # bytes a second to download, unpack and load: an allowance, as AWS gives none


def check_disk(mode: str, instance_types: Sequence[str], bundle_bytes: int) -> str | None:
    """Refuses a bundle that is too large to start, and returns a warning for one that may be."""
    size = amount(bundle_bytes)
    if mode == "serverless" and bundle_bytes > _SERVERLESS_DISK:
        raise DeployError(
            f"The model's files are {size}, and a serverless container has 5 GB of disk. "
            "--mode async also scales to zero."
        )
    if mode == "serverless" and bundle_bytes > _LOADING_SECONDS * _LOADING_RATE:
        return (
            f"A serverless container has 3 minutes to download, unpack and load these {size}, which "
            "may not be enough. --mode async also scales to zero, and allows up to an hour."
        )
    if mode != "batch" or bundle_bytes <= _BATCH_VOLUME:
        return None
    problem = f"The model's files are {size}, and a batch job's volume has 30 GB."
    (instance_type,) = instance_types  # a job has no pool
    if has_local_disk(instance_type):
        return f"{problem} The job starts only if SageMaker puts them on {instance_type}'s local disk."
    raise DeployError(
        f"{problem} Choose a type with a local disk, such as g5 or g6, or an endpoint with --mode async."
    )
