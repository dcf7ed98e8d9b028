"""The model that answers is the one that was asked for, with its own defaults and its own caller's cache."""

import json
import shutil

import pytest
from transformers import AutoTokenizer

import sagegen
from sagegen.errors import AdapterError, LoadError, NotFoundError, RequestError
from sagegen.parameters import PARAMETER_NAMES
from sagegen.protocol.shapes import parse
from sagegen.settings import PRESETS, load_settings
from sagegen_deploy.bundle import plan
from sagegen_deploy.bundle.archive import write_folder
from support import adapters, oracle, tiny

CHAT = [{"role": "user", "content": "Hi"}]
TEMPLATE = "{% for m in messages %}Q: {{ m.content }}<|endoftext|>{% endfor %}A:"


@pytest.fixture(scope="module")
def sql(tiny_llama, tmp_path_factory):
    return adapters.save(tmp_path_factory.mktemp("sql"), tiny_llama)


def new_tokens(model, prompt, **parameters):
    answers = model.answer({"inputs": prompt, "details": True, **parameters})
    return [[token["id"] for token in answer["details"]["tokens"]] for answer in answers]


def with_defaults(folder, place, **defaults):
    shutil.copytree(folder, place)
    file = place / "generation_config.json"
    file.write_text(json.dumps((json.loads(file.read_text()) if file.exists() else {}) | defaults))
    return place


def test_a_wrong_name_is_a_404_once_there_has_been_an_adapter(tiny_llama, sql):
    with sagegen.load(tiny_llama, endpoint_name="demo", parameters={"max_new_tokens": 2}) as model:
        base = model.generate("Hi", model="dummy")
        model.add_adapter("sql", sql)
        with pytest.raises(NotFoundError, match="Did you mean 'sql'"):
            model.generate("Hi", model="sqll")
        model.remove_adapter("sql")
        with pytest.raises(NotFoundError, match="'sql' is not served"):
            model.generate("Hi", model="sql")
        assert model.generate("Hi", model="demo") == model.generate("Hi", model=model.info.name) == base
    with sagegen.load(tiny_llama, adapters={"sql": sql}) as model, pytest.raises(NotFoundError):
        model.generate("Hi", model="sqll")


@pytest.mark.parametrize("place", ["named", "added", "model"])
@pytest.mark.parametrize("file", ["chat_template.jinja", "tokenizer_config.json"])
def test_an_adapter_has_its_own_template_and_defaults(tiny_llama, sql, tmp_path, place, file):
    defaults = {"max_new_tokens": 5, "repetition_penalty": 1.7, "suppress_tokens": list(range(3, 4000))}
    own = with_defaults(sql, tmp_path / "own", **defaults)
    (own / file).write_text(TEMPLATE if file.endswith("jinja") else json.dumps({"chat_template": TEMPLATE}))
    expected = adapters.oracle_for(sql, tiny_llama).generate("Q: Hi<|endoftext|>A:", **defaults)

    named = {} if place == "model" else {"adapter_id": "own"}
    settings = {"adapters": {"own": own}} if place == "named" else {}
    with sagegen.load(own if place == "model" else tiny_llama, **settings) as model:
        if place == "added":
            model.add_adapter("own", own)
        assert new_tokens(model, CHAT, **named) == expected
        if named:
            tokenizer = AutoTokenizer.from_pretrained(tiny_llama)
            plain = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, tokenize=False)
            base = oracle.Oracle(tiny_llama).generate(plain, max_new_tokens=6)
            assert new_tokens(model, CHAT, max_new_tokens=6) == base


def test_an_adapter_has_its_own_end_token_and_no_token_that_its_base_lacks(tiny_llama, sql, tmp_path):
    own = shutil.copytree(sql, tmp_path / "own")
    tokenizer = AutoTokenizer.from_pretrained(tiny_llama, eos_token="<|endoftext|>")
    tokenizer.chat_template = "\n{% for m in messages %}Q: {{ m.content + eos_token }}{% endfor %}A:"
    tokenizer.save_pretrained(own)
    with sagegen.load(tiny_llama, adapters={"own": own}) as model:
        expected = tokenizer.apply_chat_template(CHAT, return_dict=False)
        assert model.tokenize({"messages": CHAT, "model": "own"})["tokens"] == expected
        assert new_tokens(model, "Hi", adapter_id="own", logit_bias={"0": 100}) == [[0]]

        tokenizer.add_special_tokens({"additional_special_tokens": ["<|eot|>"]})
        tokenizer.chat_template = "{{ messages[0].content }}<|eot|>"
        tokenizer.save_pretrained(own)
        with pytest.raises(AdapterError, match=r"'<\|eot\|>', which its base lacks"):
            model.add_adapter("other", own)


def test_an_adapter_that_is_the_model_keeps_its_template_in_a_bundle(sql, tmp_path):
    own = shutil.copytree(sql, tmp_path / "own")
    (own / "chat_template.jinja").write_text(TEMPLATE)
    write_folder(plan(own, pinned=False), tmp_path / "bundle")
    with sagegen.load(tmp_path / "bundle") as model:
        assert model.tokenizer_info()["chat_template"] == TEMPLATE


def test_an_adapter_with_a_default_that_sagegen_lacks_is_refused(tiny_llama, sql, tmp_path):
    own = with_defaults(sql, tmp_path / "own", penalty_alpha=0.6)
    with sagegen.load(tiny_llama) as model:
        with pytest.raises(AdapterError, match="penalty_alpha"):
            model.add_adapter("own", own)
        assert not model.info.adapters


@pytest.mark.parametrize(
    ("default", "way_out"),
    [
        ({"penalty_alpha": 0.6}, {"config": {"penalty_alpha": False}}),
        ({"eta_cutoff": 0.001}, {"config": {"eta_cutoff": False}}),
        ({"watermarking_config": {"bias": 2.0}}, {"config": {"watermarking_config": False}}),
        ({"num_beams": 64}, {"parameters": {"num_beams": 2}}),
    ],
)
def test_a_default_that_cannot_be_applied_stops_the_start(tiny_llama, tmp_path, default, way_out):
    folder = with_defaults(tiny_llama, tmp_path / "model", output_scores=True, best_of=3, **default)
    [(table, values)] = way_out.items()
    with pytest.raises(LoadError, match=f"--set {table}.{min(values)}="):
        sagegen.load(folder)
    with sagegen.load(folder, **way_out) as model:
        assert len(new_tokens(model, "Hi", max_new_tokens=2)[0]) == 2


@pytest.mark.parametrize("beams", [1, 4])
def test_marians_defaults_give_transformers_answers(tmp_path, beams):
    folder = tiny.save(tmp_path / "plain", "marian")
    prompts = [f"{prompt} {number}" for number in range(2) for prompt in oracle.PROMPTS]
    usual = {"num_beams": beams, "max_new_tokens": 8}
    [plain] = oracle.Oracle(folder).generate(prompts[0], **usual)
    rules = {
        "sequence_bias": [[plain[:2], -4.0], [plain[1:2], -1.0], [[plain[2], 7], 3.0], [[plain[0], 7], 3.0]],
        "encoder_no_repeat_ngram_size": 1,
        "bad_words_ids": [[token] for token in range(100, 4000)],
        "repetition_penalty": 1.5,
        "renormalize_logits": True,
    }
    folder = with_defaults(folder, tmp_path / "model", **usual, **rules)
    judge = oracle.Oracle(folder)
    with sagegen.load(folder) as model:
        answers = [new_tokens(model, prompt) for prompt in prompts]
        assert answers == [judge.generate(prompt) for prompt in prompts]
        assert answers[0] != new_tokens(model, prompts[0], sequence_bias=[])
        unnormalized = [new_tokens(model, prompt, renormalize_logits=False) for prompt in prompts]
    assert (answers != unnormalized) == (beams > 1)


@pytest.mark.parametrize("size", [1, 2, 3])
def test_no_run_of_the_prompt_is_copied(llama, tiny_llama, size):
    judge = oracle.Oracle(tiny_llama)
    prompt = " one one one two two two"
    rules = {"sequence_bias": [[judge.encode(" one")[0].tolist(), 30.0]]}
    free = new_tokens(llama, prompt, **rules)
    rules |= {"encoder_no_repeat_ngram_size": size, "max_new_tokens": 6}
    assert new_tokens(llama, prompt, **rules) == judge.generate(prompt, **rules)
    assert new_tokens(llama, prompt, **rules) != free


def test_a_chat_ends_at_its_turn_and_a_plain_prompt_does_not(tiny_llama):
    end_of_turn = {"logit_bias": {"2": 100}, "max_new_tokens": 3}
    with sagegen.load(tiny_llama, config={"eos_token_id": 0}) as model:
        both = model.answer({"inputs": ["Hi", CHAT], "details": True, **end_of_turn})
        assert [own[0]["details"]["finish_reason"] for own in both] == ["length", "eos_token"]
        formatted = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
        assert new_tokens(model, formatted, **end_of_turn) == [[2]]
        assert new_tokens(model, CHAT, ignore_eos=True, **end_of_turn) == [[2, 2, 2]]


@pytest.mark.parametrize("key", ["user", "safety_identifier", "cache_salt"])
@pytest.mark.parametrize("name", ["tiny_llama", "tiny_t5"])
def test_end_users_share_no_cached_block(request, name, key):
    with sagegen.load(request.getfixturevalue(name), parameters={"max_new_tokens": 1}) as model:

        def cached(shape, **who):
            before = model.stats().cached_prompt_tokens
            model.answer({shape: "a secret " * 40, **who})
            return model.stats().cached_prompt_tokens - before

        assert [cached("prompt", **{key: "anna"}), cached("prompt", **{key: "bo"}), cached("prompt")] == [
            0
        ] * 3
        assert cached("inputs", **{key: "anna"}) > 0 and cached("inputs") > 0


@pytest.mark.parametrize("preset", sorted(PRESETS))
def test_a_near_miss_is_refused_under_every_preset(llama, preset):
    settings = load_settings(None, {"preset": preset})
    for key, value, meant in (
        ("adapter", "sql", "adapter_id"),
        ("lora_name", "sql", "adapter_id"),
        ("max_new_token", 4, "max_new_tokens"),
        ("maxNewTokens", 4, "max_new_tokens"),
        ("streaming", True, "stream"),
        ("topk", 4, "top_k"),
        ("top_q", 4, "top_"),
        ("temprature", 1, "temperature"),
        ("num_baems", 2, "num_beams"),
        ("max_len", 4, "max_length"),
        ("model_id", "sql", "'model'"),
        ("extra_body", {"model": "sql"}, "its model"),
        ("config", {"max_new_token": 2}, "its max_new_tokens"),
        ("options", {"max_new_tokens": 2}, "in parameters"),
        ("generation_config", {"Max new tokens": 2}, "in parameters"),
        ("response_format", {"type": "json_object", "json_schema": {"schema": {}}}, "no effect"),
    ):
        for body in ({"inputs": "Hi"}, {"messages": CHAT}):
            with pytest.raises(RequestError, match=meant):
                parse(body | {key: value}, settings, llama.info)
    with pytest.raises(RequestError, match="include_usage"):
        parse({"messages": CHAT, "stream_options": {"includeUsage": True}}, settings, llama.info)
    labels = {"uid": 1, "user_id": 1, "session_id": 1, "request_id": 1, "history": [], "client": {"os": "x"}}
    labels |= dict.fromkeys(("sample_id", "mode", "speed", "stream_id", "task", "step", "text"), 1)
    labels |= {"meta": {"n": 3}}
    body = {"inputs": "Hi", "options": {"wait_for_model": True, "trace": 1}, **labels}
    assert parse(body, settings, llama.info).ignored_keys == tuple(labels)


def test_beams_with_very_many_end_tokens_are_refused(llama):
    body = {"inputs": "a", "max_new_tokens": 2, "num_beams": 8, "top_n_tokens": 20}
    with pytest.raises(RequestError, match=r"eos_token_id has 4,096 tokens.*limit is 16"):
        llama.answer(body | {"eos_token_id": list(range(4096))})
    assert llama.answer(body | {"eos_token_id": list(range(16))})


def test_half_a_surrogate_pair_anywhere_spoils_only_its_own_record(llama):
    half = "\ud800"
    values = (half, [half], [[half]], [[[half], half]], {half: half}, {"type": half}, {"1": half})
    values += ({"type": "regex", "value": half}, {"type": "json", "value": {"const": half}})
    keys = (*PARAMETER_NAMES, "id", "model", "user", "options", "stream_options", "tool_choice", half)
    keys += ("chat_template_kwargs", "logprobs", "top_logprobs", "echo", "stream", "parameters")
    for shape in ({"inputs": "Hi"}, {"messages": CHAT}, {"prompt": "Hi"}):
        records = [shape | {"max_tokens": 1, key: value} for key in keys for value in values]
        *lines, last = llama.answer([*records, shape])
        assert "error" not in last
        assert {line.get("error_type") for line in lines} == {None, "validation"}
