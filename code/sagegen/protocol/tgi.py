"""Text Generation Inference's shapes, `inputs` and `ask`, with their details and their stream."""

from collections.abc import Mapping, Sequence
from typing import Any

from sagegen.errors import RequestError, quote
from sagegen.protocol.fields import Fields, check_chat, check_object, check_text, refuse_parameters_in
from sagegen.protocol.limits import check_count
from sagegen.protocol.parsed import ParsedBody, StreamedToken, logprob, notices, prefill_of
from sagegen.protocol.records import with_id
from sagegen.settings.task import TEXT_KEYS, pipeline_of
from sagegen.types import Completion, Message, Task, Token

# They changed no answer of a seq2seq pipeline, where return_text did not ask for the prompt.
_INERT_IN_PIPELINES = ("return_text", "batch_size", "num_workers")


class TgiRequest(ParsedBody):
    _pipeline: str | None = None  # the one that this body is answered as

    def _set_tasks(self, prompts: Sequence[str | list[Message]], fields: Fields, *, full_text: bool) -> None:
        """`full_text` is the shape's default, for when neither the request nor the settings say."""
        # The Hub API's wait_for_model and use_cache, which change no answer.
        refuse_parameters_in("options", check_object(fields.take("options") or {}, "options"))
        endings = self._endings(prompts, fields, prefill=True)  # as transformers' pipeline does
        variables, parameters = self._template_variables(fields), self._parameters(fields)
        self._prompts = prompts
        self.tasks = [
            Task(
                prompt,
                parameters,
                ending=ending,
                implies_sampling=not self._pipeline,
                template_variables=variables,
                cache_salt=self._cache_salt,
            )
            for prompt, ending in zip(prompts, endings, strict=True)
        ]
        chosen = self._with_defaults(parameters)
        self.echoes = chosen.get("return_full_text", full_text)
        self._top_tokens = bool(chosen.get("top_n_tokens"))
        self._scores_prompt = chosen.get("decoder_input_details", False)
        self._details = chosen.get("details", False) or self._top_tokens or self._scores_prompt

    def _text(self, completion: Completion, task: int) -> str | list[Message]:
        prompt = self._prompts[task]
        if not self.echoes:
            return completion.text
        if isinstance(prompt, str):
            return prompt + completion.text
        if self.tasks[task].ending == "continued":
            return [*prompt[:-1], {**prompt[-1], "content": prompt[-1]["content"] + completion.text}]
        return [*prompt, {"role": "assistant", "content": completion.text}]

    def _object(self, key: str, completion: Completion, task: int) -> dict[str, Any]:
        """One returned sequence, with its text under `key`."""
        result: dict[str, Any] = {key: self._text(completion, task)}
        if self._details:
            tokens = list(completion.tokens)  # each reading would make them anew
            prefill = prefill_of(completion) if self._scores_prompt else ()
            listed = {"prefill": list(map(_token, prefill)), "tokens": list(map(_token, tokens))}
            result["details"] = _summary(completion) | listed
            if self._top_tokens:
                result["details"]["top_tokens"] = [list(map(_token, token.top)) for token in tokens]
        return with_id(result | notices(completion), self.id)

    def _event(self, streamed: StreamedToken, sequences: int) -> dict[str, Any]:
        end = streamed.end
        event: dict[str, Any] = {
            "index": streamed.position + 1,
            "token": _token(streamed.token),
            "generated_text": self._text(end, streamed.task) if end else None,
            "details": _summary(end) if end and self._details else None,
        }
        if self._top_tokens:
            event["top_tokens"] = list(map(_token, streamed.token.top))
        if sequences > 1:
            event["sequence"] = streamed.sequence
        if end:
            event |= notices(end)
        return with_id(event, self.id)


class InputsRequest(TgiRequest):
    """`{"inputs": ...}` gives what the transformers pipelines and TGI gave."""

    def _read(self, fields: Fields) -> None:
        inputs = fields.take("inputs")
        self._many = isinstance(inputs, list | tuple) and bool(inputs) and not isinstance(inputs[0], Mapping)
        if self._many:
            check_count(len(inputs), "prompts in inputs")
            given = [_prompt(value, f"inputs[{place}]") for place, value in enumerate(inputs)]
        else:
            given = [_prompt(inputs, "inputs")]
        self._pipeline = pipeline_of(self.settings.task)
        for key in _INERT_IN_PIPELINES if self._pipeline else ():
            fields.take(key)
        self._set_tasks(given, fields, full_text=not self.info.seq2seq)

    def result(self, completions: Sequence[Sequence[Completion]]) -> list[Any]:
        key = TEXT_KEYS[self._pipeline] if self._pipeline else "generated_text"
        groups = [
            [self._object(key, completion, task) for completion in group]
            for task, group in enumerate(completions)
        ]
        if not self._many:
            return groups[0]
        if self.info.seq2seq and all(len(group) == 1 for group in groups):
            return [group[0] for group in groups]
        return groups


class AskRequest(TgiRequest):
    """`{"ask": "..."}` gives `{"answer": "..."}`."""

    def _read(self, fields: Fields) -> None:
        self._set_tasks([check_text(fields.take("ask"), "ask")], fields, full_text=False)

    def result(self, completions: Sequence[Sequence[Completion]]) -> dict[str, Any]:
        answers = [self._object("answer", completion, 0) for completion in completions[0]]
        return answers[0] | {"answers": answers} if len(answers) > 1 else answers[0]


def _prompt(value: object, field: str) -> str | list[Message]:
    if isinstance(value, str):
        return check_text(value, field)
    if isinstance(value, list | tuple) and value:
        return check_chat(value, field)
    raise RequestError(
        f"{field}: must be text, a list of texts, or a list of objects with role and content; "
        f"got {quote(value)}."
    )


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
