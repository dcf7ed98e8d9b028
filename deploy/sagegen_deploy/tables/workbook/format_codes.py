"""Parses a number format's code, such as `#,##0.00;[Red](#,##0.00)`, as ECMA-376 (18.8.31) defines it."""

import functools
import operator
import re
from dataclasses import dataclass, field
from typing import NamedTuple

MAX_CODE_LENGTH = 255  # Excel's own limit

# Excel shows some formats as the reader's computer is set, so the file does not say if the day or the month
# comes first. Those are given here in ISO's order, which nobody misreads.
BUILT_IN_CODES = {
    0: "General",
    1: "0",
    2: "0.00",
    3: "#,##0",
    4: "#,##0.00",
    5: "$#,##0_);($#,##0)",
    6: "$#,##0_);[Red]($#,##0)",
    7: "$#,##0.00_);($#,##0.00)",
    8: "$#,##0.00_);[Red]($#,##0.00)",
    9: "0%",
    10: "0.00%",
    11: "0.00E+00",
    12: "# ?/?",
    13: "# ??/??",
    14: "yyyy-mm-dd",
    15: "d-mmm-yy",
    16: "d-mmm",
    17: "mmm-yy",
    18: "h:mm AM/PM",
    19: "h:mm:ss AM/PM",
    20: "h:mm",
    21: "h:mm:ss",
    22: "yyyy-mm-dd hh:mm",
    32: "h:mm",
    33: "h:mm:ss",
    37: "#,##0_);(#,##0)",
    38: "#,##0_);[Red](#,##0)",
    39: "#,##0.00_);(#,##0.00)",
    40: "#,##0.00_);[Red](#,##0.00)",
    41: '_(* #,##0_);_(* (#,##0);_(* "-"_);_(@_)',
    42: '_($* #,##0_);_($* (#,##0);_($* "-"_);_(@_)',
    43: '_(* #,##0.00_);_(* (#,##0.00);_(* "-"??_);_(@_)',
    44: '_($* #,##0.00_);_($* (#,##0.00);_($* "-"??_);_(@_)',
    45: "mm:ss",
    46: "[h]:mm:ss",
    47: "mm:ss.0",
    48: "##0.0E+0",
    49: "@",
    **dict.fromkeys((27, 28, 29, 30, 31, 36, 50, 51, 54, 57, 58), "yyyy-mm-dd"),  # East Asian dates
}

_TOKEN = re.compile(
    r"""
      "(?P<quoted>[^"]*)"? | \\(?P<escaped>.) | (?P<padding>_.) | (?P<fill>\*.)
    | (?P<elapsed>\[(?:h+|m+|s+)\]) | \[(?P<bracket>[^\]]*)\]
    | (?P<general>general|g/標準|g/通用格式|g/표준) | (?P<half_day>am/pm|a/p|上午/下午) | (?P<exponent>e[+-])
    | (?P<date>y+|m+|d+|h+|s+|a{3,}) | (?P<calendar>[beg]+)
    | (?P<digit>[0\#?]) | (?P<symbol>[.,%/@;]) | (?P<literal>.)
    """,
    re.VERBOSE | re.IGNORECASE | re.DOTALL,
)
_CONDITION = re.compile(r"(<=|>=|<>|<|>|=)\s*(-?[0-9]*\.?[0-9]+(?:e[+-]?[0-9]+)?)", re.IGNORECASE)
_COLOR = re.compile(r"black|blue|cyan|green|magenta|red|white|yellow|color ?[0-9]+", re.IGNORECASE)
_COMPARISONS = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "=": operator.eq,
    "<>": operator.ne,
}


class FormatError(Exception):
    """A number cannot be shown in a format. The message says why."""


class Token(NamedTuple):
    kind: str  # "literal", a group's name in _TOKEN, or a symbol itself
    text: str


@dataclass(eq=False)  # so that it can be a cache's key
class Section:
    """One of a code's parts between semicolons: for positive numbers, negative numbers, zero or text."""

    tokens: list[Token] = field(default_factory=list)
    condition: tuple[str, float] | None = None
    locale: str = ""  # Windows' number for it in hexadecimal, or a tag such as de-DE
    unknown: str = ""  # a part of the code that cannot be rendered

    @functools.cached_property
    def kinds(self) -> set[str]:
        """Returns the kinds of token that the section has."""
        return {token.kind for token in self.tokens}

    @functools.cached_property
    def is_date(self) -> bool:
        return not self.kinds.isdisjoint(("date", "elapsed", "half_day"))

    def accepts(self, number: float) -> bool:
        """Returns whether a number meets the section's condition, such as `[>100]`, if it has one."""
        if self.condition is None:
            return True
        comparison, bound = self.condition
        return bool(_COMPARISONS[comparison](number, bound))


@functools.lru_cache(4096)
def parse_code(code: str) -> list[Section]:
    """Returns a format code's sections. A part that cannot be rendered is noted in `unknown`."""
    if len(code) > MAX_CODE_LENGTH:
        return [Section(unknown=f"a code of over {MAX_CODE_LENGTH} characters")]
    sections = [Section()]
    for found in _TOKEN.finditer(code or "General"):
        kind = found.lastgroup or ""
        text = found[kind]
        section = sections[-1]
        if kind in ("quoted", "escaped"):
            section.tokens.append(Token("literal", text))
        elif kind == "bracket":
            _read_bracket(text, section)
        elif kind == "calendar":
            section.unknown = f"the era or calendar year {text!r}"
        elif text == ";":
            sections.append(Section())
        elif kind == "symbol":
            section.tokens.append(Token(text, text))
        elif kind == "padding":  # a gap as wide as a character
            section.tokens.append(Token(kind, " "))
        elif kind != "fill":  # which only stretches the text to the column's width
            section.tokens.append(Token(kind, text))
    return sections


def _read_bracket(text: str, section: Section) -> None:
    """Adds what stands in square brackets to the section: a condition, or a currency and locale."""
    condition = _CONDITION.fullmatch(text)
    if condition:
        section.condition = (condition[1], float(condition[2]))
    elif text.startswith("$"):
        currency, _, section.locale = text[1:].partition("-")
        section.tokens.append(Token("literal", currency))
    elif not _COLOR.fullmatch(text):
        section.unknown = f"[{text}]"
