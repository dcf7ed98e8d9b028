"""The shapes of a request: a body's keys choose the model that validates it, and what writes its answer."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from sagegen.errors import RequestError, UnreadableBodyError, quote, suggest
from sagegen.protocol.bodies.base import Body, Destination
from sagegen.protocol.bodies.keys import flatten
from sagegen.protocol.bodies.openai import ChatBody, CompletionBody
from sagegen.protocol.bodies.tgi import AskBody, InputsBody
from sagegen.protocol.limits import check_echo
from sagegen.protocol.records import is_unreadable
from sagegen.protocol.responses.base import Responder
from sagegen.protocol.responses.openai import ChatResponder, CompletionResponder
from sagegen.protocol.responses.tgi import AskResponder, InputsResponder
from sagegen.settings import Settings
from sagegen.types import ModelInfo

logger = logging.getLogger(__name__)

_RESPONDERS: dict[type[Body], Callable[[Any, Settings, ModelInfo], Responder]] = {
    InputsBody: InputsResponder,
    AskBody: AskResponder,
    ChatBody: ChatResponder,
    CompletionBody: CompletionResponder,
}
SHAPES = {shape.key: shape for shape in _RESPONDERS}


def expand(body: Any, settings: Settings) -> Any:
    """Returns the object that a bare prompt or `{}` stands for. Any other body stays as it is."""
    if isinstance(body, str):
        return {"inputs": body}
    if body == {} and settings.default_prompt is not None:
        return {"ask": settings.default_prompt}
    return body


def parse(
    data: Any, settings: Settings, info: ModelInfo, adapter: str | None = None, endpoint: str | None = None
) -> Body:
    """Validates one body or record, and leaves `data` unchanged. Raises RequestError.

    `adapter` is the header's, and `endpoint` the name in the request's path.
    """
    data = expand(data, settings)
    if not isinstance(data, Mapping):
        raise RequestError(f'A request must be an object such as {{"inputs": "Hello"}}; got {quote(data)}.')
    if is_unreadable(data):
        raise UnreadableBodyError(str(data["error"]))
    values = flatten(data)
    return _shape_of(values).read(values, Destination(settings, info, adapter, endpoint))


def responder_for(body: Body, settings: Settings, info: ModelInfo) -> Responder:
    """Returns a new writer of the body's answer."""
    return _RESPONDERS[type(body)](body, settings, info)


def check_response_size(responders: Iterable[Responder]) -> None:
    """Refuses a request whose response would repeat too much of it, over all of its records."""
    check_echo(sum(responder.echoed_length() for responder in responders))


def log_ignored_keys(bodies: Sequence[Body]) -> None:
    """Logs a request's unknown keys in one line, however many records it has."""
    keys = dict.fromkeys(key for body in bodies for key in body.ignored_keys)
    if keys:
        logger.warning("Ignored unknown keys: %s.", quote(list(keys)))


def _shape_of(values: Mapping[str, Any]) -> type[Body]:
    """Returns the one shape whose prompt's key the body has. Raises RequestError."""
    found = [key for key in SHAPES if key in values]
    if len(found) == 1:
        return SHAPES[found[0]]
    if found:
        raise RequestError(f"The request has both {found[0]} and {found[1]}; send only one.")
    *others, last = SHAPES
    message = f"The request needs a prompt in {', '.join(others)} or {last}."
    for key in values:
        hint = suggest(key, SHAPES)
        if hint:
            raise RequestError(f"{message} It has {quote(key)}.{hint}")
    raise RequestError(message)
