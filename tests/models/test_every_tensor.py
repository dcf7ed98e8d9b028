"""Every saved tensor is used, or the load is refused by name."""

import json
import shutil
from contextlib import contextmanager

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from sagegen.errors import LoadError, RequestError
from sagegen.models.lora_targets import is_targeted
from support import adapters, oracle, tiny
from support.oracle import Oracle
from support.rig import Rig

PROMPT = "Hello there"
RUNNERS = ["auto", "general"]
WAYS = ["model", "named", "added"]


def rewrite(folder, change):
    (file,) = folder.glob("*.safetensors")
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    save_file(change(tensors), file, {"format": "pt"})
    return folder


def renamed(rename):
    return lambda tensors: {rename(name): tensor for name, tensor in tensors.items()}


def without(part):
    return lambda tensors: {name: tensor for name, tensor in tensors.items() if part not in name}


def plus(*names):
    return lambda tensors: tensors | {name: torch.ones(4) for name in names}


def configure(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.fixture(scope="module")
def trained(tiny_llama, tmp_path_factory):
    folder = adapters.save(tmp_path_factory.mktemp("trained"), tiny_llama)
    return folder, adapters.oracle_for(folder, tiny_llama)


@pytest.fixture
def lora(trained, tmp_path):
    return shutil.copytree(trained[0], tmp_path / "lora")


@pytest.fixture
def llama(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama, tmp_path / "llama")


@contextmanager
def serving(adapter, base, way, runner):
    """Gives a function that asks the adapter."""
    named = {"a": str(adapter)} if way == "named" else {}
    with Rig(adapter if way == "model" else base, runner=runner, adapters=named) as rig:
        if way == "added":
            rig.adapters.add("a", adapter)
        assert (rig.runner.name == "general") == (runner == "general")
        yield lambda: rig.run(PROMPT, max_new_tokens=3, adapter_id=None if way == "model" else "a")


def check(folder, judge, runner):
    with Rig(folder, runner=runner) as rig:
        assert (rig.runner.name == "general") == (runner == "general"), rig.runner.notes
        judge.check_greedy(PROMPT, rig.run(PROMPT, max_new_tokens=3))


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize(
    ("way", "rename"),
    [
        *((way, lambda name: f"_orig_mod.{name}") for way in WAYS),
        ("model", lambda name: name.replace("base_model.model.", "base_model.model._orig_mod.")),
        ("named", lambda name: f"module.{name}".replace(".weight", ".default.weight")),
        ("added", lambda name: name.removeprefix("base_model.model.")),
    ],
)
def test_a_lora_saved_through_a_wrapper_answers_as_itself(way, rename, runner, lora, trained, tiny_llama):
    with serving(rewrite(lora, renamed(rename)), tiny_llama, way, runner) as ask:
        trained[1].check_greedy(PROMPT, ask())


LORA_FAULTS = {
    "holds no tensors": lambda tensors: {},
    "only empty ones": lambda tensors: {name: torch.empty(0) for name in tensors},
    r"lacks the weights for 'model\.layers\.1\.mlp\.down_proj": without("layers.1."),
    r"layers\.0\.mlp\.up_proj": without("layers.0.mlp.up_proj.lora_B"),
    r"stray\.weight": plus("base_model.model.stray.weight"),
    r"net\.layers\.0": renamed(lambda name: name.replace("model.layers", "net.layers")),
    "the same tensor as": lambda tensors: tensors | {f"_orig_mod.{n}": t + 1 for n, t in tensors.items()},
}


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("cause", LORA_FAULTS)
def test_a_lora_that_is_not_whole_is_refused_by_name(cause, way, runner, lora, tiny_llama):
    rewrite(lora, LORA_FAULTS[cause])
    with pytest.raises((LoadError, RequestError), match=cause), serving(lora, tiny_llama, way, runner):
        pass


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["q_proj", "absent"], "layers_to_transform": 1},
        {"target_modules": ["v_proj"], "layers_to_transform": [0], "layers_pattern": "layers"},
        {"target_modules": r".*\.1\.mlp\..*_proj"},
        {"target_modules": ["q_proj", "up_proj"], "exclude_modules": ["0.mlp.up_proj"]},
        {"target_modules": ["model.layers.1.self_attn.k_proj"]},
    ],
    ids=str,
)
def test_a_lora_that_was_trained_on_some_layers_is_whole(options, tiny_llama, tmp_path):
    adapters.save(tmp_path, tiny_llama, **options)
    config = json.loads((tmp_path / "adapter_config.json").read_text())
    judge = adapters.oracle_for(tmp_path, tiny_llama)
    by_peft = {
        name for name, layer in judge.model.get_base_model().named_modules() if hasattr(layer, "lora_A")
    }
    linear = [
        name for name, layer in oracle.load(tiny_llama).named_modules() if type(layer) is torch.nn.Linear
    ]
    assert {name for name in linear if is_targeted(name, config)} == by_peft
    check(tmp_path, judge, "auto")


@pytest.mark.parametrize("keys", [{"layers_to_transform": ["1"]}, {"target_modules": "q_proj("}], ids=str)
def test_targets_that_cannot_be_read_are_refused(keys, lora):
    configure(lora / "adapter_config.json", **{"target_modules": ["q_proj"], **keys})
    with pytest.raises(LoadError, match=r"layers_to_transform.*cannot be read"):
        Rig(lora)


def test_a_dora_that_lacks_its_magnitudes_is_refused(tiny_llama, tmp_path):
    rewrite(adapters.save(tmp_path, tiny_llama, use_dora=True), without("magnitude"))
    with pytest.raises(LoadError, match=r"lacks the weights for .*lora_magnitude_vector"):
        Rig(tmp_path)


def test_an_option_that_peft_would_drop_is_refused_and_one_for_training_is_not(lora, trained):
    configure(lora / "adapter_config.json", lorap_emb_lr=1e-6, from_a_later_peft=None)
    check(lora, trained[1], "auto")
    configure(lora / "adapter_config.json", from_a_later_peft=True)
    with pytest.raises(LoadError, match=r"sets 'from_a_later_peft' to .*does not know"):
        Rig(lora)


def test_a_named_adapter_may_repeat_its_base_s_embeddings_but_not_change_them(tiny_llama, tmp_path):
    adapters.save(tmp_path, tiny_llama, prepare=lambda model: None)  # which saves them
    with Rig(tiny_llama, adapters={"a": str(tmp_path)}) as rig:
        handle = rig.run(PROMPT, max_new_tokens=3, adapter_id="a")
    adapters.oracle_for(tmp_path, tiny_llama).check_greedy(PROMPT, handle)
    head = "base_model.model.lm_head.weight"
    rewrite(tmp_path, lambda tensors: tensors | {head: -tensors[head]})
    with pytest.raises(LoadError, match=r"replaces its base's lm_head\.weight.*Serve it alone"):
        Rig(tiny_llama, adapters={"a": str(tmp_path)})


def test_named_adapters_with_heads_of_their_own_leave_the_base_its_head(tiny_llama, tmp_path):
    options = {"modules_to_save": ["lm_head"], "prepare": lambda model: None}
    folders = {name: adapters.save(tmp_path / name, tiny_llama, seed=ord(name), **options) for name in "ab"}
    judges = {name: adapters.oracle_for(folder, tiny_llama) for name, folder in folders.items()}
    with Rig(tiny_llama, adapters={name: str(folder) for name, folder in folders.items()}) as rig:
        for name, judge in (judges | {None: Oracle(tiny_llama)}).items():
            judge.check_greedy(PROMPT, rig.run(PROMPT, max_new_tokens=3, adapter_id=name))


def test_a_token_that_an_adapter_added_never_gets_a_random_embedding(lora, trained, tiny_llama, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(tiny_llama)
    tokenizer.add_tokens(["<tool>"])
    tokenizer.save_pretrained(lora)
    with Rig(lora) as rig:
        trained[1].check_greedy(PROMPT, rig.run(PROMPT, max_new_tokens=3))
        with pytest.raises(RequestError, match="<tool>"):
            rig.add("Call <tool>")

    def grow(model):
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)

    headless = rewrite(adapters.save(tmp_path / "grown", tiny_llama, prepare=grow), without("lm_head"))
    with pytest.raises(LoadError, match=r"added tokens, but lacks their rows"):
        Rig(headless)


def test_a_lora_is_not_rounded_into_16_bit_weights(tmp_path):
    """Its update is below half a step of most weights in bfloat16, so merging would lose most of it."""
    base = tiny.save(tmp_path / "base", "llama", dtype=torch.bfloat16)
    adapter = adapters.save(tmp_path / "adapter", base, lora_alpha=0.05)

    def logits(model, adapter_id=None, **settings):
        with Rig(model, dtype="bfloat16", **settings) as rig:
            return rig.run(PROMPT, max_new_tokens=1, adapter_id=adapter_id).logits

    on_top = logits(base, "a", adapters={"a": str(adapter)}, kernels="torch")
    assert torch.equal(logits(adapter, kernels="torch"), on_top)
    by_peft = adapters.oracle_for(adapter, base, dtype=torch.bfloat16).logits(PROMPT, [0])
    torch.testing.assert_close(logits(adapter, runner="general"), by_peft, atol=0.008, rtol=0)


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize("wrapper", ["_orig_mod.", "module._orig_mod."])
def test_a_model_saved_through_a_wrapper_loads(wrapper, runner, llama, tiny_llama):
    check(rewrite(llama, renamed(lambda name: wrapper + name)), Oracle(tiny_llama), runner)


def as_peft_wraps_it(tensors):
    tensors = renamed(lambda name: name.replace("q_proj.", "q_proj.base_layer."))(tensors)
    return plus("model.layers.0.self_attn.q_proj.lora_A.default.weight")(tensors)


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (
            plus("model.layers.0.self_attn.q_proj.lora_A.weight"),
            r"not merged.*q_proj\.lora_A.*merge_and_unload",
        ),
        (as_peft_wraps_it, r"not merged.*q_proj\.lora_A"),
        (plus("model.layers.0.self_attn.q_proj.bias"), r"q_proj\.bias', for which the llama model"),
        (plus("score.weight"), r"'score\.weight'.*Correct the model_type"),
    ],
)
def test_a_tensor_that_the_model_has_no_place_for_is_refused_by_name(change, cause, runner, llama):
    with pytest.raises(LoadError, match=cause):
        Rig(rewrite(llama, change), runner=runner)


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize(
    ("family", "key"),
    [("llama", "num_hidden_layers"), ("gpt2", "n_layer"), ("t5", "num_layers"), ("bart", "decoder_layers")],
)
def test_more_layers_than_the_config_has_are_refused(family, key, runner, tmp_path):
    configure(tiny.save(tmp_path, family) / "config.json", **{key: 1})
    with pytest.raises(LoadError, match=r"hold '\S+\.1\.\S+' and \d+ more.*Correct the layers"):
        Rig(tmp_path, runner=runner)


LEFTOVERS = {
    "llama": [
        "model.layers.0.self_attn.rotary_emb.inv_freq", "v_head.summary.weight", "mtp.fc.weight",
        "model.layers.2.eh_proj.weight", "model.vision_tower.encoder.layers.7.fc1.weight",
    ],
    "gpt2": ["transformer.h.0.attn.bias", "transformer.h.0.attn.masked_bias"],
    "t5": ["decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"],
    "m2m_100": ["model.encoder.version", "model.decoder.embed_positions._float_tensor"],
}  # fmt: skip


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize("family", LEFTOVERS)
def test_leftovers_that_change_no_answer_are_passed_over(family, runner, tmp_path):
    judge = Oracle(tiny.save(tmp_path, family, num_nextn_predict_layers=1))
    rewrite(tmp_path, plus(*LEFTOVERS[family]))
    rewrite(tmp_path, lambda tensors: tensors | {"model.layers.0.mlp.up_proj.bias": torch.zeros(88)})
    check(tmp_path, judge, runner)


def test_copies_of_t5_s_embeddings_are_passed_over_only_if_they_are_the_same(tiny_t5, tmp_path):
    folder = shutil.copytree(tiny_t5, tmp_path / "t5")
    copy = "encoder.embed_tokens.weight"
    rewrite(folder, lambda tensors: tensors | {copy: tensors["shared.weight"].clone()})
    check(folder, Oracle(tiny_t5), "auto")
    rewrite(folder, lambda tensors: tensors | {copy: -tensors[copy]})
    with Rig(folder) as rig:
        assert f"{copy} differs" in rig.runner.notes[0]
        Oracle(folder).check_greedy(PROMPT, rig.run(PROMPT, max_new_tokens=3))


def test_a_t5_that_lost_its_own_head_is_refused(tiny_t5, tmp_path):
    folder = rewrite(shutil.copytree(tiny_t5, tmp_path / "t5"), without("lm_head"))
    configure(folder / "config.json", tie_word_embeddings=False)
    with pytest.raises(LoadError, match=r"lack lm_head\.weight"):
        Rig(folder)


def test_a_folder_with_a_model_and_an_adapter_is_refused(llama, lora):
    shutil.copytree(lora, llama, dirs_exist_ok=True)
    with pytest.raises(LoadError, match="holds both a model and an adapter"):
        Rig(llama)
