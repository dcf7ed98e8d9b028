"""Checkpoints as people really have them, and what is said when one cannot be served."""

import gc
import json
import os
import shutil
import sys
import threading
import time
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import BertConfig, EncoderDecoderConfig, GPT2Config, LEDConfig

import sagegen
from sagegen.errors import GenerationError, LoadError, SettingsError
from sagegen.hooks.pipeline import HookedModel
from sagegen.kernels.cpu import replay
from sagegen.models.facts import ModelFacts, Window
from sagegen.models.hf_runner.calls import BatchedCalls
from sagegen.settings import Settings
from support import SMOL, oracle, tiny
from support.oracle import Oracle
from support.rig import Rig

REMOTE_CODE = """
from transformers import GPT2Config, GPT2LMHeadModel

class OwnConfig(GPT2Config):
    model_type = "own"

class OwnModel(GPT2LMHeadModel):
    config_class = OwnConfig
"""


@pytest.fixture
def folder(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama, tmp_path / "model")


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def edit_weights(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def check(folder, judge, **settings):
    with Rig(folder, **settings) as rig:
        judge.check_greedy("Hello there", rig.run("Hello there", max_new_tokens=6))
        return rig.runner


def test_sharded_weights(tiny_llama, tmp_path):
    oracle.load(tiny_llama).save_pretrained(tmp_path, max_shard_size="100KB")
    tiny.tokenizer(SMOL).save_pretrained(tmp_path)
    assert len(list(tmp_path.glob("*.safetensors"))) > 3
    check(tmp_path, Oracle(tiny_llama))


@pytest.mark.parametrize("runner", ["auto", "general"])
def test_pickled_code_is_never_run(folder, runner):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(folder / "sprung"),)

    torch.save({**load_file(folder / "model.safetensors"), "trap": Trap()}, folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    with pytest.raises(LoadError, match=r"pytorch_model\.bin.*pickled code is never run"):
        Rig(folder, runner=runner)
    assert not (folder / "sprung").exists()


def test_a_missing_tensor_is_an_error_and_not_a_random_layer(folder):
    edit_weights(folder, lambda tensors: tensors.pop("model.layers.1.mlp.up_proj.weight"))
    with pytest.raises(LoadError, match=r"lack 1 of the tensors.*layers\.1\.mlp\.up_proj"):
        Rig(folder)


def test_a_config_that_does_not_match_the_weights_is_named(folder):
    with pytest.raises(
        LoadError, match=r"gate_proj.weight .* is \(88, 64\), but the model's config makes it \(99, 64\)"
    ):
        Rig(folder, config={"intermediate_size": 99})


def test_config_overrides_apply_and_an_unknown_one_suggests_the_nearest(folder):
    judge = Oracle(folder, oracle.load(folder, rope_parameters={"rope_type": "default", "rope_theta": 7.0}))
    check(folder, judge, config={"rope_theta": 7.0})
    with pytest.raises(SettingsError, match="Did you mean 'max_position_embeddings'"):
        Rig(folder, config={"max_position_embedding": 99})


def test_remote_code_runs_only_on_request(tmp_path):
    folder = tiny.save(tmp_path, "gpt2")
    judge = Oracle(folder)
    (folder / "own.py").write_text(REMOTE_CODE)
    edit(
        folder / "config.json",
        model_type="own",
        auto_map={"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"},
    )
    with pytest.raises(LoadError, match="trust_remote_code"):
        Rig(folder)
    assert check(folder, judge, trust_remote_code=True).capacity.batches


def test_any_of_several_end_tokens_stops(folder):
    (plain,) = Oracle(folder).generate("Hello", max_new_tokens=6)
    edit(folder / "generation_config.json", eos_token_id=[7, plain[3]])
    with Rig(folder) as rig:
        (end,) = rig.run("Hello").completions
    assert (len(end.tokens), end.finish_reason) == (4, "eos_token")


@pytest.mark.parametrize("settings", [{}, {"kernels": "torch"}, {"quantize": "int8"}, {"runner": "general"}])
def test_logits_that_are_not_finite_fail_their_request_and_no_later_one(folder, settings):
    (poison,) = tiny.tokenizer(SMOL).encode(" poison")
    edit_weights(folder, lambda tensors: tensors["model.embed_tokens.weight"][poison].fill_(torch.nan))
    with Rig(folder, prefix_cache=False, **settings) as rig:
        before = rig.run("Hello", max_new_tokens=5).tokens
        spoiled, beside = rig.add("Some words and then poison and more"), rig.add("Hello", max_new_tokens=5)
        rig.finish()
        assert isinstance(spoiled.events[0].error, GenerationError)
        assert beside.tokens == rig.run("Hello", max_new_tokens=5).tokens == before


def test_a_model_that_cannot_generate_does_not_start(folder):
    edit_weights(folder, lambda tensors: tensors["model.norm.weight"].fill_(torch.inf))
    with pytest.raises(LoadError, match=r"cannot generate.*not finite"):
        sagegen.load(folder)


@pytest.mark.parametrize("kernels", ["auto", "torch", "triton"])
@pytest.mark.parametrize("factors", [{"wo": 1e5}, {"wi_0": 400, "wi_1": 400}], ids=["result", "gate"])
def test_t5_in_float16_survives_a_feed_forward_layer_that_overflows_it(factors, kernels, tiny_t5, tmp_path):
    folder, layer = shutil.copytree(tiny_t5, tmp_path / "t5"), "encoder.block.0.layer.1.DenseReluDense"
    edit_weights(
        folder, lambda tensors: [tensors[f"{layer}.{name}.weight"].mul_(by) for name, by in factors.items()]
    )
    with Rig(folder, dtype="float16", kernels=kernels) as rig:
        handle = rig.run("Hello there", max_new_tokens=2)
    torch.testing.assert_close(
        handle.logits, Oracle(folder).logits("Hello there", handle.tokens), atol=0.3, rtol=0
    )


def test_without_numba_the_tuned_runner_runs_on_torch_and_says_so(tiny_llama, monkeypatch):
    for name in [name for name in sys.modules if name.startswith("sagegen.kernels.cpu")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "numba", None)
    runner = check(tiny_llama, Oracle(tiny_llama))
    assert runner.name == "llama on torch kernels"
    assert "the CPU kernels are off" in runner.notes[0]


def test_an_end_token_under_config_beats_the_generation_config(tiny_llama):
    (plain,) = Oracle(tiny_llama).generate("Hello", max_new_tokens=6)
    with Rig(tiny_llama, config={"eos_token_id": plain[2]}) as rig:
        assert rig.run("Hello").tokens == plain[:3]


def test_an_encoder_and_a_decoder_may_each_have_their_own_window():
    led = LEDConfig(max_encoder_position_embeddings=16384, max_decoder_position_embeddings=1024)
    pair = EncoderDecoderConfig.from_encoder_decoder_configs(BertConfig(), GPT2Config())
    assert [ModelFacts(config.to_dict(), {}).window(Settings()) for config in (led, pair)] == [
        Window(16384, 1024),
        Window(512, 1024),
    ]


def test_running_out_of_gpu_memory_while_loading_names_the_remedies(tiny_llama, monkeypatch):
    monkeypatch.setattr("sagegen.models.weights.Weights.read", Mock(side_effect=torch.OutOfMemoryError))
    with pytest.raises(LoadError, match=r"too little memory.*Quantize.*max_step_tokens"):
        sagegen.load(tiny_llama)


def test_a_cache_smaller_than_the_window_is_said_at_start(tiny_llama):
    with sagegen.load(tiny_llama, cache_memory="128KiB") as model:
        assert f"too small for a prompt of over {model.info.cache_tokens:,} tokens" in str(model.info)


def test_a_model_whose_padded_batch_is_not_finite_runs_one_request_at_a_time(tiny_llama, monkeypatch):
    def spoiled(self, spans, states):
        logits, states = run(self, spans, states)
        return logits * torch.nan, states

    run = BatchedCalls.run
    monkeypatch.setattr(BatchedCalls, "run", spoiled)
    assert not check(tiny_llama, Oracle(tiny_llama), runner="general").capacity.batches
    with HookedModel(tiny_llama, overrides={"runner": "general"}) as model:
        assert model.concurrency == 1


@pytest.mark.parametrize("settings", [{}, {"kernels": "torch"}, {"runner": "general"}])
def test_closing_frees_the_tensors_while_the_model_is_still_held(tiny_llama, settings):
    def tensor_bytes():
        gc.collect()
        return sum(one.nbytes for one in gc.get_objects() if type(one) in (torch.Tensor, torch.nn.Parameter))

    before = tensor_bytes()
    with sagegen.load(tiny_llama, **settings) as model:
        held = tensor_bytes() - before
    assert tensor_bytes() - before < held / 100 and model.problem()


def test_closing_waits_for_threads_that_end_late(tiny_llama, monkeypatch):
    help_out = replay._run_helper
    monkeypatch.setattr(replay, "_run_helper", lambda *arguments: (help_out(*arguments), time.sleep(1)))
    before = set(threading.enumerate())
    with sagegen.load(tiny_llama, threads=3):
        ours = [one for one in set(threading.enumerate()) - before if one.name.startswith("sagegen")]
    assert len(ours) == 4  # two for the kernels, their compiler, and the engine
    assert not any(one.is_alive() for one in ours)
