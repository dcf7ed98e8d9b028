"""An answer that was cut short, or that has a warning, says so in its row and in the exit status."""

import csv
import json

import pytest

from support.checkpoints import model, put

# Its prompt is the result to give.
SCRIPT = """
import json
from sagegen.errors import OverloadedError

def model_fn(folder):
    return "a model of its own"

def predict_fn(data, model):
    text = data["inputs"] if isinstance(data["inputs"], str) else data["inputs"][0]["content"]
    if text == "slow":
        raise OverloadedError("The request timed out after 1.0 s with no token; retry later.")
    result = json.loads(text)
    return iter(result["events"]) if "events" in result else result
"""
ECHO = ("generate", "model", "--code=code")
LENGTH = {"truncated": True, "warnings": ["It reached 256 tokens. Raise max_new_tokens."]}
TIMEOUT = {"truncated": True}  # as the first release's servers say it
LOST = {"warnings": ["The tokenizer lost '<'."]}


@pytest.fixture(autouse=True)
def files(tmp_path):
    model(tmp_path / "model")
    put(tmp_path, {"code/inference.py": SCRIPT})


def answer_table(sagegen, tmp_path, prompts):
    put(tmp_path, {"in.jsonl": "\n".join(json.dumps({"body": prompt}) for prompt in prompts)})
    done = sagegen(*ECHO, "--input=in.jsonl", "--column=body", "-o", "out.csv")
    with (tmp_path / "out.csv").open(newline="") as file:
        return done, list(csv.DictReader(file))


@pytest.mark.parametrize(
    ("result", "cause"),
    [
        ([{"generated_text": "so far", **LENGTH}], "Raise max_new_tokens"),
        ([{"generated_text": "so far", **TIMEOUT}], "raise request_timeout"),
        ([{"generated_text": "so far", "details": {"finish_reason": "timeout"}}], "raise request_timeout"),
        ([{"generated_text": "whole"}, {"generated_text": "so far", **LENGTH}], "Raise max_new_tokens"),
        ({"choices": [{"text": "so far", **LENGTH}]}, "Raise max_new_tokens"),
    ],
)
def test_a_cut_answer_is_an_error_that_keeps_its_text(sagegen, tmp_path, result, cause):
    done, [row] = answer_table(sagegen, tmp_path, [json.dumps(result)])
    assert done.status == 1 and cause in done.err.splitlines()[-1]
    assert cause in row["error"] and row["error_type"] == "truncated"
    assert any("so far" in text for name, text in row.items() if name != "body")


def test_a_warning_is_in_its_row_and_counted(sagegen, tmp_path):
    done, rows = answer_table(
        sagegen, tmp_path, [json.dumps({"generated_text": "a", **more}) for more in ({}, LOST)]
    )
    assert [row["warnings"] for row in rows] == ["", "The tokenizer lost '<'."]
    assert done.status == 0 and "1 of 2 records have a warning" in done.err.splitlines()[-1]


def test_a_row_that_keeps_timing_out_fails_alone(sagegen, tmp_path):
    done, rows = answer_table(sagegen, tmp_path, ["slow", json.dumps({"generated_text": "a"})])
    assert done.status == 1 and [row["error_type"] for row in rows] == ["overloaded", ""]


def test_the_engines_time_out_fails_the_row(sagegen, tiny_t5, tmp_path):
    put(tmp_path, {"in.txt": "Hello\n"})
    done = sagegen("generate", tiny_t5, "--input=in.txt", "--set=request_timeout=1e-9")
    assert done.status == 1 and json.loads(done.out)["error_type"] in ("overloaded", "truncated")


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    ("notes", "flags", "status", "words"),
    [
        (LOST, ["--chat"], 0, "Warning: The tokenizer lost"),
        (LENGTH, [], 0, "Warning: It reached 256 tokens"),
        (LENGTH, ["--chat"], 1, "not complete. It reached 256 tokens"),
        (LENGTH, ['--set=parameters.grammar={type="regex", value="a+"}'], 1, "not complete"),
        (TIMEOUT, [], 1, "not complete. The time ran out"),
    ],
)
def test_one_prompt_prints_its_text_and_then_its_warnings(sagegen, streamed, notes, flags, status, words):
    result = [{"generated_text": "so far", **notes}]
    if streamed:
        result = {"events": [{"token": {"text": "so "}}, {"token": {"text": "far"}, **notes}]}
    done = sagegen(*ECHO, json.dumps(result), *flags)
    assert done.status == status and "so far" in done.out and words in done.err
