"""Reads a request's body, for every route that takes one."""

import asyncio

from starlette.requests import Request

from sagegen.errors import TooLargeError, UnreadableBodyError
from sagegen.server import limits
from sagegen.service.admission import Admission

SMALL_BODY_BYTES = 1 << 16  # the HTTP server buffers as much for any connection


async def read_body(request: Request, max_bytes: int, large_uploads: Admission) -> bytes:
    """Returns the body, unless it is too large or too late. A large one takes a place while it arrives."""
    length = request.headers.get("content-length", "").lstrip("0")
    if length.isdecimal():
        _check_size(int(length), max_bytes)
    body = bytearray()
    is_large = False
    try:
        async with asyncio.timeout(limits.CLIENT_SECONDS):
            async for chunk in request.stream():
                size = len(body) + len(chunk)
                _check_size(size, max_bytes)
                if size > SMALL_BODY_BYTES and not is_large:
                    large_uploads.acquire()
                    is_large = True
                body += chunk
    except TimeoutError:
        raise UnreadableBodyError(f"The body did not arrive within {limits.CLIENT_SECONDS} s.") from None
    finally:
        if is_large:
            large_uploads.release()
    return bytes(body)


def _check_size(size: int, max_bytes: int) -> None:
    """Raises TooLargeError if a body of `size` bytes is over the route's limit."""
    if size > max_bytes:
        raise TooLargeError(
            f"The body has at least {size:,} bytes, over this route's limit of {max_bytes:,}. "
            "Send it in several requests."
        )
