"""What the user watches: one console on stderr, its progress bars, and text made safe to show."""

import contextlib
import logging
import os
import re
import sys
from collections.abc import Callable, Iterator
from typing import TextIO

from rich import progress as columns
from rich.console import Console

# Names and messages hold brackets, which are not markup. Pass `style=` or a rich Text for colour.
console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)

# Control characters but tab and newline, and the marks that turn text around.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def harmless(text: str) -> str:
    """Returns the text with the control characters that a terminal would obey spelled out as escapes."""
    return _CONTROLS.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


@contextlib.contextmanager
def reserved_stdout() -> Iterator[TextIO]:
    """Yields stdout for the results alone. What a script, a C library or a child prints goes to stderr.

    The process's own stdout is not given back, since a script may print until the process has ended.
    """
    results = sys.stdout
    is_captured = results is not sys.__stdout__  # by a caller in this process
    if is_captured:
        with contextlib.redirect_stdout(sys.stderr):
            yield results
        return
    results.flush()
    reserved = os.fdopen(os.dup(results.fileno()), "w", encoding=results.encoding, errors=results.errors)
    os.dup2(sys.stderr.fileno(), results.fileno())
    sys.stdout = sys.stderr
    try:
        yield reserved
        reserved.flush()
    finally:
        with contextlib.suppress(OSError):  # all that is left is a write that has failed already
            reserved.close()


@contextlib.contextmanager
def progress(
    description: str, total: int | None, done: int = 0, *, rows: bool = False
) -> Iterator[Callable[[int], None]]:
    """Shows a bar for `total` bytes or rows, and gives the function that advances it from any thread."""
    amount_columns: list[columns.ProgressColumn]
    if rows:
        amount_columns = [columns.MofNCompleteColumn()]
    else:
        amount_columns = [columns.DownloadColumn(), columns.TransferSpeedColumn()]
    with columns.Progress(
        columns.TextColumn("{task.description}", markup=False),
        columns.BarColumn(),
        *amount_columns,
        columns.TimeRemainingColumn(elapsed_when_finished=True),
        console=console,
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task(description, total=total, completed=done)
        yield lambda amount: bar.advance(task, amount)


class ConsoleHandler(logging.Handler):
    """Writes log records above whatever bar is showing."""

    def emit(self, record: logging.LogRecord) -> None:
        style = "yellow" if record.levelno >= logging.WARNING else "dim"
        console.print(harmless(self.format(record)), style=style)
