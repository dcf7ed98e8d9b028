"""The service with its engine in another process. This side needs no torch."""

import time
from collections.abc import Generator
from contextlib import closing, suppress
from typing import Any

from sagegen.errors import GenerationError, NotReadyError, RequestError
from sagegen.service.base import Service
from sagegen.service.call import CANCELLED, Call, Usage, current_call
from sagegen.toolkit.shared_engine import wire
from sagegen.toolkit.shared_engine.launch import Launcher
from sagegen.toolkit.shared_engine.lease import Lease
from sagegen.toolkit.shared_engine.wire import Connection, Frame
from sagegen.types import EngineStats

_RESTARTING = "The engine stopped and is starting again; retry shortly."
_ENGINE_ENDED = "The engine's process ended during this request, and is starting again; retry."
_CALL_FIELDS = ("id", "arrived", "hosted", "can_stream", "adapter")  # those that the engine needs
_RETRY_SECONDS = 0.05
_SHORTEST_WAIT = 1.0  # lets a running engine greet a request whose time has all but run out


class RemoteService(Service):
    """A worker's service. It passes each request over a socket to the shared engine."""

    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self._lease = Lease(launcher)
        self.settings = launcher.settings
        self.info = self._lease.info

    def answer(self, body: Any) -> Any:
        """Sends `body` to the engine, and returns its result or its stream's events."""
        call = current_call()
        call_fields = {name: getattr(call, name) for name in _CALL_FIELDS}
        frames = self._exchange(wire.pack("body", body) | {"call": call_fields}, call)
        first = next(frames)
        if "stream" not in first:
            frames.close()
            return wire.unpack("result", first)
        return (frame["event"] for frame in frames if "event" in frame)  # dropping it closes `frames`

    def stats(self) -> EngineStats:
        """Asks the shared engine for its counters, and returns them."""
        with closing(self._exchange({"stats": True}, Call(hosted=True))) as frames:
            return EngineStats(**next(frames)["stats"])

    def problem(self) -> str | None:
        """Returns why there is no engine now, or None. It sends nothing."""
        if self._lease.refusal:
            return self._lease.refusal
        return _RESTARTING if self._lease.restarting else None

    def close(self) -> None:
        """Lets go of the engine, which stops when the last worker has."""
        self._lease.release()

    def _exchange(self, request: Frame, call: Call) -> Generator[Frame, None, None]:
        """Sends a request and yields the engine's replies. Closing this early cancels the request."""
        with closing(self._connect(call)) as connection:
            try:
                _send_request(connection, request)
                while True:
                    frame = connection.receive()
                    if "usage" in frame:
                        call.usage.add(Usage(**frame["usage"]))
                    yield wire.raise_any_error(frame)
                    if "usage" in frame:
                        return
            except ConnectionError:
                message = CANCELLED if call.cancelled else _ENGINE_ENDED
                raise GenerationError(message) from None

    def _connect(self, call: Call) -> Connection:
        """Returns a connection to the engine. During a restart it waits, within the call's time-out."""
        while not self._lease.refusal:
            timeout = call.seconds_left(self.settings)
            if timeout is not None:
                timeout = max(timeout, _SHORTEST_WAIT)
            with suppress(ConnectionError, TimeoutError):
                return self._connect_once(call, timeout)
            if call.cancelled or call.seconds_left(self.settings) == 0:
                break
            time.sleep(_RETRY_SECONDS)
        raise NotReadyError(self._lease.refusal or _RESTARTING)

    def _connect_once(self, call: Call, timeout: float | None) -> Connection:
        """Connects, and waits up to `timeout` for the engine to say that its model is ready."""
        connection = self._launcher.connect()
        try:
            call.on_cancel(connection.hang_up)
            greeting = connection.receive(timeout)
            if "error" in greeting:
                raise NotReadyError(f"The engine stopped, and starting it again failed: {greeting['error']}")
        except BaseException:
            connection.close()
            raise
        return connection


def _send_request(connection: Connection, request: Frame) -> None:
    """Sends a request, or raises RequestError if it is not JSON. A script's hook can put anything in one."""
    try:
        connection.send(request)
    except (TypeError, ValueError) as error:
        raise RequestError(f"The request must be JSON data, but {error}.") from None
