"""Makes the ranges around a sheet's data take in new columns: its size, its filter and its table.

Sorting by a filter or a table moves only the cells in its range, and would part the rows from their answers.
The XML is changed in place, since writing it anew would rename the prefixes that Excel relies on.
"""

import html
import re
import zipfile
from collections.abc import Mapping, Sequence
from typing import NamedTuple
from xml.sax.saxutils import quoteattr

from sagegen.errors import RequestError, quote
from sagegen_deploy.tables.workbook.archive import Element
from sagegen_deploy.tables.workbook.cell_xml import escape_controls
from sagegen_deploy.tables.workbook.grid import Range
from sagegen_deploy.tables.workbook.reader import Workbook

_DIMENSION = re.compile(rb"""(<(?:\w+:)?dimension\s+ref=["'])([A-Z]+[0-9]+(?::[A-Z]+[0-9]+)?)(?=["'])""")
_FILTER = re.compile(
    rb"""(<(?:\w+:)?(?:autoFilter|table)\b[^<>]*?\sref=["'])([A-Z]+[0-9]+(?::[A-Z]+[0-9]+)?)"""
)
_FILTER_NAME = re.compile(
    rb"""(_xlnm\._FilterDatabase["'][^<>]{0,999}>([^<]{0,999})!)(\$[A-Z]+\$[0-9]+:\$[A-Z]+\$[0-9]+)"""
)
_HIDDEN_COLUMNS = re.compile(rb"""<(?:\w+:)?col(?=[^<>]*\shidden=["'](?:1|true)["'])\s[^<>]*/>""")
_COLUMN_COUNT = re.compile(rb"""(<(?:\w+:)?tableColumns\s+count=["'])[0-9]+""")
_END_OF_COLUMNS = re.compile(rb"</(\w+:)?tableColumns>")
_BOUND = re.compile(rb"""\s(min|max)=["']([0-9]+)["']""")
_NAME = re.compile(rb"""(?<=\sname=)("[^"]*"|'[^']*')""")


class NewColumns(NamedTuple):
    """The columns that are added to a sheet, from the column numbered `first` on."""

    header_row: int
    first: int
    names: Sequence[str]

    @property
    def last(self) -> int:
        """Returns the number of the last new column."""
        return self.first + len(self.names) - 1

    def adjoin(self, cells: Range) -> bool:
        """Returns whether a range begins at the header, and ends just before these columns or among them."""
        return cells.top == self.header_row and self.first - 1 <= cells.right < self.last


def widen_sheet_start(xml: bytes, added: NewColumns) -> bytes:
    """Returns the XML before a sheet's rows, with the new columns in its size and not hidden.

    Some programs read no further than the size that is given there.
    """

    def widened(found: re.Match[bytes]) -> bytes:
        """Returns the sheet's dimension, extended to the last new column."""
        size = Range.parse(found[2].decode())
        return found[1] + str(size._replace(right=max(size.right, added.last))).encode()

    def unhidden(found: re.Match[bytes]) -> bytes:
        """Returns a tag that hides columns, cut down to those on either side of the new ones."""
        bounds = {name: int(number) for name, number in _BOUND.findall(found[0])}
        left = (bounds[b"min"], min(bounds[b"max"], added.first - 1))
        right = (max(bounds[b"min"], added.last + 1), bounds[b"max"])
        tag = _BOUND.sub(b"", found[0]).removesuffix(b"/>")
        if left[0] > left[1] and right[0] > right[1]:  # one must stay, since <cols> may not be empty
            return tag.split()[0] + b' min="%d" max="%d" width="20"/>' % (bounds[b"min"], bounds[b"max"])
        return b"".join(tag + b' min="%d" max="%d"/>' % side for side in (left, right) if side[0] <= side[1])

    return _HIDDEN_COLUMNS.sub(unhidden, _DIMENSION.sub(widened, xml))


def widen_filters(xml: bytes, added: NewColumns) -> bytes:
    """Returns the XML after a sheet's rows, or a table's, with adjoining filters and tables widened."""

    def widened(found: re.Match[bytes]) -> bytes:
        """Returns a filter's or a table's range, extended if it adjoins the new columns."""
        cells = Range.parse(found[2].decode())
        if not added.adjoin(cells):
            return found[0]
        return found[1] + str(cells._replace(right=added.last)).encode()

    return _FILTER.sub(widened, xml)


def changed_parts(
    book: Workbook, sheet: str, added: NewColumns, renamed: Mapping[str, str]
) -> dict[zipfile.ZipInfo, bytes]:
    """Returns the new XML of the workbook's own part, and of the tables that start at the header."""
    archive = book.archive
    changed = {
        archive.entry(book.part): _widen_filter_name(b"".join(archive.chunks(book.part)), sheet, added)
    }
    for part in archive.related_parts(book.sheets[sheet].part, "table"):
        elements = archive.elements(part)
        table = elements[0].attributes
        if Range.parse(table["ref"]).top != added.header_row or table.get("headerRowCount") == "0":
            continue
        columns = [element for element in elements if element.name == "tableColumn"]
        xml = _rename_table_columns(b"".join(archive.chunks(part)), columns, renamed)
        is_plain = table.get("tableType", "worksheet") == "worksheet"  # a query lists its columns elsewhere
        if is_plain and Range.parse(table["ref"]).right == added.first - 1:
            xml = _add_table_columns(xml, columns, added, renamed)
        changed[archive.entry(part)] = xml
    return changed


def check_renaming(book: Workbook, sheet: str, renamed: Mapping[str, str]) -> None:
    """Refuses to rename a table's column that a formula refers to, as in Reviews[error]."""
    tables = book.archive.related_parts(book.sheets[sheet].part, "table")
    columns = (element for part in tables for element in book.archive.elements(part))
    names = {column.attributes["name"] for column in columns if column.name == "tableColumn"}
    parts = [book.part, *tables, *(other.part for other in book.sheets.values())]
    for name in names:
        if name.strip() in renamed and any(_part_holds(book, part, f"[{name}]".encode()) for part in parts):
            raise RequestError(
                f"The answers need the column name {quote(name)}, and a formula refers to the column "
                "that has it now. Rename that column in Excel, which also changes the formula."
            )


def _part_holds(book: Workbook, part: str, wanted: bytes) -> bool:
    """Returns whether these bytes occur in a part, even across two of its chunks."""
    previous = b""
    for chunk in book.archive.chunks(part):
        if wanted in previous[-len(wanted) :] + chunk:
            return True
        previous = chunk
    return False


def _widen_filter_name(xml: bytes, sheet: str, added: NewColumns) -> bytes:
    """Returns the workbook's XML with the hidden name widened that repeats the sheet's filter range."""
    spellings = (sheet, "'{}'".format(sheet.replace("'", "''")))

    def widened(found: re.Match[bytes]) -> bytes:
        """Returns a filter's name, extended if it is this sheet's and adjoins the new columns."""
        cells = Range.parse(found[3].decode())
        if html.unescape(found[2].decode(errors="replace")) not in spellings or not added.adjoin(cells):
            return found[0]
        return found[1] + re.sub("([A-Z]+)", r"$\1$", str(cells._replace(right=added.last))).encode()

    return _FILTER_NAME.sub(widened, xml)


def _rename_table_columns(xml: bytes, columns: list[Element], renamed: Mapping[str, str]) -> bytes:
    """Returns a table's XML with its columns renamed as its header's cells are.

    Excel takes a table for damaged if the two differ.
    """
    for column in reversed(columns):  # so that the offsets of the others hold
        new_name = renamed.get(column.attributes["name"].strip())
        if new_name:
            before, _, after = _NAME.split(xml[column.offset :], maxsplit=1)
            xml = xml[: column.offset] + before + _quoted_attribute(new_name) + after
    return xml


def _add_table_columns(
    xml: bytes, columns: list[Element], added: NewColumns, renamed: Mapping[str, str]
) -> bytes:
    """Returns a table's XML with the new columns in it, or unchanged if their names would clash."""
    old_names = [column.attributes["name"] for column in columns]
    names = [*(renamed.get(name.strip(), name) for name in old_names), *added.names]
    end = _END_OF_COLUMNS.search(xml)
    if not end or len({name.casefold() for name in names}) < len(names):  # a table cannot have such names
        return xml
    first_id = max(int(column.attributes["id"]) for column in columns) + 1
    tags = [
        b'<%stableColumn id="%d" name=%s/>' % (end[1] or b"", number, _quoted_attribute(name))
        for number, name in enumerate(added.names, first_id)
    ]
    xml = xml[: end.start()] + b"".join(tags) + xml[end.start() :]
    return widen_filters(_COLUMN_COUNT.sub(rb"\g<1>%d" % len(names), xml), added)


def _quoted_attribute(name: str) -> bytes:
    """Returns a name as the value of an XML attribute, in ASCII and with its quotes."""
    return quoteattr(escape_controls(name)).encode("ascii", "xmlcharrefreplace")
