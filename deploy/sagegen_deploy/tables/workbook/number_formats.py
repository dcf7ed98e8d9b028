"""Shows a cell's number or text in its format, as Excel does in English and in a column wide enough."""

import datetime
import decimal
import math
import re
from decimal import Decimal
from fractions import Fraction

from sagegen_deploy.tables.cells import Cell
from sagegen_deploy.tables.workbook.date_formats import show_date
from sagegen_deploy.tables.workbook.format_codes import FormatError, Section, Token, parse_code

_EXACT = decimal.Context(prec=1200, rounding=decimal.ROUND_HALF_UP)  # more digits than any format can ask for
_NO_DIGIT = {"0": "0", "?": " ", "#": ""}  # what each placeholder shows where the number has no digit
_GENERAL = Section([Token("general", "")])


def show_text(text: str, code: str) -> str:
    """Returns a text with what its format puts around it. A format that hides it leaves nothing."""
    if code in ("General", "@"):
        return text
    sections = parse_code(code)
    section = sections[-1]
    if len(sections) < 4 and "@" not in section.kinds:
        return text
    if section.unknown:
        return text
    pieces = []
    for token in section.tokens:
        if token.kind in ("@", "general"):
            pieces.append(text)
            text = ""  # once is enough: a format that repeats it could make a long text huge
        elif token.kind != "padding":
            pieces.append(token.text)
    return "".join(pieces)


def show_number(number: int | float, code: str, epoch: datetime.datetime) -> Cell:
    """Returns the cell that a number makes in a format. Its value is a date or time if it shows as one."""
    if not math.isfinite(number):
        raise FormatError(f"it holds {number}")
    if code == "General":
        return Cell(number, _show_general(_as_decimal(number)))
    sections = parse_code(code)
    section = _choose_section(number, sections)
    if section.unknown:
        raise FormatError(f"sagegen cannot render {section.unknown}")
    if section.is_date:
        return show_date(number, section, epoch)
    text = _show_unsigned(number, section)
    if number < 0 and _needs_minus(number, text, section, sections):
        text = f"-{text}"
    return Cell(number, text)


def _choose_section(number: float, sections: list[Section]) -> Section:
    """Returns the section of a format that applies to a number, by its sign or by the conditions."""
    sections = [section for section in sections[:3] if "@" not in section.kinds]
    if not sections:
        return _GENERAL
    if not any(section.condition for section in sections):
        if number < 0 and len(sections) > 1:
            return sections[1]
        if number == 0 and len(sections) > 2:
            return sections[2]
        return sections[0]
    for place, section in enumerate(sections):
        is_for_negatives = place == 1 and len(sections) == 3 and not section.condition
        if section.accepts(number) and (number < 0 or not is_for_negatives):
            return section
    return _GENERAL


def _needs_minus(number: float, text: str, section: Section, sections: list[Section]) -> bool:
    """Returns whether nothing else in a negative number's text gives its sign. Red is none in a prompt."""
    if text == _show_unsigned(0, section):  # it is rounded to zero, or shown as a word
        return False
    if _is_for_negatives(section, sections):
        return _marks(section) <= _marks(_choose_section(-number, sections))
    return True


def _is_for_negatives(section: Section, sections: list[Section]) -> bool:
    """Returns whether only negative numbers reach a section. Excel then leaves the sign to it."""
    if section.condition:
        comparison, bound = section.condition
        return (comparison == "<" and bound <= 0) or (comparison in ("<=", "=") and bound < 0)
    if len(sections) < 2 or section is not sections[1]:
        return False
    return len(sections) > 2 or sections[0].condition in (None, (">=", 0), (">", 0))


def _marks(section: Section) -> set[str]:
    """Returns the characters that a section adds to the digits, such as a currency's sign or brackets."""
    return set(_join([token for token in section.tokens if token.kind == "literal"])) - {" "}


def _show_unsigned(number: float, section: Section) -> str:
    """Returns a number's text in a section, without its sign and without padding."""
    with decimal.localcontext(_EXACT):
        text = _render(abs(_as_decimal(number)), section)
    return re.sub(" +", " ", text).strip()  # gaps only line a column up


def _as_decimal(number: int | float) -> Decimal:
    """Returns a number as Excel keeps it: a float to 15 digits, which is why 0.1 + 0.2 is 0.3 there."""
    if isinstance(number, int):
        return Decimal(number)
    return Decimal(f"{number:.15g}")


def _show_general(number: Decimal) -> str:
    """Returns a number in the format General: plain digits, unless it is very large or very small."""
    if not number:
        return "0"
    if -10 < number.adjusted() < 40:
        return f"{number:f}"
    return f"{number:E}"


def _render(number: Decimal, section: Section) -> str:
    """Returns a number that is not negative in the section's notation: fixed, scientific or a fraction."""
    tokens = section.tokens
    if "%" in section.kinds:
        number *= 100
    if "general" in section.kinds:
        general = Token("literal", _show_general(number))
        return _join([general if token.kind == "general" else token for token in tokens])
    if "digit" not in section.kinds:
        return _join(tokens)
    if "exponent" in section.kinds:
        return _show_scientific(number, tokens)
    if "/" in section.kinds:
        return _show_fraction(number, tokens)
    return _show_fixed(number, tokens)


def _show_fixed(number: Decimal, tokens: list[Token]) -> str:
    """Returns a number in a fixed-point format, such as `#,##0.00`."""
    tokens, is_grouped, thousands = _without_commas(tokens)
    before, point, after = _partition(tokens, ".")
    rounded = f"{number.scaleb(-3 * thousands):.{_count_digits(after)}f}"
    whole, _, decimals = rounded.partition(".")
    return _fill_whole(whole, before, is_grouped) + point + _fill_decimals(decimals, after)


def _show_scientific(number: Decimal, tokens: list[Token]) -> str:
    """Returns a number in a format with an exponent, such as `0.00E+00`."""
    mantissa, marker, exponent_tokens = _partition(tokens, "exponent")
    before, _, after = _partition(mantissa, ".")
    step = max(1, _count_digits(before))  # ##0.0E+0 keeps the exponent to multiples of three
    exponent = 0
    if number:
        exponent = number.adjusted() // step * step
    if round(number.scaleb(-exponent), _count_digits(after)) >= 10**step:
        exponent += step
    sign = marker[1].replace("-", "")
    if exponent < 0:
        sign = "-"
    shown_exponent = _fill_whole(str(abs(exponent)), exponent_tokens) or "0"
    return _show_fixed(number.scaleb(-exponent), mantissa) + marker[0] + sign + shown_exponent


def _show_fraction(number: Decimal, tokens: list[Token]) -> str:
    """Returns a number in a format with a slash, such as `# ?/?` or `?/8`."""
    before, _, after = _partition(tokens, "/")
    start = len(before)
    while start and before[start - 1].kind == "digit":
        start -= 1
    end = 0
    while end < len(after) and (after[end].kind == "digit" or re.fullmatch("[1-9]", after[end].text)):
        end += 1
    if start == len(before) or not end:  # the slash is only text, as in 0.00/kg
        return _show_fixed(number, tokens)

    denominator_code = _join(after[:end])
    if denominator_code.isdecimal() and int(denominator_code):
        denominator = int(denominator_code)
        numerator = int((number * denominator).to_integral_value())
    else:
        numerator, denominator = Fraction(number).limit_denominator(10**end - 1).as_integer_ratio()
    suffix = _join(after[end:])
    if not _count_digits(before[:start]):
        return f"{_join(before[:start])}{numerator}/{denominator}{suffix}"
    whole, numerator = divmod(numerator, denominator)
    shown_whole = _show_fixed(Decimal(whole), before[:start])
    if numerator:
        return f"{shown_whole}{numerator}/{denominator}{suffix}"
    if not whole and "0" not in shown_whole:
        return f"{shown_whole}0{suffix}"
    return shown_whole + suffix


def _without_commas(tokens: list[Token]) -> tuple[list[Token], bool, int]:
    """Returns the tokens but commas, whether digits are grouped, and how often to divide by a thousand.

    A comma between digits groups thousands, and each one after the digits divides by a thousand.
    """
    kept: list[Token] = []
    is_grouped = False
    thousands = 0
    for place, token in enumerate(tokens):
        if token.kind != "," or not kept or kept[-1].kind not in ("digit", "."):
            kept.append(token)
        elif _count_digits(tokens[place + 1 : place + 2]):
            is_grouped = True
        else:
            thousands += 1
    return kept, is_grouped, thousands


def _fill_whole(digits: str, tokens: list[Token], is_grouped: bool = False) -> str:
    """Fills placeholders from the right. The first one takes all the digits that are left over."""
    remaining = list(digits.lstrip("0"))
    placeholders = _count_digits(tokens)
    if not placeholders:
        return _join(tokens) + "".join(remaining)
    pieces = []
    digits_shown = 0
    for token in reversed(tokens):
        if token.kind != "digit":
            pieces.append(token.text)
            continue
        placeholders -= 1
        if not remaining:
            remaining = list(_NO_DIGIT[token.text])
        while remaining:
            digit = remaining.pop()
            if is_grouped and digit != " " and digits_shown and digits_shown % 3 == 0:
                pieces.append(",")
            pieces.append(digit)
            digits_shown += 1
            if placeholders:
                break
    return "".join(reversed(pieces))


def _fill_decimals(digits: str, tokens: list[Token]) -> str:
    """Fills the placeholders after the point with `digits`, from the left."""
    remaining = iter(digits.rstrip("0"))
    pieces = []
    for token in tokens:
        if token.kind == "digit":
            pieces.append(next(remaining, _NO_DIGIT[token.text]))
        else:
            pieces.append(token.text)
    return "".join(pieces)


def _partition(tokens: list[Token], kind: str) -> tuple[list[Token], str, list[Token]]:
    """Splits at the first token of a kind, as `str.partition` does."""
    for place, token in enumerate(tokens):
        if token.kind == kind:
            return tokens[:place], token.text, tokens[place + 1 :]
    return tokens, "", []


def _count_digits(tokens: list[Token]) -> int:
    """Returns how many of the tokens are placeholders for a digit."""
    return [token.kind for token in tokens].count("digit")


def _join(tokens: list[Token]) -> str:
    """Returns the tokens' texts as one."""
    return "".join(token.text for token in tokens)
