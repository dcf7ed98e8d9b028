"""Counts a run's answers, errors and warnings, for its last line."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

from sagegen.errors import RequestError
from sagegen.protocol.shortfalls import warnings_of
from sagegen_deploy.terminal import console, harmless


@dataclass
class Tally:
    """How many records a run answered, and how many of them have an error or a warning."""

    count: int = 0
    errors: int = 0
    warned: int = 0  # the answered records that have a warning
    first_error: str = ""
    first_warning: str = ""

    @classmethod
    def of(cls, answers: Iterable[dict[str, Any]]) -> Self:
        """Returns the tally of these answers."""
        tally = cls()
        for answer in answers:
            tally.add(answer)
        return tally

    def add(self, answer: dict[str, Any]) -> None:
        """Counts the next record's answer, and keeps the first error and the first warning."""
        self.count += 1
        if "error" in answer:
            self.errors += 1
            self.first_error = self.first_error or f"record {self.count:,}: {answer['error']}"
            return
        warnings = warnings_of(answer)
        if warnings:
            self.warned += 1
            self.first_warning = self.first_warning or f"record {self.count:,}: {warnings[0]}"

    def require_count(self, num_rows: int) -> None:
        """Raises RequestError unless there was exactly one answer for each of the input's rows."""
        if self.count != num_rows:
            raise RequestError(
                f"The input has {num_rows:,} records, but {self.count:,} answers came. Run the command again."
            )

    def summary(self) -> str:
        """Returns the run's last line: the counts, with the first error and the first warning."""
        text = f"Answered {self.count:,} records, with 0 errors."
        if self.errors:
            text = (
                f"Answered {self.count - self.errors:,} records; {self.errors:,} of {self.count:,} records "
                f"have an error line in place of an answer. The first is {self.first_error}"
            )
        if self.warned:
            text += (
                f" {self.warned:,} of {self.count:,} records have a warning, in the column 'warnings'. "
                f"The first is {self.first_warning}"
            )
        return text

    def report(self) -> None:
        """Prints the run's last line, or raises it as a RequestError if any record failed."""
        if self.errors:
            raise RequestError(self.summary())
        console.print(harmless(self.summary()))
