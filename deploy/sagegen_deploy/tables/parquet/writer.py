"""Writes Parquet. Every value fits, since a column that no other type holds exactly is written as text."""

import datetime
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from sagegen.errors import WriteError
from sagegen_deploy.tables.cell_values import stored_text
from sagegen_deploy.tables.parquet.batches import BATCH_BYTES, old_timestamp_columns, open_batches

_EXACT_IN_A_FLOAT = 2**53
_GROUP_CELLS = 200_000
_ARROW_TYPES = {
    frozenset({bool}): pyarrow.bool_(),
    frozenset({bytes}): pyarrow.binary(),
    frozenset({float}): pyarrow.float64(),
    frozenset({datetime.date}): pyarrow.date32(),
    frozenset({datetime.time}): pyarrow.time64("us"),
    frozenset({datetime.timedelta}): pyarrow.duration("us"),
    frozenset({datetime.datetime}): pyarrow.timestamp("us"),
    frozenset({datetime.date, datetime.datetime}): pyarrow.timestamp("us"),
}
# Programs that find their own list of the columns here would not see the new ones.
_FOREIGN_SCHEMAS = (b"org.apache.spark.sql.parquet.row.metadata", b"parquet.avro.schema", b"avro.schema")


def write_new(path: Path, names: Sequence[str], rows: Callable[[], Iterable[Sequence[Any]]]) -> None:
    """Writes rows of values. They are read twice, first to choose the columns' types."""
    schema = _infer_schema(names, rows())
    with pyarrow.parquet.ParquetWriter(path, schema) as writer:
        for group in _row_groups(rows()):
            writer.write_batch(pyarrow.record_batch(_column_arrays(schema, group), schema=schema))


def write_copy(
    source: Path,
    path: Path,
    *,
    names: Sequence[str],
    answers: Callable[[], Iterable[tuple[int, Sequence[Any]]]],
    renamed: Mapping[str, str],
) -> None:
    """Adds the columns `names` to those of `source`, which keep their types and values.

    `answers` yields a row's number and its new values, from the top down, and is called twice. `renamed` maps
    old columns' names to new ones.
    """
    added = _infer_schema(names, (values for _, values in answers()))
    with open_batches(source) as (file, batches):
        old = file.schema_arrow
        fields = [field.with_name(renamed.get(field.name.strip(), field.name)) for field in old]
        schema = pyarrow.schema([*fields, *added], _copied_metadata(old.metadata or {}, renamed))
        new_rows = _every_row(answers(), file.metadata.num_rows, len(names))
        has_int96 = bool(old_timestamp_columns(file))
        with pyarrow.parquet.ParquetWriter(path, schema, use_deprecated_int96_timestamps=has_int96) as writer:
            group = []
            group_bytes = 0
            for batch in batches:
                arrays = _column_arrays(added, list(itertools.islice(new_rows, batch.num_rows)))
                group.append(pyarrow.record_batch([*batch.columns, *arrays], schema=schema))
                group_bytes += group[-1].nbytes
                if group_bytes > BATCH_BYTES:
                    writer.write_table(pyarrow.Table.from_batches(group))
                    group = []
                    group_bytes = 0
            if group:
                writer.write_table(pyarrow.Table.from_batches(group))


class _ColumnSurvey:
    """Looks at a column's values, to find a type that holds them all exactly."""

    def __init__(self) -> None:
        self._types: set[type] = set()
        self._least = 0
        self._greatest = 0

    def add(self, value: Any) -> None:
        """Notes a value's type, and the range of the integers."""
        kind = type(value)
        if kind is int:
            self._least = min(self._least, value)
            self._greatest = max(self._greatest, value)
        elif kind in (datetime.datetime, datetime.time) and value.tzinfo:
            kind = str  # each value has a zone of its own
        if value is not None:
            self._types.add(kind)

    def arrow_type(self) -> Any:
        """Returns the type that holds all the values exactly, or else string."""
        if self._types == {int} and self._least >= -(2**63) and self._greatest < 2**63:
            return pyarrow.int64()
        if self._types == {int} and self._least >= 0 and self._greatest < 2**64:
            return pyarrow.uint64()
        if self._types == {int, float} and max(-self._least, self._greatest) <= _EXACT_IN_A_FLOAT:
            return pyarrow.float64()
        return _ARROW_TYPES.get(frozenset(self._types), pyarrow.string())


def _infer_schema(names: Sequence[str], rows: Iterable[Sequence[Any]]) -> Any:
    """Returns a schema with a type for each column that fits all of its values."""
    surveys = [_ColumnSurvey() for _ in names]
    for values in rows:
        for survey, value in zip(surveys, values, strict=True):
            survey.add(value)
    return pyarrow.schema(
        (stored_text(name), survey.arrow_type()) for name, survey in zip(names, surveys, strict=True)
    )


def _row_groups(rows: Iterable[Sequence[Any]]) -> Iterator[list[Sequence[Any]]]:
    """Yields the rows in groups that are small enough to hold in memory."""
    group: list[Sequence[Any]] = []
    characters = 0
    for values in rows:
        group.append(values)
        characters += sum([len(value) for value in values if isinstance(value, str)])
        if characters > BATCH_BYTES // 4 or len(group) * len(values) > _GROUP_CELLS:
            yield group
            group = []
            characters = 0
    if group:
        yield group


def _column_arrays(schema: Any, rows: Sequence[Sequence[Any]]) -> list[Any]:
    """Returns the rows as one Arrow array for each of the schema's columns."""
    arrays = []
    for place, kind in enumerate(schema.types):
        values = [row[place] for row in rows]
        if pyarrow.types.is_string(kind):
            values = list(map(_text_or_null, values))
        elif pyarrow.types.is_timestamp(kind):
            values = list(map(_as_datetime, values))
        arrays.append(pyarrow.array(values, kind))
    return arrays


def _text_or_null(value: Any) -> str | None:
    if value is None:
        return None
    return stored_text(value)


def _as_datetime(value: Any) -> Any:
    """Returns a date as its midnight, and any other value as it is."""
    if type(value) is datetime.date:
        return datetime.datetime.combine(value, datetime.time())
    return value


def _every_row(
    answers: Iterable[tuple[int, Sequence[Any]]], num_rows: int, num_columns: int
) -> Iterator[Sequence[Any]]:
    """Yields the new values of rows 1 to `num_rows`. A row with no answer gets nulls."""
    done = 0
    for number, values in answers:
        if not done < number <= num_rows:
            raise WriteError(f"The Parquet file was not written: it has no row {number:,} for an answer.")
        yield from itertools.repeat([None] * num_columns, number - done - 1)
        yield values
        done = number
    yield from itertools.repeat([None] * num_columns, num_rows - done)


def _copied_metadata(old: dict[bytes, bytes], renamed: Mapping[str, str]) -> dict[bytes, bytes]:
    """Returns a file's metadata for its copy. pandas keeps its index and types there, by column name."""
    metadata = {key: value for key, value in old.items() if key not in _FOREIGN_SCHEMAS}
    if renamed and b"pandas" in metadata:
        with suppress(ValueError, LookupError, TypeError):  # pandas cannot read it either
            metadata[b"pandas"] = _renamed_for_pandas(json.loads(metadata[b"pandas"]), renamed)
    return metadata


def _renamed_for_pandas(frame: dict[str, Any], renamed: Mapping[str, str]) -> bytes:
    """Returns pandas' own metadata as JSON, with the columns and the index renamed."""
    for column in frame["columns"]:
        new_name = renamed.get(str(column["field_name"]).strip())
        if new_name:
            if column["field_name"] in frame["index_columns"]:
                frame["index_columns"][frame["index_columns"].index(column["field_name"])] = new_name
            column.update(name=new_name, field_name=new_name)
    return json.dumps(frame).encode()
