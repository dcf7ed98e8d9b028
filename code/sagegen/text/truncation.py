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
    """Returns the chat cut to `limit` tokens: it drops old turns, and then cuts the longest messages.

    `count` gives a chat's number of tokens. Raises RequestError if nothing fits.
    """
    starts = [place for place, message in enumerate(chat) if message["role"] == "user"]
    starts = [*reversed(starts), 0]  # where each turn begins, from the latest on

    def with_old_turns(num_turns: int) -> Chat:
        """Returns the system messages and the latest turn, with that many of the turns before it."""
        start = starts[num_turns]
        return [
            message for place, message in enumerate(chat) if place >= start or message["role"] == "system"
        ]

    fitting = _largest_fitting(with_old_turns, 0, len(starts) - 1, limit, count)
    if fitting:
        return fitting

    last_turn = with_old_turns(0)
    longest = max(last_turn, key=lambda message: len(message["content"]))
    max_size = len(longest["content"])
    if longest["role"] != "system":  # first try to spare the system messages
        cut_others = functools.partial(_cut_messages, last_turn, ending, keep_end, "system")
        fitting = _largest_fitting(cut_others, _LEAST_CHARACTERS, max_size, limit, count)
        if fitting:
            return fitting
    cut_all = functools.partial(_cut_messages, last_turn, ending, keep_end, None)
    fitting = _largest_fitting(cut_all, 1, max_size, limit, count)
    if fitting:
        return fitting
    raise no_room_error(limit)


def _cut_messages(chat: Chat, ending: Ending, keep_end: bool, spared_role: str | None, size: int) -> Chat:
    """Returns the chat with each message cut to `size` characters, but for those in the spared role."""
    messages = []
    for place, message in enumerate(chat):
        if message["role"] != spared_role:
            is_continued = ending == "continued" and place == len(chat) - 1
            message = {
                **message,
                "content": _clip_to_words(message["content"], size, keep_end or is_continued),
            }
        messages.append(message)
    return messages


def describe_cut(chat: Chat, kept: Chat, ending: Ending, keep_end: bool) -> str:
    """Returns words for what `shorten` took from `chat` to leave `kept`, for a warning."""
    not_system = [place for place, message in enumerate(chat) if message["role"] != "system"]
    dropped = set(not_system[: len(chat) - len(kept)])
    losses = []
    if dropped:
        questions = [place for place in dropped if chat[place]["role"] == "user"]
        num_turns = max(len(questions), 1)
        losses.append(f"{counted(num_turns, 'turn')} ({counted(len(dropped), 'message')}) at its start")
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
    """Returns a number with its noun, as in "1 token" and "1,024 tokens"."""
    if number == 1:
        return f"1 {noun}"
    return f"{number:,} {noun}s"


def no_room_error(limit: int) -> RequestError:
    """Returns the error for a limit that the template or the special tokens fill by themselves."""
    return RequestError(f"A limit of {limit} tokens leaves no room for the prompt; raise it.")


def clip(text: str, size: int, keep_end: bool) -> str:
    """Returns the text's first `size` characters, or with `keep_end` its last."""
    if keep_end:
        return text[max(len(text) - size, 0) :]
    return text[:size]


def _clip_to_words(text: str, size: int, keep_end: bool) -> str:
    """Returns at most `size` characters of the text, with no broken word unless that is all there is."""
    if len(text) <= size:
        return text
    step = 1 if keep_end else -1
    outward = clip(text, size + 1, keep_end)[::step]  # from the first character that is lost
    broken = re.match(rf"\S{{0,{_LONGEST_WORD}}}\s+(?=\S)", outward)
    start = broken.end() if broken else 1
    return outward[start:][::step]


def _largest_fitting(
    make: Callable[[int], Chat], low: int, high: int, limit: int, count: Callable[[Chat], int]
) -> Chat | None:
    """Searches the chats from `make(low)` to `make(high)` for the largest with at most `limit` tokens.

    It stops early at one that all but fills the limit. Returns None if none fits.
    """
    low_tokens = count(make(low))
    if low_tokens > limit:
        return None
    high_tokens = count(make(high))
    if high_tokens <= limit:
        return make(high)
    for tries in itertools.count():
        if high - low <= 1 or limit - low_tokens <= limit * _NEAR_ENOUGH:
            break
        # Tokens mostly grow evenly, so a few interpolations hit the limit. Halving bounds the other cases.
        share = 0.5
        if tries < _INTERPOLATIONS:
            share = (limit + 0.5 - low_tokens) / (high_tokens - low_tokens)
        middle = max(low + int(share * (high - low)), low + 1)
        middle_tokens = count(make(middle))
        if middle_tokens <= limit:
            low = middle
            low_tokens = middle_tokens
        else:
            high = middle
            high_tokens = middle_tokens
    return make(low)
