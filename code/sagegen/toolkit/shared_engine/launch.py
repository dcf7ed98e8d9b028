"""Finds an engine's socket, and starts the engine when nobody listens there."""

import errno
import fcntl
import hashlib
import json
import logging
import os
import socket
import stat
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pydantic import TypeAdapter

from sagegen.disk import writing
from sagegen.errors import LoadError
from sagegen.settings import resolve
from sagegen.sources import Source
from sagegen.toolkit.shared_engine.wire import Connection

logger = logging.getLogger(__name__)

_LONGEST_TEMP = 60  # bytes; a socket's whole path may have about 100
_SOURCE = TypeAdapter(Source)


def read_source(text: bytes) -> Source:
    """Returns the model's source from the JSON that a Launcher sent to the engine's process."""
    fields = json.loads(text)
    return _SOURCE.validate_python(fields | {"settings": resolve(fields["chosen"])})


class Launcher:
    """Reaches one engine. Workers that ask for the same model, settings and GPU meet at the same socket."""

    def __init__(self, source: Source, gpu_id: int) -> None:
        self.settings = source.settings
        self._gpu_id = gpu_id
        self._source_json = _SOURCE.dump_json(source, exclude={"settings"})  # they follow from `chosen`
        digest = hashlib.sha256(self._source_json + os.fsencode(f"{gpu_id}{__file__}")).hexdigest()
        self._socket_path = socket_folder() / f"{digest[:16]}.sock"

    def connect(self) -> Connection:
        """Returns a new connection to the engine. Raises ConnectionError when none is running or loading."""
        link = socket.socket(socket.AF_UNIX)
        try:
            link.connect(str(self._socket_path))
        except (FileNotFoundError, ConnectionError) as error:
            link.close()
            raise ConnectionRefusedError(f"no engine listens at {self._socket_path}") from error
        return Connection(link)

    def connect_or_start(self) -> Connection:
        """Returns a new connection to the engine, after starting one if nobody listens."""
        with locked(self._socket_path.parent), writing(self._socket_path):
            with suppress(ConnectionError):
                return self.connect()
            _remove_dead_sockets(self._socket_path.parent)
            # Listening begins here, so the other workers find the socket while the engine is still starting.
            # Connecting before the start gives the engine a lease to watch, even if this worker dies now.
            with socket.socket(socket.AF_UNIX) as listener:
                listener.bind(str(self._socket_path))
                listener.listen(socket.SOMAXCONN)
                connection = self.connect()
                self._start_process(listener)
                return connection

    def _start_process(self, listener: socket.socket) -> None:
        """Starts the engine's process, which inherits `listener` and reads the model's source from stdin."""
        with tempfile.TemporaryFile(dir=self._socket_path.parent) as source:
            source.write(self._source_json)
            source.seek(0)
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", __package__, str(listener.fileno()), str(self._gpu_id)],
                stdin=source,
                pass_fds=[listener.fileno()],
                env=_engine_environment(),
            )
        logger.info("Started the shared engine as process %d.", process.pid)
        threading.Thread(target=_reap, args=(process,), name="sagegen-reaper", daemon=True).start()


def _remove_dead_sockets(folder: Path) -> None:
    """Removes the sockets at which nobody listens. A killed engine leaves its own behind."""
    for path in folder.glob("*.sock"):
        with socket.socket(socket.AF_UNIX) as probe:
            if probe.connect_ex(str(path)) == errno.ECONNREFUSED:
                path.unlink(missing_ok=True)


def _engine_environment() -> dict[str, str]:
    """Returns the variables of the engine's process: this worker's, with its import path."""
    import_path = os.pathsep.join(str(Path(folder).absolute()) for folder in sys.path)
    variables = os.environ | {"PYTHONPATH": import_path}
    if variables.get("OMP_NUM_THREADS") == "1":  # the toolkit's, meant for a model in every worker
        del variables["OMP_NUM_THREADS"]
    # glibc gives each request's thread its own heap, and every one keeps its largest prompt's memory.
    variables.setdefault("MALLOC_ARENA_MAX", "2")
    return variables


def _reap(process: subprocess.Popen[bytes]) -> None:
    """Waits for the engine's process to end, and logs how unless it succeeded."""
    status = process.wait()
    if status < 0:
        logger.error("The shared engine, process %d, was ended by signal %d.", process.pid, -status)
    elif status > 0:
        logger.error("The shared engine, process %d, exited with status %d.", process.pid, status)


def socket_folder() -> Path:
    """Returns the folder of this user's sockets. It is under /tmp if TMPDIR is too long for their paths."""
    temp = tempfile.gettempdir()
    if len(os.fsencode(temp)) > _LONGEST_TEMP:
        temp = "/tmp"
    return Path(temp, f"sagegen-engines-{os.getuid()}")


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Makes the folder that keeps other users from the sockets, and lets in one worker at a time."""
    try:
        folder.mkdir(mode=0o700, exist_ok=True)
        found = folder.lstat()
        if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o077:
            raise PermissionError("it must be a folder that belongs to this user and is closed to others")
        descriptor = os.open(folder, os.O_RDONLY)
    except OSError as error:
        raise LoadError(
            f"The shared engine cannot keep its socket in {folder}: {error}. "
            "Point TMPDIR at another folder, or set shared_engine = false."
        ) from error
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
