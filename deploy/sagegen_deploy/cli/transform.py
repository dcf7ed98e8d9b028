"""`sagegen transform`: a table, or files in S3, answered by Batch Transform."""

import dataclasses
from typing import Annotated, Any

import typer

from sagegen_deploy.cli import aws_options as aws
from sagegen_deploy.cli import options
from sagegen_deploy.cli.dry_run import print_calls


@aws.with_flags(aws.ModelFlags)
def transform(
    model: options.Model,
    input: Annotated[
        str,
        typer.Option(
            "--input", metavar="FILE|S3_URI", help="A table here or in S3, or an S3 prefix of files."
        ),
    ],
    output: Annotated[
        str,
        typer.Option(
            "--output", "-o", metavar="FILE|S3_URI", help="A table's file, or the prefix for each FILE.out."
        ),
    ],
    template: options.Template = None,
    column: options.Column = None,
    sheet: options.Sheet = None,
    chat: options.Chat = None,
    force: options.Force = False,
    format: options.Format = None,
    encoding: options.Encoding = None,
    header: options.Header = None,
    quoting: options.Quoting = None,
    dry_run: aws.DryRun = False,
    instances: Annotated[
        int, aws.capacity(help="How many instances share the input's files.", show_default=True)
    ] = 1,
    vendor: options.Vendor = False,
    as_json: options.Json = False,
    **flags: Any,
) -> None:
    """Answer every row of a table, or of some files in S3, with Batch Transform."""
    from sagegen_deploy.aws.batch.table_job import batch_job
    from sagegen_deploy.aws.client import explained

    given = aws.model_options(flags) | {"format": format, "instances": instances, "vendor": vendor}
    given |= {"model": model, "input": input, "output": output, "encoding": encoding, "header": header}
    given |= {"template": template, "column": column, "chat": chat, "quoting": quoting}
    given |= {"sheet": sheet, "force": force}
    with explained(), batch_job(given, dry_run=dry_run) as job:
        if dry_run:
            print_calls(job.model, job.calls(), as_json)
            return
        result = job.run()
    if as_json:
        options.print_json(dataclasses.asdict(result))
    else:
        print(result.output)
    if result.errors:
        raise typer.Exit(1)
