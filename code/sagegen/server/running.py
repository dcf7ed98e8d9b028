"""The server's life: bind, answer 503 while the model loads, serve, drain."""

import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from sagegen import heap
from sagegen.errors import SagegenError
from sagegen.hooks.main_thread import MainThread
from sagegen.hooks.pipeline import HookedModel
from sagegen.hooks.script import find_script
from sagegen.server.app_state import AppState
from sagegen.server.http_server import HttpServer
from sagegen.server.limits import make_room_for_connections
from sagegen.server.routes import build_asgi_app
from sagegen.service.request_log import show_logs

logger = logging.getLogger(__name__)

DRAIN_SECONDS = 25  # SageMaker's SIGKILL follows its SIGTERM after 30


def serve(
    model: str | Path,
    *,
    overrides: Mapping[str, Any] = {},
    code: Path | None = None,
    host: str = "127.0.0.1",
    port: int = 8080,
    stock_image: bool = False,
) -> None:
    """Serves `model` until SIGTERM or Ctrl-C. Port 0 takes a free one. A failed start raises.

    `stock_image` says that this process has taken the place of that image's toolkit.
    """
    gpu_id = _stand_in_for_the_toolkit(model) if stock_image else None
    show_logs()
    heap.share_arenas()
    with _bind(host, port) as listener:
        main_thread = MainThread()
        script = find_script(model, overrides, code)
        host_info = replace(
            script.host, gpu_id=gpu_id, stock_image=stock_image, on_main_thread=main_thread.call
        )
        script = replace(script, host=host_info)
        max_connections = make_room_for_connections(script.source.settings.max_queue)
        with closing(AppState(script.source.name, script.source.settings, max_connections)) as state:
            server = HttpServer(build_asgi_app(state), listener, max_connections, DRAIN_SECONDS + 2)
            # The main thread stays free to load: a script expects to be imported there, and errors surface.
            http_thread = _HttpThread(server, state)
            http_thread.start()
            try:
                # A container's first process ignores the signals that it does not handle.
                with _on_stop_signal(_exit_before_loaded):
                    state.start_serving(HookedModel(script))
                _serve_until_stopped(http_thread, main_thread, _url_of(host, listener))
            finally:
                http_thread.drain()


class _HttpThread(threading.Thread):
    """The thread that runs the HTTP server's event loop."""

    def __init__(self, server: HttpServer, state: AppState) -> None:
        super().__init__(target=server.run, name="sagegen-http", daemon=True)
        self._server = server
        self._state = state

    def drain(self) -> None:
        """Refuses new requests, gives the running ones time, aborts the rest and waits for the end."""
        self._state.stopping = True
        self._server.should_exit = True
        self.join(DRAIN_SECONDS)
        for abort in list(self._state.aborters):
            abort()
        self.join()


def _serve_until_stopped(http_thread: _HttpThread, main_thread: MainThread, url: str) -> None:
    """Logs that the server is ready, and runs the hooks that need this thread until a signal stops it."""
    signals: list[int] = []  # a handler must take no lock, as an Event would
    with _on_stop_signal(signals.append):
        logger.info("Ready at %s", url)
        # From a thread, since the main one may be inside a hook when the signal comes.
        threading.Thread(target=_drain_after_signal, args=(signals, http_thread), daemon=True).start()
        main_thread.work_while(http_thread.is_alive)
    if not signals:
        raise SagegenError("The HTTP server stopped by itself; its error is in the log above.")


def _url_of(host: str, listener: socket.socket) -> str:
    """Returns the server's URL, with the port that it really got."""
    if ":" in host:  # IPv6
        host = f"[{host}]"
    return f"http://{host}:{listener.getsockname()[1]}"


def _stand_in_for_the_toolkit(model: str | Path) -> int | None:
    """Gives a script the working folder and the log that it has in a worker. Returns its GPU's number."""
    os.chdir(model)
    logging.basicConfig(stream=sys.stdout, format="%(message)s", level=logging.INFO)
    has_gpu = any(Path("/dev").glob("nvidia[0-9]*"))
    return 0 if has_gpu else None


def _exit_before_loaded(signal_number: int) -> None:
    """Ends the process for a signal that came while the model was loading."""
    logger.info("Stopping on %s, before the model has loaded.", signal.Signals(signal_number).name)
    raise SystemExit(128 + signal_number)


def _drain_after_signal(signals: list[int], http_thread: _HttpThread) -> None:
    """Waits until `signals` has an entry, and then drains the server."""
    while http_thread.is_alive() and not signals:
        http_thread.join(0.1)
    if signals:
        logger.info("Stopping: running requests have up to %d s to finish.", DRAIN_SECONDS)
        http_thread.drain()


@contextmanager
def _on_stop_signal(handler: Callable[[int], None]) -> Iterator[None]:
    """Calls `handler` with the first SIGTERM or SIGINT. A second one stops the process at once."""
    earlier_handlers = {}
    if threading.current_thread() is threading.main_thread():  # no other may handle signals
        earlier_handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)}

    def restore_handlers() -> None:
        """Puts back the signal handlers from before the `with` block."""
        for number, earlier_handler in earlier_handlers.items():
            signal.signal(number, earlier_handler)

    def handle_once(number: int, frame: Any) -> None:
        """Calls `handler`, after giving any later signal back to the earlier handlers."""
        restore_handlers()
        handler(number)

    for number in earlier_handlers:
        signal.signal(number, handle_once)
    try:
        yield
    finally:
        restore_handlers()


def _bind(host: str, port: int) -> socket.socket:
    """Returns a socket bound to the address. It comes first, so that a busy port fails before a download."""
    listener = None
    try:
        if not 0 <= port < 65536:
            raise OSError("a port is a number from 0 to 65535")
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)  # asyncio sets TCP_NODELAY only if told the protocol
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        if listener:
            listener.close()
        raise SagegenError(
            f"Cannot listen on {host}:{port}: {error.strerror or error}. Choose another --host or --port."
        ) from None
    return listener
