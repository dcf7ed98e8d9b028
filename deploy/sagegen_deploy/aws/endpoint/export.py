"""`sagegen deploy --export`: a first deployment, and the way to update it, as a CloudFormation stack."""

import json
import shlex
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from sagegen import disk
from sagegen_deploy.aws import cloudformation
from sagegen_deploy.aws.arguments import EndpointOptions
from sagegen_deploy.aws.client import Account, ApiCall, DeployError, Json, leaving, naming
from sagegen_deploy.aws.endpoint import guardrails
from sagegen_deploy.aws.endpoint.deployment_plan import DeploymentPlan
from sagegen_deploy.aws.endpoint.endpoint_config import new_version
from sagegen_deploy.aws.endpoint.versions import Version
from sagegen_deploy.terminal import console

_Names = dict[str, Callable[[str], str]]  # by property: from sagegen's name to the stack's


class Export:
    def __init__(self, given: Json, path: Path, *, dry_run: bool = False, force: bool = False) -> None:
        """Refuses what a template cannot hold, before any upload. `force` allows replacing any file."""
        if given.get("model") is None:
            raise DeployError("--export needs MODEL, since it takes nothing from a running endpoint.")
        options, self.path = EndpointOptions.parse(**given), path
        if options.adopt or options.test_body is not None:
            flag = "--adopt" if options.adopt else "--test-body"
            raise DeployError(f"{flag} does not apply with --export: a stack adopts and tests nothing.")
        if path.is_dir():
            raise DeployError(f"{path} is a folder. Give the template's own name, such as demo.json.")
        if not dry_run and not force:
            _check_replaceable(path, options.name)
        options, self.model, version = new_version(options, dry_run=dry_run, export=True)
        self.template = cloudformation.template(_calls(self.model.account, options, version))

    def run(self) -> None:
        """The file appears only once the bundle that it names is there."""
        model = self.model
        undo = f"To remove it, if no stack uses it:\n  {model.delete_command}"
        with leaving(lambda: f"{model.stored()} {undo}"):
            model.upload()
            with disk.replacing(self.path) as draft:
                draft.write_text(f"{json.dumps(self.template, indent=2)}\n")
        console.print(
            f"{model.stored()} To create or update the endpoint:\n  aws cloudformation deploy --stack-name "
            f"sagegen-{model.owner} --template-file {shlex.quote(str(self.path))} {model.account.flags}"
        )


def _check_replaceable(path: Path, name: str) -> None:
    """Only an earlier export for the same endpoint is replaced."""
    if disk.is_stream(path) or not path.exists() or path.stat().st_size == 0:
        return
    if cloudformation.exported_endpoint(path.read_bytes()) != name:
        raise DeployError(
            f"{path} exists, and is not a template of {name} as sagegen wrote it. Give another --output, or "
            "--force to replace it."
        )


def _calls(account: Account, options: EndpointOptions, version: Version) -> list[ApiCall]:
    """Apart from the endpoint and its component, nothing has a name or a tag that sagegen looks for."""
    name, updates = options.name, _updates(options, version)
    guarded = any("DeploymentConfig" in call.params for call in updates)
    calls = DeploymentPlan.to(account, options, version, first=True).calls
    calls += [*(guardrails.alarms(name, version) if guarded else ()), *updates]

    def stacked(*content: object) -> str:
        return f"{naming.stem(name)}-s{naming.fingerprint(content)[1:]}"

    # A stack calls UpdateEndpoint when any of its parameters changes, and SageMaker then wants a new config.
    model, config = stacked(version.model["ModelName"]), stacked(version.config_name, updates[0].params)
    # An alarm that is changed keeps its state, and one that has gone off would block the update that mends.
    watched = naming.version_id(model if version.component else config)
    guards = {alarm: f"stack-{alarm}-{watched}" for alarm in guardrails.names(name)}
    names: _Names = {
        "ModelName": lambda _: model,
        "EndpointConfigName": lambda _: config,
        "AlarmName": lambda alarm: guards.get(alarm, f"stack-{alarm}"),
        "PolicyName": lambda policy: f"stack-{policy}",
    }
    return [replace(call, params=_renamed(call.params, names)) for call in calls]


def _updates(options: EndpointOptions, version: Version) -> list[ApiCall]:
    """How later versions are to arrive: the endpoint's update, and then its component's."""
    fewest, most = options.instances
    # SageMaker may refuse guardrails to these, and a stack could not go on unguarded as `deploy` does.
    doubtful = version.mode == "serverless" or (version.component and fewest < 2)
    wanted = not doubtful or options.alarms or options.gradual
    guards = guardrails.deployment_config(options, version, max(1, fewest)) if wanted else {}
    endpoint: Json = {"EndpointName": options.name}
    # One that has scaled out must not be cut back, and an async one at zero must start the new version.
    if version.component or 0 < fewest < most:
        endpoint["RetainAllVariantProperties"] = True
    if not version.component:
        return [ApiCall("sagemaker", "UpdateEndpoint", endpoint | guards)]
    return [
        ApiCall("sagemaker", "UpdateEndpoint", endpoint),
        ApiCall("sagemaker", "UpdateInferenceComponent", {"InferenceComponentName": options.name, **guards}),
    ]


def _renamed(value: Any, names: _Names, key: str = "") -> Any:
    if key in names:
        return names[key](value)
    if key == "Environment":  # the user's own words
        return value
    if key == "Dimensions":
        return [each | {"Value": _renamed(each["Value"], names, each["Name"])} for each in value]
    if key == "Tags":
        return [tag | {"Key": naming.STACK} if tag["Key"] == naming.OWNER else tag for tag in value]
    if isinstance(value, dict):
        return {inner: _renamed(each, names, inner) for inner, each in value.items()}
    if isinstance(value, list):
        return [_renamed(each, names) for each in value]
    return value
