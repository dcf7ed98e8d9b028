"""An input file with the flags that describe it: checked once, and then read as often as needed."""

import hashlib
import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from sagegen import disk
from sagegen.errors import RequestError, quote
from sagegen.protocol import dumps
from sagegen.protocol.records import is_unreadable
from sagegen.protocol.table_header import TableOptions, is_header_option
from sagegen.protocol.tables import Table
from sagegen.protocol.user_message import with_full_text
from sagegen_deploy.tables.cells import MAX_COLUMNS
from sagegen_deploy.tables.layout import Layout, layout_of
from sagegen_deploy.tables.prompt_template import PromptTemplate
from sagegen_deploy.tables.row_reader import Row as Row
from sagegen_deploy.tables.row_reader import RowReader
from sagegen_deploy.tables.sheets import open_sheet

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Input:
    """A file of prompts or a table, with the flags that say how to read it."""

    path: Path
    template: str | None = None
    column: str | None = None
    encoding: str | None = None
    format: str | None = None
    header: str | None = None
    quoting: str | None = None
    carries: bool = False  # the fields of a text file's records too, as named columns' rows always are
    sheet: str | None = None
    full_text: bool = False  # each answer is to begin with its prompt, unless its row says otherwise
    # What `checked` finds:
    count: int = 0
    digest: str = ""  # of the rows, however the file spells them
    layout: Layout = field(default_factory=Layout)
    snapshot: Path | None = None  # the private copy from which the rows are read

    @property
    def named_columns(self) -> list[str]:
        """Returns the columns that make the prompt. With none, each row is a whole request."""
        return self._template.columns

    @contextmanager
    def checked(self) -> Iterator[Self]:
        """Copies the file, reads all of the copy, and yields an Input that reads from it.

        Raises RequestError for whatever would stop a run.
        """
        self._check_flags()
        with disk.scratch() as folder:
            snapshot = folder / self.path.name
            _take_snapshot(self.path, snapshot)
            yield replace(self, snapshot=snapshot)._read_through()

    def rows(self) -> Iterator[Row]:
        """Yields the rows in order. Once a table is checked, each of them has all of its columns."""
        self._check_flags()
        with self._open() as reader:
            blanks = reader.blank_cells(self.layout.columns)
            for row in reader.rows():
                record = row.record
                if self.full_text:
                    record = with_full_text(record)
                yield replace(row, record=record, carried=blanks | row.carried)

    @cached_property
    def _template(self) -> PromptTemplate:
        """Returns the maker of prompts for `--template` or `--column`."""
        return PromptTemplate(self.template, self.column, full_text=self.full_text)

    def _check_flags(self) -> None:
        """Raises RequestError for a wrong `--header`, or for columns named in a file without a header."""
        if self.header is not None and not is_header_option(self.header):
            raise RequestError(f"--header takes present, absent or a row's number; got {quote(self.header)}.")
        if self.named_columns and (self.header == "absent" or self.format == "text"):
            raise RequestError("--column and --template need a table with a header.")

    @contextmanager
    def _open(self) -> Iterator[RowReader]:
        """Yields a reader of the snapshot, or of the file itself while there is none."""
        options = TableOptions(self.header, self.quoting, self.named_columns, MAX_COLUMNS)
        path = self.snapshot or self.path
        with open_sheet(path, options, format=self.format, encoding=self.encoding, name=self.sheet) as sheet:
            yield RowReader(sheet, self._template, carries=self.carries)

    def _read_through(self) -> Self:
        """Reads every row, and returns this input with its count, digest and layout. Raises RequestError."""
        digest = hashlib.sha256()
        count = 0
        first_error = ""
        any_readable = False
        carried_keys: dict[str, Any] = {}
        with self._open() as reader:
            for row in reader.rows():
                count += 1
                digest.update(dumps([row.record, row.carried]).encode())
                carried_keys.update(row.carried)
                if not is_unreadable(row.record):
                    any_readable = True
                elif count == 1:
                    first_error = row.record["error"]
        if not count:
            raise RequestError(f"{self.path.name} holds no records.")
        if not any_readable and self.named_columns:
            raise RequestError(f"No row of {self.path.name} makes a prompt. The first: {first_error}")

        if isinstance(reader.sheet.content, Table):
            _report_left_out(reader.sheet.content)
        layout = layout_of(reader, tuple(carried_keys))
        return replace(self, count=count, digest=digest.hexdigest(), layout=layout)


def _take_snapshot(source: Path, copy: Path) -> None:
    """Copies the input, and refuses a file that changes meanwhile.

    A run reads its input more than once, while a pipe ends and a file can be saved again.
    """
    before = source.stat()
    with source.open("rb") as original, disk.writing(copy), copy.open("wb") as file:
        shutil.copyfileobj(original, file)
    after = source.stat()
    if source.is_file() and (before.st_size, before.st_mtime_ns) != (after.st_size, after.st_mtime_ns):
        raise RequestError(f"{source.name} changed while it was read. Run this again when it is complete.")


def _report_left_out(table: Table) -> None:
    """Warns of the rows that were not taken for data: a title, and repeats of the header."""
    if table.header.titles:
        title = "\n".join(" ".join(filter(None, row.texts)) for row in table.header.titles)
        logger.warning("Left out the title above the header in row %d: %s", table.header.number, quote(title))
    if table.repeat_count:
        logger.warning("Left out the rows that repeat the header: %d", table.repeat_count)
