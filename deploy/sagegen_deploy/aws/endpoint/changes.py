"""What an update changes and removes, in words, for the user to read before it starts."""

import json
from collections.abc import Iterator

from sagegen_deploy.aws.arguments import EndpointOptions
from sagegen_deploy.aws.client import Account, DeployError, Json, naming
from sagegen_deploy.aws.endpoint.adapters import adapters_of
from sagegen_deploy.aws.endpoint.description import (
    EndpointDescription,
    container_of,
    hardware_of,
    model_data_of,
)
from sagegen_deploy.aws.endpoint.versions import KEPT, Version
from sagegen_deploy.terminal import console, harmless


def announce(
    account: Account, present: EndpointDescription, options: EndpointOptions, new: Version, kept: list[str]
) -> None:
    """`kept` are the versions that will be left."""
    old = Version.read(account, present, present.version) if present.version else None
    lines = (
        list(_changes(old, new)) if old and (old.name, old.config_name) != (new.name, new.config_name) else []
    )
    if present.has_component and present.status != "Failed":
        _check_added_adapters(account, present, new)
    before, after = present.tags.get(naming.INSTANCES), "{}-{}".format(*options.instances)
    if before not in (None, after):
        lines.append(f"instances: {before} -> {after}")
    for name in (name for name in present.versions if name not in kept):
        lines.append(
            f"version {naming.version_id(name)}: REMOVED once this one works ({KEPT} at most are kept)"
        )
    if lines:
        console.print(f"This changes in {present.name}:")
    for line in lines:
        console.print(f"  {harmless(line)}", style="yellow" if "REMOVED" in line else None)
    if old and old.mode != new.mode and present.status != "Failed":
        console.print(
            f"SageMaker cannot make {present.name} serverless again. So this update cannot be rolled back, "
            "even if its test request fails. To try it first, deploy under another --name.",
            style="yellow",
        )


def _check_added_adapters(account: Account, present: EndpointDescription, new: Version) -> None:
    for name in adapters_of(account, present.name):
        if name in new.contents.adapters:
            raise DeployError(
                f"The adapter {name} was added to {present.name}, and would hide the one in this version's "
                f"bundle. Run `sagegen adapter remove {present.name} {name}` first."
            )


def _changes(old: Version, new: Version) -> Iterator[str]:
    yield from _values(_facts(old), _facts(new))
    yield from _values(old.contents.settings, new.contents.settings, "setting ")
    # Someone else's model may have a secret in a variable, so no earlier value is shown.
    yield from _names(old.variables, new.variables, "variable ")
    yield from _names(old.contents.adapters, new.contents.adapters, "adapter ")
    if old.contents.parts and new.contents.parts:
        yield from _values({"model": old.contents.model}, {"model": new.contents.model})
        yield from _names(old.contents.parts, new.contents.parts)
    else:  # format 1, or someone else's
        yield from _values({"bundle": model_data_of(old.model)}, {"bundle": model_data_of(new.model)})


def _facts(version: Version) -> Json:
    model, variant = version.model, version.variant
    facts = {
        "mode": version.mode,
        "hardware": hardware_of(variant),
        "AMI": variant.get("InferenceAmiVersion"),
        "serverless concurrency": variant.get("ServerlessConfig", {}).get("MaxConcurrency"),
        "image": container_of(model).get("Image", "").partition("/")[2],
        "role": model.get("ExecutionRoleArn"),
        "VPC": model.get("VpcConfig"),
        "network isolation": model.get("EnableNetworkIsolation"),
        "KMS key": version.config.get("KmsKeyId"),
    }
    return {key: value for key, value in facts.items() if value}


def _values(before: Json, after: Json, kind: str = "") -> Iterator[str]:
    for key in {**before, **after}:
        if before.get(key) != after.get(key):
            was, now = (json.dumps(each.get(key), ensure_ascii=False) for each in (before, after))
            change = f"removed (it was {was})" if key not in after else f"{was} -> {now}"
            yield f"{kind}{key}: {change if key in before else now}"


def _names(before: Json, after: Json, kind: str = "") -> Iterator[str]:
    for key in {**before, **after}:
        if key not in after or key not in before:
            yield f"{kind}{key}: {'added' if key in after else 'REMOVED'}"
        elif None not in (before[key], after[key]) and before[key] != after[key]:
            yield f"{kind}{key}: changed"
