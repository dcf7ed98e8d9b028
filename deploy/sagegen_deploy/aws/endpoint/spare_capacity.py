"""The instances that an update needs beside those that run, and whether the account's quota has them."""

from sagegen_deploy.aws.client import Account, ApiCall, DeployError
from sagegen_deploy.aws.endpoint.description import EndpointDescription, hardware_of, variant_of
from sagegen_deploy.aws.endpoint.guardrails import step_of
from sagegen_deploy.aws.endpoint.spec import EndpointSpec
from sagegen_deploy.aws.endpoint.versions import Version


def changes_instance_type(account: Account, version: Version, other_config: str) -> bool:
    """Whether `version` has other hardware than a config. SageMaker refuses that move while it autoscales."""
    other = variant_of(account.describe("EndpointConfig", other_config))
    return hardware_of(other) != hardware_of(version.variant)


def peak_instances(account: Account, spec: EndpointSpec, present: EndpointDescription, call: ApiCall) -> int:
    """Returns the most instances of the version's type that the endpoint has while `call` is carried out."""
    params = call.params
    if call.operation == "UpdateInferenceComponent":
        return present.count + (step_of(call) or max(1, present.count))
    if call.operation == "UpdateEndpointWeightsAndCapacities":
        return spec.instances.most
    if call.operation != "UpdateEndpoint":
        return 0
    running = int(present.variant.get("DesiredInstanceCount", 0))
    count = running
    if not params.get("RetainAllVariantProperties"):
        count = spec.version.variant.get("InitialInstanceCount", 0)
    if changes_instance_type(account, spec.version, present.config):
        return count
    return max(count, running + (step_of(call) or count))


def check(account: Account, spec: EndpointSpec, present: EndpointDescription, calls: list[ApiCall]) -> None:
    """Raises DeployError if one of `calls` needs more instances than the endpoint may have."""
    for call in calls:
        problem = shortage(account, spec, present, call)
        if problem:
            raise DeployError(problem)


def shortage(account: Account, spec: EndpointSpec, present: EndpointDescription, call: ApiCall) -> str | None:
    """Returns why there are too few instances for `call`, with the ways out, or None if there are enough."""
    name = spec.name
    types = spec.version.instance_types
    peak = peak_instances(account, spec, present, call)
    if not peak:
        return None
    need = f"Nothing was changed. This change of {name} needs {peak} x {types[0]}"
    if call.operation == "UpdateEndpointWeightsAndCapacities":
        return None if spec.quotas.allows(types, peak) else f"{need}. {spec.quotas.shortage(types, peak)}"
    need += " for a while, since new instances start before old ones end."
    if not spec.quotas.allows(types, peak):
        way_out = f"Or accept a pause: run `sagegen delete {name} {account.flags}`, and deploy again."
        if spec.version.component and spec.instances.fewest == 0:
            way_out = f"Or run this again when {name} has scaled to zero."
        return f"{need} {spec.quotas.shortage(types, peak)}\n{way_out}"
    if call.operation == "UpdateInferenceComponent":
        ceiling = spec.version.variant["ManagedInstanceScaling"]["MaxInstanceCount"]
        if peak > ceiling:
            return (
                f"{need} Its ceiling is {ceiling}. To raise that, run `sagegen deploy --name {name} "
                f"--max-instances {spec.instances.most} {account.flags}`."
            )
    return None
