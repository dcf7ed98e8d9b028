"""`sagegen transform`: a table, or files in S3, answered by Batch Transform."""

import dataclasses
from typing import Any

import typer

from sagegen_deploy.aws.arguments import BatchOptions
from sagegen_deploy.cli import aws_options as aws
from sagegen_deploy.cli import options
from sagegen_deploy.cli.dry_run import print_calls


@aws.with_flags(BatchOptions)
def transform(
    model: options.Model,
    template: options.Template = None,
    column: options.Column = None,
    sheet: options.Sheet = None,
    format: options.Format = None,
    encoding: options.Encoding = None,
    header: options.Header = None,
    quoting: options.Quoting = None,
    dry_run: aws.DryRun = False,
    as_json: options.Json = False,
    **flags: Any,
) -> None:
    """Answer every row of a table, or of some files in S3, with Batch Transform."""
    from sagegen_deploy.aws.batch.table_job import batch_job
    from sagegen_deploy.aws.client import explained

    given = aws.read_flags(BatchOptions, flags) | {
        "model": model,
        "template": template,
        "column": column,
        "sheet": sheet,
        "format": format,
        "encoding": encoding,
        "header": header,
        "quoting": quoting,
    }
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
