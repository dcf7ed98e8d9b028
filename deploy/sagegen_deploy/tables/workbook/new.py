"""Writes a new workbook of one sheet, row by row."""

import datetime
import itertools
import zipfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from sagegen import disk
from sagegen.errors import WriteError
from sagegen_deploy.tables.workbook import serial_dates
from sagegen_deploy.tables.workbook.cell_xml import cell_xml
from sagegen_deploy.tables.workbook.grid import MAX_COLUMNS, MAX_ROWS, cell_name

_DECLARATION = '<?xml version="1.0" encoding="UTF-8" standalone="yes"?>\n'
_MAIN = "http://schemas.openxmlformats.org/spreadsheetml/2006/main"
_PACKAGE = "http://schemas.openxmlformats.org/package/2006"
_RELATIONSHIPS = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
_TYPE = "application/vnd.openxmlformats-officedocument.spreadsheetml"
_SHEET_PART = "xl/worksheets/sheet1.xml"
_STYLES = {datetime.date: 1, datetime.datetime: 2, datetime.time: 3, datetime.timedelta: 4}  # in cellXfs
_FIXED_PARTS = {
    "[Content_Types].xml": f"""<Types xmlns="{_PACKAGE}/content-types">
<Default Extension="rels" ContentType="application/vnd.openxmlformats-package.relationships+xml"/>
<Default Extension="xml" ContentType="application/xml"/>
<Override PartName="/xl/workbook.xml" ContentType="{_TYPE}.sheet.main+xml"/>
<Override PartName="/xl/styles.xml" ContentType="{_TYPE}.styles+xml"/>
<Override PartName="/{_SHEET_PART}" ContentType="{_TYPE}.worksheet+xml"/>
</Types>""",
    "_rels/.rels": f"""<Relationships xmlns="{_PACKAGE}/relationships">
<Relationship Id="rId1" Type="{_RELATIONSHIPS}/officeDocument" Target="xl/workbook.xml"/>
</Relationships>""",
    "xl/workbook.xml": f"""<workbook xmlns="{_MAIN}" xmlns:r="{_RELATIONSHIPS}">
<sheets><sheet name="Answers" sheetId="1" r:id="rId1"/></sheets>
</workbook>""",
    "xl/_rels/workbook.xml.rels": f"""<Relationships xmlns="{_PACKAGE}/relationships">
<Relationship Id="rId1" Type="{_RELATIONSHIPS}/worksheet" Target="worksheets/sheet1.xml"/>
<Relationship Id="rId2" Type="{_RELATIONSHIPS}/styles" Target="styles.xml"/>
</Relationships>""",
    "xl/styles.xml": f"""<styleSheet xmlns="{_MAIN}">
<numFmts count="2">
<numFmt numFmtId="164" formatCode="yyyy\\-mm\\-dd"/>
<numFmt numFmtId="165" formatCode="yyyy\\-mm\\-dd\\ hh:mm:ss"/>
</numFmts>
<fonts count="1"><font><sz val="11"/><name val="Calibri"/></font></fonts>
<fills count="2">
<fill><patternFill patternType="none"/></fill><fill><patternFill patternType="gray125"/></fill>
</fills>
<borders count="1"><border><left/><right/><top/><bottom/><diagonal/></border></borders>
<cellStyleXfs count="1"><xf numFmtId="0" fontId="0" fillId="0" borderId="0"/></cellStyleXfs>
<cellXfs count="5">
<xf numFmtId="0" fontId="0" fillId="0" borderId="0" xfId="0"/>
<xf numFmtId="164" fontId="0" fillId="0" borderId="0" xfId="0" applyNumberFormat="1"/>
<xf numFmtId="165" fontId="0" fillId="0" borderId="0" xfId="0" applyNumberFormat="1"/>
<xf numFmtId="21" fontId="0" fillId="0" borderId="0" xfId="0" applyNumberFormat="1"/>
<xf numFmtId="46" fontId="0" fillId="0" borderId="0" xfId="0" applyNumberFormat="1"/>
</cellXfs>
<cellStyles count="1"><cellStyle name="Normal" xfId="0" builtinId="0"/></cellStyles>
</styleSheet>""",
}
# Wide enough for a date with its time, which Excel would otherwise show as ####.
_SHEET_START = f'<worksheet xmlns="{_MAIN}"><sheetFormatPr defaultColWidth="20" defaultRowHeight="15"/>'


def write_new(path: Path, names: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Writes a workbook whose first row is `names`."""
    with disk.scratch(path.parent) as folder:
        # zipfile must know a part's size beforehand, or it takes the ZIP64 form, which some programs refuse.
        sheet_path = folder / "sheet.xml"
        with sheet_path.open("w", encoding="utf-8", newline="") as sheet:
            sheet.write(f"{_DECLARATION}{_SHEET_START}<sheetData>")
            for number, values in enumerate(itertools.chain([names], rows), 1):
                sheet.write(_row_xml(number, values))
            sheet.write("</sheetData></worksheet>")
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for part, xml in _FIXED_PARTS.items():
                archive.writestr(part, _DECLARATION + xml)
            archive.write(sheet_path, _SHEET_PART)


def _row_xml(number: int, values: Sequence[Any]) -> str:
    """Returns the XML of row `number`. Raises WriteError past Excel's limits."""
    if number > MAX_ROWS or len(values) > MAX_COLUMNS:
        raise WriteError(
            f"The workbook was not written: Excel holds {MAX_ROWS:,} rows of {MAX_COLUMNS:,} cells."
        )
    cells = []
    for column, value in enumerate(values, 1):
        name = cell_name(number, column)
        if _is_excel_moment(value):
            serial = serial_dates.to_serial(value, serial_dates.EPOCH_1900)
            cells.append(cell_xml(name, serial, style=_STYLES[type(value)]))
        elif value is not None:
            cells.append(cell_xml(name, value))
    return f'<row r="{number}">{"".join(cells)}</row>'


def _is_excel_moment(value: Any) -> bool:
    """Returns whether a value is a date, time or duration that Excel can hold exactly.

    Excel has no time zones, no year before 1900 and no microseconds. Such values become text.
    """
    if type(value) not in _STYLES:
        return False
    if isinstance(value, datetime.timedelta):
        return value.days >= 0 and value.microseconds % 1000 == 0
    if isinstance(value, datetime.date) and value.year < 1900:
        return False
    if isinstance(value, datetime.datetime | datetime.time):
        return value.tzinfo is None and value.microsecond % 1000 == 0
    return True
