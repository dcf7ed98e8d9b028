"""Input files as rows."""

import csv
import datetime
import io
import itertools
import json
import shutil
import sys
from pathlib import Path

import openpyxl
import pyarrow.parquet
import pytest

from sagegen.errors import RequestError, TooLargeError, UnreadableBodyError
from sagegen.protocol import decode
from sagegen_deploy.tables.formula_guard import guard_row
from sagegen_deploy.tables.rows import Input
from support.bodies import LINES, RECORDS, ROWS, SEMICOLONS, TABLE

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def as_csv(rows):
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue()


def save(name, content):
    """Writes text, or rows in the format that the name says."""
    if isinstance(content, str):
        Path(name).write_text(content, newline="")
    elif name.endswith(".csv"):
        Path(name).write_text(as_csv(content), newline="")
    elif name.endswith(".xlsx"):
        book = openpyxl.Workbook()
        for row in content:
            book.active.append(row)
        book.save(name)
    elif name.endswith(".jsonl"):
        Path(name).write_text(
            "".join(json.dumps(dict(zip(content[0], row, strict=True))) + "\n" for row in content[1:])
        )
    else:
        columns = [list(column) for column in zip(*content[1:], strict=True)]
        pyarrow.parquet.write_table(pyarrow.table(columns, names=content[0]), name)


def read(name, content=None, **flags):
    """Returns a file's rows and its layout."""
    if content is not None:
        save(name, content)
    with Input(Path(name), **flags).checked() as table:
        return list(table.rows()), table.layout


def records(name, content=None, **flags):
    return [row.record for row in read(name, content, **flags)[0]]


def prompts(name, content=None, **flags):
    """Returns each row's prompt, or else its error."""
    return [record.get("error") or record["inputs"] for record in records(name, content, **flags)]


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.jsonl", LINES, RECORDS),
        ("a.JSON", json.dumps(RECORDS, indent=1), RECORDS),
        ("a.json", json.dumps(RECORDS[0], indent=1), RECORDS[:1]),
        ("a", json.dumps(RECORDS), RECORDS),
        ("a.csv", TABLE, ROWS),
        ("a.txt", SEMICOLONS.replace(";", "\t"), ROWS),
        ("a.txt", "Survey\n" + SEMICOLONS.replace(";", "\t"), ROWS),
        ("a.txt", TABLE, ROWS),
        ("a.txt", LINES, RECORDS),
        ("a.txt", "inputs\nOne\n", [{"inputs": "One"}]),
        ("a.txt", "Prompt, id\nOne, 1\n", [{"inputs": "One", "id": "1"}]),
        ("a.txt", '"One", two\n\n[three]\n', [{"inputs": '"One", two'}, {"inputs": "[three]"}]),
    ],
)
def test_a_files_format_comes_from_its_name_or_its_start(name, text, expected):
    assert records(name, text) == expected


@pytest.mark.parametrize("name", ["a.txt", "a"])
@pytest.mark.parametrize(
    "first",
    [
        "If unsure, ask",
        "Stop, ask",
        "Ask; then answer",
        "List the inputs, outputs",
        '["b", "a"]: sort it',
        '{"a": 1} is what?',
    ],
)
def test_an_ordinary_prompt_does_not_change_a_text_files_type(first, name):
    lines = [first, "Hello, world; hi", '"Quoted"']
    assert records(name, "\n".join(lines)) == [{"inputs": line} for line in lines]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("ask\nWhy?", "--header absent"),
        ("Prompt\nWhy?", "--header absent"),
        ("id\tquestion\n1\tWhy?", "--format text"),
        ("name\tcomment\nAnna\tToo salty", "--format text"),
        ("name,comment\nAnna,Too salty", "--format text"),
    ],
)
def test_a_text_file_that_may_be_a_table_is_refused_until_its_format_is_named(text, words):
    with pytest.raises(UnreadableBodyError, match=words):
        records("a.txt", text)
    assert [record["inputs"] for record in records("a.txt", text, format="text")] == text.split("\n")


READERS = {
    "a request": lambda rows, header: [
        record["inputs"]
        for record in decode(as_csv(rows), f"text/csv; header={header}" if header else "text/csv")
    ],
    "CSV": lambda rows, header: prompts("a.csv", rows, header=header),
    "a workbook": lambda rows, header: prompts("a.xlsx", rows, header=header),
    "a column of CSV": lambda rows, header: prompts("a.csv", rows, header=header, column="inputs"),
    "a column of a workbook": lambda rows, header: prompts("a.xlsx", rows, header=header, column="inputs"),
}
HEADER, ONE, TWO = ["id", "inputs"], ["1", "One"], ["2", "Two"]


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize(
    "rows",
    [
        [["March"], HEADER, ONE, TWO],
        [["March", "March"], ["By Anna"], [], [" ID", "Inputs "], ONE, [], TWO],
        [["Saved:", "1 May"], [], [*HEADER, "top_k", "seed"], ONE, TWO],
        [HEADER, ONE, HEADER, TWO],
        [["March"], ["inputs"], ["One"], ["inputs"], ["Two"]],
    ],
)
def test_every_reader_leaves_out_the_same_rows(reader, rows):
    assert READERS[reader](rows, None) == ["One", "Two"]


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize(
    ("rows", "number"),
    [
        ([["0", "Zero"], HEADER, ONE, TWO], "2"),
        ([["0", "Zero"], [], HEADER, ONE, TWO], "3"),
        ([["Minus one"], ["Zero"], [], ["inputs"], ["One"], ["Two"]], "4"),
        ([["Inputs"], HEADER, ONE, TWO], "2"),
        ([["Keys", "inputs"], HEADER, ONE, TWO], "2"),
    ],
)
def test_no_reader_leaves_out_rows_that_may_be_data_until_it_is_told_to(reader, rows, number):
    with pytest.raises(UnreadableBodyError, match=f"header={number} .*--header {number}"):
        READERS[reader](rows, None)
    assert READERS[reader](rows, number) == ["One", "Two"]


@pytest.mark.parametrize("reader", READERS)
def test_every_reader_refuses_joined_tables_whose_columns_differ(reader):
    with pytest.raises(UnreadableBodyError, match="Line 3 looks like a header whose columns differ"):
        READERS[reader]([HEADER, ONE, HEADER[::-1], TWO[::-1]], None)


@pytest.mark.parametrize("name", ["a.csv", "a.xlsx"])
def test_a_single_column_keeps_its_heading_once_that_is_settled(name):
    save(name, [["Customer feedback"], ["Too salty"]])
    with pytest.raises(UnreadableBodyError, match=r"'Customer feedback' may be a header.*--header present"):
        read(name)
    assert prompts(name, header="absent") == ["Customer feedback", "Too salty"]
    (row,), _ = read(name, header="present", carries=True)
    assert (row.record, row.carried) == ({"inputs": "Too salty"}, {"Customer feedback": "Too salty"})


def test_parquet_needs_no_word_about_its_header():
    rows, _ = read("a.parquet", [["Comment"], ["Comment"], [None], ["Good"]])
    assert [(row.number, row.record["inputs"]) for row in rows] == [(1, "Comment"), (2, ""), (3, "Good")]


def test_the_layout_and_the_rows_numbers_are_the_files_own(caplog):
    Path("a.csv").write_text('March\n\nid;"Long\nbody"\n1;"a\nb"\n\n2;c\n', encoding="utf-8-sig")
    rows, layout = read("a.csv", column="long body")
    assert [(row.number, row.record["inputs"]) for row in rows] == [(5, "a\nb"), (8, "c")]
    assert (layout.separator, layout.byte_order_mark, layout.header_row) == (";", True, 3)
    assert caplog.messages == ["Left out the title above the header in row 3: 'March'"]


@pytest.mark.parametrize("name", ["a.csv", "a.xlsx", "a.parquet"])
def test_no_column_is_lost_to_its_heading(name):
    headings = ["note", "", "note", "note (2)", "Body", "body", "column 2", ""]
    (row,), layout = read(name, [headings, list("abcdefgh")], column="body")
    assert row.record["inputs"] == "f" and list(row.carried.values()) == list("abcdefgh")
    assert (layout.columns, layout.headings) == (tuple(row.carried), tuple(headings))
    for unclear in ("note", "BODY"):
        with pytest.raises(UnreadableBodyError, match=f"two '{unclear}' columns"):
            read(name, column=unclear)


def test_a_row_that_a_separator_cut_fails_and_keeps_its_cells():
    rows, _ = read("a.csv", "id,body,note\n1,a,\n2,Hello, world,\n3,b,c,d\n4,e,\n5,f\n", column="body")
    assert ["more cells than the header" in row.record.get("error", "") for row in rows] == [0, 1, 1, 0, 0]
    assert rows[2].carried == {"id": "3", "body": "b", "note": "c", "column 4": "d"}
    assert prompts("a.csv", "id,body,note\n1,a,x,\n2,b,y,\n", column="body") == ["a", "b"]


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_a_list_of_messages_is_a_chat_and_no_other_list_or_object_is_a_prompt(name):
    save(name, [["chat", "tags", "author"], [CHAT, ["a"], {"name": "Anna"}]])
    assert prompts(name, column="chat") == prompts(name, template="{chat}") == [CHAT]
    for template in ("Sum up: {chat}", "{tags}", "By {author}"):
        with pytest.raises(RequestError, match=r"holds a (chat|list or an object)"):
            read(name, template=template)


def test_a_workbook_prompts_with_what_its_sheet_shows():
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    sheet = book.create_sheet("Data")
    for row in (
        ["inputs", "top_p", "id"],
        [2134, 0.15, 7],
        ["=A2", 0.5, 8],
        ["Hi", 0.5, datetime.date(2024, 2, 1)],
    ):
        sheet.append(row)
    sheet["A2"].number_format = "00000"
    sheet["B2"].number_format = "0%"
    book.save("a.xlsx")
    (first, formula, _), layout = read("a.xlsx", template="{inputs} at {top_p}", sheet="data")
    assert first.record["inputs"] == "02134 at 15%" and layout.sheet == "Data"
    assert first.carried == {"inputs": "02134", "top_p": "15%", "id": 7}
    assert "A3" in formula.record["error"]
    assert prompts("a.xlsx", column="id", sheet="Data")[1] == "8"
    first, formula, _ = records("a.xlsx", sheet="Data")
    assert first == {"inputs": "02134", "top_p": 0.15, "id": 7} and "A3" in formula["error"]
    with pytest.raises(RequestError, match="--sheet"):
        read("a.csv", TABLE, sheet="Data")


def test_a_second_pass_sees_the_values_that_the_first_one_guarded():
    cells = {"phone": "+44 20 7946 0000", "generated_text": "=1+1"}
    written = guard_row(cells, verbatim=())
    assert written["generated_text"] == "'=1+1"
    save("a.csv", [list(written), list(written.values())])
    assert prompts("a.csv", template="{phone} {generated_text}") == ["+44 20 7946 0000 =1+1"]


def test_a_file_that_is_saved_again_during_the_run_gives_the_rows_that_were_checked():
    save("a.csv", [["body"], *([f"Row {number} " * 20] for number in range(1500))])
    with Input(Path("a.csv"), column="body").checked() as table:
        rows = table.rows()
        first = next(rows)
        save("a.csv", [["body"], ["New"]])
        assert [row.carried["body"].split()[1] for row in (first, *rows)] == list(map(str, range(1500)))
    assert not table.snapshot.exists()


def test_a_file_that_grows_while_it_is_copied_is_refused(monkeypatch):
    def copy_then_grow(source, copy, real=shutil.copyfileobj):
        real(source, copy)
        save("a.csv", TABLE + "3,More\n")

    monkeypatch.setattr(shutil, "copyfileobj", copy_then_grow)
    with pytest.raises(RequestError, match="changed while it was read"):
        read("a.csv", TABLE)


def wide(width):
    return [["body", *(["note"] * (width - 1))], ["Hi", *(['"x" '] * (width - 1))]]


def test_the_work_grows_in_line_with_the_columns():
    def steps(width):
        save("a.csv", wide(width))
        counter = itertools.count()

        def count(frame, event, argument):
            next(counter)

        sys.setprofile(count)
        try:
            (row,), _ = read("a.csv", column="body")
        finally:
            sys.setprofile(None)
        assert list(row.carried.values()) == wide(width)[1]
        return next(counter)

    assert steps(4000) < 11 * steps(400)


def test_a_file_has_as_many_columns_as_excel_and_no_more():
    assert prompts("a.csv", wide(16_384), column="body") == ["Hi"]
    for rows in (wide(16_385), [row[::-1] for row in wide(20_000)]):
        with pytest.raises(UnreadableBodyError, match="more than 16,384 columns"):
            read("a.csv", rows, column="body")


@pytest.mark.parametrize(
    ("name", "start", "unit"),
    [
        ("a.jsonl", "", '{"inputs": "好🙂a"}\r\n'),
        ("a.json", "[", '{"inputs": "好🙂a"}, '),
        ("a.csv", "inputs\r\n", "好🙂a\r\n"),
        ("a.txt", "", "好🙂a\r\n"),
    ],
)
def test_a_file_is_read_only_as_far_as_its_rows_are_taken(name, start, unit):
    Path(name).write_bytes(start.encode() + unit.encode() * 50_000 + b"\xff")
    rows = itertools.islice(Input(Path(name)).rows(), 15_000)
    assert [row.record for row in rows] == [{"inputs": "好🙂a"}] * 15_000


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
def test_a_line_without_an_end_is_refused(name):
    with pytest.raises(TooLargeError, match="Line 1"):
        read(name, "x" * 7_000_000)


@pytest.mark.parametrize("name", ["a.csv", "a.xlsx"])
@pytest.mark.parametrize("first", ["id", ""])
def test_a_value_that_spells_a_heading_is_no_header(name, first):
    rows = [[first, "type", "text"], ["1", "text", "Hello there"], ["2", "image", "A cat"]]
    assert prompts(name, rows, column="text") == ["Hello there", "A cat"]


@pytest.mark.parametrize("upper", [["Keys", "Keys", "text"], ["text", "Keys", ""], ["Keys", "text", "More"]])
def test_a_header_of_two_rows_is_refused_with_both_numbers(upper):
    with pytest.raises(UnreadableBodyError, match="--header 1 or --header 2"):
        read("a.csv", [upper, ["id", "text", "type"], ["1", "Hi", "a"]], column="text")


def test_a_row_like_a_header_is_data_once_the_header_is_certain():
    rows = [["name", "type", "description"], ["id", "int", "A key"], ["name", "text", "Description"]]
    with pytest.raises(UnreadableBodyError, match="--header 1"):
        read("a.csv", rows, column="description")
    assert prompts("a.csv", column="description", header="1") == ["A key", "Description"]
    assert prompts("a.parquet", rows, column="description") == ["A key", "Description"]


def test_a_cell_is_carried_as_it_is_written():
    rows, _ = read("a.csv", 'code,note\r\n    return x, a \r\n\tfoo(),"b\r\nc"\r\n"d\re",\r\n', column="code")
    assert [row.record["inputs"] for row in rows] == ["    return x", "\tfoo()", "d\ne"]
    cells = [list(row.carried.values()) for row in rows]
    assert cells == [["    return x", " a "], ["\tfoo()", "b\r\nc"], ["d\re", ""]]


def test_a_merged_cell_fills_each_of_its_columns_that_has_a_heading():
    book = openpyxl.Workbook()
    for row in (["Title"], ["a", "b", None, "c"], ["Wide"], [None, None, None, "x"]):
        book.active.append(row)
    for cells in ("A1:D1", "B2:C2", "A3:C4"):
        book.active.merge_cells(cells)
    book.save("a.xlsx")
    rows, _ = read("a.xlsx", template="{a} {b}")
    assert [row.record["inputs"] for row in rows] == ["Wide Wide"] * 2
    assert list(rows[1].carried.values()) == ["Wide", "Wide", None, "x"]


def test_excels_unicode_text_of_one_column_is_a_table():
    Path("a.txt").write_text('Customer feedback\n"Good, but slow"\nBad\n', encoding="utf-16")
    with pytest.raises(UnreadableBodyError, match="--header present"):
        read("a.txt")
    assert prompts("a.txt", header="present") == ["Good, but slow", "Bad"]
    assert len(prompts("a.txt", format="text")) == 3


@pytest.mark.parametrize("column", [None, "inputs"])
def test_a_chat_in_parquet_may_hold_its_text_as_bytes(column):
    table = pyarrow.table({"inputs": [[{"role": b"user", "content": "Grüß dich".encode()}]]})
    pyarrow.parquet.write_table(table, "a.parquet")
    [record] = records("a.parquet", column=column)
    assert record["inputs"] == [{"role": "user", "content": "Grüß dich"}]
