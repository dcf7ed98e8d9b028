"""How an input file is laid out, so that the output can look like it."""

from dataclasses import dataclass, replace

from sagegen.protocol.table_header import ONE_COLUMN
from sagegen.protocol.tables import Table
from sagegen_deploy.tables.row_reader import RowReader


@dataclass(frozen=True)
class Layout:
    """The format, the encoding and the columns of an input file."""

    format: str = ""  # "csv", "tsv", "xlsx", "parquet", "jsonl" or "text"
    separator: str | None = None  # None unless CSV or TSV shows one
    byte_order_mark: bool = False
    encoding: str | None = None
    sheet: str | None = None
    header_row: int = 0  # 0 when no row is the header
    columns: tuple[str, ...] = ()  # the keys of `Row.carried`, in order
    headings: tuple[str, ...] = ()  # the same columns as the file spells them, even if blank or repeated


def layout_of(reader: RowReader, carried_keys: tuple[str, ...]) -> Layout:
    """Returns the layout of a file that `reader` has read to its end. Its rows carried `carried_keys`."""
    sheet = reader.sheet
    layout = Layout(
        format=sheet.format,
        byte_order_mark=sheet.has_byte_order_mark,
        encoding=sheet.encoding,
        sheet=sheet.name,
        columns=carried_keys,
        headings=carried_keys,
    )
    if not isinstance(sheet.content, Table):
        return layout
    header = sheet.content.header
    layout = replace(layout, header_row=header.number)
    if header.separator != ONE_COLUMN and len(header.headings) > 1:
        layout = replace(layout, separator=header.separator)
    if reader.carries_columns:
        names = reader.column_names
        layout = replace(layout, columns=tuple(names.names), headings=tuple(names.headings))
    return layout
