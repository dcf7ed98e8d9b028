"""Text that a tokenizer loses is refused, or named in a warning."""

import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from sagegen import RequestError
from sagegen.settings import Settings
from sagegen.text.prompts import Prompts
from sagegen.text.vocabulary import Vocabulary

ENGLISH = "Please read this review with care, and say whether its writer liked the product. " * 3
CHINESE = "这个产品太棒了"


def warnings_of(vocabulary, prompt, variables=(), **settings):
    prompts = Prompts(vocabulary, Settings(**settings))
    return prompts.encode(prompt, 9999, "refuse", variables=dict(variables)).warnings


def small(model, normalizer=None, **special):
    backend = Tokenizer(model)
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    if normalizer:
        backend.normalizer = normalizer
    return Vocabulary(PreTrainedTokenizerFast(tokenizer_object=backend, **special))


def letters(text):
    return models.BPE({letter: number for number, letter in enumerate(text)}, [])


@pytest.mark.parametrize(
    ("prompt", "template", "words"),
    [
        (CHINESE, None, "the prompt: its tokenizer loses 7 of its 7 letters.*'这', '个'"),
        (CHINESE, ENGLISH + "{prompt}", "loses 7 of its 7 letters"),
        ("Good", CHINESE + "{prompt}", "the prompt's template"),
        ([{"role": "system", "content": ENGLISH}, {"role": "user", "content": CHINESE}], None, "message 2"),
        ("👍", ENGLISH + "{prompt}", "all of its characters: '👍'"),
        ("abcdefgh 好", None, "1 of its 9 letters"),
    ],
)
def test_a_large_loss_is_refused_whatever_surrounds_it(vocabularies, prompt, template, words):
    with pytest.raises(RequestError, match=words):
        warnings_of(vocabularies["t5"], prompt, prompt_template=template)


def test_a_prefix_hides_no_loss(vocabularies):
    with pytest.raises(RequestError, match="7 of its 7 letters"):
        Prompts(vocabularies["t5"], Settings(), ENGLISH).encode(CHINESE, 999, "refuse")


@pytest.mark.parametrize(
    ("kind", "prompt", "number", "listed"),
    [
        ("t5", "Keep the dose < 5 mg", "1 character", "'<'"),
        ("t5", "abcdefghi 好", "1 character", "'好'"),
        ("t5", "a {b} {c} 🙂", "5 characters", "'{', '}', '🙂'"),
        ("t5", "Dvořák wrote for orchestra", "1 character", "'ř'"),
        ("t5", "Dvor\u030cák wrote for orchestra", "1 character", "'ř'"),
        ("t5", "a bell\x07", "1 character", r"'\x07'"),  # by the normalizer
        ("t5", [{"role": "user", "content": "a </s>"}], "1 character", "'<'"),
        ("bytes", "end\x04", "1 character", r"'\x04'"),  # SmolLM2 lacks this byte, and an unknown token
    ],
)
def test_a_small_loss_is_named(vocabularies, kind, prompt, number, listed):
    expected = f"The model did not see {number} of the prompt, lost in its tokenizer: {listed}."
    assert warnings_of(vocabularies[kind], prompt) == (expected,)


@pytest.mark.parametrize(
    "text",
    [
        "a\n\n\tb  c\u00a0d\u3000e\r\n",
        "\ufeff\ufb01ne \uff21\uff22 x\u00b2 wait\u2026",
        "cafe\u0301 co\u200bop",
        "The <extra_id_0> and the <unk></s>",
    ],
)
def test_harmless_changes_give_no_warning(vocabularies, text):
    assert warnings_of(vocabularies["t5"], text) == ()
    [warning] = warnings_of(vocabularies["t5"], text + " ~")
    assert warning.endswith("1 character of the prompt, lost in its tokenizer: '~'.")


def test_a_number_that_the_tokenizer_flattens_is_named(vocabularies):
    text = "Add 10⁶ cells to each of the 5² dishes."
    [warning] = warnings_of(vocabularies["t5"], text)
    assert "'10⁶' as '106', '5²' as '52'" in warning
    assert "'1½' as" in warnings_of(vocabularies["t5"], "Take 1½ tablets with some water.")[0]
    assert warnings_of(vocabularies["bytes"], text) == ()


def test_a_tokenizer_with_no_unknown_token_loses_letters_too():
    vocabulary = small(letters("abc"))
    assert warnings_of(vocabulary, "abc " * 9 + "x")[0].endswith("'x'.")
    with pytest.raises(RequestError, match=r"loses 3 of its 3 letters"):
        warnings_of(vocabulary, "xyz")


def test_a_normalizer_may_change_case_but_the_accents_that_it_strips_are_named():
    vocabulary = small(letters("acef"), normalizers.BertNormalizer())
    assert warnings_of(vocabulary, "CAFE") == ()
    assert warnings_of(vocabulary, "café")[0].endswith("'\u0301'.")


def test_a_whole_word_that_becomes_unknown_is_lost():
    vocabulary = small(models.WordPiece({"[UNK]": 0, "a": 1, "##a": 2}), unk_token="[UNK]")
    with pytest.raises(RequestError, match="loses 5 of its 8 letters"):
        warnings_of(vocabulary, "aaa aaaax")


def test_an_end_token_that_stands_for_unknown_letters_is_a_loss():
    model = models.BPE({"</s>": 0, "a": 1}, [], unk_token="</s>")
    with pytest.raises(RequestError, match="loses 1 of its 2 letters"):
        warnings_of(small(model, unk_token="</s>", eos_token="</s>"), "ax</s>")


def test_what_a_cut_takes_is_not_judged(vocabularies):
    prompt = Prompts(vocabularies["t5"], Settings()).encode(f"Good day {CHINESE}", 3, "keep_start")
    assert len(prompt.warnings) == 1 and "was cut" in prompt.warnings[0]


def test_tools_that_the_model_cannot_read_are_refused(vocabularies):
    tools = [{"type": "function", "function": {"name": "a", "description": CHINESE}}]
    with pytest.raises(RequestError, match="the request's tools"):
        warnings_of(vocabularies["t5"], [{"role": "user", "content": ENGLISH}], {"tools": tools})


def test_ordinary_text_is_tokenized_once_and_never_decoded(vocabularies, monkeypatch):
    vocabulary, calls = vocabularies["bytes"], []
    prompts = Prompts(vocabulary, Settings())
    prompts.encode(CHINESE, 999, "refuse")
    encode = vocabulary.encode
    monkeypatch.setattr(vocabulary, "encode", lambda texts: calls.append(texts) or encode(texts))
    monkeypatch.setattr(vocabulary, "decode", calls.append)
    prompts.encode(ENGLISH + CHINESE, 999, "refuse")
    assert calls == [[ENGLISH + CHINESE]]


@pytest.fixture(scope="module")
def prompts(vocabularies):
    return {kind: Prompts(vocabulary, Settings()) for kind, vocabulary in vocabularies.items()}


@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.sampled_from(["llama2", "slow"]), st.text(min_size=1))
def test_a_tokenizer_that_spells_every_byte_loses_nothing(prompts, kind, text):
    assert prompts[kind].encode("a" + text.replace("▁", ""), 9999, "refuse").warnings == ()


@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.characters(categories=["L", "N", "P", "S"], max_codepoint=0x2500))
def test_t5_warns_of_just_the_characters_that_become_unknown(vocabularies, prompts, character):
    prompt = prompts["t5"].encode(f"{ENGLISH} {unicodedata.normalize('NFC', character)}", 999, "refuse")
    assert bool(prompt.warnings) == (vocabularies["t5"].unknown in prompt.tokens)
