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
from sagegen.service.remote import wire
from sagegen.service.remote.launch import read_source
from sagegen.service.remote.wire import Connection, Frame

logger = logging.getLogger(__name__)

_CHECK_SECONDS = 0.2


class EngineProcess:
    def __init__(self, listener: socket.socket) -> None:
        self._listener = listener
        self._loaded: Future[Service] = Future()
        self._lock = threading.Lock()
        self._connections = 0

    def run(self, source: bytes, gpu_id: int) -> NoReturn:
        # Accepting comes first, so that workers which die during a long load are missed at once.
        threading.Thread(target=self._accept, name="sagegen-accept", daemon=True).start()
        try:
            service = start_engine(read_source(source), gpu_id)
        except Exception as error:
            self._loaded.set_exception(_explained(error, LoadError, "Loading the model", log_text=True))
            while True:  # until every worker has read the error and left
                time.sleep(_CHECK_SECONDS)
        self._loaded.set_result(service)
        while not (problem := service.problem()):
            time.sleep(_CHECK_SECONDS)
        logger.error("%s Its process exits, and a worker will start another.", problem)
        with self._lock:
            self._exit(1)

    def _accept(self) -> None:
        while True:
            try:
                link, _ = self._listener.accept()
            except OSError as error:  # out of descriptors, until some request ends
                logger.warning("The engine cannot take a connection yet: %s", error)
                time.sleep(_CHECK_SECONDS)
                continue
            with self._lock:
                self._connections += 1
            threading.Thread(target=self._attend, args=(Connection(link),), daemon=True).start()

    def _attend(self, connection: Connection) -> None:
        """Waits for the worker to hang up, while another thread talks to it."""
        call = Call()
        talk = threading.Thread(target=self._talk, args=(connection, call), daemon=True)
        talk.start()
        hang_up = select.poll()
        hang_up.register(connection.link, select.POLLHUP)
        hang_up.poll()
        call.cancel()
        with self._lock:
            self._connections -= 1
            if not self._connections:
                self._exit(0)
        talk.join()
        connection.close()

    def _talk(self, connection: Connection, call: Call) -> None:
        try:
            with suppress(ConnectionError):
                if isinstance(error := self._loaded.exception(), SagegenError):
                    connection.send(wire.pack_error(error))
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
        """At once, even from under a running or stuck kernel: the process holds nothing worth saving."""
        with suppress(OSError):
            Path(self._listener.getsockname()).unlink()
        os._exit(status)


def _replies(service: Service, request: Frame, call: Call) -> Generator[Frame, None, None]:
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
        explained = _explained(error, GenerationError, "The engine", log_text=service.settings.log_text)
        last = wire.pack_error(explained)
    yield last | {"usage": asdict(call.usage)}


def _explained(error: Exception, kind: type[SagegenError], subject: str, *, log_text: bool) -> SagegenError:
    """A traceback does not cross the socket, so that of an unforeseen error is logged here."""
    if isinstance(error, SagegenError):
        return error
    log_failure(subject, error, log_text=log_text)
    return kind(f"{subject} raised {type(error).__name__}: {error}")
