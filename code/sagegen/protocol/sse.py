"""Writes and reads server-sent events, by the rules of WHATWG's HTML standard.

The reader departs from them twice, so that no failure passes for a short answer. It gives a last event that
no blank line follows, and by default it refuses a line that is none of the standard's fields.
"""

import codecs
import io
from collections.abc import Generator, Iterable, Iterator
from typing import Any

from sagegen.errors import GenerationError, quote
from sagegen.protocol.json_text import dumps_small

DONE = "[DONE]"  # the data of the event that ends a stream in OpenAI's shape
_IGNORED_FIELDS = ("event", "id", "retry", "")  # the one with no name is a comment
_EVENT_STARTS = ("data:", "event:")


def write_event(text: str) -> str:
    """Returns `text` as one event, with a `data` field for each line. Text that is an event already stays."""
    text = text.rstrip("\n") + "\n"
    if text.startswith(_EVENT_STARTS):
        return f"{text}\n"
    lines = io.StringIO(text, newline="").readlines()  # str.splitlines knows more line ends than clients do
    return "".join(f"data: {line}" for line in lines) + "\n"


def write_json_events(events: Iterable[dict[str, Any] | None]) -> Generator[bytes | None, None, None]:
    """Yields each of a Responder's events as bytes, and then the stream's ending. None passes through."""
    last_event = None
    for event in events:
        if event is None:
            yield None
        else:
            last_event = event
            # This runs for every token, and its JSON is one line, so it does without `write_event`.
            yield f"data: {dumps_small(event)}\n\n".encode()
    ending = write_ending(last_event)
    if ending:
        yield ending.encode()


def write_ending(last_event: Any) -> str:
    """Returns the `[DONE]` event if a stream's last event is in OpenAI's shape, and otherwise no text."""
    if isinstance(last_event, dict) and "choices" in last_event:
        return write_event(DONE)
    return ""


def begins_with_event(part: bytes) -> bool:
    """Returns whether the first part of a response looks like server-sent events."""
    text = part.decode(errors="replace")
    if text.startswith(_EVENT_STARTS):
        return True
    return text.startswith((":", "id:", "retry:")) and text.endswith("\n")  # a bare token may begin so too


def read_event_data(parts: Iterable[bytes], sender: str, *, strict: bool = True) -> Iterator[str]:
    """Yields the data of each event but `[DONE]`, as soon as it is complete. A part may end anywhere.

    A line that is no field raises GenerationError, which names `sender`. Unless `strict`, it is skipped.
    """
    data_lines: list[str] = []
    for line in _read_lines(parts):
        field, _, value = line.partition(":")
        if field == "data":
            data_lines.append(value.removeprefix(" "))
        elif strict and field.strip() not in _IGNORED_FIELDS:
            raise GenerationError(f"{sender} answered a streaming request with {quote(line)}.")
        elif not line and data_lines:
            data = "\n".join(data_lines)
            data_lines.clear()
            if data.strip() != DONE:
                yield data


def _read_lines(parts: Iterable[bytes]) -> Iterator[str]:
    """Yields the lines without their ends, and then a blank one, which completes the last event."""
    utf8 = codecs.getincrementaldecoder("utf-8-sig")(errors="replace")
    decoder = io.IncrementalNewlineDecoder(utf8, translate=True)
    unfinished = ""
    for part in parts:
        *lines, unfinished = (unfinished + decoder.decode(part)).split("\n")
        yield from lines
    yield from (unfinished + decoder.decode(b"", final=True)).split("\n")
    yield ""
