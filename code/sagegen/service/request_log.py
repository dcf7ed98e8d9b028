"""One line of JSON a request, which holds no prompt and no answer."""

import json
import logging
import sys
import time

from sagegen.service.call import Call

logger = logging.getLogger("sagegen.requests")


def show_logs() -> None:
    """Sends sagegen's log to stderr, unless the program has a place for it already."""
    package_logger = logging.getLogger("sagegen")
    if package_logger.level == logging.NOTSET:
        package_logger.setLevel(logging.INFO)
    if not package_logger.hasHandlers():
        package_logger.addHandler(logging.StreamHandler(sys.stderr))
        package_logger.propagate = False  # a script may give the root logger a handler later


def log_request(call: Call, status: int, error_type: str | None, route: str | None = None) -> None:
    """Logs the line of a request that has ended. An error gives only its type: its message may quote text."""
    fields = {
        "request_id": call.id,
        "route": route,
        "status": status,
        "error_type": error_type,
        "seconds": time.monotonic() - call.arrived,
        **vars(call.usage),
    }
    line = {name: value for name, value in fields.items() if value}
    for name, value in line.items():
        if isinstance(value, float):
            line[name] = round(value, 4)
    logger.info("%s", json.dumps(line))
