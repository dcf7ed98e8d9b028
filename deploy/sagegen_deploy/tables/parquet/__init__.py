"""Parquet files: reading their rows, and writing a new file or a copy with more columns."""

from sagegen_deploy.tables.parquet.reader import read_rows
from sagegen_deploy.tables.parquet.writer import write_copy, write_new

__all__ = ["read_rows", "write_copy", "write_new"]
