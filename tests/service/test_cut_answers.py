"""An answer that a limit cut says so, unless its user set that limit."""

import json
import shutil
import warnings

import pytest

import sagegen
from support import SMOL, tiny

CHAT = [{"role": "user", "content": "Hi"}]
SCHEMA = {"type": "object", "properties": {"customer": {"const": "Anna Berg"}}, "required": ["customer"]}
JSON = {"type": "json", "value": SCHEMA | {"additionalProperties": False}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A model that never ends an answer."""
    folder = tiny.save(tmp_path_factory.mktemp("endless"), "llama", max_position_embeddings=600)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 2, "min_new_tokens": 600}))
    return folder


@pytest.fixture(scope="module")
def model(folder):
    with sagegen.load(folder) as model:
        yield model


def test_the_default_length_is_named_in_every_shape_and_stream(model):
    told = {
        "truncated": True,
        "warnings": ["The answer was cut at the default length of 256 tokens. Set max_new_tokens."],
    }
    *_, last_token = model.answer({"inputs": "Hi", "stream": True})
    *earlier, last_chunk = model.answer({"prompt": "Hi", "stream": True})
    for answer in (
        model.answer({"inputs": "Hi"})[0],
        model.answer({"inputs": "Hi", "details": True})[0],
        model.answer({"ask": "Hi"}),
        model.answer({"prompt": "Hi"})["choices"][0],
        model.answer([{"inputs": "Hi"}])[0],
        last_token,
        last_chunk["choices"][0],
    ):
        assert told.items() <= answer.items()
    assert not any("truncated" in chunk["choices"][0] for chunk in earlier)


def test_a_chat_runs_to_the_window_and_says_that_it_met_it(model):
    answer = model.answer({"messages": CHAT})
    assert answer["usage"]["total_tokens"] == 600
    assert answer["choices"][0]["truncated"]
    assert "the model's window of 600 tokens" in answer["choices"][0]["warnings"][0]


@pytest.mark.parametrize("length", [{"max_new_tokens": 5}, {"max_length": 7}])
def test_a_length_that_the_user_set_is_no_fault(model, folder, length):
    assert model.answer({"inputs": "Hi", **length})[0].keys() == {"generated_text"}
    with sagegen.load(folder, parameters=length) as own:
        assert own.answer({"inputs": "Hi"})[0].keys() == {"generated_text"}


def test_the_length_of_a_preset_or_of_the_model_is_not_the_users(folder, tmp_path):
    with sagegen.load(folder, preset="instruct") as model:
        assert "512 tokens" in model.answer({"inputs": "Hi"})[0]["warnings"][0]
    shutil.copytree(folder, tmp_path / "short")
    (tmp_path / "short/generation_config.json").write_text('{"max_new_tokens": 3, "min_new_tokens": 3}')
    with sagegen.load(tmp_path / "short") as model:
        assert "3 tokens" in model.answer({"inputs": "Hi"})[0]["warnings"][0]


def test_a_users_max_length_that_the_prompt_fills_is_refused(folder):
    with sagegen.load(folder, parameters={"max_length": 12}) as model:
        assert model.answer({"inputs": "Hi"})[0].keys() == {"generated_text"}
        with pytest.raises(sagegen.RequestError, match=r"parameters\.max_length is 12"):
            model.answer({"inputs": " a" * 20})


def test_a_users_length_that_the_window_lowers_is_a_cut(folder):
    with sagegen.load(folder, parameters={"max_new_tokens": 50}) as model:
        [answer] = model.answer({"inputs": " a" * 590})
    assert "cut at 10 tokens" in answer["warnings"][0]


@pytest.mark.parametrize("beams", [1, 2])
def test_json_that_any_length_cuts_is_truncated_and_whole_json_is_not(model, beams):
    body = {"ask": "Hi", "grammar": JSON, "min_new_tokens": 0, "num_beams": beams, "details": True}
    whole = model.answer(body)
    assert json.loads(whole["answer"]) == {"customer": "Anna Berg"} and "truncated" not in whole
    assert "before its grammar was complete" in model.answer(body | {"max_new_tokens": 3})["warnings"][0]
    assert "stop string" in model.answer(body | {"stop": "Berg"})["warnings"][0]
    if beams == 1:  # only the end token is missing
        just = model.answer(body | {"max_new_tokens": whole["details"]["generated_tokens"] - 1})
        assert just["answer"] == whole["answer"] and "truncated" not in just


def test_a_time_out_is_a_cut_also_with_details(model):
    [answer] = model.answer({"inputs": "Hi", "max_time": 1e-9, "details": True})
    assert answer["truncated"] and "time ran out" in answer["warnings"][0]


def test_python_warns_each_time_at_the_callers_line(model):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model.generate("Hi")
        model.generate(["Hi", "Ho"])
        "".join(model.stream("Hi"))
        model.generate("Hi", max_new_tokens=3)
    assert [(one.category, one.filename) for one in caught] == [(sagegen.AnswerWarning, __file__)] * 3


def test_a_cut_prompt_is_told_in_the_answer_and_not_in_the_log(model, caplog):
    answer = model.answer({"prompt": " a" * 50, "truncate": 8, "max_tokens": 1})["choices"][0]
    assert "50 tokens" in answer["warnings"][0] and "truncated" not in answer
    assert not caplog.text


@pytest.mark.integration
def test_a_real_chat_ends_at_its_turn_although_the_config_lists_only_the_bases_end():
    question = [{"role": "user", "content": "Explain step by step how to bake bread."}]
    with sagegen.load(SMOL, config={"eos_token_id": 0}) as model:
        [answer] = model.answer({"inputs": question, "details": True, "return_full_text": False})
    assert answer["details"]["tokens"][-1]["id"] == 2
    assert answer["details"]["generated_tokens"] > 256 and "truncated" not in answer
