"""A server in its own process, and hundreds of HTTP clients that cost far less than it does."""

import asyncio
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

_LAST_CHUNK = b"\r\n0\r\n\r\n"


@dataclass(frozen=True)
class Server:
    port: int
    pid: int


@contextmanager
def serving(model, settings, environment=None):
    """Starts sagegen's server on a free loopback port, and yields it once it is ready."""
    variables = {f"SAGEGEN_{key.upper()}": str(value) for key, value in settings.items()}
    command = [sys.executable, "-m", "sagegen.server", "--model", str(model), "--port", "0"]
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(
            command, env=os.environ | variables | (environment or {}), stdout=log, stderr=log
        )
        try:
            while not (ready := re.search(r"Ready at \S+:(\d+)\n", Path(log.name).read_text())):
                if process.poll() is not None:
                    raise RuntimeError(f"the server stopped: {Path(log.name).read_text()[-2000:]}")
                time.sleep(0.1)
            yield Server(int(ready[1]), process.pid)
        finally:
            process.kill()
            process.wait()


def run_clients(port, bodies, clients=256):
    """Posts the bodies to /invocations, and returns the responses' bodies in the same order.

    Each client keeps its connection, and sends the next body when its last is answered.
    """
    unsent = iter(enumerate(json.dumps(body).encode() for body in bodies))
    responses = {}

    async def client():
        reader, writer = await asyncio.open_connection("127.0.0.1", port, limit=1 << 28)
        for number, body in unsent:
            head = f"POST /invocations HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n"
            writer.write(head.encode() + b"Content-Type: application/json\r\n\r\n" + body)
            responses[number] = await _read_response(reader)
        writer.close()

    async def all_clients():
        await asyncio.gather(*(client() for _ in range(clients)))

    asyncio.run(all_clients())
    return [responses[number] for number in range(len(responses))]


async def _read_response(reader):
    head = await reader.readuntil(b"\r\n\r\n")
    if length := re.search(rb"content-length: (\d+)", head, re.IGNORECASE):
        body = await reader.readexactly(int(length[1]))
    else:  # sizes and chunks take turns, and no event holds a carriage return
        body = b"".join((await reader.readuntil(_LAST_CHUNK)).split(b"\r\n")[1::2])
    if not head.startswith(b"HTTP/1.1 200"):
        raise RuntimeError(f"{head.splitlines()[0].decode()}: {body.decode()}")
    return body
