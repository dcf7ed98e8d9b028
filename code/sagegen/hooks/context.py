"""The `context` that sagegen's own hosts give the hooks. It has the methods of a toolkit's."""

from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass, field
from typing import Any, Self

from sagegen.service.call import Call
from sagegen.service.loading import HostInfo

OWN_MODEL = "The script's model_fn returns a model of its own, and adapters need one from sagegen.load."


@dataclass
class Context:
    """The parts of the toolkits' context that scripts use, for one request. `idx` is always 0."""

    host: HostInfo
    call: Call = field(default_factory=Call)
    request_headers: MutableMapping[str, str] = field(default_factory=dict)  # the server's ignore case
    status: int = 200
    response_headers: dict[str, str] = field(default_factory=dict)

    @property
    def system_properties(self) -> dict[str, Any]:
        """Returns the facts about the host that scripts read from a toolkit's context."""
        return {
            "model_dir": str(self.host.model_dir),
            "gpu_id": self.host.gpu_id,
            "batch_size": 1,
            "server_name": "sagegen",
        }

    @property
    def request_processor(self) -> list[Self]:
        """Returns a list of this context, since scripts read headers through `request_processor[0]`."""
        return [self]

    def get_request_properties(self) -> Mapping[str, str]:
        """Returns the request's headers, which the toolkits call properties."""
        return self.request_headers

    def get_request_property(self, key: str) -> str | None:
        """Returns one of the request's headers, or None."""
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
