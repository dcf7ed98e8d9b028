"""What an update changes and removes, in words, for the user to read before it starts."""

import json
from collections.abc import Iterator

from sagegen_deploy.aws.client import Account, Json, naming
from sagegen_deploy.aws.endpoint.description import EndpointDescription, hardware_of, image_of, model_data_of
from sagegen_deploy.aws.endpoint.spec import EndpointSpec
from sagegen_deploy.aws.endpoint.versions import KEPT, Version
from sagegen_deploy.terminal import console, harmless


def print_changes(
    account: Account, present: EndpointDescription, spec: EndpointSpec, kept: list[str]
) -> None:
    """Prints how `spec` differs from what the endpoint serves. `kept` are the versions that will be left."""
    old = Version.read_serving(account, present)
    new = spec.version
    lines = []
    if old and (old.name, old.config_name) != (new.name, new.config_name):
        lines = list(_version_changes(old, new))
    old_counts = present.tags.get(naming.INSTANCES)
    if old_counts not in (None, str(spec.instances)):
        lines.append(f"instances: {old_counts} -> {spec.instances}")
    for name in present.versions:
        if name not in kept:
            version_id = naming.version_id(name)
            lines.append(f"version {version_id}: REMOVED once this one works ({KEPT} at most are kept)")
    if lines:
        console.print(f"This changes in {present.name}:")
    for line in lines:
        style = "yellow" if "REMOVED" in line else None
        console.print(f"  {harmless(line)}", style=style)
    if old and old.mode != new.mode and present.status != "Failed":
        console.print(
            f"SageMaker cannot make {present.name} serverless again. So this update cannot be rolled back, "
            "even if its test request fails. To try it first, deploy under another --name.",
            style="yellow",
        )


def _version_changes(old: Version, new: Version) -> Iterator[str]:
    """Yields a line for each difference between two versions."""
    yield from _changed_values(_hosting_facts(old), _hosting_facts(new))
    yield from _changed_values(old.contents.settings, new.contents.settings, "setting ")
    # Someone else's model may have a secret in a variable, so no earlier value is shown.
    yield from _changed_names(old.variables, new.variables, "variable ")
    yield from _changed_names(old.contents.adapters, new.contents.adapters, "adapter ")
    if old.contents.parts and new.contents.parts:
        yield from _changed_values({"model": old.contents.model}, {"model": new.contents.model})
        yield from _changed_names(old.contents.parts, new.contents.parts)
    else:  # format 1, or someone else's
        yield from _changed_values({"bundle": model_data_of(old.model)}, {"bundle": model_data_of(new.model)})


def _hosting_facts(version: Version) -> Json:
    """Returns how a version is hosted, by the word that the user is shown for each fact."""
    model = version.model
    variant = version.variant
    facts = {
        "mode": version.mode,
        "hardware": hardware_of(variant),
        "AMI": variant.get("InferenceAmiVersion"),
        "serverless concurrency": variant.get("ServerlessConfig", {}).get("MaxConcurrency"),
        "image": image_of(model).partition("/")[2],
        "role": model.get("ExecutionRoleArn"),
        "VPC": model.get("VpcConfig"),
        "network isolation": model.get("EnableNetworkIsolation"),
        "KMS key": version.config.get("KmsKeyId"),
    }
    return {key: value for key, value in facts.items() if value}


def _changed_values(before: Json, after: Json, prefix: str = "") -> Iterator[str]:
    """Yields a line for each key whose value differs, with the old value and the new."""
    for key in before | after:
        if before.get(key) == after.get(key):
            continue
        old = json.dumps(before.get(key), ensure_ascii=False)
        new = json.dumps(after.get(key), ensure_ascii=False)
        if key not in before:
            yield f"{prefix}{key}: {new}"
        elif key not in after:
            yield f"{prefix}{key}: removed (it was {old})"
        else:
            yield f"{prefix}{key}: {old} -> {new}"


def _changed_names(before: Json, after: Json, prefix: str = "") -> Iterator[str]:
    """Yields a line, with no values, for each key that is added, removed or changed. None is not compared."""
    for key in before | after:
        if key not in before:
            yield f"{prefix}{key}: added"
        elif key not in after:
            yield f"{prefix}{key}: REMOVED"
        elif None not in (before[key], after[key]) and before[key] != after[key]:
            yield f"{prefix}{key}: changed"
