"""Reads a Parquet file in batches of a bounded size.

Parquet stores a repeated value once, so a file of 300 bytes can hold a gigabyte of text. A file is
therefore measured before any value is spelled out.
"""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.compute
import pyarrow.parquet

from sagegen.errors import TooLargeError
from sagegen.protocol.limits import MEGABYTE
from sagegen_deploy.tables.cells import CELL_BYTES, MAX_COLUMNS, UnpackedSize

MAX_CELL_BYTES = 100 * MEGABYTE
BATCH_BYTES = 32 * MEGABYTE
BATCH_ROWS = 1024


@contextmanager
def open_batches(path: Path) -> Iterator[tuple[Any, Iterator[Any]]]:
    """Yields the open file and its record batches. Raises TooLargeError at once if it is past a limit."""
    with _open(path) as file:
        _check_footer(path, file)
        plan = _plan_batches(path, file)
        unit = _old_timestamp_unit(file)
    with _open(path, metadata=file.metadata, coerce_int96_timestamp_unit=unit) as file:
        groups = (file.iter_batches(rows, [group], use_threads=False) for group, rows in enumerate(plan))
        yield file, itertools.chain.from_iterable(groups)


def old_timestamp_columns(file: Any) -> list[int]:
    """Returns the indices of the INT96 columns, in which Spark, Hive and Impala store timestamps."""
    return [place for place, column in enumerate(file.schema) if column.physical_type == "INT96"]


def _open(path: Path, coerce_int96_timestamp_unit: str = "us", **options: Any) -> Any:
    """Opens a Parquet file for reading through a small buffer."""
    return pyarrow.parquet.ParquetFile(
        path,
        coerce_int96_timestamp_unit=coerce_int96_timestamp_unit,
        buffer_size=MEGABYTE,
        pre_buffer=False,
        **options,
    )


def _old_timestamp_unit(file: Any) -> str:
    """Returns the unit to read INT96 timestamps in: `ns`, or `us` if a date like 9999-12-31 would wrap."""
    for column, group in itertools.product(old_timestamp_columns(file), range(file.num_row_groups)):
        for moments in _column_values(file, group, column, 64 * BATCH_ROWS):
            microseconds = pyarrow.compute.abs(moments.cast(pyarrow.int64()))
            if (pyarrow.compute.max(microseconds).as_py() or 0) >= 2**63 // 1000:
                return "us"
    return "ns"


def _check_footer(path: Path, file: Any) -> None:
    """Refuses a file that says it is too large, or that is damaged."""
    metadata = file.metadata
    if metadata.num_columns > MAX_COLUMNS:
        raise TooLargeError(
            f"{path.name} has {metadata.num_columns:,} columns, and the limit is {MAX_COLUMNS:,}."
        )
    row_groups = [metadata.row_group(group) for group in range(metadata.num_row_groups)]
    row_count = sum(max(0, row_group.num_rows) for row_group in row_groups)
    UnpackedSize(path).add(
        cells=metadata.num_columns * row_count,
        text_bytes=sum(max(0, row_group.total_byte_size) for row_group in row_groups),
    )
    # This spells no value out, and raises for damage on which asking for a column's sizes aborts the process.
    if file.scan_contents(batch_size=32) != row_count or row_count != metadata.num_rows:
        raise ValueError("it does not hold as many rows as it says")


def _plan_batches(path: Path, file: Any) -> list[int]:
    """Returns how many rows to read at a time, for each row group. Raises TooLargeError."""
    metadata = file.metadata
    unpacked = UnpackedSize(path)
    plan = []
    with _open(path, metadata=metadata, read_dictionary=range(metadata.num_columns)) as packed:
        for group in range(metadata.num_row_groups):
            row_group = metadata.row_group(group)
            rows = max(1, row_group.num_rows)
            row_bytes = 1
            for column in range(metadata.num_columns):
                chunk = row_group.column(column)
                values = max(rows, chunk.num_values)  # in a column of lists, each item is one
                unpacked.add(cells=values, text_bytes=max(0, chunk.total_uncompressed_size))
                longest = 0
                for total, largest in _text_sizes(file, packed, group, column):
                    unpacked.add(text_bytes=total)
                    longest = max(longest, largest)
                if longest > MAX_CELL_BYTES:
                    raise TooLargeError(
                        f"{path.name} has a cell of over {MAX_CELL_BYTES // MEGABYTE} MB, which is the limit."
                    )
                row_bytes += (CELL_BYTES + longest) * values // rows
            plan.append(min(BATCH_ROWS, max(1, BATCH_BYTES // row_bytes)))
    return plan


def _text_sizes(file: Any, packed: Any, group: int, column: int) -> Iterator[tuple[int, int]]:
    """Yields, for each stretch of a column, the bytes that it unpacks to and those of its longest value.

    `packed` is the same file, opened so that its dictionaries stay encoded.
    """
    chunk = file.metadata.row_group(group).column(column)
    stored_bytes = max(1, chunk.total_uncompressed_size)
    if chunk.physical_type == "FIXED_LEN_BYTE_ARRAY":
        width = file.schema.column(column).length
        yield width * chunk.num_values, width
        return
    if chunk.physical_type != "BYTE_ARRAY":
        return
    if stored_bytes * chunk.num_values < 4096:  # too little to be worth reading
        yield stored_bytes * chunk.num_values, stored_bytes
        return
    average = max(1, stored_bytes // max(1, chunk.num_values))
    yield 0, average  # all there is to know of values that are stored whole
    if "DELTA_BYTE_ARRAY" in chunk.encodings:
        # Each value may repeat the start of the one before, and so be as long as all that is stored.
        for texts in _column_values(file, group, column, BATCH_BYTES // stored_bytes):
            yield _total_and_longest(_byte_lengths(texts))
    elif any("DICTIONARY" in encoding for encoding in chunk.encodings):
        entries = None
        for texts in _column_values(packed, group, column, BATCH_BYTES // (32 * average)):
            yield _total_and_longest(_byte_lengths(texts))
            if not pyarrow.types.is_dictionary(texts.type):
                continue
            if entries and len(texts.dictionary) > entries:
                return  # the file's dictionary was full, and from here on values are stored whole
            entries = len(texts.dictionary)


def _column_values(file: Any, group: int, column: int, rows: int) -> Iterator[Any]:
    """Yields a column's values as flat arrays, however deep in lists and objects they are."""
    rows = min(max(1, rows), 64 * BATCH_ROWS)
    for batch in file.reader.iter_batches(rows, [group], column_indices=[column], use_threads=False):
        yield _flattened(batch.column(0))


def _flattened(array: Any) -> Any:
    """Returns the innermost values of a nested Arrow array."""
    if isinstance(array, pyarrow.ExtensionArray):
        return _flattened(array.storage)
    if pyarrow.types.is_struct(array.type):
        return _flattened(array.field(0))  # the only one that was read
    if pyarrow.types.is_nested(array.type):
        return _flattened(array.values)
    return array


def _byte_lengths(texts: Any) -> Any:
    """Returns the length of each of an array's values, without decoding a dictionary."""
    if pyarrow.types.is_dictionary(texts.type):
        return _byte_lengths(texts.dictionary).take(texts.indices)
    if pyarrow.types.is_decimal(texts.type):
        return pyarrow.repeat(texts.type.byte_width, len(texts))
    return pyarrow.compute.binary_length(texts.cast(pyarrow.large_binary()))


def _total_and_longest(lengths: Any) -> tuple[int, int]:
    """Returns the sum and the greatest of an Arrow array of lengths."""
    return pyarrow.compute.sum(lengths).as_py() or 0, pyarrow.compute.max(lengths).as_py() or 0
