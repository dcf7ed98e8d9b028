import pytest

from sagegen import RequestError
from sagegen.settings import Settings
from sagegen.text.templates import Prompts

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
COUNTING = "one two three four five six seven eight nine"


def seen(vocabulary, prompt, limit=999, overflow="refuse", **settings):
    tokens = Prompts(vocabulary, Settings(**settings)).encode(prompt, limit, overflow).tokens
    assert len(tokens) <= limit
    return vocabulary.tokenizer.decode(tokens)


def test_a_template_takes_the_prompt_as_text_and_whitespace_is_escaped(vocabularies):
    text = seen(
        vocabularies["bytes"],
        "{prompt} {0}\n\t",
        prompt_template="Q {x}: {prompt}\nA:",
        escape_whitespace=True,
    )
    assert text == "Q {x}: {prompt} {0}\\n\\t\\nA:"


def test_a_chat_uses_the_model_s_template_or_else_a_plain_format(vocabularies):
    smol = vocabularies["bytes"]
    assert seen(smol, CHAT) == smol.tokenizer.apply_chat_template(
        CHAT, tokenize=False, add_generation_prompt=True
    )
    assert seen(vocabularies["llama2"], CHAT) == "<s> System: Be brief.\nUser: Hi\nAssistant:"
    assert seen(vocabularies["t5"], CHAT[1:]) == "Hi</s>"


def test_the_start_token_comes_once_whoever_writes_it(vocabularies, monkeypatch):
    llama2 = vocabularies["llama2"]
    monkeypatch.setattr(llama2.tokenizer, "chat_template", "{{ bos_token }}{{ messages[-1].content }}")
    assert [seen(llama2, prompt).count("<s>") for prompt in ("ab", "<s>ab", CHAT)] == [1, 1, 1]


def test_a_chat_that_the_template_refuses_is_the_client_s_error(vocabularies, monkeypatch):
    monkeypatch.setattr(
        vocabularies["llama2"].tokenizer, "chat_template", "{{ raise_exception('no system role') }}"
    )
    with pytest.raises(RequestError, match="no system role"):
        seen(vocabularies["llama2"], CHAT)


@pytest.mark.parametrize("repeats", [1, 100_000])
def test_a_cut_takes_from_the_user_s_text_and_keeps_the_template_and_the_end_token(vocabularies, repeats):
    long, template = " ".join([COUNTING] * repeats), "Say {prompt} now"
    assert (
        seen(vocabularies["t5"], long, 6, "keep_start", prompt_template=template)
        == "Say one two three now</s>"
    )
    assert (
        seen(vocabularies["t5"], long, 6, "keep_end", prompt_template=template)
        == "Say seven eight nine now</s>"
    )


@pytest.mark.parametrize("repeats", [9, 100_000])
@pytest.mark.parametrize("overflow", ["keep_start", "keep_end"])
def test_a_cut_chat_still_opens_as_it_should_and_still_asks_for_the_reply(vocabularies, overflow, repeats):
    chat = [CHAT[0], {"role": "user", "content": " ".join([COUNTING] * repeats)}]
    text = seen(vocabularies["bytes"], chat, 30, overflow)
    assert text.startswith("<|im_start|>system\n") and text.endswith("<|im_end|>\n<|im_start|>assistant\n")
    plain = seen(vocabularies["t5"], chat, 30, overflow)
    assert plain.startswith("System:") and plain.endswith("Assistant:</s>")


def test_a_huge_prompt_is_refused_after_reading_only_its_start(vocabularies, monkeypatch):
    vocabulary, sizes = vocabularies["bytes"], []
    encode = vocabulary.encode
    monkeypatch.setattr(
        vocabulary, "encode", lambda text, special: sizes.append(len(text)) or encode(text, special)
    )
    with pytest.raises(RequestError, match=r"has more than [\d,]+ tokens, and the limit is 999"):
        seen(vocabulary, "word " * 1_200_000)
    assert sum(sizes) < 20_000


def test_characters_that_t5_lacks_are_counted_in_a_warning(vocabularies):
    prompts = Prompts(vocabularies["t5"], Settings())
    assert (
        prompts.encode("a { b } 你好", 99, "refuse")
        .warnings[0]
        .startswith("3 of the prompt's tokens are unknown")
    )
    assert prompts.encode("plain", 99, "refuse").warnings == ()


def test_half_a_surrogate_pair_is_refused(vocabularies):
    with pytest.raises(RequestError, match="surrogate"):
        seen(vocabularies["bytes"], "a\ud83d")
