"""Small workbooks and Parquet files for the fuzzer to start from."""

import datetime
import decimal
import io
import zipfile

import pyarrow.parquet

_MAIN = "http://schemas.openxmlformats.org/spreadsheetml/2006/main"
_OFFICE = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
_PACKAGE = "http://schemas.openxmlformats.org/package/2006/relationships"

# One line for each part, so that the fuzzer edits XML and not compressed bytes.
WORKBOOK = b"""\
<workbookPr date1904="0"/><sheets><sheet name="Data" sheetId="1" r:id="worksheet"/></sheets>
<sheetData><row r="1"><c r="A1" t="s"><v>0</v></c><c r="B1" t="inlineStr"><is><t>id</t></is></c></row>\
<row r="2"><c r="A2" s="1"><v>1234.5</v></c><c r="B2" s="2"><v>45000</v></c></row>\
<row r="3"><c r="B3" t="b"><v>1</v></c></row><row r="4"><c r="A4"><f>A2</f></c></row>\
<row r="5"><c r="A5" t="e"><v>#N/A</v></c></row><row><c t="s"><v>1</v></c></row></sheetData>\
<mergeCells><mergeCell ref="A2:A3"/></mergeCells>
<numFmts><numFmt numFmtId="164" formatCode="[$$-409]#,##0.00;[Red](0%);# ?/?;@"/></numFmts>\
<cellXfs><xf numFmtId="0"/><xf numFmtId="164"/><xf numFmtId="14"/></cellXfs>
<si><t>inputs</t></si><si><r><t>One_x000A_</t></r><r><t>two</t></r></si>"""
WORKBOOK_WORDS = [
    *("2000000000", "1048576", "XFD1048576", "A1:XFD1048576", "1E+308", "-0.5", "60", "_xD800_", "&quot;"),
    *("s", "str", "d", "e", "n", "yyyy", "mmm", "[h]:mm:ss.00", "AM/PM", "0.0E+00", "[&gt;100]", "General"),
]
_PARTS = {
    "workbook": "workbook",
    "worksheet": "worksheet",
    "styles": "styleSheet",
    "sharedStrings": "sst",
}  # the kind of each, and its root element


def pack_workbook(lines):
    """Returns the .xlsx file whose parts hold the given lines."""
    members = {
        "_rels/.rels": _relationships({"officeDocument": "xl/workbook.xml"}),
        "xl/_rels/workbook.xml.rels": _relationships({kind: f"{kind}.xml" for kind in list(_PARTS)[1:]}),
    }
    for (kind, root), line in zip(_PARTS.items(), lines.split(b"\n"), strict=False):
        start = f'<{root} xmlns="{_MAIN}" xmlns:r="{_OFFICE}">'
        members[f"xl/{kind}.xml"] = start.encode() + line + f"</{root}>".encode()
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as zipped:
        for name, content in members.items():
            zipped.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return file.getvalue()


def _relationships(targets):
    links = "".join(
        f'<Relationship Id="{kind}" Type="{_OFFICE}/{kind}" Target="{target}"/>'
        for kind, target in targets.items()
    )
    return f'<Relationships xmlns="{_PACKAGE}">{links}</Relationships>'


def parquet_files():
    tables = [
        {"inputs": ["One", None, "One"], "id": [1, 2, 3]},
        {"inputs": [[{"role": "user", "content": "Hi"}], []]},
        {"inputs": [decimal.Decimal("1.50")], "id": [datetime.datetime(2024, 2, 1)], "top_p": [0.5]},
    ]
    files = []
    for columns in tables:
        for compression in ("none", "zstd"):
            file = io.BytesIO()
            pyarrow.parquet.write_table(
                pyarrow.table(columns), file, compression=compression, store_schema=False
            )
            files.append(file.getvalue())
    return files
