"""OpenAI's shapes: the chat completion for `messages`, and the text completion for `prompt`."""

import time
import uuid
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate
from typing import Any, ClassVar

from sagegen.errors import RequestError, quote
from sagegen.parameters import MAX_TOP_TOKENS, Parameters, require_inert
from sagegen.protocol.fields import Fields, check_chat, check_ids, check_object, check_text
from sagegen.protocol.limits import check_count
from sagegen.protocol.parsed import ParsedBody, StreamedToken, logprob, notices, prefill_of
from sagegen.protocol.tools import read_tools
from sagegen.text.replies import Reply, ReplyParser
from sagegen.types import Completion, Message, ReplyFormat, Task, Token, TokenIds

_FINISH_REASONS = {"eos_token": "stop", "stop_sequence": "stop", "length": "length", "timeout": "length"}
# Labels for OpenAI's own bookkeeping, which no answer depends on.
_LABELS = ("metadata", "prompt_cache_key", "service_tier")
# Features that sagegen lacks, with the values that ask for nothing.
_INERT_IN_CHAT: dict[str, list[object]] = {
    "functions": [[]],
    "function_call": ["none", "auto"],
    "modalities": [["text"]],
    "reasoning_effort": ["none"],
    "audio": [None],
    "prediction": [None],
}


class OpenAIRequest(ParsedBody):
    id_prefix: ClassVar[str]
    result_object: ClassVar[str]
    event_object: ClassVar[str]

    def _set_tasks(
        self, prompts: Sequence[str | TokenIds | list[Message]], fields: Fields, top: int | None, **more: Any
    ) -> Parameters:
        """`top` is how many alternatives come with each log-probability; None asks for neither.

        `more` goes into each Task.
        """
        for key in _LABELS:
            fields.take(key)
        require_inert("store", fields.take("store"), [False])
        require_inert("decoder_input_details", fields.take("decoder_input_details"), [False])
        options = Fields(check_object(fields.take("stream_options") or {}, "stream_options"))
        self._usage_event = options.flag("include_usage")
        options.refuse_near_misses()
        self._ends: list[Completion] = []  # of a stream

        endings = self._endings(prompts, fields, prefill=False)
        parameters = self._parameters(fields)
        if top is None and (parameters.details or parameters.top_n_tokens):
            top = parameters.top_n_tokens or 0
        self._logprobs = top is not None
        implied: dict[str, Any] = {"details": self._logprobs, "top_n_tokens": top or 0}
        chosen = self._with_defaults(parameters)
        several = chosen.get("num_return_sequences", 1) > 1
        if several and parameters.do_sample is None and chosen.get("num_beams", 1) == 1:
            implied["do_sample"] = True  # `n` asks for different answers, which greedy search cannot give
        parameters = parameters.model_copy(update=implied)
        self.tasks = [
            Task(prompt, parameters, default_top_k=0, ending=ending, cache_salt=self._cache_salt, **more)
            for prompt, ending in zip(prompts, endings, strict=True)
        ]
        self._answerer = chosen.get("adapter_id", self.info.name)
        return parameters

    @abstractmethod
    def _choice(self, task: int, completion: Completion) -> dict[str, Any]:
        """A whole sequence, without its index. It may have a finish reason of its own."""

    @abstractmethod
    def _delta(self, streamed: StreamedToken) -> dict[str, Any]:
        """One token, likewise."""

    def result(self, completions: Sequence[Sequence[Completion]]) -> dict[str, Any]:
        ends = [(task, completion) for task, group in enumerate(completions) for completion in group]
        choices = [
            {"index": index, "finish_reason": _FINISH_REASONS[end.finish_reason], **self._choice(task, end)}
            | notices(end)
            for index, (task, end) in enumerate(ends)
        ]
        return self._envelope(self.result_object) | {
            "choices": choices,
            "usage": _usage(end for _, end in ends),
        }

    def _event(self, streamed: StreamedToken, sequences: int) -> dict[str, Any]:
        reason = None
        if streamed.end:
            self._ends.append(streamed.end)
            reason = _FINISH_REASONS[streamed.end.finish_reason]
        choice = {"index": streamed.sequence, "finish_reason": reason, **self._delta(streamed)}
        if streamed.end:
            choice |= notices(streamed.end)
        return self._event_envelope | {"choices": [choice]}

    def _closing_events(self) -> list[dict[str, Any]]:
        if not self._usage_event:
            return []
        return [self._event_envelope | {"choices": [], "usage": _usage(self._ends)}]

    @cached_property
    def _event_envelope(self) -> dict[str, Any]:
        return self._envelope(self.event_object)

    def _envelope(self, kind: str) -> dict[str, Any]:
        return {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}" if self.id is None else self.id,
            "object": kind,
            "created": int(time.time()),
            "model": self._answerer,
        }


class ChatRequest(OpenAIRequest):
    id_prefix = "chatcmpl"
    result_object = "chat.completion"
    event_object = "chat.completion.chunk"

    def _read(self, fields: Fields) -> None:
        messages = check_chat(fields.take("messages"), "messages")
        for key, inert in _INERT_IN_CHAT.items():
            require_inert(key, fields.take(key), inert)
        logprobs, top = fields.flag("logprobs"), _top_count(fields.take("top_logprobs"), "top_logprobs")
        self._tools = read_tools(
            fields.take("tools"), fields.take("tool_choice"), fields.flag("parallel_tool_calls")
        )
        self._parsers: dict[int, ReplyParser] = {}  # of a stream, by sequence
        more = {
            "tools": self._tools,
            "template_variables": self._template_variables(fields),
            "splits_reply": True,
        }
        if self._set_tasks([messages], fields, top or (0 if logprobs else None), **more).return_full_text:
            raise RequestError(
                "return_full_text: a chat completion holds the reply alone; send the chat as inputs."
            )

    def _choice(self, task: int, completion: Completion) -> dict[str, Any]:
        reply = self._parser(completion.format).add(completion.text, last=True)
        message = {"role": "assistant", **self._parts(reply)}
        return {"message": message, "logprobs": self._scores(completion.tokens), **_called(reply, completion)}

    def _delta(self, streamed: StreamedToken) -> dict[str, Any]:
        role: dict[str, Any] = {}
        if streamed.position == 0:
            role, self._parsers[streamed.sequence] = {"role": "assistant"}, self._parser(streamed.format)
        reply = self._parsers[streamed.sequence].add(streamed.token.text, last=bool(streamed.end))
        delta = role | self._parts(reply)
        for index, call in enumerate(delta.get("tool_calls", ())):
            call["index"] = index
        return {"delta": delta, "logprobs": self._scores([streamed.token]), **_called(reply, streamed.end)}

    def _parser(self, format: ReplyFormat) -> ReplyParser:
        return ReplyParser(format, self._tools.schemas if self._tools else {})

    def _parts(self, reply: Reply) -> dict[str, Any]:
        parts: dict[str, Any] = {"content": reply.content or (None if reply.calls else "")}
        if reply.reasoning:
            parts["reasoning_content"] = reply.reasoning
        if reply.calls:
            parts["tool_calls"] = [
                {
                    "id": uuid.uuid4().hex[:9],
                    "type": "function",
                    "function": {"name": name, "arguments": given},
                }
                for name, given in reply.calls[: None if self._tools and self._tools.parallel else 1]
            ]
        return parts

    def _scores(self, tokens: Iterable[Token]) -> dict[str, Any] | None:
        if not self._logprobs:
            return None
        content = []
        for token in tokens:
            alternatives = [_score(other, other.spelling) for other in token.top]
            content.append(_score(token, _shown_bytes(token)) | {"top_logprobs": alternatives})
        return {"content": content}


class CompletionRequest(OpenAIRequest):
    id_prefix = "cmpl"
    result_object = "text_completion"
    event_object = "text_completion"

    def _read(self, fields: Fields) -> None:
        given = fields.take("prompt")
        if isinstance(given, list) and given and not isinstance(given[0], int):
            check_count(len(given), "prompts")
            self._prompts = [_prompt(value, f"prompt[{place}]") for place, value in enumerate(given)]
        else:
            self._prompts = [_prompt(given, "prompt")]
        require_inert("suffix", fields.take("suffix"), [""])
        echo, logprobs = fields.flag("echo"), fields.take("logprobs")
        top = (0 if logprobs else None) if isinstance(logprobs, bool) else _top_count(logprobs, "logprobs")
        self._prompt_alone = bool(echo) and not self.stream and fields.left.get("max_tokens") in (0, "0")
        if self._prompt_alone:  # the engine always gives a token, which `result` then leaves out
            fields.left["max_tokens"] = 1
        parameters = self._set_tasks(self._prompts, fields, top)
        self.echoes = parameters.return_full_text or bool(echo)
        self._scores_prompt = self.echoes and (self._logprobs or TokenIds in map(type, self._prompts))
        if self._scores_prompt:  # which also spells out token ids
            scoring = parameters.model_copy(update={"decoder_input_details": True})
            self.tasks = [replace(task, parameters=scoring) for task in self.tasks]
        self._streamed: dict[int, int] = {}  # characters so far, by sequence

    def result(self, completions: Sequence[Sequence[Completion]]) -> dict[str, Any]:
        if self._prompt_alone:
            completions = [
                [replace(end, text="", tokens=(), finish_reason="length") for end in own]
                for own in completions
            ]
        return super().result(completions)

    def _choice(self, task: int, completion: Completion) -> dict[str, Any]:
        prompt = self._text(task)
        if not self._scores_prompt:
            text = prompt + completion.text if self.echoes else completion.text
            return {"text": text, "logprobs": self._scores(completion.tokens, len(prompt))}
        first, *others = prefill_of(completion)
        if prompt and first.special and not prompt.startswith(first.text):  # the tokenizer added it
            first = replace(first, text="")
        prompt = prompt or "".join(token.text for token in completion.prefill)
        return {
            "text": prompt + completion.text,
            "logprobs": self._scores([first, *others, *completion.tokens], 0),
        }

    def _delta(self, streamed: StreamedToken) -> dict[str, Any]:
        prompt = self._text(streamed.task)
        offset = self._streamed.get(streamed.sequence, len(prompt))
        self._streamed[streamed.sequence] = offset + len(streamed.token.text)
        text = prompt + streamed.token.text if self.echoes and streamed.position == 0 else streamed.token.text
        return {"text": text, "logprobs": self._scores([streamed.token], offset)}

    def _text(self, task: int) -> str:
        return prompt if isinstance(prompt := self._prompts[task], str) else ""

    def _scores(self, tokens: Sequence[Token], offset: int) -> dict[str, Any] | None:
        if not self._logprobs:
            return None
        return {
            "tokens": [_name(_shown_bytes(token)) for token in tokens],
            "token_logprobs": [logprob(token) for token in tokens],
            "top_logprobs": [None if token.logprob is None else _alternatives(token) for token in tokens],
            "text_offset": list(accumulate((len(token.text) for token in tokens), initial=offset))[:-1],
        }


def _prompt(value: object, field: str) -> str | TokenIds:
    return check_ids(value, field) if isinstance(value, list) and value else check_text(value, field)


def _called(reply: Reply, end: Completion | None) -> dict[str, str]:
    ended_well = end and _FINISH_REASONS[end.finish_reason] == "stop"
    return {"finish_reason": "tool_calls"} if reply.calls and ended_well else {}


def _score(token: Token, spelling: bytes) -> dict[str, Any]:
    return {"token": _name(spelling), "logprob": logprob(token), "bytes": list(spelling)}


def _shown_bytes(token: Token) -> bytes:
    """The bytes of a token of the text. A special token has them only where the text shows it."""
    return token.text.encode() if token.special else token.spelling


def _name(spelling: bytes) -> str:
    """A token's text. Part of a character is written as OpenAI writes it, such as `bytes:\\xe7\\x8c`."""
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)


def _alternatives(token: Token) -> dict[str, float | None]:
    """Keyed by text, so of two tokens that read the same the likelier stays."""
    alternatives: dict[str, float | None] = {}
    for other in token.top:
        alternatives.setdefault(_name(other.spelling), logprob(other))
    return alternatives


def _top_count(value: object, field: str) -> int | None:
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
