"""uvicorn's protocol on httptools, which is faster than its h11, with three things that only that one has.

A request's head has a limit. A request that offers an upgrade keeps its body: Java's client, for one, offers
HTTP/2 with every POST. And a client of HTTP/1.0, such as nginx by default, gets a stream with no chunks.
"""

from functools import partial
from typing import Any

import httptools
from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEAD_BYTES = 64 << 10


class HttpProtocol(HttpToolsProtocol):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._new_h11_protocol = partial(H11Protocol, *arguments, **options)
        self._head_bytes = 0  # received since the last whole head or piece of a body

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        if not self.cycle and data.partition(b"\r\n")[0].endswith(b" HTTP/1.0"):
            self._hand_to_h11(data)
            return
        self._head_bytes += len(data)
        try:
            self._parse(data)
        except httptools.HttpParserError:
            self.send_400_response("Invalid HTTP request received.")
            return
        if self._head_bytes > MAX_HEAD_BYTES:
            self.send_400_response(f"The request's headers are over the limit of {MAX_HEAD_BYTES:,} bytes.")

    def on_headers_complete(self) -> None:
        self._head_bytes = 0
        if not self.parser.should_upgrade():
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._head_bytes = 0
        if not self.parser.should_upgrade():
            super().on_message_complete()

    def _hand_to_h11(self, data: bytes) -> None:
        self.connections.discard(self)
        protocol = self._new_h11_protocol()
        self.transport.set_protocol(protocol)
        protocol.connection_made(self.transport)
        protocol.data_received(data)

    def _parse(self, data: bytes) -> None:
        """The parser stops after a head that offers an upgrade. A new one reads it without the offer."""
        while True:
            try:
                self.parser.feed_data(data)
                return
            except httptools.HttpParserUpgrade as upgrade:
                data = self._head_without_upgrade() + data[upgrade.args[0] :]
                self.parser = httptools.HttpRequestParser(self)
                self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn does

    def _head_without_upgrade(self) -> bytes:
        method = self.parser.get_method()
        if method == b"CONNECT":  # which is an upgrade by itself
            raise httptools.HttpParserError
        lines = [b"%s %s HTTP/%s" % (method, self.url, self.parser.get_http_version().encode())]
        lines += [name + b": " + value for name, value in self.headers if name != b"upgrade"]
        return b"\r\n".join(lines) + b"\r\n\r\n"
