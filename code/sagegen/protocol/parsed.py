"""What every body shape has: tasks for the generator, and a way to present what comes back."""

import hashlib
import logging
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from sagegen.errors import NotFoundError, OverloadedError, RequestError, quote, suggest
from sagegen.parameters import Parameters
from sagegen.protocol.fields import END_USER_KEYS, Fields, check_object
from sagegen.protocol.limits import MAX_STREAMED_ID, check_echo
from sagegen.protocol.records import is_id
from sagegen.protocol.tools import check_size
from sagegen.settings import Settings
from sagegen.types import Completion, Ending, Message, ModelInfo, Piece, ReplyFormat, Task, Token, TokenIds

logger = logging.getLogger(__name__)

ADAPTER_HEADER = "X-Amzn-SageMaker-Adapter-Identifier"
_LEAST_LOGPROB = -9999.0  # JSON has no minus infinity
_TIMED_OUT = (
    "The time ran out before the answer was complete. Stream it, send less at once, or raise max_time or the "
    "setting request_timeout."
)
_NO_TOKEN = Token(0, "", special=True)  # carries the end of a sequence that timed out before its first token


@dataclass(slots=True)
class StreamedToken:
    """One token of a stream."""

    task: int
    sequence: int  # counted over all of the request's tasks
    position: int  # from 0, within the sequence
    token: Token
    end: Completion | None  # set with the sequence's last token
    format: ReplyFormat


class ParsedBody(ABC):
    """A validated body. Any fault raises RequestError."""

    tasks: list[Task]
    echoes = False  # each sequence's text begins with its prompt

    def __init__(self, fields: Fields, settings: Settings, info: ModelInfo, adapter: str | None) -> None:
        self.settings, self.info, self._adapter = settings, info, adapter
        self.stream = bool(fields.flag("stream"))
        self.id = fields.take("id")
        if self.id is not None and not is_id(self.id):
            raise RequestError(f"id: must be text or a number; got {quote(self.id)}.")
        if self.stream and len(str(self.id)) > MAX_STREAMED_ID:
            raise RequestError(f"id: every event repeats it, so it may have {MAX_STREAMED_ID:,} characters.")
        fields.take("sagemaker_base_url")  # LiteLLM leaves its own address option in the body
        self.model = fields.take("model")
        if not isinstance(self.model, str | None):
            raise RequestError(f"model: must be text; got {quote(self.model)}.")
        self._check_model()
        self._cache_salt = _cache_salt(fields)
        self._read(fields)
        if self.stream and self.tasks[0].parameters.decoder_input_details:
            raise RequestError("stream: a stream cannot score the prompt or spell its ids; leave it out.")
        self.ignored = list(fields.left)

    def _check_model(self) -> None:
        """Refuses a `model` that is not served, where the base could be mistaken for an adapter.

        Elsewhere there is one model to answer, and clients put any word there, such as "dummy".
        """
        rule = self.settings.unknown_models
        if rule == "auto":
            rule = "refuse" if self.info.adapters or self.info.has_had_adapters else "ignore"
        if not self.model or rule == "ignore":
            return
        served = [name for name in (self.info.name, self.settings.endpoint_name, *self.info.adapters) if name]
        if self.model not in served:
            raise NotFoundError(
                f"model: {quote(self.model)} is not served here. Leave it out, or send one of "
                f"{', '.join(served)}.{suggest(self.model, served)}"
            )

    @abstractmethod
    def _read(self, fields: Fields) -> None:
        """Takes the shape's own fields, and sets `tasks`."""

    def echoed(self) -> int:
        """How many characters of its prompts and its id the response will hold."""
        sequences: int = self._with_defaults(self.tasks[0].parameters).get("num_return_sequences", 1)
        prompts = sum(len(str(task.prompt)) for task in self.tasks) if self.echoes else 0
        return sequences * (prompts + len(self.tasks) * len(str(self.id or "")))

    def _endings(
        self, prompts: Sequence[str | TokenIds | Sequence[Message]], fields: Fields, *, prefill: bool
    ) -> list[Ending]:
        """With `prefill`, an assistant's last message is continued unless the request says otherwise."""
        continued, reply = fields.flag("continue_final_message"), fields.flag("add_generation_prompt")
        if continued and reply:
            raise RequestError("continue_final_message and add_generation_prompt are both true; choose one.")
        if continued and self.info.seq2seq:
            raise RequestError("continue_final_message: a seq2seq model cannot continue text; leave it out.")
        if (continued or reply is False) and all(isinstance(prompt, str | TokenIds) for prompt in prompts):
            key = "continue_final_message" if continued else "add_generation_prompt"
            raise RequestError(f"{key}: is for a chat, and the prompt is text. Leave it out, or send a chat.")
        prefill = prefill and continued is None and not reply and not self.info.seq2seq

        def ending(chat: Sequence[Message]) -> Ending:
            if continued or (prefill and chat[-1]["role"] == "assistant"):
                return "continued"
            return "closed" if reply is False else "reply"

        return ["reply" if isinstance(prompt, str | TokenIds) else ending(prompt) for prompt in prompts]

    def _template_variables(self, fields: Fields) -> Mapping[str, Any]:
        key = "chat_template_kwargs"
        given = check_size(dict(check_object(fields.take(key) or {}, key)), key)
        return {str(name): value for name, value in given.items()}

    def _parameters(self, fields: Fields) -> Parameters:
        """The fields that are left, so a subclass calls this after taking its own."""
        parameters = fields.parameters(ignore_unknown=self.settings.unknown_keys == "warn")
        model = self.model if self.model in self.info.adapters else None
        places = {ADAPTER_HEADER: self._adapter, "model": model, "adapter_id": parameters.adapter_id}
        named = {name: place for place, name in places.items() if name is not None}
        if len(named) > 1:
            (first, here), (second, there), *_ = named.items()
            raise RequestError(
                f"{here} names the adapter {quote(first)} and {there} {quote(second)}; send only one."
            )
        return parameters.model_copy(update={"adapter_id": next(iter(named))}) if named else parameters

    def _with_defaults(self, parameters: Parameters) -> dict[str, Any]:
        return self.settings.parameters.given() | parameters.given()

    @abstractmethod
    def result(self, completions: Sequence[Sequence[Completion]]) -> Any:
        """The response, from each task's completions in order."""

    def events(
        self, stream: Iterable[StreamedToken | None], sequences: int
    ) -> Generator[dict[str, Any] | None, None, None]:
        """The stream's events. `sequences` is how many the whole request returns. None passes through."""
        for streamed in stream:
            yield None if streamed is None else self._event(streamed, sequences)
        yield from self._closing_events()

    @abstractmethod
    def _event(self, streamed: StreamedToken, sequences: int) -> dict[str, Any]:
        """The event for one token."""

    def _closing_events(self) -> list[dict[str, Any]]:
        """What follows the last token's event."""
        return []


def _cache_salt(fields: Fields) -> str:
    """A digest of all that names the end user. Requests share cached prompts only if it is the same."""
    names = [fields.take(key) for key in END_USER_KEYS]
    if not any(name is not None for name in names):
        return ""
    return hashlib.sha256(ascii(names).encode()).hexdigest()


def notices(completion: Completion) -> dict[str, Any]:
    """The keys that tell a caller what the answer lacks, and what the model did not see of the prompt."""
    truncation = _TIMED_OUT if completion.finish_reason == "timeout" else completion.truncation
    if truncation:
        return {"truncated": True, "warnings": [*completion.warnings, truncation]}
    if completion.warnings:
        return {"warnings": list(completion.warnings)}
    return {}


def review(bodies: Sequence[ParsedBody]) -> None:
    """What is checked and logged once for a request, however many records it has."""
    check_echo(sum(body.echoed() for body in bodies))
    if ignored := list(dict.fromkeys(key for body in bodies for key in body.ignored)):
        logger.warning("Ignored unknown keys: %s.", quote(ignored))


def streamed_tokens(
    events: Iterable[Piece | Completion | None], sequences: Sequence[int]
) -> Iterator[StreamedToken | None]:
    """Every token once, also those that come only with their Completion, as a beam's do.

    None passes through.
    """
    firsts = list(accumulate(sequences, initial=0))
    sent = [0] * firsts[-1]
    for event in events:
        if event is None:
            yield None
            continue
        sequence = firsts[event.task] + event.index
        if isinstance(event, Piece):
            yield StreamedToken(event.task, sequence, sent[sequence], event.token, None, event.format)
            sent[sequence] += 1
            continue
        # A time-out can end a sequence with no new token.
        tokens = event.tokens if len(event.tokens) > sent[sequence] else (*event.tokens, _NO_TOKEN)
        last = len(tokens) - 1
        for position in range(sent[sequence], last + 1):
            end = event if position == last else None
            yield StreamedToken(event.task, sequence, position, tokens[position], end, event.format)


def prefill_of(completion: Completion) -> tuple[Token, ...]:
    """Raises OverloadedError, since a part of a score could pass for the whole."""
    if not completion.prefill:
        raise OverloadedError("The time ran out before the prompt was scored. Send fewer prompts at once.")
    return completion.prefill


def logprob(token: Token) -> float | None:
    return None if token.logprob is None else max(_LEAST_LOGPROB, token.logprob)
