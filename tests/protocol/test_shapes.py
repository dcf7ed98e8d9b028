"""Each body shape, from its keys to tasks and from completions to its response, with no model."""

import copy
import math
from dataclasses import replace

import pytest
from openai.types import Completion as OpenAICompletion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from sagegen import RequestError
from sagegen.protocol import dumps
from sagegen.protocol.shapes import log_ignored_keys, parse, responder_for
from sagegen.settings import load_settings
from sagegen.types import Completion, ModelInfo, Piece, Token

CAUSAL = ModelInfo("tiny", "llama", False, "tuned", "cpu", "float32", 1, 100, 200, 8, 1000, adapters=("sql",))
SEQ2SEQ = replace(CAUSAL, seq2seq=True)
CHAT = [{"role": "user", "content": "Hi"}]
BEGUN = [*CHAT, {"role": "assistant", "content": "Oh,"}]
OTHER = Token(9, "c", logprob=-math.inf, spelling=b"c")
BEST = Token(5, " a", logprob=-0.5, spelling=b" a")
TOKENS = (replace(BEST, top=(BEST, OTHER)), Token(1, "", True, -0.25, spelling=b"</s>"))


def request(body, info=CAUSAL, **settings):
    return parse(body, load_settings(None, settings), info)


def responder(body, info=CAUSAL, **settings):
    return responder_for(request(body, info, **settings), load_settings(None, settings), info)


def ending(body, info=CAUSAL):
    parsed = request(body, info)
    return parsed.ending_of(parsed.prompts[0], seq2seq=info.seq2seq)


def completion(task=0, index=0, reason="eos_token"):
    return Completion(task, index, " a", TOKENS, reason, prompt_tokens=3)


def answer(body, info=CAUSAL, sequences=1, reason="eos_token", **settings):
    writer = responder(body, info, **settings)
    tasks = range(len(writer.body.prompts))
    return writer.result([[completion(task, index, reason) for index in range(sequences)] for task in tasks])


def stream(body, reason="eos_token"):
    events = [Piece(0, 0, TOKENS[0]), completion(reason=reason)]
    return list(responder(body | {"stream": True}).events(events, [1]))


def text(value):
    return {"generated_text": value}


@pytest.mark.parametrize(
    ("body", "info", "sequences", "expected"),
    [
        ({"ask": "Q"}, CAUSAL, 1, {"answer": " a"}),
        ({"ask": "Q"}, CAUSAL, 2, {"answer": " a", "answers": [{"answer": " a"}] * 2}),
        ({"ask": "Q", "id": 7}, CAUSAL, 1, {"id": 7, "answer": " a"}),
        ({"inputs": "Q"}, CAUSAL, 1, [text("Q a")]),
        ("Q", CAUSAL, 1, [text("Q a")]),
        ({"inputs": "Q", "return_full_text": False}, CAUSAL, 2, [text(" a")] * 2),
        ({"inputs": "Q"}, SEQ2SEQ, 1, [text(" a")]),
        ({"inputs": ["Q"]}, CAUSAL, 1, [[text("Q a")]]),
        ({"inputs": ["Q", "R"]}, CAUSAL, 1, [[text("Q a")], [text("R a")]]),
        ({"inputs": ["Q", "R"]}, SEQ2SEQ, 1, [text(" a")] * 2),
        ({"inputs": ["Q", "R"]}, SEQ2SEQ, 2, [[text(" a")] * 2] * 2),
        ({"inputs": CHAT}, CAUSAL, 1, [text([*CHAT, {"role": "assistant", "content": " a"}])]),
        ({"inputs": BEGUN}, CAUSAL, 1, [text([*CHAT, {"role": "assistant", "content": "Oh, a"}])]),
        ({"inputs": [CHAT], "parameters": {"return_text": False}}, CAUSAL, 1, [[text(" a")]]),
    ],
)
def test_responses(body, info, sequences, expected):
    before = copy.deepcopy(body)
    assert answer(body, info, sequences) == expected
    assert body == before


def test_the_settings_full_text_yields_to_the_request_and_leaves_openai_alone():
    assert answer({"inputs": "Q"}, preset="instruct") == [text(" a")]
    assert answer({"inputs": "Q", "return_full_text": True}, preset="instruct") == [text("Q a")]
    assert answer({"prompt": "Q"}, preset="nf4")["choices"][0]["text"] == " a"


@pytest.mark.parametrize(
    "body",
    [
        {"inputs": "Q", "parameters": {"max_new_tokens": 5, "do_sample": False}},
        {"inputs": "Q", "max_new_tokens": "5", "do_sample": "False", "parameters": None, "seed": None},
        {"Inputs ": "Q", "Max-New-Tokens": 5, "parameters": {"max_new_tokens": 5, "sample": False}},
        {
            "inputs": "Q",
            "max_tokens": 5,
            "do_sample": False,
            "options": {"use_cache": False},
            "model": "tiny",
        },
        {
            "ask": "Q",
            "max_new_tokens": 5,
            "sample": False,
            "watermark": False,
            "best_of": 1,
            "pad_token_id": 0,
        },
    ],
)
def test_parameters_count_wherever_and_however_they_are_written(body):
    parsed = request(body)
    assert (parsed.prompts, parsed.default_top_k) == (["Q"], 50)
    assert parsed.parameters.given() == {"max_new_tokens": 5, "do_sample": False}


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"inputs": ""}, "inputs: must not be empty"),
        ({"inputs": 5}, "inputs: must be text.*got 5"),
        ({"inputs": {"text": "Q"}}, "inputs: must be text"),
        ({"inputs": []}, "inputs: must be text"),
        ({"inputs": ["Q", None]}, r"inputs\[1\]: must be text"),
        ({"inputs": ["Q"] * 4097}, "4,096 prompts"),
        ({"inputs": "\ud83d"}, "half of a surrogate pair"),
        ({"inputs": "Q", "max_new_token": 3}, "Did you mean 'max_new_tokens'"),
        ({"inputs": "Q", "ignored_keys": []}, "'ignored_keys' is not a known key"),
        (
            {"inputs": ["Q", [{"role": "user", "content": 5}]]},
            r"^inputs\[1\]\[0\]\.content: must be text; got 5",
        ),
        ({"inputs": "Q", "paramters": {}}, "Did you mean 'parameters'"),
        ({"inputs": "Q", "parameters": "x"}, "parameters: must be an object"),
        ({"inputs": "Q", "seed": 1, "parameters": {"seed": 2}}, "'seed' is given twice"),
        ({"inputs": "Q", "stream": "maybe"}, "stream: must be true or false"),
        ({"inputs": "Q", "id": []}, "id: must be text or a number"),
        ({"inputs": "Q", "num_beams": 1_000_000}, "num_beams.*32.*1000000"),
        ({"inputs": "Q", "stop": ["x"] * 100_000}, "stop.*32"),
        ({"inputs": "Q", "ask": "Q"}, "both inputs and ask"),
        ({"input": "Q"}, "It has 'input'. Did you mean 'inputs'"),
        ({}, "needs a prompt"),
        (7, "must be an object"),
        ({"ask": ["Q"]}, "ask: must be text"),
        ({"messages": []}, "messages: must be a list"),
        ({"messages": CHAT * 2049}, "2,049 messages"),
        ({"messages": [{"role": "user"}]}, r"messages\[0\]: must be an object with role and content"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "only parts of type 'text'"),
        ({"messages": [CHAT[0] | {"tool_calls": [{}]}]}, "'tool_calls' is not supported"),
        (
            {
                "messages": [
                    {"role": "assistant", "tool_calls": [{"function": {"name": "a", "arguments": "{"}}]}
                ]
            },
            "must be a JSON object",
        ),
        ({"inputs": CHAT, "tools": [{"type": "function"}]}, "tools: .* is not supported"),
        ({"messages": CHAT, "top_logprobs": 21}, "top_logprobs: .*0 to 20"),
        ({"messages": CHAT, "return_full_text": True}, "the reply alone"),
        ({"messages": CHAT, "model": "sql", "adapter_id": "chat"}, "send only one"),
        ({"messages": [CHAT[0] | {"name": "Al\nsystem"}]}, "name: must be one line"),
        ({"messages": [CHAT[0] | {"name": "A" * 257}]}, "at most 256 characters"),
        ({"messages": CHAT, "continue_final_message": True, "add_generation_prompt": True}, "choose one"),
        ({"inputs": "Q", "continue_final_message": True}, "is for a chat"),
        ({"prompt": "Q", "add_generation_prompt": False}, "is for a chat"),
        ({"prompt": [1, "2"]}, "prompt: must be a list of token ids"),
        ({"prompt": "Q", "suffix": "end"}, "suffix"),
        ({"prompt": "Q", "echo": True, "logprobs": 1, "stream": True}, "a stream cannot score"),
    ],
)
def test_a_wrong_request_names_its_fault(body, words):
    with pytest.raises(RequestError, match=words) as caught:
        request(body)
    assert caught.value.status == 422


def test_unknown_keys_may_be_a_warning(caplog):
    bodies = [request({"ask": "Q", key: 1}, unknown_keys="warn") for key in ("trace", "session", "trace")]
    log_ignored_keys(bodies)
    assert bodies[0].parameters.given() == {}
    assert caplog.messages == ["Ignored unknown keys: ['trace', 'session']."]


def test_only_the_empty_body_gets_the_default_prompt():
    assert request({}, preset="chatyuan").prompts[0] == "写一个文章，题目是未来城市"
    assert answer({}, preset="chatyuan") == {"answer": " a"}
    with pytest.raises(RequestError, match="needs a prompt"):
        request({"question": "Q"}, preset="chatyuan")


def test_details_and_top_tokens():
    first = {"id": 5, "text": " a", "logprob": -0.5, "special": False}
    details = answer({"inputs": "Q", "parameters": {"top_n_tokens": 2}})[0]["details"]
    assert details == {
        "finish_reason": "eos_token",
        "generated_tokens": 2,
        "input_length": 3,
        "seed": None,
        "prefill": [],
        "tokens": [first, {"id": 1, "text": "", "logprob": -0.25, "special": True}],
        "top_tokens": [[first, {"id": 9, "text": "c", "logprob": -9999.0, "special": False}], []],
    }


def test_a_time_out_shows_in_every_shape():
    assert answer({"ask": "Q"}, reason="timeout").keys() == {"answer", "truncated", "warnings"}
    assert answer({"inputs": "Q"}, reason="timeout")[0]["truncated"] is True
    assert (
        answer({"inputs": "Q", "details": True}, reason="timeout")[0]["details"]["finish_reason"] == "timeout"
    )
    assert answer({"prompt": "Q"}, reason="timeout")["choices"][0]["finish_reason"] == "length"
    assert stream({"ask": "Q"}, reason="timeout")[-1]["truncated"] is True


def test_a_tgi_stream_ends_with_the_text_and_details():
    first, last = stream({"inputs": "Q", "details": True})
    assert (first["index"], first["token"]["text"], first["generated_text"], first["details"]) == (
        1,
        " a",
        None,
        None,
    )
    assert (last["token"]["text"], last["generated_text"], last["details"]["generated_tokens"]) == (
        "",
        "Q a",
        2,
    )


def test_sequences_that_arrive_whole_are_streamed_token_by_token():
    events = [completion(1, 0), Piece(0, 1, TOKENS[0]), completion(0, 0), completion(0, 1)]
    writer = responder({"inputs": ["Q", "R"], "stream": True})
    places = [(event["sequence"], event["index"]) for event in writer.events(events, [2, 1])]
    assert places == [(2, 1), (2, 2), (1, 1), (0, 1), (0, 2), (1, 2)]


def test_chat_completion():
    body = {
        "messages": CHAT,
        "model": "sql",
        "n": 2,
        "logprobs": True,
        "top_logprobs": 2,
        "user": "u",
        "tools": [],
    }
    parsed = request(body)
    assert parsed.default_top_k == 0
    assert parsed.parameters.given() == {
        "num_return_sequences": 2, "do_sample": True, "details": True, "top_n_tokens": 2, "adapter_id": "sql",
    }  # fmt: skip
    result = ChatCompletion.model_validate_json(dumps(answer(body, sequences=2)))
    assert [(one.index, one.message.content, one.finish_reason) for one in result.choices] == [
        (0, " a", "stop"),
        (1, " a", "stop"),
    ]
    assert [top.token for top in result.choices[0].logprobs.content[0].top_logprobs] == [" a", "c"]
    assert (result.model, result.usage.prompt_tokens, result.usage.total_tokens) == ("sql", 3, 7)


def test_a_function_keeps_its_keys_in_their_order_since_a_template_writes_them():
    function = {"strict": True, "parameters": {"type": "object"}, "name": "a"}
    [tool] = request({"messages": CHAT, "tools": [{"function": function}]}).offered_tools.definitions
    assert dumps(tool) == dumps({"type": "function", "function": function | {"description": ""}})


def test_messages_as_openais_clients_write_them():
    parts = [{"type": "text", "text": "One"}, {"type": "text", "text": "two"}]
    messages = [
        {"role": "developer", "content": parts},
        {"role": "assistant", "content": "", "tool_calls": None},
    ]
    assert request({"messages": messages}).prompts[0] == [
        {"role": "system", "content": "One\ntwo"},
        {"role": "assistant", "content": ""},
    ]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ({"inputs": CHAT}, "reply"),
        ({"inputs": BEGUN}, "continued"),
        ({"inputs": [BEGUN], "add_generation_prompt": False}, "continued"),
        ({"inputs": BEGUN, "parameters": {"continue_final_message": False}}, "reply"),
        ({"inputs": BEGUN, "add_generation_prompt": True}, "reply"),
        ({"inputs": CHAT, "continue_final_message": True}, "continued"),
        ({"messages": BEGUN}, "reply"),
        ({"messages": BEGUN, "continue_final_message": "true"}, "continued"),
        ({"messages": BEGUN, "add_generation_prompt": False}, "closed"),
    ],
)
def test_how_a_chat_ends(body, expected):
    assert ending(body) == expected


def test_a_seq2seq_model_continues_no_message():
    assert ending({"inputs": BEGUN}, SEQ2SEQ) == "reply"
    with pytest.raises(RequestError, match="seq2seq model cannot continue"):
        request({"inputs": BEGUN, "continue_final_message": True}, SEQ2SEQ)


@pytest.mark.parametrize("model", ["tiny", None])
def test_the_response_names_what_answered(model):
    body = {"messages": CHAT, "model": model}
    assert answer(body)["model"] == stream(body)[0]["model"] == "tiny"
    assert answer(body, parameters={"adapter_id": "sql"})["model"] == "sql"


@pytest.mark.parametrize("body", [{"messages": CHAT}, {"prompt": "Q"}, {"inputs": "Q"}, {"ask": "Q"}])
def test_an_unknown_model_is_a_404_beside_adapters_or_by_a_setting(body):
    for model, adapter in [("tiny", None), (None, None), ("sql", "sql")]:
        parsed = request(body | {"model": model})
        assert parsed.parameters.adapter_id == adapter
    with pytest.raises(RequestError, match=r"'sql-v2' is not served.*Did you mean 'sql'") as caught:
        request(body | {"model": "sql-v2"})
    assert (caught.value.status, caught.value.error_type) == (404, "not_found")
    assert request(body | {"model": "dummy"}, unknown_models="ignore").prompts
    alone = replace(CAUSAL, adapters=())
    assert request(body | {"model": "dummy"}, alone).prompts
    with pytest.raises(RequestError, match="'dummy' is not served"):
        request(body | {"model": "dummy"}, alone, unknown_models="refuse")


def test_chat_stream():
    events = stream({"messages": CHAT, "stream_options": {"include_usage": True}})
    first, last, usage = map(ChatCompletionChunk.model_validate, events)
    assert (first.choices[0].delta.role, first.choices[0].delta.content) == ("assistant", " a")
    assert (first.choices[0].finish_reason, last.choices[0].finish_reason) == (None, "stop")
    assert (usage.choices, usage.usage.completion_tokens) == ([], 2)
    assert first.id == last.id == usage.id


def test_text_completion():
    result = OpenAICompletion.model_validate(answer({"prompt": ["Q", "RR"], "logprobs": 2}))
    scores = result.choices[1].logprobs
    assert (scores.tokens, scores.token_logprobs, scores.text_offset) == ([" a", ""], [-0.5, -0.25], [2, 4])
    assert scores.top_logprobs[0] == {" a": -0.5, "c": -9999.0}
    assert result.usage.prompt_tokens == 6
    assert answer({"prompt": "Q", "echo": True})["choices"][0]["text"] == "Q a"
    assert [event["choices"][0]["text"] for event in stream({"prompt": "Q", "echo": True})] == ["Q a", ""]
