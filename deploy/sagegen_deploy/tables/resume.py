"""Chooses the partial file that a run writes to: a new one, or that of a stopped run of the same model."""

import itertools
import os
import re
import shutil
from collections.abc import Iterable
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from sagegen import disk
from sagegen.errors import RequestError
from sagegen_deploy.tables import first_format
from sagegen_deploy.tables.chat_choice import Sending
from sagegen_deploy.tables.partial_file import Answer, PartialFile, Run, encode_line, read_run
from sagegen_deploy.tables.rows import Input
from sagegen_deploy.terminal import console, harmless

_UNCHECKED = "An earlier run gave this answer, and sagegen cannot tell whether its model was the same."
_OTHER_MODEL = "An earlier run gave this answer, with another model or other settings."
_KEEP_THEM = "To keep those answers all the same, each marked with a warning, add --allow-model-change."


@dataclass(frozen=True)
class PartialFiles:
    """The files FILE.partial-RUN-N beside an output, as one run sees them."""

    output: Path
    table: Input
    run: Run

    def start(self) -> PartialFile:
        """Begins a new file. Another one may hold a stopped run's answers, or a running one's."""
        stopped = self._stopped_files(self.run.name)
        if stopped:
            name = harmless(stopped[0].name)
            console.print(f"Starting again. --resume would go on from {name}.", style="yellow")
        return self._create(())

    def resume(self, command: first_format.Command, *, allow_model_change: bool) -> PartialFile:
        """Opens a stopped run's file. Raises RequestError if its answers are not this run's."""
        for path in self._stopped_files(self.run.name):
            if read_run(path) == self.run and self.run.checked:
                return PartialFile(path)
        stopped = {path: read_run(path) for path in self._stopped_files()}
        if not stopped:
            console.print("There is no stopped run to go on from, so this one starts at the first record.")
            return self._create(())
        for path, run in stopped.items():
            if run == self.run:
                return self._take_over(path, _UNCHECKED)
        for path, run in stopped.items():
            if run is None and self._is_same_command(path, command):
                return self._from_first_format(path, command, allow_model_change)
        for path, run in stopped.items():
            if run and run.rows == self.run.rows:
                if not allow_model_change:
                    raise _other_model_error(path, run, self.run)
                return self._take_over(path, _OTHER_MODEL)
        for path, run in stopped.items():
            if run is None:
                if not allow_model_change:
                    raise RequestError(
                        f"{path.name} is from sagegen's first release, and may be from other rows, another "
                        f"template or another model. Leave out --resume to start again. {_KEEP_THEM}"
                    )
                return self._move_answers(path, first_format.read_answers(path, self.table), _UNCHECKED)
        raise RequestError(
            f"{next(iter(stopped)).name} is from other rows, another template or another model. Run the "
            "command that made it, or leave out --resume to start again."
        )

    def remove_others(self) -> None:
        """Removes the files of this run's earlier attempts. One that is open is left."""
        for path in self._stopped_files(self.run.name):
            with suppress(OSError):
                path.unlink()

    @property
    def _real_output(self) -> Path:
        """Returns the output's path with its links resolved. The partial files lie beside that."""
        return Path(os.path.realpath(self.output))  # a link stays a link

    def _stopped_files(self, run_name: str = r"\w{8}") -> list[Path]:
        """Returns the files of runs that are over, with the longest first."""
        pattern = re.compile(rf"{re.escape(self._real_output.name)}\.partial-{run_name}-\d+")
        paths = [
            path for path in self._real_output.parent.glob("*.partial-*") if pattern.fullmatch(path.name)
        ]
        paths = [path for path in paths if disk.is_abandoned(path) and path.stat().st_size]
        return sorted(paths, key=lambda path: path.stat().st_size, reverse=True)

    def _is_same_command(self, path: Path, command: first_format.Command) -> bool:
        """Returns whether a file of format 1 is named for this command and table.

        False proves nothing: format 1 read some cells in another way, which gives another name.
        """
        return f".partial-{command.run_name(self.table)}-" in path.name

    def _from_first_format(
        self, path: Path, command: first_format.Command, allow_model_change: bool
    ) -> PartialFile:
        """Goes on from this command's file of format 1. Refuses to mix raw prompts' answers with chats'."""
        warning = _UNCHECKED
        if command.sending is Sending.CHAT_IF_PLAIN:
            if not allow_model_change:
                raise RequestError(
                    f"{path.name} holds answers to raw prompts, and the rest would go through the chat "
                    f"template. Add --raw, or leave out --resume to start again. {_KEEP_THEM}"
                )
            warning = _OTHER_MODEL
        return self._move_answers(path, first_format.read_answers(path, self.table), warning)

    def _take_over(self, path: Path, warning: str) -> PartialFile:
        """Goes on from another run's file of the present format, and marks its answers with `warning`."""
        with closing(PartialFile(path)) as earlier:
            return self._move_answers(path, earlier.answers(), warning)

    def _move_answers(self, path: Path, answers: Iterable[Answer], warning: str) -> PartialFile:
        """Moves another run's answers to a file of this run's, each with a warning that says so."""
        partial = self._create(_with_warning(answer, warning) for answer in answers)
        path.unlink()
        console.print(
            f"Going on from {harmless(path.name)}. Its {partial.count:,} records may be another model's, so "
            "they are marked in the column 'warnings'.",
            style="yellow",
        )
        return partial

    def _create(self, answers: Iterable[Answer]) -> PartialFile:
        """Creates this run's partial file with `answers` in it, and opens it.

        The file takes its name only when it is whole, so a kill leaves no shorter copy to go on from.
        """
        with disk.scratch(self._real_output.parent) as folder:
            draft = folder / "partial"
            with draft.open("wb") as file:
                file.write(self.run.header())
                for number, (answer, row) in enumerate(zip(answers, self.table.rows(), strict=False), 1):
                    file.write(encode_line(number, row.carried, answer))
            path = self._claim_name()
            disk.commit(draft, path)
        return PartialFile(path)

    def _claim_name(self) -> Path:
        """Creates an empty file under the first free name FILE.partial-RUN-N, and returns its path."""
        numbers = itertools.count(1)
        while True:
            path = Path(f"{self._real_output}.partial-{self.run.name}-{next(numbers)}")
            with suppress(FileExistsError):
                path.touch(exist_ok=False)
                with suppress(OSError):
                    shutil.copymode(self._real_output, path)  # private answers stay private
                return path


def _with_warning(answer: Answer, warning: str) -> Answer:
    """Returns the answer with `warning` added once. An error is left as it is."""
    warnings = answer.get("warnings", [])
    if not isinstance(warnings, list):
        warnings = [warnings]
    if "error" in answer or warning in warnings:
        return answer
    return answer | {"warnings": [*warnings, warning]}


def _other_model_error(path: Path, earlier: Run, present: Run) -> RequestError:
    """Returns the refusal to go on from a file whose answers came from another model."""
    return RequestError(
        f"{path.name} holds another model's answers: {changed_parts(earlier.model, present.model)} changed. "
        f"Put that back, or leave out --resume to start again. {_KEEP_THEM}"
    )


def changed_parts(earlier: dict[str, str], present: dict[str, str]) -> str:
    """Names the parts of a model that differ, as in "the settings and the weights"."""
    names = [name for name in earlier | present if earlier.get(name) != present.get(name)]
    return " and ".join(f"the {name}" for name in names)
