"""Autoscaling: the calls that take an endpoint from the scaling it has to the scaling it should have."""

from dataclasses import dataclass, field
from typing import Self

from botocore import xform_name

from sagegen_deploy.aws.client import Account, ApiCall, Json, ignoring_missing

_SERVICE = "application-autoscaling"
_LOAD_POLICY = "sagegen-load"
_WAKE_POLICY = "sagegen-wake"
_WAKE_ARN = "(the ARN that PutScalingPolicy returns)"


def _target(name: str, variant: str) -> Json:
    return {
        "ServiceNamespace": "sagemaker",
        "ResourceId": f"endpoint/{name}/variant/{variant}",
        "ScalableDimension": "sagemaker:variant:DesiredInstanceCount",
    }


def deregistration(name: str, variant: str) -> str:
    """The AWS CLI's command that removes the scalable target, and its policies with it."""
    flags = (f"--{xform_name(key, '-')} {value}" for key, value in _target(name, variant).items())
    return f"aws {_SERVICE} deregister-scalable-target {' '.join(flags)}"


def _alarm_name(name: str) -> str:
    return f"{_WAKE_POLICY}-{name}"


@dataclass(frozen=True)
class Autoscaling:
    """A variant's scalable target, its policies, and the alarm that wakes it from zero."""

    name: str
    variant: str
    bounds: tuple[int, int] | None = None  # None: a fixed count
    policies: dict[str, Json] = field(default_factory=dict)
    alarm: bool = False

    @classmethod
    def read(cls, account: Account, name: str, variant: str, *, is_async: bool = False) -> Self:
        """Only an async endpoint may have the alarm."""
        target = _target(name, variant)
        query = {**target, "ResourceIds": [target["ResourceId"]]}
        del query["ResourceId"]
        found = next(account.items(_SERVICE, "DescribeScalableTargets", **query), None)
        watched = {"AlarmNames": [_alarm_name(name)]}
        alarm = is_async and bool(account.client("cloudwatch").describe_alarms(**watched)["MetricAlarms"])
        if found is None:
            return cls(name, variant, alarm=alarm)
        policies = {
            policy["PolicyName"]: {
                key: value
                for key, value in policy.items()
                if key == "PolicyType" or key.endswith("Configuration")
            }
            for policy in account.items(_SERVICE, "DescribeScalingPolicies", **target)
        }
        return cls(name, variant, (found["MinCapacity"], found["MaxCapacity"]), policies, alarm)

    def within(self, bounds: tuple[int, int], *, is_async: bool, concurrency: int) -> "Autoscaling":
        """What it should be for `bounds`. `concurrency` is how many requests an instance takes at once."""
        if bounds[0] == bounds[1]:
            return self.none()
        if self.foreign_policies:  # they stay in charge, and sagegen adds none beside them
            return Autoscaling(self.name, self.variant, bounds)
        metric: Json = {
            "PredefinedMetricSpecification": {
                "PredefinedMetricType": "SageMakerVariantConcurrentRequestsPerModelHighResolution"
            }
        }
        if is_async:
            backlog = _metric(self.name, "ApproximateBacklogSizePerInstance")
            metric = {"CustomizedMetricSpecification": backlog}
        # An instance takes minutes to start, so another is asked for while the batches still have room.
        tracking = {
            "TargetValue": max(1.0, 0.75 * concurrency),
            "ScaleOutCooldown": 120,
            "ScaleInCooldown": 600,
        }
        policies = {
            _LOAD_POLICY: {
                "PolicyType": "TargetTrackingScaling",
                "TargetTrackingScalingPolicyConfiguration": tracking | metric,
            }
        }
        if bounds[0] == 0:  # tracking alone would leave a short queue waiting for ever
            policies[_WAKE_POLICY] = {
                "PolicyType": "StepScaling",
                "StepScalingPolicyConfiguration": {
                    "AdjustmentType": "ChangeInCapacity",
                    "MetricAggregationType": "Average",
                    "Cooldown": 300,
                    "StepAdjustments": [{"MetricIntervalLowerBound": 0.0, "ScalingAdjustment": 1}],
                },
            }
        return Autoscaling(self.name, self.variant, bounds, policies, alarm=bounds[0] == 0)

    @property
    def foreign_policies(self) -> list[str]:
        return sorted(self.policies.keys() - {_LOAD_POLICY, _WAKE_POLICY})

    def none(self) -> "Autoscaling":
        return Autoscaling(self.name, self.variant)

    def calls_to(self, wanted: "Autoscaling") -> list[ApiCall]:
        target, calls = _target(self.name, self.variant), []
        if self.alarm and not wanted.alarm:
            calls.append(ApiCall("cloudwatch", "DeleteAlarms", {"AlarmNames": [_alarm_name(self.name)]}))
        for name in sorted(self.policies.keys() - wanted.policies.keys() - set(self.foreign_policies)):
            calls.append(ApiCall(_SERVICE, "DeleteScalingPolicy", {**target, "PolicyName": name}))
        if wanted.bounds is None:
            return calls + ([ApiCall(_SERVICE, "DeregisterScalableTarget", target)] if self.bounds else [])
        if wanted.bounds != self.bounds:
            capacity = {"MinCapacity": wanted.bounds[0], "MaxCapacity": wanted.bounds[1]}
            calls.append(ApiCall(_SERVICE, "RegisterScalableTarget", target | capacity))
        # The alarm needs its policy's ARN, which comes from putting the policy.
        wake = wanted.alarm and not (self.alarm and _WAKE_POLICY in self.policies)
        for name, policy in sorted(wanted.policies.items()):
            if not _covers(self.policies.get(name), policy) or (wake and name == _WAKE_POLICY):
                calls.append(ApiCall(_SERVICE, "PutScalingPolicy", {**target, "PolicyName": name, **policy}))
        return calls + ([self._wake_alarm()] if wake else [])

    def _wake_alarm(self) -> ApiCall:
        alarm = {
            "AlarmName": _alarm_name(self.name),
            "AlarmDescription": f"Starts an instance of {self.name} when a request waits and none runs.",
            **_metric(self.name, "HasBacklogWithoutCapacity"),
            "Period": 60,
            "EvaluationPeriods": 1,
            "Threshold": 1.0,
            "ComparisonOperator": "GreaterThanOrEqualToThreshold",
            "TreatMissingData": "missing",
            "AlarmActions": [_WAKE_ARN],
        }
        return ApiCall("cloudwatch", "PutMetricAlarm", alarm)


def apply(account: Account, calls: list[ApiCall]) -> None:
    policy_arn = None
    for call in calls:
        if call.operation == "PutMetricAlarm":
            account.make(ApiCall(call.service, call.operation, call.params | {"AlarmActions": [policy_arn]}))
        elif call.operation.startswith(("Delete", "Deregister")):
            with ignoring_missing():
                account.make(call)
        else:
            policy_arn = account.make(call).get("PolicyARN")


def _metric(name: str, metric: str) -> Json:
    return {
        "Namespace": "AWS/SageMaker",
        "MetricName": metric,
        "Dimensions": [{"Name": "EndpointName", "Value": name}],
        "Statistic": "Average",
    }


def _covers(present: object, wanted: object) -> bool:
    """AWS adds defaults to what it was given."""
    if isinstance(present, dict) and isinstance(wanted, dict):
        return all(_covers(present.get(key), value) for key, value in wanted.items())
    return present == wanted
