"""Workbooks for tests: saved by XlsxWriter, and then changed as other programs would write them."""

import contextlib
import zipfile

import openpyxl
import xlsxwriter

from sagegen_deploy.tables.workbook import Workbook

SHEET = "xl/worksheets/sheet1.xml"
MAIN = "http://schemas.openxmlformats.org/spreadsheetml/2006/main"


@contextlib.contextmanager
def new_workbook(path, **options):
    """XlsxWriter's files follow Excel's own closely. Yields the workbook and its first sheet, Data."""
    with xlsxwriter.Workbook(path, options) as book:
        yield book, book.add_worksheet("Data")


def parts_of(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def replace_parts(path, changes):
    parts = parts_of(path) | changes
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in parts.items():
            archive.writestr(name, content)
    return path


def as_saved_by_excel(path):
    """Takes away XlsxWriter's request to calculate on opening."""
    xml = parts_of(path)["xl/workbook.xml"].replace(b' fullCalcOnLoad="1"', b"")
    return replace_parts(path, {"xl/workbook.xml": xml})


def with_sheet_xml(path, rows, after="", strings=""):
    """A workbook whose sheet, Data, has this XML for its rows."""
    with new_workbook(path) as (_, sheet):
        sheet.write("A1", "text")
    xml = f'<worksheet xmlns="{MAIN}"><sheetData>{rows}</sheetData>{after}</worksheet>'
    table = f'<sst xmlns="{MAIN}">{strings}</sst>'
    return replace_parts(as_saved_by_excel(path), {SHEET: xml, "xl/sharedStrings.xml": table})


def cells_of(path, sheet=None):
    with Workbook(path) as book:
        return dict(book.rows(book.choose_sheet(sheet)))


def texts_of(path, sheet=None):
    return {number: [cell.text for cell in cells] for number, cells in cells_of(path, sheet).items()}


def values_by_openpyxl(path, **options):
    with contextlib.closing(openpyxl.load_workbook(path, **options)) as book:
        return [list(row) for row in book.worksheets[0].values]
