"""What `sagegen generate` writes for a table, and what it leaves alone."""

import csv
import datetime
import io
import json
import tempfile
from itertools import pairwise
from pathlib import Path

import openpyxl
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sagegen.hooks import HookedModel
from sagegen_deploy.tables.output import Output
from sagegen_deploy.tables.rows import Input
from support.checkpoints import model, put
from support.mishaps import MAIN, run

SCRIPT = """
from pathlib import Path

def model_fn(folder):
    return "a model of its own"

def predict_fn(data, model):
    if data["inputs"] == "long":
        return [{"generated_text": "ab" * 20_000}]
    if data["inputs"].startswith("save "):
        Path(data["inputs"][5:]).write_text("theirs")
    return [{"generated_text": data["inputs"]}]
"""
ECHO = ("generate", "model", "--code=code")
CELLS = ["+44 20 7946 0000", "=1+1", "'=1+1", "'tis", "''@x", "-a", "-5", "@x", "＝1"]
FORMATS = ["jsonl", "csv", "tsv", "xlsx", "parquet"]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    model(tmp_path / "model")
    put(tmp_path, {"code/inference.py": SCRIPT})
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def as_csv(rows, separator=","):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows(rows)
    return text.getvalue()


def read_csv(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def runs_as_formula(text):
    return text.lstrip()[:1] in tuple("=+-@＝") and text != "-5"


def prompts_of(sagegen, name, column):
    done = sagegen(*ECHO, "--input", name, "--column", column)
    return [json.loads(line)["generated_text"] for line in done.out.splitlines()]


def test_a_csv_files_own_cells_stay_and_the_models_never_run(sagegen, tmp_path):
    put(tmp_path, {"0.csv": as_csv([["n", "body"], *enumerate(CELLS)])})
    for number in range(3):
        assert sagegen(*ECHO, f"--input={number}.csv", "--column=body", "-o", f"{number + 1}.csv").status == 0
    rows = read_csv("3.csv")
    answers = ["input_generated_text", "input_input_generated_text", "generated_text"]
    assert list(rows[0]) == ["n", "body", *answers]
    assert [row["body"] for row in rows] == CELLS
    assert not [row for row in rows for name in answers if runs_as_formula(row[name])]
    for column in ("body", *answers):
        assert prompts_of(sagegen, "3.csv", column) == CELLS


def test_text_from_another_format_never_runs_and_comes_back_as_it_was(sagegen, tmp_path):
    put(tmp_path, {"in.jsonl": "\n".join(json.dumps({"body": cell, "=error": cell}) for cell in CELLS)})
    for source, output in (("in.jsonl", "1.csv"), ("1.csv", "2.csv"), ("2.csv", "3.xlsx")):
        assert sagegen(*ECHO, "--input", source, "--column=body", "-o", output).status == 0
        assert prompts_of(sagegen, output, "body") == CELLS
    for name in ("1.csv", "2.csv"):
        texts = [text for row in read_csv(name) for text in (*row, *row.values())]
        assert not list(filter(runs_as_formula, texts))
    assert "f" not in {cell.data_type for row in openpyxl.load_workbook("3.xlsx").active for cell in row}


TEXTS = st.text("'=+-@ \t\n,;\"a5", max_size=5)


@settings(max_examples=60, deadline=None)
@given(own=TEXTS, answer=TEXTS, custom=TEXTS)
def test_any_text_is_read_back_as_it_was_after_two_passes(own, answer, custom):
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{number}.csv") for number in range(3)]
        with paths[0].open("w", newline="") as file:
            csv.writer(file, quoting=csv.QUOTE_ALL).writerows([["body", "own"], ["x", own]])
        for source, output in pairwise(paths):
            with Input(source, column="body", quoting="present").checked() as table:
                Output(output).save(table, lambda: iter([{"generated_text": answer, "label": custom}]))
        with Input(paths[2], column="body", quoting="present").checked() as table:
            [row] = table.rows()
        [written] = read_csv(paths[2])
    assert written["own"] == row.carried["own"] == own
    for name, text in (("generated_text", answer), ("label", custom)):
        assert row.carried[name] == row.carried[f"input_{name}"] == text
        assert not written[f"input_{name}"].lstrip().startswith(("=", "+", "@"))


@pytest.mark.parametrize(
    ("separator", "saved_as", "written_as", "flags"),
    [
        (",", "utf-8", "utf-8", []),
        (";", "utf-8-sig", "utf-8-sig", []),
        ("\t", "utf-16", "utf-16", []),
        (";", "cp1252", "utf-8-sig", ["--encoding=cp1252"]),
    ],
)
def test_the_output_has_the_inputs_separator_and_mark(
    sagegen, tmp_path, separator, saved_as, written_as, flags
):
    put(tmp_path, {"in.csv": as_csv([["n", "", "body"], ["1,5", "x", "Café"]], separator).encode(saved_as)})
    assert sagegen(*ECHO, "--input=in.csv", "--column=body", "-o", "out.csv", *flags).status == 0
    expected = as_csv([["n", "", "body", "generated_text"], ["1,5", "x", "Café", "Café"]], separator)
    expected = expected.replace(f"1,5{separator}", f'"1,5"{separator}')
    assert (tmp_path / "out.csv").read_bytes() == expected.encode(written_as)


@pytest.mark.parametrize("format", FORMATS)
def test_no_column_is_lost_to_an_answers_name(sagegen, tmp_path, format):
    put(tmp_path, {"in.csv": "body,input_generated_text,generated_text,error\na,b,c,d\n"})
    assert sagegen(*ECHO, "--input=in.csv", "--column=body", "-o", f"out.{format}").status == 0
    with Input(tmp_path / f"out.{format}", column="body").checked() as table:
        [row] = table.rows()
    assert row.carried == {
        "body": "a",
        "input_generated_text": "b",
        "input_input_generated_text": "c",
        "input_error": "d",
        "generated_text": "a",
    }


def test_a_workbook_comes_back_as_a_copy_with_the_answers_added(sagegen, tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes", "=1+1"])
    sheet = book.create_sheet("Orders")
    day = datetime.datetime(2024, 2, 1)
    for row in (["Day", "Zip", "generated_text"], [day, 2134, "old"], [], [day, 10001, "old"]):
        sheet.append(row)
    sheet["B2"].number_format = "00000"
    book.save(tmp_path / "in.xlsx")
    flags = (*ECHO, "--input=in.xlsx", "--column=zip")
    assert "--sheet" in sagegen(*flags).err
    assert sagegen(*flags, "--sheet=Orders", "-o", "out.xlsx").status == 0
    copy = openpyxl.load_workbook(tmp_path / "out.xlsx")
    assert list(copy["Sheet"].values) == [("Notes", "=1+1")]
    assert list(copy["Orders"].values) == [
        ("Day", "Zip", "input_generated_text", "generated_text"),
        (day, 2134, "old", "02134"),
        (None, None, None, None),
        (day, 10001, "old", "10001"),
    ]
    assert copy["Orders"]["B2"].number_format == "00000"
    sagegen(*flags, "--sheet=Orders", "-o", "out.csv")
    assert read_csv("out.csv")[0]["Zip"] == "02134"


def test_a_cell_that_excel_cannot_hold_is_refused_before_the_model_is_looked_for(sagegen, tmp_path):
    put(tmp_path, {"in.csv": f"body,notes\na,b\nc,{'x' * 40_000}\n"})
    done = sagegen("generate", "./missing", "--input=in.csv", "--column=body", "-o", "out.xlsx")
    assert done.status == 1 and "'notes' of record 2 has 40,000 characters" in done.err


def test_an_answer_that_excel_cannot_hold_goes_on_in_the_next_columns(sagegen, tmp_path):
    put(tmp_path, {"in.csv": "n,body\n1,long\n"})
    assert sagegen(*ECHO, "--input=in.csv", "--column=body", "-o", "out.xlsx").status == 0
    _, row = openpyxl.load_workbook(tmp_path / "out.xlsx").active.values
    assert "".join(row[2:-1]) == "ab" * 20_000 and "goes on in" in row[-1]


def test_parquet_holds_the_largest_unsigned_number(sagegen, tmp_path):
    put(tmp_path, {"in.jsonl": json.dumps({"body": "a", "hash": 2**64 - 1})})
    for source, output in (("in.jsonl", "1.parquet"), ("1.parquet", "2.parquet")):
        assert sagegen(*ECHO, "--input", source, "--column=body", "-o", output).status == 0
        assert pyarrow.parquet.read_table(output)["hash"].to_pylist() == [2**64 - 1]


@pytest.mark.parametrize("format", FORMATS)
def test_only_what_sagegen_wrote_is_replaced(sagegen, tmp_path, format):
    output = put(tmp_path, {"in.txt": "Hello\n", f"out.{format}": "theirs"}) / f"out.{format}"
    flags = ("--input=in.txt", "-o", output)
    assert "add --force" in sagegen("generate", "./missing", *flags).err
    assert output.read_text() == "theirs"
    assert sagegen(*ECHO, *flags, "--force").status == 0
    assert sagegen(*ECHO, *flags).status == 0
    edited = output.read_bytes() + b"a reviewer's note"
    output.write_bytes(edited)
    assert sagegen(*ECHO, *flags).status == 1 and output.read_bytes() == edited


def test_a_file_that_appears_during_the_run_is_kept_and_so_are_the_answers(sagegen, tmp_path):
    put(tmp_path, {"in.txt": "save out.csv\n"})
    command = (*ECHO, "--input=in.txt", "-o", "out.csv")
    done = sagegen(*command)
    assert done.status == 1 and "--resume" in done.err and (tmp_path / "out.csv").read_text() == "theirs"
    assert sagegen(*command, "--resume", "--force").status == 0
    assert read_csv("out.csv") == [{"inputs": "save out.csv", "generated_text": "save out.csv"}]


@pytest.mark.parametrize("output", [[], ["-o", "out.csv"]])
def test_too_few_answers_are_no_success(sagegen, tmp_path, monkeypatch, output):
    monkeypatch.setattr(HookedModel, "answer_records", lambda self, records: iter([{"generated_text": "a"}]))
    put(tmp_path, {"in.txt": "one\ntwo\n"})
    done = sagegen(*ECHO, "--input=in.txt", *output)
    assert done.status == 1 and "has 2 records, but 1 answers came" in done.err
    assert not (tmp_path / "out.csv").exists()


NOISY = """
import atexit, ctypes, os, subprocess, sys
print("noise on import")
atexit.register(print, "noise at exit")

def model_fn(folder):
    return "a model of its own"

def predict_fn(data, model):
    print("noise from Python")
    print("noise to the first stdout", file=sys.__stdout__)
    ctypes.CDLL(None).puts(b"noise from C")
    subprocess.run(["echo", "noise from a child"])
    return {"echo": data["inputs"]}
"""


@pytest.mark.parametrize(
    "arguments", [["--input=in.txt"], ["--input=in.txt", "-o", "/dev/stdout"], ["Hello"]]
)
def test_what_a_script_prints_goes_to_stderr(tmp_path, monkeypatch, arguments):
    monkeypatch.chdir(put(tmp_path, {"code/inference.py": NOISY, "in.txt": "Hello\n"}))
    done = run(MAIN, *ECHO, *arguments)
    assert json.loads(done.stdout) == {"echo": "Hello"}
    assert done.stderr.count("noise") == 6


@pytest.mark.parametrize("format", FORMATS)
def test_a_second_pass_sees_what_the_workbook_showed(sagegen, tmp_path, format):
    book = openpyxl.Workbook()
    book.active.append(["zip", "share", "day", "count", "sum"])
    book.active.append([2134, 0.15, datetime.date(2024, 2, 1), 3, 0.1 + 0.2])
    book.active.append([10001, 0.5, datetime.date(2024, 2, 2), 4, 2.5])
    for row in book.active["A2:C3"]:
        for cell, code in zip(row, ["00000", "0%", "d mmm yyyy"], strict=True):
            cell.number_format = code
    book.save(tmp_path / "in.xlsx")
    template = "--template={zip} {share} {day} {count} {sum}"
    assert sagegen(*ECHO, "--input=in.xlsx", template, "-o", f"out.{format}").status == 0
    lines = sagegen(*ECHO, f"--input=out.{format}", template).out.splitlines()
    prompts = [json.loads(line)["generated_text"] for line in lines]
    assert prompts == ["02134 15% 1 Feb 2024 3 0.3", "10001 50% 2 Feb 2024 4 2.5"]
    if format == "parquet":
        assert pyarrow.parquet.read_table("out.parquet")["count"].to_pylist() == [3, 4]


def test_what_a_format_hides_is_carried(sagegen, tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["ratio", "time", "price"])
    book.active.append([3.14159, datetime.datetime(2024, 2, 1, 9, 30), 1234.5])
    for cell, code in zip(book.active[2], ["0.00", "d mmm yyyy", "$#,##0.00"], strict=True):
        cell.number_format = code
    book.save(tmp_path / "in.xlsx")
    line = json.loads(sagegen(*ECHO, "--input=in.xlsx", "--template={ratio} {time}").out)
    assert line == {
        "ratio": 3.14159,
        "time": "2024-02-01 09:30:00",
        "price": "$1,234.50",
        "generated_text": "3.14 1 Feb 2024",
    }


def test_bare_strings_are_carried_and_any_separator_is_quoted(sagegen, tmp_path):
    put(tmp_path, {"in.jsonl": '"x;=cmd"\n'})
    put(tmp_path, {"code/inference.py": SCRIPT.replace('data["inputs"]', "data")})
    assert sagegen(*ECHO, "--input=in.jsonl", "-o", "out.csv").status == 0
    assert Path("out.csv").read_text() == 'inputs,generated_text\n"x;=cmd","x;=cmd"\n'
