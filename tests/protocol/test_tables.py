"""CSV and TSV as spreadsheets save them."""

import pytest

from sagegen.protocol import decode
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
        f"Questions for March;\n;\n{SEMICOLONS};\n\n".replace("inputs", "Inputs ").encode("cp1252"),
        SEMICOLONS.replace(";", "\t").encode("utf-16"),
    ],
)
@pytest.mark.parametrize("content_type", ["text/csv", "text/tab-separated-values"])
def test_a_spreadsheets_table_reads_as_the_clean_one(body, content_type):
    assert decode(body, content_type) == ROWS


@pytest.mark.parametrize(
    ("text", "prompts"),
    [
        ('One; two\n"Three, four"\n\nFive\n', ["One; two", "Three, four", "Five"]),
        (
            'inputs\nOne, two\n"Hello" she said\n"kept "\n padded \n',
            ["One, two", '"Hello" she said', "kept ", "padded"],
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
    assert "Line 4 has 'x' in column 4" in wide["error"]
