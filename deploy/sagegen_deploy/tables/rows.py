"""An input file as rows: what each asks of the model, and the columns that go on to its answer."""

import hashlib
import logging
import math
import re
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from sagegen import disk
from sagegen.errors import RequestError, quote, suggest
from sagegen.parameters import normalize_key
from sagegen.protocol import dumps, read_records
from sagegen.protocol.records import is_unreadable, unreadable
from sagegen.protocol.tables import PROMPT_COLUMNS, NoPromptColumnError
from sagegen.service.base import body_for
from sagegen.settings.task import TEXT_KEYS
from sagegen_deploy.tables.sheets import BINARY, NoHeaderError, read_sheet

_PLACE = re.compile(r"\{\{|\}\}|\{([^{}]*)\}")
_CONTROL_TOKEN = re.compile(r"<\|[^<>\s]+\|>|</?s>|\[/?INST\]|<(start|end)_of_turn>")
_MAY_BE_TOKEN = re.compile(r"[<\[＜][^\s<\[＜]+[>\]＞]")
_ANSWER_KEYS = {"error", "error_type", "generated_text", *TEXT_KEYS.values()}
_NAME_THE_PROMPT = 'Say where the prompt is, with --column NAME or --template "Summarize: {NAME}".'


@dataclass(frozen=True)
class Row:
    record: Any  # a request's body, or what a reader puts in the place of one
    carried: dict[str, Any]

    def answered(self, line: dict[str, Any]) -> dict[str, Any]:
        """A column that an answer or an error would hide is renamed."""
        taken = (_ANSWER_KEYS | line.keys()) - {"id"}
        return {
            f"input_{name}" if name in taken else name: cell for name, cell in self.carried.items()
        } | line


@dataclass(frozen=True)
class Input:
    path: Path
    template: str | None = None
    column: str | None = None
    chat: bool = False
    encoding: str | None = None
    format: str | None = None
    header: str | None = None
    quoting: str | None = None
    carries: bool = False  # a record's own fields too, as a row's always are
    count: int = 0
    digest: str = ""  # of the rows, however the file spells them

    @contextmanager
    def checked(self) -> Iterator[Self]:
        """Reads it all once, and raises RequestError for what would stop a run."""
        self._check_flags()
        if not self.path.is_file():  # a pipe can be read only once
            with disk.scratch() as folder:
                with self.path.open("rb") as pipe, (folder / self.path.name).open("wb") as copy:
                    shutil.copyfileobj(pipe, copy)
                with replace(self, path=folder / self.path.name).checked() as checked:
                    yield checked
            return
        digest, count, readable, first = hashlib.sha256(), 0, False, None
        for row in self._rows():
            digest.update(dumps([row.record, row.carried]).encode())
            count, readable, first = count + 1, readable or not is_unreadable(row.record), first or row
        if first is None:
            raise RequestError(f"{self.path.name} holds no records.")
        if not readable and self._wanted:
            raise RequestError(
                f"No row of {self.path.name} makes a prompt. The first: {first.record['error']}"
            )
        yield replace(self, count=count, digest=digest.hexdigest())

    def rows(self) -> Iterator[Row]:
        """Without the warnings that checking gave."""
        readers = [
            logging.getLogger(name)
            for name in ("sagegen.protocol.tables", "sagegen.text.charsets", read_sheet.__module__)
        ]
        try:
            for logger in readers:
                logger.disabled = True
            yield from self._rows()
        finally:
            for logger in readers:
                logger.disabled = False

    @cached_property
    def _wanted(self) -> list[str]:
        """The columns that make the prompt."""
        named = (found[1] for found in _PLACE.finditer(self.template or "") if found[1] is not None)
        return [self.column] if self.column else list(named)

    def _check_flags(self) -> None:
        if self.column and self.template:
            raise RequestError("--column NAME is short for --template {NAME}; give only one.")
        if self.template is not None and not self._wanted:
            raise RequestError("--template names no column. Write one in braces, as in {body}.")
        if found := _CONTROL_TOKEN.search(self.template or ""):
            raise RequestError(
                f"--template gives plain text, in which {found[0]} is no control token. Add --chat for the "
                "model's chat template, or put such tokens in the setting prompt_template."
            )
        if self._wanted and (self.header == "absent" or self.format == "text"):
            raise RequestError("--column and --template need a table with a header.")
        if self.chat and not self._wanted:
            raise RequestError(f"With --input, --chat sends each row as a user's message. {_NAME_THE_PROMPT}")

    def _rows(self) -> Iterator[Row]:
        try:
            if self._wanted or (self.path.suffix.lower() in BINARY and not self.format):
                for cells, problem in read_sheet(
                    self.path, self._is_header, self.encoding, self.format, self.quoting
                ):
                    plain = {name: _plain(cell) for name, cell in cells.items()}
                    yield Row(unreadable(problem) if problem else self._record(plain), plain)
                return
            with self.path.open("rb") as file:
                layout = {"format": self.format, "header": self.header, "quoting": self.quoting}
                for record in read_records(file, self.path.name, self.encoding, **layout):
                    carries = self.carries and isinstance(record, dict) and not is_unreadable(record)
                    yield Row(record, record if carries else {})
        except NoHeaderError as error:
            raise RequestError(self._lacks(error.names)) from None
        except NoPromptColumnError as error:
            raise RequestError(f"{_NAME_THE_PROMPT} {error}") from None

    def _is_header(self, keys: Collection[str]) -> bool:
        wanted = set(map(normalize_key, self._wanted))
        return wanted.issubset(keys) if wanted else not PROMPT_COLUMNS.keys().isdisjoint(keys)

    def _lacks(self, names: Collection[str]) -> str:
        if not names:
            return "There are no columns: it is empty."
        found, keys = f"Its columns are {quote(', '.join(names))}.", list(map(normalize_key, names))
        if missing := [name for name in self._wanted if normalize_key(name) not in keys]:
            hint = suggest(missing[0], names) or (" For a brace itself, write two." if self.template else "")
            return f"The table has no column {quote(missing[0])}. {found}{hint}"
        return f"The table has no column 'inputs'. {found} {_NAME_THE_PROMPT}"

    def _record(self, cells: dict[str, Any]) -> Any:
        values = {normalize_key(name): cell for name, cell in cells.items()}
        if not self._wanted:
            return {
                PROMPT_COLUMNS.get(key, key): cell for key, cell in values.items() if cell not in (None, "")
            }
        if not self._is_header(values):
            return unreadable(self._lacks(cells))
        texts = {name: as_text(values[normalize_key(name)]) for name in self._wanted}
        if not "".join(texts.values()).strip():
            return unreadable(f"The row has nothing in {', '.join(texts)}.")
        prompt = (
            _PLACE.sub(lambda found: found[0][0] if found[1] is None else texts[found[1]], self.template)
            if self.template
            else texts[self._wanted[0]]
        )
        if self.chat:
            return body_for([{"role": "user", "content": prompt}], {})
        # Only where it can matter, since a script's own model or an older endpoint may not know the key.
        return body_for(prompt, {"split_special_tokens": True} if _MAY_BE_TOKEN.search(prompt) else {})


def as_text(cell: Any) -> str:
    return "" if cell is None else cell if isinstance(cell, str) else dumps(cell)


def _plain(cell: Any) -> Any:
    """As JSON data. Dates and decimals become their text."""
    if isinstance(cell, dict):
        return {str(key): _plain(value) for key, value in cell.items()}
    if isinstance(cell, list | tuple):
        return list(map(_plain, cell))
    if isinstance(cell, float) and not math.isfinite(cell):
        return None if math.isnan(cell) else str(cell)
    return cell if isinstance(cell, str | int | float | None) else str(cell).removesuffix(" 00:00:00")
