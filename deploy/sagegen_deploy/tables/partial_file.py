"""The file that holds a run's answers until its output is written, and that `--resume` goes on from.

It is JSON Lines. The first line has the format's version and the run. Each other line has a record's number,
its cells and its answer. A line with the number of an earlier one takes its place.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, BinaryIO

from sagegen import disk
from sagegen.errors import GenerationError, OverloadedError, RequestError
from sagegen.hooks.fingerprint import digest_of
from sagegen.protocol import dumps
from sagegen.protocol.records import is_unreadable
from sagegen.protocol.shortfalls import TRUNCATED

FORMAT = 2  # format 1 has no header
_FORMAT_KEY = "sagegen_resume_format"
# Asking again may mend these even if nothing else changes.
_TRANSIENT_ERRORS = (TRUNCATED, GenerationError.error_type, OverloadedError.error_type)

Answer = dict[str, Any]


@dataclass(frozen=True)
class Run:
    """All that decides a run's answers."""

    rows: str  # the digest of the rows and their prompts
    model: dict[str, str]  # a digest for each part of the model, by the word that a message has for it
    checked: bool = True  # False when a remote model does not tell enough to know it again

    @property
    def name(self) -> str:
        """Returns the short digest that stands for this run in a partial file's name."""
        return digest_of(asdict(self))[:8]

    def header(self) -> bytes:
        """Returns the first line of this run's partial file."""
        return f"{dumps({_FORMAT_KEY: FORMAT, **asdict(self)})}\n".encode()


def read_run(path: Path) -> Run | None:
    """Returns the run that a file is of, or None for a file without a header."""
    with path.open("rb") as file:
        header = next(read_lines(file), {})
    if _FORMAT_KEY not in header:
        return None
    if header[_FORMAT_KEY] != FORMAT:
        raise RequestError(
            f"{path.name} is from a newer sagegen. Go on with that one, or leave out --resume to start again."
        )
    return Run(header["rows"], header["model"], header["checked"])


def read_lines(file: BinaryIO) -> Iterator[dict[str, Any]]:
    """Yields each line's object, up to a line that a kill or a crash left broken."""
    for line in file:
        try:
            content = json.loads(line)
        except ValueError:
            return
        if not line.endswith(b"\n") or not isinstance(content, dict):
            return
        yield content


def encode_line(number: int, cells: Mapping[str, Any], answer: Answer) -> bytes:
    """Returns the line that saves the answer to record `number`."""
    return f"{dumps({'record': number, 'cells': cells, 'answer': answer})}\n".encode()


class PartialFile:
    """An open partial file, which knows the records that have been answered and those that failed."""

    def __init__(self, path: Path) -> None:
        """Opens and locks a file that has its header."""
        self.path = path
        self._file = path.open("rb+")
        disk.hold(self._file)
        self._load_index()

    def add(self, number: int, cells: Mapping[str, Any], answer: Answer) -> None:
        """Saves the answer to the next record, or to one of `to_ask_again`. Records are numbered from 1."""
        line = encode_line(number, cells, answer)
        self._file.write(line)
        self._file.flush()
        self._index_line(number, answer, self.size + len(line))

    def answers(self) -> Iterator[Answer]:
        """Yields each record's latest answer, in order."""
        with self.path.open("rb") as file, self.path.open("rb") as later:
            file.readline()
            number = 0
            for line in read_lines(file):
                if line["record"] <= number:
                    continue
                number += 1
                if number in self._replaced:
                    later.seek(self._replaced[number])
                    yield json.loads(later.readline())["answer"]
                else:
                    yield line["answer"]

    def roll_back(self, size: int) -> None:
        """Forgets the answers that came since the file had that size."""
        self._file.truncate(size)
        self._load_index()

    def close(self) -> None:
        """Closes the file, and cuts off a last line that was not written whole."""
        with suppress(OSError):  # every line was flushed, so only a write that has failed already is left
            self._file.close()
        with suppress(OSError), self.path.open("rb+") as file:
            file.truncate(self.size)  # a full disk takes half a line

    def _load_index(self) -> None:
        """Reads which records the file holds, and truncates it after its last sound line."""
        self.count = 0  # of the records that have an answer or an error
        self.to_ask_again: set[int] = set()  # those with an error, which another limit or model may mend
        self.failed: set[int] = set()  # those of them for which the file is worth keeping
        self._replaced: dict[int, int] = {}  # where a record's later line starts
        self._file.seek(0)
        self.size = len(self._file.readline())
        for line in read_lines(self._file):
            if line.get("record") not in range(1, self.count + 2) or not isinstance(line.get("answer"), dict):
                break
            self._index_line(line["record"], line["answer"], self._file.tell())
        self._file.seek(self.size)
        self._file.truncate()

    def _index_line(self, number: int, answer: Answer, end: int) -> None:
        """Records that the line which ends at byte `end` holds the answer to record `number`."""
        if number <= self.count:
            self._replaced[number] = self.size
        self.count = max(self.count, number)
        self.size = end
        self.failed.discard(number)
        self.to_ask_again.discard(number)
        if "error" in answer and not is_unreadable(answer):
            self.to_ask_again.add(number)
        if "error" in answer and answer.get("error_type") in _TRANSIENT_ERRORS:
            self.failed.add(number)
