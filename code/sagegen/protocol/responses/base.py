"""What the answers of all shapes have in common."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Annotated, Any

from pydantic import Field
from typing_extensions import TypedDict  # pydantic cannot read typing's before Python 3.12

from sagegen.errors import OverloadedError
from sagegen.protocol.bodies.base import Body
from sagegen.settings import Settings
from sagegen.types import Completion, Piece, ReplyFormat, Token

Json = dict[str, Any]

_LEAST_LOGPROB = -9999.0  # JSON has no minus infinity
_TIMED_OUT = (
    "The time ran out before the answer was complete. Stream it, send less at once, or raise max_time or the "
    "setting request_timeout."
)
_NO_TOKEN = Token(0, "", special=True)  # carries the end of a sequence that timed out before its first token


class Notices(TypedDict, total=False):
    """Each returned sequence, each OpenAI choice and a stream's last event may have these."""

    truncated: Annotated[bool, Field(description="A time-out, or a length that nobody set, cut the answer.")]
    warnings: Annotated[list[str], Field(description="What was lost of the prompt or the answer.")]


@dataclass(slots=True)
class StreamedToken:
    """One token of a stream."""

    task: int  # its prompt's place in the body
    sequence: int  # counted over all of the body's prompts
    position: int  # from 0, within the sequence
    token: Token
    completion: Completion | None  # set with the sequence's last token
    format: ReplyFormat


class Responder(ABC):
    """Writes the answer to one body, once: as a result, or as a stream's events."""

    def __init__(self, body: Body, settings: Settings, *, echoes_prompt: bool) -> None:
        self.body = body
        self._settings = settings
        self._echoes_prompt = echoes_prompt  # each sequence's text begins with its prompt

    def echoed_length(self) -> int:
        """Returns how many characters of the body's prompts and id the response will hold."""
        prompts = self.body.prompts
        length = len(prompts) * len(str(self.body.id or ""))
        if self._echoes_prompt:
            length += sum(len(str(prompt)) for prompt in prompts)
        num_sequences: int = self.body.parameter_or_setting("num_return_sequences", self._settings) or 1
        return num_sequences * length

    @abstractmethod
    def result(self, completions: Sequence[Sequence[Completion]]) -> Any:
        """Returns the whole response, from each prompt's completions in order."""

    def events(
        self, outputs: Iterable[Piece | Completion | None], sequences_per_prompt: Sequence[int]
    ) -> Generator[Json | None, None, None]:
        """Yields an event for each token in the engine's outputs. None, for "not yet", passes through."""
        num_sequences = sum(sequences_per_prompt)
        for streamed in _streamed_tokens(outputs, sequences_per_prompt):
            if streamed is None:
                yield None
            else:
                yield self._token_event(streamed, num_sequences)
        yield from self._closing_events()

    @abstractmethod
    def _token_event(self, streamed: StreamedToken, num_sequences: int) -> Json:
        """Returns the event for one token. `num_sequences` is how many the whole body returns."""

    def _closing_events(self) -> list[Json]:
        """Returns the events that follow the last token's."""
        return []


def _streamed_tokens(
    outputs: Iterable[Piece | Completion | None], sequences_per_prompt: Sequence[int]
) -> Iterator[StreamedToken | None]:
    """Yields every token once, also those that come only with their Completion, as a beam's do."""
    first_sequences = list(accumulate(sequences_per_prompt, initial=0))
    num_sent = [0] * first_sequences[-1]
    for output in outputs:
        if output is None:
            yield None
            continue
        sequence = first_sequences[output.task] + output.index
        if isinstance(output, Piece):
            yield StreamedToken(output.task, sequence, num_sent[sequence], output.token, None, output.format)
            num_sent[sequence] += 1
            continue
        tokens = output.tokens
        if len(tokens) <= num_sent[sequence]:  # a time-out can end a sequence with no new token
            tokens = (*tokens, _NO_TOKEN)
        last = len(tokens) - 1
        for position in range(num_sent[sequence], last + 1):
            completion = output if position == last else None
            yield StreamedToken(output.task, sequence, position, tokens[position], completion, output.format)


def notices(completion: Completion) -> Notices:
    """Returns the keys that say what the answer lacks, and what the model did not see of the prompt."""
    truncation = completion.truncation
    if completion.finish_reason == "timeout":
        truncation = _TIMED_OUT
    if truncation:
        return {"truncated": True, "warnings": [*completion.warnings, truncation]}
    if completion.warnings:
        return {"warnings": list(completion.warnings)}
    return {}


def scored_prompt(completion: Completion) -> tuple[Token, ...]:
    """Returns the prompt's tokens with their log-probabilities.

    Raises OverloadedError if the time ran out first, since a part of a score could pass for the whole.
    """
    if not completion.prefill:
        raise OverloadedError("The time ran out before the prompt was scored. Send fewer prompts at once.")
    return completion.prefill


def finite_logprob(token: Token) -> float | None:
    """Returns a token's log-probability as a number that JSON can spell, or None if it has none."""
    if token.logprob is None:
        return None
    return max(_LEAST_LOGPROB, token.logprob)
