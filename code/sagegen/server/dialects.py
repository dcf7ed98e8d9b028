"""How a route wraps what the hooks gave: as plain HTTP, or as SageMaker's runtime API would pass it on."""

import struct
import zlib
from dataclasses import dataclass

from sagegen.errors import SagegenError
from sagegen.protocol import media, sse
from sagegen.protocol.encode import encode, encode_error, error_headers

_EVENT_STREAM = "application/vnd.amazon.eventstream"
_VARIANT = {"x-amzn-invoked-production-variant": "AllTraffic"}
_STRING_HEADER = 7  # the event stream's code for a header value's type


@dataclass(frozen=True)
class Reply:
    """A whole HTTP response."""

    status: int
    headers: dict[str, str]
    body: bytes = b""


@dataclass(frozen=True)
class Dialect:
    """Plain HTTP, as `/invocations` speaks it. The others change parts of it."""

    always_streams: bool = False
    gives_one_object: bool = False  # in place of a list of one, as TGI's /generate does
    openai_errors: bool = False
    can_stream = True
    accept_header = "accept"

    def wrap_reply(self, reply: Reply) -> Reply:
        """Returns the response that the client gets for a whole reply of the container's."""
        return reply

    def error_reply(self, error: SagegenError) -> Reply:
        """Returns the response for an error that came before any part of an answer."""
        headers = {"content-type": media.JSON, **error_headers(error)}
        body = encode_error(error, openai=self.openai_errors).encode()
        return self.wrap_reply(Reply(error.status, headers, body))

    def stream_headers(self, headers: dict[str, str]) -> dict[str, str]:
        """Returns the headers of a streamed response, given those that the hooks set."""
        return headers | {"cache-control": "no-cache", "x-accel-buffering": "no"}

    def wrap_chunk(self, data: bytes) -> bytes:
        """Returns the bytes that the client gets for one chunk of a stream."""
        return data

    def error_chunk(self, error: SagegenError) -> bytes:
        """Returns the last chunk of a stream that has failed after its 200 was sent."""
        return sse.write_event(encode_error(error, openai=self.openai_errors)).encode()


class Runtime(Dialect):
    """InvokeEndpoint, which turns every failure of the container into a ModelError."""

    can_stream = False

    def wrap_reply(self, reply: Reply) -> Reply:
        """Returns a success as a 200, and any other reply inside a ModelError."""
        if reply.status < 300:
            return Reply(200, reply.headers | _VARIANT, reply.body)
        original = reply.body.decode(errors="replace").rstrip("\n")
        side = "client" if reply.status < 500 else "server"
        error = {
            "Message": f'Received {side} error ({reply.status}) from primary with message "{original}".',
            "OriginalStatusCode": reply.status,
            "OriginalMessage": original,
        }
        headers = {"content-type": media.JSON, "x-amzn-errortype": "ModelError"}
        return Reply(424, headers, encode(error).encode())


class RuntimeStream(Runtime):
    """InvokeEndpointWithResponseStream, which sends the container's bytes in binary frames."""

    can_stream = True
    accept_header = "x-amzn-sagemaker-accept"

    def wrap_reply(self, reply: Reply) -> Reply:
        """Returns a success as a stream of one frame, and any other reply inside a ModelError."""
        if reply.status >= 300:
            return super().wrap_reply(reply)
        return Reply(200, self.stream_headers(reply.headers), self.wrap_chunk(reply.body))

    def stream_headers(self, headers: dict[str, str]) -> dict[str, str]:
        """Returns the headers of AWS's event stream. The container's content type moves to another header."""
        inner = {"x-amzn-sagemaker-content-type": headers.get("content-type", media.JSON)}
        return headers | inner | _VARIANT | {"content-type": _EVENT_STREAM}

    def wrap_chunk(self, data: bytes) -> bytes:
        """Returns a chunk as one PayloadPart frame."""
        return _frame(_PAYLOAD_PART, data)

    def error_chunk(self, error: SagegenError) -> bytes:
        """Returns the ModelStreamError frame that ends a failed stream."""
        return _frame(_STREAM_ERROR, encode({"Message": str(error), "ErrorCode": "StreamBroken"}).encode())


def _frame_headers(kind: str, name: str, content_type: str) -> bytes:
    """Returns the encoded headers of an event or an exception in AWS's binary event stream."""
    headers = {":message-type": kind, f":{kind}-type": name, ":content-type": content_type}
    encoded = b""
    for key, value in headers.items():
        encoded += struct.pack(">B", len(key)) + key.encode()
        encoded += struct.pack(">BH", _STRING_HEADER, len(value)) + value.encode()
    return encoded


def _frame(headers: bytes, payload: bytes) -> bytes:
    """Returns one message of AWS's binary event stream, with its lengths and checksums."""
    lengths = struct.pack(">II", 16 + len(headers) + len(payload), len(headers))
    message = lengths + struct.pack(">I", zlib.crc32(lengths)) + headers + payload
    return message + struct.pack(">I", zlib.crc32(message))


_PAYLOAD_PART = _frame_headers("event", "PayloadPart", "application/octet-stream")
_STREAM_ERROR = _frame_headers("exception", "ModelStreamError", media.JSON)
