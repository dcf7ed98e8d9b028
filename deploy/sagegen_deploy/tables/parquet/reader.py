"""A Parquet file's rows as cells."""

import datetime
import math
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

import pyarrow

from sagegen.errors import quote
from sagegen_deploy.tables.cells import EMPTY, Cell, reading
from sagegen_deploy.tables.parquet.batches import open_batches


def read_rows(path: Path) -> Iterator[tuple[int, list[Cell]]]:
    """Yields the columns' names as row 0, and then each row with its number."""
    with reading(path, "parquet"), open_batches(path) as (file, batches):
        names = file.schema_arrow.names
        yield 0, [Cell(name, name) for name in names]
        number = 0
        for batch in batches:
            columns = [_column_cells(name, array) for name, array in zip(names, batch.columns, strict=True)]
            for cells in zip(*columns, strict=True):
                number += 1
                yield number, list(cells)


def _column_cells(name: str, array: Any) -> list[Cell]:
    """Returns the cells of the column `name` in one batch."""
    if pyarrow.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    if pyarrow.types.is_float32(array.type):  # by way of its text, or 0.1 would be 0.10000000149011612
        array = array.cast(pyarrow.string()).cast(pyarrow.float64())
    if pyarrow.types.is_temporal(array.type):
        return [_cell_for(name, value) for value in _dates_and_times(array)]
    return [_cell_for(name, value) for value in array.to_pylist()]


def _dates_and_times(array: Any) -> list[Any]:
    """Returns dates and times as Python's own. Those that it cannot hold, like nanoseconds, become text."""
    kind = array.type
    if pyarrow.types.is_timestamp(kind):
        kind = pyarrow.timestamp("us", kind.tz)
    elif pyarrow.types.is_duration(kind):
        kind = pyarrow.duration("us")
    elif pyarrow.types.is_time(kind):
        kind = pyarrow.time64("us")
    try:
        return list(array.cast(kind).to_pylist())
    except (ValueError, OverflowError):
        if len(array) > 1:
            return [_dates_and_times(array.slice(place, 1))[0] for place in range(len(array))]
    text = array.cast(pyarrow.string())[0].as_py()
    if pyarrow.types.is_duration(kind):
        return [f"{text} {array.type.unit}"]
    return [text]


def _cell_for(name: str, value: Any) -> Cell:
    """Returns the cell for a value of the column `name`. One that has no text says so as its problem."""
    if isinstance(value, str):
        return Cell(value, value)
    if value is None or (isinstance(value, float) and math.isnan(value)):  # which is how pandas spells None
        return EMPTY
    if isinstance(value, bool):
        return Cell(value, str(value).lower())
    if isinstance(value, Decimal):
        return Cell(value, f"{value:f}")
    if isinstance(value, list | dict):
        return Cell(value, "", f"The column {quote(name)} holds a list or an object, which is no text.")
    if isinstance(value, bytes):
        try:
            return Cell(value.decode(), value.decode())  # older programs do not mark their text as such
        except UnicodeDecodeError:
            return Cell(value, "", f"The column {quote(name)} holds bytes that are no text.")
    if isinstance(value, datetime.datetime):
        return Cell(value, str(value).removesuffix(" 00:00:00"))
    return Cell(value, str(value))
