"""Special tokens in answers, and continued chats, from real models."""

import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import sagegen
from support import SMOL, T5
from support.oracle import Oracle

YES = "translate English to German: Yes."
BEGUN = [
    {"role": "user", "content": "Name a cold country."},
    {"role": "assistant", "content": "The coldest one I know is"},
]


@pytest.fixture(scope="module")
def t5():
    with sagegen.load(T5, cache_memory="32MiB") as model:
        yield model


def read(model, prompt, **parameters):
    """Each sequence's text as TGI's clients read a stream: they skip special tokens."""
    texts = [""] * parameters.get("num_return_sequences", 1)
    for event in model.answer({"inputs": prompt, "parameters": parameters, "stream": True}):
        texts[event.get("sequence", 0)] += "" if event["token"]["special"] else event["token"]["text"]
    return texts


def test_t5_shows_its_sentinels(t5):
    judge, prompt = Oracle(T5), "The <extra_id_0> sleeps on the <extra_id_1> all day."
    expected = judge.tokenizer.decode(judge.generate(prompt, max_new_tokens=20)[0])
    assert expected.replace(" ", "").startswith("<extra_id_0>bed<extra_id_1>couch")
    asked = {"max_new_tokens": 20, "skip_special_tokens": False}
    assert [t5.generate(prompt, **asked)] == read(t5, prompt, **asked) == [expected]


def test_a_causal_model_shows_its_special_tokens(llama, tiny_llama):
    judge = Oracle(tiny_llama)
    asked = {"max_new_tokens": 4, "forced_eos_token_id": 2}
    expected = judge.tokenizer.decode(judge.generate("Hi", **asked)[0])
    assert expected.endswith("<|im_end|>")
    asked |= {"skip_special_tokens": False}
    assert [llama.generate("Hi", **asked)] == read(llama, "Hi", **asked) == [expected]
    assert llama.generate("Hi", stop="<|im_end|>", **asked) == expected.removesuffix("<|im_end|>")


def test_text_that_was_held_back_for_a_stop_string_is_not_lost_with_the_end_token(t5):
    assert read(t5, YES, stop=[". Frage"]) == ["Ja."]


@settings(max_examples=50, deadline=None, derandomize=True)
@given(
    st.sampled_from([YES, "The <extra_id_0> sleeps on the <extra_id_1> all day."]),
    st.fixed_dictionaries(
        {"max_new_tokens": st.integers(1, 6)},
        optional={
            "stop": st.lists(st.sampled_from([". Frage", "Ja!", "bed!", "couch", "<extra_id_1>", "</s>"])),
            "skip_special_tokens": st.booleans(),
            "clean_up_tokenization_spaces": st.booleans(),
            "forced_eos_token_id": st.just(1),
            "max_time": st.just(1e-9),  # passes with the first token
        },
    ),
    st.sampled_from([{}, {"num_beams": 2, "num_return_sequences": 2}, {"temperature": 1.5, "seed": 1}]),
)
def test_a_stream_s_non_special_pieces_join_to_the_whole_answer(t5, prompt, asked, search):
    whole = t5(prompt, details=True, **asked, **search)
    assert read(t5, prompt, **asked, **search) == [one["generated_text"] for one in whole]
    assert not any(token["special"] and token["text"] for one in whole for token in one["details"]["tokens"])


def test_a_chat_stops_at_its_end_of_turn_when_the_config_lists_only_the_base_s_end():
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    with sagegen.load(SMOL, cache_memory="32MiB", config={"eos_token_id": 0}) as model:
        [choice] = model.answer({"messages": chat, "max_tokens": 30})["choices"]
        held = model.generate(chat, grammar={"type": "regex", "value": "Paris"}, max_new_tokens=30)
    assert (choice["message"]["content"], choice["finish_reason"]) == (
        "The capital of France is Paris.",
        "stop",
    )
    assert held == "Paris"


def test_text_that_t5_cannot_read_is_refused_or_reported(t5):
    with pytest.raises(sagegen.RequestError, match=r"loses 7 of its 16 letters.*'这'"):
        t5("Sentiment: 这个产品太棒了")
    [answer] = t5("translate English to German: Keep the dose < 5 mg", details=True, max_new_tokens=2)
    assert answer["details"]["warnings"][0].endswith("1 character of the prompt, lost in its tokenizer: '<'.")


def test_an_assistant_s_last_message_is_continued_as_the_pipeline_does(llama, tiny_llama):
    asked = {"max_new_tokens": 8, "do_sample": False}
    pipeline = transformers.pipeline("text-generation", str(tiny_llama), device="cpu")
    assert llama(BEGUN, **asked) == pipeline(BEGUN, clean_up_tokenization_spaces=False, **asked)
    with sagegen.load(SMOL, cache_memory="32MiB") as model:
        [choice] = model.answer({"messages": BEGUN, "continue_final_message": True, **asked})["choices"]
        text = model.generate(BEGUN, **asked)
    assert text == choice["message"]["content"] == " Antarctica. It's a continent that's"
