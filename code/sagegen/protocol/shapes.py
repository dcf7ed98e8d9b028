"""The body's keys choose its shape."""

from collections.abc import Mapping
from typing import Any

from sagegen.errors import RequestError, UnreadableBodyError, quote, suggest
from sagegen.protocol.fields import Fields
from sagegen.protocol.openai import ChatRequest, CompletionRequest
from sagegen.protocol.parsed import ParsedBody
from sagegen.protocol.records import is_unreadable
from sagegen.protocol.tgi import AskRequest, InputsRequest
from sagegen.settings import Settings
from sagegen.types import ModelInfo

_SHAPES: dict[str, type[ParsedBody]] = {
    "inputs": InputsRequest,
    "ask": AskRequest,
    "messages": ChatRequest,
    "prompt": CompletionRequest,
}


def expand(body: Any, settings: Settings) -> Any:
    """The object that a short form stands for: a bare prompt, or `{}`."""
    if isinstance(body, str):
        return {"inputs": body}
    return {"ask": settings.default_prompt} if body == {} and settings.default_prompt is not None else body


def parse(
    body: Any, settings: Settings, info: ModelInfo, adapter: str | None = None, endpoint: str | None = None
) -> ParsedBody:
    """Validates one body or record, which stays unchanged. Raises RequestError.

    `adapter` is the header's, and `endpoint` the name in the request's path.
    """
    body = expand(body, settings)
    if not isinstance(body, Mapping):
        raise RequestError(f'A request must be an object such as {{"inputs": "Hello"}}; got {quote(body)}.')
    if is_unreadable(body):
        raise UnreadableBodyError(str(body["error"]))
    fields = Fields(body)
    found = [key for key in _SHAPES if key in fields.left]
    if len(found) > 1:
        raise RequestError(f"The request has both {found[0]} and {found[1]}; send only one.")
    if not found:
        near = (f" It has {quote(key)}.{hint}" for key in fields.left if (hint := suggest(key, _SHAPES)))
        *others, last = _SHAPES
        raise RequestError(f"The request needs a prompt in {', '.join(others)} or {last}.{next(near, '')}")
    return _SHAPES[found[0]](fields, settings, info, adapter, endpoint)
