"""Gives a status to whatever a script raises during a request."""

from collections.abc import Iterator
from contextlib import contextmanager

from sagegen.errors import GenerationError, SagegenError, UnreadableBodyError
from sagegen.service.failures import log_failure
from sagegen.settings import Settings


@contextmanager
def mapping_errors(hook_name: str, settings: Settings) -> Iterator[None]:
    """Turns an exception into a SagegenError that names the hook. Only the client gets its message."""
    try:
        yield
    except SagegenError:
        raise
    except Exception as error:
        message = f"{hook_name} raised {type(error).__name__}: {str(error)[:500]}"
        if _refuses_the_body(hook_name, error):
            raise UnreadableBodyError(message) from error
        log_failure(hook_name, error, log_text=settings.log_text)
        raise GenerationError(message) from error


def _refuses_the_body(hook_name: str, error: Exception) -> bool:
    """Returns whether `error` is one of the two ways in which scripts refuse a body."""
    if type(error).__module__ == "sagemaker_inference.errors" and getattr(error, "status_code", 400) < 500:
        return True
    return hook_name == "input_fn" and isinstance(error, ValueError)
