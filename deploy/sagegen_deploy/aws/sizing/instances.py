"""The instance types that sagegen can size a model against."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from sagegen.errors import quote, suggest
from sagegen_deploy.aws.client import DeployError, Json
from sagegen_deploy.aws.client.account import core_session

GB = 2**30

# The candidates when no type is given, smallest first, and of two with the same memory the faster first.
# c7i and m7i have AMX and VNNI, which m5 may lack. Decoding waits on memory, and g5's is faster than g6's.
CPU_CHOICES = (
    "ml.c7i.large",
    *(f"ml.{family}.{size}large" for size in ("", "x", "2x", "4x", "12x", "24x") for family in ("m7i", "m5")),
)
GPU_CHOICES = (
    "ml.g4dn.xlarge", "ml.g5.xlarge", "ml.g6.xlarge", "ml.g6e.xlarge", "ml.g5.12xlarge", "ml.g6.12xlarge",
    "ml.g6e.12xlarge", "ml.g5.48xlarge", "ml.g6e.48xlarge", "ml.p5.48xlarge",
)  # fmt: skip
# Without the price list, c7i and m7i are chosen only here. Every region has m5.
_REGIONS_WITH_7I = ("us-east-1", "us-east-2", "us-west-2")
_POOL_SIZE = 5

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
    fp8: bool = False
    system_memory: int = GB  # for the system, and the toolkit's Java front end


def sagemaker_shape(name: str) -> Any:
    """Returns what the installed botocore knows of one of the types in SageMaker's API."""
    return core_session().get_service_model("sagemaker").shape_for(name)


def offered(*, batch: bool) -> list[str]:
    """Returns the instance types that SageMaker has in some region, for jobs or for endpoints."""
    shape = "TransformInstanceType" if batch else "ProductionVariantInstanceType"
    return list(sagemaker_shape(shape).enum)


def candidates(region: str, priced: Collection[str], *, batch: bool) -> list[str]:
    """Returns the candidates that `region` has. `priced` is the types in its price list, if that was read."""
    anywhere = offered(batch=batch)
    names = [name for name in (*CPU_CHOICES, *GPU_CHOICES) if name in anywhere]
    listed = [name for name in names if name in priced]
    if listed:
        return listed
    return [name for name in names if "7i." not in name or region in _REGIONS_WITH_7I]


def check_instance_types(names: Sequence[str], *, batch: bool, any_image: bool) -> None:
    """Raises DeployError for a type that SageMaker lacks, or that sagegen has no image for.

    `any_image` says that the user brings the image, which may suit hardware that ours do not.
    """
    anywhere = offered(batch=batch)
    for name in names:
        if name not in anywhere:
            hint = suggest(f"ml.{name.removeprefix('ml.')}", anywhere)
            use = "Batch Transform" if batch else "endpoints"
            raise DeployError(f"{quote(name)} is not an instance type for {use} that this boto3 knows.{hint}")
        if lookup(name) is None and not any_image:
            raise DeployError(
                f"sagegen has no image for {name}. Its images run on x86 CPUs (the c, m and r families) and "
                f"on {', '.join(_GPU_FAMILIES)} GPUs. Choose one of those, or give --image-uri."
            )
    if len(names) > 1:
        _check_pool(names, batch=batch)


def _check_pool(names: Sequence[str], *, batch: bool) -> None:
    """Raises DeployError if the types `names` cannot make an instance pool."""
    if batch:
        raise DeployError("Batch Transform has no instance pools. Give --instance-type one type.")
    if len(set(names)) < len(names) or len(names) > _POOL_SIZE:
        raise DeployError(
            f"An instance pool takes up to {_POOL_SIZE} types, each once; got {','.join(names)}."
        )
    for name in names:
        if accelerator(name) != accelerator(names[0]):
            raise DeployError(
                f"{names[0]} and {name} cannot share a pool: it runs one image, and they need different ones."
            )
    if "InstancePools" not in sagemaker_shape("ProductionVariant").members:
        raise DeployError("This boto3 is older than instance pools. Run `pip install --upgrade boto3`.")


def placement(names: Sequence[str]) -> Json:
    """Returns the part of a variant that says which instances it runs on."""
    if len(names) == 1:
        return {"InstanceType": names[0]}
    return {"InstancePools": [{"InstanceType": name, "Priority": rank} for rank, name in enumerate(names, 1)]}


def placed_on(variant: Json) -> str | None:
    """Returns a variant's instance types as --instance-type spells them. None for a serverless one."""
    pools = sorted(variant.get("InstancePools", []), key=lambda pool: pool["Priority"])
    return ",".join(pool["InstanceType"] for pool in pools) or variant.get("InstanceType")


def accelerator(name: str) -> str | None:
    """Returns "gpu", "neuron" or None for an instance type, as the names of SageMaker's AMIs spell it."""
    family = name.partition(".")[2]  # a name that has not been checked yet may have no dot
    if family.startswith(("g", "p")):
        return "gpu"
    if family.startswith(("inf", "trn")):
        return "neuron"
    return None


def has_gpu(names: Sequence[str]) -> bool:
    """Whether any of the instance types `names` has a GPU."""
    return any(accelerator(name) == "gpu" for name in names)


def known(names: Sequence[str]) -> list[Instance]:
    """Returns the figures of those instance types among `names` that sagegen has figures for."""
    return [instance for instance in map(lookup, names) if instance]


def lookup(name: str) -> Instance | None:
    """Returns an instance type's figures. None for Arm, Neuron, burstable types and unknown GPUs."""
    _, family, size = name.split(".")
    multiple = re.fullmatch(r"(\d*)(x?)large", size)
    if not multiple:
        return None
    vcpus_a_unit = 4 if multiple[2] else 2  # of an xlarge, or of a large
    vcpus = int(multiple[1] or 1) * vcpus_a_unit
    if family in _GPU_FAMILIES:
        gb_a_vcpu, gb_a_gpu, gpu_counts = _GPU_FAMILIES[family]
        return Instance(
            name,
            vcpus,
            memory=int(vcpus * gb_a_vcpu * GB),
            gpus=gpu_counts.get(size, 1),
            gpu_memory=int(gb_a_gpu * GB),
            bfloat16=family not in ("g4dn", "p3"),
            fp8=family.startswith(("g6", "p5")),
        )
    if re.fullmatch(r"[cmr]\d[adin]*", family):
        return Instance(name, vcpus, vcpus * _GB_A_VCPU[family[0]] * GB)
    return None


def has_local_disk(name: str) -> bool:
    """Whether an instance type has a disk of its own, and so takes neither a volume's size nor its key."""
    family = name.split(".")[1]
    return family not in ("p2", "p3", "inf1", "inf2") and ("d" in family[2:] or family[0] not in "cmrt")
