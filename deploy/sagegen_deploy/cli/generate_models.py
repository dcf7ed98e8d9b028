"""The two kinds of model that `sagegen generate` asks: one that it loads, and one that runs elsewhere."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from itertools import tee
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sagegen.errors import RequestError
from sagegen.hooks import HookedModel
from sagegen.hooks.fingerprint import Fingerprint
from sagegen.hooks.script import Script, find_script
from sagegen_deploy.bundle import local_model, local_settings
from sagegen_deploy.script_environment import restart_for_script
from sagegen_deploy.tables import chat_choice
from sagegen_deploy.tables.answers import Ask, ModelWatch
from sagegen_deploy.tables.chat_choice import Sending, under_own_key
from sagegen_deploy.tables.partial_file import Answer, Run
from sagegen_deploy.tables.rows import Input

if TYPE_CHECKING:
    from sagegen_deploy.targets import Identity, RemoteModel

_SENDING = "choice of --chat or --raw"  # the name of that part of a run


class Model(ABC):
    @abstractmethod
    def prepare(self, *, install: bool) -> None:
        """Gets the model ready to be asked about. It may run the command again, in a script's environment."""

    @abstractmethod
    def takes_chats(self) -> bool:
        """Whether a plain prompt is to be sent as a chat."""

    @abstractmethod
    def run(self, table: Input, sending: Sending) -> Run:
        """Returns all that decides the answers to a table."""

    @abstractmethod
    def watch(self) -> ModelWatch | None:
        """Returns None if nothing needs to be checked during a run."""

    @abstractmethod
    def opened(self) -> "HookedModel | RemoteModel":
        """Returns the model that answers, which the caller closes."""

    @contextmanager
    def asking(self, sending: Sending) -> Iterator[Ask]:
        """Yields the function that answers records. It opens the model when it is called."""
        with ExitStack() as stack:

            def ask(records: Iterable[Any]) -> Iterator[Answer]:
                asked, kept = tee(records)
                answers = stack.enter_context(self.opened()).answer_records(map(sending.body, asked))
                return (under_own_key(record, answer) for answer, record in zip(answers, kept, strict=False))

            yield ask


class LocalModel(Model):
    def __init__(
        self, name: str, overrides: dict[str, Any], code: Path | None, region: str | None, profile: str | None
    ) -> None:
        self._name = name
        self._overrides = overrides
        self._code = code
        self._region = region
        self._profile = profile

    def prepare(self, *, install: bool) -> None:
        if install:
            restart_for_script(self._place, self._settings, self._code)

    def takes_chats(self) -> bool:
        return chat_choice.takes_chats(self._script.source, self._script.code)

    def run(self, table: Input, sending: Sending) -> Run:
        return Run(table.digest, Fingerprint(self._script).parts | {_SENDING: sending.value})

    def watch(self) -> None:
        """A loaded model stays as it is."""

    def opened(self) -> HookedModel:
        return HookedModel(self._script)

    @cached_property
    def _place(self) -> str | Path:
        return local_model(self._name, self._region, self._profile)

    @cached_property
    def _settings(self) -> dict[str, Any]:
        return local_settings(self._place, self._overrides, self._region, self._profile)

    @cached_property
    def _script(self) -> Script:
        return find_script(self._place, self._settings, self._code)


class RunningModel(Model):
    def __init__(
        self,
        place: str,
        overrides: dict[str, Any],
        code: Path | None,
        region: str | None,
        profile: str | None,
        *,
        watched: bool,
    ) -> None:
        from sagegen_deploy.targets import RemoteModel  # imports boto3

        if code:
            raise RequestError("A running model has its own script, so --code cannot be used.")
        self._place = place
        self._remote = RemoteModel(place, overrides, region, profile)
        self._watched = watched

    def prepare(self, *, install: bool) -> None:
        """It runs already."""

    def takes_chats(self) -> bool:
        return self._remote.takes_chats()

    def run(self, table: Input, sending: Sending) -> Run:
        return Run(table.digest, self._identity.parts | {_SENDING: sending.value}, self._identity.checked)

    def watch(self) -> ModelWatch | None:
        if not self._watched:
            return None
        return ModelWatch(self._identity.parts, lambda: self._remote.identity().parts)

    def opened(self) -> "RemoteModel":
        return self._remote

    @cached_property
    def _identity(self) -> "Identity":
        identity = self._remote.identity()
        if identity.changing and self._watched:
            raise RequestError(
                f"{self._place} is being updated, so two versions would answer. Wait until `sagegen status` "
                "shows it in service, or add --allow-model-change."
            )
        return identity
