"""`sagegen bench`. What is slow to import comes in only when it runs."""

import math
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console

from sagegen.errors import quote
from sagegen_deploy.bench import BenchError
from sagegen_deploy.cli import options
from sagegen_deploy.tables.rows import Input
from sagegen_deploy.terminal import console, harmless

if TYPE_CHECKING:
    from sagegen_deploy.bench.report import Report

_MAX_CLIENTS = 1024
_PROMPT_WORDS = 48
_NEW_TOKENS = 64


def bench(
    place: Annotated[
        str, typer.Argument(metavar="URL_OR_NAME", help="A server's URL, or a SageMaker endpoint's name.")
    ],
    concurrency: Annotated[
        str, typer.Option("--concurrency", "-c", metavar="N,N,...", help="The numbers of clients to try.")
    ] = "1,2,4,8,16,32",
    seconds: Annotated[
        float, typer.Option(min=0, max=3600, metavar="S", help="How long each number of clients sends.")
    ] = 15,
    prompt_words: Annotated[
        int | None,
        typer.Option(
            min=1, metavar="N", help="The length of each made-up prompt.", show_default=str(_PROMPT_WORDS)
        ),
    ] = None,
    new_tokens: Annotated[
        int | None,
        typer.Option(
            min=1,
            metavar="N",
            help="The exact length of each answer.",
            show_default=f"{_NEW_TOKENS}; with --input, as it comes",
        ),
    ] = None,
    prompts: Annotated[
        Path | None,
        options.input_file(help="Your own requests: a table, JSON Lines, or text with one prompt a line."),
    ] = None,
    template: options.Template = None,
    column: options.Column = None,
    sheet: options.Sheet = None,
    encoding: options.Encoding = None,
    format: options.Format = None,
    header: options.Header = None,
    quoting: options.Quoting = None,
    hourly_price: Annotated[
        float | None,
        typer.Option(
            min=0, metavar="PRICE", help="What all its instances cost an hour. Adds the cost of 1M tokens."
        ),
    ] = None,
    plot: Annotated[
        Path, typer.Option(metavar="FILE", dir_okay=False, help="Where the plot goes: .png, .svg or .pdf.")
    ] = Path("sagegen-bench.png"),
    region: options.Region = None,
    profile: options.Profile = None,
    as_json: options.Json = False,
) -> None:
    """Measure tokens/s, time to first token and latency with more and more clients.

    A URL that wants an API key gets SAGEGEN_API_KEY. Ctrl-C reports the levels that have finished.
    """
    from sagegen_deploy.bench import sweep, workload
    from sagegen_deploy.bench.plot import check_destination, draw
    from sagegen_deploy.bench.report import Report
    from sagegen_deploy.targets import open_target

    client_counts = _parse_concurrency(concurrency)
    if not math.isfinite(seconds + (hourly_price or 0)):
        raise BenchError("--seconds and --hourly-price take finite numbers.")
    check_destination(plot)
    if prompts is None and (template or column or sheet):
        raise BenchError("--template, --column and --sheet are for the rows of --input.")
    if prompts is not None and prompt_words is not None:
        raise BenchError("--prompt-words shapes made-up prompts, so it goes without --input.")

    if prompts is None:
        prompt_words = prompt_words or _PROMPT_WORDS
        new_tokens = new_tokens or _NEW_TOKENS
        bodies = workload.random_bodies(prompt_words, new_tokens)
        description = f"{prompt_words} words in"
    else:
        table = Input(
            prompts,
            template=template,
            column=column,
            sheet=sheet,
            encoding=encoding,
            format=format,
            header=header,
            quoting=quoting,
        )
        bodies = workload.bodies_from_file(table, new_tokens)
        description = f"the prompts of {prompts.name}"
    if new_tokens:
        description += f", {new_tokens} tokens out"
    target = open_target(place, clients=max(client_counts), region=region, profile=profile).events

    console.print(f"Warming up {harmless(place)}")
    streams = sweep.warm_up(target, bodies)
    report = Report(target=place, workload=description, streams=streams, hourly_price=hourly_price, levels=[])
    try:
        for num_clients in client_counts:
            level = sweep.measure(target, bodies, num_clients, seconds, hourly_price)
            report.levels.append(level)
            console.print(f"{num_clients:>4} at once: {level.tokens_per_second:,.1f} tokens/s")
    finally:
        if report.levels:
            _print_report(report, as_json)
            draw(report, plot)
            console.print(f"The plot is in {harmless(str(plot))}")
    if not any(level.requests for level in report.levels):
        raise BenchError("No request was answered after the warm-up.")


def _parse_concurrency(text: str) -> list[int]:
    """Returns the numbers of clients in a text such as `1,4,16`, in rising order. Raises BenchError."""
    words = text.replace(",", " ").split()
    if not words or not all(word.isdecimal() and 1 <= float(word) <= _MAX_CLIENTS for word in words):
        raise BenchError(
            f"--concurrency takes numbers from 1 to {_MAX_CLIENTS}, such as 1,4,16; got {quote(text)}."
        )
    return sorted(set(map(int, words)))


def _print_report(report: "Report", as_json: bool) -> None:
    """Prints the figures and their notes, as a table or as JSON."""
    if as_json:
        options.print_json(asdict(report) | {"notes": report.notes()})
        return
    print(harmless(f"{report.target}: {report.workload}\n"))
    Console(width=200, highlight=False).print(report.table())  # a narrow terminal must not cut a figure
    print()
    for note in report.notes():
        print(harmless(note))
