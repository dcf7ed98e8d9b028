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
from sagegen.hooks.request_log import show_logs
from sagegen.hooks.script import find_script
from sagegen.server.app_state import AppState
from sagegen.server.http_server import HttpServer
from sagegen.server.limits import make_room_for_connections
from sagegen.server.routes import build_asgi_app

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
        script, main_thread = find_script(model, overrides, code), MainThread()
        facts = replace(script.host, gpu_id=gpu_id, stock_image=stock_image, on_main_thread=main_thread.call)
        script = replace(script, host=facts)
        max_connections = make_room_for_connections(script.source.settings.max_queue)
        with closing(AppState(script.source.name, script.source.settings, max_connections)) as state:
            server = HttpServer(build_asgi_app(state), listener, max_connections, DRAIN_SECONDS + 2)
            # The main thread stays free to load: a script expects to be imported there, and errors surface.
            thread = threading.Thread(target=server.run, name="sagegen-http", daemon=True)
            thread.start()
            signals: list[int] = []

            def drain() -> None:
                state.stopping = server.should_exit = True
                thread.join(DRAIN_SECONDS)
                for abort in list(state.aborters):
                    abort()
                thread.join()

            try:
                with _handling(_exit):  # a container's first process ignores signals that it does not handle
                    state.begin(HookedModel(script))
                with _handling(lambda number, frame: signals.append(number)):
                    address = f"[{host}]" if ":" in host else host
                    logger.info("Ready at http://%s:%d", address, listener.getsockname()[1])
                    # From a thread, since the main one may be inside a hook when the signal comes.
                    threading.Thread(target=_on_signal, args=(signals, thread, drain), daemon=True).start()
                    main_thread.work_while(thread.is_alive)
                if not signals:
                    raise SagegenError("The HTTP server stopped by itself; its error is in the log above.")
            finally:
                drain()


def _stand_in_for_the_toolkit(model: str | Path) -> int | None:
    """Gives a script what it has in a worker: its working folder, its log, and the number of its GPU."""
    os.chdir(model)
    logging.basicConfig(stream=sys.stdout, format="%(message)s", level=logging.INFO)
    return 0 if any(Path("/dev").glob("nvidia[0-9]*")) else None


def _exit(number: int, frame: Any) -> None:
    logger.info("Stopping on %s, before the model has loaded.", signal.Signals(number).name)
    raise SystemExit(128 + number)


def _on_signal(signals: list[int], thread: threading.Thread, drain: Callable[[], None]) -> None:
    while thread.is_alive() and not signals:
        thread.join(0.1)
    if signals:
        logger.info("Stopping: running requests have up to %d s to finish.", DRAIN_SECONDS)
        drain()


@contextmanager
def _handling(handler: Callable[[int, Any], None]) -> Iterator[None]:
    """Handles only the first signal, so that a second one stops the process at once."""

    def restore() -> None:
        for number, earlier in before.items():
            signal.signal(number, earlier)

    def once(number: int, frame: Any) -> None:
        restore()
        handler(number, frame)

    main = threading.current_thread() is threading.main_thread()
    before = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT) if main}
    for number in before:
        signal.signal(number, once)
    try:
        yield
    finally:
        restore()


def _bind(host: str, port: int) -> socket.socket:
    """Comes first, so that a busy port is reported before any download."""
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
