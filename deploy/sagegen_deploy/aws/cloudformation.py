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
    """One resource of a template, such as an AWS::SageMaker::Model."""

    type: str
    properties: Json

    @property
    def kind(self) -> str:
        """The last part of its type, such as Model."""
        return self.type.rpartition("::")[2]

    @property
    def name(self) -> str:
        """Its name on AWS, which is unique within its kind."""
        key = {"ScalableTarget": "ResourceId", "ScalingPolicy": "PolicyName"}.get(self.kind)
        return str(self.properties[key or f"{self.kind}Name"])

    @property
    def logical_id(self) -> str:
        """Its key in the template. That is the same in every export, or an update would make a second."""
        if self.kind in _ONE_A_STACK:
            return self.kind
        words = re.findall("[A-Za-z0-9]+", self.name)
        return self.kind + "".join(word[0].upper() + word[1:] for word in words)

    def needs(self) -> Iterator[tuple[str, str]]:
        """Yields the kind and name of what must be made before it, and deleted after it.

        An alarm's dimensions do not count: the alarm must watch a new config before the update to it starts.
        """
        yield from _references(self.properties)
        if self.kind == "ScalingPolicy":
            yield "ScalableTarget", self.properties["ResourceId"]
        elif self.kind == "ScalableTarget":
            scaled, name, *_ = self.name.split("/")
            yield _SCALED[scaled], name


def template(calls: Sequence[ApiCall]) -> Json:
    """Returns the template that creates what `calls` do. Raises DeployError for what a template cannot hold.

    An update among `calls` says how a resource is to be updated later.
    """
    resources = _resources(calls)
    written = {
        "AWSTemplateFormatVersion": "2010-09-09",
        "Description": _DESCRIPTION,
        "Resources": _declarations(resources),
        "Outputs": {f"{kind}Name": {"Value": name} for kind, name in resources if kind in _CALLED},
    }
    return written | {"Metadata": _seal(written)}


def _resources(calls: Sequence[ApiCall]) -> dict[tuple[str, str], _Resource]:
    """Returns the resources that `calls` make, by kind and name. An update adds to its resource."""
    resources: dict[tuple[str, str], _Resource] = {}
    step_policy = None
    for call in calls:
        if call.operation not in _TYPES:
            raise DeployError(f"A CloudFormation template cannot make the call {call.operation}.")
        resource = _Resource(_TYPES[call.operation], _properties(call))
        if call.params.get("PolicyType") == "StepScaling":
            step_policy = resource.logical_id
        actions = resource.properties.get("AlarmActions")
        if actions:
            resource.properties["AlarmActions"] = [_action(action, step_policy) for action in actions]
        key = (resource.kind, resource.name)
        if call.operation.startswith("Update") and key not in resources:
            raise DeployError(f"A template cannot update {resource.name}, which it does not create.")
        resources.setdefault(key, resource).properties |= resource.properties
    return resources


def _declarations(resources: dict[tuple[str, str], _Resource]) -> Json:
    """Returns the template's Resources: each resource by its logical id, with those that it depends on."""
    declared: Json = {}
    for resource in resources.values():
        if resource.logical_id in declared:
            raise DeployError(f"{resource.name} and another {resource.kind} cannot be in one template.")
        needed = {resources[key].logical_id for key in resource.needs() if key in resources}
        after = sorted(needed - {resource.logical_id})
        declaration: Json = {"Type": resource.type}
        if after:
            declaration["DependsOn"] = after
        declared[resource.logical_id] = declaration | {"Properties": resource.properties}
    return declared


def exported_endpoint(content: bytes) -> str | None:
    """Returns the endpoint's name, if `content` is a template that sagegen wrote and nobody has edited."""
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
    """Returns the metadata by which a later export sees that the template has been edited."""
    return {"SagegenFingerprint": naming.fingerprint(written)}


def _properties(call: ApiCall) -> Json:
    """Returns a call's parameters as a resource's properties."""
    return {key: _value(value, f"{call.operation}.{key}") for key, value in call.params.items()}


def _value(value: object, path: str) -> object:
    """Returns the parameter at `path` as a template holds it. Raises DeployError if none can."""
    if path.endswith(_LACKING) and ".Environment." not in path:
        raise DeployError(f"CloudFormation has no property for {path}. Deploy this without --export.")
    if isinstance(value, dict):
        reserved = value.keys() & {"Ref", "Condition"}
        if reserved:
            raise DeployError(f"CloudFormation would take {path}.{min(reserved)} for a function. Rename it.")
        return {key: _value(item, f"{path}.{key}") for key, item in value.items()}
    if isinstance(value, list):
        return [_value(item, path) for item in value]
    return _text(value, path) if isinstance(value, str) else value


def _text(text: str, path: str) -> object:
    """Returns `text` in a form that CloudFormation leaves as it is. Raises DeployError if there is none."""
    if "{{resolve:" in text:  # found even in the result of a function, so nothing escapes it
        raise DeployError(
            f"{path} holds '{{{{resolve:', which CloudFormation would replace by a parameter or a "
            "secret. Put the text in a setting or a file of --code, which go into the bundle."
        )
    # In one piece, ${NAME} looks like a forgotten Fn::Sub to cfn-lint, and like a variable to Terraform.
    pieces = re.split(r"(?<=[${])(?=\{)", text)
    return {"Fn::Join": ["", pieces]} if len(pieces) > 1 else text


def _action(action: str, step_policy: str | None) -> object:
    """Returns an alarm's action. One that is no ARN becomes a reference to the step policy before it."""
    if action.startswith("arn:"):
        return action
    if step_policy is None:
        raise DeployError(f"The alarm's action {quote(action)} is no ARN, and follows no step policy.")
    return {"Ref": step_policy}


def _references(value: object) -> Iterator[tuple[str, str]]:
    """Yields the kind and name of each resource that the properties `value` name."""
    if isinstance(value, list):
        for item in value:
            yield from _references(item)
    elif isinstance(value, dict):
        for key, item in value.items():
            if key in _REFERENCES and isinstance(item, str):
                yield _REFERENCES[key], item
            elif key != "Environment":
                yield from _references(item)
