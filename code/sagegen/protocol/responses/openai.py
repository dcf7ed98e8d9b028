"""OpenAI's answers: the chat completion for `messages`, and the text completion for `prompt`."""

import time
import uuid
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate
from typing import ClassVar

from sagegen.protocol.bodies.openai import ChatBody, CompletionBody, OpenAIBody
from sagegen.protocol.responses.base import (
    Json,
    Responder,
    StreamedToken,
    finite_logprob,
    notices,
    scored_prompt,
)
from sagegen.settings import Settings
from sagegen.text.replies import Reply, ReplyParser
from sagegen.types import Completion, ModelInfo, ReplyFormat, Token

_FINISH_REASONS = {"eos_token": "stop", "stop_sequence": "stop", "length": "length", "timeout": "length"}


class OpenAIResponder(Responder):
    """What the chat completion and the text completion have in common."""

    id_prefix: ClassVar[str]
    result_object: ClassVar[str]
    event_object: ClassVar[str]

    body: OpenAIBody

    def __init__(self, body: OpenAIBody, settings: Settings, info: ModelInfo, *, echoes_prompt: bool) -> None:
        super().__init__(body, settings, echoes_prompt=echoes_prompt)
        self._model_name = body.parameter_or_setting("adapter_id", settings) or info.name
        self._lists_logprobs = bool(body.parameters.details)
        self._streamed_completions: list[Completion] = []

    @abstractmethod
    def _fill_choice(self, choice: Json, task: int, completion: Completion) -> None:
        """Adds a whole sequence to its choice, and may change the choice's finish reason."""

    @abstractmethod
    def _fill_streamed_choice(self, choice: Json, streamed: StreamedToken) -> None:
        """Adds one token to its event's choice, and may change the choice's finish reason."""

    def result(self, completions: Sequence[Sequence[Completion]]) -> Json:
        choices: list[Json] = []
        for task, group in enumerate(completions):
            for completion in group:
                choice = {"index": len(choices), "finish_reason": _FINISH_REASONS[completion.finish_reason]}
                self._fill_choice(choice, task, completion)
                choices.append({**choice, **notices(completion)})
        usage = _usage(completion for group in completions for completion in group)
        return self._envelope(self.result_object) | {"choices": choices, "usage": usage}

    def _token_event(self, streamed: StreamedToken, num_sequences: int) -> Json:
        completion = streamed.completion
        choice: Json = {"index": streamed.sequence, "finish_reason": None}
        if completion:
            self._streamed_completions.append(completion)
            choice["finish_reason"] = _FINISH_REASONS[completion.finish_reason]
        self._fill_streamed_choice(choice, streamed)
        if completion:
            choice.update(notices(completion))
        return self._event_envelope | {"choices": [choice]}

    def _closing_events(self) -> list[Json]:
        options = self.body.stream_options
        if options is None or not options.include_usage:
            return []
        return [self._event_envelope | {"choices": [], "usage": _usage(self._streamed_completions)}]

    @cached_property
    def _event_envelope(self) -> Json:
        """Returns the keys that all events of the stream share."""
        return self._envelope(self.event_object)

    def _envelope(self, object_name: str) -> Json:
        """Returns the keys that stand before `choices`."""
        response_id = self.body.id
        if response_id is None:
            response_id = f"{self.id_prefix}-{uuid.uuid4().hex}"
        created = int(time.time())
        return {"id": response_id, "object": object_name, "created": created, "model": self._model_name}


class ChatResponder(OpenAIResponder):
    """Gives a chat completion, with a reply's reasoning and tool calls apart from its content."""

    id_prefix = "chatcmpl"
    result_object = "chat.completion"
    event_object = "chat.completion.chunk"

    def __init__(self, body: ChatBody, settings: Settings, info: ModelInfo) -> None:
        super().__init__(body, settings, info, echoes_prompt=False)
        self._tools = body.offered_tools
        self._parsers: dict[int, ReplyParser] = {}  # of a stream, by sequence

    def _fill_choice(self, choice: Json, task: int, completion: Completion) -> None:
        reply = self._new_parser(completion.format).add(completion.text, last=True)
        choice["message"] = {"role": "assistant", **self._reply_json(reply)}
        choice["logprobs"] = self._logprobs_json(completion.tokens)
        if reply.calls and choice["finish_reason"] == "stop":
            choice["finish_reason"] = "tool_calls"

    def _fill_streamed_choice(self, choice: Json, streamed: StreamedToken) -> None:
        if streamed.position == 0:
            self._parsers[streamed.sequence] = self._new_parser(streamed.format)
        reply = self._parsers[streamed.sequence].add(streamed.token.text, last=bool(streamed.completion))
        delta = self._reply_json(reply)
        if streamed.position == 0:
            delta = {"role": "assistant", **delta}
        for index, call in enumerate(delta.get("tool_calls", ())):
            call["index"] = index
        choice["delta"] = delta
        choice["logprobs"] = self._logprobs_json([streamed.token])
        if reply.calls and choice["finish_reason"] == "stop":
            choice["finish_reason"] = "tool_calls"

    def _new_parser(self, reply_format: ReplyFormat) -> ReplyParser:
        schemas = self._tools.schemas if self._tools else {}
        return ReplyParser(reply_format, schemas)

    def _reply_json(self, reply: Reply) -> Json:
        """Returns a reply's content, reasoning and calls as the keys of a message."""
        message: Json = {"content": reply.content}
        if reply.reasoning:
            message["reasoning_content"] = reply.reasoning
        if reply.calls:
            calls = reply.calls
            if not (self._tools and self._tools.parallel):
                calls = calls[:1]
            message["content"] = reply.content or None
            message["tool_calls"] = [_call_json(name, arguments) for name, arguments in calls]
        return message

    def _logprobs_json(self, tokens: Iterable[Token]) -> Json | None:
        """Returns a choice's `logprobs`, or None if the request asks for none."""
        if not self._lists_logprobs:
            return None
        content = []
        for token in tokens:
            entry = _logprob_entry(token, _shown_bytes(token))
            entry["top_logprobs"] = [_logprob_entry(other, other.spelling) for other in token.top]
            content.append(entry)
        return {"content": content}


class CompletionResponder(OpenAIResponder):
    """Gives a text completion, which may repeat and score its prompt."""

    id_prefix = "cmpl"
    result_object = "text_completion"
    event_object = "text_completion"

    body: CompletionBody

    def __init__(self, body: CompletionBody, settings: Settings, info: ModelInfo) -> None:
        echoes_prompt = body.echo or bool(body.parameters.return_full_text)
        super().__init__(body, settings, info, echoes_prompt=echoes_prompt)
        self._prompts = body.prompts
        self._text_offsets: dict[int, int] = {}  # of a stream's next token, by sequence

    def result(self, completions: Sequence[Sequence[Completion]]) -> Json:
        if self.body.wants_prompt_alone:
            completions = [list(map(_without_new_tokens, group)) for group in completions]
        return super().result(completions)

    def _fill_choice(self, choice: Json, task: int, completion: Completion) -> None:
        prompt = self._prompt_text(task)
        if self.body.parameters.decoder_input_details:
            self._fill_scored_choice(choice, prompt, completion)
            return
        choice["text"] = completion.text
        if self._echoes_prompt:
            choice["text"] = prompt + completion.text
        choice["logprobs"] = self._logprobs_json(completion.tokens, offset=len(prompt))

    def _fill_scored_choice(self, choice: Json, prompt: str, completion: Completion) -> None:
        """Adds a sequence whose text and log-probabilities begin with its prompt's."""
        first, *others = scored_prompt(completion)
        if not prompt:  # it came as token ids
            prompt = "".join(token.text for token in completion.prefill)
        elif first.special and not prompt.startswith(first.text):  # the tokenizer added it
            first = replace(first, text="")
        choice["text"] = prompt + completion.text
        choice["logprobs"] = self._logprobs_json([first, *others, *completion.tokens], offset=0)

    def _fill_streamed_choice(self, choice: Json, streamed: StreamedToken) -> None:
        prompt = self._prompt_text(streamed.task)
        text = streamed.token.text
        offset = self._text_offsets.get(streamed.sequence, len(prompt))
        self._text_offsets[streamed.sequence] = offset + len(text)
        if self._echoes_prompt and streamed.position == 0:
            text = prompt + text
        choice["text"] = text
        choice["logprobs"] = self._logprobs_json([streamed.token], offset)

    def _prompt_text(self, task: int) -> str:
        """Returns a prompt's text, or "" for one that came as token ids."""
        prompt = self._prompts[task]
        return prompt if isinstance(prompt, str) else ""

    def _logprobs_json(self, tokens: Sequence[Token], offset: int) -> Json | None:
        """Returns a choice's `logprobs`, or None if none are asked for. `offset` is the first token's."""
        if not self._lists_logprobs:
            return None
        return {
            "tokens": [_token_name(_shown_bytes(token)) for token in tokens],
            "token_logprobs": [finite_logprob(token) for token in tokens],
            "top_logprobs": [_alternatives(token) for token in tokens],
            "text_offset": list(accumulate((len(token.text) for token in tokens), initial=offset))[:-1],
        }


def _without_new_tokens(completion: Completion) -> Completion:
    return replace(completion, text="", tokens=(), finish_reason="length")


def _call_json(name: str, arguments: str) -> Json:
    """Returns one of a message's `tool_calls`, with a new id."""
    return {
        "id": uuid.uuid4().hex[:9],
        "type": "function",
        "function": {"name": name, "arguments": arguments},
    }


def _logprob_entry(token: Token, spelling: bytes) -> Json:
    """Returns a token as a chat completion's `logprobs` lists it."""
    return {"token": _token_name(spelling), "logprob": finite_logprob(token), "bytes": list(spelling)}


def _shown_bytes(token: Token) -> bytes:
    """Returns the bytes of a token of the text. A special token has them only where the text shows it."""
    return token.text.encode() if token.special else token.spelling


def _token_name(spelling: bytes) -> str:
    """Returns a token's text. Part of a character is written as OpenAI writes it: `bytes:\\xe7\\x8c`."""
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)


def _alternatives(token: Token) -> dict[str, float | None] | None:
    """Returns the log-probabilities of a token's alternatives by their text, or None if it has no score.

    Of two that read the same, the likelier stays.
    """
    if token.logprob is None:
        return None
    alternatives: dict[str, float | None] = {}
    for other in token.top:
        alternatives.setdefault(_token_name(other.spelling), finite_logprob(other))
    return alternatives


def _usage(completions: Iterable[Completion]) -> dict[str, int]:
    """Returns the counts of tokens. A prompt counts once, however many sequences it gives."""
    num_prompt_tokens = 0
    num_new_tokens = 0
    for completion in completions:
        if completion.index == 0:
            num_prompt_tokens += completion.prompt_tokens
        num_new_tokens += len(completion.tokens)
    return {
        "prompt_tokens": num_prompt_tokens,
        "completion_tokens": num_new_tokens,
        "total_tokens": num_prompt_tokens + num_new_tokens,
    }
