"""SageMaker's deployment guardrails: how an update shifts traffic, and the alarms that roll it back."""

from sagegen_deploy.aws.client import Account, ApiCall, DeployError, Json
from sagegen_deploy.aws.client.cloudwatch import metric
from sagegen_deploy.aws.client.exceptions import ignoring, is_denied
from sagegen_deploy.aws.endpoint.spec import EndpointSpec
from sagegen_deploy.aws.endpoint.versions import Version

BAKE_SECONDS = 180  # a minute's metrics take up to two more to reach their alarm
_ROLLING_PERCENT = 25
# By the alarm's name: its metric, and the share of a minute's requests that trips it.
_ALARMS = {
    "sagegen-5xx": ("Invocation5XXErrors", 0.05),
    # This counts time-outs too, and refusals, as when callers ask for an adapter that is gone.
    "sagegen-errors": ("InvocationModelErrors", 0.5),
}


def names(name: str) -> list[str]:
    """Returns the names of the alarms that guard an update of the endpoint `name`."""
    return [f"{kind}-{name}" for kind in _ALARMS]


def _description(name: str) -> str:
    """Returns the alarms' description, which also tells sagegen's from any other of the same name."""
    return f"Rolls back an update of {name} when requests fail."


def alarms(name: str, version: Version) -> list[ApiCall]:
    """Returns the calls that create the alarms for an update of the endpoint `name` to `version`.

    They watch the new version alone where SageMaker can, so that a failing one can be replaced.
    """
    dimensions = {"InferenceComponentName": name}
    if not version.component:
        dimensions = {
            "EndpointName": name,
            "VariantName": version.variant["VariantName"],
            "EndpointConfigName": version.config_name,
        }
    rule = {
        "AlarmDescription": _description(name),
        "Statistic": "Average",
        "Period": 60,
        "EvaluationPeriods": 1,
        "ComparisonOperator": "GreaterThanOrEqualToThreshold",
        "TreatMissingData": "notBreaching",
    }
    watches = (
        {"AlarmName": alarm, **metric(watched, dimensions), "Threshold": share, **rule}
        for alarm, (watched, share) in zip(names(name), _ALARMS.values(), strict=True)
    )
    return [ApiCall("cloudwatch", "PutMetricAlarm", watch) for watch in watches]


def remove_alarms(account: Account, name: str) -> list[str]:
    """Deletes the alarms that sagegen made for an update, and returns their names."""
    found = account.items("cloudwatch", "DescribeAlarms", AlarmNames=names(name))
    ours = [alarm["AlarmName"] for alarm in found if alarm.get("AlarmDescription") == _description(name)]
    if ours:
        account.client("cloudwatch").delete_alarms(AlarmNames=ours)
    return ours


def check_names(account: Account, name: str) -> None:
    """Refuses an update whose alarms would replace someone else's."""
    with ignoring(is_denied):  # then the update has no alarms
        for alarm in account.items("cloudwatch", "DescribeAlarms", AlarmNames=names(name)):
            if alarm.get("AlarmDescription") != _description(name):
                raise DeployError(
                    f"This update would replace the alarm {alarm['AlarmName']}, which sagegen did not make. "
                    "Give that alarm another name, or deploy with --no-alarms."
                )


def deployment_config(spec: EndpointSpec, count: int) -> Json:
    """Returns the parameters that guard an update of an endpoint or a component to `count` instances."""
    rollout = spec.rollout
    if rollout.alarms == "off":
        return {}
    if rollout.gradual_flag and count < 2:
        raise DeployError(
            f"{rollout.gradual_flag} moves traffic to some instances before the others, and {spec.name} "
            "would have only one. Give --min-instances 2 or more, or leave that flag out."
        )
    if spec.version.component:  # which has no other way
        policy = _rolling_policy("COPY_COUNT", count, rollout.canary or _ROLLING_PERCENT)
    elif rollout.rolling:
        policy = _rolling_policy("INSTANCE_COUNT", count, _ROLLING_PERCENT)
    else:
        policy = _blue_green_policy(rollout.canary)
    watched = {"Alarms": [{"AlarmName": alarm} for alarm in names(spec.name)]}
    return {"DeploymentConfig": policy | {"AutoRollbackConfiguration": watched}}


def _rolling_policy(unit: str, count: int, percent: int) -> Json:
    """Returns the policy that replaces `percent` of `count` instances, or copies, at a time."""
    batch = {"Type": unit, "Value": max(1, count * percent // 100)}
    return {"RollingUpdatePolicy": {"MaximumBatchSize": batch, "WaitIntervalInSeconds": BAKE_SECONDS}}


def _blue_green_policy(canary_percent: int) -> Json:
    """Returns the policy that starts a whole new fleet, and moves traffic to it at once or after a canary."""
    routing: Json = {"Type": "ALL_AT_ONCE", "WaitIntervalInSeconds": 0}
    if canary_percent:
        canary = {"Type": "CAPACITY_PERCENT", "Value": canary_percent}
        routing = {"Type": "CANARY", "CanarySize": canary, "WaitIntervalInSeconds": BAKE_SECONDS}
    blue_green = {"TrafficRoutingConfiguration": routing, "TerminationWaitInSeconds": BAKE_SECONDS}
    return {"BlueGreenUpdatePolicy": blue_green}
