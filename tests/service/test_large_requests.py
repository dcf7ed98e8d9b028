"""A request's work is done once, a batch ahead at most, and only while someone waits for it."""

import json
import re
from unittest.mock import Mock

import llguidance.hf
import pytest

from sagegen.errors import GenerationError, OverloadedError, RequestError
from sagegen.parameters import Parameters
from sagegen.service import request_builder
from sagegen.service.call import Call
from sagegen.text import prompts
from sagegen.text.prompts import Prompts
from support.server import wait_for

YES = {"type": "regex", "value": "yes"}


@pytest.fixture
def spy(monkeypatch):
    def on(owner, name, after=lambda mock: None):
        real, mock = getattr(owner, name), Mock()

        def counted(*arguments, **keywords):
            mock()
            after(mock)
            return real(*arguments, **keywords)

        monkeypatch.setattr(owner, name, counted)
        return mock

    return on


def test_a_body_s_prompts_share_its_options_and_each_has_its_own_grammar_and_seed(llama, spy):
    built, merged = spy(request_builder, "to_options"), spy(request_builder, "merge")
    digits = {"grammar": {"type": "regex", "value": "[0-9]{5}"}, "bad_words_ids": [[5, 6]], "do_sample": True}
    texts = llama.generate(["Hi"] * 20, **digits)
    assert (built.call_count, merged.call_count) == (1, 1)
    assert all(re.fullmatch("[0-9]{5}", text) for text in texts) and len(set(texts)) > 5


def test_a_record_s_bad_options_are_found_once_for_all_its_prompts(llama, spy):
    built = spy(request_builder, "to_options")
    bad, good = llama.answer([{"inputs": ["Hi"] * 20, "bad_words_ids": [[10**6]]}, {"ask": "Hi"}])
    assert "outside the vocabulary" in bad["error"] and "answer" in good
    assert built.call_count == 2


def test_records_end_a_grammar_with_their_own_end_tokens_on_one_index(llama, spy):
    llama.generate("Hi", grammar=YES)
    indexed = spy(llguidance.hf, "from_tokenizer")
    ends = [0, 1, 2, 300, 49_151]
    lines = llama.answer(
        [{"ask": "Hi", "grammar": YES, "eos_token_id": end, "details": True} for end in ends]
    )
    assert [line["details"]["tokens"][-1]["id"] for line in lines] == ends
    assert all(line["answer"].startswith("yes") for line in lines)
    assert not indexed.called


def test_records_are_checked_only_a_batch_ahead_of_the_engine(llama, spy):
    start, ahead = llama.stats().generated_tokens, []
    spy(
        Prompts, "encode", lambda mock: ahead.append(mock.call_count - llama.stats().generated_tokens + start)
    )
    assert len(llama.answer([{"ask": "Hi", "max_new_tokens": 1}] * 200)) == len(ahead) == 200
    assert max(ahead) <= 2 * llama.settings.max_batch_size


@pytest.mark.parametrize(
    "body", [{"inputs": ["Hi"] * 500}, [{"ask": "Hi"}] * 500], ids=["prompts", "records"]
)
@pytest.mark.parametrize("error", [GenerationError, OverloadedError], ids=["disconnect", "time-out"])
def test_checking_stops_with_its_caller_or_its_time(llama, spy, body, error):
    call = Call(hosted=True)
    end = call.cancel if error is GenerationError else lambda: setattr(call, "arrived", -1e9)
    encoded = spy(Prompts, "encode", lambda mock: mock.call_count == 3 and end())
    with call.current():
        try:
            outcome = json.dumps(llama.answer(body))
        except GenerationError as raised:
            outcome = str(raised)
    assert encoded.call_count == 3
    assert re.search("cancelled" if error is GenerationError else "truncated|timed out", outcome)


@pytest.mark.parametrize("wrong", [{"bad_words_ids": [[-1] * 64] * 4096}, {"suppress_tokens": [-1] * 4096}])
def test_a_list_is_refused_at_its_first_fault(wrong):
    with pytest.raises(RequestError, match="greater than or equal to 0") as raised:
        Parameters.parse(wrong)
    assert raised.value.__context__.error_count() == 1


@pytest.mark.parametrize(
    "wrap", [lambda body: body, lambda body: [body | {"n": 4}] * 2], ids=["body", "records"]
)
def test_a_response_may_repeat_only_so_much_of_its_prompts(llama, monkeypatch, wrap):
    monkeypatch.setenv("SAGEMAKER_MAX_PAYLOAD_IN_MB", "1")
    body = {"inputs": "word " * 120_000, "truncate": 8, "n": 8, "do_sample": True}
    with pytest.raises(RequestError, match=r"would repeat 4,800,000 characters.*limit of 4,194,304"):
        llama.answer(wrap(body))
    assert json.dumps(llama.answer(wrap(body | {"return_full_text": False}))).count("generated_text") == 8


def test_an_endpoint_lists_only_so_many_log_probabilities_and_stops_there(llama, monkeypatch):
    monkeypatch.setattr("sagegen.protocol.limits.MAX_BODY_BYTES", 24 * 1000)
    body, before = {"inputs": ["Hi"] * 500, "top_n_tokens": 20}, llama.stats().generated_tokens
    with Call(hosted=True).current(), pytest.raises(RequestError, match="over 1,000 log-probabilities"):
        llama.answer(body)
    wait_for(lambda: not llama.stats().running)
    assert llama.stats().generated_tokens - before < 500


def test_a_long_id_is_echoed_but_not_many_times_over(llama):
    assert llama.answer({"ask": "Hi", "id": "x" * 300_000})["id"] == "x" * 300_000
    with pytest.raises(RequestError, match="would repeat 30,000,000 characters"):
        llama.answer({"inputs": ["Hi"] * 100, "id": "x" * 300_000, "return_full_text": False})
    with pytest.raises(RequestError, match="id: every event repeats it, so it may have 1,024"):
        llama.answer({"ask": "Hi", "id": "x" * 1025, "stream": True})


def test_the_search_for_a_cut_stops_with_its_caller(llama, spy):
    call = Call()
    read = spy(prompts, "_read", lambda mock: call.cancel())
    with call.current(), pytest.raises(GenerationError, match="cancelled"):
        llama.answer({"messages": [{"role": "user", "content": "word " * 5000}], "truncate": 50})
    assert read.call_count == 1
