"""Reads a Parquet file in batches of a bounded size.

Parquet stores a repeated value once, so a file of 300 bytes can hold a gigabyte of text. A file is
therefore measured before any value is spelled out.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.compute
import pyarrow.parquet

from sagegen.errors import TooLargeError
from sagegen.protocol.limits import MEGABYTE
from sagegen_deploy.tables.cells import CELL_BYTES, UnpackedSize

MAX_COLUMNS = 16_384
MAX_CELL_BYTES = 100 * MEGABYTE
BATCH_BYTES = 32 * MEGABYTE
BATCH_ROWS = 1024


def open_file(path: Path, **options: Any) -> Any:
    # Spark's old timestamps, read as nanoseconds, would silently wrap around for a date such as 9999-12-31.
    return pyarrow.parquet.ParquetFile(
        path, coerce_int96_timestamp_unit="us", buffer_size=MEGABYTE, pre_buffer=False, **options
    )


def read_batches(path: Path) -> Iterator[Any]:
    """Yields the file's record batches. Raises TooLargeError at once for a file that is past a limit."""
    with open_file(path) as file:
        for group, batch_rows in enumerate(_plan_batches(path, file)):
            yield from file.iter_batches(batch_rows, row_groups=[group], use_threads=False)


def _plan_batches(path: Path, file: Any) -> list[int]:
    """For each row group, how many of its rows to read at a time."""
    metadata = file.metadata
    if metadata.num_columns > MAX_COLUMNS:
        raise TooLargeError(
            f"{path.name} has {metadata.num_columns:,} columns, and the limit is {MAX_COLUMNS:,}."
        )
    unpacked = UnpackedSize(path)
    plan = []
    with open_file(path, metadata=metadata, read_dictionary=range(metadata.num_columns)) as packed:
        for group in range(metadata.num_row_groups):
            rows = max(1, metadata.row_group(group).num_rows)
            row_bytes = 1
            for column in range(metadata.num_columns):
                chunk = metadata.row_group(group).column(column)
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
    """For each stretch of a column, yields the bytes that it unpacks to, and those of its longest value."""
    chunk = file.metadata.row_group(group).column(column)
    stored_bytes = max(1, chunk.total_uncompressed_size)
    if chunk.physical_type == "FIXED_LEN_BYTE_ARRAY":
        width = file.schema.column(column).length
        yield width * chunk.num_values, width
        return
    if chunk.physical_type != "BYTE_ARRAY":
        return
    if "DELTA_BYTE_ARRAY" in chunk.encodings:
        # Each value may repeat the start of the one before, and so be as long as all that is stored.
        source = file
        rows = min(BATCH_ROWS, max(1, BATCH_BYTES // stored_bytes))
    elif any("DICTIONARY" in encoding for encoding in chunk.encodings):
        source = packed
        rows = 64 * BATCH_ROWS
    else:  # each value is stored whole
        yield 0, stored_bytes // max(1, chunk.num_values)
        return
    for batch in source.reader.iter_batches(rows, [group], column_indices=[column], use_threads=False):
        lengths = _lengths(batch.column(0))
        yield pyarrow.compute.sum(lengths).as_py() or 0, pyarrow.compute.max(lengths).as_py() or 0


def _lengths(array: Any) -> Any:
    """The length of each text in an array, however deep in lists and objects it is."""
    if isinstance(array, pyarrow.ExtensionArray):
        return _lengths(array.storage)
    if pyarrow.types.is_dictionary(array.type):
        return _lengths(array.dictionary).take(array.indices)
    if pyarrow.types.is_struct(array.type):
        return _lengths(array.field(0))  # the only one that was read
    if pyarrow.types.is_nested(array.type):
        return _lengths(array.values)
    if pyarrow.types.is_decimal(array.type):
        return pyarrow.repeat(array.type.byte_width, len(array))
    return pyarrow.compute.binary_length(array.cast(pyarrow.large_binary()))
