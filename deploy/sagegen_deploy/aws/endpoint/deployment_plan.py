"""The calls that take an endpoint to its spec: CreateEndpoint or UpdateEndpoint, and those around it.

They are derived from what AWS has now, and never from a memory of earlier steps. So a dry run prints what
a real run would do, and a rerun after an interruption does only what is left.
"""

from dataclasses import dataclass, replace
from typing import Self

from sagegen_deploy.aws.client import Account, ApiCall, DeployError, Json, naming
from sagegen_deploy.aws.client.formats import TAGS_FORMAT
from sagegen_deploy.aws.endpoint import guardrails, spare_capacity
from sagegen_deploy.aws.endpoint.autoscaling import Autoscaling
from sagegen_deploy.aws.endpoint.description import (
    EndpointDescription,
    check_changeable,
    read_endpoint,
)
from sagegen_deploy.aws.endpoint.spare_capacity import changes_instance_type
from sagegen_deploy.aws.endpoint.spec import EndpointSpec

DELETE_COMPONENT = "DeleteInferenceComponent"


@dataclass(frozen=True, kw_only=True)
class DeploymentPlan:
    """The calls of a deployment, in groups that are made in this order."""

    present: EndpointDescription | None
    scaling: Autoscaling  # as it is now
    prepare: list[ApiCall]  # create the model and the config, and tag the endpoint: none is billed
    alarms: list[ApiCall]  # create the alarms that guard the launch
    unscale: list[ApiCall]  # take the autoscaling away, where it would stand in the launch's way
    launch: list[ApiCall]  # create or update the endpoint and its component
    rescale: list[ApiCall]  # give it the autoscaling that it should have
    resize: list[ApiCall]  # set a fixed number of instances

    @classmethod
    def to(cls, account: Account, spec: EndpointSpec, *, assume_absent: bool = False) -> Self:
        """Plans the calls that `spec` still needs. With `assume_absent` it asks AWS nothing."""
        version = spec.version
        present = None if assume_absent else read_endpoint(account, spec.name)
        check_ownership(present, adopts=spec.adopts)
        scaling = Autoscaling.of(spec.name, version.config)
        # Even for a new endpoint, the name of the alarm that wakes it may be taken.
        if present or (not assume_absent and spec.instances.fewest == 0):
            scaling = scaling.read(account)
        prepare = [
            ApiCall("sagemaker", f"Create{kind}", params)
            for kind, params in (("Model", version.model), ("EndpointConfig", version.config))
            if assume_absent or not account.describe(kind, params[f"{kind}Name"])
        ]
        if present is None or present.status in ("Failed", "Deleting"):
            launch = _creation_calls(spec, present)
            resets_scaling = True
        else:
            prepare += _tagging_calls(spec, present)
            launch = update_calls(account, spec, present)
            resets_scaling = bool(launch) and changes_instance_type(account, version, present.heading_for)
            if present.component_status == "Failed":  # its scaling goes with it
                resets_scaling = not scaling.foreign_rules(account)

        during_launch = scaling.none() if resets_scaling else scaling
        wanted = during_launch.within(spec.instances, version.concurrency)
        _check_scaling(account, scaling, wanted, deregisters=resets_scaling or wanted.bounds is None)
        alarms = []
        if any(map(guardrails.is_guarded, launch)):
            guardrails.check_names(account, spec.name)
            alarms = guardrails.alarms(spec.name, version)
        resize = []
        # An update of the config alone would keep a component's count, and so would one of the component.
        if present and (not launch or present.component):
            resize = _resizing_calls(spec, present)
        if present:
            spare_capacity.check(account, spec, present, [*launch, *resize])
        return cls(
            present=present,
            scaling=scaling,
            prepare=prepare,
            alarms=alarms,
            unscale=scaling.calls_to(during_launch),
            launch=launch,
            rescale=during_launch.calls_to(wanted),
            resize=resize,
        )

    @property
    def calls(self) -> list[ApiCall]:
        """All of the calls, in their order."""
        return [*self.prepare, *self.alarms, *self.unscale, *self.launch, *self.rescale, *self.resize]


def check_ownership(present: EndpointDescription | None, *, adopts: bool) -> None:
    """Raises DeployError for an endpoint that is not sagegen's, unless the deployment can adopt it."""
    check_changeable(present)
    if present is None or present.ours or present.status == "Deleting":
        return
    if not adopts:
        raise DeployError(
            f"The endpoint {present.name} exists and is not sagegen's. Choose another --name, or give "
            "--adopt to move it onto sagegen; its present config is kept as the way back."
        )
    if present.status != "InService":
        raise DeployError(
            f"{present.name} is {present.status}; only an endpoint that is InService can be adopted."
        )


def _check_scaling(account: Account, now: Autoscaling, wanted: Autoscaling, *, deregisters: bool) -> None:
    """Refuses a change of scaling that would destroy what sagegen did not make."""
    rules = now.foreign_rules(account) if deregisters else []
    if rules:
        raise DeployError(
            f"This update would drop the scaling policies or schedules {', '.join(rules)} of {now.name}, "
            "which sagegen did not make. Keep its instance type and autoscaling, or delete them first."
        )
    if wanted.alarm and now.foreign_alarm:
        raise DeployError(
            f"Scaling to zero would replace the alarm {now.alarm_name}, which sagegen did not make. Give "
            "that alarm another name."
        )


def update_calls(account: Account, spec: EndpointSpec, present: EndpointDescription) -> list[ApiCall]:
    """Returns the calls that take an endpoint that exists to the spec's version."""
    version = spec.version
    calls = []
    if present.heading_for != version.config_name or present.is_mixed:
        calls.append(_endpoint_update(account, spec, present))
    if version.component and not present.component:
        calls.append(_component_creation(spec))
    elif present.component_status == "Failed":  # SageMaker refuses to update it
        calls += component_replacement(spec)
    elif version.component and present.version != version.name:
        calls.append(_component_update(spec, present))
    return calls


def component_replacement(spec: EndpointSpec) -> list[ApiCall]:
    """Returns the calls that delete the endpoint's component, and create it again with the spec's version."""
    return [
        ApiCall("sagemaker", DELETE_COMPONENT, {"InferenceComponentName": spec.name}),
        _component_creation(spec),
    ]


def add_tags(present: EndpointDescription, tags: dict[str, str]) -> ApiCall:
    """Returns the call that puts `tags` on the endpoint."""
    params = {"ResourceArn": present.response["EndpointArn"], "Tags": naming.tag_list(tags)}
    return ApiCall("sagemaker", "AddTags", params)


def _endpoint_tags(spec: EndpointSpec) -> dict[str, str]:
    """Returns the tags that the endpoint should have: the user's, and sagegen's record of it."""
    tags = spec.tags | {naming.OWNER: spec.name, naming.FORMAT: str(TAGS_FORMAT)}
    if spec.version.mode != "serverless":
        tags[naming.INSTANCES] = str(spec.instances)
    if spec.version.component:
        tags[naming.COMPONENT] = spec.name
    return tags


def _creation_calls(spec: EndpointSpec, present: EndpointDescription | None) -> list[ApiCall]:
    """Returns the calls that create the endpoint and any component, after deleting one that has failed."""
    calls = []
    if present and present.status == "Failed":  # nothing else can be done to it
        calls.append(ApiCall("sagemaker", "DeleteEndpoint", {"EndpointName": spec.name}))
    params = {
        "EndpointName": spec.name,
        "EndpointConfigName": spec.version.config_name,
        "Tags": naming.tag_list(_endpoint_tags(spec)),
    }
    calls.append(ApiCall("sagemaker", "CreateEndpoint", params))
    if spec.version.component:
        calls.append(_component_creation(spec))
    return calls


def _endpoint_update(account: Account, spec: EndpointSpec, present: EndpointDescription) -> ApiCall:
    """Returns the UpdateEndpoint call that moves the endpoint to the version's config."""
    version = spec.version
    params: Json = {"EndpointName": spec.name, "EndpointConfigName": version.config_name}
    count = version.variant.get("InitialInstanceCount", 0)
    # Under load, an endpoint must not be cut back to its minimum, or to what an earlier version had.
    is_within_bounds = spec.instances.first <= present.count <= spec.instances.most
    if version.component or (count != present.count and is_within_bounds):
        params["RetainAllVariantProperties"] = True
        count = present.count
    call = ApiCall("sagemaker", "UpdateEndpoint", params)
    if version.component:
        return call
    lacks_second_fleet = spare_capacity.shortage(account, spec, present, call) is not None
    must_roll = present.is_mixed or (lacks_second_fleet and not spec.rollout.canary)
    return replace(call, params=params | guardrails.deployment_config(spec, count, must_roll=must_roll))


def _component_creation(spec: EndpointSpec) -> ApiCall:
    """Returns the call that creates the inference component which runs the version's model."""
    params = {
        "InferenceComponentName": spec.name,
        "EndpointName": spec.name,
        "VariantName": spec.version.variant["VariantName"],
        "Specification": spec.version.component,
        "RuntimeConfig": {"CopyCount": spec.instances.first},
        "Tags": naming.tag_list(spec.tags | {naming.OWNER: spec.name}),
    }
    return ApiCall("sagemaker", "CreateInferenceComponent", params)


def _component_update(spec: EndpointSpec, present: EndpointDescription) -> ApiCall:
    """Returns the call that moves the endpoint's inference component to the version's model."""
    params: Json = {"InferenceComponentName": spec.name, "Specification": spec.version.component}
    if not present.count:  # with no copy to start, any model would pass
        params["RuntimeConfig"] = {"CopyCount": 1}
    params |= guardrails.deployment_config(spec, present.count)
    return ApiCall("sagemaker", "UpdateInferenceComponent", params)


def _tagging_calls(spec: EndpointSpec, present: EndpointDescription) -> list[ApiCall]:
    """Returns the call that brings a running endpoint's tags up to date, if any differs."""
    tags = _endpoint_tags(spec)
    if not present.ours:
        tags[naming.ADOPTED] = present.config
    serving = present.version
    if serving:  # with nothing better to go back to, what it serves now is the way back
        untested = not present.proven and serving != spec.version.name
        if untested or not naming.is_version_of(spec.name, serving):
            tags[naming.PROVEN] = serving
    current = present.tags
    if present.ours:  # an earlier release wrote no format, and may have left no room for another tag
        current = {naming.FORMAT: "1"} | current
    changed = {key: value for key, value in tags.items() if current.get(key) != value}
    return [add_tags(present, changed)] if changed else []


def _resizing_calls(spec: EndpointSpec, present: EndpointDescription) -> list[ApiCall]:
    """Returns the call that sets a fixed count, if the endpoint has another.

    Taking the autoscaling away leaves however many instances it had reached.
    """
    fewest, most = spec.instances
    running = present.component or "DesiredInstanceCount" in present.variant
    if fewest < most or not running or present.count == most or present.status == "Failed":
        return []
    if present.component:
        params: Json = {"InferenceComponentName": spec.name, "DesiredRuntimeConfig": {"CopyCount": most}}
        return [ApiCall("sagemaker", "UpdateInferenceComponentRuntimeConfig", params)]
    capacity = {"VariantName": present.variant["VariantName"], "DesiredInstanceCount": most}
    params = {"EndpointName": spec.name, "DesiredWeightsAndCapacities": [capacity]}
    return [ApiCall("sagemaker", "UpdateEndpointWeightsAndCapacities", params)]
