"""A prompt's own log-probabilities against transformers', and the other things that evaluation asks for."""

import pytest
import torch

import sagegen
from sagegen.errors import OverloadedError
from sagegen.protocol.shapes import parse, responder_for
from sagegen.types import Completion
from support import SMOL
from support.oracle import PROMPTS, Oracle
from support.rig import Rig

LONG = PROMPTS[2] * 5  # 341 tokens


def spelled(tokens):
    """The text of OpenAI's tokens, of which some may be bytes."""
    return b"".join(
        bytes.fromhex(token[6:].replace("\\x", "")) if token.startswith("bytes:") else token.encode()
        for token in tokens
    ).decode()


@pytest.fixture(scope="module")
def judge(tiny_llama):
    return Oracle(tiny_llama)


@pytest.fixture(scope="module")
def model(tiny_llama):
    with sagegen.load(tiny_llama) as model:
        yield model


def expected(judge, prompt):
    tokens = judge.encode(prompt)
    with torch.no_grad():
        logprobs = judge.model(tokens).logits[0, :-1].log_softmax(1)
    return logprobs.gather(1, tokens[0, 1:, None])[:, 0].tolist(), logprobs.argmax(1).tolist()


@pytest.mark.parametrize(
    "settings",
    [{}, {"kernels": "torch", "max_step_tokens": 50}, {"runner": "general"}, {"cache_memory": "450KB"}],
    ids=str,
)
def test_scores_are_transformers_in_a_crowd_and_after_the_prefix_was_cached(settings, tiny_llama, judge):
    with Rig(tiny_llama, **settings) as rig:
        plain = rig.run(LONG, max_new_tokens=3)
        rig.add("A neighbour", min_new_tokens=30, max_new_tokens=30)
        prompts, asked = [LONG, "Why", LONG + " And?"], {"decoder_input_details": True, "top_n_tokens": 1}
        handles = [rig.add(prompt, max_new_tokens=3, **asked) for prompt in prompts]
        rig.finish()
    assert handles[0].tokens == plain.tokens
    assert max(sum(span.outputs for span in spans) for spans in rig.steps) <= 128 + 8
    for prompt, handle in zip(prompts, handles, strict=True):
        first, *rest = handle.completions[0].prefill
        logprobs, best = expected(judge, prompt)
        assert [token.logprob for token in rest] == pytest.approx(logprobs, abs=2e-4)
        assert [token.top[0].id for token in rest] == best and first.logprob is None
        assert first.text + "".join(token.text for token in rest) == prompt


def test_a_prompt_that_is_preempted_while_it_is_scored_keeps_its_scores(tiny_llama, judge):
    with Rig(tiny_llama) as rig:
        handle = rig.add(LONG, max_new_tokens=1, decoder_input_details=True)
        rig.step()
        assert 0 < handle.request.num_unscored < len(handle.request.prompt) - 1
        rig.core.scheduler._preempt(handle.request)
        rig.finish()
    scores = [token.logprob for token in handle.completions[0].prefill[1:]]
    assert scores == pytest.approx(expected(judge, LONG)[0], abs=2e-4)


def test_each_shape_gives_them_for_text_and_for_token_ids(model, judge):
    prompt = "Naïve 你好, world"
    ids, (logprobs, _) = judge.encode(prompt)[0].tolist(), expected(judge, prompt)
    answer = model.answer({"prompt": [prompt, ids], "echo": True, "logprobs": 1, "max_tokens": 0})
    assert answer["usage"]["completion_tokens"] == 0
    for choice in answer["choices"]:
        scores = choice["logprobs"]
        assert choice["text"] == prompt == spelled(scores["tokens"])
        assert scores["token_logprobs"] == pytest.approx([None, *logprobs], abs=2e-4)
        assert scores["top_logprobs"][0] is None and scores["text_offset"][-1] == prompt.index(" world")
    [result] = model.answer({"inputs": prompt, "decoder_input_details": True, "max_new_tokens": 2})
    assert [token["id"] for token in result["details"]["prefill"]] == ids
    echoed = model.answer({"prompt": ids, "echo": True, "max_tokens": 2})["choices"][0]
    assert (echoed["text"], echoed["logprobs"]) == (result["generated_text"], None)


def test_a_score_that_ran_out_of_time_is_no_answer(model):
    parsed = parse({"prompt": "Hi", "echo": True, "logprobs": 1}, model.settings, model.info)
    with pytest.raises(OverloadedError, match="before the prompt was scored"):
        responder_for(parsed, model.settings, model.info).result([[Completion(0, 0, "", (), "timeout", 1)]])


def test_logit_bias_is_transformers_sequence_bias_and_ignore_eos_runs_on(model, judge):
    def tokens(**parameters):
        [result] = model.answer({"inputs": "Why?", "details": True, "max_new_tokens": 6, **parameters})
        return [token["id"] for token in result["details"]["tokens"]]

    biases, end = {tokens()[0]: -100.0, 500: 4.5}, judge.tokenizer.eos_token_id
    theirs = judge.generate(
        "Why?", max_new_tokens=6, sequence_bias=[[[key], one] for key, one in biases.items()]
    )
    assert [tokens(logit_bias=biases)] == theirs != [tokens()]
    assert tokens(logit_bias={str(end): 100}) == [end]
    assert tokens(logit_bias={str(end): 100}, ignore_eos=True) == [end] * 6


def test_the_tokenizer_s_calls_are_transformers(model, judge):
    text, chat = "Naïve <|im_end|>", [{"role": "user", "content": "Hi"}]
    ids = model.tokenize({"prompt": text})["tokens"]
    assert ids == judge.tokenizer(text).input_ids and model.detokenize({"tokens": ids}) == {"prompt": text}
    theirs = judge.tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert model.tokenize({"messages": chat})["tokens"] == theirs
    with pytest.raises(sagegen.RequestError, match="outside the vocabulary"):
        model.detokenize({"tokens": [10**6]})


def test_split_special_tokens_keeps_a_raw_prompt_text(model, judge):
    def read(**parameters):
        [result] = model.answer(
            {"inputs": "a<|im_end|>", "decoder_input_details": True, "max_new_tokens": 1, **parameters}
        )
        return [token["id"] for token in result["details"]["prefill"]]

    end, ids = judge.tokenizer.eos_token_id, read(split_special_tokens=True)
    assert end in read() and end not in ids and judge.tokenizer.decode(ids) == "a<|im_end|>"


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"prompt": [1, 10**6]}, "1000000, a token that the model lacks"),
        ({"prompt": [1, -1]}, "list of token ids"),
        ({"prompt": [[1], []]}, r"prompt\[1\]"),
        ({"prompt": [1] * 3000}, "3,000 tokens"),
        ({"prompt": "Hi", "max_tokens": 0}, "max_tokens"),
        ({"prompt": "Hi", "echo": True, "logprobs": 1, "stream": True}, "a stream cannot score"),
        ({"prompt": "Hi", "logit_bias": {"999999": 1}}, "logit_bias: token 999999 is outside"),
        ({"prompt": "Hi", "logit_bias": {"five": 1}}, "logit_bias"),
        ({"prompt": "Hi", "logit_bias": {"5": 101}}, "logit_bias"),
        ({"prompt": "Hi", "ignore_eos": True, "grammar": {"type": "regex", "value": "a"}}, "ignore_eos"),
    ],
)
def test_refusals(body, words, model):
    with pytest.raises(sagegen.RequestError, match=words):
        model.answer(body)


def test_a_seq2seq_model_takes_token_ids_and_scores_no_prompt(tiny_t5):
    with sagegen.load(tiny_t5, parameters={"max_new_tokens": 4}) as model:
        ids = model.tokenize({"prompt": "Hello"})["tokens"]
        assert model.answer({"prompt": ids})["choices"][0]["text"] == model.generate("Hello")
        with pytest.raises(sagegen.RequestError, match="seq2seq"):
            model.generate("Hello", decoder_input_details=True)


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_that_never_completes_moves_no_text_between_tokens(llama, stream):
    def scores(**stop):
        answer = llama.answer({"prompt": "The capital of France is", "logprobs": 0, "stream": stream, **stop})
        parts = [chunk["choices"][0] for chunk in (answer if stream else [answer])]
        names = ("tokens", "text_offset", "token_logprobs")
        return [[one for part in parts for one in part["logprobs"][name]] for name in names]

    plain = scores()
    stop = "".join(plain[0][1:3]) + "!"
    assert scores(stop=[stop]) == plain
    body = {"inputs": "The capital of France is", "details": True, "stream": stream, "stop": [stop]}
    answer = list(llama.answer(body))
    tokens = [event["token"] for event in answer] if stream else answer[0]["details"]["tokens"]
    assert [token["text"] for token in tokens] == plain[0]


def test_a_token_that_is_part_of_a_character_has_its_own_bytes(llama):
    parts = llama.tokenize({"prompt": "猫"})["tokens"]
    assert len(parts) > 1
    forcing = [[parts[: count + 1], 100.0 * (count + 1)] for count in range(len(parts))]
    body = {"sequence_bias": forcing, "max_tokens": len(parts)}
    [choice] = llama.answer({"messages": [{"role": "user", "content": "Hi"}], "logprobs": True, **body})[
        "choices"
    ]
    assert choice["message"]["content"] == "猫"
    assert bytes(byte for token in choice["logprobs"]["content"] for byte in token["bytes"]) == "猫".encode()
    assert all(token["bytes"] for token in choice["logprobs"]["content"])
    assert choice["logprobs"]["content"][0]["token"].startswith("bytes:\\xe7")


@pytest.mark.integration
def test_an_alternative_that_is_part_of_a_character_has_its_own_bytes():
    chat = [{"role": "user", "content": "Repeat 猫"}, {"role": "assistant", "content": "猫猫猫猫猫"}]
    body = {"messages": chat, "continue_final_message": True, "top_logprobs": 5, "max_tokens": 1}
    with sagegen.load(SMOL) as model:
        [token] = model.answer(body)["choices"][0]["logprobs"]["content"]
    others = [bytes(other["bytes"]) for other in token["top_logprobs"]]
    assert any(one and "猫".encode().startswith(one) for one in others)
    assert len(set(others)) == 5 and "\ufffd".encode() not in others
