"""Recurrent states, mixtures of experts and transformers' own code, against transformers."""

import json
from functools import cache

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from sagegen.errors import LoadError, RequestError
from sagegen.kernels.triton.kernels import TritonKernels
from sagegen.kernels.triton.target import Target
from sagegen.models.transformers.recognize import gated_mlp_of, rms_norm_of
from support import SMOL, adapters, tiny
from support.graphs import Captures
from support.oracle import PROMPTS, Oracle
from support.rig import Rig

VOCABULARY = {"vocab_size": 49152}
EYES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
T5GEMMA_STACK = tiny.SHAPES["gemma2"] | VOCABULARY | {"layer_types": ["sliding_attention", "full_attention"]}
T5GEMMA = {
    "encoder": T5GEMMA_STACK | {"hidden_size": 48, "num_key_value_heads": 4},
    "decoder": T5GEMMA_STACK | {"bos_token_id": 1},
    "tie_word_embeddings": False,
}
T5GEMMA2_STACK = tiny.SHAPES["gemma3_text"] | VOCABULARY | {"layer_types": T5GEMMA_STACK["layer_types"]}
T5GEMMA2 = {
    "encoder": {
        "text_config": T5GEMMA2_STACK | {"sliding_window": 10},
        "vision_config": EYES,
        "eoi_token_index": 260,  # " the"
    },
    "decoder": T5GEMMA2_STACK | {"bos_token_id": 1},
}
GEMMA4 = {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "use_double_wide_mlp": True}
GEMMA4 |= {"final_logit_softcapping": 4.0}
# Each is a model_type, what its config has beyond the tiny shape, and the family that must run it.
MODELS = {
    "qwen3_moe": ("qwen3_moe", {"mlp_only_layers": [0], "num_hidden_layers": 3}, "qwen3moe"),
    "qwen3_5": ("qwen3_5_text", {}, "qwen3_5"),
    "qwen3_5_moe": ("qwen3_5_moe_text", {}, "qwen3_5"),
    "lfm2": ("lfm2", {}, "lfm2"),
    "gpt_oss": ("gpt_oss", {}, "gptoss"),
    "umt5": ("umt5", {"relative_attention_max_distance": 24}, "t5"),
    "t5gemma": ("t5gemma", T5GEMMA, "t5gemma"),
    "t5gemma2": ("t5gemma2", T5GEMMA2, "t5gemma2"),
    "gemma4": ("gemma4_text", GEMMA4, "gemma4"),
    "gemma4's code": ("gemma4_text", GEMMA4, "transformers' gemma4_text"),
    "granite4": ("granitemoehybrid", {}, "transformers' granitemoehybrid"),
}
LONG = PROMPTS[2] + PROMPTS[3]
BEAMS = {"num_beams": 3, "num_return_sequences": 2, "max_new_tokens": 4}


def rig_for(case, folder, **settings):
    return Rig(
        folder, runner="transformers" if MODELS[case][2].startswith("transformers'") else "auto", **settings
    )


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Gives a case's folder, its adapter's, and transformers' model without the adapter and with it."""

    @cache
    def save(case):
        model_type, overrides, _ = MODELS[case]
        folder = tmp_path_factory.mktemp(case)
        base = tiny.save(folder / "base", model_type, **overrides)
        targets = r"(?!lm_head).*\.(q|o|q_proj|k_proj|o_proj|out_proj|in_proj|in_proj_qkv|in_proj_a)"
        adapter = adapters.save(folder / "adapter", base, target_modules=targets)
        return base, adapter, Oracle(base), adapters.oracle_for(adapter, base)

    return save


@pytest.mark.parametrize("kernels", ["auto", "torch"])
@pytest.mark.parametrize("case", MODELS)
def test_mixed_lengths_chunks_preemption_a_cached_prefix_beams_and_an_adapter(case, kernels, saved):
    base, adapter, oracle, tuned_oracle = saved(case)
    settings = {"max_step_tokens": 37, "max_batch_size": 5, "adapters": {"a": str(adapter)}}
    with rig_for(case, base, kernels=kernels, **settings) as rig:
        assert rig.runner.name.startswith(f"{MODELS[case][2]} on "), rig.runner.notes
        short = rig.add(PROMPTS[1], max_new_tokens=9)
        long = rig.add(LONG, max_new_tokens=5)
        tuned = rig.add(PROMPTS[0], max_new_tokens=6, adapter_id="a")
        rig.finish()
        assert max(len({span.adapter for span in spans}) for spans in rig.steps) == 2

        first = rig.add(PROMPTS[4], max_new_tokens=8, min_new_tokens=8)
        search = rig.add(LONG, caller=first.request.caller, **BEAMS)
        rig.step(3)
        assert search.request.started and rig.core.scheduler.cached_tokens >= 64
        rig.add("No", max_new_tokens=1, num_return_sequences=2, do_sample=True)
        rig.finish()
        assert rig.core.scheduler.preemptions == 1
    oracle.check_greedy(PROMPTS[1], short)
    oracle.check_greedy(LONG, long)
    tuned_oracle.check_greedy(PROMPTS[0], tuned)
    assert search.all_tokens == oracle.generate(LONG, **BEAMS)


@pytest.mark.integration
@pytest.mark.parametrize("case", MODELS)
def test_on_the_triton_kernels(case, saved, monkeypatch):
    monkeypatch.setattr("sagegen.engine.state_cache._MIN_TOKENS", 16)
    base, adapter, oracle, tuned_oracle = saved(case)
    prompt = PROMPTS[3] + " then one day it found a box of"
    beams = {"num_beams": 2, "max_new_tokens": 3}
    settings = {"max_step_tokens": 12, "max_batch_size": 3, "adapters": {"a": str(adapter)}}
    with rig_for(case, base, kernels="triton", **settings) as rig:
        assert rig.runner.name == f"{MODELS[case][2]} on triton kernels" and rig.runner.notes == []
        plain = rig.add(prompt, max_new_tokens=2)
        tuned = rig.add(PROMPTS[1], max_new_tokens=3, adapter_id="a")
        rig.finish()
        first = rig.add("Hi", max_new_tokens=4, min_new_tokens=4)
        search = rig.add(prompt, caller=first.request.caller, **beams)
        rig.step(2)
        rig.add("No", max_new_tokens=1)
        rig.finish()
        assert rig.core.scheduler.cached_tokens >= 16 and rig.core.scheduler.preemptions == 1
    oracle.check_greedy(prompt, plain)
    tuned_oracle.check_greedy(PROMPTS[1], tuned)
    assert search.all_tokens == oracle.generate(prompt, **beams)


@pytest.mark.integration
@pytest.mark.parametrize("case", ["qwen3_5_moe", "gemma4", "gemma4's code", "t5gemma2"])
def test_graphs_of_padded_rows_replay_a_newer_model(case, saved, monkeypatch):
    captures = Captures()
    kernels = TritonKernels(torch.device("cpu"), torch.float32, 1, captures, target=Target(processors=1))
    monkeypatch.setattr("sagegen.kernels.torch.shapes._MAX_TOKENS", 16)
    monkeypatch.setattr("sagegen.kernels.torch.shapes._most_sequences", lambda batch: 2)
    monkeypatch.setattr("sagegen.models.loader.make_kernels", lambda *_: kernels)
    base, _, oracle, _ = saved(case)
    with rig_for(case, base, speculation=False) as rig:
        handles = {prompt: rig.add(prompt, max_new_tokens=2) for prompt in (PROMPTS[0], PROMPTS[1])}
        rig.finish()
        assert rig.runner.notes == [] and captures.replayed > captures.captured
    for prompt, handle in handles.items():
        oracle.check_greedy(prompt, handle)


@pytest.mark.parametrize("quantize", ["none", "int8", "int4"])
def test_a_hybrid_mixture_gives_the_same_bits_in_any_batch_and_chunks(quantize, saved):
    base, _, oracle, _ = saved("qwen3_5_moe")
    with Rig(base, quantize=quantize, prefix_cache=False, threads=2) as rig:
        alone = rig.run(LONG, max_new_tokens=3)
    with Rig(base, quantize=quantize, max_step_tokens=7) as rig:
        rig.add(PROMPTS[0], max_new_tokens=30)
        beside = rig.run(LONG, max_new_tokens=3)
    assert torch.equal(alone.logits, beside.logits)
    expected = oracle.logits(LONG, alone.tokens)
    assert (alone.logits - expected).norm() < {"none": 1e-4, "int8": 0.3, "int4": 0.9}[
        quantize
    ] * expected.norm()


def to_mxfp4(folder, widened):
    """Gives a gpt-oss random MXFP4 experts, and saves transformers' reading of them in `widened`."""
    tensors = load_file(folder / "model.safetensors")
    floats = dict(tensors)
    for name in [name for name in tensors if name.endswith("_proj")]:
        count, inputs, outputs = tensors.pop(name).shape
        blocks = torch.randint(256, (count, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(121, 125, blocks.shape[:3], dtype=torch.uint8)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        floats[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    save_file(floats, widened / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("kernels", ["auto", "torch", pytest.param("triton", marks=pytest.mark.integration)])
def test_mxfp4_experts_keep_their_values_and_their_size(kernels, tmp_path):
    folder, widened = (tiny.save(tmp_path / name, "gpt_oss") for name in ("packed", "widened"))
    to_mxfp4(folder, widened)
    prompt = PROMPTS[1] if kernels == "triton" else LONG
    with Rig(folder, kernels=kernels) as rig:
        Oracle(widened).check_greedy(prompt, rig.run(prompt, max_new_tokens=2))
        down = rig.runner._model._layers[0].mlp.down
    held = down.parts.values() if kernels == "auto" else (down.weight.levels, down.weight.scales)
    assert sum(tensor.nbytes for tensor in held) <= 4.5 / 8 * 5 * 64 * 64


def test_qwen3_5_with_eyes_and_with_its_experts_saved_together(tmp_path):
    eyes = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
    text = tiny.SHAPES["qwen3_5_text"] | VOCABULARY
    seeing = tiny.save(tmp_path / "seeing", "qwen3_5", text_config=text, vision_config=eyes)
    fused = tiny.save(tmp_path / "fused", "qwen3_moe", norm_topk_prob=True)
    save_file(Oracle(fused).model.state_dict(), fused / "model.safetensors", {"format": "pt"})
    for folder, family in ((seeing, "qwen3_5"), (fused, "qwen3moe")):
        with Rig(folder) as rig:
            assert rig.runner.name.startswith(family)
            Oracle(folder).check_greedy(PROMPTS[0], rig.run(PROMPTS[0], max_new_tokens=2))


def test_an_adapter_of_the_text_model_fits_a_qwen3_5_with_eyes(tmp_path):
    eyes = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
    text = tiny.SHAPES["qwen3_5_text"] | VOCABULARY
    base = tiny.save(tmp_path / "base", "qwen3_5", text_config=text, vision_config=eyes)
    adapter = adapters.save(tmp_path / "adapter", base)
    with Rig(adapter) as rig:
        assert rig.runner.name.startswith("qwen3_5")
        adapters.oracle_for(adapter, base).check_greedy(PROMPTS[0], rig.run(PROMPTS[0], max_new_tokens=2))


@pytest.mark.parametrize("runner", ["auto", "general"])
def test_a_mistral_that_also_sees_images_answers_text(runner, tmp_path):
    text = tiny.SHAPES["mistral"] | VOCABULARY | {"model_type": "mistral", "head_dim": 16}
    folder = tiny.save(tmp_path, "mistral3", text_config=text, vision_config=EYES | {"model_type": "pixtral"})
    with Rig(folder, runner=runner) as rig:
        assert rig.runner.name.startswith("general" if runner == "general" else "transformers' mistral3")
        Oracle(folder).check_greedy(PROMPTS[0], rig.run(PROMPTS[0], max_new_tokens=3))


def test_more_beams_than_there_are_states_for_are_refused(saved):
    with Rig(saved("lfm2")[0], max_batch_size=2) as rig:
        assert len(rig.run("Hi", num_beams=16, max_new_tokens=2).tokens) == 2
        with pytest.raises(RequestError, match=r"17 beams.*recurrent states of 16"):
            rig.add("Hi", num_beams=17)


def test_transformers_code_gets_speculation_rounding_and_a_16_bit_checkpoint_s_values(tmp_path):
    folder = tiny.save(tmp_path, "starcoder2", dtype=torch.bfloat16, **tiny.SHAPES["llama"])
    oracle = Oracle(folder)
    repeating = {"repetition_penalty": 0.05, "max_new_tokens": 8}
    with Rig(folder) as rig:
        oracle.check_greedy(LONG, rig.run(LONG, max_new_tokens=3))
        assert rig.run(" a b a b a", **repeating).all_tokens == oracle.generate(" a b a b a", **repeating)
        assert rig.core.totals["accepted_tokens"] > 0
        assert rig.runner._model._model.get_input_embeddings().table.dtype == torch.bfloat16
    with Rig(folder, quantize="int8") as rig:
        rounded = rig.run(LONG, max_new_tokens=1)
    expected = oracle.logits(LONG, rounded.tokens)
    assert 1e-4 < (rounded.logits - expected).norm() / expected.norm() < 0.1


def mix_in_the_last_token(forward):
    return lambda self, x: forward(self, x) + 0.2 * torch.nn.functional.pad(x, (0, 0, 1, -1))


def number_the_tokens(forward):
    return lambda self, x: forward(self, x) * (1 + torch.arange(x.shape[1]) // 5000)[:, None]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (mix_in_the_last_token, "one request's tokens reach another's"),
        (number_the_tokens, "number the tokens"),
    ],
)
def test_code_that_packing_would_change_is_refused_even_when_rounded(change, reason, tmp_path, monkeypatch):
    from transformers.models.starcoder2.modeling_starcoder2 import Starcoder2MLP

    monkeypatch.setattr(Starcoder2MLP, "forward", change(Starcoder2MLP.forward))
    with pytest.raises(LoadError, match=reason):
        Rig(tiny.save(tmp_path, "starcoder2", **tiny.SHAPES["llama"]), quantize="int4")


def test_attention_in_chunks_is_refused_though_no_short_prompt_shows_it(tmp_path):
    sizes = {"head_dim": 16, "intermediate_size_mlp": 64, "moe_layers": [], "attn_temperature_tuning": False}
    folder = tiny.save(tmp_path, "llama4_text", attention_chunk_size=1000, **tiny.SHAPES["llama"], **sizes)
    with pytest.raises(LoadError, match="neither causal nor a sliding window"):
        Rig(folder, runner="transformers")


@pytest.mark.integration
def test_a_real_model_on_transformers_code():
    with Rig(SMOL, runner="transformers") as rig:
        assert rig.runner.name == "transformers' llama on numba kernels"
        Oracle(SMOL).check_greedy(PROMPTS[2], rig.run(PROMPTS[2], max_new_tokens=6))


@pytest.mark.parametrize(
    ("model_type", "sizes"),
    [
        ("gpt_neo", {"num_layers": 2, "attention_types": [[["global", "local"], 1]], "window_size": 40}),
        ("roberta", {"is_decoder": True, "max_position_embeddings": 200, "pad_token_id": 1}),
        ("mamba", {"state_size": 4}),
    ],
)
def test_older_attention_shifted_positions_and_the_first_mamba_in_chunks(model_type, sizes, tmp_path):
    folder = tiny.save(tmp_path, model_type, **tiny.SHAPES["llama"] | sizes)
    with Rig(folder, max_step_tokens=50) as rig:
        assert rig.runner.name.startswith("transformers'")
        handles = {prompt: rig.add(prompt, max_new_tokens=2) for prompt in (PROMPTS[1], LONG)}
        rig.finish()
    for prompt, handle in handles.items():  # not against generate(), which numbers RoBERTa's positions from 0
        torch.testing.assert_close(
            handle.logits, Oracle(folder).logits(prompt, handle.tokens), atol=1e-4, rtol=0
        )


def clamp_large_numbers(forward):
    return lambda self, x: forward(self, x.clamp(-500, 500))


@pytest.mark.parametrize("change", [lambda forward: forward, clamp_large_numbers], ids=["plain", "clamped"])
def test_a_norm_or_an_mlp_is_replaced_only_if_it_agrees_on_huge_numbers_too(change, monkeypatch):
    from transformers.models.gemma.modeling_gemma import GemmaConfig, GemmaMLP, GemmaRMSNorm

    for kind in (GemmaMLP, GemmaRMSNorm):
        monkeypatch.setattr(kind, "forward", change(kind.forward))
    module = GemmaRMSNorm(8)
    module.weight.data = torch.arange(8.0)
    with torch.no_grad():
        norm = rms_norm_of(module, 8)
        mlp = gated_mlp_of(GemmaMLP(GemmaConfig(hidden_size=16, intermediate_size=24)))
    if change is clamp_large_numbers:
        assert norm is None and mlp is None
    else:
        assert norm.weight.tolist() == list(range(1, 9))
        assert mlp == (["gate_proj", "up_proj", "down_proj"], "gelu_tanh")
