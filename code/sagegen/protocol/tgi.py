"""What the `inputs` and `ask` shapes share: the details and the stream of Text Generation Inference."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from sagegen.protocol.keys import Keys
from sagegen.protocol.records import with_id
from sagegen.protocol.request import ParsedBody, Step, logprob
from sagegen.types import Completion, Message, Task, Token


class TgiRequest(ParsedBody):
    def _set_tasks(self, prompts: Sequence[str | list[Message]], keys: Keys, *, full_text: bool) -> None:
        """`full_text` is the shape's default, for when neither the request nor the settings say."""
        keys.take("options")  # the Hub API's wait_for_model and use_cache, which change no answer
        parameters = self._parameters(keys)
        self.tasks = [Task(prompt, parameters) for prompt in prompts]
        chosen = self.settings.parameters.given() | parameters.given()
        self._full_text = chosen.get("return_full_text", full_text)
        self._top_tokens = bool(chosen.get("top_n_tokens"))
        self._details = chosen.get("details", False) or self._top_tokens

    def _text(self, completion: Completion, task: int) -> str | list[Message]:
        prompt = self.tasks[task].prompt
        if not self._full_text:
            return completion.text
        if isinstance(prompt, str):
            return prompt + completion.text
        return [*prompt, {"role": "assistant", "content": completion.text}]

    def _object(self, key: str, completion: Completion, task: int) -> dict[str, Any]:
        """One returned sequence, with its text under `key`."""
        result: dict[str, Any] = {key: self._text(completion, task)}
        if self._details:
            tokens = completion.tokens
            result["details"] = _summary(completion) | {"prefill": [], "tokens": list(map(_token, tokens))}
            if self._top_tokens:
                result["details"]["top_tokens"] = [list(map(_token, token.top)) for token in tokens]
        elif completion.finish_reason == "timeout":
            result["truncated"] = True
        return with_id(result, self.id)

    def events(self, steps: Iterable[Step], sequences: int) -> Iterator[dict[str, Any]]:
        for step in steps:
            event: dict[str, Any] = {
                "index": step.position + 1,
                "token": _token(step.token),
                "generated_text": self._text(step.end, step.task) if step.end else None,
                "details": _summary(step.end) if step.end and self._details else None,
            }
            if self._top_tokens:
                event["top_tokens"] = list(map(_token, step.token.top))
            if sequences > 1:
                event["sequence"] = step.sequence
            if step.end and step.end.finish_reason == "timeout" and not self._details:
                event["truncated"] = True
            yield with_id(event, self.id)


def _token(token: Token) -> dict[str, Any]:
    return {"id": token.id, "text": token.text, "logprob": logprob(token), "special": token.special}


def _summary(completion: Completion) -> dict[str, Any]:
    summary = {
        "finish_reason": completion.finish_reason,
        "generated_tokens": len(completion.tokens),
        "input_length": completion.prompt_tokens,
        "seed": completion.seed,
    }
    return {**summary, "warnings": list(completion.warnings)} if completion.warnings else summary
