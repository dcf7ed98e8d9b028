"""The commands that make things on AWS and take them away. Each imports boto3 only when it runs."""

import dataclasses
import json
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated

import typer
from rich.filesize import decimal

from sagegen_deploy.cli import aws_options as aws
from sagegen_deploy.cli import endpoints, options
from sagegen_deploy.terminal import console

if TYPE_CHECKING:
    from sagegen_deploy.aws.client.account import Call
    from sagegen_deploy.aws.model.sagemaker_model import Release


def deploy(
    model: options.Model,
    name: Annotated[str, typer.Option("--name", metavar="NAME", help="The endpoint to create or update.")],
    dry_run: aws.DryRun = False,
    adopt: Annotated[
        bool,
        typer.Option("--adopt", help="Take over an endpoint that sagegen did not make, keeping its config."),
    ] = False,
    test_body: Annotated[
        str | None,
        typer.Option(metavar="JSON", help="The request that proves the endpoint, if --code needs its own."),
    ] = None,
    mode: aws.Mode = None,
    instance_type: aws.InstanceType = None,
    min_instances: aws.MinInstances = None,
    max_instances: aws.MaxInstances = None,
    workers: aws.Workers = None,
    memory: aws.Memory = None,
    max_concurrency: aws.MaxConcurrency = None,
    streaming: aws.Streaming = None,
    image_uri: aws.ImageUri = None,
    env: aws.Env = None,
    uncompressed: aws.Uncompressed = None,
    vendor: aws.Vendor = None,
    subnets: aws.Subnets = None,
    security_groups: aws.SecurityGroups = None,
    network_isolation: aws.NetworkIsolation = None,
    kms_key: aws.KmsKey = None,
    preset: options.Preset = None,
    sets: options.Sets = None,
    adapters: options.Adapters = None,
    code: options.Code = None,
    role: aws.Role = None,
    bucket: aws.Bucket = None,
    tags: aws.Tags = None,
    region: options.Region = None,
    profile: options.Profile = None,
    as_json: options.Json = False,
) -> None:
    """Create or update an endpoint, and prove it with a request.

    An update keeps the endpoint's capacity, role, bucket and security, unless a flag changes them.
    """
    from sagegen_deploy.aws import status as survey
    from sagegen_deploy.aws.arguments import EndpointOptions
    from sagegen_deploy.aws.client.exceptions import explained
    from sagegen_deploy.aws.endpoint.create_or_update import Rollout
    from sagegen_deploy.aws.endpoint.endpoint_config import Blueprint
    from sagegen_deploy.aws.endpoint.snippet import snippet

    asked = EndpointOptions.parse(
        model=model, name=name, settings=options.overrides(preset, sets, adapters), code=code, vendor=vendor,
        adopt=adopt, test_body=None if test_body is None else aws.json_value("--test-body", test_body),
        mode=mode, instance_type=instance_type, min_instances=min_instances, max_instances=max_instances,
        workers=workers, memory=memory, max_concurrency=max_concurrency,
        streaming=streaming, image_uri=image_uri, env=aws.pairs("--env", env), uncompressed=uncompressed,
        subnets=subnets or [], security_groups=security_groups or [], network_isolation=network_isolation,
        kms_key=kms_key, role=role, bucket=bucket, tags=aws.pairs("--tag", tags),
        region=region, profile=profile,
    )  # fmt: skip
    with explained():
        blueprint = Blueprint.draw(asked, dry_run=dry_run)
        if dry_run:
            _print_calls(blueprint.release, Rollout(blueprint).calls(), as_json)
            return
        outcome = Rollout(blueprint).run()
        if as_json:
            options.print_json({"outcome": outcome, **survey.status(blueprint.account, name)})
        else:
            print(snippet(blueprint))


def transform(
    model: options.Model,
    input: Annotated[
        str,
        typer.Option("--input", metavar="S3_URI", help="A file or a prefix: JSON Lines, text or one column."),
    ],
    output: Annotated[str, typer.Option("--output", metavar="S3_URI", help="The prefix for each FILE.out.")],
    format: aws.Format = None,
    dry_run: aws.DryRun = False,
    instance_type: aws.InstanceType = None,
    instances: aws.Instances = 1,
    workers: aws.Workers = None,
    image_uri: aws.ImageUri = None,
    env: aws.Env = None,
    vendor: options.Vendor = False,
    subnets: aws.Subnets = None,
    security_groups: aws.SecurityGroups = None,
    network_isolation: aws.NetworkIsolation = None,
    kms_key: aws.KmsKey = None,
    preset: options.Preset = None,
    sets: options.Sets = None,
    adapters: options.Adapters = None,
    code: options.Code = None,
    role: aws.Role = None,
    bucket: aws.Bucket = None,
    tags: aws.Tags = None,
    region: options.Region = None,
    profile: options.Profile = None,
    as_json: options.Json = False,
) -> None:
    """Answer every record of some files in S3, with Batch Transform."""
    from sagegen_deploy.aws.arguments import BatchOptions
    from sagegen_deploy.aws.batch.transform_job import Batch
    from sagegen_deploy.aws.client.exceptions import explained

    asked = BatchOptions.parse(
        model=model, settings=options.overrides(preset, sets, adapters), code=code, vendor=vendor,
        input=input, output=output, format=format, instance_type=instance_type, instances=instances,
        workers=workers, image_uri=image_uri, env=aws.pairs("--env", env),
        subnets=subnets or [], security_groups=security_groups or [], network_isolation=network_isolation,
        kms_key=kms_key, role=role, bucket=bucket, tags=aws.pairs("--tag", tags),
        region=region, profile=profile,
    )  # fmt: skip
    with explained():
        batch = Batch.draw(asked, dry_run=dry_run)
        if dry_run:
            _print_calls(batch.release, batch.calls(), as_json)
        elif as_json:
            options.print_json(dataclasses.asdict(batch.run()))
        else:
            print(batch.run().output)


def delete(
    name: aws.Name,
    keep_logs: Annotated[
        bool, typer.Option("--keep-logs", help="Keep the endpoint's CloudWatch log.")
    ] = False,
    bucket: aws.Bucket = None,
    region: options.Region = None,
    profile: options.Profile = None,
    as_json: options.Json = False,
) -> None:
    """Delete an endpoint, or stop a batch job, with all that sagegen made for it."""
    from sagegen_deploy.aws.endpoint import delete as removal

    with endpoints.account_for(name, region, profile) as account:
        done = removal.delete(account, name, bucket=bucket, keep_logs=keep_logs)
    if as_json:
        options.print_json(dataclasses.asdict(done))
        return
    for what in done.deleted:
        print(f"Deleted {what}")
    if not done.deleted:
        console.print(f"sagegen has nothing under the name {name} in {account.region}.")
    for what in done.kept:
        console.print(f"Kept {what}")


def _print_calls(release: "Release", calls: list["Call"], as_json: bool) -> None:
    console.print(
        f"The bundle, {decimal(release.bundle.size)}, would go to {release.artifact.uri} unless it is there."
    )
    if release.own_image:
        console.print(f"The image would be built and pushed as {release.image} unless it is there.")
    if release.site.offline:
        console.print("With --role and --bucket given, AWS was not asked what exists already.")
    if as_json:
        options.print_json([dataclasses.asdict(call) for call in calls])
        return
    for call in calls:
        print(f"{call.service} {call.operation} {json.dumps(call.params, indent=2)}")
    if not calls:
        console.print("No call is needed.")


COMMANDS: dict[str, Callable[..., None]] = {
    "deploy": deploy,
    "invoke": endpoints.invoke,
    "transform": transform,
    "list": endpoints.list_,
    "status": endpoints.status,
    "logs": endpoints.logs,
    "delete": delete,
}
