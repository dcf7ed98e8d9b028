"""The model of an endpoint or a batch job, with everything about it decided. `decide_model.py` makes one."""

from dataclasses import dataclass
from functools import cached_property

from sagegen_deploy.aws.client import Json
from sagegen_deploy.aws.client.quotas import Quotas
from sagegen_deploy.aws.containers import Container, Image
from sagegen_deploy.aws.model import creation
from sagegen_deploy.aws.model.upload import Upload
from sagegen_deploy.aws.sizing.sizer import Sizing
from sagegen_deploy.bundle import Bundle


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """A bundle in a container, on hardware that it fits. Making one changes nothing on AWS."""

    owner: str  # the name that it is made for, which `sagegen delete` takes
    container: Container
    image: Image
    variables: dict[str, str]
    bundle: Bundle
    upload: Upload
    sizing: Sizing
    quotas: Quotas
    concurrency: int  # the requests that an instance takes at once; a real-time endpoint scales by it
    reports_concurrency: bool  # it may be fewer, as its server says once it has started
    access: Json  # its role and its network, as CreateModel takes them
    kms_key: str | None
    tags: dict[str, str]  # for all that is created: the user's, and the owner's name
    records: dict[str, str]  # tags for the model alone, which a later update reads
    notices: tuple[str, ...]  # for the user to read before anything is created
    offline: bool  # it is for a dry run that asks AWS nothing

    @cached_property
    def create_params(self) -> Json:
        """The parameters of CreateModel."""
        params = creation.model_params(self.access, self.image.uri, self.upload.uri, self.variables)
        return creation.named_and_tagged("Model", self.owner, params, self.tags | self.records)

    @property
    def name(self) -> str:
        """The model's name in SageMaker, which ends in a fingerprint of its content."""
        return str(self.create_params["ModelName"])
