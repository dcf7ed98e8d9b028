"""Logs an unforeseen error without the request's text."""

import logging
import traceback

logger = logging.getLogger(__name__)


def log_failure(subject: str, error: BaseException, *, log_text: bool) -> None:
    """Logs where `error` and its causes arose. Their messages may quote a prompt, so they need `log_text`."""
    if log_text:
        logger.error("%s failed", subject, exc_info=error)
        return
    lines = [f"{subject} failed. The error's message may quote the request, and log_text = true shows it.\n"]
    for failure in reversed(_with_causes(error)):
        lines.append("Traceback (most recent call last):\n")
        lines += traceback.format_tb(failure.__traceback__)
        lines.append(f"{type(failure).__name__}\n")
    logger.error("%s", "".join(lines).rstrip())


def _with_causes(error: BaseException) -> list[BaseException]:
    """Returns the error, then its cause, then that one's, and so on."""
    chain = [error]
    while True:
        cause = chain[-1].__cause__ or chain[-1].__context__
        if cause is None or cause in chain:
            return chain
        chain.append(cause)
