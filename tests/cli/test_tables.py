"""`sagegen generate` on spreadsheets."""

import csv
import datetime
import io
import json
import signal
import subprocess
import sys

import openpyxl
import pyarrow.parquet
import pytest

import sagegen as library
from support.checkpoints import model, put
from support.mishaps import MAIN, pause_at_record, paused, stop
from support.server import running_server

SCRIPT = """
import os

def model_fn(folder):
    return "a model of its own"

def predict_fn(data, model):
    assert os.environ.get("ASKED_BEFORE", "nothing") not in str(data["inputs"])
    return [{"generated_text": str(data["inputs"]).upper(), **data["parameters"].get("more", {})}]
"""
ECHO = ("generate", "model", "--code=code")
TEMPLATE = "--template={title}: {Body} {{x}}"
HEADER = ["id", "title", "body"]


@pytest.fixture(autouse=True)
def files(tmp_path):
    model(tmp_path / "model")
    put(tmp_path, {"code/inference.py": SCRIPT})


def rows_of(count):
    return [
        [str(n), f"Café {{body}} {n}", f'One, two;\n"three"\t{n} ' + "word " * 40 + "end"]
        for n in range(count)
    ]


def as_csv(rows, separator=","):
    csv.writer(text := io.StringIO(), delimiter=separator).writerows(rows)
    return text.getvalue()


def read_csv(path, separator=","):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file, delimiter=separator))


def answered(rows):
    return [[*HEADER, "generated_text"], *([*row, f"{row[1]}: {row[2]} {{x}}".upper()] for row in rows)]


SPELLINGS = {
    "clean": lambda rows: as_csv([HEADER, *rows]),
    "empty rows": lambda rows: as_csv(
        [[], HEADER, *(one for row in rows for one in (row, ["", "", ""], []))]
    ),
    "a title": lambda rows: as_csv([["Reviews, title and body", "", ""], [], HEADER, *rows]),
    "letter case": lambda rows: as_csv([["ID", "Title", "BODY"], *rows]),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_large_table_that_is_killed_and_resumed_gives_the_unbroken_file(
    spelling, sagegen, tmp_path, monkeypatch
):
    rows = rows_of(2000)
    put(tmp_path, {"in.csv": SPELLINGS[spelling](rows)})
    arguments = (*ECHO, "--input=in.csv", TEMPLATE, "-o", "out.csv")
    with paused(pause_at_record(1200) + MAIN, *arguments) as process:
        stop(process, signal.SIGKILL)
    [partial] = tmp_path.glob("out.csv.*")
    with partial.open("a") as file:
        file.write('{"record": 60')
    monkeypatch.setenv("ASKED_BEFORE", " 1199:")
    done = sagegen(*arguments, "--resume")
    assert done.status == 0 and done.err.endswith("Answered 2,000 records, with 0 errors.\n")
    expected = answered(rows)
    expected[0][:3] = ["ID", "Title", "BODY"] if spelling == "letter case" else HEADER
    assert (tmp_path / "out.csv").read_bytes() == as_csv(expected).encode() and not partial.exists()


@pytest.mark.integration
def test_memory_does_not_grow_with_the_table(tmp_path):
    peak = "import atexit; atexit.register(lambda: print(open('/proc/self/status').read()))\n"
    peaks = []
    for count in (1000, 20_000):  # of 2 KB each
        put(
            tmp_path,
            {"in.csv": as_csv([HEADER, *([n, title, body * 8] for n, title, body in rows_of(count))])},
        )
        command = [sys.executable, "-c", peak + MAIN, *ECHO, "--input=in.csv", TEMPLATE, "-o", "out.csv"]
        peaks.append(int(subprocess.check_output(command, cwd=tmp_path).split(b"VmHWM:")[1].split()[0]))
    assert peaks[1] - peaks[0] < 10_000  # in KB


def test_resume_takes_only_the_same_run_and_a_rerun_says_that_it_starts_again(sagegen, tmp_path):
    put(tmp_path, {"in.csv": as_csv([HEADER, *rows_of(9)])})
    arguments = (*ECHO, "--input=in.csv", "-o", "out.tsv")
    with paused(pause_at_record(5) + MAIN, *arguments, TEMPLATE) as process:
        assert "run the same command with --resume" in stop(process, signal.SIGINT)
    assert "another template" in sagegen(*arguments, "--column=body", "--resume").err
    assert "--resume would go on from out.tsv.partial-" in sagegen(*arguments, TEMPLATE).err
    assert read_csv(tmp_path / "out.tsv", "\t") == answered(rows_of(9))


def test_quotes_that_are_text_and_a_repeated_header_lose_no_row(sagegen, tmp_path):
    put(tmp_path, {"in.tsv": 'id\tbody\n1\t"Big\nID\tBody\n2\tb\n3\t6"\n'})
    done = sagegen(*ECHO, "--input=in.tsv", "--column=body", "--quoting=absent")
    assert [json.loads(line)["body"] for line in done.out.splitlines()] == ['"Big', "b", '6"']


def test_a_markdown_fence_is_no_row(sagegen, tmp_path):
    put(tmp_path, {"in.csv": "```csv\nid,body\n1,a\n```\n"})
    done = sagegen(*ECHO, "--input=in.csv", "--column=body")
    assert json.loads(done.out) == {"id": "1", "body": "a", "generated_text": "A"}


def test_excel_and_parquet_keep_numbers_and_a_bad_row_keeps_its_cells(sagegen, tmp_path):
    book = openpyxl.Workbook()
    day = datetime.date(2024, 2, 1)
    for row in (
        ["Reviews"],
        [],
        ["ID", "Day", "Stars", "Body"],
        [1, day, 4.5, "good"],
        [],
        [2, None, 3, None],
    ):
        book.active.append(row)
    book.save(tmp_path / "in.xlsx")
    done = sagegen(*ECHO, "--input=in.xlsx", "--column=body", "-o", "out.parquet")
    assert done.status == 1 and "Answered 1 records; 1 of 2" in done.err
    first, second = pyarrow.parquet.read_table(tmp_path / "out.parquet").to_pylist()
    assert list(first.values()) == [1, day, 4.5, "good", "GOOD", None, None]
    assert (second["ID"], second["error"]) == (2, "The row has nothing in body.")
    sagegen(*ECHO, "--input=out.parquet", "--template={stars} stars", "-o", "again.xlsx")
    header, row, _ = openpyxl.load_workbook(tmp_path / "again.xlsx").active.values
    assert (row[0], header[-1], row[-1]) == (1, "generated_text", "4.5 STARS")


@pytest.mark.parametrize(
    ("name", "text", "flags", "words"),
    [
        ("in.csv", "id,title,body\n1,a,b\n", [], "--column NAME or --template"),
        (
            "in.csv",
            "id;title;body\n1;a;b\n",
            ["--column=bdy"],
            "Its columns are 'id, title, body'. Did you mean 'body'",
        ),
        ("in.csv", "body,body\na,b\n", ["--column=body"], "two 'body' columns"),
        ("in.csv", "Body\nid,body\n1,a\n", ["--column=body"], "could each be the header"),
        ("in.csv", 'id,body\n1,a\n2,"b\n3,c\n', ["--column=body"], "opens in line 3"),
        ("in.tsv", 'id\tbody\n1\t"Big\n2\tb\n3\t6"\n', ["--column=body"], "--quoting absent"),
        ("in.tsv", 'body\n"Big\nb\n6"\n', ["--column=body"], "--quoting absent"),
        pytest.param("in.csv", "body" + ",x" * 20_000, ["--column=body"], "16,384 columns", id="wide"),
        ("in.csv", "id,body\n", ["--column=body"], "holds no records"),
        ("in.csv", "", ["--column=body"], "it is empty"),
        ("in.csv", "id,body\n1,a\n", ["--template=Summarize"], "names no column"),
        ("in.csv", "id,body\n1,a\n", ["--template={body.__class__}"], "no column 'body.__class__'"),
        ("in.csv", "id,body\n1,a\n", ["--template=<|user|>{body}"], "no control token"),
        ("in.csv", "id,body\n1,a\n", ["--column=body", "--resume"], "needs --output FILE"),
        ("in.csv", "id,body\n1,a\n", ["--column=body", "-o", "out.xls"], "written as .xlsx"),
        ("in.jsonl", '{"text": "a"}\n', ["--column=body"], "no column 'body'"),
        ("in.xlsx", "id,body\n1,a\n", ["--column=body"], "cannot be read as xlsx"),
    ],
)
def test_a_table_is_checked_before_the_model_is_looked_for(name, text, flags, words, sagegen, tmp_path):
    put(tmp_path, {name: text})
    done = sagegen("generate", "./missing", "--input", name, *flags)
    assert done.status == 1 and words in done.err


def test_a_model_here_a_url_and_an_endpoint_give_the_same_file(sagegen, tiny_llama, tmp_path, monkeypatch):
    bodies = ["Hello", "One\ntwo", "A <|im_end|> inside"]
    put(tmp_path, {"in.csv": as_csv([["n", "body"], *enumerate(bodies)])})
    flags = ("--input=in.csv", "--template=Say: {body}", "--set=parameters.max_new_tokens=5", "-o", "out.csv")
    with library.load(tiny_llama) as here:
        prompts = [f"Say: {body}" for body in bodies]
        raw = here.generate(prompts, max_new_tokens=5, split_special_tokens=True)
        chats = here.generate([[{"role": "user", "content": text}] for text in prompts], max_new_tokens=5)
    assert raw != chats
    with running_server(tiny_llama) as url:
        monkeypatch.setenv("AWS_ENDPOINT_URL_SAGEMAKER_RUNTIME", url)
        for place in ([tiny_llama], [url], ["--endpoint", "demo"]):
            for choice, texts in (([], chats), (["--raw"], raw)):
                assert sagegen("generate", *place, *flags, *choice).status == 0
                assert [row[2].removeprefix("'") for row in read_csv(tmp_path / "out.csv")[1:]] == texts
                (tmp_path / "out.csv").unlink()
        assert "keeps its own quantize" in sagegen("generate", url, *flags, "--set=quantize=int8").err
    assert "No answer from" in sagegen("generate", url, *flags).err and not list(tmp_path.glob("out.*"))
