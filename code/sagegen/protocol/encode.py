"""Results, events and errors to text."""

from collections.abc import Generator, Iterable
from typing import Any

from sagegen.errors import SagegenError
from sagegen.protocol import media
from sagegen.protocol.json_text import dump_in_parts, dumps_small
from sagegen.protocol.records import Records, error_body

END_OF_OPENAI_STREAM = "data: [DONE]\n\n"


def encode(result: Any, accept: str | None = None) -> str:
    """A result or one event as a line of JSON, or records as a line each. Raises NotAcceptableError."""
    media.response_type(accept)
    lines = result if isinstance(result, Records) else [result]
    parts: list[str] = []
    for line in lines:
        parts += dump_in_parts(line)
        parts.append("\n")
    return "".join(parts) or "\n"


def server_sent(text: str) -> str:
    """`text` as one server-sent event, unless it is one already."""
    if text.startswith(("data:", "event:")):
        return text.rstrip("\n") + "\n\n"
    return "".join(f"data: {line}\n" for line in text.rstrip("\n").split("\n")) + "\n"


def encode_stream(events: Iterable[dict[str, Any] | None]) -> Generator[bytes | None, None, None]:
    """The engine's own events as server-sent ones. None passes through."""
    last = None
    for event in events:
        if event is None:
            yield None
        else:
            last = event
            yield f"data: {dumps_small(event)}\n\n".encode()
    if ending := end_of_stream(last):
        yield ending.encode()


def end_of_stream(last_event: Any) -> str:
    """What follows a stream's last event, if anything does."""
    is_openai = isinstance(last_event, dict) and "choices" in last_event
    return END_OF_OPENAI_STREAM if is_openai else ""


def encode_error(error: SagegenError, *, openai: bool = False) -> str:
    if not openai:
        return encode(error_body(error))
    kind = "invalid_request_error" if error.status < 429 else "server_error"
    return encode({"error": {"message": str(error), "type": kind, "param": None, "code": error.error_type}})


def error_headers(error: SagegenError) -> dict[str, str]:
    return {"Retry-After": "1"} if error.status in (429, 503) else {}
