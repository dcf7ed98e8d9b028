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


class OwnImage:
    def __init__(self, account: Account, account_id: str, name: str, *, gpu: bool) -> None:
        """`account_id` is given since a dry run may not ask AWS for it."""
        self._account, self._gpu = account, gpu
        self._version = f"{'gpu' if gpu else 'cpu'}-{container.context_digest(gpu)[:12]}"
        self._tag = f"{name}.{self._version}"  # no endpoint's name has a dot
        self._registry = images.registry(account_id, account.region)
        self.uri = f"{self._registry}/{REPOSITORY}:{self._tag}"

    def check(self) -> None:
        """Docker is needed only when no endpoint has pushed this version yet."""
        if not self._pushed() and (problem := container.docker_problem()):
            raise DeployError(
                f"--streaming builds an image with Docker, and {problem}. Start Docker, or build "
                "deploy/Dockerfile elsewhere and give --image-uri."
            )

    def publish(self) -> None:
        ecr, pushed = self._account.client("ecr"), self._pushed()
        if self._tag in pushed:
            return
        if pushed:
            (image, *_) = ecr.batch_get_image(**_image_ids(pushed[0]))["images"]
            ecr.put_image(repositoryName=REPOSITORY, imageManifest=image["imageManifest"], imageTag=self._tag)
            return
        container.build(self.uri, gpu=self._gpu)
        with ignoring(is_duplicate):
            ecr.create_repository(repositoryName=REPOSITORY)
        token = ecr.get_authorization_token()["authorizationData"][0]["authorizationToken"]
        user, _, password = base64.b64decode(token).decode().partition(":")
        _docker("login", "--username", user, "--password-stdin", self._registry, secret=password)
        with console.status(f"Pushing {self.uri}"):
            _docker("push", self.uri)
        if self._tag not in self._pushed():
            ecr.batch_delete_image(**_image_ids(self._tag))
            raise DeployError(
                "Docker pushed the image with an OCI manifest, which SageMaker refuses, so it was removed. "
                "Install Docker's buildx plugin, or turn off its containerd image store."
            )
        console.print(f"Pushed {self.uri}.")

    def _pushed(self) -> list[str]:
        """The tags of this version that SageMaker can run."""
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
    return {"repositoryName": REPOSITORY, "imageIds": [{"imageTag": tag} for tag in tags]}


def _tags(account: Account, *, oci: bool) -> Iterator[str]:
    """`oci` includes the images with an OCI manifest."""
    with ignoring_missing():
        for image in account.items("ecr", "DescribeImages", repositoryName=REPOSITORY):
            if oci or ".oci." not in image.get("imageManifestMediaType", ""):
                yield from image.get("imageTags", [])


def _docker(*arguments: str, secret: str = "") -> None:
    done = subprocess.run(["docker", *arguments], input=secret, capture_output=True, text=True)
    if done.returncode:
        raise DeployError(f"`docker {arguments[0]}` failed: {done.stderr.strip()[-1000:]}")
