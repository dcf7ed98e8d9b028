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
from sagegen_deploy.aws.endpoint.decide import decide_export
from sagegen_deploy.aws.endpoint.deployment_plan import DeploymentPlan
from sagegen_deploy.aws.endpoint.spec import EndpointSpec
from sagegen_deploy.terminal import console

_Names = dict[str, Callable[[str], str]]  # by property: from sagegen's name to the stack's


class Export:
    def __init__(self, given: Json, path: Path, *, dry_run: bool = False, force: bool = False) -> None:
        """Refuses what a template cannot hold, before any upload. `force` allows replacing any file."""
        if given.get("model") is None:
            raise DeployError("--export needs MODEL, since it takes nothing from a running endpoint.")
        options = EndpointOptions.parse(**given)
        if options.adopt or options.test_body is not None:
            flag = "--adopt" if options.adopt else "--test-body"
            raise DeployError(f"{flag} does not apply with --export: a stack adopts and tests nothing.")
        if path.is_dir():
            raise DeployError(f"{path} is a folder. Give the template's own name, such as demo.json.")
        if not dry_run and not force:
            _check_replaceable(path, options.name)
        account = Account(options.region, options.profile)
        spec = decide_export(account, options, dry_run=dry_run)
        assert spec.model  # an export always has MODEL
        self.path = path
        self.upload = spec.model.upload
        self.template = cloudformation.template(_stack_calls(account, spec))

    def run(self) -> None:
        """Uploads the bundle, and then writes the template, which appears only once its bundle is there."""
        upload = self.upload
        upload.check()
        stored = upload.describe_leftovers()
        with leaving(lambda: f"{stored} To remove it, if no stack uses it:\n  {upload.delete_command}"):
            upload.run()
            with disk.replacing(self.path) as draft:
                draft.write_text(f"{json.dumps(self.template, indent=2)}\n")
        console.print(
            f"{stored} To create or update the endpoint:\n  aws cloudformation deploy --stack-name "
            f"sagegen-{upload.owner} --template-file {shlex.quote(str(self.path))} {upload.account.flags}"
        )


def _check_replaceable(path: Path, name: str) -> None:
    """Raises DeployError if `path` holds anything but an unedited export for the endpoint `name`."""
    if disk.is_stream(path) or not path.exists() or path.stat().st_size == 0:
        return
    if cloudformation.exported_endpoint(path.read_bytes()) != name:
        raise DeployError(
            f"{path} exists, and is not a template of {name} as sagegen wrote it. Give another --output, or "
            "--force to replace it."
        )


def _stack_calls(account: Account, spec: EndpointSpec) -> list[ApiCall]:
    """Returns the calls that a stack stands for: a first deployment, its alarms, and its later updates.

    Apart from the endpoint and its component, nothing has a name or a tag that sagegen looks for.
    """
    name = spec.name
    version = spec.version
    updates = _update_calls(spec)
    calls = DeploymentPlan.to(account, spec, assume_absent=True).calls
    if any(map(guardrails.is_guarded, updates)):
        calls += guardrails.alarms(name, version)
    calls = [_with_tags(call, spec.tags) for call in calls] + updates

    def stack_name(*content: object) -> str:
        """Returns a name that follows `content`, and that sagegen does not take for one of its versions."""
        return f"{naming.stem(name)}-s{naming.fingerprint(content)[1:]}"

    # A stack calls UpdateEndpoint when any of its parameters changes, and SageMaker then wants a new config.
    model = stack_name(version.model["ModelName"])
    config = stack_name(version.config_name, updates[0].params)
    # An alarm that is changed keeps its state, and one that has gone off would block the update that mends.
    watched_name = model if version.component else config
    watched = naming.version_id(watched_name)
    guards = {alarm: f"stack-{alarm}-{watched}" for alarm in guardrails.names(name)}
    names: _Names = {
        "ModelName": lambda _: model,
        "EndpointConfigName": lambda _: config,
        "AlarmName": lambda alarm: guards.get(alarm, f"stack-{alarm}"),
        "PolicyName": lambda policy: f"stack-{policy}",
    }
    return [replace(call, params=_renamed(call.params, names)) for call in calls]


def _with_tags(call: ApiCall, tags: dict[str, str]) -> ApiCall:
    """Returns `call` with the user's tags if it makes an alarm. SageMaker's calls have them already."""
    if call.operation != "PutMetricAlarm" or not tags:
        return call
    return replace(call, params=call.params | {"Tags": naming.tag_list(tags)})


def _update_calls(spec: EndpointSpec) -> list[ApiCall]:
    """Returns the calls by which later versions are to arrive: the endpoint's, and then its component's."""
    version = spec.version
    fewest, most = spec.instances
    # SageMaker may refuse guardrails to these, and a stack could not go on unguarded as `deploy` does.
    may_be_refused = version.mode == "serverless" or (version.component and fewest < 2)
    guards = {}
    if not may_be_refused or spec.rollout.alarms == "required":
        guards = guardrails.deployment_config(spec, spec.instances.first)
    endpoint: Json = {"EndpointName": spec.name}
    # One that has scaled out must not be cut back, and an async one at zero must start the new version.
    if version.component or 0 < fewest < most:
        endpoint["RetainAllVariantProperties"] = True
    if not version.component:
        return [ApiCall("sagemaker", "UpdateEndpoint", endpoint | guards)]
    return [
        ApiCall("sagemaker", "UpdateEndpoint", endpoint),
        ApiCall("sagemaker", "UpdateInferenceComponent", {"InferenceComponentName": spec.name, **guards}),
    ]


def _renamed(value: Any, names: _Names, key: str = "") -> Any:
    """Returns `value`, which a call has under `key`, with the stack's names and tag in place of ours."""
    if key in names:
        return names[key](value)
    if key == "Environment":  # the user's own words
        return value
    if key == "Dimensions":
        return [pair | {"Value": _renamed(pair["Value"], names, pair["Name"])} for pair in value]
    if key == "Tags":
        return [tag | {"Key": naming.STACK} if tag["Key"] == naming.OWNER else tag for tag in value]
    if isinstance(value, dict):
        return {inner: _renamed(item, names, inner) for inner, item in value.items()}
    if isinstance(value, list):
        return [_renamed(item, names) for item in value]
    return value
