"""sagegen's request shapes on a vLLM endpoint, which knows only OpenAI's and ignores any other key."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from sagegen.errors import GenerationError, RequestError, quote
from sagegen.parameters import SAMPLING_NAMES, Parameters
from sagegen.protocol import shapes
from sagegen.protocol.fields import END_USER_KEYS
from sagegen.protocol.parsed import ParsedBody, streamed_tokens
from sagegen.protocol.tgi import TgiRequest
from sagegen.settings import Settings
from sagegen.types import Completion, ModelInfo, Piece, Token
from sagegen_deploy.aws.client import Json
from sagegen_deploy.aws.runtime.events import read_events
from sagegen_deploy.aws.runtime.vllm_keys import NAMES, check_keys

NO_SUCH_SHAPE = "Cannot find suitable handler"  # how vLLM refuses `inputs` and `ask`
_NEW_TOKENS = 256  # for a prompt, as on sagegen's engine; vLLM's own default is 16
_CAUSAL = ModelInfo("vLLM", "", False, "", "", "", 0, 0, 0, 0, 0)  # a shape asks only whether it is seq2seq
_BROKEN_OFF = ("abort", "error")  # reasons for an end that vLLM sends with the status 200
_CUT_BY_DEFAULT = "The answer was cut at the default length. Set {}."
_CUT_BY_WINDOW = (
    "The answer was cut where it filled the model's window, or reached the length in its generation config. "
    "Shorten the prompt, or set {}."
)
# The values that ask for nothing, where they are not 0, false or an empty list.
_OFF = {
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
        self._parsed: ParsedBody | None = None  # None for a body in OpenAI's shape
        self.request: Json
        if isinstance(body, dict) and body.keys() & {"messages", "prompt"}:
            self.request = _openai_request(body)
            has_length = bool(body.get("max_tokens") or body.get("max_completion_tokens"))
            length_key = "max_tokens"
        else:
            self._parsed = shapes.parse(body, Settings(), _CAUSAL)
            self.request = _translated_request(self._parsed)
            has_length = self._parsed.tasks[0].parameters.max_new_tokens is not None
            length_key = "max_new_tokens"
        self._each: int = self.request.get("n", 1)  # sequences a prompt
        self._prompt_lengths: dict[int, int] = {}  # by a choice's index, where vLLM has told them
        self._cut: str | None = None  # what to say of an answer that ends for its length
        if not has_length:
            reason = _CUT_BY_WINDOW if "messages" in self.request else _CUT_BY_DEFAULT
            self._cut = reason.format(length_key)

    def answer(self, raw: bytes) -> bytes:
        """vLLM's whole response, as the body's sender expects it."""
        if self.request.get("stream"):
            return b"".join(self.stream([raw]))
        with _reading(raw):
            response = json.loads(raw)
            if self._parsed is None:
                result = self._marked(response)
            else:
                result = self._parsed.result(self._completions(response, len(self._parsed.tasks)))
        return f"{json.dumps(result, ensure_ascii=False)}\n".encode()

    def stream(self, parts: Iterable[bytes]) -> Iterator[bytes]:
        """vLLM's server-sent events, as the body's sender expects them."""
        events = read_events(parts, "vLLM")
        if self._parsed is None:
            yield from (_encoded(self._marked(event)) for event in events)
            yield b"data: [DONE]\n\n"
            return
        counts = [self._each] * len(self._parsed.tasks)
        tokens = streamed_tokens(self._pieces(events, sum(counts)), counts)
        yield from map(_encoded, self._parsed.events(tokens, sum(counts)))

    def _truncation(self, choice: Json) -> str | None:
        """Why a finished choice is not a whole answer, although its request wanted one."""
        reason = choice.get("finish_reason")
        if reason in _BROKEN_OFF:
            raise GenerationError(f"vLLM broke the answer off, with the finish_reason {reason!r}.")
        return self._cut if reason == "length" else None

    def _marked(self, response: Json) -> Json:
        """An answer or an event in OpenAI's shape, whose cut choices say so as on sagegen's engine."""
        for choice in response.get("choices", []):
            if truncation := self._truncation(choice):
                choice |= {"truncated": True, "warnings": [truncation]}
        return response

    def _completion(self, choice: Json, text: str, tokens: tuple[Token, ...]) -> Completion:
        task, index = divmod(choice["index"], self._each)
        warnings = []
        limit = self.request.get("truncate_prompt_tokens")
        if limit and self._prompt_lengths.get(choice["index"]) == limit:  # vLLM does not say if it had more
            warnings.append(f"The prompt filled truncate's {limit:,} tokens, and any before those were cut.")
        truncation = self._truncation(choice)
        return Completion(
            task, index, text, tokens, "length", 0, warnings=tuple(warnings), truncation=truncation
        )

    def _note_prompt_lengths(self, response: Json) -> None:
        """A chat's prompt comes beside the choices, and any other in each. A stream sends it once."""
        if ids := response.get("prompt_token_ids"):
            self._prompt_lengths |= dict.fromkeys(range(self._each), len(ids))
        for choice in response["choices"]:
            if ids := choice.get("prompt_token_ids"):
                self._prompt_lengths[choice["index"]] = len(ids)

    def _completions(self, response: Json, prompts: int) -> list[list[Completion]]:
        groups: list[list[Completion]] = [[] for _ in range(prompts)]
        self._note_prompt_lengths(response)
        for choice in sorted(response["choices"], key=lambda choice: choice["index"]):
            completion = self._completion(choice, _text(choice), ())
            groups[completion.task].append(completion)
        if any(len(group) != self._each for group in groups):
            raise ValueError
        return groups

    def _pieces(self, events: Iterable[Json], sequences: int) -> Iterator[Piece | Completion]:
        """An event of vLLM's may hold several tokens. It becomes one, with the last one's id."""
        so_far: dict[int, list[Token]] = defaultdict(list)
        for event in events:
            with _reading(event):
                self._note_prompt_lengths(event)
                for choice in event["choices"]:
                    text = _text(choice)
                    ids = choice.get("token_ids")
                    ended = choice.get("finish_reason")
                    if not (text or ids or ended):  # a chat opens with the role alone
                        continue
                    tokens = so_far[choice["index"]]
                    tokens.append(Token(ids[-1] if ids else 0, text))
                    if ended:
                        sequences -= 1
                        yield self._completion(choice, "".join(token.text for token in tokens), tuple(tokens))
                    else:
                        task, index = divmod(choice["index"], self._each)
                        yield Piece(task, index, tokens[-1])
        if sequences:
            raise GenerationError("vLLM's stream ended before its text did.")


def _encoded(event: object) -> bytes:
    return f"data: {json.dumps(event)}\n\n".encode()


def _openai_request(body: Json) -> Json:
    check_keys(body)
    request = dict(body)
    if body.get("adapter_id"):
        request["model"] = body["adapter_id"]
    # vLLM keeps end users' cached prompts apart only by cache_salt.
    if body.get("user") is not None or body.get("safety_identifier") is not None:
        names = [body.get(key) for key in END_USER_KEYS]
        request["cache_salt"] = hashlib.sha256(ascii(names).encode()).hexdigest()
    return request


def _translated_request(parsed: ParsedBody) -> Json:
    if not isinstance(parsed, TgiRequest):
        raise RequestError("vLLM needs messages or prompt at the top of the body, in lower case.")
    first = parsed.tasks[0]
    request = _prompt(parsed) | _parameters(first.parameters)
    if "prompt" in request:  # a chat runs to its end token
        request.setdefault("max_tokens", max(_NEW_TOKENS, request.get("min_tokens", 0)))
    if model := request.get("adapter_id") or parsed.model:
        request["model"] = model
    if first.cache_salt:
        request["cache_salt"] = first.cache_salt
    if parsed.stream:
        request["stream"] = True
    if parsed.stream or first.parameters.truncate:
        request["return_token_ids"] = True
    return request


def _prompt(parsed: ParsedBody) -> Json:
    first, *others = parsed.tasks
    if all(isinstance(task.prompt, str) for task in parsed.tasks):
        return {"prompt": [task.prompt for task in parsed.tasks]}
    if others:
        raise RequestError("inputs: vLLM takes one chat a request. Send each by itself.")
    return {
        "messages": first.prompt,
        "add_generation_prompt": first.ending == "reply",
        "continue_final_message": first.ending == "continued",
    } | ({"chat_template_kwargs": first.template_variables} if first.template_variables else {})


def _parameters(parameters: Parameters) -> Json:
    given = parameters.given()
    sent: Json = {}
    given.pop("return_full_text", None)  # which the shape sees to
    samples = given.pop("do_sample", bool(given.keys() & SAMPLING_NAMES))
    for name, value in given.items():
        if name in NAMES or name == "adapter_id":
            sent[NAMES.get(name, name)] = value
        elif name == "grammar":
            sent["structured_outputs"] = {value.type: value.value}
        elif value not in _OFF.get(name, (0, [])):
            raise RequestError(f"{name}: an endpoint on vLLM cannot honour it. Leave it out.")
    if "truncate" in given:
        sent["truncation_side"] = "left"
    return sent if samples else sent | {"temperature": 0}


def _text(choice: Json) -> str:
    text = choice["text"] if "text" in choice else (choice.get("message") or choice["delta"]).get("content")
    return str(text or "")


@contextmanager
def _reading(answer: object) -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError):
        raise GenerationError(
            f"The answer is not the completion that was asked of vLLM: {quote(answer)}."
        ) from None
