"""`python gate.py ENTRY_POINT...`: runs the toolkit, and opens SageMaker's port once its workers have loaded.

The toolkit says 200 to /ping from its first second. So it gets another port, and this process passes bytes
between the two. If a worker's model does not load, the port never opens.

The launcher starts this before pip may have run, so it imports nothing of sagegen.
"""

import asyncio
import http.client
import json
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import closing, suppress
from pathlib import Path

_REPORTS_FOLDER = "REPORT_SAGEGEN_WORKERS_IN"  # where each worker whose model has loaded leaves a file
PROBE = "application/x-sagegen-probe"  # a loaded worker refuses this content type before any hook runs
_PORT = "SAGEMAKER_BIND_TO_PORT"
_PORTS = "20000-32767"  # multi-model-server refuses higher ones
_POLL_SECONDS = 1
_CHUNK = 1 << 16


def log(text: str) -> None:
    """Writes one line of the launcher's to the container's log."""
    print(f"sagegen: {text}", file=sys.stderr, flush=True)


def report_loaded() -> None:
    """Tells the gate, if there is one, that this worker has loaded its model."""
    folder = os.environ.get(_REPORTS_FOLDER)
    if folder:
        Path(folder, str(os.getpid())).touch()


def free_port(sagemaker_port: int) -> int:
    """Returns a free port for the toolkit, other than `sagemaker_port`.

    The containers of an inference pipeline share their ports, and each is given a range.
    """
    port_range = os.environ.get("SAGEMAKER_SAFE_PORT_RANGE") or _PORTS
    first, last = map(int, port_range.split("-"))
    ports = [port for port in range(first, last + 1) if port != sagemaker_port]
    for port in random.sample(ports, len(ports)):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError(f"no port from {first} to {last} is free for the toolkit")


def send_probe(port: int, method: str, path: str, body: str | None = None) -> tuple[int, str]:
    """Sends the toolkit a request with the probe's content type. Returns the status and the body."""
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request(method, path, body, {"Content-Type": PROBE})
        response = connection.getresponse()
        return response.status, response.read().decode(errors="replace")


def count_workers(port: int) -> int:
    """Returns how many workers the toolkit starts.

    Their status is of no use: multi-model-server calls a worker READY before it has loaded.
    """
    status, text = send_probe(port, "GET", "/models/model")
    if status != 200:  # TorchServe may tell that on another port
        return 1
    description = json.loads(text)
    if isinstance(description, list):
        description = description[0]
    return max(1, int(description["minWorkers"]))


def wait_for_workers(port: int, reports: Path) -> None:
    """Waits until every worker has left its file in `reports`.

    Raises RuntimeError when one fails in the Hugging Face toolkit. The others log that, and retry.
    """
    while True:
        with suppress(OSError, http.client.HTTPException):  # it is not listening yet
            if len(list(reports.iterdir())) >= count_workers(port):
                return
            # That toolkit logs no failure. It loads again for a request, and answers why with a 400.
            status, reason = send_probe(port, "POST", "/invocations", "?")
            if status == 400:
                raise RuntimeError(f"the model did not load in a worker of the toolkit: {reason}")
        time.sleep(_POLL_SECONDS)


async def relay(host: str, port: int, toolkit_port: int) -> None:
    """Opens `port`, and passes bytes between each of its connections and the toolkit, for ever."""

    async def copy(source: asyncio.StreamReader, target: asyncio.StreamWriter) -> None:
        """Copies bytes until `source` ends, and then closes `target`."""
        with suppress(OSError), closing(target):
            while data := await source.read(_CHUNK):
                target.write(data)
                await target.drain()

    async def connect(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Joins a client's connection to a new one with the toolkit."""
        with suppress(OSError), closing(writer):
            toolkit_reader, toolkit_writer = await asyncio.open_connection("127.0.0.1", toolkit_port)
            await asyncio.gather(copy(reader, toolkit_writer), copy(toolkit_reader, writer))

    server = await asyncio.start_server(connect, host, port, backlog=socket.SOMAXCONN)
    log(f"the toolkit's workers have loaded the model, so port {port} is open")
    await server.serve_forever()


def open_when_loaded(port: int, toolkit_port: int, reports: Path, toolkit_pid: int) -> None:
    """Waits for the workers and then relays. Any failure ends the toolkit and this process."""
    try:
        wait_for_workers(toolkit_port, reports)
        asyncio.run(relay(os.environ.get("BIND_SAGEGEN_TO_HOST", "0.0.0.0"), port, toolkit_port))
    except Exception as error:
        log(f"error: {error}")
        with suppress(ProcessLookupError):
            os.kill(toolkit_pid, signal.SIGTERM)
        os._exit(1)


def main(entry_point: list[str]) -> int:
    """Runs the toolkit behind the gate until it ends, and returns its exit status."""
    port = int(os.environ.get(_PORT) or 8080)
    toolkit_port = free_port(port)
    reports = Path(tempfile.mkdtemp(prefix="sagegen-workers-"))
    log(f"starting the toolkit. Port {port} stays closed until its workers have loaded the model")
    toolkit = subprocess.Popen(
        entry_point, env=os.environ | {_PORT: str(toolkit_port), _REPORTS_FOLDER: str(reports)}
    )
    signal.signal(signal.SIGTERM, lambda number, frame: os.kill(toolkit.pid, number))
    threading.Thread(
        target=open_when_loaded, args=(port, toolkit_port, reports, toolkit.pid), daemon=True
    ).start()
    while True:  # as a container's first process this inherits every orphan, the model server among them
        pid, status = os.wait()
        if pid == toolkit.pid:
            code = os.waitstatus_to_exitcode(status)
            return code if code >= 0 else 128 - code


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
