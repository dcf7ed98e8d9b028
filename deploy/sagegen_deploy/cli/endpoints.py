"""The commands that call an endpoint or look at it. Each imports boto3 only when it runs."""

import json
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sagegen.errors import AnswerWarning, RequestError
from sagegen.service.base import body_for
from sagegen_deploy.cli import aws_options as aws
from sagegen_deploy.cli import options
from sagegen_deploy.cli.generate import read_prompt
from sagegen_deploy.cli.printing import print_events, print_pieces, report_shortfalls
from sagegen_deploy.terminal import console, harmless

if TYPE_CHECKING:
    from sagegen_deploy.aws.client import Account


def invoke(
    name: aws.Name,
    prompt: Annotated[
        str | None, typer.Argument(metavar="[PROMPT]", help="Read from stdin when absent.")
    ] = None,
    stream: Annotated[bool, typer.Option("--stream", help="Print the text as it is generated.")] = False,
    chat: Annotated[bool, typer.Option("--chat", help="Send the prompt as a user's message.")] = False,
    parameters: Annotated[
        list[str] | None,
        typer.Option("--parameter", "-p", metavar="KEY=VALUE", help="Such as max_new_tokens=64. Repeatable."),
    ] = None,
    body: Annotated[
        str | None, typer.Option(metavar="JSON", help="A whole body to send, in place of a prompt.")
    ] = None,
    encoding: options.Encoding = None,
    region: options.Region = None,
    profile: options.Profile = None,
    as_json: options.Json = False,
) -> None:
    """Send a prompt to an endpoint, and print the answer."""
    from sagegen_deploy.aws.predictor import Endpoint, plain_answer

    endpoint = Endpoint(name, region=region, profile=profile)
    parameter_texts = aws.pairs("--parameter", parameters)
    given = {key: _parameter_value(text) for key, text in parameter_texts.items()}
    inputs = _read_inputs(prompt, body, chat=chat, encoding=encoding)
    request = body_for(inputs, given)
    prints_json = as_json or body is not None
    if stream:
        print_events(endpoint.events(request), request, as_json=prints_json)
        return
    result = endpoint.predict(request)
    answer = result
    if not prints_json:
        with warnings.catch_warnings(action="ignore", category=AnswerWarning):  # they are printed below
            answer = plain_answer(result, inputs)
    if isinstance(answer, str) and not prints_json:
        print_pieces([answer])
    else:
        options.print_json(answer)
    report_shortfalls(result, request)


def list_(
    region: options.Region = None, profile: options.Profile = None, as_json: options.Json = False
) -> None:
    """List sagegen's endpoints, running batch jobs and stored batch bundles."""
    from sagegen_deploy.aws.status import list_all

    with account_for(None, region, profile) as account:
        rows = list_all(account)
    print_rows(rows, as_json, none=f"sagegen has no endpoints in {account.region}.")


def status(
    name: aws.Name,
    region: options.Region = None,
    profile: options.Profile = None,
    as_json: options.Json = False,
) -> None:
    """Show an endpoint, with its recent traffic and its versions, or a batch job."""
    from sagegen_deploy.aws.status import status_of

    with account_for(name, region, profile) as account:
        facts = status_of(account, name)
    if as_json:
        options.print_json(facts)
        return
    versions = facts.pop("versions", None)
    _print_columns([[key, _cell_text(value)] for key, value in facts.items() if value is not None])
    if versions:
        rows = [{key: value for key, value in version.items() if key != "bundle"} for version in versions]
        print()
        _print_table(rows)


def logs(
    name: aws.Name,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Keep printing new lines, until Ctrl-C.")
    ] = False,
    lines: Annotated[
        int, typer.Option("--lines", "-n", min=1, metavar="N", help="How many earlier lines.")
    ] = 100,
    region: options.Region = None,
    profile: options.Profile = None,
    as_json: options.Json = False,
) -> None:
    """Print the CloudWatch log of an endpoint or a batch job."""
    from sagegen_deploy.aws.status import log_of

    with account_for(name, region, profile) as account, suppress(KeyboardInterrupt):
        log = log_of(account, name)
        events = log.follow(lines) if follow else log.tail(lines)
        for event in events:
            print(_log_line(event, as_json), flush=True)


@contextmanager
def account_for(name: str | None, region: str | None, profile: str | None) -> Iterator["Account"]:
    """Yields the AWS account for a command about the endpoint `name`, which it checks first.

    AWS's errors in the block become DeployError.
    """
    from sagegen_deploy.aws.arguments import check_name
    from sagegen_deploy.aws.client import Account, explained

    if name is not None:
        check_name(name)
    with explained():
        yield Account(region, profile)


def print_rows(rows: list[dict[str, Any]], as_json: bool, *, none: str) -> None:
    """Prints the rows as a table or as JSON. `none` is the message that stands for an empty table."""
    if as_json:
        options.print_json(rows)
    elif rows:
        _print_table(rows)
    else:
        console.print(none)


def _read_inputs(prompt: str | None, body: str | None, *, chat: bool, encoding: str | None) -> Any:
    """Returns what `invoke` sends: the prompt, a chat that holds it, or the whole body of `--body`."""
    if body is None:
        text = read_prompt(prompt, encoding)
        if chat:
            return [{"role": "user", "content": text}]
        return text
    if prompt is not None or chat:
        raise RequestError("--body is the whole request, so it goes without PROMPT and --chat.")
    whole_body = aws.json_value("--body", body)
    if not isinstance(whole_body, dict):
        raise RequestError('--body takes a JSON object, such as {"inputs": "Hello"}.')
    return whole_body


def _parameter_value(text: str) -> object:
    """Parses a JSON list or object. Any other text stays, since the endpoint reads numbers and flags."""
    try:
        value = json.loads(text)
    except ValueError:
        return text
    if isinstance(value, list | dict):
        return value
    return text


def _log_line(event: dict[str, Any], as_json: bool) -> str:
    """Returns the line to print for one of CloudWatch's log events."""
    time = datetime.fromtimestamp(event["timestamp"] / 1000, UTC).isoformat(timespec="seconds")
    message = event["message"].rstrip()
    if as_json:
        return json.dumps({"time": time, "stream": event["logStreamName"], "message": message})
    return f"{time} {harmless(message)}"


def _print_table(rows: list[dict[str, Any]]) -> None:
    """Prints the rows' values under a header of their keys."""
    lines = [[key.upper() for key in rows[0]]]
    for row in rows:
        lines.append([_cell_text(value) for value in row.values()])
    _print_columns(lines)


def _cell_text(value: object) -> str:
    """Returns a value as one line of a table's cell. A dash stands for none."""
    if isinstance(value, dict):
        value = [f"{key} {item}" for key, item in value.items()]
    if isinstance(value, list):
        value = ", ".join(value) or None
    if value is None:
        return "-"
    return harmless(str(value)).replace("\n", "\\n")


def _print_columns(rows: list[list[str]]) -> None:
    """Prints rows of cells, each padded to the width of its column."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
