"""What crosses the socket: one JSON object a line, which can never make the reader run code.

The engine first sends `ready` or `error`. The worker may then send one `stats` or `body`. A body gets
`result`; or `stream`, each `event` and `end`; or at any point `error`. The last of these carries `usage`.
"""

import json
import socket
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from sagegen import errors
from sagegen.protocol.json_text import dumps
from sagegen.protocol.records import Records

Frame = dict[str, Any]


class Connection:
    """One end of a socket that carries frames. Using it raises ConnectionError when the other has gone."""

    def __init__(self, link: socket.socket) -> None:
        self.link = link
        self._lines = link.makefile("rb")

    def send(self, frame: Mapping[str, Any]) -> None:
        """Writes one frame as a line of JSON."""
        self.link.sendall(dumps(frame).encode() + b"\n")

    def receive(self, timeout: float | None = None) -> Frame:
        """Waits for the next frame and returns it. After a TimeoutError the connection is of no more use."""
        self.link.settimeout(timeout)
        line = self._lines.readline()
        self.link.settimeout(None)
        if not line.endswith(b"\n"):
            raise ConnectionResetError("the connection was closed")
        frame: Frame = json.loads(line)
        return frame

    def hang_up(self) -> None:
        """Ends the connection from any thread, which wakes both this end's reader and the other end."""
        with suppress(OSError):
            self.link.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._lines.close()
        self.link.close()


def pack(key: str, data: Any) -> Frame:
    """Returns a frame with `data` under `key`. It marks records, which JSON would take for a plain list."""
    return {key: data, "records": isinstance(data, Records)}


def unpack(key: str, frame: Frame) -> Any:
    """Returns the data that `pack` put into a frame."""
    return Records(frame[key]) if frame["records"] else frame[key]


def pack_error(error: errors.SagegenError) -> Frame:
    """Returns a frame with an error's message, and the nearest of its classes in `sagegen.errors`."""
    kind = next(kind for kind in type(error).__mro__ if kind.__module__ == errors.__name__)
    return {"error": str(error), "kind": kind.__name__}


def raise_any_error(frame: Frame) -> Frame:
    """Raises the error that `pack_error` put into a frame. Returns any other frame as it is."""
    if "error" in frame:
        raise getattr(errors, frame["kind"])(frame["error"])
    return frame
