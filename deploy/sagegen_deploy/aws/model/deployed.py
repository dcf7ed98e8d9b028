"""A model that is on AWS already, as an update reads it."""

from dataclasses import dataclass

from sagegen_deploy.aws.model.contents import Contents


@dataclass(frozen=True, kw_only=True)
class DeployedModel:
    """The model of one version of an endpoint. Any release may have made it, or someone else."""

    endpoint: str  # its name
    image: str
    variables: dict[str, str]
    bundle_uri: str
    contents: Contents
    chosen: frozenset[str]  # see `chosen.py`
    instance_types: list[str]  # empty for a serverless endpoint
    is_component: bool
