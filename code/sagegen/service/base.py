"""What every way of reaching a model offers. All of it is built on `answer`."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, overload

from sagegen.errors import AdapterError
from sagegen.service.ordered import answer_in_order
from sagegen.service.texts import text_pieces, texts_of
from sagegen.settings import Settings
from sagegen.types import EngineStats, Message, ModelInfo

_FIXED_ADAPTERS = "An engine that a toolkit's workers share keeps the adapters that it started with."


class Answerer(ABC):
    """Answers request bodies. It may be called from many threads, and those calls are batched."""

    settings: Settings

    @abstractmethod
    def answer(self, body: Any) -> Any:
        """Returns the JSON result of a body in any shape, a line for each record, or a stream's events.

        A bad request raises RequestError at once, also when it asks for a stream. `body` is left unchanged.
        """

    @abstractmethod
    def close(self) -> None:
        """Stops the engine and frees the model."""

    @overload
    def generate(self, prompt: str | Sequence[Message], **parameters: Any) -> str: ...
    @overload
    def generate(self, prompt: Sequence[str | Sequence[Message]], **parameters: Any) -> list[str]: ...
    def generate(self, prompt: Any, **parameters: Any) -> Any:
        """Returns the new text for a prompt or a chat, or a list of them for a list.

        With `num_return_sequences` above 1, each text is a list of texts. An answer that a limit cut short,
        or a prompt that lost text, gives an AnswerWarning.
        """
        return texts_of(self.answer(body_for(prompt, parameters)), prompt)

    def stream(self, prompt: str | Sequence[Message], **parameters: Any) -> Iterator[str]:
        """Yields the new text in pieces, as it is generated. Leaving early cancels the rest."""
        return text_pieces(self.answer(body_for(prompt, parameters) | {"stream": True}))

    def answer_records(self, records: Iterable[Any]) -> Iterator[dict[str, Any]]:
        """Yields one line for each record, in order. Only a window of them is held at a time."""
        return answer_in_order(self.answer, records, self.settings.max_batch_size)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Service(Answerer):
    """A model on sagegen's engine."""

    info: ModelInfo

    @abstractmethod
    def problem(self) -> str | None:
        """Returns why the engine is dead or stuck, or None when it is healthy. Never waits for it."""

    @abstractmethod
    def stats(self) -> EngineStats:
        """Returns the engine's counters, and the size of its queue, batch and KV cache now."""

    def add_adapter(self, name: str, folder: str | Path) -> None:
        """Serves the plain LoRA in `folder` as `name`, while requests run. A refusal changes nothing."""
        raise AdapterError(_FIXED_ADAPTERS)

    def remove_adapter(self, name: str) -> None:
        """Stops serving an adapter. Requests that have begun finish with it, and then its memory is free."""
        raise AdapterError(_FIXED_ADAPTERS)

    def __call__(self, inputs: Any, **parameters: Any) -> Any:
        """Answers as a transformers pipeline does, for a `predict_fn` that was written for one."""
        return self.answer({"inputs": inputs, "parameters": parameters})


def body_for(inputs: object, parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the body that asks for the new text alone. A dict is a whole body already."""
    if isinstance(inputs, Mapping):
        return {**inputs, **parameters}
    if "return_text" not in parameters:
        parameters = {"return_full_text": False, **parameters}
    return {"inputs": inputs, "parameters": dict(parameters)}
