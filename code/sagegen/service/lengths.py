"""How many new tokens an answer may have, and what to say when a length that no user set cuts it."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass

from sagegen.errors import RequestError
from sagegen.parameters import Parameters

DEFAULT_NEW_TOKENS = 256


@dataclass(frozen=True)
class Room:
    """How many new tokens fit."""

    start_tokens: int  # those that the decoder starts with
    tokens: int
    limit: str  # what allows no more
    remedy: str


@dataclass(frozen=True)
class Lengths:
    """How long an answer may be."""

    min_new_tokens: int
    max_new_tokens: int
    cut_warning: str | None  # what to say of a cut at `max_new_tokens`, unless the user set that length


def find_room(start_tokens: int, window: int, fits_cache: Callable[[int], bool]) -> Room:
    """Returns the room in the model's window and in the KV cache. Raises RequestError if there is none."""
    tokens = max(window - start_tokens, 0)
    limit = f"the model's window of {window:,} tokens"
    remedy = "Shorten the prompt, or ask for a shorter answer."
    if not fits_cache(tokens):
        tokens = bisect_right(range(1, tokens + 1), False, key=lambda count: not fits_cache(count))
        limit = "the KV cache"
        remedy = "Send less, or raise the setting cache_memory."
    if tokens == 0:
        raise RequestError(f"The request does not fit {limit}. {remedy}")
    return Room(start_tokens, tokens, limit, remedy)


def settle_lengths(
    asked: Parameters, merged: Parameters, room: Room, *, set_by_user: bool, runs_to_end: bool
) -> Lengths:
    """Returns the least and the most new tokens. A length that is asked for must fit; a default shrinks.

    `set_by_user` says that the settings' length is the user's own, and no preset's. With `runs_to_end`, an
    answer for which no layer has a length may fill the room.
    """
    most = merged.max_new_tokens or (merged.max_length or 0) - room.start_tokens
    least = merged.min_new_tokens
    if least is None:
        least = (merged.min_length or 0) - room.start_tokens
    least_asked = asked.min_new_tokens is not None or asked.min_length is not None

    cut_warning = None
    if asked.max_new_tokens or asked.max_length:
        _check_asked_length(asked, most, room)
    else:
        if most < 1 and set_by_user:
            raise _max_length_too_short(f"The setting parameters.max_length is {merged.max_length}", room)
        if most < 1:
            most = room.tokens if runs_to_end else DEFAULT_NEW_TOKENS
        if least_asked:
            most = max(most, least)
        if most > room.tokens or (most == room.tokens and not set_by_user):
            most = room.tokens
            cut_warning = f"The answer was cut at {most:,} tokens, which fill {room.limit}. {room.remedy}"
        elif not set_by_user:
            cut_warning = f"The answer was cut at the default length of {most:,} tokens. Set max_new_tokens."
    if least > most and least_asked:
        field = "min_length" if asked.min_new_tokens is None else "min_new_tokens"
        raise RequestError(f"{field} asks for {least:,} new tokens, but at most {most:,} may come. Lower it.")
    return Lengths(max(least, 0), most, cut_warning)


def _max_length_too_short(setting: str, room: Room) -> RequestError:
    """Returns the error for a max_length that leaves no new token. `setting` says whose it is, and what."""
    return RequestError(
        f"{setting}, but it counts the {room.start_tokens:,} tokens that the output starts with. "
        "Raise it, or send max_new_tokens."
    )


def _check_asked_length(asked: Parameters, most: int, room: Room) -> None:
    """Refuses a request whose own length, of `most` new tokens, is none or does not fit the room."""
    if most < 1:
        raise _max_length_too_short(f"max_length is {asked.max_length}", room)
    if most > room.tokens:
        field = "max_new_tokens" if asked.max_new_tokens else "max_length"
        raise RequestError(
            f"{field}: {getattr(asked, field):,} does not fit {room.limit}, which has room for "
            f"{room.tokens:,} new tokens after the first {room.start_tokens:,}. "
            "Lower it, or shorten the prompt."
        )
