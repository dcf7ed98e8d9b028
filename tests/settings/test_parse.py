import re

import pytest

from sagegen.errors import SettingsError
from sagegen.settings import PRESETS, load_settings
from sagegen.settings.parse import KEYS
from support import ROOT

CLEAN = 'format = 1\nquantize = "int8"\nprompt_template = """\nÉcris:\n{prompt}"""\n[parameters]\ntop_k = 5\n'
PAGE = ROOT / "docs/settings.md"


@pytest.fixture
def load(tmp_path):
    def load(content):
        (tmp_path / "sagegen.toml").write_bytes(content.encode() if isinstance(content, str) else content)
        return load_settings(tmp_path, {})

    return load


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        b"\xfe\xff" + CLEAN.encode("utf-16-be"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("quantize", "Quantize").replace("int8", "INT8").replace("[parameters", "[Parameters"),
        CLEAN.replace("top_k = 5", 'top-k = "5"').replace("format = 1", 'format = "1"'),
        CLEAN.replace("format = 1\n", ""),
    ],
    ids=["mark", "utf-16", "utf-16-be", "crlf", "cr", "case", "quoted", "no-format"],
)
def test_the_file_as_people_save_it_means_the_same(load, saved):
    settings = load(saved)
    assert settings.prompt_template == "Écris:\n{prompt}"
    assert settings == load(CLEAN)


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        ("format = 2\nfrom_the_future = true", "is in format 2, .* reads formats up to 1. Upgrade sagegen"),
        ("format = 0", "format must be 1; got 0"),
        ("", "is empty"),
        (CLEAN.encode("cp1252"), "line 4, is not Unicode text. Save the file as UTF-8"),
        ("quantize = “int8”", "line 1.*Use straight quotes"),
        ("quantize = int8", "Text needs quotes"),
        ('tokenizer = "C:\\Users\\me"', "single quotes"),
        pytest.param("threads = " + "9" * 5000, "number too long", id="digits"),
        pytest.param("format = 0x" + "9" * 5000, "number too long", id="hex digits"),
        pytest.param(f'cache_memory = "{"9" * 400} GB"', "write one size", id="size"),
        pytest.param("threads = " + "[" * 2000, "lists too deep", id="lists"),
        pytest.param("config" + ".a" * 100 + " = 1", "lists too deep", id="tables"),
        pytest.param("config" + ".a . 'b'" * 500_000 + " = 1", "lists too deep", id="endless key"),
        ('parameters.grammar = {type = "json", value = {const = 2024-01-01}}', "'const' is a date"),
        ("threads = true", "threads: must be a number"),
        ("threads = 1\nThreads = 2", "'threads' is given twice"),
        ('[parameters]\ntop_k = 1\nquantize = "nf4"', r"quantize is a setting, .* above every \[table\]"),
        ("[sampling]\ntop_k = 1", "as parameters.sampling"),
        ("max_batch = 1", "sagegen.toml: 'max_batch' is not a setting. Did you mean 'max_batch_size'"),
    ],
)
def test_a_wrong_file_is_explained(load, saved, message):
    with pytest.raises(SettingsError, match=message):
        load(saved)


@pytest.mark.parametrize("saved", ["api_key = hunter2", "api_key = ['hunter2']"])
def test_an_error_does_not_show_the_api_key(load, saved):
    with pytest.raises(SettingsError) as caught:
        load(saved)
    assert "hunter2" not in str(caught.value)


def test_the_manual_has_every_setting_and_preset():
    page = PAGE.read_text()
    assert [name for name in (*KEYS, *PRESETS) if not re.search(rf"`\[?{name}\]?`", page)] == []


def test_the_manuals_examples_load(load):
    examples = re.findall(r"```toml\n(.*?)```", PAGE.read_text(), re.DOTALL)
    assert examples
    assert all(load(example) != load("format = 1") for example in examples)
