"""Keeps a spreadsheet from running a CSV cell as a formula, in a way that the next pass can undo.

A guarded cell has a `'` in front. A user's own cell may begin with one too, so the file says which cells are
guarded: those in a column of answers, and those that their row names in the column `formula_guard`.
"""

import json
import re
from collections.abc import Collection, Mapping

from sagegen.protocol import dumps
from sagegen.settings.task import TEXT_KEYS

GUARD_COLUMN = "formula_guard"

# A negative number is no formula. Text that only looks guarded is guarded too, so that undoing is exact.
_FORMULA = re.compile(r"(?!-[0-9]+([.,][0-9]+)?(e[+-]?[0-9]+)?\Z)'*(\s*[=+\-@＝＋－＠]|[\t\r])")
_ANSWER_COLUMN = re.compile(f"(input_)*({'|'.join(['generated_text', *TEXT_KEYS.values()])})")


def guard(text: str) -> str:
    """Returns the text, with a `'` in front if a spreadsheet could run it."""
    if _FORMULA.match(text):
        return f"'{text}"
    return text


def guard_row(cells: Mapping[str, str], verbatim: Collection[str]) -> dict[str, str]:
    """Returns a row's cells as they are written to CSV or TSV.

    The cells in `verbatim` stood unguarded in such a file, so they are written as they are.
    """
    written = dict(cells)
    listed = []
    for name, text in cells.items():
        if _ANSWER_COLUMN.fullmatch(name):
            written[name] = guard(text)
        elif name not in verbatim and _FORMULA.match(text):
            written[name] = guard(text)
            listed.append(name)
    if listed:
        written[GUARD_COLUMN] = dumps(listed)
    return written


def unguard_row(cells: Mapping[str, str]) -> dict[str, str]:
    """Returns the values of a row that was read from CSV or TSV. Undoes `guard_row`, and nothing else."""
    listed = listed_columns(cells)
    values = dict(cells)
    for name, text in cells.items():
        looks_guarded = text.startswith("'") and _FORMULA.match(text[1:])
        if looks_guarded and (name in listed or _ANSWER_COLUMN.fullmatch(name)):
            values[name] = text[1:]
    return values


def listed_columns(cells: Mapping[str, str]) -> list[object]:
    """Returns the column names in a row's `formula_guard` cell."""
    if not cells.get(GUARD_COLUMN):
        return []
    try:
        names = json.loads(cells[GUARD_COLUMN])
    except (ValueError, RecursionError):
        return []
    if not isinstance(names, list):
        return []
    return names
