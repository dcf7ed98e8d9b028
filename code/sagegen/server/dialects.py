"""How a route wraps what the hooks gave: as plain HTTP, or as SageMaker's runtime API would pass it on."""

import json
import re
import struct
import zlib
from dataclasses import dataclass

from sagegen.errors import SagegenError
from sagegen.protocol import media
from sagegen.protocol.encode import encode, encode_error, error_headers, server_sent

_EVENT_STREAM = "application/vnd.amazon.eventstream"
_VARIANT = {"x-amzn-invoked-production-variant": "AllTraffic"}
# Finds where a JSON value ends. The hook keeps no object, and lets other threads run between two.
_SCANNER = json.JSONDecoder(object_pairs_hook=lambda pairs: None)
_OPENS_A_LIST = re.compile(rb"\s*\[\s*")
_CLOSES_A_LIST = re.compile(rb"\s*\]\s*")
_STRING_HEADER = 7  # the event stream's code for a header value's type


@dataclass(frozen=True)
class Reply:
    status: int
    headers: dict[str, str]
    body: bytes = b""


@dataclass(frozen=True)
class Dialect:
    """Plain HTTP, as `/invocations` speaks it. The others change parts of it."""

    always_streams: bool = False
    openai_errors: bool = False
    can_stream = True
    accept_header = "accept"

    def whole(self, reply: Reply) -> Reply:
        return reply

    def error(self, error: SagegenError) -> Reply:
        headers = {"content-type": media.JSON, **error_headers(error)}
        return self.whole(
            Reply(error.status, headers, encode_error(error, openai=self.openai_errors).encode())
        )

    def stream_headers(self, headers: dict[str, str]) -> dict[str, str]:
        return headers | {"cache-control": "no-cache", "x-accel-buffering": "no"}

    def chunk(self, data: bytes) -> bytes:
        return data

    def late_error(self, error: SagegenError) -> bytes:
        """The last chunk of a stream whose 200 has been sent."""
        return server_sent(encode_error(error, openai=self.openai_errors)).encode()


class Generate(Dialect):
    """TGI's `/generate` gives the object, where its `/` gives a list of one."""

    def whole(self, reply: Reply) -> Reply:
        opening = _OPENS_A_LIST.match(reply.body)
        if not opening:
            return reply
        try:  # in Latin-1 each byte is a character, so the end is a place in the body
            _, end = _SCANNER.raw_decode(reply.body.decode("latin-1"), opening.end())
        except ValueError:  # a script's own output_fn may give anything
            return reply
        if not _CLOSES_A_LIST.fullmatch(reply.body, end):
            return reply
        return Reply(reply.status, reply.headers, reply.body[opening.end() : end] + b"\n")


class Runtime(Dialect):
    """InvokeEndpoint, which turns every failure of the container into a ModelError."""

    can_stream = False

    def whole(self, reply: Reply) -> Reply:
        if reply.status < 300:
            return Reply(200, reply.headers | _VARIANT, reply.body)
        original = reply.body.decode(errors="replace").rstrip("\n")
        side = "client" if reply.status < 500 else "server"
        error = {
            "Message": f'Received {side} error ({reply.status}) from primary with message "{original}".',
            "OriginalStatusCode": reply.status,
            "OriginalMessage": original,
        }
        return Reply(
            424, {"content-type": media.JSON, "x-amzn-errortype": "ModelError"}, encode(error).encode()
        )


class RuntimeStream(Runtime):
    """InvokeEndpointWithResponseStream, which sends the container's bytes in binary frames."""

    can_stream = True
    accept_header = "x-amzn-sagemaker-accept"

    def whole(self, reply: Reply) -> Reply:
        if reply.status >= 300:
            return super().whole(reply)
        return Reply(200, self.stream_headers(reply.headers), self.chunk(reply.body))

    def stream_headers(self, headers: dict[str, str]) -> dict[str, str]:
        inner = {"x-amzn-sagemaker-content-type": headers.get("content-type", media.JSON)}
        return headers | inner | _VARIANT | {"content-type": _EVENT_STREAM}

    def chunk(self, data: bytes) -> bytes:
        return _frame(_PAYLOAD_PART, data)

    def late_error(self, error: SagegenError) -> bytes:
        return _frame(_STREAM_ERROR, encode({"Message": str(error), "ErrorCode": "StreamBroken"}).encode())


def _frame_headers(kind: str, name: str, content_type: str) -> bytes:
    headers = {":message-type": kind, f":{kind}-type": name, ":content-type": content_type}
    return b"".join(
        struct.pack(">B", len(key))
        + key.encode()
        + struct.pack(">BH", _STRING_HEADER, len(value))
        + value.encode()
        for key, value in headers.items()
    )


def _frame(headers: bytes, payload: bytes) -> bytes:
    lengths = struct.pack(">II", 16 + len(headers) + len(payload), len(headers))
    message = lengths + struct.pack(">I", zlib.crc32(lengths)) + headers + payload
    return message + struct.pack(">I", zlib.crc32(message))


_PAYLOAD_PART = _frame_headers("event", "PayloadPart", "application/octet-stream")
_STREAM_ERROR = _frame_headers("exception", "ModelStreamError", media.JSON)
