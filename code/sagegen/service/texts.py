"""A response as the text that Python's `generate` and `stream` give, and a warning for what it lacks."""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from sagegen.errors import AnswerWarning, RequestError
from sagegen.protocol.shortfalls import is_truncated, warnings_of
from sagegen.service.call import current_call
from sagegen.settings.task import TEXT_KEYS

# Python would show only the first from each line of a program. The program's own filters still come first.
warnings.simplefilter("always", AnswerWarning, append=True)

_IN_A_HOOK = "An answer was cut, or a prompt lost text. A hook finds the cause in model.answer()'s warnings."


def text_key(sequence: Mapping[str, Any]) -> str:
    """Where a returned sequence has its text, which depends on the endpoint's task."""
    return next((key for key in TEXT_KEYS.values() if key in sequence), "generated_text")


def texts_of(result: Sequence[Any], prompt: str | Sequence[Any], stacklevel: int = 2) -> Any:
    """The text for a prompt or a chat, or a list of them for a list. Several sequences give a list."""
    warn_of(result, stacklevel + 1)
    if isinstance(prompt, str) or not isinstance(prompt[0], str | Sequence):
        return _texts(result)
    return [_texts(group if isinstance(group, list) else [group]) for group in result]


def text_pieces(events: Iterable[dict[str, Any]]) -> Iterator[str]:
    """The text of each of a stream's events that has any."""
    for event in events:
        if "sequence" in event:
            raise RequestError("stream() gives one text. For several, do not stream, or read the events.")
        if text := event.get("token", {}).get("text"):
            yield text
        if event.get("generated_text") is not None:
            warn_of(event, stacklevel=2)


def warn_of(result: object, stacklevel: int) -> None:
    """Gives an AnswerWarning for each of a response's warnings. `stacklevel` counts from the caller."""
    sentences = warnings_of(result)
    if not sentences:
        return
    call = current_call()
    call.untold_warnings += sentences
    call.untold_truncation |= is_truncated(result)
    if call.hosted:  # there it goes into the log, and they may quote the prompt
        sentences = [_IN_A_HOOK]
    for sentence in sentences:
        warnings.warn(sentence, AnswerWarning, stacklevel=stacklevel + 1)


def _texts(sequences: Sequence[Mapping[str, Any]]) -> Any:
    texts = [sequence[text_key(sequence)] for sequence in sequences]
    return texts[0] if len(texts) == 1 else texts
