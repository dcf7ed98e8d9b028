"""The two kinds of model that `sagegen generate` asks: one that it loads, and one that runs elsewhere."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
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
from sagegen_deploy.tables.chat_choice import Sending, asked_sending, default_sending, under_own_key
from sagegen_deploy.tables.partial_file import Answer, Run
from sagegen_deploy.tables.rows import Input

if TYPE_CHECKING:
    from sagegen_deploy.targets import Identity, RemoteModel

_SENDING = "choice of --chat or --raw"  # the name of that part of a run


@dataclass(frozen=True)
class ModelArguments:
    """What the command line says about the model."""

    name: str  # MODEL: a place to load from, a URL or an endpoint's name
    overrides: dict[str, Any]
    code: Path | None
    region: str | None
    profile: str | None


class Model(ABC):
    """A model as `sagegen generate` uses it, wherever it runs."""

    def __init__(self, arguments: ModelArguments) -> None:
        self.arguments = arguments

    @abstractmethod
    def prepare(self) -> None:
        """Gets the model ready to be asked about. It may run the command again, in a script's environment."""

    @abstractmethod
    def takes_chats(self) -> bool:
        """Returns whether a plain prompt is to be sent as a chat."""

    @abstractmethod
    def describe_run(self, table: Input, sending: Sending) -> Run:
        """Returns the digests of all that decides the answers to a table, which `--resume` compares."""

    @abstractmethod
    def watch(self) -> ModelWatch | None:
        """Returns what notices a change of the model during a run, or None if no check is needed."""

    @abstractmethod
    def opened(self) -> "HookedModel | RemoteModel":
        """Returns the model that answers, which the caller closes."""

    def choose_sending(self, chat: bool | None) -> Sending:
        """Returns how prompts are sent: as the flags say, or else as suits the model."""
        return asked_sending(chat, self.arguments.overrides) or default_sending(self.takes_chats())

    @contextmanager
    def asking(self, sending: Sending) -> Iterator[Ask]:
        """Yields the function that answers records. It opens the model when it is called."""
        with ExitStack() as stack:

            def ask(records: Iterable[Any]) -> Iterator[Answer]:
                records_to_send, records_to_match = tee(records)
                model = stack.enter_context(self.opened())
                answers = model.answer_records(map(sending.body, records_to_send))
                pairs = zip(answers, records_to_match, strict=False)
                return (under_own_key(record, answer) for answer, record in pairs)

            yield ask


class LocalModel(Model):
    """A model that this process loads. With `install`, a script first gets the packages that it lacks."""

    def __init__(self, arguments: ModelArguments, *, install: bool) -> None:
        super().__init__(arguments)
        self._install = install

    def prepare(self) -> None:
        if self._install:
            restart_for_script(self._place, self._settings, self.arguments.code)

    def takes_chats(self) -> bool:
        return chat_choice.takes_chats(self._script.source, self._script.code)

    def describe_run(self, table: Input, sending: Sending) -> Run:
        return Run(table.digest, Fingerprint(self._script).parts | {_SENDING: sending.value})

    def watch(self) -> None:
        """Returns None, since a loaded model stays as it is."""

    def opened(self) -> HookedModel:
        return HookedModel(self._script)

    @cached_property
    def _place(self) -> str | Path:
        """Returns the model's local path or Hub id. One in S3 is downloaded first."""
        return local_model(self.arguments.name, self.arguments.region, self.arguments.profile)

    @cached_property
    def _settings(self) -> dict[str, Any]:
        """Returns the overrides, with local copies in place of what they name in S3."""
        return local_settings(
            self._place, self.arguments.overrides, self.arguments.region, self.arguments.profile
        )

    @cached_property
    def _script(self) -> Script:
        """Returns the model's files with the user's script, if there is one. Nothing is loaded yet."""
        return find_script(self._place, self._settings, self.arguments.code)


class RunningModel(Model):
    """A server or an endpoint. If it is `watched`, a run stops when its model changes."""

    def __init__(self, arguments: ModelArguments, *, watched: bool) -> None:
        from sagegen_deploy.targets import RemoteModel  # imports boto3

        if arguments.code:
            raise RequestError("A running model has its own script, so --code cannot be used.")
        super().__init__(arguments)
        self._remote = RemoteModel(arguments.name, arguments.overrides, arguments.region, arguments.profile)
        self._watched = watched

    def prepare(self) -> None:
        """Does nothing, since the model runs already."""

    def takes_chats(self) -> bool:
        return self._remote.takes_chats()

    def describe_run(self, table: Input, sending: Sending) -> Run:
        return Run(table.digest, self._identity.parts | {_SENDING: sending.value}, self._identity.checked)

    def watch(self) -> ModelWatch | None:
        if not self._watched:
            return None
        return ModelWatch(self._identity.parts, lambda: self._remote.identity().parts)

    def opened(self) -> "RemoteModel":
        return self._remote

    @cached_property
    def _identity(self) -> "Identity":
        """Returns what tells the running model from another. Refuses a watched one that is being updated."""
        identity = self._remote.identity()
        if identity.changing and self._watched:
            raise RequestError(
                f"{self.arguments.name} is being updated, so two versions would answer. Wait until "
                "`sagegen status` shows it in service, or add --allow-model-change."
            )
        return identity
