"""API calls as a CloudFormation template of the same resources.

A resource's properties are its call's parameters. A model and a config are named for their content, so a
stack update makes the new ones, moves the endpoint to them, and then deletes the old ones.
"""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from sagegen.errors import quote
from sagegen_deploy.aws.client import ApiCall, DeployError, Json, naming

_DESCRIPTION = "A SageMaker endpoint, written by `sagegen deploy --export cloudformation`."
_TYPES = {
    "CreateModel": "AWS::SageMaker::Model",
    "CreateEndpointConfig": "AWS::SageMaker::EndpointConfig",
    "CreateEndpoint": "AWS::SageMaker::Endpoint",
    "UpdateEndpoint": "AWS::SageMaker::Endpoint",
    "CreateInferenceComponent": "AWS::SageMaker::InferenceComponent",
    "UpdateInferenceComponent": "AWS::SageMaker::InferenceComponent",
    "RegisterScalableTarget": "AWS::ApplicationAutoScaling::ScalableTarget",
    "PutScalingPolicy": "AWS::ApplicationAutoScaling::ScalingPolicy",
    "PutMetricAlarm": "AWS::CloudWatch::Alarm",
}
# What the API has and CloudFormation's schemas lack, as the ends of paths. A test keeps this exact.
_LACKING = (
    ".AcceleratorPartitionLayouts", ".AcceleratorPartitionType", ".AcceleratorType",
    ".AdditionalModelDataSources", ".Containers.ContainerMetricsConfig",
    ".PrimaryContainer.ContainerMetricsConfig", ".S3DataSource.ETag", ".S3DataSource.ManifestEtag",
    ".S3DataSource.ManifestS3Uri", ".Specification.InstanceType",
    ".Specifications.BaseInferenceComponentName", ".TracingConfig",
)  # fmt: skip
# The properties by which one resource names another, with that one's kind.
_REFERENCES = {f"{kind}Name": kind for kind in ("Model", "EndpointConfig", "Endpoint", "Alarm")}
_SCALED = {"endpoint": "Endpoint", "inference-component": "InferenceComponent"}  # how a ResourceId starts
_CALLED = ("Endpoint", "InferenceComponent")  # what a caller must name
_ONE_A_STACK = ("Model", "EndpointConfig", "ScalableTarget", *_CALLED)


@dataclass
class _Resource:
    type: str
    properties: Json

    @property
    def kind(self) -> str:
        return self.type.rpartition("::")[2]

    @property
    def name(self) -> str:
        """Unique within its kind."""
        key = {"ScalableTarget": "ResourceId", "ScalingPolicy": "PolicyName"}.get(self.kind)
        return str(self.properties[key or f"{self.kind}Name"])

    @property
    def logical_id(self) -> str:
        """The same in every export for the same name, or an update would create it beside itself."""
        if self.kind in _ONE_A_STACK:
            return self.kind
        words = re.findall("[A-Za-z0-9]+", self.name)
        return self.kind + "".join(word[0].upper() + word[1:] for word in words)

    def needs(self) -> Iterator[tuple[str, str]]:
        """The kind and name of what must be made before it, and deleted after it.

        An alarm's dimensions do not count: the alarm must watch a new config before the update to it starts.
        """
        yield from _references(self.properties)
        if self.kind == "ScalingPolicy":
            yield "ScalableTarget", self.properties["ResourceId"]
        elif self.kind == "ScalableTarget":
            scaled, name, *_ = self.name.split("/")
            yield _SCALED[scaled], name


def template(calls: Sequence[ApiCall]) -> Json:
    """An update among `calls` says how a resource is to be updated later. Raises DeployError."""
    resources: dict[tuple[str, str], _Resource] = {}
    step_policy = None
    for call in calls:
        if call.operation not in _TYPES:
            raise DeployError(f"A CloudFormation template cannot make the call {call.operation}.")
        resource = _Resource(_TYPES[call.operation], _properties(call))
        if call.params.get("PolicyType") == "StepScaling":
            step_policy = resource.logical_id
        if actions := resource.properties.get("AlarmActions"):
            resource.properties["AlarmActions"] = [_action(each, step_policy) for each in actions]
        key = (resource.kind, resource.name)
        if call.operation.startswith("Update") and key not in resources:
            raise DeployError(f"A template cannot update {resource.name}, which it does not create.")
        resources.setdefault(key, resource).properties |= resource.properties

    declared: Json = {}
    for resource in resources.values():
        if resource.logical_id in declared:
            raise DeployError(f"{resource.name} and another {resource.kind} cannot be in one template.")
        needed = {resources[key].logical_id for key in resource.needs() if key in resources}
        after = sorted(needed - {resource.logical_id})
        declared[resource.logical_id] = {
            "Type": resource.type,
            **({"DependsOn": after} if after else {}),
            "Properties": resource.properties,
        }
    written = {
        "AWSTemplateFormatVersion": "2010-09-09",
        "Description": _DESCRIPTION,
        "Resources": declared,
        "Outputs": {f"{kind}Name": {"Value": name} for kind, name in resources if kind in _CALLED},
    }
    return written | {"Metadata": _seal(written)}


def exported_endpoint(content: bytes) -> str | None:
    """The endpoint's name, if `content` is a template that sagegen wrote and nobody has edited."""
    try:
        written = dict(json.loads(content))
        seal = written.pop("Metadata", None)  # which earlier releases did not write
        is_unedited = seal in (None, _seal(written))
        if written["Description"] == _DESCRIPTION and is_unedited:
            return str(written["Outputs"]["EndpointName"]["Value"])
    except (ValueError, LookupError, TypeError, RecursionError):
        return None
    return None


def _seal(written: Json) -> Json:
    """By which a later export sees that the template has been edited."""
    return {"SagegenFingerprint": naming.fingerprint(written)}


def _properties(call: ApiCall) -> Json:
    return {key: _value(value, f"{call.operation}.{key}") for key, value in call.params.items()}


def _value(value: object, path: str) -> object:
    if path.endswith(_LACKING) and ".Environment." not in path:
        raise DeployError(f"CloudFormation has no property for {path}. Deploy this without --export.")
    if isinstance(value, dict):
        for key in value.keys() & {"Ref", "Condition"}:
            raise DeployError(f"CloudFormation would take {path}.{key} for a function. Rename it.")
        return {key: _value(each, f"{path}.{key}") for key, each in value.items()}
    if isinstance(value, list):
        return [_value(each, path) for each in value]
    return _text(value, path) if isinstance(value, str) else value


def _text(text: str, path: str) -> object:
    if "{{resolve:" in text:  # found even in the result of a function, so nothing escapes it
        raise DeployError(
            f"{path} holds '{{{{resolve:', which CloudFormation would replace by a parameter or a "
            "secret. Put the text in a setting or a file of --code, which go into the bundle."
        )
    # In one piece, ${NAME} looks like a forgotten Fn::Sub to cfn-lint, and like a variable to Terraform.
    pieces = re.split(r"(?<=[${])(?=\{)", text)
    return {"Fn::Join": ["", pieces]} if len(pieces) > 1 else text


def _action(action: str, step_policy: str | None) -> object:
    """What is no ARN stands for that of the step policy before it, which exists only once it is made."""
    if action.startswith("arn:"):
        return action
    if step_policy is None:
        raise DeployError(f"The alarm's action {quote(action)} is no ARN, and follows no step policy.")
    return {"Ref": step_policy}


def _references(value: object) -> Iterator[tuple[str, str]]:
    if isinstance(value, list):
        for each in value:
            yield from _references(each)
    elif isinstance(value, dict):
        for key, each in value.items():
            if key in _REFERENCES and isinstance(each, str):
                yield _REFERENCES[key], each
            elif key != "Environment":
                yield from _references(each)
