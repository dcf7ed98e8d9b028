"""Answers a table's rows, to a stream or to a file. A run that is cut short loses no answer and no file."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from itertools import tee
from typing import Any, BinaryIO

from sagegen import disk
from sagegen.errors import RequestError
from sagegen.protocol import dumps
from sagegen.protocol.shortfalls import mark_shortfalls
from sagegen_deploy.tables.columns import join_row_and_answer
from sagegen_deploy.tables.output import Output
from sagegen_deploy.tables.partial_file import Answer, PartialFile
from sagegen_deploy.tables.resume import PartialFiles, changed_parts
from sagegen_deploy.tables.rows import Input, Row
from sagegen_deploy.tables.tally import Tally
from sagegen_deploy.terminal import console, harmless, progress

Ask = Callable[[Iterable[Any]], Iterator[Answer]]  # gives a line for each record, in order

_CHECK_SECONDS = 2.0


class ModelChangedError(RequestError):
    """The model that runs elsewhere was replaced during a run."""


class ModelWatch:
    """Notices that a model which runs elsewhere is no longer the one that the run began with."""

    def __init__(self, parts: dict[str, str], read_parts: Callable[[], dict[str, str]]) -> None:
        self._parts = parts
        self._read_parts = read_parts
        self._checked_at = time.monotonic()

    def is_due(self) -> bool:
        """Returns whether enough time has passed for another check."""
        return time.monotonic() - self._checked_at >= _CHECK_SECONDS

    def check(self) -> None:
        """Raises ModelChangedError if the model has changed. Otherwise all answers so far are its own."""
        parts = self._read_parts()
        self._checked_at = time.monotonic()
        if parts != self._parts:
            raise ModelChangedError(
                f"The model is no longer the same: {changed_parts(self._parts, parts)} changed during the "
                "run. Start again, or add --allow-model-change to accept answers from both."
            )


def answer_to_stream(ask: Ask, table: Input, sink: BinaryIO, name: str, watch: ModelWatch | None) -> Tally:
    """Writes each row with its answer as a line of JSON, as soon as it is there."""
    tally = Tally()
    try:
        for _, row, answer in _ask_for_rows(ask, table, lambda number: True, num_done=0):
            line = dumps(join_row_and_answer(row.carried, answer))
            if sink.isatty():
                line = harmless(line)
            with disk.writing(name):
                sink.write(f"{line}\n".encode())
                sink.flush()
            tally.add(answer)
            if watch and watch.is_due():
                watch.check()
        if watch:
            watch.check()
        tally.require_count(table.count)
    except BaseException as error:
        if tally.count and not isinstance(error, BrokenPipeError):
            console.print(f"The answers up to record {tally.count:,} are in {harmless(name)}.")
        raise
    return tally


def answer_to_file(
    ask: Ask, files: PartialFiles, partial: PartialFile, output: Output, watch: ModelWatch | None
) -> Tally:
    """Asks for what `partial` lacks, and then writes the output. `partial` stays while it is of use."""
    place = harmless(str(partial.path))
    try:
        with closing(partial):
            _answer_missing_rows(ask, files.table, partial, output, watch)
            tally = Tally.of(partial.answers())
            tally.require_count(files.table.count)
            if tally.errors == tally.count and output.path.is_file():
                raise RequestError(
                    f"No record was answered, so {output.path} is left as it was. See {tally.first_error}"
                )
            output.save(files.table, partial.answers)
            files.remove_others()
    except BaseException:
        if partial.failed or any("error" not in answer for answer in partial.answers()):
            console.print(
                f"The answers up to record {partial.count:,} are in {place}. "
                "To go on, run the same command with --resume."
            )
        else:
            partial.path.unlink(missing_ok=True)
        raise
    if partial.failed:
        console.print(
            f"Cut short, or failed in the model: {len(partial.failed):,} of the records. To ask only those "
            "again, run the command with --resume, and with --allow-model-change if you change a parameter. "
            f"{place} is kept for that."
        )
    else:
        partial.path.unlink(missing_ok=True)
    return tally


def _answer_missing_rows(
    ask: Ask, table: Input, partial: PartialFile, output: Output, watch: ModelWatch | None
) -> None:
    """Asks for the rows that `partial` lacks or that failed, and saves each answer as it comes.

    If the model changes, the answers since its last check are dropped.
    """
    num_saved = partial.count
    to_ask_again = set(partial.to_ask_again)
    checked_size = partial.size

    def is_wanted(number: int) -> bool:
        return number > num_saved or number in to_ask_again

    num_done = num_saved - len(to_ask_again)
    try:
        for number, row, answer in _ask_for_rows(ask, table, is_wanted, num_done=num_done):
            with disk.writing(output.path):
                partial.add(number, row.carried, answer)
            if watch and watch.is_due():
                watch.check()
                checked_size = partial.size
        if watch:
            watch.check()
    except ModelChangedError:
        partial.roll_back(checked_size)  # either model may have given the answers since
        raise


def _ask_for_rows(
    ask: Ask, table: Input, is_wanted: Callable[[int], bool], *, num_done: int
) -> Iterator[tuple[int, Row, Answer]]:
    """Yields each wanted record's number, row and answer, under a progress bar."""
    wanted = ((number, row) for number, row in enumerate(table.rows(), 1) if is_wanted(number))
    rows_to_send, rows_to_match = tee(wanted)
    answers = ask(row.record for _, row in rows_to_send)
    with progress("Answering", table.count, num_done, rows=True) as advance:
        for answer, (number, row) in zip(answers, rows_to_match, strict=False):  # the callers check the count
            yield number, row, mark_shortfalls(answer)
            advance(1)
