"""Reading what a workbook's sheet shows."""

import datetime
import re

import openpyxl
import pytest

from sagegen.errors import RequestError, TooLargeError, UnreadableBodyError
from sagegen_deploy.tables.workbook import archive
from support.workbooks import (
    MAIN,
    SHEET,
    as_saved_by_excel,
    cells_of,
    new_workbook,
    parts_of,
    replace_parts,
    texts_of,
    with_sheet_xml,
)

ONE = "<c><v>1</v></c>"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "in.xlsx"


@pytest.mark.parametrize("date_1904", [False, True])
def test_a_cell_has_the_text_that_is_shown_and_its_value(path, date_1904):
    day = datetime.date(2024, 2, 1)
    row = [(2134, "00000"), (0.15, "0%"), (1234.5, "$#,##0.00"), (day, "d mmm yyyy"), (day, 14), (True, 0)]
    with new_workbook(path, date_1904=date_1904) as (book, sheet):
        for column, (value, code) in enumerate(row):
            sheet.write(2, column, value, book.add_format({"num_format": code}))
    assert texts_of(path) == {3: ["02134", "15%", "$1,234.50", "1 Feb 2024", "2024-02-01", "TRUE"]}
    assert [cell.value for cell in cells_of(path)[3]] == [value for value, _ in row]


def test_a_cell_with_nothing_to_show_says_why(path):
    with new_workbook(path) as (book, sheet):
        sheet.write_formula("A1", "=NA()", None, "#N/A")
        sheet.write("B1", 45323, book.add_format({"num_format": "[$-411]ggge"}))
        sheet.write_formula("C1", "=1+1", None, 2)
        sheet.write_string("D1", "#N/A")
    error, era, formula, text = cells_of(path)[1]
    assert error.problem == "Cell A1 has the error '#N/A'."
    assert "Cell B1 cannot be shown in its number format, '[$-411]ggge'" in era.problem
    assert (formula, text) == ((2, "2", None), ("#N/A", "#N/A", None))


def test_a_formula_that_nothing_has_calculated_has_no_value(path):
    book = openpyxl.Workbook()
    book.active["B2"] = "=1+1"
    book.save(path)
    assert "B2 has a formula with no saved value" in cells_of(path)[2][1].problem
    with new_workbook(path) as (_, sheet):  # which saves 0 in the place of each result, as under pandas
        sheet.write("B2", "=1+1")
    assert "B2 has a formula with no saved value" in cells_of(path)[2][1].problem
    assert cells_of(as_saved_by_excel(path))[2][1] == (0, "0", None)


def test_a_merged_cell_fills_its_rows_and_makes_no_rows_of_its_own(path):
    with new_workbook(path) as (book, sheet):
        plain = book.add_format()
        sheet.merge_range("A1:C1", "Title", plain)
        sheet.merge_range("A2:A5", "North", plain)
        sheet.merge_range("C2:D3", "Wide", plain)
        sheet.merge_range("B4:B5", "Tall", plain)
        sheet.write_column("B2", ["a", "b"])
        sheet.write("A3", "hidden under the range")
        sheet.write("B6", "below")
    assert texts_of(path) == {
        1: ["Title"],
        2: ["North", "a", "Wide"],
        3: ["North", "b", "Wide"],
        4: ["North", "Tall"],
        6: ["", "below"],
    }


def test_merged_ranges_are_found_wherever_a_chunk_ends(path, monkeypatch):
    fake = '<![CDATA[</sheetData><mergeCell ref="A1:B2"/>]]>'
    rows = f'<row>{ONE}<c t="inlineStr"><is><t>{fake}</t></is></c></row><row><c r="B2"><v>2</v></c></row>'
    with_sheet_xml(path, rows, '<mergeCells><mergeCell ref="A1:A2"/></mergeCells>')
    for size in range(3, 40):
        monkeypatch.setattr(archive, "CHUNK_BYTES", size)
        assert texts_of(path)[2] == ["1", "2"]


def test_hidden_rows_are_read_and_a_sheet_is_chosen_only_when_it_is_the_only_one(path):
    def save(*, with_second):
        with new_workbook(path) as (book, sheet):
            sheet.write_column("A1", ["a", "b"])
            sheet.set_row(1, options={"hidden": True})
            book.add_worksheet("Empty").write_blank("A1", None, book.add_format({"bold": True}))
            hidden = book.add_worksheet("Lists")
            hidden.write("A1", "c")
            hidden.hide()
            if with_second:
                book.add_worksheet("Q2").write("A1", "d")

    save(with_second=False)
    assert texts_of(path) == {1: ["a"], 2: ["b"]}
    assert texts_of(path, "lists") == {1: ["c"]}
    save(with_second=True)
    assert texts_of(path, "Q2") == {1: ["d"]}
    with pytest.raises(RequestError, match=r"2 sheets with data: 'Data', 'Q2'.*--sheet"):
        texts_of(path)
    with pytest.raises(RequestError, match=r"no sheet 'Q3'\. Its sheets are 'Data', 'Empty', 'Lists', 'Q2'"):
        texts_of(path, "Q3")


@pytest.mark.parametrize("prefix", ["", "x:"])
def test_each_way_to_store_a_cell_is_read(path, prefix):
    strings = "<si><r><t>東</t></r><r><t>京</t></r><rPh><t>トウキョウ</t></rPh></si><si><t/></si>"
    cells = [
        '<c t="s"><v>0</v></c>',
        '<c t="s"><v>1</v></c>',
        '<c t="inlineStr"><is>\n<t>a_x000D_&amp;_xD83D__xDE00__x005F_x0041_</t>\n</is></c>',
        '<c t="str"><f>""</f><v></v></c>',
        '<c t="d"><v>2024-02-01T12:00:00Z</v></c>',
        '<c r="G1"><v>1E-3</v></c>',
    ]
    with_sheet_xml(path, f"<row>{''.join(cells)}</row><row/><row>{ONE}</row>", strings=strings)
    xml = re.sub("<(/?)", rf"<\1{prefix}", parts_of(path)[SHEET].decode())
    replace_parts(path, {SHEET: xml.replace("xmlns", f'xmlns:x="{MAIN}" xmlns')})
    assert texts_of(path) == {
        1: ["東京", "", "a\r&😀_x0041_", "", "2024-02-01 12:00:00", "", "0.001"],
        3: ["1"],
    }


def test_the_far_corner_and_a_range_over_the_whole_sheet_cost_nothing(path):
    with_sheet_xml(path, f'<row>{ONE}</row><row r="1048576"><c r="XFD1048576"><v>2</v></c></row>')
    assert {number: len(cells) for number, cells in cells_of(path).items()} == {1: 1, 1_048_576: 16_384}
    with_sheet_xml(path, f"<row>{ONE}</row>" * 2, '<mergeCells><mergeCell ref="A1:XFD1048576"/></mergeCells>')
    assert texts_of(path) == {1: ["1"]}


@pytest.mark.parametrize(
    ("rows", "after", "words"),
    [
        (f'<row r="2000000000">{ONE}</row>', "", "row numbered 2,000,000,000"),
        (f'<row r="2">{ONE}</row><row r="1">{ONE}</row>', "", "row 1 comes after row 2"),
        ('<row><c r="XFE1"/></row>', "", "past Excel's 16,384 columns"),
        ('<row><c r="B1"/><c r="A1"/></row>', "", "out of order"),
        ('<row><c t="s"><v>-1</v></c></row>', "", "missing"),
        (f"<row>{ONE}</row>", '<mergeCell ref="A1:B2"/><mergeCell ref="B1:C2"/>', "overlaps"),
        ("<a>" * 100, "", "nested"),
        ('<row a="{long}"/>', "", "tag of over 4 MB"),
        ("<row>", "", "cannot be read as xlsx"),
    ],
)
def test_a_sheet_that_excel_would_not_open_is_refused(path, rows, after, words):
    with_sheet_xml(path, rows.replace("{long}", "a" * 5_000_000), after)
    with pytest.raises(UnreadableBodyError, match=words):
        texts_of(path)


def test_entities_and_passwords_are_refused(path):
    replace_parts(with_sheet_xml(path, ""), {SHEET: '<!DOCTYPE a [<!ENTITY b "c">]><a>&b;</a>'})
    with pytest.raises(UnreadableBodyError, match="DOCTYPE"):
        texts_of(path)
    path.write_bytes(bytes.fromhex("d0cf11e0a1b11ae1") + bytes(504))
    with pytest.raises(UnreadableBodyError, match="has a password, or is an old"):
        texts_of(path)


@pytest.mark.parametrize(
    ("row", "count", "text_length"),
    [
        pytest.param("<row/>", 1, 50_000_000, id="a zip bomb"),
        pytest.param('<row><c t="s"><v>0</v></c></row>', 1024, 800_000, id="one text many times"),
        pytest.param('<row><c r="XFD1"><v>1</v></c></row>', 10_000, 1, id="wide and empty"),
    ],
)
def test_a_small_file_that_unpacks_to_a_huge_table_is_refused(path, row, count, text_length):
    with_sheet_xml(path, row * count, strings=f"<si><t>{'a' * text_length}</t></si>")
    with pytest.raises(TooLargeError, match=r"in\.xlsx.* unpacks to .* limit"):
        cells_of(path)
