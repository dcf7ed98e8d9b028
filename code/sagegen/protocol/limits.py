"""How much one request may hold and how long it may take."""

import os

from sagegen.errors import RequestError, TooLargeError

MEGABYTE = 1024 * 1024
MAX_BODY_BYTES = 6 * MEGABYTE
MAX_BATCH_BYTES = 100 * MEGABYTE
MAX_DEPTH = 64
MAX_CONTAINERS = 100_000  # JSON objects and lists, which cost far more memory than their text
MAX_LINES = 250_000  # in a body of records
MAX_KEYS = 256
MAX_MESSAGES = 2048
MAX_NAME_LENGTH = 256  # of a message's author
MAX_TOOLS = 128  # offered, or called in one message
MAX_TOOL_TEXT = 1 << 20  # each of: tools, chat_template_kwargs, and a chat's calls and reasoning
MAX_STREAMED_ID = 1024
MAX_WORK = 4096  # records x sequences x beams
# A small body can ask for a huge response. These two grow with the limit on a body's bytes.
ECHO_A_BYTE = 4  # characters of prompts and ids that the response repeats
BYTES_A_DETAIL = 24  # for each token, or alternative to one, that it lists with a log-probability

# Each ends a little before SageMaker would cut the connection, so the text so far still arrives.
REALTIME_SECONDS = 55.0
STREAM_SECONDS = 470.0
BATCH_SECONDS = 590.0


def in_batch_transform() -> bool:
    return os.environ.get("SAGEMAKER_BATCH", "").lower() == "true"


def max_body_bytes() -> int:
    """Returns 6 MB, or the limit that a Batch Transform job or an async endpoint sets, where 0 is 100 MB."""
    megabytes = os.environ.get("SAGEMAKER_MAX_PAYLOAD_IN_MB", "")
    if megabytes.isdecimal():
        return int(megabytes) * MEGABYTE or MAX_BATCH_BYTES
    return MAX_BODY_BYTES


def check_body_size(size: int) -> None:
    """Refuses a body of this many bytes, if that is over the limit."""
    limit = max_body_bytes()
    if size > limit:
        raise TooLargeError(
            f"The body has at least {size:,} bytes, over the limit of {limit:,}. Send it in several requests."
        )


def check_count(count: int, what: str) -> None:
    """Refuses more than MAX_WORK of `what`, such as records or prompts, in one request."""
    if count > MAX_WORK:
        raise RequestError(
            f"The request has more than the limit of {MAX_WORK:,} {what}. Send them in several requests."
        )


def check_echo(characters: int) -> None:
    """Refuses a response that would repeat too many characters of its request."""
    limit = ECHO_A_BYTE * max_body_bytes()
    if characters > limit:
        raise RequestError(
            f"The response would repeat {characters:,} characters of prompts and ids, over the limit of "
            f"{limit:,}. Send return_full_text: false, or ask for fewer sequences."
        )


def check_details(count: int) -> None:
    """Refuses a response that would list too many log-probabilities."""
    limit = max_body_bytes() // BYTES_A_DETAIL
    if count > limit:
        raise RequestError(
            f"The response would list over {limit:,} log-probabilities, which is the limit. Send fewer "
            "prompts, or lower top_n_tokens or max_new_tokens."
        )
