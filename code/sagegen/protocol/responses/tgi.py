"""The answers to `inputs` and `ask`, with Text Generation Inference's details and stream."""

from collections.abc import Sequence
from typing import Any

from sagegen.protocol.bodies.tgi import AskBody, InputsBody, TgiBody
from sagegen.protocol.records import with_id
from sagegen.protocol.responses.base import (
    Json,
    Responder,
    StreamedToken,
    finite_logprob,
    notices,
    scored_prompt,
)
from sagegen.settings import Settings
from sagegen.settings.task import TEXT_KEYS, pipeline_of
from sagegen.types import Completion, Message, ModelInfo, Token


class TgiResponder(Responder):
    """What the answers to `inputs` and `ask` have in common."""

    def __init__(self, body: TgiBody, settings: Settings, info: ModelInfo, *, echo_default: bool) -> None:
        echoes_prompt = body.parameter_or_setting("return_full_text", settings)
        if echoes_prompt is None:
            echoes_prompt = echo_default
        super().__init__(body, settings, echoes_prompt=echoes_prompt)
        self._id = body.id
        self._seq2seq = info.seq2seq
        self._lists_top_tokens = bool(body.parameter_or_setting("top_n_tokens", settings))
        self._scores_prompt = bool(body.parameter_or_setting("decoder_input_details", settings))
        asks_for_details = bool(body.parameter_or_setting("details", settings))
        self._has_details = asks_for_details or self._lists_top_tokens or self._scores_prompt

    def _generated_text(self, completion: Completion, task: int) -> str | list[Message]:
        """Returns the new text, or as full text the prompt or the chat with the new text added."""
        if not self._echoes_prompt:
            return completion.text
        prompt: Any = self.body.prompts[task]
        if isinstance(prompt, str):
            return prompt + completion.text
        if self.body.ending_of(prompt, seq2seq=self._seq2seq) == "continued":
            *earlier, last = prompt
            return [*earlier, {**last, "content": last["content"] + completion.text}]
        return [*prompt, {"role": "assistant", "content": completion.text}]

    def _sequence_json(self, text_key: str, completion: Completion, task: int) -> Json:
        """Returns one finished sequence, with its text under `text_key`."""
        sequence: Json = {text_key: self._generated_text(completion, task)}
        if self._has_details:
            sequence["details"] = self._full_details(completion)
        sequence.update(notices(completion))
        return with_id(sequence, self._id)

    def _full_details(self, completion: Completion) -> Json:
        """Returns a sequence's details with its tokens listed."""
        tokens = list(completion.tokens)  # each reading would make them anew
        details = _summary(completion)
        details["prefill"] = []
        if self._scores_prompt:
            details["prefill"] = list(map(_token_json, scored_prompt(completion)))
        details["tokens"] = list(map(_token_json, tokens))
        if self._lists_top_tokens:
            details["top_tokens"] = [list(map(_token_json, token.top)) for token in tokens]
        return details

    def _token_event(self, streamed: StreamedToken, num_sequences: int) -> Json:
        event: Json = {
            "index": streamed.position + 1,
            "token": _token_json(streamed.token),
            "generated_text": None,
            "details": None,
        }
        if self._lists_top_tokens:
            event["top_tokens"] = list(map(_token_json, streamed.token.top))
        if num_sequences > 1:
            event["sequence"] = streamed.sequence
        if streamed.completion:
            event["generated_text"] = self._generated_text(streamed.completion, streamed.task)
            if self._has_details:
                event["details"] = _summary(streamed.completion)
            event.update(notices(streamed.completion))
        return with_id(event, self._id)


class InputsResponder(TgiResponder):
    """Gives what transformers' pipelines and TGI gave."""

    body: InputsBody

    def __init__(self, body: InputsBody, settings: Settings, info: ModelInfo) -> None:
        super().__init__(body, settings, info, echo_default=not info.seq2seq)

    def result(self, completions: Sequence[Sequence[Completion]]) -> list[Any]:
        text_key = TEXT_KEYS[pipeline_of(self._settings.task) or "text2text-generation"]
        groups = [
            [self._sequence_json(text_key, completion, task) for completion in group]
            for task, group in enumerate(completions)
        ]
        if not self.body.has_prompt_list:
            return groups[0]
        if self._seq2seq and all(len(group) == 1 for group in groups):
            return [group[0] for group in groups]
        return groups


class AskResponder(TgiResponder):
    """Gives `{"answer": "..."}`, and for several sequences all of them in `answers`."""

    def __init__(self, body: AskBody, settings: Settings, info: ModelInfo) -> None:
        super().__init__(body, settings, info, echo_default=False)

    def result(self, completions: Sequence[Sequence[Completion]]) -> Json:
        answers = [self._sequence_json("answer", completion, task=0) for completion in completions[0]]
        if len(answers) > 1:
            return answers[0] | {"answers": answers}
        return answers[0]


def _token_json(token: Token) -> Json:
    return {"id": token.id, "text": token.text, "logprob": finite_logprob(token), "special": token.special}


def _summary(completion: Completion) -> Json:
    """Returns the details that list no token."""
    summary: Json = {
        "finish_reason": completion.finish_reason,
        "generated_tokens": len(completion.tokens),
        "input_length": completion.prompt_tokens,
        "seed": completion.seed,
    }
    if completion.warnings:
        summary["warnings"] = list(completion.warnings)
    return summary
