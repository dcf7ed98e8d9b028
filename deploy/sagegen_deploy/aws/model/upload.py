"""Stores what a model needs before it can be created: its bucket, its image and its bundle."""

from dataclasses import dataclass

from sagegen_deploy.aws.client import Account, naming
from sagegen_deploy.aws.model.ecr import ImageBuild
from sagegen_deploy.aws.model.model_data import ModelData
from sagegen_deploy.aws.model.role_and_bucket import RoleAndBucket


@dataclass(frozen=True)
class Upload:
    account: Account
    owner: str  # the name that it is stored under
    role_and_bucket: RoleAndBucket
    uri: str  # where the bundle is, or will be
    data: ModelData | None  # None when a deployed bundle serves on
    image: ImageBuild | None  # None when the image is in a registry already

    def check(self) -> None:
        """Raises DeployError if the image must be built, and this machine cannot build it."""
        if self.image:
            self.image.check()

    def run(self) -> None:
        """Creates the bucket if it is missing, and sends whatever AWS does not have yet."""
        for call in self.role_and_bucket.setup:
            self.account.make(call)
        if self.image:
            self.image.publish()
        if self.data:
            self.data.upload()

    def describe_leftovers(self) -> str:
        """Returns a sentence that says where `run` may have left something that is billed."""
        places = f"s3://{self.role_and_bucket.bucket}/{naming.bundles_prefix(self.owner)}"
        if self.image:
            places += f" and {self.image.uri}"
        return f"What was uploaded is in {places}, which is billed as storage."

    @property
    def delete_command(self) -> str:
        """The command that removes the upload, with all else that sagegen has under its owner's name."""
        return f"sagegen delete {self.owner} --bucket {self.role_and_bucket.bucket} {self.account.flags}"
