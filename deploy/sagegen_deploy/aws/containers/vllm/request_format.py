"""sagegen's request shapes on a vLLM endpoint, which knows only OpenAI's and ignores any other key."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from sagegen.errors import GenerationError, RequestError, quote
from sagegen.parameters import SAMPLING_NAMES, Parameters
from sagegen.protocol import shapes, sse
from sagegen.protocol.bodies.base import END_USER_KEYS, Body, end_user_digest
from sagegen.protocol.bodies.tgi import TgiBody
from sagegen.protocol.responses.base import Responder
from sagegen.settings import Settings
from sagegen.types import Completion, ModelInfo, Piece, Token
from sagegen_deploy.aws.client import Json
from sagegen_deploy.aws.client.answers import read_events
from sagegen_deploy.aws.containers.vllm.request_keys import NAMES, check_keys

NO_SUCH_SHAPE = "Cannot find suitable handler"  # how vLLM refuses `inputs` and `ask`
_NEW_TOKENS = 256  # for a prompt, as on sagegen's engine; vLLM's own default is 16
_CAUSAL = ModelInfo(  # a shape asks only whether it is seq2seq
    name="vLLM",
    architecture="",
    seq2seq=False,
    runner="",
    device="",
    precision="",
    threads=0,
    max_input_tokens=0,
    max_total_tokens=0,
    max_batch_size=0,
    cache_tokens=0,
)
_BROKEN_OFF = ("abort", "error")  # reasons for an end that vLLM sends with the status 200
_CUT_BY_DEFAULT = "The answer was cut at the default length. Set {}."
_CUT_BY_WINDOW = (
    "The answer was cut where it filled the model's window, or reached the length in its generation config. "
    "Shorten the prompt, or set {}."
)
# The values that ask for nothing, where they are not 0, false or an empty list.
_INERT_VALUES = {
    "num_beams": (1,),
    "typical_p": (1,),
    "length_penalty": (1,),
    "forced_bos_token_id": (),
    "eos_token_id": (),
}


class Translation:
    """One body as vLLM takes it, and its answer in the body's own shape. Raises RequestError.

    `request` names an adapter in `model` for vLLM, and in `adapter_id` for the route to its component.
    """

    def __init__(self, body: object) -> None:
        self._responder: Responder | None = None  # None for a body in OpenAI's shape
        self.request: Json
        if isinstance(body, dict) and body.keys() & {"messages", "prompt"}:
            self.request = _openai_request(body)
            has_length = bool(body.get("max_tokens") or body.get("max_completion_tokens"))
            length_key = "max_tokens"
        else:
            settings = Settings()
            parsed = shapes.parse(body, settings, _CAUSAL)
            self._responder = shapes.responder_for(parsed, settings, _CAUSAL)
            self.request = _translated_request(parsed)
            has_length = parsed.parameters.max_new_tokens is not None
            length_key = "max_new_tokens"
        self._sequences_per_prompt: int = self.request.get("n", 1)
        self._prompt_lengths: dict[int, int] = {}  # by a choice's index, where vLLM has told them
        self._cut_warning: str | None = None  # what to say of an answer that ends for its length
        if not has_length:
            reason = _CUT_BY_WINDOW if "messages" in self.request else _CUT_BY_DEFAULT
            self._cut_warning = reason.format(length_key)

    def answer(self, raw: bytes) -> bytes:
        """Returns vLLM's whole response as the body's sender expects it."""
        if self.request.get("stream"):
            return b"".join(self.stream([raw]))
        with _reporting_wrong_form(raw):
            response = json.loads(raw)
            if self._responder is None:
                result = self._mark_cut_choices(response)
            else:
                num_prompts = len(self._responder.body.prompts)
                result = self._responder.result(self._completions(response, num_prompts))
        return f"{json.dumps(result, ensure_ascii=False)}\n".encode()

    def stream(self, parts: Iterable[bytes]) -> Iterator[bytes]:
        """Yields vLLM's server-sent events as the body's sender expects them."""
        events = read_events(parts, "vLLM")
        if self._responder is None:
            yield from (_encode_event(self._mark_cut_choices(event)) for event in events)
            yield sse.write_event(sse.DONE).encode()
            return
        counts = [self._sequences_per_prompt] * len(self._responder.body.prompts)
        outputs = self._pieces(events, sum(counts))
        yield from map(_encode_event, self._responder.events(outputs, counts))

    def _truncation(self, choice: Json) -> str | None:
        """Returns why a choice is less than its request wanted, if it is. Raises if vLLM broke it off."""
        reason = choice.get("finish_reason")
        if reason in _BROKEN_OFF:
            raise GenerationError(f"vLLM broke the answer off, with the finish_reason {reason!r}.")
        if reason == "length":
            return self._cut_warning
        return None

    def _mark_cut_choices(self, response: Json) -> Json:
        """Returns an answer or an event in OpenAI's shape, whose cut choices say so as sagegen's do."""
        for choice in response.get("choices", []):
            truncation = self._truncation(choice)
            if truncation:
                choice |= {"truncated": True, "warnings": [truncation]}
        return response

    def _completion(self, choice: Json, text: str, tokens: tuple[Token, ...]) -> Completion:
        """Returns a finished choice as sagegen's engine would give it."""
        task, index = divmod(choice["index"], self._sequences_per_prompt)
        warnings = []
        limit = self.request.get("truncate_prompt_tokens")
        if limit and self._prompt_lengths.get(choice["index"]) == limit:  # vLLM does not say if it had more
            warnings.append(f"The prompt filled truncate's {limit:,} tokens, and any before those were cut.")
        return Completion(
            task=task,
            index=index,
            text=text,
            tokens=tokens,
            finish_reason="length",  # only details show these two, and vLLM is never asked for details
            prompt_tokens=0,
            warnings=tuple(warnings),
            truncation=self._truncation(choice),
        )

    def _note_prompt_lengths(self, response: Json) -> None:
        """Keeps the prompts' lengths, which a stream sends once: a chat's beside the choices."""
        chat_ids = response.get("prompt_token_ids")
        if chat_ids:
            self._prompt_lengths |= dict.fromkeys(range(self._sequences_per_prompt), len(chat_ids))
        for choice in response["choices"]:
            prompt_ids = choice.get("prompt_token_ids")
            if prompt_ids:
                self._prompt_lengths[choice["index"]] = len(prompt_ids)

    def _completions(self, response: Json, num_prompts: int) -> list[list[Completion]]:
        """Returns each prompt's sequences in a whole response. Raises ValueError if one is missing."""
        groups: list[list[Completion]] = [[] for _ in range(num_prompts)]
        self._note_prompt_lengths(response)
        for choice in sorted(response["choices"], key=lambda choice: choice["index"]):
            completion = self._completion(choice, _choice_text(choice), ())
            groups[completion.task].append(completion)
        if any(len(group) != self._sequences_per_prompt for group in groups):
            raise ValueError
        return groups

    def _pieces(self, events: Iterable[Json], num_unfinished: int) -> Iterator[Piece | Completion]:
        """Yields vLLM's events as sagegen's engine would. An event's tokens become one, with the last id."""
        tokens_by_choice: dict[int, list[Token]] = defaultdict(list)
        for event in events:
            with _reporting_wrong_form(event):
                self._note_prompt_lengths(event)
                for choice in event["choices"]:
                    text = _choice_text(choice)
                    ids = choice.get("token_ids")
                    ended = choice.get("finish_reason")
                    if not (text or ids or ended):  # a chat opens with the role alone
                        continue
                    tokens = tokens_by_choice[choice["index"]]
                    last_id = ids[-1] if ids else 0
                    tokens.append(Token(last_id, text))
                    if ended:
                        num_unfinished -= 1
                        yield self._completion(choice, "".join(token.text for token in tokens), tuple(tokens))
                    else:
                        task, index = divmod(choice["index"], self._sequences_per_prompt)
                        yield Piece(task, index, tokens[-1])
        if num_unfinished:
            raise GenerationError("vLLM's stream ended before its text did.")


def _encode_event(event: object) -> bytes:
    return sse.write_event(json.dumps(event)).encode()


def _openai_request(body: Json) -> Json:
    """Returns a body in OpenAI's shape with its adapter and end user where vLLM reads them."""
    check_keys(body)
    request = dict(body)
    if body.get("adapter_id"):
        request["model"] = body["adapter_id"]
    # vLLM keeps end users' cached prompts apart only by cache_salt.
    if body.get("user") is not None or body.get("safety_identifier") is not None:
        request["cache_salt"] = end_user_digest([body.get(key) for key in END_USER_KEYS])
    return request


def _translated_request(body: Body) -> Json:
    """Returns the request in OpenAI's shape that asks vLLM for what `inputs` or `ask` does."""
    if not isinstance(body, TgiBody):
        raise RequestError("vLLM needs messages or prompt at the top of the body, in lower case.")
    request = _translated_prompt(body) | _translated_parameters(body.parameters)
    if "prompt" in request:  # a chat runs to its end token
        request.setdefault("max_tokens", max(_NEW_TOKENS, request.get("min_tokens", 0)))
    model = request.get("adapter_id") or body.model
    if model:
        request["model"] = model
    if body.end_user:
        request["cache_salt"] = body.end_user
    if body.stream:
        request["stream"] = True
    if body.stream or body.parameters.truncate:
        request["return_token_ids"] = True
    return request


def _translated_prompt(body: Body) -> Json:
    """Returns vLLM's keys for the body's texts, or for its one chat."""
    if all(isinstance(prompt, str) for prompt in body.prompts):
        return {"prompt": list(body.prompts)}
    if len(body.prompts) > 1:
        raise RequestError("inputs: vLLM takes one chat a request. Send each by itself.")
    [chat] = body.prompts
    ending = body.ending_of(chat, seq2seq=False)
    keys: Json = {
        "messages": chat,
        "add_generation_prompt": ending == "reply",
        "continue_final_message": ending == "continued",
    }
    if body.template_variables:
        keys["chat_template_kwargs"] = body.template_variables
    return keys


def _translated_parameters(parameters: Parameters) -> Json:
    """Returns the parameters under vLLM's names. Raises RequestError for one that it cannot honour."""
    given = parameters.given()
    sent: Json = {}
    given.pop("return_full_text", None)  # which the shape sees to
    samples = given.pop("do_sample", bool(given.keys() & SAMPLING_NAMES))
    for name, value in given.items():
        if name in NAMES or name == "adapter_id":
            sent[NAMES.get(name, name)] = value
        elif name == "grammar":
            sent["structured_outputs"] = {value.type: value.value}
        elif value not in _INERT_VALUES.get(name, (0, [])):
            raise RequestError(f"{name}: an endpoint on vLLM cannot honour it. Leave it out.")
    if "truncate" in given:
        sent["truncation_side"] = "left"
    if not samples:
        sent["temperature"] = 0
    return sent


def _choice_text(choice: Json) -> str:
    """Returns the text in a choice of a text completion, of a chat completion, or of either's event."""
    if "text" in choice:
        return str(choice["text"] or "")
    message = choice.get("message") or choice["delta"]
    return str(message.get("content") or "")


@contextmanager
def _reporting_wrong_form(answer: object) -> Iterator[None]:
    """Turns the errors of reading an answer of another form into a GenerationError that quotes it."""
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError):
        raise GenerationError(
            f"The answer is not the completion that was asked of vLLM: {quote(answer)}."
        ) from None
