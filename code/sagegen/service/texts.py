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
    """Returns the key under which a returned sequence has its text. It depends on the endpoint's task."""
    return next((key for key in TEXT_KEYS.values() if key in sequence), "generated_text")


def texts_of(result: Sequence[Any], prompt: str | Sequence[Any], stacklevel: int = 2) -> Any:
    """Returns a result's text for a prompt or a chat, or a list of them for a list of those.

    Several sequences for one prompt give a list. The result's warnings are given as AnswerWarnings.
    """
    warn_of(result, stacklevel + 1)
    if isinstance(prompt, str) or not isinstance(prompt[0], str | Sequence):
        return _text_or_texts(result)
    texts = []
    for group in result:
        sequences = group if isinstance(group, list) else [group]
        texts.append(_text_or_texts(sequences))
    return texts


def text_pieces(events: Iterable[dict[str, Any]]) -> Iterator[str]:
    """Yields the text of each event that has any, and warns of what the last one says is lacking."""
    for event in events:
        if "sequence" in event:
            raise RequestError("stream() gives one text. For several, do not stream, or read the events.")
        text = event.get("token", {}).get("text")
        if text:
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


def _text_or_texts(sequences: Sequence[Mapping[str, Any]]) -> Any:
    """Returns the text of one prompt's only sequence, or a list of texts if it has several."""
    texts = [sequence[text_key(sequence)] for sequence in sequences]
    return texts[0] if len(texts) == 1 else texts
