"""Puts a row's own columns and its answer's side by side, under names that hide none of them."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from sagegen.parameters import normalize_key
from sagegen.settings.task import TEXT_KEYS
from sagegen_deploy.tables.cell_values import as_text

NOTE_COLUMNS = ("warnings", "truncated", "error", "error_type")  # these come last
# Any row's answer may have these, so they mean the same in every row and every output.
RESERVED_COLUMNS = {"generated_text", *TEXT_KEYS.values(), *NOTE_COLUMNS}


def renames(carried: Collection[str], answer_columns: Iterable[str]) -> dict[str, str]:
    """Returns a free name, such as `input_error`, for each carried column that an answer's would hide."""
    hidden = RESERVED_COLUMNS.union(answer_columns)
    taken = {name.casefold() for name in (*hidden, *carried)}
    new_names = {}
    for name in carried:
        if name not in hidden:
            continue
        new_name = f"input_{name}"
        while new_name.casefold() in taken:
            new_name = f"input_{new_name}"
        taken.add(new_name.casefold())
        new_names[name] = new_name
    return new_names


def without_echoed_id(answer: dict[str, Any], carried: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the answer without an `id` that only repeats the row's."""
    if "id" not in answer:
        return answer
    for name, cell in carried.items():
        if normalize_key(name) == "id" and as_text(cell).strip() == as_text(answer["id"]).strip():
            return {key: value for key, value in answer.items() if key != "id"}
    return answer


def join_row_and_answer(carried: Mapping[str, Any], answer: dict[str, Any]) -> dict[str, Any]:
    """Returns one object of JSON Lines: the row's cells, and then its answer."""
    answer = without_echoed_id(answer, carried)
    new_names = renames(carried, answer)
    return {new_names.get(name, name): cell for name, cell in carried.items()} | answer
