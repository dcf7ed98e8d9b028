"""Shows a serial number as the date, time or duration that its format asks for."""

import datetime
import functools
import locale
import math
import re
from typing import NamedTuple

import babel

from sagegen_deploy.tables.cells import Cell
from sagegen_deploy.tables.workbook import serial_dates
from sagegen_deploy.tables.workbook.format_codes import FormatError, Section, Token

_LAST_SERIAL = 2_958_465  # 31 December 9999
_SECONDS_IN = {"h": 3600, "m": 60, "s": 1}
_GREGORIAN = (0x00, 0x01, 0x02)  # among Windows' numbers for calendars
_OF_THE_COMPUTER = ("", "x-sysdate", "x-systime", "f800", "f400")


class _Fields(NamedTuple):
    tokens: list[Token]  # with the kinds "minute" and "subsecond" told apart
    has_day: bool  # or month, or year
    second_digits: int  # how many digits after a second's point to round to


def show_date(serial: float, section: Section, epoch: datetime.datetime) -> Cell:
    """Returns the cell that a serial number makes in a date format. Raises FormatError."""
    fields = _read_fields(section)
    if fields.has_day:
        _language(section.locale)  # which refuses other calendars
    is_duration = "elapsed" in section.kinds
    if serial < 0 and not is_duration and not fields.has_day:
        is_duration = True  # a workbook that counts from 1904 shows -1:30
    if abs(serial) >= _LAST_SERIAL + 1:
        raise FormatError("the number is too large for a date")
    if fields.has_day and 0 <= serial < 1 and epoch == serial_dates.EPOCH_1900:
        raise FormatError("it shows as 0 January 1900, which is no date")

    exact = _time_since_epoch(serial, 3)
    shown = _time_since_epoch(serial, fields.second_digits)
    sign = ""
    if is_duration and shown.days < 0:
        sign = "-"
        shown = -shown
    try:
        value = _typed_value(exact, epoch, is_duration)
        moment = serial_dates.to_datetime(shown, epoch)
    except OverflowError:
        raise FormatError("the number is too large for a date") from None
    if fields.has_day and isinstance(value, datetime.time):
        value = serial_dates.to_datetime(exact, epoch)
    pieces = [_show_field(token, moment, shown, section) for token in fields.tokens]
    return Cell(value, sign + "".join(pieces).strip())


def _time_since_epoch(serial: float, digits: int) -> datetime.timedelta:
    """Returns a serial number as a duration, rounded to so many digits of a second."""
    units = math.floor(serial * 86_400 * 10**digits + 0.5)
    return datetime.timedelta(microseconds=units * 10 ** (6 - digits))


def _typed_value(
    elapsed: datetime.timedelta, epoch: datetime.datetime, is_duration: bool
) -> serial_dates.Moment:
    """Returns the cell's value: a duration, a time of day, a date, or a date with its time."""
    if is_duration:
        return elapsed
    moment = serial_dates.to_datetime(elapsed, epoch)
    if not elapsed.days:
        return moment.time()
    if moment.time() == datetime.time():
        return moment.date()
    return moment


@functools.lru_cache(4096)
def _read_fields(section: Section) -> _Fields:
    """Returns a format's fields, with the minute told from the month, which is also `m`.

    It also finds the digits after a second's point.
    """
    tokens = section.tokens
    letters = [token.text.lower().strip("[")[0] for token in tokens if token.kind in ("date", "elapsed")]
    neighbours = zip(["", *letters], [*letters[1:], ""], strict=False)
    fields: list[Token] = []
    for token in tokens:
        if token.kind in ("date", "elapsed"):
            before, after = next(neighbours)
            token = Token(token.kind, token.text.lower())
            if token.text in ("m", "mm") and (before == "h" or after == "s"):
                token = Token("minute", token.text)
        elif token == ("digit", "0") and fields and fields[-1].kind == ".":
            token = Token("subsecond", "0")
        elif token == ("digit", "0") and fields and fields[-1].kind == "subsecond":
            token = Token("subsecond", (fields.pop().text + "0")[:6])
        elif token.kind in ("digit", "general", "exponent"):
            raise FormatError("it mixes a date with a number")
        fields.append(token)
    has_day = any(token.kind == "date" and token.text[0] in "ymda" for token in fields)
    second_digits = max((len(token.text) for token in fields if token.kind == "subsecond"), default=0)
    if "s" not in letters:  # so that 23:59:59.9 stays in its day
        second_digits = 3
    return _Fields(fields, has_day, second_digits)


def _show_field(
    token: Token, moment: datetime.datetime, elapsed: datetime.timedelta, section: Section
) -> str:
    """Returns the text for one token of a date format."""
    width = len(token.text)
    if token.kind == "date":
        return _show_date_field(token.text[0], width, moment, section)
    if token.kind == "minute":
        return f"{moment.minute:0{width}}"
    if token.kind == "subsecond":
        return f"{moment.microsecond:06}"[:width]
    if token.kind == "elapsed":
        count = elapsed // datetime.timedelta(seconds=_SECONDS_IN[token.text[1]])
        return f"{count:0{width - 2}}"
    if token.kind == "half_day":
        shown = token.text.split("/")[moment.hour // 12]
        if len(shown) == 1:
            return shown
        return shown.upper()
    return token.text


def _show_date_field(letter: str, width: int, moment: datetime.datetime, section: Section) -> str:
    """Returns the text for a run of `width` equal letters, such as `yyyy`, `d` or `hh`."""
    digits = min(width, 2)
    if letter == "s":
        return f"{moment.second:0{digits}}"
    if letter == "h" and "half_day" in section.kinds:
        return f"{moment.hour % 12 or 12:0{digits}}"
    if letter == "h":
        return f"{moment.hour:0{digits}}"
    if letter == "y" and width <= 2:
        return f"{moment.year % 100:02}"
    if letter == "y":
        return f"{moment.year:04}"
    if letter == "d" and width <= 2:
        return f"{moment.day:0{digits}}"
    if letter == "m" and width <= 2:
        return f"{moment.month:0{digits}}"
    return _month_or_weekday(letter, width, moment, section)


def _month_or_weekday(letter: str, width: int, moment: datetime.datetime, section: Section) -> str:
    """Returns the name of the month or of the weekday. `aaa` is the weekday in East Asian formats."""
    length = "wide"
    if width == 3:
        length = "abbreviated"
    if letter != "m":
        return _calendar_names(section, "days", length)[moment.weekday()]
    month = _calendar_names(section, "months", length)[moment.month]
    if width == 5:
        return month[0]
    return month


@functools.lru_cache(4096)
def _calendar_names(section: Section, unit: str, length: str) -> dict[int, str]:
    """Returns the names of the "days" or the "months", in the language of a format."""
    try:
        names = getattr(babel.Locale.parse(_language(section.locale)), unit)
    except (ValueError, babel.UnknownLocaleError):
        raise FormatError("the names of months and days in its language are not known") from None
    if any(token.kind == "date" and token.text.lower() in ("d", "dd") for token in section.tokens):
        return dict(names["format"][length])  # Russian and Polish decline a month after its day
    return dict(names["stand-alone"][length])


@functools.lru_cache(256)
def _language(code: str) -> str:
    """Returns the language of a format's locale, such as `de` for `407` or `de-DE`, or else English.

    Raises FormatError if the locale names a calendar other than the Gregorian.
    """
    tag, _, calendar_and_digits = code.lower().partition(",")
    if tag in _OF_THE_COMPUTER:
        return "en"
    calendar = 0
    if re.fullmatch("[0-9a-f]+", calendar_and_digits):
        calendar = int(calendar_and_digits, 16) & 0xFF
    if re.fullmatch("[0-9a-f]{3,8}|[0-9]+", tag):
        calendar = int(tag, 16) >> 16 & 0xFF
        tag = locale.windows_locale.get(int(tag, 16) & 0xFFFF, tag)
    if calendar not in _GREGORIAN:
        raise FormatError("its calendar is not the Gregorian one")
    return re.split("[-_]", tag)[0]
