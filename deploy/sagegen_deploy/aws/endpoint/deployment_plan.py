"""The calls that take an endpoint to a version: CreateEndpoint or UpdateEndpoint, and those around it.

They are derived from what AWS has now, and never from a memory of earlier steps. So a dry run prints what
a real run would do, and a rerun after an interruption does only what is left.
"""

from dataclasses import dataclass, replace
from typing import Self

from sagegen_deploy.aws.arguments import EndpointOptions
from sagegen_deploy.aws.client import Account, ApiCall, DeployError, Json, naming
from sagegen_deploy.aws.endpoint import guardrails
from sagegen_deploy.aws.endpoint.autoscaling import Autoscaling
from sagegen_deploy.aws.endpoint.description import (
    EndpointDescription,
    hardware_of,
    read_endpoint,
    refuse_a_stacks,
    variant_of,
)
from sagegen_deploy.aws.endpoint.versions import Version


@dataclass(frozen=True)
class DeploymentPlan:
    present: EndpointDescription | None
    scaling: Autoscaling  # as it is now
    prepare: list[ApiCall]  # the model, the config and tags: none is billed
    alarms: list[ApiCall]
    unscale: list[ApiCall]
    launch: list[ApiCall]
    rescale: list[ApiCall]
    resize: list[ApiCall]

    @classmethod
    def to(cls, account: Account, options: EndpointOptions, version: Version, *, first: bool = False) -> Self:
        """`first` asks AWS nothing, and plans a first deployment."""
        name = options.name
        present = None if first else read_endpoint(account, name)
        check_ownership(options, present)
        now = Autoscaling.of(name, version.config)
        if present or (not first and options.instances[0] == 0):  # the alarm that wakes it may be taken
            now = now.read(account)
        prepare = [
            ApiCall("sagemaker", f"Create{kind}", params)
            for kind, params in (("Model", version.model), ("EndpointConfig", version.config))
            if first or not account.describe(kind, params[f"{kind}Name"])
        ]
        if present is None or present.status in ("Failed", "Deleting"):
            launch, resets = _creation(options, version, present), True
        else:
            prepare += _tagging(options, version, present)
            launch = updates(options, version, present)
            resets = bool(launch) and changes_instance_type(account, version, present.heading_for)
        during = now.none() if resets else now
        wanted = during.within(options.instances, version.concurrency)
        _check_scaling(account, now, wanted, deregisters=resets or wanted.bounds is None)
        alarms = []
        if any("DeploymentConfig" in call.params for call in launch):
            guardrails.check_names(account, name)
            alarms = guardrails.alarms(name, version)
        # An update of the config alone would keep a component's count, and so would one of the component.
        resize = _resizing(options, present) if present and (not launch or present.component) else []
        return cls(
            present, now, prepare, alarms, now.calls_to(during), launch, during.calls_to(wanted), resize
        )

    @property
    def calls(self) -> list[ApiCall]:
        return [*self.prepare, *self.alarms, *self.unscale, *self.launch, *self.rescale, *self.resize]


def check_ownership(options: EndpointOptions, present: EndpointDescription | None) -> None:
    refuse_a_stacks(present)
    if present is None or present.ours or present.status == "Deleting":
        return
    if not options.adopt:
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
    if deregisters and (rules := now.foreign_rules(account)):
        raise DeployError(
            f"This update would drop the scaling policies or schedules {', '.join(rules)} of {now.name}, "
            "which sagegen did not make. Keep its instance type and autoscaling, or delete them first."
        )
    if wanted.alarm and now.foreign_alarm:
        raise DeployError(
            f"Scaling to zero would replace the alarm {now.alarm_name}, which sagegen did not make. Give "
            "that alarm another name."
        )


def changes_instance_type(account: Account, version: Version, other_config: str) -> bool:
    """SageMaker refuses that to an endpoint that is a scalable target."""
    other = variant_of(account.describe("EndpointConfig", other_config))
    return hardware_of(other) != hardware_of(version.variant)


def updates(options: EndpointOptions, version: Version, present: EndpointDescription) -> list[ApiCall]:
    """What takes an endpoint that exists to `version`."""
    calls, (fewest, most) = [], options.instances
    if present.heading_for != version.config_name:
        params: Json = {"EndpointName": options.name, "EndpointConfigName": version.config_name}
        count = version.variant.get("InitialInstanceCount", 0)
        # Under load, an endpoint must not be cut back to its minimum, or to what an earlier version had.
        if version.component or (count != present.count and max(fewest, 1) <= present.count <= most):
            params["RetainAllVariantProperties"], count = True, present.count
        if not version.component:
            params |= guardrails.deployment_config(options, version, count)
        calls.append(ApiCall("sagemaker", "UpdateEndpoint", params))
    if version.component and not present.component:
        calls.append(_component_creation(options, version))
    elif version.component and (present.version != version.name or present.component_status == "Failed"):
        params = {"InferenceComponentName": options.name, "Specification": version.component}
        if not present.count:  # with no copy to start, any model would pass
            params["RuntimeConfig"] = {"CopyCount": 1}
        params |= guardrails.deployment_config(options, version, present.count)
        calls.append(ApiCall("sagemaker", "UpdateInferenceComponent", params))
    return calls


def unguarded(call: ApiCall) -> ApiCall:
    return replace(
        call, params={key: value for key, value in call.params.items() if key != "DeploymentConfig"}
    )


def add_tags(present: EndpointDescription, tags: dict[str, str]) -> ApiCall:
    params = {"ResourceArn": present.response["EndpointArn"], "Tags": naming.tag_list(tags)}
    return ApiCall("sagemaker", "AddTags", params)


def _endpoint_tags(options: EndpointOptions, version: Version) -> dict[str, str]:
    tags = options.tags | {naming.OWNER: options.name}
    if version.mode != "serverless":
        tags[naming.INSTANCES] = "{}-{}".format(*options.instances)
    return tags | ({naming.COMPONENT: options.name} if version.component else {})


def _creation(
    options: EndpointOptions, version: Version, present: EndpointDescription | None
) -> list[ApiCall]:
    named = {"EndpointName": options.name}
    tags = naming.tag_list(_endpoint_tags(options, version))
    calls = [
        ApiCall(
            "sagemaker", "CreateEndpoint", {**named, "EndpointConfigName": version.config_name, "Tags": tags}
        )
    ]
    if present and present.status == "Failed":  # nothing else can be done to it
        calls.insert(0, ApiCall("sagemaker", "DeleteEndpoint", named))
    return calls + ([_component_creation(options, version)] if version.component else [])


def _component_creation(options: EndpointOptions, version: Version) -> ApiCall:
    params = {
        "InferenceComponentName": options.name,
        "EndpointName": options.name,
        "VariantName": version.variant["VariantName"],
        "Specification": version.component,
        "RuntimeConfig": {"CopyCount": max(1, options.instances[0])},
        "Tags": naming.tag_list(options.tags | {naming.OWNER: options.name}),
    }
    return ApiCall("sagemaker", "CreateInferenceComponent", params)


def _tagging(options: EndpointOptions, version: Version, present: EndpointDescription) -> list[ApiCall]:
    tags = _endpoint_tags(options, version)
    if not present.ours:
        tags[naming.ADOPTED] = present.config
    # With nothing better to go back to, what it serves now is the way back.
    if serving := present.version:
        untested = not present.proven and serving != version.name
        if untested or not naming.is_version_of(options.name, serving):
            tags[naming.PROVEN] = serving
    changed = {key: value for key, value in tags.items() if present.tags.get(key) != value}
    return [add_tags(present, changed)] if changed else []


def _resizing(options: EndpointOptions, present: EndpointDescription) -> list[ApiCall]:
    """Taking the autoscaling away leaves however many instances it had reached."""
    fewest, most = options.instances
    running = present.component or "DesiredInstanceCount" in present.variant
    if fewest < most or not running or present.count == most or present.status == "Failed":
        return []
    if present.component:
        params: Json = {"InferenceComponentName": options.name, "DesiredRuntimeConfig": {"CopyCount": most}}
        return [ApiCall("sagemaker", "UpdateInferenceComponentRuntimeConfig", params)]
    capacity = {"VariantName": present.variant["VariantName"], "DesiredInstanceCount": most}
    params = {"EndpointName": options.name, "DesiredWeightsAndCapacities": [capacity]}
    return [ApiCall("sagemaker", "UpdateEndpointWeightsAndCapacities", params)]
