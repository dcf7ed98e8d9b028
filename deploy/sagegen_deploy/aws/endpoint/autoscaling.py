"""Autoscaling: the calls that take an endpoint from the scaling it has to the scaling it should have."""

from dataclasses import dataclass, field, replace
from typing import Self

from botocore import xform_name

from sagegen_deploy.aws.client import Account, ApiCall, Json, ignoring_missing
from sagegen_deploy.aws.client.cloudwatch import metric
from sagegen_deploy.aws.client.exceptions import ignoring, is_denied
from sagegen_deploy.aws.endpoint.description import is_for_components, mode_of, variant_of

_SERVICE = "application-autoscaling"
_LOAD_POLICY = "sagegen-load"
_WAKE_POLICY = "sagegen-wake"
_LOADS = {  # by whether a variant is scaled
    True: "SageMakerVariantConcurrentRequestsPerModelHighResolution",
    False: "SageMakerInferenceComponentConcurrentRequestsPerCopyHighResolution",
}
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

    @classmethod
    def of(cls, name: str, config: Json) -> Self:
        """No scaling, for the endpoint `name` with that config."""
        variant = None if is_for_components(config) else variant_of(config)["VariantName"]
        return cls(name, variant, mode_of(config) == "async")

    def read(self, account: Account) -> Self:
        """The scaling that AWS has now."""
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
        return replace(scaling, bounds=(found["MinCapacity"], found["MaxCapacity"]), policies=policies)

    def foreign_rules(self, account: Account) -> list[str]:
        """The policies and scheduled actions that sagegen did not make. They would go with the target."""
        rules = self.foreign_policies
        if self.bounds:
            with ignoring(is_denied):  # the policy of earlier releases has no right to list them
                actions = account.items(_SERVICE, "DescribeScheduledActions", **self._target)
                rules += [action["ScheduledActionName"] for action in actions]
        return rules

    def within(self, bounds: tuple[int, int], concurrency: int) -> Self:
        """What it should be for `bounds`. `concurrency` is how many requests an instance takes at once."""
        if bounds[0] == bounds[1]:
            # sagegen registers no target for a fixed count, so one that is there is the user's.
            return self if self.bounds == bounds else self.none()
        if self.foreign_policies:  # they stay in charge, and sagegen adds none beside them
            return replace(self.none(), bounds=bounds)
        load: Json = {"PredefinedMetricSpecification": {"PredefinedMetricType": _LOADS[bool(self.variant)]}}
        if self.is_async:
            backlog = metric("ApproximateBacklogSizePerInstance", {"EndpointName": self.name})
            load = {"CustomizedMetricSpecification": backlog | {"Statistic": "Average"}}
        # An instance takes minutes to start, so another is asked for while the batches still have room.
        tracking = {
            "TargetValue": max(1.0, 0.75 * concurrency),
            "ScaleOutCooldown": 120,
            "ScaleInCooldown": 600,
        }
        policies = {
            _LOAD_POLICY: {
                "PolicyType": "TargetTrackingScaling",
                "TargetTrackingScalingPolicyConfiguration": tracking | load,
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
        return replace(self, bounds=bounds, policies=policies, alarm=bounds[0] == 0)

    @property
    def foreign_policies(self) -> list[str]:
        return sorted(self.policies.keys() - {_LOAD_POLICY, _WAKE_POLICY})

    @property
    def deregistration(self) -> str:
        """The AWS CLI's command that removes the scalable target, and its policies with it."""
        flags = (f"--{xform_name(key, '-')} {value}" for key, value in self._target.items())
        return f"aws {_SERVICE} deregister-scalable-target {' '.join(flags)}"

    @property
    def _target(self) -> Json:
        resource, dimension = f"inference-component/{self.name}", "inference-component:DesiredCopyCount"
        if self.variant:
            resource, dimension = (
                f"endpoint/{self.name}/variant/{self.variant}",
                "variant:DesiredInstanceCount",
            )
        return {
            "ServiceNamespace": "sagemaker",
            "ResourceId": resource,
            "ScalableDimension": f"sagemaker:{dimension}",
        }

    @property
    def alarm_name(self) -> str:
        return f"{_WAKE_POLICY}-{self.name}"

    def none(self) -> Self:
        return replace(self, bounds=None, policies={}, alarm=False)

    def calls_to(self, wanted: "Autoscaling") -> list[ApiCall]:
        target, calls = self._target, []
        if self.alarm and not wanted.alarm:
            calls.append(ApiCall("cloudwatch", "DeleteAlarms", {"AlarmNames": [self.alarm_name]}))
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
        wanting = metric("NoCapacityInvocationFailures", {"InferenceComponentName": self.name})
        if self.is_async:
            wanting = metric("HasBacklogWithoutCapacity", {"EndpointName": self.name})
        alarm = {
            "AlarmName": self.alarm_name,
            "AlarmDescription": f"Starts an instance of {self.name} when a request finds none.",
            **wanting,
            "Statistic": "Average" if self.is_async else "Maximum",
            "Period": 60,
            "EvaluationPeriods": 1,
            "Threshold": 1.0,
            "ComparisonOperator": "GreaterThanOrEqualToThreshold",
            # Failures are reported only as they happen, and an alarm that stayed on would add copies.
            "TreatMissingData": "missing" if self.is_async else "notBreaching",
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


def _covers(present: object, wanted: object) -> bool:
    """AWS adds defaults to what it was given."""
    if isinstance(present, dict) and isinstance(wanted, dict):
        return all(_covers(present.get(key), value) for key, value in wanted.items())
    return present == wanted
