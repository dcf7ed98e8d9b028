"""The commands that make things on AWS and take them away. Each imports boto3 only when it runs."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from sagegen.errors import SettingsError
from sagegen_deploy.aws.arguments import EndpointOptions
from sagegen_deploy.aws.saved_options import with_saved_options
from sagegen_deploy.cli import aws_options as aws
from sagegen_deploy.cli import endpoints, options
from sagegen_deploy.cli.dry_run import print_calls
from sagegen_deploy.terminal import console

if TYPE_CHECKING:
    from sagegen_deploy.aws.endpoint.create_or_update import Deployment


@aws.with_flags(EndpointOptions, optional=("name",))
def deploy(
    model: Annotated[
        str | None,
        typer.Argument(
            metavar="[MODEL]",
            help="A Hub id, a folder, an archive, or an s3:// archive or prefix.",
            show_default="what the endpoint serves",
        ),
    ] = None,
    dry_run: aws.DryRun = False,
    export: Annotated[
        Literal["cloudformation"] | None,
        typer.Option("--export", help="Upload the bundle and write a template, in place of deploying."),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="Where --export writes.", show_default="NAME.template.json"),
    ] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Let --export replace a file that sagegen did not write.")
    ] = False,
    as_json: options.Json = False,
    **flags: Any,
) -> None:
    """Create or update an endpoint, and prove it with a request.

    Flags that are not given come from the deploy table in the sagegen.toml of MODEL's folder.

    With no MODEL, only what the flags name changes.

    With MODEL, an update keeps capacity, tags and security, and stops if it would remove anything else.
    """
    from sagegen_deploy.aws.client import explained
    from sagegen_deploy.aws.endpoint.create_or_update import Deployment

    given = aws.read_flags(EndpointOptions, flags) | {"model": model}
    given = with_saved_options(given, ignored=("adopt", "test_body") if export else ())
    if output and not export:
        raise SettingsError("--output names the file of --export. Give that too, or leave it out.")
    if force and not export:
        raise SettingsError("--force is for the file of --export. An update takes --allow-removal.")
    with explained():
        if export:
            _export(given, output or Path(f"{given['name']}.template.json"), dry_run, force, as_json)
            return
        deployment = Deployment.new(given, dry_run=dry_run)
        _run_or_print(deployment, dry_run, as_json)
        if model is not None and not dry_run and not as_json:
            print(deployment.snippet())


def rollback(
    name: aws.Name,
    to: Annotated[
        str | None,
        typer.Option(metavar="VERSION", help="An id from `sagegen status`.", show_default="the one before"),
    ] = None,
    dry_run: aws.DryRun = False,
    test_body: aws.TestBody = None,
    region: options.Region = None,
    profile: options.Profile = None,
    as_json: options.Json = False,
) -> None:
    """Take an endpoint back to an earlier version, with no upload."""
    from sagegen_deploy.aws.endpoint.create_or_update import Deployment

    body = aws.json_value("--test-body", test_body)
    with endpoints.account_for(name, region, profile) as account:
        _run_or_print(Deployment.rollback(account, name, to, body), dry_run, as_json)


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
    from sagegen_deploy.aws.endpoint.delete import delete_all

    with endpoints.account_for(name, region, profile) as account:
        done = delete_all(account, name, bucket=bucket, keep_logs=keep_logs)
    if as_json:
        options.print_json({"deleted": done.deleted, "kept": done.kept})
        return
    for what in done.deleted:
        print(f"Deleted {what}")
    if not done.deleted:
        console.print(f"sagegen has nothing under the name {name} in {account.region}.")
    done.report_kept()


def _export(given: dict[str, Any], path: Path, dry_run: bool, force: bool, as_json: bool) -> None:
    """Uploads the bundle and writes the template to `path`. A dry run only prints the template."""
    from sagegen_deploy.aws.endpoint.export import Export

    export = Export(given, path, dry_run=dry_run, force=force)
    if dry_run:
        options.print_json(export.template)
        return
    export.run()
    if as_json:
        options.print_json({"path": path.absolute(), "bundle": export.upload.uri})
    else:
        print(path)


def _run_or_print(deployment: "Deployment", dry_run: bool, as_json: bool) -> None:
    """Runs the deployment, or prints the calls that it would make."""
    from sagegen_deploy.aws.status import status_of

    if dry_run:
        print_calls(deployment.spec.model, deployment.calls(), as_json)
        return
    outcome = deployment.run()
    if as_json:
        options.print_json({"outcome": outcome, **status_of(deployment.account, deployment.spec.name)})
