"""The service with its engine in another process. This side needs no torch."""

import time
from collections.abc import Generator
from contextlib import closing, suppress
from typing import Any

from sagegen.errors import GenerationError, NotReadyError, RequestError
from sagegen.service.base import Service
from sagegen.service.call import CANCELLED, Call, Usage, current_call
from sagegen.service.remote import wire
from sagegen.service.remote.launch import Launcher
from sagegen.service.remote.lease import Lease
from sagegen.service.remote.wire import Connection, Frame
from sagegen.types import EngineStats

_RESTARTING = "The engine stopped and is starting again; retry shortly."
_RETRY_SECONDS = 0.05
_SHORTEST_WAIT = 1.0  # lets a running engine greet a request whose time has all but run out


class RemoteService(Service):
    def __init__(self, launcher: Launcher) -> None:
        self._launcher, self._lease = launcher, Lease(launcher)
        self.settings, self.info = launcher.settings, self._lease.info

    def answer(self, body: Any) -> Any:
        call = current_call()
        facts = {name: getattr(call, name) for name in ("id", "arrived", "hosted", "can_stream", "adapter")}
        frames = self._exchange(wire.pack("body", body) | {"call": facts}, call)
        first = next(frames)
        if "stream" not in first:
            frames.close()
            return wire.unpack("result", first)
        return (frame["event"] for frame in frames if "event" in frame)  # dropping it closes `frames`

    def stats(self) -> EngineStats:
        return EngineStats(**next(self._exchange({"stats": True}, Call(hosted=True)))["stats"])

    def problem(self) -> str | None:
        return self._lease.refusal or (_RESTARTING if self._lease.restarting else None)

    def close(self) -> None:
        """Lets go of the engine, which stops when the last worker has."""
        self._lease.release()

    def _exchange(self, request: Frame, call: Call) -> Generator[Frame, None, None]:
        """The engine's replies. Closing this early cancels the request."""
        with closing(self._connect(call)) as connection:
            try:
                try:
                    connection.send(request)
                except (TypeError, ValueError) as error:  # a script's own hook can put anything in a request
                    raise RequestError(f"The request must be JSON data, but {error}.") from None
                while True:
                    frame = connection.receive()
                    if "usage" in frame:
                        call.usage.add(Usage(**frame["usage"]))
                    yield wire.raise_any_error(frame)
                    if "usage" in frame:
                        return
            except ConnectionError:
                raise GenerationError(
                    CANCELLED
                    if call.cancelled
                    else "The engine's process ended during this request, and is starting again; retry."
                ) from None

    def _connect(self, call: Call) -> Connection:
        """A request that comes during a restart waits for the new engine, within its time-out."""
        while not self._lease.refusal:
            left = call.seconds_left(self.settings)
            with suppress(ConnectionError, TimeoutError):
                return self._greeted(call, None if left is None else max(left, _SHORTEST_WAIT))
            if call.cancelled or call.seconds_left(self.settings) == 0:
                break
            time.sleep(_RETRY_SECONDS)
        raise NotReadyError(self._lease.refusal or _RESTARTING)

    def _greeted(self, call: Call, timeout: float | None) -> Connection:
        connection = self._launcher.connect()
        try:
            call.on_cancel(connection.hang_up)
            if "error" in (greeting := connection.receive(timeout)):
                raise NotReadyError(f"The engine stopped, and starting it again failed: {greeting['error']}")
        except BaseException:
            connection.close()
            raise
        return connection
