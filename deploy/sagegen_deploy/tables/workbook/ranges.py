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
    header_row: int
    first: int
    names: Sequence[str]

    @property
    def last(self) -> int:
        return self.first + len(self.names) - 1

    def adjoin(self, cells: Range) -> bool:
        """Whether the range begins at the header, and ends where these columns begin or among them."""
        return cells.top == self.header_row and self.first - 1 <= cells.right < self.last


def widen_sheet_start(xml: bytes, added: NewColumns) -> bytes:
    """Changes what stands before a sheet's rows. Some programs read no further than the size given there."""

    def widened(found: re.Match[bytes]) -> bytes:
        size = Range.parse(found[2].decode())
        return found[1] + str(size._replace(right=max(size.right, added.last))).encode()

    def unhidden(found: re.Match[bytes]) -> bytes:
        bounds = {name: int(number) for name, number in _BOUND.findall(found[0])}
        left = (bounds[b"min"], min(bounds[b"max"], added.first - 1))
        right = (max(bounds[b"min"], added.last + 1), bounds[b"max"])
        tag = _BOUND.sub(b"", found[0]).removesuffix(b"/>")
        if left[0] > left[1] and right[0] > right[1]:  # one must stay, since <cols> may not be empty
            return tag.split()[0] + b' min="%d" max="%d" width="20"/>' % (bounds[b"min"], bounds[b"max"])
        return b"".join(tag + b' min="%d" max="%d"/>' % side for side in (left, right) if side[0] <= side[1])

    return _HIDDEN_COLUMNS.sub(unhidden, _DIMENSION.sub(widened, xml))


def widen_filters(xml: bytes, added: NewColumns) -> bytes:
    """Changes what stands after a sheet's rows, or a table's part."""

    def widened(found: re.Match[bytes]) -> bytes:
        cells = Range.parse(found[2].decode())
        if not added.adjoin(cells):
            return found[0]
        return found[1] + str(cells._replace(right=added.last)).encode()

    return _FILTER.sub(widened, xml)


def changed_parts(
    book: Workbook, sheet: str, added: NewColumns, renamed: Mapping[str, str]
) -> dict[zipfile.ZipInfo, bytes]:
    """The new XML of the workbook's own part, and of the tables that start at the header."""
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
    for name in [name for name in names if name.strip() in renamed]:
        reference = f"[{name}]".encode()
        for part in [book.part, *tables, *(other.part for other in book.sheets.values())]:
            previous = b""
            for chunk in book.archive.chunks(part):
                if reference in previous[-len(reference) :] + chunk:
                    raise RequestError(
                        f"The answers need the column name {quote(name)}, and a formula refers to the column "
                        "that has it now. Rename that column in Excel, which also changes the formula."
                    )
                previous = chunk


def _widen_filter_name(xml: bytes, sheet: str, added: NewColumns) -> bytes:
    """A sheet's filter has its range a second time, as a hidden name of the workbook."""
    spellings = (sheet, "'{}'".format(sheet.replace("'", "''")))

    def widened(found: re.Match[bytes]) -> bytes:
        cells = Range.parse(found[3].decode())
        if html.unescape(found[2].decode(errors="replace")) not in spellings or not added.adjoin(cells):
            return found[0]
        return found[1] + re.sub("([A-Z]+)", r"$\1$", str(cells._replace(right=added.last))).encode()

    return _FILTER_NAME.sub(widened, xml)


def _rename_table_columns(xml: bytes, columns: list[Element], renamed: Mapping[str, str]) -> bytes:
    """Excel takes a table for damaged if its columns' names are not those in its header's cells."""
    for column in reversed(columns):  # so that the offsets of the others hold
        new_name = renamed.get(column.attributes["name"].strip())
        if new_name:
            before, _, after = _NAME.split(xml[column.offset :], maxsplit=1)
            xml = xml[: column.offset] + before + _attribute(new_name) + after
    return xml


def _add_table_columns(
    xml: bytes, columns: list[Element], added: NewColumns, renamed: Mapping[str, str]
) -> bytes:
    old_names = [column.attributes["name"] for column in columns]
    names = [*(renamed.get(name.strip(), name) for name in old_names), *added.names]
    end = _END_OF_COLUMNS.search(xml)
    if not end or len({name.casefold() for name in names}) < len(names):  # a table cannot have such names
        return xml
    first_id = max(int(column.attributes["id"]) for column in columns) + 1
    tags = [
        b'<%stableColumn id="%d" name=%s/>' % (end[1] or b"", number, _attribute(name))
        for number, name in enumerate(added.names, first_id)
    ]
    xml = xml[: end.start()] + b"".join(tags) + xml[end.start() :]
    return widen_filters(_COLUMN_COUNT.sub(rb"\g<1>%d" % len(names), xml), added)


def _attribute(name: str) -> bytes:
    return quoteattr(escape_controls(name)).encode("ascii", "xmlcharrefreplace")
