import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sagegen.text.detokenizer import Detokenizer

BITS = [
    "a",
    "b",
    " ",
    " a",
    "ab",
    "n",
    "\\",
    "\\n",
    "\\t",
    "\n",
    "好",
    "🙂",
    "한",
    "é",
    " .",
    " n't",
    " ' ",
    "</s>",
    "<extra_id_0>",
    "<|im_end|>",
]
texts = st.lists(st.sampled_from(BITS), min_size=1, max_size=14).map("".join)
stops = st.lists(st.lists(st.sampled_from(BITS), min_size=1, max_size=3).map("".join), max_size=3)


def tokens_of(vocabulary, text):
    return vocabulary.encode([text])[0]


def pieces_of(stream, tokens):
    pieces = []
    for number, token in enumerate(tokens, 1):
        pieces += stream.add(token, last=number == len(tokens))
        if stream.stopped:
            break
    return pieces


@settings(max_examples=600, deadline=None, derandomize=True)
@given(st.sampled_from(["bytes", "t5", "llama2", "slow"]), texts, stops, st.tuples(*[st.booleans()] * 3))
def test_the_pieces_join_to_the_text_decoded_at_once(vocabularies, kind, text, stops, flags):
    vocabulary, (unescape, clean_up, show) = vocabularies[kind], flags
    tokens = tokens_of(vocabulary, text)
    whole = vocabulary.tokenizer.decode(
        tokens, skip_special_tokens=not show, clean_up_tokenization_spaces=False
    )
    whole = vocabulary.tokenizer.clean_up_tokenization(whole) if clean_up else whole
    whole = whole.replace("\\n", "\n").replace("\\t", "\t") if unescape else whole

    stream = Detokenizer(vocabulary, [], stops, unescape, clean_up, show)
    joined = "".join(pieces_of(stream, tokens))
    assert stream.stopped == any(stop in whole for stop in stops)
    assert not any(stop in joined for stop in stops)
    assert any(whole.startswith(joined + stop) for stop in stops) if stream.stopped else joined == whole


@settings(max_examples=600, deadline=None, derandomize=True)
@given(
    st.sampled_from(["bytes", "t5", "llama2", "slow"]),
    texts,
    texts,
    st.tuples(*[st.booleans()] * 3),
    st.data(),
)
def test_an_answer_decoded_at_its_end_reads_as_it_would_have_streamed(
    vocabularies, kind, prompt, text, flags, data
):
    vocabulary = vocabularies[kind]
    tokens = tokens_of(vocabulary, text)
    for stray in data.draw(st.lists(st.integers(0, len(vocabulary) + 3), max_size=2)):
        tokens.insert(data.draw(st.integers(0, len(tokens))), stray)
    start = Detokenizer(vocabulary, tokens_of(vocabulary, prompt), [], *flags)
    assert start.text_of(tokens) == "".join(pieces_of(start.fork(), tokens))


@settings(max_examples=600, deadline=None, derandomize=True)
@given(st.sampled_from(["bytes", "t5", "llama2", "slow"]), texts, stops, st.booleans())
def test_holding_text_back_moves_none_of_it_to_another_token(vocabularies, kind, text, stops, clean_up):
    vocabulary = vocabularies[kind]
    tokens = tokens_of(vocabulary, text)
    plain = pieces_of(Detokenizer(vocabulary, [], [], False, False), tokens)
    stream = Detokenizer(vocabulary, [], stops, False, clean_up)
    pieces = pieces_of(stream, tokens)
    if clean_up:  # which only removes spaces
        plain, pieces = ([piece.replace(" ", "") for piece in own] for own in (plain, pieces))
    if stream.stopped:
        whole = max((number for number, piece in enumerate(pieces) if piece), default=0)
        assert pieces[:whole] == plain[:whole] and plain[whole].startswith(pieces[whole])
    else:
        assert pieces == plain


def test_a_sequence_that_ends_between_tokens_keeps_what_was_held(vocabularies):
    vocabulary = vocabularies["bytes"]
    stream = Detokenizer(vocabulary, [], [" the end"], False, False)
    assert [stream.add(token, last=False) for token in tokens_of(vocabulary, " at the")] == [[" at"], []]
    assert stream.rest() == [" the"]


@pytest.mark.parametrize("kind", ["bytes", "llama2"])
def test_the_bytes_of_tokens_join_to_the_text(vocabularies, kind):
    vocabulary = vocabularies[kind]
    text = "a 猫🙂 é\n\ufffd한"
    spelled = [vocabulary.bytes_of(token) for token in tokens_of(vocabulary, text)]
    assert b"".join(spelled).removeprefix(b" ") == text.encode()
    assert any("\ufffd" in piece.decode(errors="replace") for piece in spelled[:5])


@pytest.mark.parametrize("kind", ["bytes", "llama2"])
def test_a_continuation_keeps_its_leading_space_and_comes_a_character_at_a_time(vocabularies, kind):
    vocabulary = vocabularies[kind]
    prompt = tokens_of(vocabulary, "한한한🙂")
    tokens = tokens_of(vocabulary, "한한한🙂 a好🙂한")[len(prompt) :]
    assert [
        piece for piece in pieces_of(Detokenizer(vocabulary, prompt, [], False, False), tokens) if piece
    ] == [" a", "好", "🙂", "한"]


def test_a_stop_string_inside_a_token_is_cut_and_one_in_the_prompt_is_not_seen(vocabularies):
    vocabulary = vocabularies["bytes"]
    stream = Detokenizer(
        vocabulary, tokens_of(vocabulary, "rful da wonde"), ["rful da", "wonde the"], False, False
    )
    assert pieces_of(stream, tokens_of(vocabulary, " the wonderful day goes on")) == [" the", " wonde", ""]


def test_a_character_that_the_length_cuts_short_is_left_out(vocabularies):
    vocabulary = vocabularies["llama2"]
    assert (
        "".join(pieces_of(Detokenizer(vocabulary, [], [], False, False), tokens_of(vocabulary, "a🙂")[:-1]))
        == "a"
    )


def test_bytes_that_never_make_a_character_do_not_hold_the_stream_for_ever(vocabularies):
    vocabulary = vocabularies["llama2"]
    stray = vocabulary.tokenizer.convert_tokens_to_ids("<0x80>")
    assert "".join(pieces_of(Detokenizer(vocabulary, [], [], False, False), [stray] * 40)) == "\ufffd" * 32
