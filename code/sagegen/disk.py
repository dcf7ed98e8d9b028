"""Writing that survives a full disk or a signal: scratch folders, and files that are replaced whole."""

import atexit
import errno
import functools
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

from sagegen.errors import WriteError

# A scratch folder is `.sagegen-RANDOM/work`. Beside it lies `lock`, which its process holds.
_PREFIX = ".sagegen-"
_LOCK = "lock"
_WORK = "work"


def no_room(error: object) -> str | None:
    """Returns the system's words for a full disk if the error's text has them, or else None."""
    # pip and the Hub's client pass on only the text, and no errno.
    for number in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        reason = os.strerror(number)
        if reason in str(error):
            return reason
    return None


@contextmanager
def writing(path: Path | str) -> Iterator[None]:
    """Turns an OSError in the block into a WriteError that names `path`, as a failed write does not."""
    try:
        yield
    except BrokenPipeError:  # the reader has had enough, as `head` does
        raise
    except OSError as error:
        remedy = " Make room there, or choose another place." if no_room(error) else ""
        raise WriteError(f"{path} was not written: {error.strerror or error}.{remedy}") from None


def is_stream(path: Path) -> bool:
    """Returns whether the path is a pipe, a device, or a descriptor's name such as /dev/stdout.

    These can be written to, but not replaced.
    """
    if not path.exists() or path.is_dir():
        return False
    is_descriptor = os.path.realpath(path.parent) in ("/dev", os.path.realpath("/dev/fd"))
    return is_descriptor or not path.is_file()


@contextmanager
def replacing(destination: Path) -> Iterator[Path]:
    """Yields the path for a draft file or folder, which replaces the destination if the block ends well."""
    with writing(destination):
        if is_stream(destination):
            yield destination
            return
        final = Path(os.path.realpath(destination))  # a link stays a link
        final.parent.mkdir(parents=True, exist_ok=True)
        with scratch(final.parent) as folder:
            draft = folder / destination.name
            yield draft
            commit(draft, final)


def commit(draft: Path, final: Path) -> None:
    """Syncs a finished draft and renames it to `final`, whose permissions it takes."""
    if draft.is_file():
        with draft.open("ab") as file:
            os.fsync(file.fileno())  # some disks tell only now that they are full
        with suppress(OSError):
            shutil.copymode(final, draft)
    draft.replace(final)


@contextmanager
def creating_folder(final: Path) -> Iterator[Path]:
    """Yields an empty folder, which is renamed to `final` if the block ends well.

    It is meant for a cache: if another process has made `final` meanwhile, that one stays.
    """
    with scratch(final.parent) as folder:
        draft = folder / "draft"
        draft.mkdir()
        yield draft
        try:
            draft.rename(final)
        except OSError:
            if not final.is_dir():
                raise


def discard_folder(folder: Path) -> None:
    """Moves a folder away and then deletes it, so that a kill cannot leave half of it under its name."""
    with scratch(folder.parent) as trash:
        folder.rename(trash / "discarded")


@contextmanager
def scratch(parent: Path | None = None) -> Iterator[Path]:
    """Yields an empty temporary folder in `parent` or TMPDIR, and removes it after the block.

    After a SIGKILL, the next call with the same parent removes it.
    """
    parent = parent or Path(tempfile.gettempdir())
    sweep(parent)
    outer = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
    try:
        with (outer / "unlocked").open("wb") as file:
            if hold(file):  # a sweep finds the lock only once it is held
                (outer / "unlocked").rename(outer / _LOCK)
            (outer / _WORK).mkdir()
            yield outer / _WORK
    finally:
        _remove_scratch(outer)


@functools.cache
def process_scratch() -> Path:
    """Returns a scratch folder that lasts until the process ends, for when no cache can be written."""
    stack = ExitStack()
    atexit.register(stack.close)
    return stack.enter_context(scratch())


def sweep(parent: Path, below: str = "") -> None:
    """Removes this user's scratch folders whose process has gone. `below` is a pattern such as `*/`."""
    for outer in parent.glob(f"{below}{_PREFIX}*"):
        with suppress(OSError):
            if is_abandoned(outer / _LOCK) and outer.lstat().st_uid == os.getuid():
                _remove_scratch(outer)


def hold(file: IO[bytes], *, shared: bool = False) -> bool:
    """Locks a file until it is closed or its process ends.

    Returns False if it is locked already, or if the disk has no locks. A `shared` lock waits instead for
    an exclusive one to end.
    """
    if sys.platform == "win32":
        return False
    import fcntl

    operation = fcntl.LOCK_SH if shared else fcntl.LOCK_EX | fcntl.LOCK_NB
    try:
        fcntl.flock(file, operation)
    except OSError:
        return False
    return True


def is_abandoned(lock: Path) -> bool:
    """Returns whether the file exists and no process has it locked."""
    with suppress(OSError), lock.open("rb+") as file:  # NFS locks only what is open for writing
        return hold(file)
    return False


def _remove_scratch(outer: Path) -> None:
    """Deletes a `.sagegen-*` folder. Its lock goes last, so that a sweep can finish a killed removal."""
    shutil.rmtree(outer / _WORK, ignore_errors=True)
    shutil.rmtree(outer, ignore_errors=True)
