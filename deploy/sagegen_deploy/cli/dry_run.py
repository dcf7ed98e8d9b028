"""What `--dry-run` prints."""

import dataclasses
import json
from typing import TYPE_CHECKING, Any

from rich.filesize import decimal

from sagegen_deploy.cli import options
from sagegen_deploy.terminal import console

if TYPE_CHECKING:
    from sagegen_deploy.aws.client import ApiCall
    from sagegen_deploy.aws.model_spec import ModelSpec


def print_calls(model: "ModelSpec | None", calls: list["ApiCall"], as_json: bool) -> None:
    """Prints what would be uploaded, and the calls that would be made."""
    if model and model.upload.data:
        console.print(
            f"The bundle, {decimal(model.bundle.size)}, would go to {model.upload.uri} unless it is there."
        )
    if model and model.image.build:
        console.print(f"The image would be built and pushed as {model.image.uri} unless it is there.")
    if model and model.offline:
        console.print("With --role and --bucket given, AWS was not asked what exists already.")
    calls = [dataclasses.replace(call, params=_without_secrets(call.params)) for call in calls]
    if as_json:
        options.print_json([dataclasses.asdict(call) for call in calls])
        return
    for call in calls:
        print(f"{call.service} {call.operation} {json.dumps(call.params, indent=2)}")
    if not calls:
        console.print("No call is needed.")


def _without_secrets(params: dict[str, Any]) -> dict[str, Any]:
    """Returns a call's parameters with any variable's value hidden that looks like a secret.

    --env refuses a secret, but an update may carry one over that an earlier release let through.
    """
    from sagegen_deploy.secret_text import looks_secret

    container = params.get("PrimaryContainer")
    if container is None:
        return params
    variables = dict(container["Environment"])
    for name, value in variables.items():
        if looks_secret(name, value):
            variables[name] = "(hidden)"
    return params | {"PrimaryContainer": container | {"Environment": variables}}
