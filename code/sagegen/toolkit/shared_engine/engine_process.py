"""The engine's side of the socket: loads the model, answers the workers, and exits when they have gone."""

import logging
import os
import select
import socket
import threading
import time
from collections.abc import Generator, Iterator
from concurrent.futures import Future
from contextlib import closing, suppress
from dataclasses import asdict
from pathlib import Path
from typing import NoReturn

from sagegen.errors import GenerationError, LoadError, SagegenError
from sagegen.service.base import Service
from sagegen.service.call import Call
from sagegen.service.failures import log_failure
from sagegen.service.loading import start_engine
from sagegen.toolkit.shared_engine import wire
from sagegen.toolkit.shared_engine.launch import read_source
from sagegen.toolkit.shared_engine.wire import Connection, Frame

logger = logging.getLogger(__name__)

_CHECK_SECONDS = 0.2


class EngineProcess:
    """The shared engine's server, with two threads for each connection."""

    def __init__(self, listener: socket.socket) -> None:
        self._listener = listener
        self._loaded: Future[Service] = Future()
        self._lock = threading.Lock()
        self._num_connections = 0

    def run(self, source_json: bytes, gpu_id: int) -> NoReturn:
        """Loads the model, and serves until the last worker leaves or the engine stops. It never returns."""
        # Accepting comes first, so that workers which die during a long load are missed at once.
        threading.Thread(target=self._accept_connections, name="sagegen-accept", daemon=True).start()
        try:
            service = start_engine(read_source(source_json), gpu_id)
        except Exception as error:
            load_error = _sendable_error(error, LoadError, "Loading the model", log_text=True)
            self._loaded.set_exception(load_error)
            while True:  # until every worker has read the error and left
                time.sleep(_CHECK_SECONDS)
        self._loaded.set_result(service)
        problem = service.problem()
        while not problem:
            time.sleep(_CHECK_SECONDS)
            problem = service.problem()
        logger.error("%s Its process exits, and a worker will start another.", problem)
        with self._lock:
            self._exit(1)

    def _accept_connections(self) -> None:
        """Accepts connections for ever, and starts a thread for each."""
        while True:
            try:
                link, _ = self._listener.accept()
            except OSError as error:  # out of descriptors, until some request ends
                logger.warning("The engine cannot take a connection yet: %s", error)
                time.sleep(_CHECK_SECONDS)
                continue
            with self._lock:
                self._num_connections += 1
            threading.Thread(target=self._watch_connection, args=(Connection(link),), daemon=True).start()

    def _watch_connection(self, connection: Connection) -> None:
        """Starts a thread that answers a connection, and cancels its request when the worker hangs up.

        The process exits with its last connection.
        """
        call = Call()
        answering = threading.Thread(target=self._answer_connection, args=(connection, call), daemon=True)
        answering.start()
        hang_up = select.poll()
        hang_up.register(connection.link, select.POLLHUP)
        hang_up.poll()
        call.cancel()
        with self._lock:
            self._num_connections -= 1
            if not self._num_connections:
                self._exit(0)
        answering.join()
        connection.close()

    def _answer_connection(self, connection: Connection, call: Call) -> None:
        """Greets a worker once the model has loaded, and then answers its one request."""
        try:
            with suppress(ConnectionError):
                load_error = self._loaded.exception()
                if isinstance(load_error, SagegenError):
                    connection.send(wire.pack_error(load_error))
                    return
                service = self._loaded.result()
                connection.send({"ready": asdict(service.info)})
                with closing(_replies(service, connection.receive(), call)) as replies:
                    for reply in replies:
                        connection.send(reply)
        finally:
            with suppress(OSError):  # whatever went wrong here, the worker must not wait for ever
                connection.link.shutdown(socket.SHUT_WR)

    def _exit(self, status: int) -> NoReturn:
        """Removes the socket and exits at once, even under a stuck kernel. Nothing here is worth saving."""
        with suppress(OSError):
            Path(self._listener.getsockname()).unlink()
        os._exit(status)


def _replies(service: Service, request: Frame, call: Call) -> Generator[Frame, None, None]:
    """Yields the frames that answer a request. A body's last frame carries the call's usage."""
    if "stats" in request:
        yield {"stats": asdict(service.stats())}
        return
    vars(call).update(request["call"])  # time.monotonic() is one clock for the whole machine
    try:
        with call.current():
            answer = service.answer(wire.unpack("body", request))
        if isinstance(answer, Iterator):
            yield {"stream": True}
            yield from ({"event": event} for event in answer)
            last: Frame = {"end": True}
        else:
            last = wire.pack("result", answer)
    except Exception as error:
        failure = _sendable_error(error, GenerationError, "The engine", log_text=service.settings.log_text)
        last = wire.pack_error(failure)
    yield last | {"usage": asdict(call.usage)}


def _sendable_error(
    error: Exception, error_class: type[SagegenError], subject: str, *, log_text: bool
) -> SagegenError:
    """Returns an error that can cross the socket. An unforeseen one is logged, as its traceback cannot."""
    if isinstance(error, SagegenError):
        return error
    log_failure(subject, error, log_text=log_text)
    return error_class(f"{subject} raised {type(error).__name__}: {error}")
