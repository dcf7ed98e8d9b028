"""Turns results and errors into a response's body. `sse.py` does so for streams."""

from typing import Any

from sagegen.errors import SagegenError
from sagegen.protocol import media
from sagegen.protocol.json_text import dump_in_parts, dumps
from sagegen.protocol.limits import MEGABYTE
from sagegen.protocol.records import Records, error_body


def encode(result: Any, accept: str | None = None) -> str:
    """Returns a result or one event as a line of JSON, or records as a line each.

    Raises NotAcceptableError if `accept` allows neither.
    """
    media.response_type(accept)
    lines = result if isinstance(result, Records) else [result]
    parts: list[str] = []
    for line in lines:
        parts += dump_in_parts(line)
        parts.append("\n")
    return "".join(parts) or "\n"


def as_bytes(output: Any) -> bytes:
    """Returns the body for what an output_fn gave: text, bytes, JSON data, or a pair with a content type."""
    if has_content_type(output):
        output = output[0]
    if isinstance(output, bytes | bytearray):
        return bytes(output)
    text = output if isinstance(output, str) else dumps(output) + "\n"
    # In parts, since encoding all of a large response would hold the GIL, and so /ping.
    return b"".join([text[start : start + MEGABYTE].encode() for start in range(0, len(text), MEGABYTE)])


def has_content_type(output: Any) -> bool:
    """Returns whether an output_fn gave a pair of body and content type."""
    return isinstance(output, tuple) and len(output) == 2


def unwrap_list_of_one(result: Any) -> Any:
    """Returns the only item of a result that would be written as a JSON list of one, or else the result."""
    if hasattr(result, "tolist"):  # an array or a tensor
        result = result.tolist()
    is_json_list = isinstance(result, list | tuple) and not isinstance(result, Records)
    if is_json_list and len(result) == 1:
        return result[0]
    return result


def encode_error(error: SagegenError, *, openai: bool = False) -> str:
    """Returns the JSON body that reports `error`, in TGI's shape or in OpenAI's."""
    if not openai:
        return encode(error_body(error))
    kind = "invalid_request_error" if error.status < 429 else "server_error"
    return encode({"error": {"message": str(error), "type": kind, "param": None, "code": error.error_type}})


def error_headers(error: SagegenError) -> dict[str, str]:
    """Returns the headers of an error's response: `Retry-After`, where trying again can help."""
    if error.status in (429, 503):
        return {"Retry-After": "1"}
    return {}
