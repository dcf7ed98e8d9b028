"""Reads a stopped run's file of format 1, which has no header: each line is a row with its answer.

Its name, FILE.partial-RUN-N, has a digest of the rows and the command's words, and nothing of the model.
"""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sagegen.errors import RequestError
from sagegen.protocol import dumps
from sagegen.protocol.records import is_unreadable
from sagegen.protocol.shortfalls import mark_shortfalls
from sagegen_deploy.tables.cell_values import as_text
from sagegen_deploy.tables.chat_choice import Sending
from sagegen_deploy.tables.partial_file import Answer, read_lines
from sagegen_deploy.tables.rows import Input, Row

_ALWAYS_RENAMED = ("error", "error_type", "generated_text", "summary_text", "translation_text")


@dataclass(frozen=True)
class Command:
    """The words of the command that entered the name."""

    model: str
    overrides: dict[str, Any]
    code: Path | None
    sending: Sending  # that release sent prompts raw, or with --chat as chats

    def run_name(self, table: Input) -> str:
        """Returns the RUN that format 1 put in a partial file's name, for this command and table."""
        digest = hashlib.sha256()
        for row in replace(table, full_text=False).rows():
            record = row.record
            if self.sending is Sending.CHAT:
                record = _as_chat(record)
            digest.update(dumps([record, _carried(table, row)]).encode())
        run = (digest.hexdigest(), self.model, self.overrides, self.code)
        return hashlib.sha256(repr(run).encode()).hexdigest()[:8]


def read_answers(path: Path, table: Input) -> Iterator[Answer]:
    """Yields the answers, without the rows' cells. Raises RequestError at a line that is of another row."""
    rows = table.rows()
    with path.open("rb") as file:
        for number, line in enumerate(read_lines(file), 1):
            row = next(rows, None)
            if row is None or not _is_of_row(line, _carried(table, row)):
                raise RequestError(
                    f"Line {number:,} of {path.name} is not of record {number:,} of {table.path.name}. Run "
                    "the command that made it, or leave out --resume to start again."
                )
            carried = _carried(table, row)
            carried_names = {_saved_name(name, carried, line) for name in carried}
            yield mark_shortfalls({key: value for key, value in line.items() if key not in carried_names})


def _as_chat(record: Any) -> Any:
    """Returns the chat with its keys in the record's order, which enters the digest."""
    chat = Sending.CHAT.body(record)
    if isinstance(record, dict) and "inputs" in record:
        return record | chat
    return chat


def _carried(table: Input, row: Row) -> dict[str, Any]:
    """Returns the cells that format 1 kept of a row."""
    if not isinstance(row.record, dict):
        return {}
    if table.named_columns or table.layout.format not in ("csv", "tsv"):
        return row.carried
    if table.carries and not is_unreadable(row.record):
        return dict(row.record)
    return {}


def _saved_name(name: str, carried: Mapping[str, Any], line: Mapping[str, Any]) -> str:
    """Returns the key under which a line of format 1 holds the carried column `name`."""
    renamed = f"input_{name}"
    if name in _ALWAYS_RENAMED or (renamed in line and renamed not in carried):
        return renamed
    return name


def _is_of_row(line: Mapping[str, Any], carried: Mapping[str, Any]) -> bool:
    """Returns whether a saved line belongs to the row with these cells.

    Only letters are compared, since format 1 spelled numbers, dates and merged cells in other ways.
    """
    for name, cell in carried.items():
        if name in _ALWAYS_RENAMED or name.startswith("input_"):
            continue  # of these, one could take another's place
        saved = line.get(_saved_name(name, carried, line))
        if isinstance(saved, str) and _letters(saved) and _letters(saved) != _letters(as_text(cell)):
            return False
    return True


def _letters(text: str) -> str:
    """Returns the text without anything but its letters."""
    return "".join(filter(str.isalpha, text))
