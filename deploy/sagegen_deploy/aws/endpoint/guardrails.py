"""SageMaker's deployment guardrails: how an update shifts traffic, and the alarms that roll it back."""

from sagegen_deploy.aws.arguments import EndpointOptions
from sagegen_deploy.aws.client import Account, ApiCall, DeployError, Json
from sagegen_deploy.aws.client.cloudwatch import metric
from sagegen_deploy.aws.client.exceptions import ignoring, is_denied
from sagegen_deploy.aws.endpoint.versions import Version

BAKE_SECONDS = 180  # a minute's metrics take up to two more to reach their alarm
# By the alarm's name: its metric, and the share of a minute's requests that trips it.
_ALARMS = {
    "sagegen-5xx": ("Invocation5XXErrors", 0.05),
    # This counts time-outs too, and refusals, as when callers ask for an adapter that is gone.
    "sagegen-errors": ("InvocationModelErrors", 0.5),
}


def names(name: str) -> list[str]:
    return [f"{kind}-{name}" for kind in _ALARMS]


def _description(name: str) -> str:
    """It also tells sagegen's alarms from any other of the same name."""
    return f"Rolls back an update of {name} when requests fail."


def alarms(name: str, version: Version) -> list[ApiCall]:
    """They watch the new version alone where SageMaker can, so that a failing one can be replaced."""
    dimensions = {"InferenceComponentName": name}
    if not version.component:
        variant, config = version.variant["VariantName"], version.config_name
        dimensions = {"EndpointName": name, "VariantName": variant, "EndpointConfigName": config}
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


def deployment_config(options: EndpointOptions, version: Version, count: int) -> Json:
    """For UpdateEndpoint or UpdateInferenceComponent. `count` is of the new instances, or copies."""
    if options.alarms is False:
        return {}
    if options.gradual and count < 2:
        raise DeployError(
            f"{options.gradual} moves traffic to some instances before the others, and {options.name} "
            "would have only one. Give --min-instances 2 or more, or leave that flag out."
        )
    watched = {"Alarms": [{"AlarmName": alarm} for alarm in names(options.name)]}
    policy: Json
    if version.component or options.rolling:  # a component has no other way
        size = max(1, count * (options.canary or 25) // 100)
        batch = {"Type": "COPY_COUNT" if version.component else "INSTANCE_COUNT", "Value": size}
        policy = {"RollingUpdatePolicy": {"MaximumBatchSize": batch, "WaitIntervalInSeconds": BAKE_SECONDS}}
    else:
        routing: Json = {"Type": "ALL_AT_ONCE", "WaitIntervalInSeconds": 0}
        if options.canary:
            canary = {"Type": "CAPACITY_PERCENT", "Value": options.canary}
            routing = {"Type": "CANARY", "CanarySize": canary, "WaitIntervalInSeconds": BAKE_SECONDS}
        blue_green = {"TrafficRoutingConfiguration": routing, "TerminationWaitInSeconds": BAKE_SECONDS}
        policy = {"BlueGreenUpdatePolicy": blue_green}
    return {"DeploymentConfig": policy | {"AutoRollbackConfiguration": watched}}
