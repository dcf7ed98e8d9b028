"""Prints the answer to one prompt: its text on stdout, and its warnings on stderr."""

import json
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TextIO

from sagegen.errors import RequestError
from sagegen.protocol import dumps
from sagegen.protocol.shortfalls import is_truncated, tells_of_timeout, warnings_of
from sagegen_deploy.terminal import console, harmless


def print_events(
    events: Iterable[Any], body: Mapping[str, Any], *, as_json: bool = False, file: TextIO | None = None
) -> None:
    """Prints a stream's text, or its events as JSON Lines, and then does as `report_shortfalls`."""
    events_with_warnings = []

    def collecting_warnings() -> Iterator[Any]:
        """Yields the events, and keeps those that carry a warning."""
        for event in events:
            if warnings_of(event):
                events_with_warnings.append(event)
            yield event

    if as_json:
        for event in collecting_warnings():
            print(json.dumps(event), file=file, flush=True)
    else:
        print_pieces(map(_event_text, collecting_warnings()), file)
    report_shortfalls(events_with_warnings, body)


def print_pieces(pieces: Iterable[str], file: TextIO | None = None) -> None:
    """Prints text as it comes. A pipe gets it exactly; a terminal gets nothing that it would obey."""
    file = file or sys.stdout
    is_terminal = file.isatty()
    try:
        for piece in pieces:
            if is_terminal:
                piece = harmless(piece)
            print(piece, end="", file=file, flush=True)
    finally:
        print(file=file, flush=True)


def report_shortfalls(result: Any, body: Mapping[str, Any]) -> None:
    """Prints the warnings of the result for `body`. Raises RequestError if it was cut short.

    A plain prompt's continuation may have no end, so that it reached a length is only a warning.
    """
    warnings = warnings_of(result)
    text = " ".join(warnings)
    if is_truncated(result) and (tells_of_timeout(text) or _must_be_whole(body)):
        raise RequestError(f"The answer is not complete. {text}")
    for warning in warnings:
        console.print(f"Warning: {harmless(warning)}", style="yellow")


def _must_be_whole(body: Mapping[str, Any]) -> bool:
    """Returns whether a cut answer is of no use: the body is a chat, or asks for text in a grammar."""
    inputs = body.get("inputs")
    if "messages" in body or (isinstance(inputs, list) and any(isinstance(item, dict) for item in inputs)):
        return True
    parameters = dict(body)
    if isinstance(body.get("parameters"), Mapping):
        parameters.update(body["parameters"])
    return bool(parameters.get("grammar") or parameters.get("response_format"))


def _event_text(event: object) -> str:
    """Returns the text to print for a stream's event. Raises RequestError for several sequences."""
    match event:
        case {"sequence": _}:
            raise RequestError("Several sequences cannot stream to one terminal. Add --json.")
        case {"token": {"text": str(text)}}:
            return text
    return f"{dumps(event)}\n"  # a hook gave it a shape of its own
