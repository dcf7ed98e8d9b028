"""The `sagegen` command."""

import io
import logging
import signal
import sys
from typing import Annotated

import typer

from sagegen.errors import SagegenError
from sagegen.version import __version__
from sagegen_deploy.cli import bench, deploy, endpoints, generate, serve_and_package
from sagegen_deploy.terminal import ConsoleHandler, console, harmless

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    *(generate.generate, serve_and_package.serve, serve_and_package.package),
    *(deploy.deploy, endpoints.invoke, deploy.transform),
    *(endpoints.list_, endpoints.status, endpoints.logs, deploy.delete, bench.bench),
):
    app.command(command.__name__.rstrip("_"))(command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"sagegen {__version__}")
        raise typer.Exit


@app.callback()
def _sagegen(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Turn a Hugging Face seq2seq or causal model into a SageMaker endpoint.

    Results go to stdout, and progress to stderr.
    """


def main(arguments: list[str] | None = None) -> None:
    """Runs the command. An error that is meant for the user becomes its message and exit status 1."""
    handler = ConsoleHandler()
    for package in ("sagegen", "sagegen_deploy"):
        logging.getLogger(package).setLevel(logging.INFO)
        logging.getLogger(package).addHandler(handler)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model's text can be in any script
    # Being terminated cleans up as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        app(arguments, prog_name="sagegen")
    except SagegenError as error:
        console.print(f"Error: {harmless(str(error))}", style="red")
        sys.exit(1)
