"""sagegen's own image in ECR.

Each endpoint puts a tag of its own on the image that it uses. ECR deletes an image with its last tag, so
endpoints share one copy and the last one to go takes it along.
"""

import base64
import re
import subprocess
from collections.abc import Iterable, Iterator

from sagegen_deploy import container
from sagegen_deploy.aws.client import Account, DeployError, Json, ignoring_missing
from sagegen_deploy.aws.client.exceptions import ignoring, is_duplicate
from sagegen_deploy.aws.model import images
from sagegen_deploy.terminal import console

REPOSITORY = "sagemaker-sagegen"  # AWS's managed policy allows a push only where the name has "sagemaker"
_VERSION = r"\.(cpu|gpu)-[0-9a-f]{12}"  # what follows the endpoint's name in a tag


def is_ours(image_uri: str) -> bool:
    """Whether --streaming pushed it. A user may push images of their own to the same repository."""
    return bool(re.search(f"/{REPOSITORY}:[^.]+{_VERSION}$", image_uri))


class ImageBuild:
    """sagegen's image as the endpoint `name` has it in ECR, and the way to put it there."""

    def __init__(self, account: Account, account_id: str, name: str, *, gpu: bool) -> None:
        """`account_id` is given since a dry run may not ask AWS for it."""
        self._account = account
        self._gpu = gpu
        device = "gpu" if gpu else "cpu"
        self._version = f"{device}-{container.context_digest(gpu)[:12]}"
        self._tag = f"{name}.{self._version}"  # no endpoint's name has a dot
        self._registry = images.registry(account_id, account.region)
        self.uri = f"{self._registry}/{REPOSITORY}:{self._tag}"

    def check(self) -> None:
        """Raises DeployError if no endpoint has pushed this version yet, and Docker cannot be used."""
        if self._pushed_tags():
            return
        problem = container.docker_problem()
        if problem:
            raise DeployError(
                f"--streaming builds an image with Docker, and {problem}. Start Docker, or build "
                "deploy/Dockerfile elsewhere and give --image-uri."
            )

    def publish(self) -> None:
        """Makes `uri` name the image: by tagging another endpoint's copy, or else by pushing a new one."""
        pushed = self._pushed_tags()
        if self._tag in pushed:
            return
        if not pushed:
            self._build_and_push()
            return
        ecr = self._account.client("ecr")
        image = ecr.batch_get_image(**_image_ids(pushed[0]))["images"][0]
        ecr.put_image(repositoryName=REPOSITORY, imageManifest=image["imageManifest"], imageTag=self._tag)

    def _build_and_push(self) -> None:
        """Builds the image and pushes it. Raises DeployError if SageMaker could not run what arrived."""
        ecr = self._account.client("ecr")
        container.build(self.uri, gpu=self._gpu)
        with ignoring(is_duplicate):
            ecr.create_repository(repositoryName=REPOSITORY)
        token = ecr.get_authorization_token()["authorizationData"][0]["authorizationToken"]
        user, _, password = base64.b64decode(token).decode().partition(":")
        _docker("login", "--username", user, "--password-stdin", self._registry, secret=password)
        with console.status(f"Pushing {self.uri}"):
            _docker("push", self.uri)
        if self._tag not in self._pushed_tags():
            ecr.batch_delete_image(**_image_ids(self._tag))
            raise DeployError(
                "Docker pushed the image with an OCI manifest, which SageMaker refuses, so it was removed. "
                "Install Docker's buildx plugin, or turn off its containerd image store."
            )
        console.print(f"Pushed {self.uri}.")

    def _pushed_tags(self) -> list[str]:
        """Returns the tags of this version that SageMaker can run."""
        return [tag for tag in _tags(self._account, oci=False) if tag.endswith(f".{self._version}")]


def remove_images(account: Account, name: str, keep: Iterable[str] = ()) -> list[str]:
    """Removes the tags of `name`, but for those of the image URIs in `keep`, and returns them."""
    kept = {uri.rpartition(":")[2] for uri in keep}
    ours = re.compile(re.escape(name) + _VERSION)
    tags = [tag for tag in _tags(account, oci=True) if ours.fullmatch(tag) and tag not in kept]
    if tags:
        account.client("ecr").batch_delete_image(**_image_ids(*tags))
    return tags


def _image_ids(*tags: str) -> Json:
    """Returns the parameters by which ECR's calls name the images with `tags`."""
    return {"repositoryName": REPOSITORY, "imageIds": [{"imageTag": tag} for tag in tags]}


def _tags(account: Account, *, oci: bool) -> Iterator[str]:
    """Yields the tags in sagegen's repository. `oci` includes the images with an OCI manifest."""
    with ignoring_missing():
        for image in account.items("ecr", "DescribeImages", repositoryName=REPOSITORY):
            if oci or ".oci." not in image.get("imageManifestMediaType", ""):
                yield from image.get("imageTags", [])


def _docker(*arguments: str, secret: str = "") -> None:
    """Runs a docker command with `secret` as its input. Raises DeployError if it fails."""
    done = subprocess.run(["docker", *arguments], input=secret, capture_output=True, text=True)
    if done.returncode:
        raise DeployError(f"`docker {arguments[0]}` failed: {done.stderr.strip()[-1000:]}")
