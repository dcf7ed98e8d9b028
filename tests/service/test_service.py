"""`sagegen.load` on the real engine."""

import itertools
import logging
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sagegen
from sagegen.errors import GenerationError, NotReadyError, OverloadedError, UnreadableBodyError
from sagegen.models.tuned_runner import TunedRunner
from sagegen.protocol import Records, decode
from sagegen.service.call import Call
from sagegen.settings import Settings
from support.server import wait_for

PROMPTS = ["Once upon a", "The sea", "好🙂 is"]
CHAT = [{"role": "user", "content": "Hi"}]
LONG = {"min_new_tokens": 2000, "max_new_tokens": 2000}


def test_importing_needs_neither_torch_nor_the_servers_packages():
    heavy = {"torch", "transformers", "numba", "fastapi", "prometheus_client"}
    check = f"import sys, sagegen, sagegen.hooks; print(sys.modules.keys() & {heavy})"
    assert subprocess.check_output([sys.executable, "-c", check], text=True) == "set()\n"


def test_every_way_of_asking_gives_the_same_text(llama):
    texts = [llama.generate(prompt) for prompt in PROMPTS]
    assert len(set(texts)) == 3
    assert llama.generate(PROMPTS) == texts
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(llama.generate, PROMPTS)) == texts
    assert ["".join(llama.stream(prompt)) for prompt in PROMPTS] == texts
    assert llama.answer({"ask": PROMPTS[0]}) == {"answer": texts[0]}
    assert llama.answer({"prompt": PROMPTS[0]})["choices"][0]["text"] == texts[0]
    assert llama(PROMPTS[0]) == [{"generated_text": PROMPTS[0] + texts[0]}]
    assert llama.generate(CHAT) == llama.answer({"messages": CHAT})["choices"][0]["message"]["content"]


def test_several_sequences(llama):
    sampling = {"num_return_sequences": 2, "do_sample": True, "seed": 1}
    texts = llama.generate("Hi", **sampling)
    assert len(set(texts)) == 2
    assert llama.generate(["Hi"], **sampling) == [texts]
    with pytest.raises(sagegen.RequestError, match="gives one text"):
        list(llama.stream("Hi", **sampling))


def test_streamed_beams_join_to_their_texts(llama):
    body = {"prompt": "Hi", "num_beams": 3, "n": 2}
    texts = ["", ""]
    for event in llama.answer(body | {"stream": True}):
        texts[event["choices"][0]["index"]] += event["choices"][0]["text"]
    assert texts == [choice["text"] for choice in llama.answer(body)["choices"]]


@pytest.fixture(scope="module")
def escaping(tiny_llama):
    with sagegen.load(tiny_llama, escape_whitespace=True) as model:
        yield model


PARTS = ["好", "🙂", "한", "\n", "\t", " the", "re"]


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(PARTS), min_size=3, max_size=8), st.data())
def test_pieces_join_to_the_unstreamed_text(escaping, parts, data):
    """A grammar dictates the text, and the seed how the model splits it into tokens."""
    text = "".join(parts)
    start = data.draw(st.integers(0, len(text) - 1))
    stop = text[start : start + data.draw(st.integers(1, 3))] + data.draw(st.sampled_from(["", "never"]))
    spelled = text.replace("\n", r"\\n").replace("\t", r"\\t")
    options = {"grammar": {"type": "regex", "value": spelled}, "stop": stop, "do_sample": True}
    options["seed"] = data.draw(st.integers(0, 1000))
    expected = text.partition(stop)[0]
    assert "".join(escaping.stream("Hi", **options)) == escaping.generate("Hi", **options) == expected


def test_a_bad_stream_raises_before_it_is_read(llama):
    with pytest.raises(ValueError, match="adapter"):
        llama.stream("Hi", adapter_id="typo")


@pytest.mark.parametrize("pieces_read", [0, 1])
def test_a_dropped_stream_stops_generating(llama, pieces_read):
    before = llama.stats().generated_tokens
    stream = llama.stream("Hi", **LONG)
    list(itertools.islice(stream, pieces_read))
    del stream
    llama.generate("Hi", max_new_tokens=1)
    wait_for(lambda: llama.stats().running == 0)
    assert llama.stats().generated_tokens - before < 2000


def test_a_cancelled_call_is_never_a_result(llama):
    call = Call()
    with call.current():
        stream = llama.stream("Hi", **LONG)
    call.cancel()
    with pytest.raises(GenerationError, match="cancelled"):
        list(stream)


def test_the_time_out_counts_from_arrival(llama):
    late = Call(hosted=True)
    late.arrived -= 56
    with late.current(), pytest.raises(OverloadedError):
        llama.generate("Hi")


@pytest.mark.parametrize("stream", [False, True])
def test_a_time_out_in_a_list_of_prompts_keeps_the_text_that_there_is(llama, monkeypatch, stream):
    def after_an_hour(*call):
        clock.monotonic = lambda: time.monotonic() + 3600
        return forward(*call)

    clock, forward = SimpleNamespace(monotonic=time.monotonic), TunedRunner.forward
    monkeypatch.setattr("sagegen.engine.core.time", clock)
    monkeypatch.setattr(TunedRunner, "forward", after_an_hour)
    with Call(hosted=True).current():
        answer = llama.answer({"inputs": ["Hi"] * 10, "return_full_text": False, "stream": stream})
    ends = sorted(answer, key=lambda end: end["sequence"]) if stream else [group[0] for group in answer]
    assert [end["truncated"] for end in ends] == [True] * 10
    assert ends[0]["generated_text"] and ends[-1]["generated_text"] == ""


def test_the_queue_counts_the_prompts_of_a_list_that_the_engine_has_not_seen(llama):
    stream = llama.answer({"inputs": ["Hi"] * 200, "stream": True, **LONG})
    next(stream)
    assert 200 - llama.info.max_batch_size <= llama.stats().waiting < 200
    stream.close()
    wait_for(lambda: llama.stats().waiting == 0)


def test_a_feature_that_is_lacking_is_refused_even_where_unknown_keys_only_warn(tiny_llama):
    with sagegen.load(tiny_llama, unknown_keys="warn", parameters={"do_sample": False}) as model:
        for key, value in {
            "force_words_ids": [[5]],
            "guidance_scale": 2,
        }.items():
            with pytest.raises(sagegen.RequestError, match=f"{key}: .* is not supported"):
                model.generate("Hi", **{key: value})
        assert len(model.answer({"prompt": "Hi", "n": 2, "max_tokens": 1})["choices"]) == 2


def test_each_kind_of_host_has_its_time_out(monkeypatch):
    def limit(call, stream=False, **settings):
        call.arrived = 0
        return call.seconds_left(Settings(**settings), stream=stream)

    monkeypatch.setattr("sagegen.service.call.time", type("Clock", (), {"monotonic": lambda: 0}))
    assert limit(Call()) is None
    assert limit(Call(), request_timeout=3) == 3
    assert limit(Call(hosted=True), stream=True) == limit(Call(hosted=True, can_stream=True)) == 55
    assert limit(Call(hosted=True, can_stream=True), stream=True) == 470
    monkeypatch.setenv("SAGEMAKER_BATCH", "true")
    assert limit(Call(hosted=True)) == 590


def test_each_record_gets_its_line_whatever_the_others_do(llama):
    body = """{"id": "a", "ask": "The sea"}
        {"id": 2, "inputs": 5}
        {broken
        {"id": 4, "ask": "Hi", "adapter_id": "typo"}
        {"inputs": ["Hi", "The sea"], "return_full_text": false}
        {"ask": "Hi", "stream": true}
        "The sea"
    """
    records = decode(body, "application/jsonlines")
    lines = llama.answer(records)
    sea, hi = llama.generate(["The sea", "Hi"])
    assert isinstance(lines, Records)
    assert lines[0] == {"id": "a", "answer": sea}
    assert [(line.get("id"), line.get("error_type")) for line in lines[1:6]] == [
        (2, "validation"), (None, "unreadable_body"), (4, "validation"), (None, None), (None, "validation"),
    ]  # fmt: skip
    assert lines[4] == {"results": [[{"generated_text": hi}], [{"generated_text": sea}]]}
    assert lines[6] == {"generated_text": "The sea" + sea}
    assert list(llama.answer_records(records)) == lines


def test_a_long_run_of_records_is_answered_in_order_a_window_at_a_time(llama):
    numbers = itertools.count()
    records = ({"id": number, "ask": "Hi", "max_new_tokens": 9 - number % 9} for number in numbers)
    lines = llama.answer_records(records)
    assert [line["id"] for line in itertools.islice(lines, 100)] == list(range(100))
    lines.close()
    assert next(numbers) <= 100 + 8 * llama.settings.max_batch_size


def test_the_lines_before_an_unreadable_place_are_not_lost(llama):
    def records():
        yield from ({"id": number, "ask": "Hi"} for number in range(3))
        raise UnreadableBodyError("Line 4 is broken.")

    lines = llama.answer_records(records())
    assert [next(lines)["id"] for _ in range(3)] == [0, 1, 2]
    with pytest.raises(UnreadableBodyError, match="Line 4"):
        next(lines)


def test_text_is_logged_only_on_request_but_warnings_always(llama, tiny_t5, caplog):
    caplog.set_level(logging.INFO, "sagegen")
    llama.generate("a secret")
    assert "secret" not in caplog.text
    with sagegen.load(tiny_t5, log_text=True) as model:
        [result] = model.answer({"inputs": "a secret\n{}", "details": True, "max_new_tokens": 2})
    assert r"'a secret\n{}'" in caplog.text
    [warning] = result["details"]["warnings"]
    assert caplog.text.count(warning) == 1
    with pytest.raises(NotReadyError):
        model.generate("Hi")
