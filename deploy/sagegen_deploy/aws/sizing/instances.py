"""The instance types that sagegen can size a model against."""

import re
from dataclasses import dataclass

from sagegen.errors import quote, suggest
from sagegen_deploy.aws.client import DeployError
from sagegen_deploy.aws.client.account import core_session

GB = 2**30

# The candidates when no type is given, smallest first. Most regions have m5, g4dn and g5.
CPU_CHOICES = (
    "ml.m5.large",
    "ml.m5.xlarge",
    "ml.m5.2xlarge",
    "ml.m5.4xlarge",
    "ml.m5.12xlarge",
    "ml.m5.24xlarge",
)
GPU_CHOICES = (
    "ml.g4dn.xlarge", "ml.g5.xlarge", "ml.g6e.xlarge", "ml.g5.12xlarge", "ml.g6e.12xlarge", "ml.g6e.48xlarge",
    "ml.p5.48xlarge",
)  # fmt: skip

_GB_A_VCPU = {"c": 2, "m": 4, "r": 8}
_G_COUNTS = {"12xlarge": 4, "24xlarge": 4, "48xlarge": 8}
# family: (GB of host memory a vCPU, GB that CUDA sees on each GPU, the sizes with several GPUs)
_GPU_FAMILIES: dict[str, tuple[float, float, dict[str, int]]] = {
    "g4dn": (4, 14.6, _G_COUNTS),
    "g5": (4, 22.0, _G_COUNTS),
    "g6": (4, 22.0, _G_COUNTS),
    "g6e": (8, 44.4, _G_COUNTS),
    "p3": (7.6, 15.7, {"8xlarge": 4, "16xlarge": 8}),
    "p4d": (12, 39.4, {"24xlarge": 8}),
    "p4de": (12, 79.1, {"24xlarge": 8}),
    "p5": (10.6, 79.1, {"48xlarge": 8}),
    "p5e": (10.6, 139.7, {"48xlarge": 8}),
    "p5en": (10.6, 139.7, {"48xlarge": 8}),
}


@dataclass(frozen=True)
class Instance:
    name: str
    vcpus: int
    memory: int
    gpus: int = 0
    gpu_memory: int = 0  # of each GPU
    bfloat16: bool = False


def offered(*, batch: bool) -> list[str]:
    """The types that the installed botocore knows SageMaker to have."""
    shape = "TransformInstanceType" if batch else "ProductionVariantInstanceType"
    return list(core_session().get_service_model("sagemaker").shape_for(shape).enum)


def check_instance_type(name: str, *, batch: bool, any_image: bool) -> None:
    """`any_image` says that the user brings the image, which may suit hardware that ours do not."""
    known = offered(batch=batch)
    if name not in known:
        hint = suggest(name if name.startswith("ml.") else f"ml.{name}", known)
        use = "Batch Transform" if batch else "endpoints"
        raise DeployError(f"{quote(name)} is not an instance type for {use} that this boto3 knows.{hint}")
    if lookup(name) is None and not any_image:
        raise DeployError(
            f"sagegen has no image for {name}. Its images run on x86 CPUs (the c, m and r families) and on "
            f"{', '.join(_GPU_FAMILIES)} GPUs. Choose one of those, or give --image-uri."
        )


def lookup(name: str) -> Instance | None:
    """None for hardware that sagegen has no figures for: Arm, Neuron, burstable, and other GPUs."""
    _, family, size = name.split(".")
    if not (multiple := re.fullmatch(r"(\d*)(x?)large", size)):
        return None
    vcpus = int(multiple[1] or 1) * (4 if multiple[2] else 2)
    if family in _GPU_FAMILIES:
        host, each, counts = _GPU_FAMILIES[family]
        bfloat16 = family not in ("g4dn", "p3")
        return Instance(name, vcpus, int(vcpus * host * GB), counts.get(size, 1), int(each * GB), bfloat16)
    if re.fullmatch(r"[cmr]\d[adin]*", family):
        return Instance(name, vcpus, vcpus * _GB_A_VCPU[family[0]] * GB)
    return None


def has_local_disk(name: str) -> bool:
    """Such an instance takes neither a volume's size nor its key."""
    family = name.split(".")[1]
    return family not in ("p2", "p3", "inf1", "inf2") and ("d" in family[2:] or family[0] not in "cmrt")
