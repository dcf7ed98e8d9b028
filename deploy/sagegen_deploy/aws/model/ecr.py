"""sagegen's own image in ECR.

Each endpoint puts a tag of its own on the image that it uses. ECR deletes an image with its last tag, so
endpoints share one copy and the last one to go takes it along.
"""

import base64
import subprocess
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from botocore.exceptions import ClientError

from sagegen_deploy import container
from sagegen_deploy.aws.client.account import Account, Json
from sagegen_deploy.aws.client.exceptions import DeployError, code, ignoring_missing
from sagegen_deploy.aws.model import images
from sagegen_deploy.aws.model.role_and_bucket import Site
from sagegen_deploy.terminal import console

REPOSITORY = "sagemaker-sagegen"  # AWS's managed policy allows a push only where the name has "sagemaker"


def is_ours(image_uri: str) -> bool:
    return f"/{REPOSITORY}:" in image_uri


@dataclass(frozen=True)
class OwnImage:
    site: Site
    name: str
    gpu: bool

    @cached_property
    def _version(self) -> str:
        return f"{'gpu' if self.gpu else 'cpu'}-{container.context_digest(self.gpu)[:12]}"

    @property
    def _tag(self) -> str:
        return f"{self.name}.{self._version}"  # no endpoint's name has a dot

    @property
    def _registry(self) -> str:
        return images.registry(self.site.account_id, self.site.account.region)

    @property
    def uri(self) -> str:
        return f"{self._registry}/{REPOSITORY}:{self._tag}"

    def check(self) -> None:
        """Docker is needed only when no endpoint has pushed this version yet."""
        if not self._pushed() and (problem := container.docker_problem()):
            raise DeployError(
                f"--streaming builds an image with Docker, and {problem}. Start Docker, or build "
                "deploy/Dockerfile elsewhere and give --image-uri."
            )

    def publish(self) -> None:
        ecr, pushed = self.site.account.client("ecr"), self._pushed()
        if self._tag in pushed:
            return
        if pushed:
            image = ecr.batch_get_image(repositoryName=REPOSITORY, imageIds=[{"imageTag": pushed[0]}])[
                "images"
            ][0]
            ecr.put_image(repositoryName=REPOSITORY, imageManifest=image["imageManifest"], imageTag=self._tag)
            return
        container.build(self.uri, gpu=self.gpu)
        try:
            ecr.create_repository(repositoryName=REPOSITORY)
        except ClientError as error:
            if code(error) != "RepositoryAlreadyExistsException":
                raise
        token = ecr.get_authorization_token()["authorizationData"][0]["authorizationToken"]
        user, _, password = base64.b64decode(token).decode().partition(":")
        _docker("login", "--username", user, "--password-stdin", self._registry, secret=password)
        with console.status(f"Pushing {self.uri}"):
            _docker("push", self.uri)
        if self._tag not in self._pushed():
            ecr.batch_delete_image(repositoryName=REPOSITORY, imageIds=[{"imageTag": self._tag}])
            raise DeployError(
                "Docker pushed the image with an OCI manifest, which SageMaker refuses, so it was removed. "
                "Install Docker's buildx plugin, or turn off its containerd image store."
            )
        console.print(f"Pushed {self.uri}.")

    def _pushed(self) -> list[str]:
        """The tags of this version that SageMaker can run."""
        found = _images(self.site.account)
        usable = [image for image in found if ".oci." not in image.get("imageManifestMediaType", "")]
        return [tag for tag in _tags(usable) if tag.endswith(f".{self._version}")]


def remove_images(account: Account, name: str, keep: Iterable[str] = ()) -> list[str]:
    """Removes the tags of `name`, but for those of the image URIs in `keep`, and returns them."""
    kept = {uri.rpartition(":")[2] for uri in keep}
    tags = [tag for tag in _tags(_images(account)) if tag.startswith(f"{name}.") and tag not in kept]
    if tags:
        account.client("ecr").batch_delete_image(
            repositoryName=REPOSITORY, imageIds=[{"imageTag": tag} for tag in tags]
        )
    return tags


def _images(account: Account) -> list[Json]:
    with ignoring_missing():
        return list(account.items("ecr", "DescribeImages", "imageDetails", repositoryName=REPOSITORY))
    return []


def _tags(found: list[Json]) -> list[str]:
    return [tag for image in found for tag in image.get("imageTags", [])]


def _docker(*arguments: str, secret: str = "") -> None:
    done = subprocess.run(["docker", *arguments], input=secret, capture_output=True, text=True)
    if done.returncode:
        raise DeployError(f"`docker {arguments[0]}` failed: {done.stderr.strip()[-1000:]}")
