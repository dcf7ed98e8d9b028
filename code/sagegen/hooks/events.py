"""Passes a stream through an `output_fn`, and reads back what a script's own has written."""

import json
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any

from sagegen.protocol import sse
from sagegen.protocol.encode import as_bytes


def encode_events(events: Iterable[Any], output_fn: Callable[[Any], Any]) -> Iterator[str]:
    """Yields what `output_fn` makes of each event, as a server-sent event. Its None leaves an event out."""
    event = None
    for event in events:
        output = output_fn(event)
        if output is not None:
            yield sse.write_event(as_bytes(output).decode())
    ending = sse.write_ending(event)
    if ending:
        yield ending


def decode_events(chunks: Iterator[bytes]) -> Iterator[Any]:
    """Yields the data of each event in a script's stream.

    A `transform_fn` need not yield server-sent events. Each of its chunks then counts as one.
    """
    first_chunk = next(chunks, None)
    if first_chunk is None:
        return
    all_chunks = chain([first_chunk], chunks)
    if sse.begins_with_event(first_chunk):
        for data in sse.read_event_data(all_chunks, "The script"):
            yield as_data(data.encode())
    else:
        yield from map(as_data, all_chunks)


def as_data(output: bytes) -> Any:
    """Returns a response's body as JSON data, or as text when it is no JSON."""
    try:
        return json.loads(output)
    except ValueError:
        return output.decode(errors="replace")
