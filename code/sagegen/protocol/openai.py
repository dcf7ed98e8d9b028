"""What OpenAI's chat and completion shapes share."""

import time
import uuid
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

from sagegen.errors import RequestError, quote
from sagegen.parameters import MAX_TOP_TOKENS, Parameters
from sagegen.protocol.keys import Keys
from sagegen.protocol.request import ParsedBody, Step
from sagegen.types import Completion, Message, Task

_FINISH_REASONS = {"eos_token": "stop", "stop_sequence": "stop", "length": "length", "timeout": "length"}
# Labels for OpenAI's own bookkeeping, which no answer depends on.
_LABELS = ("user", "metadata", "safety_identifier", "prompt_cache_key", "service_tier")


class OpenAIRequest(ParsedBody):
    id_prefix: ClassVar[str]
    result_object: ClassVar[str]
    event_object: ClassVar[str]

    def _set_tasks(self, prompts: Sequence[str | list[Message]], keys: Keys, top: int | None) -> Parameters:
        """`top` is how many alternatives come with each log-probability; None asks for neither."""
        for key in _LABELS:
            keys.take(key)
        keys.refuse_unless("store", [False])
        options = keys.take("stream_options") or {}
        if not isinstance(options, Mapping):
            raise RequestError(f"stream_options: must be an object; got {quote(options)}.")
        self._usage_event = Keys(options).flag("include_usage")

        parameters = self._parameters(keys)
        if top is None and (parameters.details or parameters.top_n_tokens):
            top = parameters.top_n_tokens or 0
        self._logprobs = top is not None
        implied: dict[str, Any] = {"details": self._logprobs, "top_n_tokens": top or 0}
        chosen = self.settings.parameters.given() | parameters.given()
        several = chosen.get("num_return_sequences", 1) > 1
        if several and parameters.do_sample is None and chosen.get("num_beams", 1) == 1:
            implied["do_sample"] = True  # `n` asks for different answers, which greedy search cannot give
        parameters = parameters.model_copy(update=implied)
        self.tasks = [Task(prompt, parameters, default_top_k=0) for prompt in prompts]
        return parameters

    @abstractmethod
    def _choice(self, task: int, completion: Completion) -> dict[str, Any]:
        """A whole sequence, without its index and finish reason."""

    @abstractmethod
    def _delta(self, step: Step) -> dict[str, Any]:
        """One token, likewise."""

    def result(self, completions: Sequence[Sequence[Completion]]) -> dict[str, Any]:
        ends = [(task, completion) for task, group in enumerate(completions) for completion in group]
        choices = [
            {"index": index, **self._choice(task, end), "finish_reason": _FINISH_REASONS[end.finish_reason]}
            for index, (task, end) in enumerate(ends)
        ]
        return self._envelope(self.result_object) | {
            "choices": choices,
            "usage": _usage(end for _, end in ends),
        }

    def events(self, steps: Iterable[Step], sequences: int) -> Iterator[dict[str, Any]]:
        envelope = self._envelope(self.event_object)
        ends = []
        for step in steps:
            if step.end:
                ends.append(step.end)
            reason = _FINISH_REASONS[step.end.finish_reason] if step.end else None
            yield envelope | {
                "choices": [{"index": step.sequence, **self._delta(step), "finish_reason": reason}]
            }
        if self._usage_event:
            yield envelope | {"choices": [], "usage": _usage(ends)}

    def _envelope(self, kind: str) -> dict[str, Any]:
        return {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}" if self.id is None else self.id,
            "object": kind,
            "created": int(time.time()),
            "model": self.tasks[0].parameters.adapter_id or self.info.name,
        }


def top_count(value: object, field: str) -> int | None:
    if value is None:
        return None
    try:
        return Parameters.parse({"top_n_tokens": value}).top_n_tokens
    except RequestError:
        raise RequestError(
            f"{field}: must be a whole number from 0 to {MAX_TOP_TOKENS}; got {quote(value)}."
        ) from None


def _usage(completions: Iterable[Completion]) -> dict[str, int]:
    """A prompt counts once, however many sequences it gives."""
    prompt = generated = 0
    for completion in completions:
        prompt += completion.prompt_tokens if completion.index == 0 else 0
        generated += len(completion.tokens)
    return {"prompt_tokens": prompt, "completion_tokens": generated, "total_tokens": prompt + generated}
