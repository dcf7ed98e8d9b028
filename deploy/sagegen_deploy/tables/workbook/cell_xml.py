"""Writes a value as a cell's XML. Text is always stored as text, so it never runs as a formula."""

import re
from decimal import Decimal
from typing import Any
from xml.sax.saxutils import escape

from sagegen.errors import WriteError
from sagegen_deploy.tables.cell_values import stored_text

MAX_CHARACTERS = 32_767
_MAX_DIGITS = 15
_NOT_IN_XML = re.compile("[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4})")


def misfit(value: Any) -> str | None:
    """Returns why no cell in Excel can hold a value, or None if one can."""
    length = len(stored_text(value).encode("utf-16-le")) // 2  # an emoji counts twice in Excel
    if length > MAX_CHARACTERS:
        return f"{length:,} characters, and a cell in Excel holds {MAX_CHARACTERS:,}"
    return None


def cell_xml(name: str, value: Any, *, style: int = 0, prefix: str = "") -> str:
    """Returns the XML of the cell at `name`, such as B7. The sheet's tags begin with `prefix`, like `x:`."""
    start = f'<{prefix}c r="{name}"'
    if style:
        start += f' s="{style}"'
    if value is None:
        return f"{start}/>"
    if isinstance(value, bool):
        return f'{start} t="b"><{prefix}v>{value:d}</{prefix}v></{prefix}c>'
    if _is_excel_number(value):
        return f"{start}><{prefix}v>{value}</{prefix}v></{prefix}c>"
    problem = misfit(value)
    if problem:
        raise WriteError(f"The workbook was not written: cell {name} has {problem}.")
    text = f'<{prefix}t xml:space="preserve">{escape(escape_controls(stored_text(value)))}</{prefix}t>'
    return f'{start} t="inlineStr"><{prefix}is>{text}</{prefix}is></{prefix}c>'


def escape_controls(text: str) -> str:
    """Spells the characters that XML cannot hold in Excel's way, such as _x001B_."""
    return _NOT_IN_XML.sub(lambda found: f"_x{ord(found[0]):04X}_", text)


def _is_excel_number(value: Any) -> bool:
    """Returns whether Excel keeps a number as it is. It would round a long id, which is written as text."""
    if isinstance(value, Decimal):
        return value.is_finite() and len(value.normalize().as_tuple().digits) <= _MAX_DIGITS
    if isinstance(value, float):
        return abs(value) < 1e308
    return isinstance(value, int) and abs(value) < 10**_MAX_DIGITS
