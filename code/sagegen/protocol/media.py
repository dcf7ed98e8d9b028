"""The `Content-Type` and `Accept` headers."""

from email.message import Message
from functools import lru_cache
from typing import NamedTuple

from sagegen.errors import ContentTypeError, NotAcceptableError, quote
from sagegen.protocol.table_header import is_header_option
from sagegen.text.charsets import codec_name

JSON = "application/json"
JSON_LINES = "application/jsonlines"
CSV = "text/csv"
TSV = "text/tab-separated-values"
TEXT = "text/plain"
EVENT_STREAM = "text/event-stream"

_SPELLINGS = {
    # What clients send when they were told nothing: a bare Predictor, curl's -d, SDK v3.
    **dict.fromkeys(("", "*/*", "application/octet-stream", "application/x-www-form-urlencoded"), JSON),
    **dict.fromkeys((JSON, "text/json"), JSON),
    **dict.fromkeys((JSON_LINES, "application/x-jsonlines", "application/json-lines"), JSON_LINES),
    **dict.fromkeys(("application/jsonl", "application/x-ndjson", "application/ndjson"), JSON_LINES),
    **dict.fromkeys((CSV, "application/csv"), CSV),
    **dict.fromkeys((TSV, "text/tsv"), TSV),
    **dict.fromkeys((TEXT, "application/x-text"), TEXT),
}
_ALSO_ACCEPTED = {"application/*": JSON, EVENT_STREAM: JSON, "application/vnd.amazon.eventstream": JSON}


class ContentType(NamedTuple):
    """A request's media type, with the options that say how to read its body."""

    kind: str
    charset: str | None = None
    header: str | None = None  # "present" or "absent", as in RFC 4180, or the number of its row
    quoting: str | None = None  # "present" or "absent"
    skip: str | None = None  # the `line_key` of a header that Batch Transform sends as a part of its own
    chat: bool = False  # each plain prompt goes as a user's message


@lru_cache(maxsize=64)
def content_type(header: str | None) -> ContentType:
    """Reads a `Content-Type` header. Raises ContentTypeError for a type or an option that is wrong."""
    name, options = _name_and_options(header or "")
    kind = JSON if name.endswith("+json") else _SPELLINGS.get(name)
    if kind is None:
        raise ContentTypeError(
            f"Content-Type {quote(header)} is not supported. "
            f"Send {JSON}, {JSON_LINES}, {CSV}, {TSV} or {TEXT}."
        )
    if kind in (CSV, TSV):
        _check_table_options(options)
    charset = None
    if options.get("charset"):
        charset = codec_name(options["charset"])
    if options.get("chat", "false") not in ("true", "false"):
        raise ContentTypeError(f"chat in Content-Type is true or false; got {quote(options['chat'])}.")
    return ContentType(
        kind,
        charset=charset,
        header=options.get("header"),
        quoting=options.get("quoting"),
        skip=options.get("skip"),
        chat=options.get("chat") == "true",
    )


def _check_table_options(options: dict[str, str]) -> None:
    """Refuses a wrong value of the options `header` and `quoting`."""
    if not is_header_option(options.get("header", "absent")):
        raise ContentTypeError(
            f"header in Content-Type is a row's number, present or absent; got {quote(options['header'])}."
        )
    if options.get("quoting", "absent") not in ("present", "absent"):
        raise ContentTypeError(
            f"quoting in Content-Type is present or absent; got {quote(options['quoting'])}."
        )


@lru_cache(maxsize=64)
def response_type(accept: str | None) -> str:
    """Returns JSON or JSON Lines, whichever `Accept` prefers. A stream is server-sent events either way."""
    ranked = []
    for choice in (accept or "").split(",")[:64]:
        name, options = _name_and_options(choice)
        kind = _SPELLINGS.get(name) or _ALSO_ACCEPTED.get(name)
        quality = _quality(options)
        if kind in (JSON, JSON_LINES) and quality > 0:
            is_specific = "*" not in name
            ranked.append(((quality, is_specific), kind))
    if not ranked:
        raise NotAcceptableError(f"Accept {quote(accept)} cannot be served. Accept {JSON} or {JSON_LINES}.")
    return max(ranked, key=lambda entry: entry[0])[1]


def _name_and_options(header: str) -> tuple[str, dict[str, str]]:
    """Returns a media type's name, and the options after its semicolon, in lower case."""
    name, _, options = header[:1024].lower().partition(";")
    message = Message()
    # HTTP has no use for mail's starred parameters, whose parser raises on malformed ones.
    message["content-type"] = f"type;{options.replace('*', '')}"
    return name.strip(), dict(message.get_params([])[1:])


def _quality(options: dict[str, str]) -> float:
    """Returns the weight `q` of a choice in `Accept`, which is 1 if it is missing or no number."""
    try:
        return float(options.get("q", 1))
    except ValueError:
        return 1.0
