"""Autoscaling: the calls that take an endpoint from the scaling it has to the scaling it should have."""

from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from typing import Self

from botocore import xform_name

from sagegen_deploy.aws.client import Account, ApiCall, Json, ignoring_missing
from sagegen_deploy.aws.client.cloudwatch import metric
from sagegen_deploy.aws.client.exceptions import ignoring, is_denied
from sagegen_deploy.aws.endpoint.description import is_for_components, mode_of, variant_of

_SERVICE = "application-autoscaling"
_LOAD_POLICY = "sagegen-load"
_WAKE_POLICY = "sagegen-wake"
_VARIANT_LOAD = "SageMakerVariantConcurrentRequestsPerModelHighResolution"
_COMPONENT_LOAD = "SageMakerInferenceComponentConcurrentRequestsPerCopyHighResolution"
_WAKE_ARN = "(the ARN that PutScalingPolicy returns)"


@dataclass(frozen=True)
class Autoscaling:
    """A variant's or a component's scalable target, its policies, and the alarm that wakes it from zero."""

    name: str
    variant: str | None  # None: the copies of the inference component `name`
    is_async: bool = False
    bounds: tuple[int, int] | None = None  # None: a fixed count
    policies: dict[str, Json] = field(default_factory=dict)
    alarm: bool = False
    foreign_alarm: bool = False  # someone else's has the name of the alarm that wakes it
    arn: str | None = field(default=None, compare=False)  # of the scalable target, once it has been read

    @classmethod
    def of(cls, name: str, config: Json) -> Self:
        """Returns no scaling at all, for the endpoint `name` with that config."""
        variant = None if is_for_components(config) else variant_of(config)["VariantName"]
        return cls(name, variant, mode_of(config) == "async")

    def read(self, account: Account) -> Self:
        """Returns the scaling that AWS has now for the same variant or component."""
        target = self._target
        query = {**target, "ResourceIds": [target["ResourceId"]]}
        del query["ResourceId"]
        found = next(account.items(_SERVICE, "DescribeScalableTargets", **query), None)
        scaling = self
        if self.is_async or not self.variant:  # no other can be at zero
            for alarm in account.items("cloudwatch", "DescribeAlarms", AlarmNames=[self.alarm_name]):
                is_ours = alarm.get("AlarmDescription", "").startswith(f"Starts an instance of {self.name} ")
                scaling = replace(self, alarm=is_ours, foreign_alarm=not is_ours)
        if found is None:
            return scaling
        policies = {
            policy["PolicyName"]: {
                key: value
                for key, value in policy.items()
                if key == "PolicyType" or key.endswith("Configuration")
            }
            for policy in account.items(_SERVICE, "DescribeScalingPolicies", **target)
        }
        bounds = (found["MinCapacity"], found["MaxCapacity"])
        return replace(scaling, bounds=bounds, policies=policies, arn=found.get("ScalableTargetARN"))

    def recent_failures(self, account: Account) -> list[str]:
        """Returns a line for each scaling activity of the last day that failed, newest first."""
        since = datetime.now(UTC) - timedelta(days=1)
        lines = []
        for activity in account.items(_SERVICE, "DescribeScalingActivities", **self._target):
            if activity["StartTime"] < since:
                break
            if activity["StatusCode"] in ("Failed", "Unfulfilled"):
                began = activity["StartTime"].isoformat(timespec="seconds")
                lines.append(f"{began} {activity['Description']} {activity.get('StatusMessage', '')}".strip())
        return lines

    def foreign_rules(self, account: Account) -> list[str]:
        """Returns the policies and schedules that sagegen did not make. They would go with the target."""
        rules = self.foreign_policies
        if self.bounds:
            with ignoring(is_denied):  # the policy of earlier releases has no right to list them
                actions = account.items(_SERVICE, "DescribeScheduledActions", **self._target)
                rules += [action["ScheduledActionName"] for action in actions]
        return rules

    def within(self, bounds: tuple[int, int], concurrency: int) -> Self:
        """Returns the scaling for `bounds`, when an instance takes `concurrency` requests at once."""
        fewest, most = bounds
        if fewest == most:
            # sagegen registers no target for a fixed count, so one that is there is the user's.
            return self if self.bounds == bounds else self.none()
        if self.foreign_policies:  # they stay in charge, and sagegen adds none beside them
            return replace(self.none(), bounds=bounds)
        policies = {_LOAD_POLICY: self._load_policy(concurrency)}
        if fewest == 0:  # tracking alone would leave a short queue waiting for ever
            policies[_WAKE_POLICY] = _wake_policy()
        return replace(self, bounds=bounds, policies=policies, alarm=fewest == 0)

    def _load_policy(self, concurrency: int) -> Json:
        """Returns the policy that adds instances when they are three quarters full, and removes idle ones."""
        # An instance takes minutes to start, so another is asked for while the batches still have room.
        tracking: Json = {
            "TargetValue": max(1.0, 0.75 * concurrency),
            "ScaleOutCooldown": 120,
            "ScaleInCooldown": 600,
        }
        if self.is_async:
            backlog = metric("ApproximateBacklogSizePerInstance", {"EndpointName": self.name})
            tracking["CustomizedMetricSpecification"] = backlog | {"Statistic": "Average"}
        else:
            load = _VARIANT_LOAD if self.variant else _COMPONENT_LOAD
            tracking["PredefinedMetricSpecification"] = {"PredefinedMetricType": load}
        return {"PolicyType": "TargetTrackingScaling", "TargetTrackingScalingPolicyConfiguration": tracking}

    @property
    def foreign_policies(self) -> list[str]:
        """The names of the policies that sagegen did not make."""
        return sorted(self.policies.keys() - {_LOAD_POLICY, _WAKE_POLICY})

    @property
    def deregistration(self) -> str:
        """The AWS CLI's command that removes the scalable target, and its policies with it."""
        flags = (f"--{xform_name(key, '-')} {value}" for key, value in self._target.items())
        return f"aws {_SERVICE} deregister-scalable-target {' '.join(flags)}"

    @property
    def _target(self) -> Json:
        """The parameters by which Application Auto Scaling names what is scaled."""
        if self.variant:
            resource = f"endpoint/{self.name}/variant/{self.variant}"
            dimension = "variant:DesiredInstanceCount"
        else:
            resource = f"inference-component/{self.name}"
            dimension = "inference-component:DesiredCopyCount"
        return {
            "ServiceNamespace": "sagemaker",
            "ResourceId": resource,
            "ScalableDimension": f"sagemaker:{dimension}",
        }

    @property
    def alarm_name(self) -> str:
        """The name of the alarm that wakes the endpoint from zero."""
        return f"{_WAKE_POLICY}-{self.name}"

    def none(self) -> Self:
        """Returns the same variant or component with no target, no policies and no alarm."""
        return replace(self, bounds=None, policies={}, alarm=False)

    def calls_to(self, wanted: "Autoscaling") -> list[ApiCall]:
        """Returns the calls that turn this scaling into `wanted`."""
        target = self._target
        calls = []
        if self.alarm and not wanted.alarm:
            calls.append(ApiCall("cloudwatch", "DeleteAlarms", {"AlarmNames": [self.alarm_name]}))
        for name in sorted(self.policies.keys() - wanted.policies.keys() - set(self.foreign_policies)):
            calls.append(ApiCall(_SERVICE, "DeleteScalingPolicy", {**target, "PolicyName": name}))
        if wanted.bounds is None:
            if self.bounds:
                calls.append(ApiCall(_SERVICE, "DeregisterScalableTarget", target))
            return calls
        if wanted.bounds != self.bounds:
            capacity = {"MinCapacity": wanted.bounds[0], "MaxCapacity": wanted.bounds[1]}
            calls.append(ApiCall(_SERVICE, "RegisterScalableTarget", target | capacity))
        # The alarm needs its policy's ARN, which comes from putting the policy.
        needs_alarm = wanted.alarm and not (self.alarm and _WAKE_POLICY in self.policies)
        for name, policy in sorted(wanted.policies.items()):
            if not _covers(self.policies.get(name), policy) or (needs_alarm and name == _WAKE_POLICY):
                calls.append(ApiCall(_SERVICE, "PutScalingPolicy", {**target, "PolicyName": name, **policy}))
        if needs_alarm:
            calls.append(self._wake_alarm())
        return calls

    def _wake_alarm(self) -> ApiCall:
        """Returns the call that creates the alarm for a request which finds no instance."""
        if self.is_async:
            demand = metric("HasBacklogWithoutCapacity", {"EndpointName": self.name})
            statistic = "Average"
            missing_data = "missing"
        else:
            demand = metric("NoCapacityInvocationFailures", {"InferenceComponentName": self.name})
            statistic = "Maximum"
            # Failures are reported only as they happen, and an alarm that stayed on would add copies.
            missing_data = "notBreaching"
        alarm = {
            "AlarmName": self.alarm_name,
            "AlarmDescription": f"Starts an instance of {self.name} when a request finds none.",
            **demand,
            "Statistic": statistic,
            "Period": 60,
            "EvaluationPeriods": 1,
            "Threshold": 1.0,
            "ComparisonOperator": "GreaterThanOrEqualToThreshold",
            "TreatMissingData": missing_data,
            "AlarmActions": [_WAKE_ARN],
        }
        return ApiCall("cloudwatch", "PutMetricAlarm", alarm)


def _wake_policy() -> Json:
    """Returns the policy that adds one instance when its alarm goes off."""
    return {
        "PolicyType": "StepScaling",
        "StepScalingPolicyConfiguration": {
            "AdjustmentType": "ChangeInCapacity",
            "MetricAggregationType": "Average",
            "Cooldown": 300,
            "StepAdjustments": [{"MetricIntervalLowerBound": 0.0, "ScalingAdjustment": 1}],
        },
    }


def apply(account: Account, calls: list[ApiCall]) -> None:
    """Makes the calls of `Autoscaling.calls_to`, giving an alarm the ARN of the policy before it."""
    policy_arn = None
    for call in calls:
        if call.operation == "PutMetricAlarm":
            account.make(ApiCall(call.service, call.operation, call.params | {"AlarmActions": [policy_arn]}))
        elif call.operation.startswith(("Delete", "Deregister")):
            with ignoring_missing():
                account.make(call)
        else:
            policy_arn = account.make(call).get("PolicyARN")


def _covers(present: object, wanted: object) -> bool:
    """Whether `present` holds all that `wanted` does. It may hold more, since AWS adds defaults."""
    if isinstance(present, dict) and isinstance(wanted, dict):
        return all(_covers(present.get(key), value) for key, value in wanted.items())
    return present == wanted
