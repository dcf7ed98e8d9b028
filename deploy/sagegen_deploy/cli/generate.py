"""`sagegen generate`: one prompt to the terminal, or a file of them to a file."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, BinaryIO, TextIO

import typer

from sagegen import disk
from sagegen.errors import RequestError
from sagegen.hooks import HookedModel
from sagegen.protocol import read_text
from sagegen.protocol.user_message import asks_for_full_text
from sagegen_deploy.cli import options
from sagegen_deploy.cli.generate_models import LocalModel, Model, ModelArguments, RunningModel
from sagegen_deploy.cli.printing import print_events, report_shortfalls
from sagegen_deploy.tables import first_format, formats
from sagegen_deploy.tables.answers import answer_to_file, answer_to_stream
from sagegen_deploy.tables.chat_choice import Sending
from sagegen_deploy.tables.output import Output
from sagegen_deploy.tables.resume import PartialFiles
from sagegen_deploy.tables.rows import Input
from sagegen_deploy.tables.tally import Tally
from sagegen_deploy.terminal import console, reserved_stdout

if TYPE_CHECKING:
    from sagegen_deploy.targets import RemoteModel


def generate(
    model: options.Model,
    prompt: Annotated[
        str | None, typer.Argument(metavar="PROMPT", help="Read from stdin when absent.")
    ] = None,
    chat: options.Chat = None,
    records: Annotated[
        Path | None,
        options.input_file(help="Answer every row of a CSV, TSV, Excel, Parquet, JSON Lines or text file."),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            metavar="FILE",
            dir_okay=False,
            writable=True,
            help="For the answers to --input: .csv, .tsv, .xlsx, .parquet or JSON Lines. By default stdout.",
        ),
    ] = None,
    template: options.Template = None,
    column: options.Column = None,
    sheet: options.Sheet = None,
    force: options.Force = False,
    resume: Annotated[
        bool,
        typer.Option("--resume", help="Go on from where a run to --output stopped, and retry failed rows."),
    ] = False,
    allow_model_change: Annotated[
        bool,
        typer.Option("--allow-model-change", help="Keep answers that another model gave, and go on."),
    ] = False,
    endpoint: Annotated[
        bool, typer.Option("--endpoint", help="MODEL is a deployed endpoint's name.")
    ] = False,
    encoding: options.Encoding = None,
    format: options.Format = None,
    header: options.Header = None,
    quoting: options.Quoting = None,
    preset: options.Preset = None,
    sets: options.Sets = None,
    adapters: options.Adapters = None,
    code: options.Code = None,
    no_install: options.NoInstall = False,
    region: options.Region = None,
    profile: options.Profile = None,
    as_json: options.Json = False,
) -> None:
    """Answer a prompt, or a file of them.

    MODEL may also be a server's URL. The new text streams to stdout. With --json, you get the body that an
    endpoint would send.
    """
    overrides = options.overrides(preset, sets, adapters)
    if records and prompt is not None:
        raise RequestError("--input brings its own prompts and chats, so it goes without PROMPT.")
    if not records and (output or template or column or sheet):
        raise RequestError(
            "--output is for the answers to --input, as --template, --column and --sheet are for its rows."
        )
    if resume and (not output or disk.is_stream(output)):
        raise RequestError("--resume goes on with a file, so it needs --output FILE.")

    arguments = ModelArguments(name=model, overrides=overrides, code=code, region=region, profile=profile)
    answerer: Model
    if endpoint or model.lower().startswith(("http://", "https://")):
        answerer = RunningModel(arguments, watched=not allow_model_change)
    else:
        answerer = LocalModel(arguments, install=not no_install)
    if records is None:
        answerer.prepare()
        text = read_prompt(prompt, encoding)
        sending = answerer.choose_sending(chat)
        _answer_prompt(answerer, text, sending, as_json)
        return

    table = Input(
        records,
        template=template,
        column=column,
        sheet=sheet,
        encoding=encoding,
        format=format,
        header=header,
        quoting=quoting,
        carries=formats.is_table(output),
        full_text=asks_for_full_text(overrides),
    )
    if output:
        Output(output, force).check_place(records)
    with _checked_table(answerer, table, output) as table:
        sending = answerer.choose_sending(chat)
        if output is None or disk.is_stream(output):
            tally = _answer_table_to_stream(answerer, table, sending, output)
        else:
            tally = _answer_table_to_file(
                answerer,
                table,
                sending,
                Output(output, force),
                resume=resume,
                allow_model_change=allow_model_change,
            )
    tally.report()


@contextmanager
def _checked_table(answerer: Model, table: Input, output: Path | None) -> Iterator[Input]:
    """Yields the table once it is checked and the model is prepared.

    A file is checked first, since preparing can take minutes. A pipe is not, since preparing may restart this
    command in a script's own environment, which must find the pipe unread.
    """
    is_pipe = not table.path.is_file()
    if is_pipe:
        answerer.prepare()
    with table.checked() as checked:
        if output:
            formats.check_fit(output, checked)
        if not is_pipe:
            answerer.prepare()
        yield checked


def _answer_table_to_stream(answerer: Model, table: Input, sending: Sending, path: Path | None) -> Tally:
    """Writes the answers as JSON Lines to a pipe or a device. With no `path`, they go to stdout."""
    with _opened_stream(path) as sink:
        watch = answerer.watch()
        with answerer.asking(sending) as ask:
            return answer_to_stream(ask, table, sink, str(path or "stdout"), watch)


def _answer_table_to_file(
    answerer: Model, table: Input, sending: Sending, output: Output, *, resume: bool, allow_model_change: bool
) -> Tally:
    """Writes the answers to a file, by way of a partial file that `--resume` can go on from."""
    files = PartialFiles(output.path, table, answerer.describe_run(table, sending))
    with disk.writing(output.path):
        if resume:
            arguments = answerer.arguments
            command = first_format.Command(arguments.name, arguments.overrides, arguments.code, sending)
            partial = files.resume(command, allow_model_change=allow_model_change)
        else:
            partial = files.start()
    with answerer.asking(sending) as ask:
        return answer_to_file(ask, files, partial, output, answerer.watch())


@contextmanager
def _opened_stream(path: Path | None) -> Iterator[BinaryIO]:
    """Yields the stream for JSON Lines. /dev/stdout is opened while that name still means stdout."""
    if path is None:
        with reserved_stdout() as stdout:
            yield stdout.buffer
        return
    with disk.writing(path):
        file = path.open("ab")
    try:
        with reserved_stdout():
            yield file
    finally:
        with suppress(OSError):  # every line was flushed, so only a write that has failed already is left
            file.close()


def _answer_prompt(answerer: Model, prompt: str, sending: Sending, as_json: bool) -> None:
    """Opens the model, and prints its answer to one prompt."""
    if sending is Sending.CHAT:  # --json then shows the whole chat, as an endpoint gives it
        body = {"inputs": [{"role": "user", "content": prompt}]}
    else:
        body = sending.body({"inputs": prompt})

    with reserved_stdout() as stdout, answerer.opened() as loaded:
        _print_answer(loaded, body, as_json, stdout)


def _print_answer(
    model: "HookedModel | RemoteModel", body: dict[str, Any], as_json: bool, stdout: TextIO
) -> None:
    """Streams the text of the answer to `body` where it can, and else prints the result as JSON."""
    # A script with a model of its own knows nothing of streams, and any hook may answer without one.
    if not as_json and not model.own_model:
        body = body | {"stream": True}
    result = model.answer(body)
    with_defaults = {"grammar": model.settings.parameters.grammar} | body
    if isinstance(result, Iterator):
        print_events(result, with_defaults, file=stdout)
    else:
        options.print_json(result, stdout)
        stdout.flush()
        report_shortfalls(result, with_defaults)


def read_prompt(argument: str | None, encoding: str | None) -> str:
    """Returns the prompt: the argument, or else stdin without its last newline. Refuses an empty one."""
    prompt = argument
    if prompt is None:
        if sys.stdin.isatty():
            console.print("Type the prompt, then Ctrl-D on a line of its own.", style="dim")
        prompt = read_text(sys.stdin.buffer.read(), encoding).removesuffix("\n")
    if not prompt.strip():
        raise RequestError("The prompt is empty. Give it as an argument or on stdin.")
    return prompt
