"""Which prompts `sagegen generate` sends through the model's chat template."""

import json

import pytest

import sagegen as library
from sagegen.protocol.user_message import as_chat_if_plain
from sagegen_deploy.targets import RemoteModel
from support.checkpoints import put
from support.server import running_server

SHORT = "--set=parameters.max_new_tokens=5"
FULL = "--set=parameters.return_full_text=true"
FOR_TEXT = """
def predict_fn(data, model):
    return model.answer(data | {"inputs": f"Say: {data['inputs']}"})
"""


@pytest.fixture(scope="module")
def answers(tiny_llama):
    with library.load(tiny_llama, parameters={"max_new_tokens": 5}) as model:
        texts = {
            "chat": model.generate([{"role": "user", "content": "Hello"}]),
            "raw": "Hello" + model.generate("Hello"),
            "script": "Say: Hello" + model.generate("Say: Hello"),
        }
    assert not texts["raw"].endswith(texts["chat"])
    texts["whole chat"] = [
        {"role": "user", "content": "Hello"},
        {"role": "assistant", "content": texts["chat"]},
    ]
    return texts


@pytest.mark.parametrize(
    ("name", "text", "flags", "expected"),
    [
        ("in.txt", "Hello\n", [], "chat"),
        ("in.csv", "id,inputs\n1,Hello\n", [], "chat"),
        ("in.jsonl", '{"body": "Hello"}\n', ["--column=body"], "chat"),
        ("in.txt", "Hello\n", ["--raw"], "raw"),
        ("in.jsonl", '{"inputs": "Hello"}\n', [], "chat"),
        ("in.jsonl", '"Hello"\n', [], "chat"),
        ("in.jsonl", '{"Inputs": "Hello"}\n', [], "chat"),
        ("in.jsonl", '{"inputs": "Hello"}\n', ["--raw"], "raw"),
        ("in.txt", "Hello\n", [FULL], "raw"),
        ("in.csv", "body\nHello\n", ["--column=body", FULL], "raw"),
        ("in.txt", "Hello\n", ["--chat", FULL], "whole chat"),
        ("in.jsonl", '{"inputs": "Hello"}\n', ["--chat"], "chat"),
        ("in.txt", "Hello\n", ["--code=code"], "script"),
    ],
)
def test_a_files_prompts(sagegen, tiny_llama, tmp_path, answers, name, text, flags, expected):
    put(tmp_path, {name: text, "code/inference.py": FOR_TEXT})
    done = sagegen("generate", tiny_llama, "--input", name, SHORT, *flags)
    assert json.loads(done.out)["generated_text"] == answers[expected]


@pytest.mark.parametrize(
    ("record", "is_chat"),
    [
        ({"inputs": "<|im_start|>user\nHi<|im_end|>"}, False),
        ({"inputs": "[INST] Hi [/INST]"}, False),
        ({"inputs": "Once upon", "return_full_text": "TRUE"}, False),
        ({"inputs": "A cell's <|im_end|>", "parameters": {"split_special_tokens": True}}, True),
        ({"inputs": "Once upon", "return_full_text": "1"}, False),
        ({"inputs": "<s>[INST] Hi [/INST]"}, False),
        ({"inputs": "What does [INST] mean?"}, True),
        ({"inputs": "Was <s>$9</s>"}, True),
    ],
)
def test_a_prompt_that_is_formatted_or_to_be_continued_is_left(record, is_chat):
    assert isinstance(as_chat_if_plain(record)["inputs"], list) == is_chat


@pytest.mark.integration
def test_a_server_without_a_template_or_with_a_hook_for_text_gets_no_chats(tiny_llama, tiny_t5, tmp_path):
    code = put(tmp_path, {"inference.py": FOR_TEXT})
    for model, script in ((tiny_t5, None), (tiny_llama, code)):
        with running_server(model, code=script) as url:
            assert not RemoteModel(url, {}, None, None).takes_chats()


def test_other_forms_of_a_plain_prompt_get_the_template(sagegen, tiny_llama, tmp_path, answers):
    lines = '{"prompt": "Hello", "temperature": 0}\n{"inputs": ["Hello", "Hello"]}\n'
    put(tmp_path, {"in.csv": "id,ask\n1,Hello\n", "in.jsonl": lines})
    for flags in ([], ["--chat"]):
        done = sagegen("generate", tiny_llama, "--input=in.csv", SHORT, *flags)
        assert json.loads(done.out) == {"id": "1", "answer": answers["chat"]}
    prompt, several = map(
        json.loads, sagegen("generate", tiny_llama, "--input=in.jsonl", SHORT).out.splitlines()
    )
    assert prompt["choices"][0]["message"]["content"] == answers["chat"]
    assert several["results"] == [[{"generated_text": answers["chat"]}]] * 2
