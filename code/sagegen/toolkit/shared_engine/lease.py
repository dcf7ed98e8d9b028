"""A worker's hold on its engine, which keeps that process alive and replaces it when it dies."""

import logging
import threading
from contextlib import suppress

from pydantic import TypeAdapter

from sagegen.errors import LoadError, SagegenError
from sagegen.toolkit.shared_engine.launch import Launcher
from sagegen.toolkit.shared_engine.wire import Connection, raise_any_error
from sagegen.types import ModelInfo

logger = logging.getLogger(__name__)

# The seconds between attempts at a model that no longer loads.
_FIRST_BACKOFF = 1.0
_MAX_BACKOFF = 60.0


class Lease:
    """An idle connection to the engine, with a thread that starts another engine when it closes.

    The constructor waits for the model, and raises what the engine raised in loading it.
    """

    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self._released = threading.Event()
        self.restarting = False
        self.refusal: str | None = None  # why no request should wait for an engine
        self.info = self._connect()
        threading.Thread(target=self._keep_connected, name="sagegen-lease", daemon=True).start()

    def release(self) -> None:
        """Closes the connection for good. The engine exits once no worker holds one."""
        self.refusal = "The engine was closed."
        self._released.set()
        self._connection.hang_up()

    def _connect(self) -> ModelInfo:
        """Connects to the engine or starts it, and returns its model's info once that has loaded."""
        for _ in range(2):  # the first may reach an engine that is just exiting
            self._connection: Connection = self._launcher.connect_or_start()
            if self._released.is_set():
                self._connection.close()
                break
            try:
                greeting = raise_any_error(self._connection.receive())
                return TypeAdapter(ModelInfo).validate_python(greeting["ready"])
            except BaseException as error:
                self._connection.close()
                if not isinstance(error, ConnectionError) or self._released.is_set():
                    raise
        raise LoadError(
            "The engine's process ended while it was loading the model; the log has its exit status. "
            "Signal 9 means too little memory: use fewer workers, quantize, or take a larger instance."
        )

    def _keep_connected(self) -> None:
        """Waits for the connection to close and takes a new one, until the lease is released."""
        while not self._released.is_set():
            with suppress(ConnectionError):
                self._connection.receive()  # nothing more comes, so this waits for the end
            self._connection.close()
            self.restarting = True
            self._reconnect()
            self.restarting = False

    def _reconnect(self) -> None:
        """Tries to get an engine again, with growing pauses. After a failure, `refusal` gives the reason."""
        pause = 0.0
        while not self._released.wait(pause):
            try:
                self._connect()
                refusal = None
            except (SagegenError, OSError) as error:
                refusal = f"The engine stopped, and starting it again failed: {error}"
            if self._released.is_set():
                return
            self.refusal = refusal
            if refusal is None:
                return
            logger.error("%s", refusal)
            pause = min(max(2 * pause, _FIRST_BACKOFF), _MAX_BACKOFF)
