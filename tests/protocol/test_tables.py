"""CSV and TSV as spreadsheets save them."""

import csv
import io
import logging
import re
import string

import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

from sagegen.errors import UnreadableBodyError
from sagegen.parameters import normalize_key
from sagegen.protocol import decode
from sagegen.protocol.media import CSV, TSV
from support.bodies import ROWS, SEMICOLONS, TABLE


@pytest.mark.parametrize(
    "body",
    [
        TABLE.encode(),
        TABLE.replace("\n", "\r\n").encode("utf-8-sig"),
        TABLE.replace("id,inputs", '"ID ", Inputs ').encode(),
        TABLE.replace("id,inputs", ",prompt").encode(),
        f"```csv\n{TABLE}```\n".encode(),
        TABLE.replace("\n2,", "\nid,inputs\n2,").encode(),
        pytest.param(TABLE.encode() + b",\r\n" * 1_000_000, id="a million empty rows"),
        f"sep=;\n{SEMICOLONS}".encode(),
        f"Questions for March;\n;\n{SEMICOLONS};\n\n".replace("inputs", "Inputs ").encode(),
        SEMICOLONS.replace(";", "\t").encode("utf-16"),
    ],
)
@pytest.mark.parametrize("content_type", ["text/csv", "text/tab-separated-values"])
def test_a_spreadsheets_table_reads_as_the_clean_one(body, content_type):
    assert decode(body, content_type) == ROWS


@pytest.mark.parametrize(
    ("text", "prompts"),
    [
        ('"Only, one"\n\n', ["Only, one"]),
        ('"' + "Line\n" * 40 + '"', ["Line\n" * 40]),
        (
            'inputs\nOne, two\n"Hello" she said\n"kept "\n padded \n',
            ["One, two", '"Hello" she said', "kept ", " padded"],
        ),
        ("My prompts\ninputs\nOne\n", ["One"]),
    ],
)
def test_a_single_column(text, prompts):
    assert decode(text, "text/csv") == [{"inputs": prompt} for prompt in prompts]


def test_other_columns_are_parameters():
    table = "ask;Temperature;Max new tokens\na;0,7;\nb;;2.000\nc;1;5;x\n"
    good, thousands, wide = decode(table, "text/csv")
    assert good == {"ask": "a", "temperature": "0.7"}
    assert "may be 2 or thousands" in thousands["error"]
    assert "Line 4 has more cells than the header, and ends in 'x'" in wide["error"]


def prompts_of(records):
    return [record["inputs"] for record in records]


@pytest.mark.parametrize(
    ("text", "prompts"),
    [
        ("inputs\nExplain this\n```\n```python\n```\n", ["Explain this", "```", "```python", "```"]),
        ("id,inputs\n1,```\n", ["```"]),
        ("```csv\ninputs\n```\nOne\n```\n", ["```", "One"]),
        ("inputs\nprompt\nask\n;\n", ["prompt", "ask", ";"]),
        ('"One\nid,inputs\ntwo"\n', ["One\nid,inputs\ntwo"]),
        ('inputs\n"say ""a"" \nb" \n', ['say "a" \nb']),
        ('inputs\n"One\n"\n",two"\n', ["One\n", ",two"]),
        ("| id | inputs |\n|---|:--|\n| 1 | One |\n| 2 | --- |\n", ["One", "---"]),
        ("Survey\n\nPrompt\nOne\n", ["One"]),
    ],
)
def test_a_row_that_looks_like_something_else_is_kept(text, prompts):
    assert prompts_of(decode(text, CSV)) == prompts


@pytest.mark.parametrize(
    "text",
    [
        "Define hello\nprompt\nDefine world", "Define hello\n\nask\n\nDefine world", "text\nHello\nWorld",
        "Question\nWhy?", "a\n;\nask\nb", "Customer review\nToo salty",
        "Frage\nWer bist du?\nWie spät ist es?", "id:inputs\n1:Hello", "body\nOne day\nTwo days",
        "Define hello\nDefine cat\n\nprompt\nDefine world", "Comment\nToo salty", "Customer feedback\nGood",
        "What would you ask the speaker?\nWhy now?\nWho pays?", "Be kind\nIf unsure; ask\nBe brief",
        "意见\n太咸了", pytest.param("Comment" + "\n" * 40 + "Good", id="far apart"),
    ],
)  # fmt: skip
def test_a_row_that_may_be_a_header_is_refused_until_that_is_settled(text):
    with pytest.raises(UnreadableBodyError, match=r"may be a header.*header=absent.*--header absent"):
        decode(text, CSV)
    rows = [row for row in text.split("\n") if row]
    assert prompts_of(decode(text, f"{CSV}; header=absent")) == rows
    assert prompts_of(decode(text, f"{CSV}; Header=Present")) == rows[1:]


def test_a_lone_header_that_comes_again_may_be_a_prompt():
    text = "prompt\nOne\nprompt\n"
    assert "Line 3 may be the header again" in decode(text, CSV)[1]["error"]
    assert prompts_of(decode(text, f"{CSV}; header=present")) == ["One", "prompt"]


def test_no_text_of_a_table_reaches_the_log(caplog):
    caplog.set_level(logging.DEBUG)
    assert prompts_of(decode("Layoffs in March\ninputs\nOne\ninputs\nTwo\n", CSV)) == ["One", "Two"]
    assert not caplog.records


def test_a_request_with_too_many_columns_is_refused():
    with pytest.raises(UnreadableBodyError, match="more than 256 columns"):
        decode("inputs," + ",".join(map(str, range(256))) + "\nHello\n", CSV)


@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize("content_type", [CSV, TSV])
@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("id;question\n1;Hello\n2;\n3;World\n", "several columns"),
        ("Survey\n1;Hello\n2;World\n", "several columns"),
        ("1;Hello\nid;inputs\n2;World\n", "Line 2 may be a header"),
    ],
)
def test_columns_are_never_taken_for_prompts_nor_rows_for_a_title(text, words, separator, content_type):
    with pytest.raises(UnreadableBodyError, match=words):
        decode(text.replace(";", separator), content_type)


@pytest.mark.parametrize(
    "text",
    [
        'id\tinputs\n1\t"Hello\n2\tWorld\n3\tA nail of 6"\n',
        'inputs\tid\n"Hello\t1\nWorld\nA nail of 6"\t3\n',
        'inputs\n"Hello\nWorld\nA nail of 6"\n',
        'inputs\tmax_new_tokens\n"Hello\nWorld\nA nail of 6"\n',
    ],
)
def test_stray_quotes_do_not_join_the_rows_of_a_tsv(text):
    with pytest.raises(UnreadableBodyError, match=r"quote in line 2.*quoting=absent.*--quoting absent"):
        decode(text, TSV)
    assert prompts_of(decode(text, f"{TSV}; quoting=absent")) == ['"Hello', "World", 'A nail of 6"']
    assert len(decode(text, f"{TSV}; quoting=present")) == 1


PIECES = [
    *"ab1,;\t|:\"'\\ \n",
    "\r\n",
    '"',
    "Hello there",
    "prompt",
    "ask",
    "text",
    "id",
    "```",
    "```csv",
    "é",
]
CELLS = st.lists(st.sampled_from(PIECES) | st.sampled_from(string.punctuation), min_size=1, max_size=4).map(
    "".join
)


@settings(max_examples=600, derandomize=True, deadline=None, database=None)
@example(
    [("1", '"a'), ("2", "b"), ("3", '6"')], ["id", "inputs"], "excel-tab", None, csv.QUOTE_NONE, "\n", False
)
@given(
    rows=st.lists(
        st.tuples(CELLS, CELLS).filter(lambda row: all(map(str.strip, row))), min_size=1, max_size=5
    ),
    columns=st.sampled_from([["id", "inputs"], ["prompt", "id"], ["inputs"], ["prompt"], ["Comment"], []]),
    dialect=st.sampled_from(sorted(csv.list_dialects())),
    separator=st.sampled_from([None, *",;\t|"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC, csv.QUOTE_NONE]),
    line_end=st.sampled_from(["\r\n", "\n", "\r"]),
    settled=st.booleans(),
)
def test_what_csv_writes_is_read_row_for_row_or_refused(
    rows, columns, dialect, separator, quoting, line_end, settled
):
    has_known_header = columns not in ([], ["Comment"])
    if not (has_known_header and separator):  # only such a header shows another
        separator = csv.get_dialect(dialect).delimiter
    names = ["id" if column == "id" else "inputs" for column in columns or ["inputs"]]
    rows = [row[: len(names)] for row in rows]
    style = {"delimiter": separator, "quoting": quoting, "lineterminator": line_end}
    if unquoted := quoting == csv.QUOTE_NONE:
        rows = [[" ".join(cell.replace(separator, "x").split()) for cell in row] for row in rows]
        style["quotechar"] = None
    table = [*filter(None, [columns]), *map(list, rows)]
    csv.writer(file := io.StringIO(newline=""), dialect, **style).writerows(table)
    # csv leaves some line ends unquoted, and then cannot read its own table.
    assume(list(csv.reader(io.StringIO(file.getvalue(), newline=""), dialect, **style)) == table)
    assume(len(columns) < 2 or {*columns} not in ({*map(normalize_key, row)} for row in rows))  # joined files
    assume(columns != ["inputs"] or ["inputs"] not in rows)
    # With no flag, quotes mean what RFC 4180 says, and a first row of `prompt` is the header.
    settled |= unquoted and '"' in file.getvalue()
    settled |= not columns and bool({"prompt", "ask"} & {*re.split(r"\W", rows[0][0])})
    content_type = TSV if separator == "\t" else CSV
    expected = [[cell.replace("\r\n", "\n").strip() for cell in row] for row in rows]

    def read(options):
        records = decode(file.getvalue().encode(), content_type + options)
        for record in records:
            if "error" in record:
                raise UnreadableBodyError(record["error"])
        return [[record[name].strip() for name in names] for record in records]

    if not settled:
        try:
            assert read("") == expected
            return
        except UnreadableBodyError as error:
            # A refusal must name a flag, and only a table that shows too little of itself may need one.
            assert re.search("--(header|quoting|column)", str(error))
            assert len(columns) < 2 or separator == "\t" or any("prompt" in row for row in expected)
    header = "1" if columns else "absent"
    assert read(f"; header={header}; quoting={'absent' if unquoted else 'present'}") == expected


@pytest.mark.parametrize(
    ("text", "record"),
    [
        ("id,inputs,top_k\n 1 ,    return x , 5\n", {"id": "1", "inputs": "    return x", "top_k": "5"}),
        ("inputs\n\tfoo()\n", {"inputs": "\tfoo()"}),
        ("id, inputs\n1,   Hello\n", {"id": "1", "inputs": "Hello"}),
        ('id,inputs\n1, "Hello, world"\n', {"id": "1", "inputs": "Hello, world"}),
    ],
)
def test_a_prompt_keeps_its_indentation_unless_its_heading_is_padded(text, record):
    assert decode(text, CSV) == [record]


@pytest.mark.parametrize("header", ["present", "1"])
def test_a_header_of_one_cell_makes_one_column(header):
    text = "Comment\nGood, but slow\nBad\n"
    with pytest.raises(UnreadableBodyError, match="--header present"):
        decode(text, CSV)
    assert prompts_of(decode(text, f"{CSV}; header={header}")) == ["Good, but slow", "Bad"]


@pytest.mark.parametrize("in_batch", ["true", "false"])
@pytest.mark.parametrize(
    ("body", "kind"),
    [("inputs\nHi\n", CSV), ('"Hi"\n', "application/jsonlines"), ('["Hi"]', "application/json")],
)
def test_chat_in_the_content_type_makes_chats(monkeypatch, in_batch, body, kind):
    monkeypatch.setenv("SAGEMAKER_BATCH", in_batch)
    assert prompts_of(decode(body, f"{kind}; chat=true")) == [[{"role": "user", "content": "Hi"}]]
