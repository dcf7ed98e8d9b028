"""One line of JSON a request, which holds no prompt and no answer."""

import json
import logging
import sys
import time

from sagegen.service.call import Call

logger = logging.getLogger("sagegen.requests")


def show_logs() -> None:
    """Sends sagegen's log to stderr, unless the program has a place for it already."""
    ours = logging.getLogger("sagegen")
    if ours.level == logging.NOTSET:
        ours.setLevel(logging.INFO)
    if not ours.hasHandlers():
        ours.addHandler(logging.StreamHandler(sys.stderr))
        ours.propagate = False  # a script may give the root logger a handler later


def log_request(call: Call, status: int, error_type: str | None, route: str | None = None) -> None:
    """An error's message may quote the request, so only its type is logged."""
    fields = {
        "request_id": call.id,
        "route": route,
        "status": status,
        "error_type": error_type,
        "seconds": time.monotonic() - call.arrived,
        **vars(call.usage),
    }
    line = {
        key: round(value, 4) if isinstance(value, float) else value for key, value in fields.items() if value
    }
    logger.info("%s", json.dumps(line))
