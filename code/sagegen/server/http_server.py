"""uvicorn's server, made to keep room for the next connection, which may be a health check's."""

import asyncio
import socket
import sys
import time
from typing import cast

import uvicorn
from starlette.types import ASGIApp

from sagegen.server import limits
from sagegen.server.http_protocol import HttpProtocol

_GRACE_SECONDS = 0.05  # for new connections to send their requests, before a full server drops any
_STALE_SECONDS = 1  # a client that has waited less is dropped only when no other has waited as long
_MOST_DROPPED = 128  # at a time


class HttpServer(uvicorn.Server):
    """Accepts connections itself: asyncio would take more than there are descriptors, and then sleep."""

    def __init__(self, app: ASGIApp, listener: socket.socket, max_connections: int, drain_seconds: int):
        config = uvicorn.Config(
            app,
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=limits.KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=drain_seconds,
        )
        super().__init__(config)
        self._listener = listener
        self._max_connections = max_connections
        self._connections = cast(set[HttpProtocol], self.server_state.connections)
        self._opening: set[asyncio.Task[object]] = set()  # accepted, and not among `_connections` yet
        listener.setblocking(False)
        listener.listen(config.backlog)

    def run(self, sockets: list[socket.socket] | None = None) -> None:
        """Runs the event loop until the server has stopped. It uses its own listener, and not `sockets`."""
        if sys.platform == "win32":  # whose default loop has no add_reader
            with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
                runner.run(self.serve())
        else:
            super().run()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        """Starts to accept connections, and to look for late clients."""
        await super().startup(sockets=[])
        self._loop = asyncio.get_running_loop()
        self._resume_accepting()
        self._drop_late_clients()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Closes the listener, and waits for the open connections to end."""
        self._loop.remove_reader(self._listener)
        self._listener.close()
        await asyncio.gather(*self._opening, return_exceptions=True)
        await super().shutdown()

    def _resume_accepting(self) -> None:
        """Has the loop watch the listener for connections, unless the server is stopping."""
        if not self.should_exit:
            self._loop.add_reader(self._listener, self._accept)

    def _accept(self) -> None:
        """Takes the connections that wait. Where there is no room, it pauses until some is made."""
        has_descriptors = True
        while has_descriptors and not self._is_full():
            try:
                link, _ = self._listener.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError:  # something else has used them up
                has_descriptors = False
            else:
                opening = self._loop.create_task(self._loop.connect_accepted_socket(self._new_protocol, link))
                self._opening.add(opening)
                opening.add_done_callback(self._opening.discard)
        self._loop.remove_reader(self._listener)
        self._loop.call_later(_GRACE_SECONDS, self._make_room, time.monotonic(), has_descriptors)

    def _is_full(self) -> bool:
        """Returns whether the limit on open connections has been reached."""
        return len(self._connections) + len(self._opening) >= self._max_connections

    def _new_protocol(self) -> HttpProtocol:
        return HttpProtocol(self.config, self.server_state, self.lifespan.state)

    def _make_room(self, full_since: float, has_descriptors: bool) -> None:
        """Drops waiting clients if there is still no room for a connection, and then accepts again."""
        if self._is_full() or not has_descriptors:
            self._drop_longest_waiting(full_since)
        self._loop.call_soon(self._resume_accepting)  # after the dropped ones have closed their sockets

    def _drop_longest_waiting(self, full_since: float) -> None:
        """Drops the clients that the server has waited for longest. None that is owed an answer is."""
        now = time.monotonic()
        waits: dict[HttpProtocol, float] = {}
        for connection in self._connections:
            since = connection.waiting_since(now)
            if since is not None and since <= full_since:
                waits[connection] = now - since
        longest_first = sorted(waits, key=waits.__getitem__, reverse=True)
        stale = [connection for connection in longest_first if waits[connection] > _STALE_SECONDS]
        for connection in (stale or longest_first)[:_MOST_DROPPED]:
            connection.transport.abort()

    def _drop_late_clients(self) -> None:
        """Drops the clients that are past a limit on time, and runs again in a second.

        One look at every connection costs a request less than a timer of its own.
        """
        self._loop.call_later(1, self._drop_late_clients)
        unsent_bytes = sum(connection.transport.get_write_buffer_size() for connection in self._connections)
        seconds_to_read = limits.CLIENT_SECONDS
        if unsent_bytes > limits.MAX_UNSENT_BYTES:
            seconds_to_read = limits.HURRIED_SECONDS
        now = time.monotonic()
        for connection in list(self._connections):
            connection.drop_if_late(now, seconds_to_read)
