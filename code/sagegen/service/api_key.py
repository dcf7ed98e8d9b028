"""The optional API key."""

import hmac
import re
from collections.abc import Mapping

from sagegen.errors import RequestError
from sagegen.protocol import attributes
from sagegen.settings import Settings

# AWS's clients sign `Authorization` themselves, and SageMaker passes on only this header.
_CUSTOM_ATTRIBUTE = re.compile(r"(?:^|[;, ])api_key=([^;,]+)")


class UnauthorizedError(RequestError):
    """The request lacks the API key, or has a wrong one."""

    status = 401
    error_type = "unauthorized"


def check_key(headers: Mapping[str, str], settings: Settings) -> None:
    """Raises UnauthorizedError unless a header, found by its name in lower case, has the key."""
    if settings.api_key is None:
        return
    scheme, _, token = headers.get("authorization", "").partition(" ")
    offered_keys = [
        headers.get("x-api-key", ""),
        *_CUSTOM_ATTRIBUTE.findall(headers.get(attributes.HEADER, "")),
    ]
    if scheme.lower() == "bearer":
        offered_keys.append(token)
    key = settings.api_key.get_secret_value().strip().encode()
    for offered in offered_keys:
        if offered and hmac.compare_digest(offered.strip().encode("latin-1", "replace"), key):
            return
    raise UnauthorizedError("The API key is missing or wrong. Send it as `Authorization: Bearer KEY`.")
