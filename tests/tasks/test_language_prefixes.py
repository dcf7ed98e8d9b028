"""Languages of T5 and Marian: a request gets the ones that it names, or is refused."""

import io
import json

import pytest
import sentencepiece
import transformers

import sagegen
from sagegen.errors import RequestError, SagegenError, SettingsError
from sagegen.parameters import Parameters
from sagegen.settings import Settings
from sagegen.text.language_codes import find_code
from sagegen.text.languages import languages_for
from sagegen.text.prompts import Prompts
from sagegen.text.vocabulary import Vocabulary
from support import T5

HOUSE = "The house is small."
GERMAN, FRENCH, ROMANIAN = "Das Haus ist klein.", "La maison est petite.", "Casa este mică."


def test_t5_gives_each_language_that_it_has_and_refuses_the_others():
    with sagegen.load(T5, task="translation", cache_memory="32MiB") as model:
        assert model.generate(HOUSE) == model.generate(HOUSE, src_lang="en") == GERMAN
        assert model.generate(HOUSE, tgt_lang="fr") == FRENCH
        assert model.generate([{"role": "user", "content": HOUSE}], tgt_lang="fra_Latn") == FRENCH
        assert model.generate(f"Hello there. {HOUSE}", tgt_lang="fr", truncate=11) == FRENCH
        assert model.generate(HOUSE, src_lang="en", tgt_lang="ro") == ROMANIAN
        for languages in ({"tgt_lang": "es"}, {"src_lang": "fr"}, {"src_lang": "de", "tgt_lang": "en"}):
            with pytest.raises(RequestError, match="It translates from en to de, fr, ro"):
                model.generate(HOUSE, **languages)
        with pytest.raises(RequestError, match="token ids get no prefix"):
            model.answer({"prompt": [37, 629, 1], "tgt_lang": "fr"})


def test_a_task_in_a_language_that_t5_lacks_stops_the_start():
    with pytest.raises(SagegenError, match=r"translation_en_to_es.*from en to de, fr, ro"):
        sagegen.load(T5, task="translation_en_to_es", cache_memory="32MiB")


def marian(folder, source, target, *codes):
    proto = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([HOUSE]), model_writer=proto, model_type="char", minloglevel=2
    )
    (folder / "spm").write_bytes(proto.getvalue())
    pieces = ["</s>", "<unk>", "<pad>", *sorted(set(HOUSE.replace(" ", "▁"))), *(f">>{x}<<" for x in codes)]
    (folder / "vocab.json").write_text(json.dumps({piece: number for number, piece in enumerate(pieces)}))
    files = [str(folder / name) for name in ("spm", "spm", "vocab.json")]
    return Vocabulary(transformers.MarianTokenizer(*files, source_lang=source, target_lang=target))


def prefix_for(vocabulary, task, text=HOUSE, *, prefix="", tables=(), template=None, **languages):
    settings = Settings(task=task, prompt_template=template)
    asked = Parameters(**languages)
    return languages_for(vocabulary, settings, task, prefix, dict(tables)).prefix(text, asked, asked)


def test_marian_with_one_pair_takes_only_that_pair(tmp_path):
    vocabulary = marian(tmp_path, "zho", "eng")
    assert prefix_for(vocabulary, "translation_zh_to_en") == ""
    assert prefix_for(vocabulary, None, src_lang="zh", tgt_lang="en_XX") == ""
    for languages in ({"tgt_lang": "fr"}, {"src_lang": "fr"}):
        with pytest.raises(RequestError, match="It translates from zho to eng"):
            prefix_for(vocabulary, "translation", **languages)
    with pytest.raises(SettingsError, match="It translates from zho to eng"):
        prefix_for(vocabulary, "translation_en_to_zh")
    assert prefix_for(marian(tmp_path, "ROMANCE", "en"), "translation_fr_to_en", src_lang="es") == ""


def test_marian_with_many_targets_gets_the_asked_one_s_code(tmp_path):
    vocabulary = marian(tmp_path, "eng", "roa", "fra", "spa")
    prefix = prefix_for(vocabulary, "translation_en_to_es", tgt_lang="fr")
    tokens = Prompts(vocabulary, Settings()).with_prefix(prefix).encode(HOUSE, 99, "refuse").tokens
    assert tokens == vocabulary.tokenizer(f">>fra<< {HOUSE}")["input_ids"]
    assert prefix_for(vocabulary, "translation_en_to_es") == ">>spa<< "
    assert prefix_for(vocabulary, "translation_en_to_es", f">>fra<< {HOUSE}") == ""
    refused = [
        (HOUSE, {}, "send both.*from eng to fra, spa"),
        (HOUSE, {"tgt_lang": "de"}, "from eng to fra, spa"),
        (f">>deu<< {HOUSE}", {}, "from eng to fra, spa"),
        (f">>fr<< {HOUSE}", {}, "not the model's code for 'fra'"),
        (f">>spa<< {HOUSE}", {"tgt_lang": "fr"}, "not the model's code for 'fra'"),
    ]
    for text, languages, words in refused:
        with pytest.raises(RequestError, match=words):
            prefix_for(vocabulary, "translation", text, **languages)


def test_marian_s_codes_for_the_dialects_of_one_language_are_optional(tmp_path):
    vocabulary = marian(tmp_path, "eng", "zho", "cmn_Hans", "cmn_Hant")
    assert prefix_for(vocabulary, "translation") == prefix_for(vocabulary, "translation_en_to_zh") == ""
    assert prefix_for(vocabulary, "translation", tgt_lang="cmn_Hant") == ">>cmn_Hant<< "


def test_marian_s_unknown_letters_are_refused(tmp_path):
    prompts = Prompts(marian(tmp_path, "en", "de"), Settings())
    assert prompts.encode(HOUSE, 99, "refuse").warnings == ()
    with pytest.raises(RequestError, match=r"loses 2 of its 5 letters.*'b', 'x'"):
        prompts.encode("The bx", 99, "refuse")


@pytest.mark.parametrize(
    "declared",
    [
        {},
        {"prefix": "in Spanish: ", "tables": {"translation_en_to_de": "in German: "}},
        {"template": "in Spanish: {prompt}", "tables": {"translation_en_to_de": "in German: "}},
    ],
)
def test_a_fine_tuned_model_has_the_pair_that_its_task_names(tiny_t5, declared):
    vocabulary, task = Vocabulary.load(tiny_t5, False), "translation_en_to_es"
    assert prefix_for(vocabulary, task, tgt_lang="es", **declared) == declared.get("prefix", "")
    with pytest.raises(RequestError, match="It translates from en to es"):
        prefix_for(vocabulary, task, tgt_lang="fr", **declared)
    with pytest.raises(RequestError, match="the model lists none"):
        prefix_for(vocabulary, "translation", tgt_lang="es")


@pytest.mark.parametrize(
    ("asked", "codes", "found"),
    [
        ("de", ["deu_Latn", "fra_Latn"], "deu_Latn"),
        ("FR-ca", ["fr", "fr_CA"], "fr_CA"),
        ("fra", ["fr_CA", "fr"], "fr"),
        ("en_XX", ["en"], "en"),
        ("zh", ["zho_Hans", "zho_Hant"], None),
        ("zh_TW", ["zh"], None),
        ("hin_Latn", ["hin_Deva"], None),
        ("es", ["est"], None),
    ],
)
def test_ways_to_write_a_language(asked, codes, found):
    assert find_code(asked, codes) == found
