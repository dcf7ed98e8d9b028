"""Adapters answer as peft does."""

import json

import pytest
from peft import IA3Config, PromptTuningConfig
from transformers import AutoTokenizer

import sagegen
from sagegen.errors import LoadError, RequestError
from support import adapters, tiny
from support.oracle import PROMPTS, Oracle
from support.rig import Rig

PROMPT = PROMPTS[2]


def check(folder, oracle, runner, prompt=PROMPT, **settings):
    with Rig(folder, **settings) as rig:
        assert rig.runner.name.startswith(runner), rig.runner.notes
        handle = rig.run(prompt, max_new_tokens=10)
        oracle.check_greedy(prompt, handle)
        return handle.tokens


@pytest.mark.parametrize("family", ["llama", "t5"])
def test_a_lora_folder_is_a_model_and_is_merged_into_the_tuned_runner(family, request, tmp_path):
    base = request.getfixturevalue(f"tiny_{family}")
    adapters.save(tmp_path, base, use_rslora=family == "t5")
    tokens = check(tmp_path, adapters.oracle_for(tmp_path, base), family)
    assert [tokens] != Oracle(base).generate(PROMPT, max_new_tokens=10)


@pytest.mark.parametrize(
    "options",
    [
        {"use_dora": True},
        {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"v_proj": 32}},
        {"modules_to_save": ["norm"]},
        {"config": IA3Config(task_type="CAUSAL_LM")},
    ],
    ids=["dora", "patterns", "saved-modules", "ia3"],
)
def test_other_kinds_are_served_through_peft(options, tiny_llama, tmp_path):
    adapters.save(tmp_path, tiny_llama, **options)
    check(tmp_path, adapters.oracle_for(tmp_path, tiny_llama), "general")


def test_an_adapter_with_added_tokens_and_its_own_tokenizer(tiny_llama, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(tiny_llama)
    tokenizer.add_tokens(["<tool>", "<done>"])

    def grow(model):
        model.resize_token_embeddings(len(tokenizer), pad_to_multiple_of=8, mean_resizing=False)

    adapters.save(tmp_path, tiny_llama, prepare=grow)
    tokenizer.save_pretrained(tmp_path)
    with pytest.raises(LoadError, match="changes the vocabulary"):
        Rig(tiny_llama, adapters={"a": str(tmp_path)})
    oracle = adapters.oracle_for(tmp_path, tiny_llama, prepare=grow, tokenizer=tmp_path)
    check(tmp_path, oracle, "general", "Call <tool> and then <done>")


@pytest.fixture(scope="module", params=["llama", "t5"])
def eight(request, tmp_path_factory):
    """A base, and eight adapters of several ranks on different layers, with an oracle for each."""
    base, root = request.getfixturevalue(f"tiny_{request.param}"), tmp_path_factory.mktemp("eight")
    few = ["q_proj", "v_proj"] if request.param == "llama" else ["q", "v"]
    folders = {
        f"task.{n}": adapters.save(
            root / str(n), base, seed=n, r=2 + n, target_modules=few if n % 2 else "all-linear"
        )
        for n in range(8)
    }
    oracles = {name: adapters.oracle_for(folder, base) for name, folder in folders.items()}
    return base, {name: str(folder) for name, folder in folders.items()}, oracles | {None: Oracle(base)}


@pytest.mark.parametrize(
    "settings", [{}, {"kernels": "torch"}, {"runner": "general"}], ids=["numba", "torch", "general"]
)
def test_eight_adapters_and_the_base_in_one_batch_each_answer_as_alone(eight, settings):
    base, folders, oracles = eight
    with Rig(base, adapters=folders, **settings) as rig:
        assert (rig.runner.name == "general") == ("runner" in settings)
        rig.run(PROMPT, max_new_tokens=1)  # the base's cache entries must serve no adapter
        handles = {name: rig.add(PROMPT, max_new_tokens=6, adapter_id=name) for name in oracles}
        rig.finish()
        assert max(len({span.adapter for span in spans}) for spans in rig.steps) == 9
        with pytest.raises(RequestError, match=r"'typo' is not an adapter. The adapters are task.0, task.1"):
            rig.add(PROMPT, adapter_id="typo")
    for name, handle in handles.items():
        oracles[name].check_greedy(PROMPT, handle)
    assert len({tuple(handle.tokens) for handle in handles.values()}) > 6


def test_beside_named_adapters_the_model_s_own_is_the_default_and_stays_out_of_theirs(eight):
    _, folders, oracles = eight
    with Rig(folders["task.0"], adapters={"other": folders["task.1"]}) as rig:
        oracles["task.0"].check_greedy(PROMPT, rig.run(PROMPT, max_new_tokens=6))
        oracles["task.1"].check_greedy(PROMPT, rig.run(PROMPT, max_new_tokens=6, adapter_id="other"))


def test_an_openai_body_chooses_its_adapter_with_model(eight):
    base, folders, oracles = eight
    with sagegen.load(base, adapters={"french": folders["task.0"]}, endpoint_name="my-endpoint") as model:
        for name, oracle in (("french", oracles["task.0"]), ("my-endpoint", oracles[None])):
            (choice,) = model.answer({"model": name, "prompt": PROMPT, "max_tokens": 5})["choices"]
            assert choice["text"] == oracle.text(PROMPT, max_new_tokens=5)


def test_kinds_that_cannot_be_served_are_refused_by_name(tiny_llama, tmp_path):
    tuning = adapters.save(
        tmp_path / "a", tiny_llama, PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    )
    with pytest.raises(LoadError, match="PROMPT_TUNING adapter"):
        Rig(tuning)
    dora = adapters.save(tmp_path / "b", tiny_llama, use_dora=True)
    with pytest.raises(LoadError, match="DORA adapter, and only LoRA adapters can share a base"):
        Rig(tiny_llama, adapters={"dora": str(dora)})


@pytest.mark.parametrize(("key", "value"), [("init_lora_weights", "pissa"), ("bias", "all")])
def test_an_adapter_that_would_change_the_shared_base_is_refused(key, value, tiny_llama, tmp_path):
    adapters.save(tmp_path, tiny_llama, **{key: value})
    with pytest.raises(LoadError, match=f'{key} is "{value}".*Serve it alone'):
        Rig(tiny_llama, adapters={"a": str(tmp_path)})


@pytest.mark.parametrize("other", [{"hidden_size": 32}, {"num_hidden_layers": 1}])
def test_an_adapter_on_the_wrong_base_is_refused(other, tiny_llama, tmp_path):
    adapter, base = (
        adapters.save(tmp_path / "adapter", tiny_llama),
        tiny.save(tmp_path / "base", "llama", **other),
    )
    with pytest.raises(LoadError, match="Set base_model to the model it was trained on"):
        Rig(adapter, base_model=str(base))


def test_a_base_that_existed_only_in_training_is_named_and_can_be_set(tiny_llama, tmp_path):
    adapters.save(tmp_path, tiny_llama)
    config = json.loads((tmp_path / "adapter_config.json").read_text())
    (tmp_path / "adapter_config.json").write_text(
        json.dumps(config | {"base_model_name_or_path": "/opt/ml/gone"})
    )
    with pytest.raises(LoadError, match="base_model"):
        Rig(tmp_path)
    check(tmp_path, adapters.oracle_for(tmp_path, tiny_llama), "llama", base_model=str(tiny_llama))
