"""Shortens a chat by its messages, so that the template still writes a whole one."""

import functools
import itertools
import re
from collections.abc import Callable, Sequence

from sagegen.errors import RequestError
from sagegen.types import Ending, Message

Chat = Sequence[Message]
_LONGEST_WORD = 24  # a cut moves by up to this many characters to fall between words
_LEAST_CHARACTERS = 32  # of the other messages, before a shorter system message is cut too
_MAX_LISTED = 4  # losses in one warning
_INTERPOLATIONS = 6
_NEAR_ENOUGH = 0.005  # of the limit; each try for the last few tokens would tokenize all the others


def shorten(chat: Chat, ending: Ending, keep_end: bool, limit: int, count: Callable[[Chat], int]) -> Chat:
    """Drops old turns, then cuts the longest messages. `count` gives a chat's tokens. Raises RequestError."""
    starts = [place for place, message in enumerate(chat) if message["role"] == "user"]
    starts = [*reversed(starts), 0]  # where each turn begins, from the latest on

    def with_old_turns(turns: int) -> Chat:
        return [one for place, one in enumerate(chat) if place >= starts[turns] or one["role"] == "system"]

    if fitting := _largest(with_old_turns, 0, len(starts) - 1, limit, count):
        return fitting

    last = with_old_turns(0)
    longest = max(last, key=lambda message: len(message["content"]))

    def capped(spared: str | None, size: int) -> Chat:
        from_end = [keep_end] * (len(last) - 1) + [keep_end or ending == "continued"]
        return [
            one if one["role"] == spared else {**one, "content": _words(one["content"], size, end)}
            for one, end in zip(last, from_end, strict=True)
        ]

    attempts = [("system", _LEAST_CHARACTERS), (None, 1)]
    for spared, least in attempts[longest["role"] == "system" :]:
        if fitting := _largest(
            functools.partial(capped, spared), least, len(longest["content"]), limit, count
        ):
            return fitting
    raise no_room(limit)


def describe_cut(chat: Chat, kept: Chat, ending: Ending, keep_end: bool) -> str:
    """Says what `shorten` took from a chat."""
    not_system = [place for place, message in enumerate(chat) if message["role"] != "system"]
    dropped = set(not_system[: len(chat) - len(kept)])
    losses = []
    if dropped:
        turns = max(sum(chat[place]["role"] == "user" for place in dropped), 1)
        losses.append(f"{counted(turns, 'turn')} ({counted(len(dropped), 'message')}) at its start")
    places = [place for place in range(len(chat)) if place not in dropped]
    for place, message in zip(places, kept, strict=True):
        missing = len(chat[place]["content"]) - len(message["content"])
        if missing:
            is_continued = ending == "continued" and place == len(chat) - 1
            end = "first" if keep_end or is_continued else "last"
            owner = "its text" if len(chat) == 1 else f"messages[{place}]"
            losses.append(f"the {end} {counted(missing, 'character')} of {owner}")
    if len(losses) > _MAX_LISTED:
        losses[_MAX_LISTED:] = [f"parts of {counted(len(losses) - _MAX_LISTED, 'more message')}"]
    return " and ".join(losses)


def counted(number: int, noun: str) -> str:
    if number == 1:
        return f"1 {noun}"
    return f"{number:,} {noun}s"


def no_room(limit: int) -> RequestError:
    return RequestError(f"A limit of {limit} tokens leaves no room for the prompt; raise it.")


def clip(text: str, size: int, keep_end: bool) -> str:
    return text[max(len(text) - size, 0) :] if keep_end else text[:size]


def _words(text: str, size: int, keep_end: bool) -> str:
    """At most `size` characters, without a broken word unless that is all there is."""
    if len(text) <= size:
        return text
    step = 1 if keep_end else -1
    outward = clip(text, size + 1, keep_end)[::step]  # from the first character that is lost
    broken = re.match(rf"\S{{0,{_LONGEST_WORD}}}\s+(?=\S)", outward)
    return outward[broken.end() if broken else 1 :][::step]


def _largest(
    make: Callable[[int], Chat], low: int, high: int, limit: int, count: Callable[[Chat], int]
) -> Chat | None:
    """The last of `make(low)` to `make(high)` that fits, or one that fills the limit. None if none fits."""
    if (least := count(make(low))) > limit:
        return None
    if (most := count(make(high))) <= limit:
        return make(high)
    for tries in itertools.count():
        if high - low <= 1 or limit - least <= limit * _NEAR_ENOUGH:
            break
        # Tokens mostly grow evenly, so a few interpolations hit the limit. Halving bounds the other cases.
        share = (limit + 0.5 - least) / (most - least) if tries < _INTERPOLATIONS else 0.5
        middle = max(low + int(share * (high - low)), low + 1)
        if (tokens := count(make(middle))) <= limit:
            low, least = middle, tokens
        else:
            high, most = middle, tokens
    return make(low)
