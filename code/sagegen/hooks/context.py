"""The `context` that hooks get: a toolkit's, or ours with the same methods."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from sagegen.errors import RequestError
from sagegen.protocol import attributes
from sagegen.protocol.parsed import ADAPTER_HEADER
from sagegen.service.base import Service
from sagegen.service.call import Call, current_call
from sagegen.service.loading import HostInfo

OWN_MODEL = "The script's model_fn returns a model of its own, and adapters need one from sagegen.load."
_CALL = "sagegen_call"


@dataclass
class Context:
    """The parts of the toolkits' context that scripts use, for one request. `idx` is always 0."""

    host: HostInfo
    call: Call = field(default_factory=Call)
    request_headers: Mapping[str, str] = field(default_factory=dict)  # the server's ignore letter case
    status: int = 200
    response_headers: dict[str, str] = field(default_factory=dict)

    @property
    def system_properties(self) -> dict[str, Any]:
        return {
            "model_dir": str(self.host.model_dir),
            "gpu_id": self.host.gpu_id,
            "batch_size": 1,
            "server_name": "sagegen",
        }

    @property
    def request_processor(self) -> list[Self]:
        """Scripts read headers as the toolkits do, through `request_processor[0]`."""
        return [self]

    def get_request_properties(self) -> Mapping[str, str]:
        return self.request_headers

    def get_request_property(self, key: str) -> str | None:
        return self.request_headers.get(key)

    def get_request_id(self, idx: int = 0) -> str:
        return self.call.id

    def get_request_header(self, idx: int, key: str) -> str | None:
        return self.request_headers.get(key)

    def get_all_request_header(self, idx: int) -> Mapping[str, str]:
        return self.request_headers

    def get_response_headers(self, idx: int) -> Mapping[str, str]:
        return self.response_headers

    def set_response_status(self, code: int = 200, phrase: str = "", idx: int = 0) -> None:
        self.status = code

    def set_response_header(self, idx: int, key: str, value: str) -> None:
        self.response_headers[key.lower()] = " ".join(str(value).split())  # no line ends in a header

    def set_response_content_type(self, idx: int, value: str) -> None:
        self.set_response_header(idx, "content-type", value)


def host_of(context: Any) -> HostInfo:
    if isinstance(context, Context):
        return context.host
    gpu_id = (getattr(context, "system_properties", None) or {}).get("gpu_id")
    return HostInfo(gpu_id=None if gpu_id is None else int(gpu_id), toolkit=True)


def call_of(context: Any, *, begin: bool = False) -> Call:
    """The request's call. A toolkit's worker has one context for all its requests, so it is kept there."""
    if isinstance(context, Context):
        return context.call
    call: Call | None = getattr(context, _CALL, None)
    if call is None or begin:
        call = Call(hosted=True)
        call.id = (getattr(context, "request_ids", None) or {}).get(0) or call.id
        call.adapter = headers_of(context).get(ADAPTER_HEADER.lower()) or None
        setattr(context, _CALL, call)
    return call


def headers_of(context: Any) -> dict[str, str]:
    """Returns a request's headers, by their names in lower case."""
    return {name.lower(): value for name, value in _own_headers(context).items()}


def _own_headers(context: Any) -> Any:
    processors = getattr(context, "request_processor", None)
    if not processors:
        return {}
    return processors[0].get_request_properties()


def model_for(context: Any, model: Any) -> Any:
    """What the hooks get as their model: one that answers with the adapter that the request's header names.

    The call alone would do on the request's own thread, but a script may start others.
    """
    if context is None:
        return model
    call = call_of(context)
    if call.adapter is None:
        return model
    if not isinstance(model, Service):
        raise RequestError(f"{ADAPTER_HEADER}: {OWN_MODEL}")

    def answer(body: Any) -> Any:
        own = current_call()
        own.adapter = call.adapter
        with own.current():
            return model.answer(body)

    bound = copy.copy(model)
    vars(bound)["answer"] = answer  # which all other ways to generate call
    return bound


def take_question(context: Any) -> bool:
    """Whether the request asks what runs the model. The header goes, as a script may parse it for its own."""
    headers = _own_headers(context)
    for name, value in headers.items():
        if (name.lower(), value) == (attributes.HEADER, attributes.QUESTION):
            del headers[name]
            return True
    return False
