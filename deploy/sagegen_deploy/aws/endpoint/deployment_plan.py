"""The calls that take an endpoint to a config: CreateEndpoint or UpdateEndpoint, and those around it.

They are derived from what AWS has now, and never from a memory of earlier steps. So a dry run prints what
a real run would do, and a rerun after an interruption does only what is left.
"""

from dataclasses import dataclass
from typing import Self

from sagegen_deploy.aws.arguments import EndpointOptions
from sagegen_deploy.aws.client import ApiCall, DeployError, Json, naming
from sagegen_deploy.aws.endpoint.autoscaling import Autoscaling
from sagegen_deploy.aws.endpoint.description import EndpointDescription, read_endpoint
from sagegen_deploy.aws.endpoint.endpoint_config import EndpointConfig, check_ownership


@dataclass(frozen=True)
class DeploymentPlan:
    present: EndpointDescription | None
    scaling: Autoscaling  # as it is now
    prepare: list[ApiCall]  # the model, the config and tags: none is billed
    unscale: list[ApiCall]
    launch: list[ApiCall]
    rescale: list[ApiCall]
    resize: list[ApiCall]

    @classmethod
    def to(cls, config: EndpointConfig) -> Self:
        model, account, name = config.model, config.model.account, config.options.name
        present = None if model.access.offline else read_endpoint(account, name)
        check_ownership(config.options, present)
        now = Autoscaling(name, config.inherited.variant)
        if present:
            now = Autoscaling.read(account, name, now.variant, is_async=config.is_async)
        prepare = model.if_missing(model.create_call) + model.if_missing(config.create_call)
        if present is None or present.status in ("Failed", "Deleting"):
            launch, resets = _creation(config, present), True
        else:
            prepare += _tagging(config, present)
            done = present.heading_for == config.name
            launch = [] if done else [update_endpoint(config.options, present, config.name)]
            resets = not done and config.changes_instance_type(present.heading_for)
        during = now.none() if resets else now
        wanted = config.autoscaling(during, config.options.instances)
        if now.foreign_policies and (resets or wanted.bounds is None):
            raise DeployError(
                f"This update would drop the scaling policies {', '.join(now.foreign_policies)} of {name}, "
                "which sagegen did not make. Keep its instance type and autoscaling, or delete them first."
            )
        resize = _resizing(config, present) if present and not launch else []
        return cls(present, now, prepare, now.calls_to(during), launch, during.calls_to(wanted), resize)

    @property
    def calls(self) -> list[ApiCall]:
        return [*self.prepare, *self.unscale, *self.launch, *self.rescale, *self.resize]


def update_endpoint(options: EndpointOptions, present: EndpointDescription, config_name: str) -> ApiCall:
    params: Json = {"EndpointName": options.name, "EndpointConfigName": config_name}
    fewest, most = options.instances
    # An endpoint that has scaled out must not be cut back to its minimum under load.
    if max(fewest, 1) < present.variant.get("DesiredInstanceCount", 0) <= most:
        params["RetainAllVariantProperties"] = True
    return ApiCall("sagemaker", "UpdateEndpoint", params)


def add_tags(present: EndpointDescription, tags: dict[str, str]) -> ApiCall:
    params = {"ResourceArn": present.response["EndpointArn"], "Tags": naming.tag_list(tags)}
    return ApiCall("sagemaker", "AddTags", params)


def _creation(config: EndpointConfig, present: EndpointDescription | None) -> list[ApiCall]:
    named = {"EndpointName": config.options.name}
    params = {**named, "EndpointConfigName": config.name, "Tags": naming.tag_list(config.endpoint_tags)}
    create = ApiCall("sagemaker", "CreateEndpoint", params)
    failed = present is not None and present.status == "Failed"  # nothing else can be done to it
    return [ApiCall("sagemaker", "DeleteEndpoint", named), create] if failed else [create]


def _tagging(config: EndpointConfig, present: EndpointDescription) -> list[ApiCall]:
    tags = dict(config.endpoint_tags)
    if not present.ours:
        tags[naming.ADOPTED] = present.config
    # With nothing better to go back to, what it serves now is the way back.
    untested = naming.PROVEN not in present.tags and present.config != config.name
    if untested or not naming.is_version_of(config.options.name, present.config):
        tags[naming.PROVEN] = present.config
    changed = {key: value for key, value in tags.items() if present.tags.get(key) != value}
    return [add_tags(present, changed)] if changed else []


def _resizing(config: EndpointConfig, present: EndpointDescription) -> list[ApiCall]:
    """Taking the autoscaling away leaves however many instances it had reached."""
    fewest, most = config.options.instances
    if fewest < most or present.variant.get("DesiredInstanceCount", most) == most:
        return []
    capacity = {"VariantName": config.inherited.variant, "DesiredInstanceCount": most}
    params = {"EndpointName": config.options.name, "DesiredWeightsAndCapacities": [capacity]}
    return [ApiCall("sagemaker", "UpdateEndpointWeightsAndCapacities", params)]
