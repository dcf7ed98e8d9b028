"""Turns a cell's value into the forms that requests and output files need: JSON data, or text."""

import datetime
import json
import math
import re
from contextlib import suppress
from typing import Any

from sagegen.protocol import dumps
from sagegen_deploy.tables.cells import Cell


def as_json_data(value: Any) -> Any:
    """Returns a cell's value as JSON data. Dates and decimals become their text."""
    if isinstance(value, dict):
        return {str(key): as_json_data(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json_data(item) for item in value]
    if isinstance(value, float) and math.isnan(value):
        return None
    if isinstance(value, float) and math.isinf(value):
        return str(value)
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, bytes):
        with suppress(UnicodeDecodeError):  # older programs do not mark their text as such
            return value.decode()
    return str(value).removesuffix(" 00:00:00")


def as_text(value: Any) -> str:
    """Returns JSON data as the text of a cell."""
    if value is None:
        return ""
    if isinstance(value, str):
        return value
    return dumps(value)


def shown_value(cell: Cell) -> Any:
    """Returns a workbook's cell as a value for JSON or Parquet.

    That is its shown text if the format only adds to the value, as in `02134`, and else the value itself.
    """
    if not cell.text or isinstance(cell.value, bool) or cell.text == as_text(as_json_data(cell.value)):
        return cell.value
    if isinstance(cell.value, float) and cell.text == f"{cell.value:.15g}":  # Excel shows no more digits
        return json.loads(cell.text)
    if _hides_digits(cell):
        return cell.value
    return cell.text


def stored_text(value: Any) -> str:
    """Returns the text that stands for a value in a workbook or Parquet file that has no type for it."""
    if isinstance(value, dict | list | tuple | bool):
        text = json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=str)
    else:
        text = str(value)
    return text.encode(errors="backslashreplace").decode()  # no file holds half a surrogate pair


def _hides_digits(cell: Cell) -> bool:
    """Returns whether a cell's format rounds its number, or leaves out a part of its date or time."""
    numbers = re.findall("[0-9]+", cell.text)
    if isinstance(cell.value, int | float):
        digits = f"{abs(cell.value):.14e}".partition("e")[0].replace(".", "").rstrip("0")
        return digits not in "".join(numbers)
    if isinstance(cell.value, datetime.date | datetime.time):
        shown = {0, *(int(number) % 100 for number in numbers)}
        parts = {getattr(cell.value, name, 0) % 100 for name in ("year", "day", "minute", "second")}
        return not parts <= shown or (getattr(cell.value, "hour", 0) > 0 and ":" not in cell.text)
    return False
