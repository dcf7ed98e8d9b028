"""Writing a new workbook, and a copy of one with answers. openpyxl reads them back."""

import datetime
import io
import re
from decimal import Decimal

import openpyxl
import pytest
from PIL import Image

from sagegen.errors import RequestError, WriteError
from sagegen_deploy.tables import workbook
from support.workbooks import (
    MAIN,
    SHEET,
    cells_of,
    new_workbook,
    parts_of,
    replace_parts,
    texts_of,
    values_by_openpyxl,
    with_sheet_xml,
)

TEXTS = ["=1+1", "+49 30", "@x", " <b>&amp;\n", "a\x01\r_x0041_", "_x0041\x01", "猫😀", "#N/A", "007"]


@pytest.fixture
def source(tmp_path):
    return tmp_path / "in.xlsx"


def copy_of(source, answers, names=("answer",), header_row=1, renamed=None):
    output = source.with_stem(f"{source.stem}-copy")
    place = {"sheet": "Data", "header_row": header_row, "renamed": renamed or {}}
    workbook.check_copy(source, output, **place)
    workbook.write_copy(source, output, names=names, answers=answers.items(), **place)
    return output


def test_a_copy_keeps_every_other_part_and_cell(tmp_path):
    source = tmp_path / "in.xlsm"
    Image.new("RGB", (2, 2)).save(picture := io.BytesIO(), "png")
    with new_workbook(source) as (book, sheet):
        sheet.write("F1", "A title, further right than the table")
        sheet.write_row("A2", ["zip", "double"], book.add_format({"bold": True}))
        sheet.write("A3", 2134, book.add_format({"num_format": "00000"}))
        sheet.write_formula("B3", "=A3*2", None, 4268)
        sheet.write_blank("C3", None, book.add_format({"italic": True}))
        sheet.write_blank("H3", None, book.add_format({"italic": True}))
        sheet.write_column("A4", ["skipped", "last"])
        sheet.write_comment("A3", "a note")
        sheet.insert_image("J1", "picture.png", {"image_data": picture})
        chart = book.add_chart({"type": "line"})
        chart.add_series({"values": "=Data!$B$3:$B$3"})
        book.add_worksheet("Chart").insert_chart("A1", chart)
        book.add_vba_project(io.BytesIO(b"macros"), is_stream=True)
    output = copy_of(source, {3: ["yes", None], 5: [None, "failed"]}, ["answer", "error"], header_row=2)

    before, after = parts_of(source), parts_of(output)
    assert list(before) == list(after)
    assert [name for name in before if before[name] != after[name]] == [SHEET]
    assert b'<c r="B3"><f>A3*2</f><v>4268</v></c>' in after[SHEET]
    assert list(texts_of(output).values())[1:] == [
        ["zip", "double", "answer", "error"],
        ["02134", "4268", "yes"],
        ["skipped"],
        ["last", "", "", "failed"],
    ]
    sheet = openpyxl.load_workbook(output)["Data"]
    assert sheet["D2"].font.bold and sheet["C3"].font.italic and sheet["H3"].font.italic


def test_the_models_text_stays_text(source):
    with new_workbook(source) as (_, sheet):
        sheet.write_column("A1", range(len(TEXTS) + 1))
    copy = copy_of(source, {number: [text] for number, text in enumerate(TEXTS, 2)}, ["=name"])
    workbook.write_new(source, ["n", "=name"], enumerate(TEXTS))
    for path in (copy, source):
        assert [row[1] for row in texts_of(path).values()] == ["=name", *TEXTS]
        assert {cell.data_type for cell in openpyxl.load_workbook(path).worksheets[0]["B"]} == {"s"}
        assert values_by_openpyxl(path, read_only=True)[1][1] == "=1+1"  # which trusts the stated size


def test_a_filter_takes_in_the_answers_and_hidden_columns_do_not_hide_them(source):
    with new_workbook(source) as (_, sheet):
        sheet.write_column("A1", ["body", "a"])
        sheet.autofilter("A1:A2")
        sheet.set_column("B:XFD", None, None, {"hidden": True})
    output = copy_of(source, {2: ["A"]})
    sheet = openpyxl.load_workbook(output)["Data"]
    assert sheet.auto_filter.ref == "A1:B2"
    assert b"Data!$A$1:$B$2" in parts_of(output)["xl/workbook.xml"]
    assert [(span.min, span.max) for span in sheet.column_dimensions.values() if span.hidden] == [(3, 16_384)]


def test_a_table_takes_in_the_answers_of_two_passes(source):
    with new_workbook(source) as (_, sheet):
        sheet.add_table("A1:B2", {"data": [[1, "a"]], "columns": [{"header": "id"}, {"header": "body"}]})
    second = copy_of(copy_of(source, {2: ["first"]}), {2: ["second"]}, renamed={"answer": "input_answer"})
    header = ["id", "body", "input_answer", "answer"]
    assert values_by_openpyxl(second) == [header, [1, "a", "first", "second"]]
    [table] = openpyxl.load_workbook(second)["Data"].tables.values()
    assert (table.ref, table.autoFilter.ref, table.column_names) == ("A1:D2", "A1:D2", header)
    assert [column.id for column in table.tableColumns] == [1, 2, 3, 4]
    assert b'<tableColumns count="4">' in parts_of(second)["xl/tables/table1.xml"]


def test_answers_stand_clear_of_merged_ranges_and_a_merged_header_is_renamed(source):
    with new_workbook(source) as (book, sheet):
        sheet.merge_range("A1:A2", "answer", book.add_format())
        sheet.write("B2", "body")
        sheet.merge_range("B3:C3", "wide", book.add_format())
    output = copy_of(source, {3: ["A"]}, header_row=2, renamed={"answer": "old"})
    assert texts_of(output) == {1: ["old"], 2: ["old", "body", "", "answer"], 3: ["", "wide", "", "A"]}


def test_a_sheet_with_prefixes_and_no_cell_names_is_copied(source):
    rows = '<row><c><v>1</v></c><c/><c/></row>\n<row spans="1:1"> <c><v>2</v></c> <extLst/></row>'
    xml = re.sub("<(/?)", r"<\1x:", parts_of(with_sheet_xml(source, rows))[SHEET].decode())
    replace_parts(source, {SHEET: xml.replace(f'xmlns="{MAIN}"', f'xmlns:x="{MAIN}"')})
    output = copy_of(source, {2: ["é"]})
    assert texts_of(output) == {1: ["1", "answer"], 2: ["2", "é"]}
    assert b"</x:c><x:extLst/></x:row>" in parts_of(output)[SHEET]


def test_what_would_spoil_a_copy_is_refused_before_the_run(source):
    def refusal(output=source, **renamed):
        with pytest.raises(RequestError) as caught:
            workbook.check_copy(source, output, sheet="Data", header_row=1, renamed=renamed)
        return str(caught.value)

    with new_workbook(source) as (book, sheet):
        sheet.add_table("A1:A2", {"name": "Reviews", "columns": [{"header": "error"}]})
        sheet.write_formula("B1", '="answer"', None, "answer")
        book.add_worksheet().write("A1", "=COUNTA(Reviews[error])")
    assert "must end in .xlsx" in refusal(source.with_suffix(".xlsm"))
    assert "a formula refers to the column" in refusal(error="input_error")
    assert "The header in B1 is a formula" in refusal(answer="input_answer")
    with_sheet_xml(source, '<row><c r="XFD1"><v>1</v></c></row>')
    assert "no room" in refusal()


def test_an_answer_for_a_row_that_is_not_there_is_not_dropped(source):
    with pytest.raises(WriteError, match="no row 5"):
        copy_of(with_sheet_xml(source, "<row><c><v>1</v></c></row>"), {5: ["A"]})


def test_a_new_workbook_keeps_types_and_writes_as_text_what_excel_would_change(source):
    moment = datetime.datetime(2024, 2, 1, 18, 5)
    kept = [1, -0.25, 1e20, True, None, moment, moment.time(), datetime.timedelta(hours=36)]
    as_text = {
        2**64 - 1: "18446744073709551615",
        Decimal("0.12345678901234567"): "0.12345678901234567",
        float("inf"): "inf",
        datetime.date(1850, 1, 2): "1850-01-02",
        moment.replace(tzinfo=datetime.UTC): "2024-02-01 18:05:00+00:00",
        ("a", 1): '["a",1]',
        "\ud800": "\\ud800",
    }
    workbook.write_new(source, list("abcdefgh"), [kept, list(as_text), [moment.date(), Decimal("1.50")]])
    assert values_by_openpyxl(source)[1:3] == [kept, [*as_text.values(), None]]
    assert cells_of(source)[4] == [(moment.date(), "2024-02-01", None), (1.5, "1.5", None)]


def test_a_text_that_no_cell_holds_is_known_beforehand_and_never_cut(source):
    assert workbook.misfit("a" * 32_767) is None
    assert "40,000 characters" in workbook.misfit("a" * 40_000)
    assert "32,768 characters" in workbook.misfit("😀" * 16_384)
    with pytest.raises(WriteError, match="cell A2 has 40,000 characters"):
        workbook.write_new(source, ["a"], [["a" * 40_000]])


def test_a_sheet_with_no_header_gets_none(source):
    output = copy_of(with_sheet_xml(source, "<row><c><v>1</v></c></row>"), {1: ["A"]}, header_row=0)
    assert texts_of(output) == {1: ["1", "A"]}
