"""One client's connection: uvicorn's protocol on httptools, with what that lacks.

- A request's head has limits, and so has a pipeline of requests.
- The connection tells how long it has waited for its client, so that `HttpServer` can drop it.
- A request that offers an upgrade keeps its body: Java's client, for one, offers HTTP/2 with every POST.
- A client of HTTP/1.0, such as nginx by default, gets a stream with no chunks.
"""

import time
from collections import deque
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from sagegen.server import limits

_INVALID = "Invalid HTTP request received."


class _RefusedError(Exception):
    """Stops the parser. Its message goes to the client."""


class HttpProtocol(HttpToolsProtocol):
    """One client's connection, with the limits and mends that this module lists."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._unanswered: deque[RequestResponseCycle] = deque()  # several when the client pipelines
        self._head_bytes = 0  # received since the last whole head or piece of a body
        self._is_in_body = False  # a head has arrived, and not yet all of its body
        self._is_idle = False  # a request has been answered, and no byte of the next has come
        self._since = time.monotonic()  # when it opened, became idle, or got the first byte after that
        self._unsent_bytes = 0  # as of the last look
        self._unsent_since = 0.0  # when a look first found that many

    def waiting_since(self, now: float) -> float | None:
        """Returns when the server began to wait for this client to send or read, or None if it does not."""
        unsent_bytes = self.transport.get_write_buffer_size()
        if unsent_bytes != self._unsent_bytes:
            self._unsent_bytes = unsent_bytes
            self._unsent_since = now
        if unsent_bytes:
            return self._unsent_since
        if self._unanswered and not self._is_in_body:
            return None
        return self._since

    def drop_if_late(self, now: float, seconds_to_read: float) -> None:
        """Ends the connection if the server has waited too long for the client."""
        since = self.waiting_since(now)
        if since is None:
            return
        waited = now - since
        if self._unsent_bytes:
            if waited > seconds_to_read:
                self.transport.abort()  # `close` would wait until the client has read it all
        elif self._unanswered:
            return  # the route is reading the body, and answers a late one in its own form
        elif self._is_idle:
            if waited > limits.KEEP_ALIVE_SECONDS:
                self.transport.close()
        elif waited > limits.CLIENT_SECONDS:
            if self._head_bytes and not self._is_in_body:
                self._refuse(f"The request's headers did not arrive within {limits.CLIENT_SECONDS} s.")
            self.transport.close()

    def data_received(self, data: bytes) -> None:
        """Parses the bytes that have arrived, and refuses a request that is invalid or over a limit."""
        self._unset_keepalive_if_required()
        if self._is_idle:
            self._is_idle = False
            self._since = time.monotonic()
        self._head_bytes += len(data)
        try:
            self._parse(data)
            self._check_head()
        except _RefusedError as refusal:
            self._refuse(str(refusal))

    def connection_lost(self, exc: Exception | None) -> None:
        """Tells every unanswered request that its client has gone."""
        for cycle in self._unanswered:  # uvicorn tells only the last of a pipeline, while the first runs
            cycle.disconnected = True
            cycle.message_event.set()
        self._unanswered.clear()
        super().connection_lost(exc)

    def on_headers_complete(self) -> None:
        """Starts the request whose head has arrived, unless it is over a limit or offers an upgrade."""
        self._head_bytes = 0
        self._check_head()
        if self.parser.should_upgrade():
            return
        if len(self._unanswered) >= limits.MAX_PIPELINED:
            raise _RefusedError(f"Over {limits.MAX_PIPELINED} requests were sent ahead of their answers.")
        super().on_headers_complete()
        self._unanswered.append(self.cycle)
        self._is_in_body = True
        if self.scope["http_version"] == "1.0":
            _send_without_chunks(self.cycle)

    def on_body(self, body: bytes) -> None:
        """Passes a piece of the body on. Its bytes do not count towards the limit on a head."""
        self._head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        """Notes that all of a request has arrived."""
        self._head_bytes = 0
        if self.parser.should_upgrade():
            return
        super().on_message_complete()
        self._is_in_body = False
        if not self._unanswered:  # it was refused before its body had arrived
            self._become_idle()

    def on_response_complete(self) -> None:
        """Notes that the oldest request has been answered."""
        self._unanswered.popleft()
        super().on_response_complete()
        if not self._is_in_body:
            self._become_idle()

    def _become_idle(self) -> None:
        """Starts the time that a connection may stay open between two requests."""
        self._is_idle = True
        self._since = time.monotonic()

    def _check_head(self) -> None:
        """Raises _RefusedError if the head that is arriving has too many bytes or headers."""
        if self._head_bytes > limits.MAX_HEAD_BYTES:
            raise _RefusedError(
                f"The request's headers are over the limit of {limits.MAX_HEAD_BYTES:,} bytes."
            )
        if self.headers and len(self.headers) > limits.MAX_HEADERS:
            raise _RefusedError(f"The request has more than the limit of {limits.MAX_HEADERS} headers.")

    def _refuse(self, message: str) -> None:
        """Answers 400 and closes. In the middle of a response it only closes."""
        if self._unanswered and self._unanswered[0].response_started:
            self.transport.close()
        else:
            self.send_400_response(message)
        for cycle in self._unanswered:  # so that none writes after the 400
            cycle.disconnected = True

    def _parse(self, data: bytes) -> None:
        """Feeds `data` to the parser. Raises _RefusedError if it is not HTTP.

        The parser stops after a head that offers an upgrade. A new one reads it without the offer.
        """
        while True:
            try:
                self.parser.feed_data(data)
                return
            except httptools.HttpParserUpgrade as upgrade:
                data = self._head_without_upgrade() + data[upgrade.args[0] :]
                self.parser = httptools.HttpRequestParser(self)
                self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn does
            except httptools.HttpParserError as error:
                if isinstance(error.__context__, _RefusedError):  # which a callback raised
                    raise error.__context__ from None
                raise _RefusedError(_INVALID) from None

    def _head_without_upgrade(self) -> bytes:
        """Returns the bytes of the head that was just parsed, less its `Upgrade` header."""
        method = self.parser.get_method()
        if method == b"CONNECT":  # which is an upgrade by itself
            raise _RefusedError(_INVALID)
        lines = [b"%s %s HTTP/%s" % (method, self.url, self.parser.get_http_version().encode())]
        lines += [name + b": " + value for name, value in self.headers if name != b"upgrade"]
        return b"\r\n".join(lines) + b"\r\n\r\n"


def _send_without_chunks(cycle: RequestResponseCycle) -> None:
    """Makes a response go out as it is. The end of the connection then ends a stream."""
    send = cycle.send

    async def send_as_it_is(message: Any) -> None:
        """Sends an ASGI message, after telling uvicorn to expect exactly its bytes."""
        cycle.expected_content_length = len(message.get("body", b""))  # which uvicorn holds each piece to
        await send(message)

    cycle.chunked_encoding = False
    cycle.send = send_as_it_is  # type: ignore[method-assign]
