"""Excel's .xlsx and .xlsm files: reading what a sheet shows, and writing a new workbook or a copy.

These work on the file's XML. openpyxl renders no number formats, gives merged ranges only with the whole
sheet in memory, and drops formulas' saved values, charts and much else from a workbook that it saves.
"""

from sagegen_deploy.tables.workbook.cell_xml import misfit
from sagegen_deploy.tables.workbook.copy import check_copy, write_copy
from sagegen_deploy.tables.workbook.grid import MAX_COLUMNS, MAX_ROWS
from sagegen_deploy.tables.workbook.new import write_new
from sagegen_deploy.tables.workbook.reader import Workbook

__all__ = ["MAX_COLUMNS", "MAX_ROWS", "Workbook", "check_copy", "misfit", "write_copy", "write_new"]
