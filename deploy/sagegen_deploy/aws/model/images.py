"""AWS's images, and the host images (AMIs) whose driver suits their CUDA."""

import re

from sagegen.errors import quote, suggest
from sagegen_deploy.aws.client import DeployError
from sagegen_deploy.aws.sizing.instances import accelerator, sagemaker_shape
from sagegen_deploy.bundle.requirements import OLDER_STOCK_IMAGE, STOCK_IMAGE, Image

_REPOSITORY = "huggingface-pytorch-inference"
_CPU_TAG = "2.6.0-transformers{}-cpu-py312-ubuntu22.04"
_GPU_TAG = "2.6.0-transformers{}-gpu-py312-cu124-ubuntu22.04"
_VLLM = "vllm:{}-gpu-py312-cu130-ubuntu24.04-sagemaker"
_VLLM_VERSIONS = ("0.34.0", "0.30.0")  # the one to deploy, and those that earlier releases have

# Each AMI's CUDA, as an image's tag spells it. SageMaker's default has a driver older than all of these.
_AMIS = {
    "al2-ami-sagemaker-inference-gpu-2": 122,
    "al2-ami-sagemaker-inference-gpu-2-1": 122,
    "al2-ami-sagemaker-inference-gpu-3-1": 124,
    "al2023-ami-sagemaker-inference-gpu-4-1": 130,
}
_PATCHED_AMI = "al2023-ami-sagemaker-inference-gpu-4-1"  # Amazon Linux 2 is past its end of support
_STOCK_CUDA = 124  # sagegen's own image has it too
BATCH_AMI = "al2-ami-sagemaker-batch-gpu-580"

# The account that publishes AWS's Deep Learning Containers in each region.
REGISTRIES = {
    **dict.fromkeys(
        (
            "ap-northeast-1", "ap-northeast-2", "ap-south-1", "ap-southeast-1", "ap-southeast-2",
            "ca-central-1", "eu-central-1", "eu-north-1", "eu-west-1", "eu-west-2", "eu-west-3", "sa-east-1",
            "us-east-1", "us-east-2", "us-west-1", "us-west-2",
        ),
        "763104351884",
    ),
    "af-south-1": "626614931356", "ap-east-1": "871362719292", "ap-east-2": "975050140332",
    "ap-northeast-3": "364406365360", "ap-south-2": "772153158452", "ap-southeast-3": "907027046896",
    "ap-southeast-4": "457447274322", "ap-southeast-5": "550225433462", "ap-southeast-6": "633930458069",
    "ap-southeast-7": "590183813437", "ca-west-1": "204538143572", "cn-north-1": "727897471807",
    "cn-northwest-1": "727897471807", "eu-central-2": "380420809688", "eu-south-1": "692866216735",
    "eu-south-2": "503227376785", "il-central-1": "780543022126", "me-central-1": "914824155844",
    "me-south-1": "217643126080", "mx-central-1": "637423239942", "us-gov-east-1": "446045086412",
    "us-gov-west-1": "442386744353",
}  # fmt: skip


def registry(account_id: str, region: str) -> str:
    """Returns the host name of an account's ECR registry."""
    domain = "amazonaws.com.cn" if region.startswith("cn-") else "amazonaws.com"
    return f"{account_id}.dkr.ecr.{region}.{domain}"


def stock_image(region: str, *, gpu: bool, image: Image = STOCK_IMAGE) -> str:
    """Returns the URI of AWS's Hugging Face image with the libraries of `image`."""
    pattern = _GPU_TAG if gpu else _CPU_TAG
    tag = pattern.format(image.packages["transformers"])
    return f"{_publisher(region)}/{_REPOSITORY}:{tag}"


def vllm_image(region: str) -> str:
    """Returns the URI of AWS's vLLM image."""
    return f"{_publisher(region)}/{_VLLM.format(_VLLM_VERSIONS[0])}"


def vllm_images(region: str) -> set[str]:
    """Returns the URI of each vLLM image that any release has chosen by itself."""
    if region not in REGISTRIES:
        return set()
    return {f"{_publisher(region)}/{_VLLM.format(version)}" for version in _VLLM_VERSIONS}


def stock_images(region: str) -> set[str]:
    """Returns the URI of each stock image that any release has chosen by itself."""
    if region not in REGISTRIES:
        return set()
    versions = (STOCK_IMAGE, OLDER_STOCK_IMAGE)
    return {stock_image(region, gpu=gpu, image=image) for image in versions for gpu in (False, True)}


def check_region(region: str) -> None:
    """Raises DeployError if sagegen does not know where AWS publishes its images in `region`."""
    if region not in REGISTRIES:
        raise DeployError(
            f"sagegen knows of no Hugging Face image in the region {region!r}; for a new region, give "
            f"--image-uri.{suggest(region, REGISTRIES)}"
        )


def _publisher(region: str) -> str:
    """Returns the registry that holds AWS's own images in `region`."""
    check_region(region)
    return registry(REGISTRIES[region], region)


def check_ami(name: str) -> None:
    """Raises DeployError unless `name` is an AMI version that SageMaker has."""
    known = sagemaker_shape("ProductionVariantInferenceAmiVersion").enum
    if name not in known:
        raise DeployError(f"{quote(name)} is not an AMI version that this boto3 knows: {', '.join(known)}.")


def ami_for(
    image: str, instance_type: str, asked: str | None, present: str | None, *, ours: bool
) -> str | None:
    """Returns the AMI: `asked`, or else the `present` one while it suits, or else the one that `image` needs.

    An image that is not `ours` may bring CUDA's compatibility libraries, so only its major version counts.
    """
    kind = accelerator(instance_type)
    tagged = re.search(r"\bcu(1\d\d)\b", image.rpartition("/")[2])
    cuda = int(tagged[1]) if tagged else _STOCK_CUDA
    least = cuda if ours else cuda // 10 * 10
    new_enough = [ami for ami, ami_cuda in _AMIS.items() if ami_cuda >= max(least, _STOCK_CUDA)]
    needed = _PATCHED_AMI
    if new_enough and instance_type.startswith(("ml.p2", "ml.p3")):  # its driver does not take their GPUs
        needed = new_enough[0]
    if asked and f"-{kind}-" not in asked:
        raise DeployError(f"--ami-version {asked} is for another kind of hardware than {instance_type}.")
    if asked and _AMIS.get(asked, least) < least:
        raise DeployError(
            f"The driver of {asked} is too old for the image's CUDA {cuda / 10}. Leave --ami-version out, "
            f"or give {needed}."
        )
    if asked:
        return asked
    if present and f"-{kind}-" in present and _AMIS.get(present, least) >= least:
        return present
    return needed if kind == "gpu" else None
