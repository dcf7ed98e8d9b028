"""Checkpoints that AutoAWQ, AutoGPTQ and compressed-tensors wrote, read where none of them is installed."""

import json
import shutil
import subprocess
import sys

import pytest
import torch

from sagegen.errors import SagegenError
from sagegen.models.facts import ModelFacts
from sagegen.models.plan import Machine, make_plan
from sagegen.models.quantization.saved import _to_kernel_format
from sagegen.models.quantization.schemes import Scheme, scheme_of
from sagegen.settings import Settings
from sagegen.sources import locate
from sagegen_deploy import bundle
from support import adapters, checkpoints, oracle, quantizers, tiny
from support.environments import environment
from support.oracle import PROMPTS, Oracle
from support.rig import Rig

SHAPE = {"hidden_size": 128, "intermediate_size": 256, "num_key_value_heads": 4, "vocab_size": 49152}
WEIGHTS = 2 * (4 * 128 * 128 + 3 * 128 * 256)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder, python = tmp_path_factory.mktemp("made"), environment("quantizers", layered=True, no_deps=True)
    source = tiny.save(folder / "source", "llama", tie_word_embeddings=True, **SHAPE)
    subprocess.run([python, "-P", quantizers.__file__, source, folder], check=True)
    yield folder
    shutil.rmtree(folder)


@pytest.mark.integration
@pytest.mark.parametrize("kernels", ["auto", "torch", "triton"])
@pytest.mark.parametrize("case", quantizers.FOUR_BITS)
def test_four_bit_weights_keep_their_makers_values(case, kernels, made):
    with Rig(made / case / "saved", kernels=kernels) as rig:
        assert rig.runner.name == f"llama on {kernels.replace('auto', 'numba')} kernels"
        Oracle(made / case / "widened").check_greedy("Why?", rig.run("Why?", max_new_tokens=2), 3e-4)
    assert not {"awq", "auto_gptq", "compressed_tensors"} & sys.modules.keys()


@pytest.mark.integration
@pytest.mark.parametrize("kernels", ["auto", "torch"])
@pytest.mark.parametrize("case", quantizers.EIGHT_BITS)
def test_eight_bit_weights_keep_their_makers_values(case, kernels, made):
    with Rig(made / case / "saved", kernels=kernels) as rig:
        Oracle(made / case / "widened").check_greedy(PROMPTS[0], rig.run(PROMPTS[0], max_new_tokens=4))


@pytest.mark.integration
def test_int8_rounds_them_for_the_cpu_s_integer_products(made):
    with Rig(made / "gptq-8/saved", quantize="int8") as rig:  # whose inputs are shuffled
        handle = rig.run(PROMPTS[0], max_new_tokens=4)
    expected = Oracle(made / "gptq-8/widened").logits(PROMPTS[0], handle.tokens)
    assert 0.001 < (handle.logits - expected).norm() / expected.norm() < 0.08


@pytest.fixture(scope="module")
def fp8(tmp_path_factory):
    """A checkpoint in FP8 blocks, and a judge with its values."""
    folder = tiny.save(tmp_path_factory.mktemp("fp8"), "llama", num_hidden_layers=1, **SHAPE)
    saved = oracle.load(folder)
    judge = Oracle(folder)
    with torch.no_grad():
        values, saved.config.quantization_config = quantizers.fp8_blocks(saved)
        for name, layer in quantizers.layers(judge.model):
            layer.weight.data = values[name]
    saved.save_pretrained(folder)
    return folder, judge


@pytest.mark.parametrize("settings", [{}, {"kernels": "torch"}, {"runner": "general"}], ids=str)
def test_fp8_weights_keep_their_values(settings, fp8):
    folder, judge = fp8
    with Rig(folder, **settings) as rig:
        judge.check_greedy(PROMPTS[2], rig.run(PROMPTS[2], max_new_tokens=4))


def test_the_plan_counts_fp8_as_transformers_widens_it_where_the_card_lacks_the_type(fp8):
    facts = ModelFacts.of(locate(fp8[0]))
    cards = Machine(0, (1 << 34,)), Machine(0, (1 << 34,), fp8=True)
    old, new = (make_plan(facts, Settings(runner="general"), card).weight_bytes for card in cards)
    assert old == 4 * facts.numbers.total()
    assert new == make_plan(facts, Settings(), cards[0]).weight_bytes
    assert new == pytest.approx(old - (4 - 1.07) * WEIGHTS / 2, abs=1)


@pytest.mark.parametrize(
    ("bits", "group", "dtype"), [(4, 16, torch.uint8), (8, 16, torch.int8), (8, 64, torch.float8_e5m2)]
)
def test_a_layout_that_the_kernels_lack_is_widened_to_its_values(bits, group, dtype):
    levels = torch.randint(8, (5, 64)).to(dtype)
    scales = torch.rand(5, 64 // group)
    weight = _to_kernel_format(Scheme("compressed-tensors", bits, group), levels, scales, 0 * scales, None)
    assert torch.equal(weight, levels.float() * scales.repeat_interleave(group, 1))


@pytest.mark.integration
def test_an_adapter_runs_on_top_of_them(made, tmp_path):
    adapters.save(tmp_path, made / "awq/widened")
    with Rig(made / "awq/saved", adapters={"a": str(tmp_path)}) as rig:
        handle = rig.run(PROMPTS[0], max_new_tokens=4, adapter_id="a")
    adapters.oracle_for(tmp_path, made / "awq/widened").check_greedy(PROMPTS[0], handle, 3e-4)


@pytest.mark.integration
@pytest.mark.parametrize("case", quantizers.FOUR_BITS | quantizers.EIGHT_BITS)
def test_every_packed_weight_is_counted(case, made):
    numbers = ModelFacts.of(locate(made / case / "saved")).numbers
    assert numbers["Q4" if case in quantizers.FOUR_BITS else "Q8"] == WEIGHTS
    assert numbers.total() == ModelFacts.of(locate(made / "source")).numbers.total()


@pytest.mark.parametrize(
    ("model_type", "saved", "named"),
    [
        ("llama", {"quant_method": "aqlm"}, "aqlm"),
        ("llama", {"quant_method": "awq", "version": "GEMV"}, "the layout gemv"),
        ("llama", {"quant_method": "gptq", "bits": 3}, "3 bits"),
        ("llama", {"quant_method": "gptq", "checkpoint_format": "marlin"}, "the layout marlin"),
        ("llama", {"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"}, "nvfp4"),
        ("starcoder2", {"quant_method": "awq"}, "starcoder2.*awq"),
    ],
)
def test_a_scheme_that_cannot_be_read_is_refused_by_name_before_packaging(model_type, saved, named, tmp_path):
    config = {"model_type": model_type, "quantization_config": saved}
    with pytest.raises(SagegenError, match=named):
        bundle.plan(checkpoints.model(tmp_path, {"config.json": json.dumps(config)}))


def test_gptq_s_second_format_stores_zero_points_as_they_are():
    configs = ({"quant_method": "gptq", "checkpoint_format": name} for name in ("gptq", "gptq_v2"))
    assert [scheme_of({"quantization_config": one}).zero_offset for one in configs] == [1, 0]
