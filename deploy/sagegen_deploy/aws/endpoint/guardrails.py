"""SageMaker's deployment guardrails: how an update shifts traffic, and the alarms that roll it back."""

from dataclasses import replace

from sagegen_deploy.aws.client import Account, ApiCall, DeployError, Json
from sagegen_deploy.aws.client.cloudwatch import metric
from sagegen_deploy.aws.client.exceptions import ignoring, is_denied
from sagegen_deploy.aws.endpoint.spec import EndpointSpec
from sagegen_deploy.aws.endpoint.versions import Version

BAKE_SECONDS = 180  # a minute's metrics take up to two more to reach their alarm
_ROLLING_PERCENT = 25
# By the alarm's name: its metric, its statistic, and the value within a minute that trips it.
_ALARMS = {
    "sagegen-5xx": ("Invocation5XXErrors", "Average", 0.05),
    # This counts time-outs too, and refusals, as when callers ask for an adapter that is gone.
    "sagegen-errors": ("InvocationModelErrors", "Average", 0.5),
}
# An async endpoint lacks that metric. It reports its failures, but not as a share of its requests.
_ASYNC_ALARMS = _ALARMS | {"sagegen-errors": ("InvocationFailures", "Sum", 5.0)}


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
    watches = _ALARMS
    dimensions = {"EndpointName": name, "VariantName": version.variant["VariantName"]}
    if version.component:
        dimensions = {"InferenceComponentName": name}
    elif version.mode == "async":
        watches = _ASYNC_ALARMS
    else:
        dimensions["EndpointConfigName"] = version.config_name
    calls = []
    for kind, (watched, statistic, threshold) in watches.items():
        alarm = {
            "AlarmName": f"{kind}-{name}",
            "AlarmDescription": _description(name),
            **metric(watched, dimensions),
            "Statistic": statistic,
            "Threshold": threshold,
            "Period": 60,
            "EvaluationPeriods": 1,
            "ComparisonOperator": "GreaterThanOrEqualToThreshold",
            "TreatMissingData": "notBreaching",
        }
        calls.append(ApiCall("cloudwatch", "PutMetricAlarm", alarm))
    return calls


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


def deployment_config(spec: EndpointSpec, count: int, *, must_roll: bool = False) -> Json:
    """Returns the parameters that pace and guard an update to `count` instances or copies.

    With none, SageMaker starts a whole second fleet. `must_roll` asks for steps even where no flag does.
    """
    rollout = spec.rollout
    is_watched = rollout.alarms != "off"
    if rollout.gradual_flag and count < 2:
        raise DeployError(
            f"{rollout.gradual_flag} moves traffic to some instances before the others, and {spec.name} "
            "would have only one. Give --min-instances 2 or more, or leave that flag out."
        )
    pause = BAKE_SECONDS if is_watched else 0
    if spec.version.component and (is_watched or count > 1):  # which has no other way to be watched
        policy = _rolling_policy("COPY_COUNT", count, rollout.canary or _ROLLING_PERCENT, pause)
    elif (rollout.rolling or must_roll) and count > 1:
        policy = _rolling_policy("INSTANCE_COUNT", count, _ROLLING_PERCENT, pause)
    elif is_watched:
        policy = _blue_green_policy(rollout.canary)
    else:
        return {}
    if is_watched:
        policy["AutoRollbackConfiguration"] = {"Alarms": [{"AlarmName": alarm} for alarm in names(spec.name)]}
    return {"DeploymentConfig": policy}


def is_guarded(call: ApiCall) -> bool:
    """Whether `call` is an update that alarms watch."""
    return "AutoRollbackConfiguration" in call.params.get("DeploymentConfig", {})


def step_of(call: ApiCall) -> int | None:
    """Returns how many instances or copies a rolling update replaces at a time. None for any other call."""
    rolling = call.params.get("DeploymentConfig", {}).get("RollingUpdatePolicy")
    return int(rolling["MaximumBatchSize"]["Value"]) if rolling else None


def unguarded(call: ApiCall) -> ApiCall:
    """Returns `call` with no alarms. A rolling update keeps its steps, or it would need a second fleet."""
    if step_of(call) is None:
        return all_at_once(call)
    steps = call.params["DeploymentConfig"]["RollingUpdatePolicy"] | {"WaitIntervalInSeconds": 0}
    return replace(call, params=call.params | {"DeploymentConfig": {"RollingUpdatePolicy": steps}})


def all_at_once(call: ApiCall) -> ApiCall:
    """Returns `call` with no alarms and no steps."""
    params = {key: value for key, value in call.params.items() if key != "DeploymentConfig"}
    return replace(call, params=params)


def _rolling_policy(unit: str, count: int, percent: int, pause: int) -> Json:
    """Returns the policy that replaces `percent` of `count` instances, or copies, at a time."""
    batch = {"Type": unit, "Value": max(1, count * percent // 100)}
    # SageMaker's own rollback would otherwise start the whole old fleet at once.
    steps = {"MaximumBatchSize": batch, "RollbackMaximumBatchSize": batch, "WaitIntervalInSeconds": pause}
    return {"RollingUpdatePolicy": steps}


def _blue_green_policy(canary_percent: int) -> Json:
    """Returns the policy that starts a whole new fleet, and moves traffic to it at once or after a canary."""
    routing: Json = {"Type": "ALL_AT_ONCE", "WaitIntervalInSeconds": BAKE_SECONDS}
    if canary_percent:
        routing |= {"Type": "CANARY", "CanarySize": {"Type": "CAPACITY_PERCENT", "Value": canary_percent}}
    # AWS's guide is unclear about which of the two waits watches the whole new fleet, so both do.
    blue_green = {"TrafficRoutingConfiguration": routing, "TerminationWaitInSeconds": BAKE_SECONDS}
    return {"BlueGreenUpdatePolicy": blue_green}
