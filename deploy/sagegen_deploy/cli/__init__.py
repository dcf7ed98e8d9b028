"""The `sagegen` command."""

import io
import logging
import os
import signal
import sys
import time
from contextlib import suppress
from typing import Annotated

import typer

from sagegen import disk
from sagegen.errors import SagegenError
from sagegen.version import __version__
from sagegen_deploy.cli import adapter, bench, deploy, endpoints, generate, serve_and_package, transform
from sagegen_deploy.terminal import ConsoleHandler, console, harmless

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("generate")(generate.generate)
app.command("serve")(serve_and_package.serve)
app.command("package")(serve_and_package.package)
app.command("deploy")(deploy.deploy)
app.command("rollback")(deploy.rollback)
app.command("invoke")(endpoints.invoke)
app.command("transform")(transform.transform)
app.command("list")(endpoints.list_)
app.command("status")(endpoints.status)
app.command("logs")(endpoints.logs)
app.command("delete")(deploy.delete)
app.command("bench")(bench.bench)
app.add_typer(adapter.app, name="adapter")


def _print_version(is_requested: bool) -> None:
    """Prints the version and exits, if `--version` was given."""
    if is_requested:
        print(f"sagegen {__version__}")
        raise typer.Exit


@app.callback()
def _root_command(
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
    _stop_on_signals()
    try:
        try:
            app(arguments, prog_name="sagegen")
        finally:
            _flush_stdout()
    except (SagegenError, OSError) as error:
        console.print(f"Error: {harmless(_error_message(error))}", style="red")
        sys.exit(1)


def _stop_on_signals() -> None:
    """Makes SIGINT, SIGTERM and SIGHUP raise KeyboardInterrupt, so that each cleans up as Ctrl-C does.

    A signal that was ignored when the command started, as under nohup, stays ignored.
    """
    quiet_until = 0.0

    def stop(number: int, frame: object) -> None:
        """Raises KeyboardInterrupt, at most once a second."""
        nonlocal quiet_until
        if time.monotonic() > quiet_until:
            quiet_until = time.monotonic() + 1  # `timeout` and a closing terminal send theirs twice
            with suppress(OSError):  # not through the console, which may be in the middle of a write
                os.write(2, f"\nStopping on {signal.Signals(number).name}.\n".encode())
            raise KeyboardInterrupt

    for number in signal.Signals:
        if number.name in ("SIGINT", "SIGTERM", "SIGHUP") and signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, stop)


def _flush_stdout() -> None:
    """Flushes stdout while a failure can still be explained. Python's own flush at exit is too late."""
    try:
        print(end="", flush=True)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python tries again
        if isinstance(error, BrokenPipeError):
            sys.exit(1)
        raise


def _error_message(error: Exception) -> str:
    """Returns the text that the user sees for an error. For a full disk it names what was not written."""
    if isinstance(error, OSError) and disk.no_room(error):  # sagegen's own files have been named by now
        return f"{error.filename or 'stdout'} was not written: {error.strerror}."
    return str(error)
