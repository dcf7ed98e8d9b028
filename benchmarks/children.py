"""Runs work in a child process, so that its crash, its memory and its overrun end with it."""

import multiprocessing
import os
import signal
import time
import traceback
from contextlib import suppress


class Failed(Exception):
    pass


class Late(Failed):
    pass


def reason(error):
    """One line for the report. The traceback goes to stderr."""
    traceback.print_exception(error)
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def in_child(method, deadline, work, *arguments):
    """Yields what `work(*arguments)` yields, until `deadline` on the monotonic clock."""
    context = multiprocessing.get_context(method)
    ours, theirs = context.Pipe(duplex=False)
    child = context.Process(target=_serve, args=(theirs, work, arguments))
    child.start()
    theirs.close()
    try:
        while ours.poll(max(deadline - time.monotonic(), 0)):
            if (message := ours.recv()) is None:
                return
            if isinstance(message, Failed):
                raise message
            yield message
        raise Late("stopped at its deadline")
    except EOFError:
        child.join(30)  # its pipe closes before it has ended
        raise Failed(f"its process died with status {child.exitcode}") from None
    finally:
        child.kill()
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)  # vLLM's engine and the compiler's workers
        child.join()


def _serve(pipe, work, arguments):
    os.setpgid(0, 0)  # but in the same session, by which on_gpu.py finds what is left
    os.dup2(2, 1)  # stdout is for the report
    try:
        for message in work(*arguments):
            pipe.send(message)
        pipe.send(None)
    except Exception as error:
        pipe.send(Failed(reason(error)))
