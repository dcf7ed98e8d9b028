"""The calls between an endpoint as it is and its blueprint.

They are derived from what AWS has now, and never from a memory of earlier steps. So a dry run prints what
a real run would do, and a rerun after an interruption does only what is left.
"""

from dataclasses import dataclass
from typing import Self

from sagegen_deploy.aws.client import naming
from sagegen_deploy.aws.client.account import Call, Json
from sagegen_deploy.aws.client.exceptions import DeployError
from sagegen_deploy.aws.endpoint import description as state
from sagegen_deploy.aws.endpoint.autoscaling import Scaling
from sagegen_deploy.aws.endpoint.description import State
from sagegen_deploy.aws.endpoint.endpoint_config import Blueprint, check_ownership


@dataclass(frozen=True)
class Steps:
    present: State | None
    scaling: Scaling  # as it is now
    prepare: list[Call]  # the model, the config and tags: none is billed
    unscale: list[Call]
    launch: list[Call]
    rescale: list[Call]
    resize: list[Call]

    @classmethod
    def to(cls, blueprint: Blueprint) -> Self:
        release, name = blueprint.release, blueprint.name
        present = None if release.site.offline else state.read(blueprint.account, name)
        check_ownership(blueprint.options, present)
        now = Scaling(name, blueprint.variant)
        if present:
            now = Scaling.read(blueprint.account, name, blueprint.variant, queued=blueprint.queued)
        prepare = release.lacking(release.model, blueprint.config)
        if present is None or present.status in ("Failed", "Deleting"):
            launch, resets = _creation(blueprint, present), True
        else:
            prepare += _tagging(blueprint, present)
            done = present.heading_for == blueprint.config_name
            launch = [] if done else [update(blueprint, present, blueprint.config_name)]
            # SageMaker refuses to change the instance type of a scalable target.
            resets = not done and (
                state.instance_type_of(blueprint.account, present.heading_for)
                != release.placement.instance_type
            )
        during = now.none() if resets else now
        wanted = blueprint.scaling(during, blueprint.options.instances)
        if now.foreign_policies and (resets or wanted.bounds is None):
            raise DeployError(
                f"This update would drop the scaling policies {', '.join(now.foreign_policies)} of {name}, "
                "which sagegen did not make. Keep its instance type and autoscaling, or delete them first."
            )
        resize = _resizing(blueprint, present) if present and not launch else []
        return cls(present, now, prepare, now.calls_to(during), launch, during.calls_to(wanted), resize)

    @property
    def calls(self) -> list[Call]:
        return [*self.prepare, *self.unscale, *self.launch, *self.rescale, *self.resize]


def update(blueprint: Blueprint, present: State, config: str) -> Call:
    params: Json = {"EndpointName": blueprint.name, "EndpointConfigName": config}
    fewest, most = blueprint.options.instances
    # An endpoint that has scaled out must not be cut back to its minimum under load.
    if max(fewest, 1) < present.variant.get("DesiredInstanceCount", 0) <= most:
        params["RetainAllVariantProperties"] = True
    return Call("sagemaker", "UpdateEndpoint", params)


def add_tags(present: State, tags: dict[str, str]) -> Call:
    params = {"ResourceArn": present.endpoint["EndpointArn"], "Tags": naming.tag_list(tags)}
    return Call("sagemaker", "AddTags", params)


def _creation(blueprint: Blueprint, present: State | None) -> list[Call]:
    named = {"EndpointName": blueprint.name}
    params = {**named, "EndpointConfigName": blueprint.config_name, "Tags": naming.tag_list(blueprint.tags)}
    create = Call("sagemaker", "CreateEndpoint", params)
    failed = present is not None and present.status == "Failed"  # nothing else can be done to it
    return [Call("sagemaker", "DeleteEndpoint", named), create] if failed else [create]


def _tagging(blueprint: Blueprint, present: State) -> list[Call]:
    tags = dict(blueprint.tags)
    if not present.ours:
        tags[naming.ADOPTED] = present.config
    # With nothing better to go back to, what it serves now is the way back.
    untested = naming.PROVEN not in present.tags and present.config != blueprint.config_name
    if untested or not naming.is_version_of(blueprint.name, present.config):
        tags[naming.PROVEN] = present.config
    changed = {key: value for key, value in tags.items() if present.tags.get(key) != value}
    return [add_tags(present, changed)] if changed else []


def _resizing(blueprint: Blueprint, present: State) -> list[Call]:
    """Taking the autoscaling away leaves however many instances it had reached."""
    fewest, most = blueprint.options.instances
    if fewest < most or present.variant.get("DesiredInstanceCount", most) == most:
        return []
    capacity = {"VariantName": blueprint.variant, "DesiredInstanceCount": most}
    params = {"EndpointName": blueprint.name, "DesiredWeightsAndCapacities": [capacity]}
    return [Call("sagemaker", "UpdateEndpointWeightsAndCapacities", params)]
