"""The setting `task`: where it comes from, what it refuses, and what it does to a prompt."""

import runpy
import sys

import pytest

import sagegen
from sagegen.errors import LoadError, SettingsError
from sagegen.hooks import HookedModel
from sagegen.settings import load_settings
from sagegen.sources import locate
from sagegen_deploy.bundle import plan
from support import ROOT, T5
from support.checkpoints import put

TEXT = "one two three four five six seven eight nine ten"
TASKS = {"task_specific_params": {"summarization": {"prefix": "summarize: ", "max_length": 7}}}
SCRIPT = """
import sagegen

def model_fn(model_dir):
    return sagegen.load(model_dir, task="translation")

def predict_fn(data, translator):
    return translator(data["text"], max_length=4, num_beams=1)[0]["translation_text"]
"""


@pytest.fixture(scope="module")
def plain():
    """A real model, since a tiny one's answer hardly depends on its prompt."""
    with sagegen.load(T5, parameters={"max_length": 7}) as model:
        yield model


@pytest.fixture(scope="module")
def summarizer():
    with sagegen.load(T5, task="summarization", config=TASKS) as model:
        yield model


def test_the_variable_lies_between_the_file_and_sagegens_own(tmp_path, monkeypatch):
    put(tmp_path, {"sagegen.toml": 'task = "translation"'})
    for name, value, task in [
        ("HF_TASK", " ", "translation"),
        ("HF_TASK", "translation_eng_Latn_to_deu_Latn\r", "translation_eng_Latn_to_deu_Latn"),
        ("SAGEGEN_TASK", "summarization", "summarization"),
    ]:
        monkeypatch.setenv(name, value)
        assert load_settings(tmp_path, {}).task == task
    assert load_settings(tmp_path, {"task": ""}).task is None


def test_a_task_that_cannot_be_served_is_refused_at_start(tiny_t5, tiny_llama, monkeypatch):
    for task, hint in [
        ("sumarization", "mean 'summarization'"),
        ("translation_en_de", "translation_xx_to_yy"),
    ]:
        monkeypatch.setenv("HF_TASK", task)
        for start in (sagegen.load, plan):
            with pytest.raises(SettingsError, match=f"HF_TASK.*'{task}'.*{hint}"):
                start(tiny_t5)
    with pytest.raises(SettingsError, match="needs a seq2seq model"):
        sagegen.load(tiny_llama, task="summarization")
    for config in ({"task_specific_params": {"summarization": 5}}, {"prefix": 5}):
        with pytest.raises(LoadError, match=f"{next(iter(config))}.* must .*5"):
            sagegen.load(tiny_t5, task="summarization", config=config)


def test_text_generation_asks_for_nothing(plain):
    with sagegen.load(T5, task="text-generation", config=TASKS | {"prefix": "no: "}) as model:
        assert model(TEXT, max_length=7) == plain(TEXT)


def test_every_shape_gets_the_prefix_and_the_defaults(summarizer, plain):
    text, chat = plain.generate(f"summarize: {TEXT}"), [{"role": "user", "content": TEXT}]
    assert text != plain.generate(TEXT)
    assert summarizer.generate(TEXT) == summarizer.generate(chat) == "".join(summarizer.stream(TEXT)) == text
    assert summarizer.answer({"ask": TEXT})["answer"] == text
    assert summarizer.answer({"messages": chat})["choices"][0]["message"]["content"] == text
    [line] = summarizer.answer([{"id": 1, "inputs": TEXT}])
    assert (line["id"], line["summary_text"]) == (1, text)


def test_a_cut_spares_the_prefix(summarizer, plain):
    assert summarizer.generate(TEXT, truncate=7) == plain.generate("summarize: eight nine ten")
    with pytest.raises(sagegen.RequestError, match="no room"):
        summarizer.generate(TEXT, truncate=3)


def test_the_settings_beat_the_tasks_defaults(plain):
    settings = {"prompt_template": "tl;dr: {prompt}", "parameters": {"max_new_tokens": 9}}
    with sagegen.load(T5, task="summarization", config=TASKS, **settings) as model:
        assert model.generate(TEXT) == plain.generate(f"tl;dr: {TEXT}", max_new_tokens=9)


def test_what_a_pipeline_passed_over_gets_a_warning(tiny_t5):
    with sagegen.load(tiny_t5, task="translation_en_to_de") as model:

        def details(**parameters):
            return model(TEXT, details=True, **parameters)[0]["details"]

        assert "warnings" not in details(src_lang="en", tgt_lang="de")
        greedy, sampled = details(temperature=2), details(temperature=2, do_sample=True)
        assert greedy["seed"] is None and "need do_sample" in greedy["warnings"][0]
        assert sampled["seed"] is not None and "warnings" not in sampled


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"tgt_lang": "de"}, "tgt_lang 'de': the task is summarization"),
        ({"truncation": "longest"}, "truncation: must be true, false or one of longest_first"),
        ({"generate_parameters": [4]}, "generate_parameters: must be an object"),
        ({"generate_parameters": {"num_beam": 4}}, "Did you mean 'num_beams'"),
        ({"generate_parameters": {"num_beams": 4}, "num_beams": 2}, "given twice"),
        ({"return_tensors": True}, "return_tensors: True is not supported"),
    ],
)
def test_bad_parameters_are_named(summarizer, parameters, message):
    with pytest.raises(sagegen.RequestError, match=message):
        summarizer(TEXT, **parameters)


def test_the_handler_reads_the_variable_and_a_script_overrules_it(plain, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TASK", "summarization")
    monkeypatch.setattr("sys.path", list(sys.path))
    snapshot = str(locate(T5).root)
    summary, german = (
        plain.generate(f"{prefix}: {TEXT}", max_length=4, num_beams=1)
        for prefix in ("summarize", "translate English to German")
    )
    handler = runpy.run_path(str(ROOT / "code/handler.py"))["EndpointHandler"](snapshot)
    with handler.model:
        assert handler({"inputs": TEXT, "parameters": {"max_length": 4, "num_beams": 1}}) == [
            {"summary_text": summary}
        ]
    with HookedModel(T5, code=put(tmp_path, {"inference.py": SCRIPT})) as model:
        assert model.invoke({"text": TEXT}) == german
