"""A real server process on a free loopback port."""

import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from urllib.parse import urlsplit


class Url(str):
    """The server's address, which also gives its process and its log."""

    process: subprocess.Popen
    log_file: Path

    @property
    def address(self):
        return ("127.0.0.1", urlsplit(self).port)

    def log(self):
        return self.log_file.read_text()

    def request_lines(self):
        return [json.loads(line) for line in self.log().splitlines() if line.startswith('{"request_id"')]


def wait_for(condition, seconds=120):
    """Returns the first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition did not come true"
        time.sleep(0.02)
    return value


@contextlib.contextmanager
def running_server(model, *, env=None, code=None, port=None, open_files=None):
    """Yields the Url once the model is ready, or at once when given a `port` to find it by.

    `open_files` is the soft and the hard limit on the server's descriptors.
    """
    command = [
        sys.executable,
        "-m",
        "sagegen.server",
        "serve",
        "--model",
        str(model),
        "--port",
        str(port or 0),
    ]
    command += ["--code", str(code)] if code else []
    if open_files:
        soft, hard = open_files
        command = ["sh", "-c", f'ulimit -Sn {soft} && ulimit -Hn {hard} && exec "$@"', "sh", *command]
    with tempfile.NamedTemporaryFile(suffix=".log") as log:
        process = subprocess.Popen(
            command, env=os.environ | (env or {}), stdout=log, stderr=subprocess.STDOUT
        )
        log_file = Path(log.name)

        def address():
            assert process.poll() is None, f"the server stopped:\n{log_file.read_text()}"
            return re.search(r"Ready at (\S+)\n", log_file.read_text())

        try:
            url = Url(f"http://127.0.0.1:{port}" if port else wait_for(address, 300)[1])
            url.process, url.log_file = process, log_file
            yield url
        finally:
            process.terminate()
            try:
                process.wait(30)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
